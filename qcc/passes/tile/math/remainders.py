"""Expands the exact remainder of floats, and NumPy's `%` and `//` on top of it.

A library loops over the bits of the quotient. These take the same steps for any operands, so they
run in vectors.
"""

import math

from qcc.passes.tile.math.formulas import ROUNDINGS
from qcc.passes.tile.math.value import Value, where
from qcc.symbolic.dtypes import F32, F64, I64

_DIGIT = 28
"""A float32 times an integer of this many bits, and one to spare, is exact in float64."""


def _by_long_division(a: Value, b: Value) -> Value:
    """Divides float32 numbers, whose quotient has up to 277 bits."""
    rest, divisor = a.to(F64), b.to(F64)
    inverse = 1 / divisor
    for place in reversed(range(0, 277, _DIGIT)):
        digit, _ = (rest * (inverse * 2.0**-place)).nearest_integer()
        rest = digit.fma(divisor * -(2.0**place), rest)
    return where(rest < 0, rest + divisor, rest).to(F32)


def _integer_and_exponent(x: Value) -> tuple[Value, Value]:
    """Returns m and e for which a float64 is m 2^(e - 1074)."""
    exponent = (x.bits >> 52).at_least(1) - 1
    return x.bits - (exponent << 52), exponent


def _by_squaring(a: Value, b: Value) -> Value:
    """A quotient of float64 numbers has up to 2098 bits, too many for long division. But it is
    m 2^d / n in integers, and 2^d modulo n takes one squaring for each bit of d."""
    (m, high), (n, low) = _integer_and_exponent(a), _integer_and_exponent(b)
    inverse, d = 1 / n.to(F64), high - low

    def reduced(value: Value) -> Value:
        return value - (value.to(F64) * inverse).nearest_integer()[1] * n

    def times(p: Value, q: Value) -> Value:
        # Both products wrap, but the estimated quotient is so close that their difference fits.
        return p * q - (p.to(F64) * q.to(F64) * inverse).to(I64) * n

    power = reduced(d.like(1) << (d >> 6))
    for bit in reversed(range(6)):
        power = reduced(times(power, power) << ((d >> bit) & 1))
    rest = reduced(times(m, power))
    return where(rest < 0, rest + n, rest).to(F64) * (b / n.to(F64))


def fmod(x: Value, y: Value) -> Value:
    a, b = abs(x), abs(y)
    rest = where(a < b, a, (_by_long_division if x.dtype == F32 else _by_squaring)(a, b))
    return where((a < math.inf) & (b > 0), abs(rest).with_sign_of(x), math.nan)


def _is_opposed(rest: Value, y: Value) -> Value:
    return rest.times_sign_of(y) < 0


def remainder(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    return abs(where(_is_opposed(rest, y), rest + y, rest)).with_sign_of(y)


def floor_divide(x: Value, y: Value) -> Value:
    """Takes NumPy's steps, since their roundings show in a large quotient."""
    rest = fmod(x, y)
    near = (x - rest) / y
    near = where(_is_opposed(rest, y), near - 1, near)
    whole = near.apply("floor") if "round" in x.native else ROUNDINGS["floor"](near)
    whole = where(near - whole > 0.5, whole + 1, whole)
    return where(y.apply("eq", 0), x / y, abs(whole).with_sign_of(x).times_sign_of(y))
