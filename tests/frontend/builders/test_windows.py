"""Convolution and pooling, against loops over their taps."""

import numpy as np
import pytest

import qcc
from tests.support.data import assert_same_bits, integers
from tests.support.machines import compiled, run


def taps_of(x, kernel, stride, padding, dilation, fill=0):
    """Yields each tap, and the elements that it meets."""
    x = np.pad(x, [(0, 0), (0, 0), *padding], constant_values=fill)
    for tap in np.ndindex(*kernel):
        axes = zip(tap, kernel, stride, dilation, x.shape[2:], strict=True)
        yield tap, x[..., *(slice(t * d, n - (k - 1 - t) * d, s) for t, k, s, d, n in axes)]


def convolved(x, w, groups, **geometry):
    def by_group(part, weights):
        pairs = zip(np.split(part, groups, 1), np.split(weights, groups), strict=True)
        return np.concatenate([np.einsum("nc...,oc->no...", *pair) for pair in pairs], 1)

    return sum(by_group(part, w[..., *t]) for t, part in taps_of(x, w.shape[2:], **geometry))


def random_case(random):
    rank, groups = int(random.integers(1, 4)), int(random.integers(1, 4))
    kernel, stride, dilation = random.integers(1, [[4], [4], [3]], (3, rank)).tolist()
    geometry = {"stride": stride, "dilation": dilation}
    geometry["padding"] = random.integers(3, size=(rank, 2)).tolist()
    inputs, outputs = random.integers(1, 4, 2).tolist()
    return integers(random, (outputs * groups, inputs, *kernel)), groups, geometry


@pytest.mark.seeds(6)
def test_random_convolutions(seed, anywhere, random):
    (w, groups, geometry), is_float = random_case(random), seed % 2 == 0
    points = integers(random, len(w))
    options = {} if is_float else {"x_zero_point": 3, "w_zero_point": points}
    dtype, bias = "float32" if is_float else "int8", np.arange(len(w), dtype="i4")
    spec = qcc.Spec(("n", w.shape[1] * groups, *"dhw"[5 - w.ndim :]), dtype)

    def layer(x):
        y = qcc.conv(x, w.astype(dtype), groups=groups, **geometry, **options)
        return qcc.relu(y.astype("int32") + bias.reshape(-1, *[1] * (w.ndim - 2)))

    program = compiled(layer, spec, target=anywhere)
    exact = w.astype(int) - (0 if is_float else points.reshape(-1, *[1] * (w.ndim - 1)))
    for batch, *sizes in (1, 5, 5, 5), (2, 6, 5, 19):
        x = integers(random, (batch, spec.shape[1], *sizes[5 - w.ndim :]))
        expected = convolved(x.astype(int) - 3 * (not is_float), exact, groups, **geometry)
        expected = np.maximum(expected.T + bias[:, None], 0).T.astype("int32")
        assert_same_bits(run(program, x.astype(dtype)), expected)


@pytest.mark.seeds(20)
def test_a_transposed_convolution_is_the_adjoint(seed, random):
    w, groups, geometry = random_case(random)
    x = integers(random, (2, w.shape[1] * groups, *random.integers(5, 9, w.ndim - 2))).astype(float)
    y = qcc.conv(x, w := w.astype(float), groups=groups, **geometry)
    assert_same_bits(y, convolved(x, w, groups, **geometry))
    axes = zip(x.shape[2:], w.shape[2:], *geometry.values(), strict=True)
    extra = [(n + sum(p) - (k - 1) * d - 1) % s for n, k, s, d, p in axes]
    back = qcc.conv_transpose(y, w, groups=groups, output_padding=extra, **geometry)
    assert back.shape == x.shape and np.vdot(back, x) == np.vdot(y, y)


def test_same_padding_and_ceil_mode():
    def layers(x):
        three, two = np.ones((1, 1, 3)), np.ones((1, 1, 2))
        return (
            qcc.conv(x, three, padding="same", dilation=2),
            qcc.conv(x, two, np.zeros(1), padding="same"),
            qcc.conv(x, two, padding="same", stride=2),
            qcc.conv_transpose(x, two, stride=2, padding=[(1, 4)]),
            qcc.avg_pool(x, 2, padding=1, ceil_mode=True),
            qcc.avg_pool(x, 3, stride=2, padding=1, count_include_pad=False),
            qcc.avg_pool(x, 2, ceil_mode=True),
            qcc.max_pool(-x, 2, padding=1, ceil_mode=True),
        )

    expected = [
        [4, 6, 9, 6, 8], [3, 5, 7, 9, 5], [3, 7, 5], [1, 2, 2, 3, 3], [0.5, 2.5, 4.5],
        [1.5, 3, 4.5], [1.5, 3.5, 5], [-1, -2, -4],
    ]  # fmt: skip
    program = qcc.compile(layers, qcc.Spec((1, 1, "n"), "float64"), target="generic")
    for function in layers, program:
        assert [y[0, 0].tolist() for y in function(np.arange(1.0, 6)[None, None])] == expected


def test_max_pooling(anywhere, random):
    geometry = {"stride": (2, 1), "padding": [(1, 1), (0, 1)], "dilation": (1, 2)}
    spec, x = qcc.Spec((2, 3, "h", "w"), "int8"), integers(random, (2, 3, 7, 21))
    program = compiled(lambda x: qcc.max_pool(x, (3, 2), **geometry), spec, target=anywhere)
    parts = [part for _, part in taps_of(x, (3, 2), fill=-128, **geometry)]
    assert_same_bits(run(program, x), np.max(parts, 0))
    with pytest.raises(qcc.Error, match=r"a window of 3 does not fit.*w = 1"):
        program(x[..., :1])


def test_a_cpu_does_not_hold_the_windows():
    w, spec = np.ones((16, 16, 3, 3), np.float32), qcc.Spec((1, 16, "h", "w"), "float32")
    program = qcc.compile(lambda x: qcc.conv(x, w, padding=1), spec, target="generic", threads=1)
    assert program.workspace_size(h=500, w=500) < 2.1 * 16 * 500 * 500 * 4


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 3, 3), {}, "the weights take 3 channels"),
        ((4, 4, 3, 3), {}, "weights have the input's rank"),
        ((4, 4, 9), {}, "a window of 9 does not fit"),
        ((3, 2, 3), {"groups": 2}, "groups=2 must divide"),
        ((4, 4, 3), {"stride": 0}, "stride is a number from 1 up"),
        ((4, 4, 3), {"padding": "full"}, "padding is a number"),
        ((4, 4, 3), {"bias": np.ones(3)}, r"bias: expected shape \(4,\)"),
    ],
)
def test_what_is_refused(shape, options, message):
    with pytest.raises(qcc.Error, match=message):
        qcc.conv(np.ones((1, 4, 8)), np.ones(shape), **options)


def test_branches_share_one_padded_copy(random):
    x = random.integers(-4, 4, (2, 8, 9)).astype("f4")
    filters = [random.integers(-4, 4, (8, 8, taps)).astype("f4") for taps in (3, 7, 5)]

    def branches(x):
        y = qcc.conv(x, filters[0])
        return [qcc.conv(np.maximum(y, n // 2), w, padding=n + 2) for n, w in enumerate(filters)]

    program = qcc.compile(branches, qcc.Spec(("batch", 8, "n"), "float32"))
    assert program.ir("canonicalize").count("qcc.concat") == 2
    for pair in zip(program(x), branches(x), strict=True):
        np.testing.assert_array_equal(*pair)
