"""`qcc.resize`, against a matrix of weights for each axis."""

import math

import numpy as np
import pytest

import qcc
from tests.support.graphs import pick
from tests.support.machines import ANYWHERE, compiled, run


def kernel(mode, distance, a):
    d = abs(distance)
    if mode == "linear":
        return max(1 - d, 0)
    return (a + 2) * d**3 - (a + 3) * d**2 + 1 if d <= 1 else a * (d - 1) * (d - 2) ** 2 * (d < 2)


def matrix(old, new, mode="nearest", align_corners=False, antialias=False):
    result = np.zeros((new, old))
    for row in range(new):
        if mode == "nearest":
            result[row, math.floor(np.float32(row) * np.float32(old / new))] = 1
            continue
        step = (old - 1) / max(new - 1, 1) if align_corners else old / new
        place = row * step if align_corners else (row + 0.5) * step - 0.5
        for tap in range(old) if antialias else range(-3, old + 3):
            distance = (tap - place) / (max(step, 1) if antialias else 1)
            result[row, np.clip(tap, 0, old - 1)] += kernel(
                mode, distance, -0.5 if antialias else -0.75
            )
    return result / result.sum(1, keepdims=True)


def reference(x, size, **options):
    down, across = (matrix(*pair, **options) for pair in zip(x.shape[2:], size, strict=True))
    return down @ x @ across.T


OPTIONS = [
    {}, {"mode": "linear"}, {"mode": "cubic"}, {"mode": "linear", "align_corners": True},
    {"mode": "cubic", "align_corners": True}, {"mode": "cubic", "antialias": True},
    {"mode": "linear", "antialias": True},
]  # fmt: skip


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_on_arrays(options, random):
    x = random.standard_normal((2, 3, 7, 12), np.float32)
    for size in (14, 5), (1, 12), (3, 31):
        np.testing.assert_allclose(
            qcc.resize(x, size, **options), reference(x, size, **options), atol=1e-5
        )


@pytest.mark.seeds(9)
def test_run_time_sizes(seed, random):
    options = pick(random, OPTIONS)
    program = compiled(
        lambda x, n: qcc.resize(x, (x.shape[2] * 2, n), **options),
        qcc.Spec((1, 2, "h", "w"), "float32"),
        qcc.Size("n"),
        target=ANYWHERE[seed % 3],
    )
    for height, width, n in random.integers(1, 20, (3, 3)).tolist():
        x = random.standard_normal((1, 2, height, width), np.float32)
        np.testing.assert_allclose(
            program(x, n), reference(x, (2 * height, n), **options), atol=2e-5
        )


@pytest.mark.sweep("scale")
@pytest.mark.parametrize("scale", [1.2, 0.57, 1.15, 1 / 3])
def test_a_run_time_size_is_scaled_in_float64(scale):
    program = qcc.compile(lambda x: qcc.resize(x, scale=scale), qcc.Spec((1, 1, "n"), "int8"))
    for n in range(0, 1000, 5):
        assert program(np.ones((1, 1, n), "int8")).shape[2] == int(n * scale)


def test_a_scale_repeats_integers():
    program = qcc.compile(lambda x: qcc.resize(x, scale=1.5), qcc.Spec((1, 1, "n"), "int8"))
    assert run(program, np.int8([[[1, 2, 3]]])).tolist() == [[[1, 1, 2, 3]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a size or a scale"),
        ({"size": (2, 2, 2)}, "one number, or 2"),
        ({"scale": 0}, "must be positive"),
        ({"size": 2, "mode": "bilinear"}, "one of nearest, linear, cubic"),
        ({"size": 2, "align_corners": True}, "go with linear and cubic"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(qcc.Error, match=message):
        qcc.resize(np.ones((1, 1, 2, 2)), **options)
