"""Each pattern of `canonicalize` meets graphs that it should rewrite, and graphs that only look
like them, on inputs with infinities and NaN. The graph must mean the same before and after."""

import math
from dataclasses import replace

import numpy as np
import pytest

import qcc
from qcc import evaluator
from qcc.api import driver
from qcc.dialects import text
from qcc.frontend.trace.tracer import trace
from tests.support.data import BF16
from tests.support.graphs import pick
from tests.support.machines import ANYWHERE, compiled

F32 = np.dtype("float32")
TOLERANCES = {
    np.dtype("float16"): 1e-2,
    np.dtype(BF16): 8e-2,
    F32: 2e-5,
    np.dtype("float64"): 1e-12,
}


class Draw:
    """Makes a pattern's choices. Each is usually the one that matches."""

    def __init__(self, random, dtype):
        self.random, self.dtype = random, np.dtype(dtype)

    def one_of(self, *choices):
        return pick(self.random, choices)

    def mostly(self, usual, *misses):
        return usual if self.random.random() < 0.88 else self.one_of(*misses)

    def number(self, usual):
        misses = usual * 1.2, -usual, usual + 1, 0, np.inf
        return np.array(self.mostly(usual, *misses), self.dtype)

    def commuted(self, function, a, b):
        return function(*self.one_of((a, b), (b, a)))

    def array(self, *shape):
        return self.random.normal(size=shape).astype(self.dtype)

    def poisoned(self, arrays):
        """Puts a few special values into one of the float arrays."""
        arrays = [array.copy() for array in arrays]
        flat = self.one_of(*(a for a in arrays if a.dtype != bool)).reshape(-1)
        for at in self.random.integers(flat.size, size=2):
            flat[at] = self.one_of(np.inf, -np.inf, np.nan, 0, -0.0)
        return arrays


def gelu(draw):
    def function(x, other):
        def same():
            return draw.mostly(x, other, -x)

        if draw.one_of("erf", "tanh") == "erf":
            scaled = draw.one_of(same() / draw.number(2**0.5), same() * draw.number(0.5**0.5))
            gate = draw.mostly(qcc.erf, qcc.tanh)(scaled)
        else:
            cube = draw.one_of(same() ** draw.mostly(3, 2, 4), same() * (same() * same()))
            cubic = draw.commuted(
                draw.mostly(np.add, np.subtract), same(), draw.number(0.044715) * cube
            )
            gate = draw.mostly(qcc.tanh, qcc.erf)(cubic * draw.number(math.sqrt(2 / math.pi)))
        factors = [draw.number(0.5), same(), draw.commuted(np.add, draw.number(1), gate)]
        a, b, c = (factors[n] for n in draw.random.permutation(3))
        return draw.commuted(np.multiply, a, b * c)

    return function, [draw.array(4, 6) * draw.dtype.type(2), draw.array(4, 6)]


def norm(draw):
    def mean(x):
        axis = draw.mostly(-1, 0)
        total = draw.mostly(qcc.sum, qcc.max)(x, axis, keepdims=True)
        return draw.one_of(qcc.mean(x, axis, keepdims=True), total / draw.number(x.shape[axis]))

    def function(x, other):
        def centred():
            return draw.mostly(x, other) - mean(draw.mostly(x, other))

        top, again = draw.one_of((x, x), (centred(), centred()))
        variance = mean(again * draw.mostly(again, other)) + draw.one_of(1e-5, 0)
        return top / draw.mostly(qcc.sqrt, qcc.abs)(variance)

    x = draw.array(6, 6)
    x[2] = 0
    return function, [x, draw.array(6, 6)]


def scores(draw):
    def function(q, k, mask):
        product, root = q @ k.mT, draw.number(draw.one_of(3, 8))
        scaled = draw.mostly(product / root, root / product, product / mask)
        return qcc.softmax(draw.one_of(scaled, scaled + mask), draw.mostly(-1, 0))

    return function, [draw.array(5, 8), draw.array(7, 8), draw.array(7)]


