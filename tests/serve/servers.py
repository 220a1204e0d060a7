"""A server in a thread of the test's own process, on a free port of loopback.

No test may depend on how threads are scheduled: it holds the model's steps until its requests are
where it wants them. Every wait ends by `DEADLINE`.
"""

import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from unittest.mock import patch

import openai
from prometheus_client.parser import text_string_to_metric_families

from qcc.serve import app
from qcc.serve.completions import Service
from qcc.serve.engine import Engine
from qcc.serve.guard import Access
from qcc.serve.metrics import Metrics

ASK = [{"role": "user", "content": "Hello"}]
ENDLESS = {"logit_bias": {"1": -100}, "temperature": 0}
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
DEADLINE = 120


class Server:
    def __init__(self, port):
        self.port = port
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="k", max_retries=0, timeout=DEADLINE
        )

    def chat(self, messages=ASK, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def send(self, path, body=None, headers=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=DEADLINE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def raw(self, path, body=None, headers=None):
        with closing(self.send(path, body, headers)) as connection:
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.raw("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(own.value for own in samples if own.name == name and own.labels == labels)

    def wait_for(self, name, value, **labels):
        """Only for a value that stays."""
        deadline = time.monotonic() + DEADLINE
        while self.metric(name, **labels) != value:
            assert time.monotonic() < deadline
            time.sleep(0.01)


class HeldServer(Server):
    """While `steps` is cleared, the model stays within a step."""

    def __init__(self, port, engine, device):
        super().__init__(port)
        self.steps, self._is_stepping = threading.Event(), threading.Event()
        self._submitted, self._connections = threading.Semaphore(0), []
        self._submit, self._run = engine.submit, device.run

    def submit(self, ticket):
        self._submit(ticket)
        self._submitted.release()

    def run(self, *given):
        self._is_stepping.set()
        assert self.steps.wait(DEADLINE)
        return self._run(*given)

    def queued(self, path, body):
        """Returns once the engine has the request. The first has its first step to itself."""
        self._connections.append(connection := self.send(path, body))
        assert self._submitted.acquire(timeout=DEADLINE) and self._is_stepping.wait(DEADLINE)
        return connection

    def close(self):
        self.steps.set()
        self.client.close()
        for connection in self._connections:
            connection.close()


@contextmanager
def serving(model, places=8, cache_bytes=2**30, most_requests=64, is_held=False, **access):
    engine = Engine(model, places, cache_bytes, metrics := Metrics())
    service = Service(model, "small", {"temperature": 1}, engine, metrics, most_requests)
    running = app.Server(app.application(service, Access(**access)))
    listener, device = socket.create_server(("127.0.0.1", 0)), model.scheduler.device
    made = HeldServer(listener.getsockname()[1], engine, device)
    if not is_held:
        made.steps.set()

    def serve():
        running.run([listener])
        engine.stop()
        service.preparing.shutdown()

    with patch.object(engine, "submit", made.submit), patch.object(device, "run", made.run):
        (thread := threading.Thread(target=serve, daemon=True)).start()
        try:
            yield made
        finally:
            made.close()
            running.should_exit = True
            thread.join(DEADLINE)
    assert not thread.is_alive()
