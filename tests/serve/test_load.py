"""Requests that join, leave, wait and fail."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from qcc.llm.sampling import Sampler
from tests.llm.watching import apart, steps_of
from tests.serve.servers import ASK, CHAT, ENDLESS, TEXT, serving


@pytest.fixture
def gate(model, monkeypatch):
    """A semaphore from which each step takes one."""
    allowed, device = threading.Semaphore(0), model.scheduler.device
    run = device.run

    def waiting(*given):
        assert allowed.acquire(timeout=60)
        return run(*given)

    monkeypatch.setattr(device, "run", waiting, raising=False)
    return allowed


@pytest.mark.parametrize("pages", [1000, 5])
def test_each_answer_is_as_it_is_alone_even_if_the_cache_is_full(model, random, pages):
    shared = random.integers(2, 258, 100).tolist()
    prompts = [shared[: 20 * (n % 6)] + random.integers(2, 258, 9 + n).tolist() for n in range(16)]
    options = [
        {"seed": n, "temperature": 1, "max_tokens": 50 + 15 * n, "logit_bias": {1: -100}}
        for n in range(16)
    ]
    alone = [
        "".join(apart(model).generate(p, **own)) for p, own in zip(prompts, options, strict=True)
    ]
    budget = pages * model.footprint(1)
    with serving(model, cache_bytes=budget) as server, ThreadPoolExecutor(16) as clients:

        def ask(prompt, own):
            return json.loads(server.raw(TEXT, own | {"prompt": prompt})[1])["choices"][0]["text"]

        assert list(clients.map(ask, prompts, options)) == alone
        assert (server.metric("qcc_evictions_total") > 0) == (pages == 5)
    assert model.scheduler._pools.tables[0].count <= min(pages + 1, 80)


def test_a_prefix_is_computed_once(server):
    system = {"role": "system", "content": "Be brief. " * 30}
    first, second = (
        server.chat([system, {"role": "user", "content": own}], max_tokens=1, n=3).usage
        for own in ("One", "Two")
    )
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens >= 300
    computed = server.metric("qcc_prompt_tokens_total") - server.metric("qcc_cached_tokens_total")
    assert computed < first.prompt_tokens + 100


def test_a_long_prompt_holds_up_neither_an_answer_nor_a_short_prompt(model, monkeypatch, request):
    steps, gate = steps_of(model, monkeypatch), request.getfixturevalue("gate")
    bodies = [{"prompt": "a", "max_tokens": 99}, {"prompt": [5] * 4000}, {"prompt": [6] * 30}]
    with serving(model) as server, ThreadPoolExecutor(3) as clients:
        replies = []
        for count, body in enumerate(bodies, 1):
            replies.append(clients.submit(server.raw, TEXT, ENDLESS | body))
            while server.metric("qcc_running_sequences") < count and len(steps) < 2000:
                gate.release(1)
                threading.Event().wait(0.05)
        gate.release(10**4)
        assert [reply.result()[0] for reply in replies] == [200] * 3
    long = [step for step in steps if max(step) > 30]
    assert len(long) > 10 and all(min(step) <= 8 for step in long)
    assert any(30 in step for step in long[:-1])


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(model, gate, stream):
    with serving(model, places=1, most_requests=2) as server:
        body = {"messages": ASK, "stream": stream, **ENDLESS}
        with closing(server.send(CHAT, body)):
            server.wait_for("qcc_running_sequences", 1)
            waiting = server.send(CHAT, body | {"max_tokens": 2})
            while (status := server.raw(CHAT, b"")[0]) == 400:
                pass
            assert status == 429
        server.wait_for("qcc_requests_total", 1, status="499")
        gate.release(10**4)
        with closing(waiting):
            assert waiting.getresponse().read().count(b'"length"') == 1
        assert server.metric("qcc_generated_tokens_total") <= 3


def test_a_failure_is_one_requests_own_and_logs_no_prompt(server, monkeypatch, capfd):
    sample = Sampler.__call__

    def failing(sampler, *given):
        if sampler.temperature == 2 and sampler._place == 3:
            raise KeyError("Hel" + "lo")
        return sample(sampler, *given)

    monkeypatch.setattr(Sampler, "__call__", failing)
    body = {"messages": ASK, "max_tokens": 200, **ENDLESS}
    with closing(server.send(CHAT, body)) as other:
        assert server.raw(CHAT, body | {"temperature": 2})[0] == 500
        last = server.raw(CHAT, body | {"temperature": 2, "stream": True})[1].split("\n\n")[-2]
        assert json.loads(last.removeprefix("data: "))["error"]["type"] == "server_error"
        assert json.load(other.getresponse())["usage"]["completion_tokens"] == 200
    log = capfd.readouterr().err
    assert "KeyError" in log and "Hello" not in log
