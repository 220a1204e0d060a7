"""`concat`, `stack` and `pad` fuse with what is around them."""

import numpy as np
import pytest

import qcc
from tests.support import graphs
from tests.support.data import assert_same_bits, integers
from tests.support.lowering import kernel_count
from tests.support.machines import ANYWHERE, call_fenced, compiled, run


def floats(random, *shape):
    return (integers(random, shape) // 16).astype("float32")


def by_halves(q, cos, sin):
    return q * cos + np.concatenate([-q[..., 16:], q[..., :16]], -1) * sin


def by_parts(q, cos, sin):
    a, b = q[..., :16], q[..., 16:]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def by_pairs(q, cos, sin):
    a, b = q[..., ::2], q[..., 1::2]
    return np.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(q.shape)


@pytest.mark.parametrize("rope", [by_halves, by_parts, by_pairs])
def test_rope_and_the_caches_write_are_the_products_epilogue(rope, anywhere, random):
    w, width = floats(random, 48, 96), 32 if rope is by_halves else 16

    def step(x, cos, sin, cache, past):
        keys = (x @ w).reshape(-1, 3, 32).transpose(1, 0, 2)
        cache[:, past : past + x.shape[0]] = rope(keys, cos[:, :width], sin[:, :width])

    specs = [qcc.Spec(s, "float32") for s in (("n", 48), ("n", 32), ("n", 32), (3, "c", 32))]
    program = compiled(step, *specs, qcc.Size("past"), target=anywhere)
    given, cache = [floats(random, 7, n) for n in (48, 32, 32)], floats(random, 3, 11, 32)
    step(*given, expected := cache.copy(), 2)
    program(*given, cache, 2)
    np.testing.assert_array_equal(cache, expected)
    assert kernel_count(program) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: np.pad(x * 2, ((1, 2), (3, 1)), constant_values=5) + 1,
        lambda x, y: abs(np.concatenate([x + 1, y[:, :7] * 2], 1)) - 1,
        lambda x, y: np.concatenate([x, y + 1], 1).sum(1),
        lambda x, y: np.stack([x - y, x * y]).max(0),
        lambda x, y: np.roll(x, 3, 1) * y,
    ],
)
def test_cheap_parts_make_one_kernel(function, random):
    spec, x, y = qcc.Spec(("m", 37), "float32"), floats(random, 5, 37), floats(random, 5, 37)
    program = compiled(function, spec, spec, target="sm_80")
    assert_same_bits(program(x, y), function(x, y), signed_zeros=False)
    assert kernel_count(program) == 1
    for at_end in True, False:
        actual = call_fenced(qcc.compile(function, spec, spec), x, y, at_end=at_end)
        assert_same_bits(actual, function(x, y), signed_zeros=False)


def random_step(x, w, kind, axis, a, b):
    part = x[(*[slice(None)] * axis, slice(a % 3, None, 1 + b % 2))]
    return [
        lambda: np.concatenate([part + 1, x, -part][: 2 + b % 2], axis),
        lambda: np.pad(x, [(a % 3, b % 4), (b % 2, a % 5)], constant_values=a % 2),
        lambda: np.stack([x, x * 2], axis + 1).reshape(x.shape[0], x.shape[1] * 2),
        lambda: np.roll(np.maximum(x, 0), a % 7 - 3, axis),
        lambda: np.hstack([qcc.matmul(x[:, :19] // 8, w).astype(x.dtype), x]),
        lambda: x - x.max(axis, keepdims=True),
    ][kind]()


@pytest.mark.seeds(12)
def test_random_concatenations(seed, anywhere, random):
    dtype = ["float32", "int8", "float16"][seed % 3]
    w = (integers(random, (19, 19)) // 64).astype(dtype)
    steps = random.integers([6, 2, 1000, 1000], size=(4, 4)).tolist()

    def function(x):
        for step in steps:
            x = random_step(x, w, *step)
        return x

    program = compiled(function, qcc.Spec(("m", 19 + seed), dtype), target=anywhere)
    for m in 3, 8:
        x = (integers(random, (m, 19 + seed)) // 8).astype(dtype)
        assert_same_bits(run(program, x), function(x), signed_zeros=False)


@pytest.mark.seeds(12)
def test_random_arrangements_between_products(seed, random):
    x, w = integers(random, (*random.integers(1, 7, 2), 9)), integers(random, (9, 19))
    steps = [lambda x: graphs.matmul(x, w)]
    for _ in range(4):
        steps.append(graphs.arrangement(random, graphs.chain(*steps)(x).shape))
    function = graphs.chain(*steps)
    program = compiled(function, x, target=ANYWHERE[seed % 3])
    assert_same_bits(run(program, x), function(x))
