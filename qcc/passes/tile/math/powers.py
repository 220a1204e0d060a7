"""Expands C's `pow`. It is correctly rounded in nearly all cases, and so exact where it can be.

`exp(y log x)` magnifies the error of the logarithm. So float32 is computed in float64, by series
that are only as long as that needs. In float64, the estimate r is corrected by one Newton step,
`r (1 + y log x - log r)`, with both logarithms taken as pairs of floats.
"""

import math

import numpy as np

from qcc.passes.tile.math import formulas
from qcc.passes.tile.math.value import Value, where, where_rarely
from qcc.symbolic.dtypes import F32, F64

_TWO_THIRDS = 2 / 3, 3.700743415417188e-17
_SERIES_TERMS = 12
_LARGEST = float(np.finfo(F64).max)
_BEYOND_FLOAT32 = 200
"""An exponent of two that gives zero or infinity."""

Pair = tuple[Value, Value]
"""A number as a float, and what that float lacks of it."""


def power(x: Value, y: Value) -> Value:
    usual = (_narrow_power if x.dtype == F32 else _wide_power)(abs(x), y)
    is_special = formulas.is_abnormal(x) | formulas.is_abnormal(abs(y) + 1)
    return where_rarely(is_special, lambda: [_special_power(x, y, usual)], [usual])[0]


def _special_power(x: Value, y: Value, of_size: Value) -> Value:
    """`of_size` is the power of |x|, if that is finite and not 0, and y is finite."""
    size, floor = abs(x), formulas.floor_of
    whole = floor(y).apply("eq", y)
    odd = whole & floor(y * 0.5).apply("ne", y * 0.5)
    limit = where((size > 1) ^ (y > 0), x.like(0), math.inf)
    result = where((size > 0) & (size < math.inf) & (abs(y) < math.inf), of_size, limit)
    result = where(size.apply("eq", 1), 1, result)
    result = where(odd, result.with_sign_of(x), result)
    undefined = (x < 0) & (size < math.inf) & floor(y).apply("ne", y)
    result = where(undefined | x.is_nan | y.is_nan, math.nan, result)
    return where(x.apply("eq", 1) | y.apply("eq", 0), 1, result)


def _narrow_power(x: Value, y: Value) -> Value:
    n, m = formulas.exponent_and_mantissa(x.to(F64))
    s = (m - 1) / (m + 1)
    log2 = s.fma((s * s).polynomial([2 / (2 * k + 1) / math.log(2) for k in range(7)]), n)
    exponent = (log2 * y.to(F64)).at_least(-_BEYOND_FLOAT32).at_most(_BEYOND_FLOAT32)
    whole, shift = exponent.nearest_integer()
    rest = (exponent - whole).polynomial([math.log(2) ** k / math.factorial(k) for k in range(9)])
    return (rest.bits + (shift << 52)).view(F64).to(F32)


def _wide_power(x: Value, y: Value) -> Value:
    wanted = _product(_log(x), (y, y.like(0)))
    estimate = formulas.exp(wanted[0])
    r = estimate.at_most(_LARGEST)  # it may only just have overflowed
    reached = _log(r)
    error = (wanted[0] - reached[0]) + (wanted[1] - reached[1])
    return where(error * error < 2.0**-60, r.fma(error, r), estimate)  # one far off is kept


def _exact_sum(a: Value, b: Value) -> Pair:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _halves(a: Value) -> Pair:
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def _exact_product(a: Value, b: Value) -> Pair:
    product = a * b
    if "fma" in a.native:
        return product, a.fma(b, -product)
    (a1, a2), (b1, b2) = _halves(a), _halves(b)
    return product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2


def _product(a: Pair, b: Pair) -> Pair:
    high, low = _exact_product(a[0], b[0])
    return high, a[0].fma(b[1], a[1].fma(b[0], low))


def _log(x: Value) -> Pair:
    """log m = 2 s + 2 s^3 / 3 + 2 s^5 / 5 + ..., where s = (m - 1) / (m + 1)."""
    (n, m), (ln2_high, ln2_low) = formulas.exponent_and_mantissa_of_any(x), formulas.LN2[8]
    top, bottom = m - 1, _exact_sum(m, x.like(1))
    high = top / bottom[0]
    back = _exact_product(high, bottom[0])
    s = high, (top - back[0] - back[1] - high * bottom[1]) / bottom[0]
    square = _product(s, s)
    tail = square[0].polynomial([2 / (2 * k + 1) for k in range(2, _SERIES_TERMS + 2)]) * square[0]
    coefficient = _exact_sum(x.like(_TWO_THIRDS[0]), tail)
    rest = _product(_product(square, s), (coefficient[0], coefficient[1] + _TWO_THIRDS[1]))
    total, first_error = _exact_sum(n * ln2_high, s[0] * 2)
    total, second_error = _exact_sum(total, rest[0])
    return _exact_sum(total, first_error + second_error + (s[1] * 2 + rest[1]) + n * ln2_low)
