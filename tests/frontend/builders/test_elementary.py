"""Trigonometry and logarithms keep their bounds, and remainders of floats have NumPy's bits."""

from functools import cache
from itertools import product

import mpmath
import numpy as np
import pytest

import qcc
from tests.support.data import FLOATS, assert_same_bits, awkward
from tests.support.machines import RUNNABLE, compiled

TARGETS = [RUNNABLE[0], "generic", "sm_80"]

EXACT = {
    "sin": mpmath.sin, "cos": mpmath.cos, "tan": mpmath.tan, "expm1": mpmath.expm1,
    "log1p": mpmath.log1p, "log2": lambda x: mpmath.log(x, 2), "log10": mpmath.log10,
    "arctan2": mpmath.atan2,
}  # fmt: skip
NEAREST_TO_A_TURN = {"float32": [16367173 * 2.0**72], "float64": [6381956970095103 * 2.0**797]}


@cache
def elementary(dtype, target):
    def function(x, y):
        return [getattr(qcc, name)(*(x, y)[: getattr(np, name).nin]) for name in EXACT]

    program = compiled(function, *[qcc.Spec(("n",), dtype)] * 2, target=target)
    return lambda x, y: dict(zip(EXACT, program(x, y), strict=True))


def every_pair(dtype):
    info = np.finfo("f4" if dtype.kind != "f" else dtype)
    ends = [0, info.smallest_subnormal, 3 * info.smallest_subnormal, info.tiny, 0.1, 1, 3]
    ends = np.array([*ends, info.max / 1.5, info.max, np.inf, np.nan])
    with np.errstate(all="ignore"):
        return [side.ravel().astype(dtype) for side in np.meshgrid(*[np.append(ends, -ends)] * 2)]


@cache
def cases(dtype):
    """Returns operands, and each function's exact values."""
    random, (ends, other_ends) = np.random.default_rng(0), every_pair(np.dtype(dtype))
    turns = random.integers(1, 600_000, 100) * (np.pi / 2)  # where the reduction cancels most
    x = [random.uniform(-limit, limit, 150) for limit in (1, 7, 100, 1e6)]
    huge = 2 ** random.uniform(25, np.finfo(dtype).maxexp - 1e-3, 400) * random.choice([-1, 1], 400)
    x = np.concatenate(
        [*x, huge, NEAREST_TO_A_TURN[dtype], turns, [88.7, 709.7], awkward(dtype, 450), ends],
        dtype=dtype,
    )
    y = np.concatenate([random.permutation(x[: -ends.size]), other_ends])
    exact = {}
    for name, function in EXACT.items():
        operands = (x, y)[: getattr(np, name).nin]
        with np.errstate(all="ignore"), mpmath.workprec(80):
            exact[name] = values = getattr(np, name)(*(side.astype("f8") for side in operands))
            ordinary = np.isfinite([values, *operands]).all(0) & np.all(operands, 0)
            for at in np.flatnonzero(ordinary & (dtype == "float64")):
                values[at] = function(*(side[at] for side in operands))
    return x, y, exact


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_bounds_and_special_values(dtype, target):
    x, y, exact = cases(dtype)
    for name, actual in elementary(dtype, target)(x, y).items():
        with np.errstate(all="ignore"):
            rounded, error = exact[name].astype(dtype), abs(actual - exact[name])
        special = ~np.isfinite(rounded) | (exact[name] == 0)
        assert_same_bits(actual[special], rounded[special])
        assert (error[~special] / np.spacing(abs(rounded[~special]))).max() <= 4, name
        if name in ("sin", "cos"):
            assert error[~special].max() <= 2e-7
    assert_exact_at_powers(dtype, target)


def test_a_small_angle_has_the_same_bits_beside_a_large_one(anywhere, random):
    x = random.uniform(-100, 100, 70).astype("f4")
    program = compiled(qcc.sin, x, target=anywhere)
    alone = program(x)
    x[::7] = 1e20
    assert_same_bits(np.delete(program(x), np.s_[::7]), np.delete(alone, np.s_[::7]))
    assert program(x)[0] == pytest.approx(0.6565767)


@pytest.mark.parametrize("stage", ["expand-math", "vectorize"])
def test_the_branch_for_large_angles_survives_a_dump(stage, tmp_path):
    x = np.array([1, 1.7e18, 1e20, -3e38], "bfloat16")
    (path := tmp_path / "cos.mlir").write_text(qcc.compile(qcc.cos, x).ir(stage))
    for actual in (qcc.evaluate(path, x), qcc.compile(path)(x)):
        assert_same_bits(actual, np.cos(x.astype("f8")).astype(x.dtype))


def assert_exact_at_powers(dtype, target):
    """The logarithm of a power of its base is exact."""
    info, tens = np.finfo(dtype), 11 if dtype == "float32" else 23
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    x = np.append(np.ldexp(1.0, twos), [float(10**n) for n in range(tens)]).astype(dtype)
    results = elementary(dtype, target)(x, x)
    assert_same_bits(results["log2"][:-tens], twos.astype(dtype))
    assert_same_bits(results["log10"][-tens:], np.arange(tens, dtype=dtype))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *product(["float32", "float64"], TARGETS),
        *product(["float16", "bfloat16", "int8"], ["host"]),
    ],
)
@pytest.mark.sweep("name", quick=3)
def test_remainders(name, target):
    dtype = np.dtype(name)
    a, b = awkward(dtype, 3000, seed=1), awkward(dtype, 3000, seed=2)
    if dtype in FLOATS:
        a, b = map(np.append, (a, b), every_pair(dtype))

    def function(a, b):
        return a % b, a // b, np.fmod(a, b)

    with np.errstate(all="ignore"):
        expected = function(a, b)
    for actual, wanted in zip(compiled(function, a, b, target=target)(a, b), expected, strict=True):
        assert_same_bits(actual, wanted)
