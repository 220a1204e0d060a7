"""`qcc.layer`: a function that is traced once."""

import copy
import itertools
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

import qcc
from tests.support.machines import compiled


def stack(block, weights):
    def model(x):
        for number, w in enumerate(weights):
            x = block(x, w, scale=1 + number // 3)["y"]
        return x

    return model


def test_it_is_traced_once_for_each_kind_of_call(anywhere, random):
    x, traces = random.standard_normal((5, 32), "f4"), []
    weights = [
        (qcc.formats.quantize(w / 6, "Q8_0"), w[0])
        for w in random.standard_normal((5, 32, 32), "f4")
    ]

    def block(x, w, scale):
        traces.append(scale)
        return {"y": x + qcc.tanh(qcc.linear(x, *w)) * scale}

    model = stack(qcc.layer(block), weights)
    program = compiled(model, qcc.Spec(("m", 32), "float32"), target=anywhere)
    assert traces == [1, 2]
    np.testing.assert_allclose(program(x), stack(block, weights)(x), atol=2e-5)
    np.testing.assert_allclose(qcc.evaluate(model, x), program(x), atol=2e-5)


def test_one_that_updates_or_returns_its_argument_is_traced_in_place():
    @qcc.layer
    def add(x, y):
        x += y
        return x

    def twice(x, y):
        return add(add(x, y), y) * 2

    x, y = np.ones(3, "f4"), np.arange(3, dtype="f4")
    assert (qcc.compile(twice, x, y)(x, y).tolist(), x.tolist()) == ([2, 6, 10], [1, 3, 5])


def test_its_program_is_saved_and_compiled_from_a_dump(here):
    scale = qcc.layer(lambda x, w: x * w + 1)
    weights, x = np.arange(200, dtype="f4").reshape(2, 100), np.ones(100, "f4")
    program = qcc.compile(lambda x: scale(scale(x, weights[0]), weights[1]), x)
    program.save("p.qcc")
    program.dump("stages")
    for source in "p.qcc", "stages/00-input.mlir":
        assert np.array_equal(qcc.compile(source)(x), (weights[0] + 1) * weights[1] + 1)


def appends_to_an_argument(layer, x):
    @layer
    def block(x, kept):
        kept.append(x + 1)
        return x * 2

    first, second = [], []
    return block(block(x, first), second), *first, *second


def sets_a_key(layer, x):
    @layer
    def block(x, state):
        state["n"] += 1
        state[0.5] = x
        return x * 2

    states = [{"n": 0}, {"n": 0}]
    return *(block(x, s) * s["n"] + s[0.5] for s in states), x


def sets_an_attribute(layer, x):
    class Cache:
        calls = 0

    @layer
    def block(x, cache):
        cache.last, cache.calls = x + 1, cache.calls + 1
        return x * 2

    cache = Cache()
    return block(block(x, cache), cache) * cache.calls, cache.last


def returns_views_of_one_tensor(layer, x):
    whole, part, same = layer(lambda x: (h := x * 2, h[:2], h))(x)
    part += 1
    return whole, same


def writes_to_its_closure(layer, x):
    @layer
    def block(y):
        x[:1] += 1
        return y * 2

    return block(block(x + 0))


def returns_its_closure(layer, x):
    table = np.zeros_like(x)
    result, alias = layer(lambda y: (y + 1, table))(x)
    alias += 5
    return result, table


def reads_a_tensor_that_changes(layer, x):
    offset = np.ones_like(x)
    block = layer(lambda y: y + offset)
    first = block(x)
    offset *= 3
    return first, block(x)


def reads_state_that_changes(layer, x):
    config, table, results = SimpleNamespace(gains=[1]), np.ones(2**15, "f4"), []
    block = layer(lambda y: y * scale * config.gains[0] + table[7:11])
    for scale in (1, 2):  # noqa: B007
        results.append(block(x))
        config.gains[0] += 1
        results.append(block(x))
        table[8] += 1
        results.append(block(x))
    return tuple(results)


def counts_its_calls(layer, x):
    used, logged = 0, []

    @layer
    def block(y):
        nonlocal used
        used += 1
        return y * used

    @layer
    def logging(y):
        logged.append(1)
        return y + 1

    return block(block(x)), logging(logging(x)) * len(logged)


def collects_tensors(layer, x):
    kept = []
    block = layer(lambda y: (kept.append(y + 1), y * 2)[1])
    return block(block(x)), *kept


def draws_numbers(layer, x):
    random, counter = np.random.default_rng(0), itertools.count(1)
    noisy = layer(lambda y: y + int(random.integers(99)))
    counted = layer(lambda y: y * next(counter))
    return noisy(noisy(x)), counted(counted(x))


def uses_an_array_as_one(layer, x):
    @layer
    def block(y, w):
        w[0] += 1
        return y * float(w[0])

    w = np.ones(2, "f4")
    biased = layer(lambda y, b: y + b[0] if isinstance(b, np.ndarray) else -y)
    return block(block(x, w), w), x * w[0], biased(x, w)


def keeps_types_and_scalars(layer, x):
    pair = namedtuple("pair", "total rest")
    result = layer(lambda p: pair(p.total.sum(), p.rest * 2))(pair(x, x))
    kept = total = result.total
    total += 1
    return kept, total, copy.copy(result.rest)


def reshapes_a_transposed_argument(layer, x):
    flat = layer(lambda y: y[:, 0].ravel())(x.reshape(2, 2).T)
    flat += 1
    return flat


@pytest.mark.parametrize(
    "model",
    [
        appends_to_an_argument, sets_a_key, sets_an_attribute, returns_views_of_one_tensor,
        writes_to_its_closure, returns_its_closure, reads_a_tensor_that_changes,
        reads_state_that_changes, counts_its_calls, collects_tensors, draws_numbers,
        uses_an_array_as_one, keeps_types_and_scalars, reshapes_a_transposed_argument,
    ],
)  # fmt: skip
def test_it_behaves_as_without_the_decorator(model):
    ours, theirs = (np.arange(1, 5, dtype="f4") for _ in range(2))
    actual = qcc.evaluate(lambda x: model(qcc.layer, x), ours)
    np.testing.assert_equal(actual, model(lambda function: function, theirs))
    np.testing.assert_equal(ours, theirs)
