"""Sequences that share steps and pages, each of which must be as if it were alone."""

import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qcc
from qcc import llm
from tests.llm.watching import apart, resident, spoil_free_pages, steps_of
from tests.support import checkpoints as made
from tests.support.data import assert_same_bits


@pytest.fixture(scope="module", params=[None, "float16", "int8"])
def any_cache(request, file):
    return llm.load(file, cache=request.param)


def alone(model, ids):
    return apart(model).session().feed(ids)


def test_similar_prompts_in_one_step(any_cache, monkeypatch):
    model, prompts = apart(any_cache), [[5, 6, 7], [5, 6, 9]]
    spoil_free_pages(model, monkeypatch)
    steps, logits = (
        steps_of(model, monkeypatch),
        model.feed_many([model.session(), model.session()], prompts),
    )
    assert steps == [[3, 3]] and np.isfinite(logits).all()
    assert_same_bits(logits, np.array([alone(model, ids) for ids in prompts]))


@pytest.mark.seeds(2)
def test_any_mixture_of_forks_rewinds_and_batches(any_cache, seed, random, monkeypatch):
    model = apart(any_cache)
    spoil_free_pages(model, monkeypatch)
    sessions, text = [model.session() for _ in range(3)], random.integers(300, size=700).tolist()
    for _ in range(25):
        sessions.append(copy.copy(sessions[random.integers(len(sessions))]))
        sessions = [sessions[n] for n in random.permutation(len(sessions))[:12]]
        chosen, ids = sessions[: random.integers(1, 9)], []
        for session in chosen:
            session.rewind(min(session.length, random.choice([0, 127, 128, 129, 400, 400])))
            own = text[session.length :][: random.choice([1, 1, 2, 8, 9, 70, 300])]
            ids.append([*own[:-1], random.choice([own[-1], 0])])
        for session, row in zip(chosen, model.feed_many(chosen, ids), strict=True):
            assert_same_bits(row, alone(model, session.tokens))


def test_the_cache_grows_and_keeps_what_it_has(model, random):
    model, ids = apart(model), random.integers(300, size=(40, 130)).tolist()
    sessions = [model.session() for _ in ids]
    model.feed_many(sessions, ids)
    assert model.scheduler.device.sizes["capacity"] >= 80
    assert_same_bits(model.feed_many(sessions, [[7]] * 40)[0], alone(model, [*ids[0], 7]))


def test_a_prompt_delays_no_other_sequence(model, monkeypatch):
    steps = steps_of(model, monkeypatch)
    model.generate_many([[5], list(range(300)) * 2], max_tokens=9, guess=False, logit_bias={2: -99})
    assert all(step[0] == 1 for step in steps) and 2 < sum(max(step) > 1 for step in steps) < 8


def test_a_refusal_or_an_interruption_changes_no_session(model, monkeypatch):
    sessions = [model.session(), model.session()]
    with pytest.raises(qcc.Error, match="do not fit"):
        model.feed_many(sessions, [[5], [6] * 701])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        steps_of(model, patch, interrupt_after=2)
        model.feed_many(sessions, [[5], [6] * 600])
    assert [session.tokens for session in sessions] == [[], []]
    assert_same_bits(model.feed_many(sessions, [[5], [7]])[1], alone(model, [7]))
    assert model.feed_many([], []).shape == (0, 300)


def test_a_seeded_answer_among_others_that_join_and_leave(model, monkeypatch):
    prompts, options = [f"the {'sea ' * n * n}" for n in range(8)], {"temperature": 1, "seed": 5}
    options |= {"max_tokens": 40, "stop": list(range(0, 300, 15)), "frequency_penalty": 0.5}
    expected = ["".join(model.generate(prompt, **options)) for prompt in prompts]
    noted = [llm.Statistics() for _ in prompts]
    steps = steps_of(model, monkeypatch)
    assert model.generate_many(prompts, max_sequences=3, statistics=noted, **options) == expected
    assert max(map(len, steps)) == 3 and len({own.tokens for own in noted}) > 2


def test_each_answer_has_its_own_count_and_seed(model):
    options, noted = {"max_tokens": 9, "temperature": 1}, llm.Statistics()
    expected = ["".join(model.generate("the", seed=seed, **options)) for seed in (1, 2)]
    assert model.generate_many(["the"] * 2, seed=[1, 2], **options) == expected
    answers = [model.generate("the", seed=seed, statistics=noted, **options) for seed in (1, 2)]
    assert list(map("".join, answers)) == expected and expected[0] != expected[1]


def test_an_ended_answer_still_lends_its_prefix_and_few_are_kept(model, monkeypatch):
    model, alive = apart(model), []
    prompts, steps = [[*range(200), *[n] * 12] for n in range(40)], steps_of(model, monkeypatch)
    run = model.scheduler.device.run
    counted = lambda *given: alive.append(len(model.scheduler._sequences)) or run(*given)  # noqa: E731
    monkeypatch.setattr(model.scheduler.device, "run", counted)
    model.generate_many(prompts, max_tokens=1, max_sequences=4)
    assert sum(map(sum, steps)) == 200 + 40 * 12 and max(alive) <= 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"statistics": [llm.Statistics()] * 2}, "of its own"), ({"seed": [1]}, "and 1 seeds"),
        ({"temperature": -1}, "^temperature"), ({"logit_bias": {"5": 1}}, "from integers"),
        ({"logit_bias": np.zeros(300)}, "is a dict"), ({"logprobs": 2}, "in statistics"),
        ({"template": {"messages": 1}}, "cannot set"), ({"session": None}, "no option 'session'"),
        ({"guess": "no"}, "True or False"), ({}, "^prompt 1: a prompt is a list of messages"),
    ],
)  # fmt: skip
def test_what_generate_many_refuses(options, message, model):
    with pytest.raises(qcc.Error, match=message):
        model.generate_many(["the", {"role": "user", "content": "Hi"}], **options)


def test_threads_share_steps_and_survive_an_interrupted_leader(model, monkeypatch):
    model, start = apart(model), threading.Barrier(4)
    steps = steps_of(model, monkeypatch, interrupt_after=20)

    def work(token):
        session = model.session()
        start.wait()
        while session.length < 50:
            try:
                logits = session.feed([token])
            except KeyboardInterrupt:
                continue
        return logits

    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(work, range(4)))
    assert_same_bits(np.array(rows), np.array([alone(model, [token] * 50) for token in range(4)]))
    assert max(map(len, steps)) > 1


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="it reads /proc")
def test_memory_follows_the_tokens(tmp_path):
    sizes = {"head_dim": 256, "num_key_value_heads": 4, "max_position_embeddings": 2**20}
    config = made.SMALL | made.ARCHITECTURES["llama3"] | sizes
    model = llm.load(made.write_folder(tmp_path, config, dict(made.random_tensors(config))))
    assert model.context == 2**20
    model.session().feed([4] * 600)
    empty, session = resident(), model.session()
    session.feed([5] * 3000)
    held, others = resident() - empty, [copy.copy(session) for _ in range(20)]
    (again := model.session()).feed([5] * 2990 + [6])
    assert 2e7 < held < 4e7 and resident() - empty < 1.2 * held
    del session, others, again
    assert resident() - empty < held / 4