def softmax_times(draw):
    def function(x, v):
        weights = qcc.softmax(x, draw.mostly(-1, 0, None))
        weights = draw.mostly(weights, weights.T, weights * 2, weights.astype("float64"))
        return draw.mostly(weights @ v, v @ weights, weights @ v[0]), draw.one_of(x, weights)

    x = draw.array(6, 6)
    x[1] = draw.one_of(-np.inf, 0)
    return function, [x, draw.array(6, 6)]


def attention(draw):
    dtype = draw.dtype
    lowest = float(np.finfo("f2" if dtype == "f2" else "f4").min) * (0.99 if dtype == BF16 else 1)
    group, length = draw.one_of(1, 2), draw.one_of(1, 7)

    def repeated(x):
        spread = np.broadcast_to(x[:, None], (2, group, *x.shape[1:]))
        return draw.mostly(spread, spread.swapaxes(0, 1)).reshape(2 * group, *x.shape[1:])

    def function(q, k, v, bias, keys, queries):
        def masked(s):
            fill = np.array(draw.one_of(-np.inf, lowest, -1e4, 0), dtype)
            hidden = draw.one_of(keys, queries, ~keys | queries)
            return draw.one_of(
                qcc.where(hidden, fill, s),
                qcc.where(hidden, s, fill),
                draw.commuted(np.add, s, bias),
                s + qcc.where(hidden, fill, np.zeros((), dtype)),
                draw.mostly(s, s - bias, s * draw.number(0.5), qcc.where(hidden, bias, s)),
            )

        s = (draw.one_of(q, q * draw.number(0.5)) @ repeated(k).mT).astype(dtype)
        s = draw.one_of(s, s / draw.number(2), draw.commuted(np.multiply, s, draw.number(0.25)))
        for _ in range(draw.one_of(0, 1, 2, 3)):
            s = masked(s)
        weights = qcc.softmax(draw.one_of(s, s.astype("float32")), draw.mostly(-1, -2)).astype(
            dtype
        )
        if draw.one_of(False, True):
            weights = qcc.where(weights != weights, draw.number(0), weights)
        return weights @ repeated(v)

    bias = draw.array(length, 9)
    bias[0, :2] = draw.one_of(0, -np.inf)
    flags = [draw.random.random(shape) < 0.4 for shape in ((9,), (length, 1))]
    q, k, v = draw.array(2 * group, length, 8), draw.array(2, 9, 8), draw.array(2, 9, 4)
    return function, [q * dtype.type(0.5), k, v, bias, *flags]


def layouts(draw):
    w = draw.array(4, 4, 3, 3)
    steps = [
        lambda y, x: y + x[:1, :1, :1, :1],
        lambda y, x: np.maximum(y, y[..., :1]),
        lambda y, x: y.transpose(*draw.random.permutation(4)),
        lambda y, x: y[:, ::-1, 1:],
        lambda y, x: y[:, 0][:, None],
        lambda y, x: y.reshape(y.shape[0], -1, y.shape[-1], 1),
        lambda y, x: y.reshape(-1, 1, *y.shape[2:]),
        lambda y, x: y.reshape(y.shape[::-1]),
        lambda y, x: y.max(draw.one_of(0, 1, 2, 3), keepdims=True),
        lambda y, x: qcc.concat([y, -y], draw.one_of(0, 1, 2, 3)),
        lambda y, x: qcc.take(y, np.array([0, -1, 0]), draw.one_of(1, 2, 3)),
        lambda y, x: qcc.max_pool(y, 2, stride=1, padding=1),
        lambda y, x: np.broadcast_to(y[:1], (2, *y.shape[1:])),
    ]

    def function(x):
        y = qcc.conv(x, w, padding=1)
        for _ in range(4):
            y = draw.one_of(*steps)(y, x) if min(y.shape[2:]) > 1 else -y
        return y

    return function, [draw.array(2, 4, 6, 7)]


