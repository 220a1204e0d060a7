"""Expands sin, cos, tan and arctan2."""

import math

from qcc.passes.tile.math import polynomials
from qcc.passes.tile.math.angles import quarter_turns
from qcc.passes.tile.math.value import Value, where
from qcc.symbolic.dtypes import F32


def _sine_and_cosine(r: Value) -> tuple[Value, Value]:
    """Taylor's series, which on an eighth of a turn is hardly longer than the best polynomial."""
    square, orders = r * r, range(1, 5 if r.dtype == F32 else 9)
    odd = square.polynomial([(-1) ** k / math.factorial(2 * k + 1) for k in orders])
    even = square.polynomial([(-1) ** k / math.factorial(2 * k) for k in orders])
    return (r * square).fma(odd, r), square.fma(even, 1)


def _sine(turns: Value, r: Value) -> Value:
    sine, cosine = _sine_and_cosine(r)
    value = where((turns & 1) > 0, cosine, sine)
    return value.times_sign_of(turns << 8 * r.dtype.itemsize - 2)


def sin(x: Value) -> Value:
    return _sine(*quarter_turns(x)).times_sign_of(x)


def cos(x: Value) -> Value:
    turns, r = quarter_turns(x)
    return _sine(turns + 1, r)


def tan(x: Value) -> Value:
    turns, r = quarter_turns(x)
    (sine, cosine), odd = _sine_and_cosine(r), (turns & 1) > 0
    return (where(odd, -cosine, sine) / where(odd, sine, cosine)).times_sign_of(x)


def arctan2(y: Value, x: Value) -> Value:
    """Measures the angle from the nearest axis or diagonal, where its tangent t is at most 1/2."""
    steep = abs(y) > abs(x)
    low, high = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    diagonal = (high - low < low) | (low >= math.inf)
    scale = where(high > 1, x.like(0.5), 1)  # so that the sum cannot overflow
    top = where(diagonal, (low - high) * scale, low)
    bottom = where(diagonal, low.fma(scale, high * scale), high)
    t = where(low.apply("eq", high), 0, top / bottom)  # two zeros or two infinities, too
    series = (t * t).polynomial(polynomials.ARCTAN_SHORT if x.dtype == F32 else polynomials.ARCTAN)
    angle = (t * (t * t)).fma(series, t) + where(diagonal, x.like(math.pi / 4), 0)
    angle = where(steep, math.pi / 2 - angle, angle)
    return where(x.bits < 0, math.pi - angle, angle).with_sign_of(y)
