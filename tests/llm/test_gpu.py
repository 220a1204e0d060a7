"""A model that lives on a GPU: in the simulator, and behind a stand-in for the driver."""

import copy
import sys

import numpy as np
import pytest

from qcc import llm
from qcc.llm import driving
from qcc.llm.options import Options
from qcc.llm.sampling import Likeliest, Sampler
from qcc.runtime.gpu import driver
from qcc.targets import host
from tests.support import checkpoints
from tests.support.data import assert_same_bits
from tests.support.gpu import FakeBindings


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", bindings := FakeBindings())
    for cached in (driver.driver, host.gpu_capability):
        cached.cache_clear()
    yield bindings
    for cached in (driver.driver, host.gpu_capability):
        cached.cache_clear()


def written(folder, name, **sizes):
    config = checkpoints.SMALL | checkpoints.ARCHITECTURES[name] | sizes
    return checkpoints.write_folder(folder, config, dict(checkpoints.random_tensors(config)))


def assert_near(actual, expected):
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {"weights": "Q4_0"}), ("qwen3", {"weights": "Q8_0"}), ("gemma3", {}),
        ("mistral", {"precision": "exact"}), ("llama3", {"cache": "int8"}),
    ],
)  # fmt: skip
def test_the_simulator_agrees_with_the_cpu(name, options, tmp_path):
    path = written(tmp_path / "model", name)
    on_gpu = llm.load(path, target="sm_90a", simulate=True, context=32, **options)
    sessions = on_gpu.session(), llm.load(path, **options | {"precision": "exact"}).session()
    for ids in list(range(5, 25)), [8], [9, 10]:
        assert_near(*(session.feed(ids, all_logits=True) for session in sessions))


@pytest.mark.slow
def test_a_batch_gives_each_sequences_own_bits(file):
    model = llm.load(file, target="sm_80", simulate=True)
    prompts = [list(range(5, 145)), [7, 8], [9], list(range(20, 32)), [3]]
    sessions = [model.session() for _ in prompts]
    model.feed_many(sessions, prompts)  # which takes more pages than there were at first
    forks, ids = [copy.copy(session) for session in sessions[:2]], [[4], list(range(30, 40))]
    alone = [session.feed(own) for session, own in zip(sessions, ids, strict=False)]
    assert_same_bits(model.feed_many(forks, ids), np.array(alone))
    assert_near(alone[0], llm.load(file).session().feed([*prompts[0], 4]))


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["Q4_0", None])
def test_a_layer_takes_seven_launches(weights, tmp_path):
    paths = (written(tmp_path / str(n), "llama3", num_hidden_layers=n) for n in (2, 3))
    two, three = (llm.load(path, weights=weights, target="sm_90a").program for path in paths)
    assert len(three.launches(width=64, capacity=9)) - len(two.launches()) == 7


@pytest.mark.slow
def test_one_graph_serves_every_token_and_little_is_copied(file, model, cuda):
    on_gpu, prompt = llm.load(file, target="cuda", context=64), list(range(5, 25))
    session = on_gpu.session()
    answer = on_gpu.generation(prompt, Options(300, max_tokens=6, guess=False), session)
    tokens = driving.alone(answer.tokens())
    made = [next(tokens), next(tokens)]
    launches, copied = len(cuda.launches), cuda.copied
    made += tokens
    assert (cuda.graphs, len(cuda.launches)) == (1, launches) and cuda.copied - copied < 4 * 2000
    fork, expected = copy.copy(session), model.session().feed(prompt + made, all_logits=True)
    chosen = expected[np.arange(19, 25), made]
    np.testing.assert_allclose(chosen, expected[19:25].max(1), atol=0.1)
    last = fork.feed(made[-1:])
    assert_near(last, expected[-1])
    assert_same_bits(session.feed(made[-1:]), last)


@pytest.mark.seeds(4)
def test_the_likeliest_logits_give_the_same_tokens(seed, random):
    fetches = []
    for _ in range(100):
        logits = random.normal(size=300).round(random.choice([0, 1, 6])).astype("f4")
        settings = [random.choice(values) for values in ([0, 0.8], [0, 5, 70], [1, 0.8], [0, 0.1])]
        penalty, earlier = random.choice([1, 1.3, 0.7]), random.integers(300, size=40).tolist()
        best = np.argsort(-logits, kind="stable")[:64]
        some = Likeliest(logits[best], best, lambda row=logits: fetches.append(1) or row)
        options = dict(zip(("temperature", "top_k", "top_p", "min_p"), settings, strict=True))
        samplers = [Sampler(300, seed=seed, repetition_penalty=penalty, **options) for _ in "ab"]
        for sampler in samplers:
            sampler.start(earlier)
        first, second = samplers[0](logits), samplers[1](some)
        assert first == second
    assert 20 < len(fetches) < 80
