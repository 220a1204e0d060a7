"""Who is served, and the command."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import pytest

from qcc.cli import main
from qcc.cli.serve import _reserved
from qcc.support.errors import Unavailable
from tests.serve.servers import ASK, CHAT, DEADLINE, ENDLESS, Server, serving

BODY = {"messages": ASK, "max_tokens": 1, "seed": 0}
KEY = {"Authorization": "Bearer k"}


@pytest.mark.parametrize(
    ("access", "cases"),
    [
        ({}, [
            ({"Host": "localhost.example"}, 403), ({"Host": "127.0.0.1.example:80"}, 403),
            ({"Host": "localhost:80@example"}, 403), ({"Host": "192.0.2.1"}, 403),
            ({"Host": "[::1]:8000"}, 200), ({"Host": "LOCALHOST"}, 200),
            ({"Origin": "https://example.invalid", "Content-Type": "text/plain"}, 403),
            ({"Origin": "null"}, 403), ({"Origin": "http://localhost:1"}, 403),
            ({"Origin": "http://localhost:8", "Host": "localhost:8"}, 200),
        ]),
        ({"hosts": {"a.example"}, "origins": {"http://b.example"}}, [
            ({"Host": "a.example:1", "Origin": "http://b.example"}, 200),
            ({"Host": "b.example"}, 403), ({"Origin": "http://b.example:1"}, 403),
        ]),
        ({"key": "k"}, [
            ({}, 401), ({"Authorization": "Bearer kk"}, 401), ({"Authorization": "Bearer é"}, 401),
            (KEY, 200), (KEY | {"Host": "a.example"}, 403),
        ]),
        ({"key": "k", "is_local": False}, [(KEY | {"Host": "a.example"}, 200)]),
        ({"is_local": False}, [({"Host": "a.example"}, 403), ({"Host": "192.0.2.1:80"}, 200)]),
    ],
)  # fmt: skip
def test_hosts_origins_and_keys(model, access, cases):
    with serving(model, **access) as server:
        assert [(headers, server.raw(CHAT, BODY, headers)[0]) for headers, _ in cases] == cases
        assert server.raw("/health")[0] == 200
        assert server.raw("/metrics")[0] == (401 if "key" in access else 200)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--host", "0.0.0.0"], "give --api-key"),
        (["--api-key", ""], "not empty"),
        (["--max-sequences", "0"], "--max-sequences must be at least 1"),
        (["--port", "70000"], "--port is from"),
        (["--allow-origin", "*"], "--allow-origin is like"),
    ],
)
def test_options_are_refused_before_the_model_is_loaded(words, message, capsys, monkeypatch):
    monkeypatch.delenv("QCC_API_KEY", raising=False)
    assert main(["serve", "missing.gguf", *words]) == 1
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "missing.gguf", "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err


def test_the_port_is_held_while_the_model_loads():
    with socket.socket() as listener, _reserved(listener, ("127.0.0.1", 0)):
        with pytest.raises(OSError, match="in use"):
            socket.create_server(listener.getsockname())


def test_a_port_that_is_lost_all_the_same_is_named():
    with socket.socket() as listener, socket.socket() as other:
        other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        other.bind(("127.0.0.1", 0))
        with pytest.raises(Unavailable, match="cannot listen on"):
            with _reserved(listener, other.getsockname()):
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                other.listen()


HELD_COMMAND = """
import sys
from qcc.cli import main
from qcc.serve.engine import Engine

def held(engine, turn=Engine._turn):
    Engine._turn = turn
    print("held", file=sys.stderr, flush=True)
    sys.stdin.read()

Engine._turn = held
sys.exit(main(sys.argv[1:]))
"""


@contextmanager
def stopping(folder, by, status):
    """Yields the command after a signal, and a request that is held until its input ends."""
    command = [sys.executable, "-c", HELD_COMMAND, "serve", folder, "--port", "0", "--threads", "1"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stderr=pipe, text=True) as process:
        (watchdog := threading.Timer(2 * DEADLINE, process.kill)).start()
        try:
            line = next(line for line in process.stderr if "serving" in line)
            server = Server(int(re.search(r"http://127.0.0.1:(\d+)/v1", line)[1]))
            body = BODY | ENDLESS | {"max_tokens": 50}
            with server.client, closing(server.send(CHAT, body)) as sent:
                assert process.stderr.readline() == "held\n"
                process.send_signal(by)
                assert "Ctrl-C drops them" in process.stderr.readline()
                yield process, sent
            process.stdin.close()
            assert (process.stderr.read(), process.wait()) == ("", status)
        finally:
            watchdog.cancel()
            process.kill()


@pytest.mark.parametrize(("by", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_lets_an_answer_finish(folder, base, by, status):
    with stopping(folder, by, status) as (process, sent):
        process.stdin.close()
        assert json.load(sent.getresponse())["usage"]["completion_tokens"] == 50


def test_a_second_ctrl_c_drops_the_answer_quietly(folder, base):
    with stopping(folder, signal.SIGINT, 130) as (process, sent):
        process.send_signal(signal.SIGINT)
        with pytest.raises(ConnectionError):
            sent.getresponse()
