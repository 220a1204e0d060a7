"""`qcc serve`, as its own process, against `generate`, and under a load with bad clients.

python -m benchmarks --only serve
"""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

import numpy as np

from benchmarks.many_tokens import QUESTIONS
from qcc import llm

SOURCE, THREADS = "HuggingFaceTB/SmolLM2-360M-Instruct", 2
TOKENS, ROUNDS, REQUESTS, CLIENTS = 128, 5, 2000, 32
TOPICS = "rivers", "birds", "metals", "trains", "bread", "chess", "clouds", "violins"
SCHEMA = {
    "type": "array", "minItems": 20,
    "items": {
        "type": "object", "required": ["name", "about"], "additionalProperties": False,
        "properties": {"name": {"type": "string"}, "about": {"type": "string"}},
    },
}  # fmt: skip
FORMAT = {"type": "json_schema", "json_schema": {"name": "list", "schema": SCHEMA}}


@contextmanager
def _server():
    command = [sys.executable, "-m", "qcc", "serve", SOURCE, "--weights", "Q8_0", "--port", "0"]
    with subprocess.Popen(
        [*command, f"--threads={THREADS}"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield int(re.search(r":(\d+)/v1", next(x for x in process.stderr if "/v1" in x))[1])
        finally:
            process.terminate()


def _chat(question):
    return [{"role": "user", "content": question}]


def _sent(port, body):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request(
        "POST", "/v1/chat/completions", body if isinstance(body, str) else json.dumps(body)
    )
    return connection


def _streamed(port, body):
    """Returns an answer's text, and its count of tokens."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    with closing(_sent(port, body)) as connection:
        *chunks, last = (json.loads(x[6:]) for x in connection.getresponse() if x[:7] == b"data: {")
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    return text, last["usage"]["completion_tokens"]


def _generated(model, chat, schema):
    noted = llm.Statistics()
    pieces = model.generate(chat, max_tokens=TOKENS, json_schema=schema, statistics=noted)
    return "".join(pieces), noted.tokens


def _together(port, bodies):
    with ThreadPoolExecutor(len(bodies)) as clients:
        return "", sum(count for _, count in clients.map(partial(_streamed, port), bodies))


def _rates(port):
    """Each round asks something new, so that no prompt is in the server's cache."""
    model, rates = llm.load(SOURCE, weights="Q8_0", threads=THREADS), {}
    for number in range(ROUNDS):
        chats = [_chat(f"{number}. List twenty kinds of {x}, and describe each.") for x in TOPICS]
        bodies = [{"messages": chat, "max_tokens": TOKENS, "temperature": 0} for chat in chats]
        contenders = {
            "generate": partial(_generated, model, chats[0], None),
            "one": partial(_streamed, port, bodies[0]),
            "generate_schema": partial(_generated, model, chats[1], SCHEMA),
            "one_schema": partial(_streamed, port, bodies[1] | {"response_format": FORMAT}),
            "eight": partial(_together, port, bodies),
        }
        texts = {}
        for name, run in contenders.items():
            started = time.perf_counter()
            texts[name], count = run()
            rates.setdefault(name, []).append(count / (time.perf_counter() - started))
        assert (texts["one"], texts["one_schema"]) == (texts["generate"], texts["generate_schema"])
    for case, own, peer in (
        ("One client, over `generate`", "one", "generate"),
        ("The same with a schema on both sides", "one_schema", "generate_schema"),
        ("Eight clients, over one", "eight", "one"),
    ):
        ours, theirs = (float(np.median(rates[name])) for name in (own, peer))
        yield {"case": case, "rate": ours, "rate_peer": theirs, "rate_speedup": ours / theirs}


def _megabytes(port):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return float(re.search(r"^process_resident_memory_bytes (\S+)", text, re.M)[1]) / 2**20


def _misbehave(port, body, kind):
    broken = ['{"messages": [', body | {"n": -1}, body | {"messages": _chat("a " * 20000)}]
    endless = body | {"max_tokens": 4000, "stream": kind % 2 == 0}
    with closing(_sent(port, broken[kind] if kind < len(broken) else endless)) as connection:
        if kind < len(broken):
            assert connection.getresponse().status == 400
        else:
            time.sleep(0.5)


def _soak(port):
    questions = [
        *(q for own in QUESTIONS.values() for q in own),
        *(f"Tell me of {x}." for x in TOPICS),
    ]
    bodies = [
        {"messages": _chat(question), "max_tokens": 8 + n, "seed": n} | extra
        for n, question in enumerate(questions)
        for extra in ({"temperature": 0}, {"top_p": 0.9}, {"response_format": FORMAT})
    ]
    alone, memory = [_streamed(port, body) for body in bodies], {}
    picks = np.random.default_rng(0).integers(len(bodies), size=REQUESTS).tolist()

    def differs(number, pick):
        if number in (REQUESTS // 4, REQUESTS - CLIENTS):
            memory[number] = _megabytes(port)
        if number % 10 == 0:
            return bool(_misbehave(port, bodies[pick], number // 10 % 5))
        return _streamed(port, bodies[pick]) != alone[pick]

    with ThreadPoolExecutor(CLIENTS) as clients:
        wrong = sum(clients.map(differs, range(REQUESTS), picks))
    early, late = (memory[number] for number in sorted(memory))
    return {
        "case": f"{REQUESTS} from {CLIENTS} clients",
        "wrong": wrong,
        "early": early,
        "late": late,
    }


def report():
    with _server() as port:
        yield "rates", list(_rates(port))
        yield "soak", [_soak(port)]
