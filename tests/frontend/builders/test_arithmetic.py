"""Pointwise ops give NumPy's types and bits, and the other functions keep their bounds."""

import math
from functools import cache

import mpmath
import numpy as np
import pytest

import qcc
from tests.support.data import BF16, DTYPES, FLOATS, INTEGERS, assert_same_bits, awkward
from tests.support.machines import RUNNABLE, compiled

TARGETS = list(dict.fromkeys([RUNNABLE[0], "generic", "sm_80"]))
pytestmark = pytest.mark.parametrize("target", TARGETS)


COMMON = "add multiply maximum minimum equal not_equal less less_equal greater logical_xor"
BITS = "bitwise_and bitwise_or bitwise_xor invert"
NUMBERS = "subtract negative absolute square sign divide"
UFUNCS = {
    "b": f"{COMMON} {BITS} absolute",
    "i": f"{COMMON} {BITS} {NUMBERS} left_shift right_shift floor_divide remainder",
    "f": f"{COMMON} {NUMBERS} sqrt rint floor ceil trunc reciprocal isnan isinf isfinite",
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.sweep("dtype", quick=4)
def test_ufuncs(dtype, target):
    kind = "f" if dtype in FLOATS else "i" if dtype in INTEGERS else "b"
    ufuncs = [getattr(np, name) for name in UFUNCS[kind].split()]
    a, b = awkward(dtype, seed=1), awkward(dtype, seed=2)
    if kind == "i":
        b[:70], a[70:74], b[70:74] = np.arange(70), np.iinfo(dtype).min, np.array(-1).astype(dtype)

    def function(a, b):
        return [ufunc(*(a, b)[: ufunc.nin]) for ufunc in ufuncs]

    with np.errstate(all="ignore"):
        expected = function(a, b)
    results = compiled(function, a, b, target=target)(a, b)
    for ufunc, actual, wanted in zip(ufuncs, results, expected, strict=True):
        print(ufunc)
        assert_same_bits(actual, wanted, ufunc.__name__ not in ("maximum", "minimum", "sign"))


def saturated(x, dtype):
    info = np.iinfo(dtype)
    clamped = (0 if math.isnan(v) else int(max(info.min, min(info.max, v))) for v in x.tolist())
    return np.array(list(clamped), dtype)


def nearest_bfloat16(x):
    """By exact arithmetic, since NumPy extensions have rounded such casts twice."""
    with mpmath.workprec(8):
        rounded = np.array([float(+mpmath.mpf(v)) for v in x.tolist()])
    wide = x.astype(np.float64)
    subnormal = np.rint(wide * 2.0**133) * 2.0**-133
    return np.where(abs(wide) < 2.0**-126, subnormal, rounded).astype(BF16)


@pytest.mark.parametrize("source", DTYPES, ids=str)
@pytest.mark.sweep("source", quick=4)
def test_casts(source, target):
    x = awkward(source, 900)
    results = compiled(lambda x: [x.astype(t) for t in DTYPES], x, target=target)(x)
    for dtype, actual in zip(DTYPES, results, strict=True):
        with np.errstate(all="ignore"):
            if source in FLOATS and dtype in INTEGERS:
                expected = saturated(x.astype(np.float64), dtype)
            elif dtype == BF16 and source.itemsize >= 4:
                expected = nearest_bfloat16(x)
            else:
                expected = x.astype(dtype)
        assert_same_bits(actual, expected)


def test_every_float16_converts_both_ways(target):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = (wide[:-1] + wide[1:]) / 2
        x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
        expected = x.astype(np.float16)
    program = compiled(lambda h, x: (h.astype("f4"), x.astype("f2")), halves, x, target=target)
    for actual, wanted in zip(program(halves, x), (wide, expected), strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.seeds(4)
def test_promotion(seed, random, target):
    arrays = [awkward(DTYPES[i], 50) for i in random.choice(len(DTYPES), 4)]

    def function(a, b, c, d):
        return (
            a + b,
            c * d,
            a / c,
            b * 3,
            c + 0.1,
            np.float32(2) * d,
            a < 300,
            2.5 - b,
            np.where(a, b, 1),
        )

    with np.errstate(all="ignore"):
        expected = function(*arrays)
    for actual, wanted in zip(
        compiled(function, *arrays, target=target)(*arrays), expected, strict=True
    ):
        assert_same_bits(actual, wanted)


def test_views_of_other_widths(target):
    x = awkward("int32", 24).reshape(3, 8)

    def function(x):
        return (
            x.view("int8"),
            x.view("uint16"),
            x.view("float32"),
            x.view("int64"),
            x.view("u1").view("u4"),
        )

    for actual, wanted in zip(compiled(function, x, target=target)(x), function(x), strict=True):
        assert_same_bits(actual, wanted)


def sigmoid(x):
    return 1 / (1 + mpmath.exp(-x))


EXACT = {
    "gelu": (qcc.gelu, lambda x: x * mpmath.ncdf(x)),
    "gelu_tanh": (
        lambda x: qcc.gelu(x, approximate="tanh"),
        lambda x: x * sigmoid(mpmath.sqrt(8 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3)),
    ),
    "silu": (qcc.silu, lambda x: x * sigmoid(x)),
    "sigmoid": (qcc.sigmoid, sigmoid),
    "tanh": (qcc.tanh, mpmath.tanh),
    "erf": (qcc.erf, mpmath.erf),
    "exp": (qcc.exp, mpmath.exp),
    "log": (qcc.log, mpmath.log),
}


@cache
def exactly_at(name, value):
    with mpmath.workprec(80):
        return float(EXACT[name][1](mpmath.mpf(value)))


def exactly(name, x):
    return np.array([exactly_at(name, value) for value in x.tolist()])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", EXACT)
def test_functions_keep_their_bounds(name, dtype, target, random):
    info = np.finfo(dtype)
    x = np.concatenate(
        [random.uniform(-7, 7, 1500), random.normal(0, 30, 200), 2.0 ** np.arange(-60, 5)]
    )
    if name == "exp":
        x = np.append(x, np.linspace(np.log(info.smallest_subnormal), np.log(info.max) - 0.01, 300))
        x = x[x < np.log(info.max)]
    if name == "log":
        x = np.append(abs(x), 2 ** np.linspace(info.minexp - info.nmant, info.maxexp - 0.01, 300))
    x = x.astype(dtype)
    actual, exact = compiled(EXACT[name][0], x, target=target)(x), exactly(name, x)
    if name in ("exp", "log", "tanh", "erf"):
        bound = 4 * np.spacing(abs(exact).astype(dtype))
    else:
        bound = (1e-6 if dtype == np.float32 else 1e-15) * np.maximum(1, abs(exact))
    assert np.all(abs(actual - exact) <= bound), (abs(actual - exact) / bound).max()


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_gelu_keeps_its_bound_where_polynomial_intervals_meet(name, target):
    joints = (np.arange(-17, 17, dtype=np.float32) + 0.5) * 0.375
    x = np.concatenate([joints + steps * np.spacing(joints) for steps in range(-3, 4)])
    actual, exact = compiled(EXACT[name][0], x, target=target)(x), exactly(name, x)
    assert np.all(abs(actual - exact) <= 1e-6 * np.maximum(1, abs(exact)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_at_the_ends_of_their_domains(dtype, target):
    big, inf, nan = np.finfo(dtype).max, np.inf, np.nan
    x = np.array([-big, -0.0, big, inf, nan], dtype)
    expected = {
        "gelu": [0, 0, big, inf, nan], "gelu_tanh": [0, 0, big, inf, nan],
        "silu": [0, 0, big, inf, nan], "sigmoid": [0, 0.5, 1, 1, nan],
        "tanh": [-1, 0, 1, 1, nan], "erf": [-1, 0, 1, 1, nan],
        "exp": [0, 1, inf, inf, nan], "log": [nan, -inf, np.log(big), inf, nan],
    }  # fmt: skip
    results = compiled(lambda x: [EXACT[name][0](x) for name in expected], x, target=target)(x)
    for actual, wanted in zip(results, expected.values(), strict=True):
        np.testing.assert_allclose(actual, np.array(wanted, dtype), rtol=2e-7, atol=0)


def test_the_two_gelus_at_one(target):
    x = np.ones(1, np.float32)
    results = compiled(lambda x: (qcc.gelu(x), qcc.gelu(x, "tanh")), x, target=target)(x)
    assert np.concatenate(results) == pytest.approx([0.8413447, 0.8411920], abs=1e-6)
