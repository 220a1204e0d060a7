"""A server in a thread of the test's own process, on a free port of loopback."""

import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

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


class Server:
    def __init__(self, port):
        self.port = port
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="k", max_retries=0
        )

    def chat(self, messages=ASK, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def send(self, path, body=None, headers=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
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
        deadline = time.monotonic() + 60
        while self.metric(name, **labels) != value:
            assert time.monotonic() < deadline
            time.sleep(0.002)


@contextmanager
def serving(model, places=8, cache_bytes=2**30, most_requests=64, **access):
    engine = Engine(model, places, cache_bytes, metrics := Metrics())
    service = Service(model, "small", {"temperature": 1}, engine, metrics, most_requests)
    running = app.server(app.application(service, Access(**access)))
    listener = socket.create_server(("127.0.0.1", 0))
    made = Server(listener.getsockname()[1])
    (thread := threading.Thread(target=running.run, args=[[listener]])).start()
    try:
        yield made
    finally:
        made.client.close()
        running.should_exit = True
        thread.join()
        engine.stop()
        service.preparing.shutdown()
