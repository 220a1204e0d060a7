"""A power whose exact value the dtype can hold is exact."""

from fractions import Fraction

import numpy as np
import pytest

import qcc
from tests.support.data import assert_same_bits
from tests.support.machines import compiled, run
from tests.support.transformer import Builder


def exact_powers(random, dtype):
    """Bases r^d and exponents n/d, with d a power of two, so that the power is r^n."""
    rows, bits = [], np.finfo(dtype).nmant + 1
    while len(rows) < 2000:
        root, d, n = random.integers([1, 0, 0], [2 ** random.integers(1, 14), 4, 12]).tolist()
        if max(root**2**d, root**n) < 2**bits:
            scaled = root * Fraction(2) ** int(random.integers(-3, 4))
            rows.append([float(scaled**2**d), n / 2**d, float(scaled**n)])
    return np.array(rows, dtype).T.copy()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exact_powers(dtype, anywhere, random):
    base, exponent, expected = exact_powers(random, dtype)
    program = compiled(lambda x, y: x**y, base, exponent, target=anywhere)
    assert_same_bits(run(program, base, exponent), expected)


def test_other_powers_are_within_an_ulp(random):
    base, exponent = np.exp(random.uniform(-30, 30, 5000)), random.uniform(-20, 20, 5000)
    actual = qcc.compile(lambda x, y: x**y, base, exponent)(base, exponent)
    np.testing.assert_array_max_ulp(actual, base**exponent, 1)


def test_special_powers():
    values = np.array([0, 0.5, 1, 2, 3, 2.5, 1e-320, 1e300, np.finfo(float).max, np.inf, np.nan])
    base, exponent = (a.copy() for a in np.meshgrid(*[np.concatenate([values, -values])] * 2))
    with np.errstate(all="ignore"):
        expected = base**exponent
    actual = qcc.compile(lambda x, y: x**y, base, exponent)(base, exponent)
    np.testing.assert_allclose(actual, expected, rtol=3e-16, atol=1e-323)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("constant", [True, False])
def test_roots_of_integers_in_onnx(constant):
    b = Builder(18)
    x, half = b.input("x", "int64", [3]), np.array(0.5, np.float32)
    program = qcc.compile(b.model(b.Pow(x, half if constant else b.input("y", "float32", []))))
    assert program([49, 64, 17], *[half] * (not constant)).tolist() == [7, 8, 4]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_multiples_of_a_half(dtype, random):
    info, exponents = np.finfo(dtype), [n / 2 for n in range(-7, 8) if n != 1]
    ends = [0, 1, 4, 9, info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan]
    x = np.array([*ends, *np.exp2(random.uniform(info.minexp, info.maxexp - 1, 3000))], dtype)
    x = np.concatenate([x, -x])
    results = qcc.compile(lambda x: [x**y for y in exponents], x)(x)
    for actual, y in zip(results, exponents, strict=True):
        with np.errstate(all="ignore"):
            expected = np.power(x.astype(np.longdouble), np.full(x.shape, y)).astype(dtype)
        numbers = ~np.isnan(expected)
        assert (np.isnan(actual) == ~numbers).all()
        assert (np.signbit(actual) == np.signbit(expected))[numbers].all()
        np.testing.assert_array_max_ulp(actual[numbers], expected[numbers], 4)


def test_float32_powers_are_within_an_ulp(anywhere, random):
    base = np.exp2(random.uniform(-149, 128, 4000)).astype("float32")
    exponent = (random.uniform(-160, 140, 4000) / np.log2(base)).astype("float32")
    actual = run(compiled(lambda x, y: x**y, base, exponent, target=anywhere), base, exponent)
    with np.errstate(all="ignore"):
        expected = (base.astype("float64") ** exponent).astype("float32")
    np.testing.assert_array_max_ulp(actual, expected, 1)
