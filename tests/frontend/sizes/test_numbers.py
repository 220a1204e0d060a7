"""Numbers that a traced function makes from sizes behave as Python's do."""

import math

import numpy as np
import pytest

import qcc
from tests.support.data import assert_same_bits

VECTOR = qcc.Spec(("n",), "float32")


def vector(n):
    return np.arange(1, n + 1, dtype=np.float32)


def comparisons(xp, x, n):
    return (
        x * ((n > 2) + (n > 1)),
        x * ((n / 2 > 1) + (n / 2 > 2)),
        x * -(n > 2),
        x * ((n > 2) / 4),
        x[: n - (n > 2)],
        x[((n > 1) & (n < 6)) * 2 :],
        xp.full(2, (n > 2) ^ (n > 5)),
        xp.full(2, (n > 2) | False),
    )


def bits(xp, x, n):
    signed, narrow = 3 - n, x.astype("int8")
    exact = signed >> 1, signed << 2, ~n, signed & 3, signed & -4, signed | 1, signed ^ 7
    return (
        *(narrow + number for number in exact),
        *(x * number for number in (n & 5, n ^ signed, 1 << n, 2**n, *divmod(7, n + 1))),
        x[n & 1 : n >> 1],
    )


def roundings(xp, x, n):
    halves = (3 - n) / 2
    return (
        *(x[: rounded(halves)] for rounded in (math.floor, math.ceil, math.trunc, round)),
        x[: round(n * 0.75)],
        x[: math.ceil(n / 3)],
        x[: math.floor(12 / (n + 1))],
    )


def choices(xp, x, n):
    return x * xp.maximum(n, 1), x[: xp.clip(n, 1, 3)], x[: xp.where(n > 2, n - 1, 1)]


def new_arrays(xp, x, n):
    return (
        xp.arange(n / 2),
        xp.arange(-1.5, n, 1.5, dtype="int32"),
        xp.arange(0, n, 1.5, dtype="int32"),
        xp.asarray([[n, 1], [2, np.size(x)]]),
    )


def huge_slices(xp, x, n):
    return x[:: 2**62], x[:: -(2**62)], x[-(2**62) : 2**62 : 4 - n], x[2**62 : -(2**62) : 4 - n]


@pytest.mark.parametrize(
    "function", [comparisons, bits, roundings, choices, new_arrays, huge_slices]
)
def test_as_in_python(function):
    program = qcc.compile(lambda x: function(qcc, x, x.shape[0]), VECTOR, target="generic")
    for n in (0, 1, 2, 3, 6, 8, 13):
        for actual, expected in zip(program(vector(n)), function(np, vector(n), n), strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("number", [lambda n: n**16, lambda n: n**17, lambda n: 2**n])
def test_a_number_never_wraps(number):
    def function(x):
        return x * number(x.shape[0])

    with pytest.raises(ValueError, match=r"too large for 64 bits; got n = 70"):
        qcc.compile(function, VECTOR, target="generic")(vector(70))
    jitted = qcc.jit(function)
    for x in map(vector, (2, 3, 70)):
        assert_same_bits(jitted(x), function(x))


@pytest.mark.parametrize(
    ("number", "fits", "wraps"),
    [
        (lambda n: 2**n * 2**n, 31, 32),
        (lambda n: 2**n + 2**n, 61, 62),
        (lambda n: (2**n - 1) * 8, 58, 61),
        (lambda n: (1 << n) * n, 56, 58),
        (lambda n: (3**n) ** 2, 19, 20),
        (lambda n: -(2**n) << 10, 52, 54),
        (lambda n: (n & 5) * 2**n, 53, 61),
        (lambda n: 2**n - 1, 62, 64),
    ],
)
def test_arithmetic_on_a_power_never_wraps(number, fits, wraps):
    def function(x):
        return x * number(x.shape[0])

    program = qcc.compile(function, VECTOR, target="generic")
    for x in map(vector, (0, 5, fits)):
        assert_same_bits(program(x), function(x))
    with pytest.raises(ValueError, match="too large for 64 bits"):
        program(vector(wraps))


def test_a_rounded_float_is_no_size():
    with pytest.raises(TypeError, match="only known at run time"):
        qcc.compile(lambda x: x[: math.floor(x.shape[0] * 0.7)], VECTOR)
