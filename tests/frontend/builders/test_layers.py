"""Softmax, the norms, lookups, concatenation and general powers."""

import numpy as np
import pytest

import qcc
from tests.support.data import assert_same_bits, integers, softmax
from tests.support.graphs import pick
from tests.support.machines import compiled, run


@pytest.mark.parametrize("axis", [0, -1])
def test_softmax_and_the_norms(axis, anywhere, random):
    x, weight, bias = (random.normal(0, 3, s).astype("f4") for s in ((2, 19, 70), 70, 70))

    def function(x):
        return qcc.softmax(x, axis), qcc.layer_norm(x, weight, bias), qcc.rms_norm(x, weight)

    wide = x.astype("f8")
    centred = wide - wide.mean(-1, keepdims=True)
    expected = (
        softmax(wide, axis),
        centred / np.sqrt(wide.var(-1, keepdims=True) + 1e-5) * weight + bias,
        wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * weight,
    )
    program = compiled(function, qcc.Spec(("b", "m", 70), "f4"), target=anywhere)
    for results in (run(program, x), function(x)):
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5)


def test_a_variance_does_not_cancel():
    x = np.tile(np.array([29999, 30001], "f4"), (3, 192))
    np.testing.assert_allclose(qcc.compile(qcc.layer_norm, x)(x), x - 30000, rtol=1e-5)


@pytest.mark.seeds(6)
def test_take(seed, anywhere, random):
    shape, axis = [int(size) for size in random.integers(1, 40, 2)], seed % 2
    table = integers(random, shape).astype(pick(random, ["int8", "float16", "float64"]))
    dtype = pick(random, ["int8", "int32", "int64"])
    indices = random.integers(-shape[axis], shape[axis], [(), (37,), (3, 5)][seed % 3]).astype(
        dtype
    )
    spec = qcc.Spec(pick(random, [shape, ("r", "c")]), table.dtype)
    program = compiled(lambda t, i: qcc.take(t, i, axis) * 2, spec, indices, target=anywhere)
    assert_same_bits(run(program, table, indices), np.take(table, indices, axis) * 2)
    for stray in (shape[axis], -shape[axis] - 1):
        with pytest.raises(IndexError, match="an index in 'i' is out of range"):
            program(table, np.full_like(indices, stray))


def test_a_constant_index_is_checked_when_compiling():
    with pytest.raises(qcc.Error, match=r"test_layers.py:\d+: index 3 needs"):
        qcc.compile(lambda x: qcc.take(x, [0, 3]), np.zeros(3))


@pytest.mark.slow
def test_lookups_and_joins_feed_products_at_every_stage(random, tmp_path):
    table, w = integers(random, (9, 8)), integers(random, (8, 16))

    def function(ids, x, other):
        rows = qcc.take(table, ids, 0)
        joined = qcc.concat([rows @ w, qcc.softmax(x).astype("int32"), other[: x.shape[0]]], 1)
        return joined + 1, rows @ rows.T

    ids, x = np.array([8, 0, -2]), np.eye(3, 40, dtype="f4") * 200
    program = qcc.compile(function, qcc.Spec("m", "int64"), qcc.Spec(("m", 40), "f4"), table)
    rows = table[ids].astype("int32")
    expected = np.hstack([rows @ w, np.eye(3, 40, dtype="i4"), table[:3]]) + 1, rows @ rows.T
    program.dump(tmp_path)
    for results in (
        program(ids, x, table),
        *(qcc.evaluate(f, ids, x, table) for f in tmp_path.glob("*.mlir")),
    ):
        list(map(assert_same_bits, results, expected))
    with pytest.raises(qcc.Error, match=r"min\(m, 9\).*; got m = 10"):
        program(np.zeros(10, int), np.zeros((10, 40), "f4"), table)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_concat(axis, anywhere, random):
    a, b = integers(random, (5, 37)), random.normal(size=(5, 37)).astype("f2")

    def function(a, b):
        return np.concatenate([a, b * 2, a[::-1]], axis=axis)

    program = compiled(
        function, qcc.Spec(("m", 37), "i1"), qcc.Spec(("m", 37), "f2"), target=anywhere
    )
    assert_same_bits(run(program, a, b), function(a, b))


def test_general_powers():
    values = np.array([0, -0.0, 1, -1, 2, -2, 0.5, -3.5, 7, 70, -71, np.inf, -np.inf, np.nan], "f4")
    x, y = values[:, None], values
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(qcc.jit(lambda x, y: x**y)(x, y), x**y, rtol=2e-7)
    bases, exponents = np.arange(-4, 5)[:, None], np.arange(70)
    assert_same_bits(qcc.jit(lambda x, y: x**y)(bases, exponents), bases**exponents)


@pytest.mark.parametrize("shape", [(2, 70, 8), (128, 8)])
def test_chains_that_feed_each_other(shape, random):
    w, x = random.normal(size=(8, 8)) / 4, random.normal(size=shape) / 4

    def layer(x):
        keys = x @ w
        queries = keys + x[..., :1]
        return queries, np.tanh(queries @ keys.mT) @ x

    def two(x):
        queries, y = layer(x)
        return queries, layer(y)[1]

    for actual, expected in zip(qcc.compile(two, x)(x), two(x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_a_weights_leading_ones_span_no_axis(random):
    x, weight = random.normal(size=(5, 40)), random.normal(size=40)
    assert_same_bits(qcc.layer_norm(x, weight[None], weight), qcc.layer_norm(x, weight, weight))
    with pytest.raises(qcc.Error, match=r"\(5, 1\) does not span"):
        qcc.rms_norm(x, x[:, :1])


def test_a_first_slice_broadcasts_along_a_run_time_axis(random):
    x = random.normal(size=(3, 7))
    program = qcc.compile(lambda x: x - x[:, :1], qcc.Spec(("m", "n"), "float64"))
    assert_same_bits(program(x), x - x[:, :1])
