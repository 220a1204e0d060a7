"""Requests that join, leave, wait and fail."""

import json
import threading

import pytest

from qcc.llm import driving
from qcc.llm.sampling import Sampler
from tests.llm.watching import apart, steps_of
from tests.serve.servers import ASK, CHAT, DEADLINE, ENDLESS, TEXT, serving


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
    with serving(model, cache_bytes=budget, is_held=True) as server:
        bodies = (own | {"prompt": p} for p, own in zip(prompts, options, strict=True))
        sent = [server.queued(TEXT, body) for body in bodies]
        server.steps.set()
        assert [json.load(own.getresponse())["choices"][0]["text"] for own in sent] == alone
        assert (server.metric("qcc_evictions_total") > 0) == (pages == 5)
    assert model.scheduler._pools.tables[0].count <= min(pages + 1, 80)


def test_a_prefix_is_computed_once(server):
    system = {"role": "system", "content": "Be brief. " * 30}
    first, second = (
        server.chat([system, {"role": "user", "content": own}], max_tokens=1, n=3, seed=0).usage
        for own in ("One", "Two")
    )
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens >= 300
    computed = server.metric("qcc_prompt_tokens_total") - server.metric("qcc_cached_tokens_total")
    assert computed < first.prompt_tokens + 100


def test_a_long_prompt_holds_up_neither_an_answer_nor_a_short_prompt(model, monkeypatch):
    steps = steps_of(model, monkeypatch)
    # The answer outlasts the long prompt, however many of its guesses are right.
    bodies = [{"prompt": "a", "max_tokens": 1100}, {"prompt": [5] * 4000}, {"prompt": [6] * 30}]
    with serving(model, is_held=True) as server:
        sent = [server.queued(TEXT, ENDLESS | body) for body in bodies]
        server.steps.set()
        assert [own.getresponse().status for own in sent] == [200] * 3
    long = [step for step in steps if max(step) > 30]
    assert len(long) > 10 and all(min(step) <= 8 for step in long)
    assert any(30 in step for step in long[:-1])


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(model, stream):
    with serving(model, places=1, most_requests=2, is_held=True) as server:
        body = {"messages": ASK, "stream": stream, **ENDLESS}
        leaving, waiting = (server.queued(CHAT, body | own) for own in ({}, {"max_tokens": 2}))
        assert server.raw(CHAT, b"")[0] == 429
        leaving.close()
        server.wait_for("qcc_requests_total", 1, status="499")
        server.steps.set()
        assert waiting.getresponse().read().count(b'"length"') == 1
        assert server.metric("qcc_generated_tokens_total") <= 3


def test_a_failure_is_one_requests_own_and_logs_no_prompt(model, monkeypatch, capfd):
    sample = Sampler.__call__

    def failing(sampler, *given):
        if sampler.temperature == 2 and sampler._place == 3:
            raise KeyError("Hel" + "lo")
        return sample(sampler, *given)

    monkeypatch.setattr(Sampler, "__call__", failing)
    body = {"messages": ASK, "max_tokens": 200, **ENDLESS}
    changes = {}, {"temperature": 2}, {"temperature": 2, "stream": True}
    with serving(model, is_held=True) as server:
        other, whole, streamed = (server.queued(CHAT, body | own) for own in changes)
        server.steps.set()
        assert whole.getresponse().status == 500
        last = streamed.getresponse().read().decode().split("\n\n")[-2]
        assert json.loads(last.removeprefix("data: "))["error"]["type"] == "server_error"
        assert json.load(other.getresponse())["usage"]["completion_tokens"] == 200
    log = capfd.readouterr().err
    assert "KeyError" in log and "Hello" not in log


def test_a_request_that_cannot_start_harms_no_other(server, model, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(model, "session", None)
        assert server.raw(TEXT, ENDLESS | {"prompt": "a"})[0] == 500
    assert server.raw(TEXT, ENDLESS | {"prompt": "a"})[0] == 200


def test_no_request_waits_for_an_engine_that_has_died(model, monkeypatch):
    def panic(_):
        raise BaseException  # as a library in Rust does

    body, has_died = ENDLESS | {"prompt": "a"}, threading.Event()
    monkeypatch.setattr(threading, "excepthook", lambda _: has_died.set())
    with serving(model, places=1, is_held=True) as server:
        sent = [server.queued(TEXT, body) for _ in range(2)]
        monkeypatch.setattr(driving, "step", panic)
        server.steps.set()
        assert [own.getresponse().status for own in sent] == [503, 503]
        assert has_died.wait(DEADLINE)
        assert (server.raw(TEXT, body)[0], server.raw("/health")[0]) == (503, 503)