PATTERNS = {
    gelu: lambda before, after: "qcc.gelu" in after,
    norm: lambda before, after: "func.return %mul" in after,
    scores: lambda before, after: "qcc.div %matmul" in before and "qcc.div %matmul" not in after,
    softmax_times: lambda before, after: "qcc.mul %matmul" in after,
    attention: lambda before, after: "qcc.attention" in after,
    layouts: lambda before, after: before.count("layout") != after.count("layout"),
}
"""How each is drawn, and how to tell that it was rewritten."""


def imported(function, inputs):
    specs = [qcc.Spec(array.shape, array.dtype) for array in inputs]
    return replace(trace(function, specs), recognize_operators=True)


def assert_means_the_same(actual, expected, tolerance, graph):
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = ours.astype("f8"), theirs.astype("f8")
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=graph)


@pytest.mark.seeds(3)
@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.__name__)
def test_a_graph_means_the_same_after(pattern, seed, random):
    rewritten = []
    for _ in range(40):
        draw = Draw(random, pick(random, [F32, F32, *TOLERANCES]))
        function, inputs = pattern(draw)
        pipeline = driver.recipe(imported(function, inputs), []).pipeline
        graphs = pipeline.source, pipeline.after("canonicalize", verifying=True)
        before, after = map(text.show, graphs)
        rewritten.append(PATTERNS[pattern](before, after))
        for given in (inputs, draw.poisoned(inputs), draw.poisoned(inputs)):
            expected, actual = (evaluator.evaluate(g, pipeline.target, given) for g in graphs)
            assert_means_the_same(actual, expected, TOLERANCES[draw.dtype], before)
    assert any(rewritten) and not all(rewritten)


@pytest.mark.seeds(9)
def test_recognized_attention_compiles_to_what_it_means(seed, random):
    draw = Draw(random, [F32, F32, "float16", BF16][seed % 4])
    while True:
        function, inputs = attention(draw)
        pipeline = driver.recipe(graph := imported(function, inputs), []).pipeline
        if "fills" in text.show(pipeline.after("canonicalize")):
            break
    program = compiled(graph, target=ANYWHERE[seed % 3])
    for given in (inputs, *(draw.poisoned(inputs) for _ in range(6))):
        expected = evaluator.evaluate(pipeline.source, pipeline.target, given)
        assert_means_the_same([program(*given)], expected, TOLERANCES[draw.dtype], program.ir())


def test_a_fill_replaces_a_score_whatever_it_was():
    i, j = np.indices((2, 2), "f4")
    ones, v, lowest = np.ones((1, 2, 1), "f4"), np.float32([[[1], [3]]]), np.finfo("f4").min

    def attended(mask, k=ones):
        def function(q, k, v):
            return qcc.softmax(mask(q @ k.mT)) @ v

        program = qcc.compile(imported(function, [ones, k, v]))
        assert "qcc.attention" in program.ir("canonicalize")
        return program(ones, k, v).ravel().tolist()

    with np.errstate(all="ignore"):
        bias = -np.log1p(i - j)
    assert attended(lambda s: qcc.where(j > i, -np.inf, s + bias)) == pytest.approx([1, 7 / 3])
    assert attended(lambda s: qcc.where(j > 0, -np.inf, s), np.float32([[[1], [np.nan]]])) == [1, 1]
    assert attended(lambda s: qcc.where(i > 0, lowest, qcc.where(j > 0, lowest, s))) == [1, 2]


@pytest.mark.parametrize("length", [300, "n"])
def test_a_weighted_mean_of_large_values_is_finite(length):
    def function(q, k, v):
        return qcc.softmax(q @ k.mT) @ v, qcc.attention(q, k, v)

    q, v = np.zeros((1, 5, 8), "f4"), np.full((1, 300, 8), 2.0**127, "f4")
    program = qcc.compile(function, q, *[qcc.Spec((1, length, 8), "f4")] * 2)
    for result in program(q, v * 0, v):
        np.testing.assert_allclose(result, 2.0**127, rtol=1e-6)
