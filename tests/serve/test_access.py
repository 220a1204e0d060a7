"""Who is served, and the command."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from qcc.cli import main
from tests.serve.servers import ASK, CHAT, ENDLESS, Server, serving

BODY = {"messages": ASK, "max_tokens": 1}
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


def test_sigterm_lets_an_answer_finish(folder, base):
    command = [sys.executable, "-m", "qcc", "serve", folder, "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "serving" in line)
            server = Server(int(re.search(r"http://127.0.0.1:(\d+)/v1", line)[1]))
            with (
                server.client,
                closing(server.send(CHAT, BODY | ENDLESS | {"max_tokens": 8000})) as sent,
            ):
                server.wait_for("qcc_running_sequences", 1)
                process.send_signal(signal.SIGTERM)
                assert json.load(sent.getresponse())["usage"]["completion_tokens"] == 8000
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()
