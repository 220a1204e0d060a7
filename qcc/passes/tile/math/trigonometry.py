"""Expands sin, cos, tan and arctan2."""

import math
from fractions import Fraction

from qcc.passes.tile.math import polynomials
from qcc.passes.tile.math.value import Value, pieces, where
from qcc.symbolic.dtypes import F32, F64

_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487")


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """Returns the low bits of an integer n, and the small r for which |x| is n pi/2 + r.

    It works in float64, where a product of n and a leading piece of pi/2 is exact for n up to 2^51
    with a fused multiply-add, and up to 2^30 without.
    """
    rest, narrow = abs(x).to(F64), x.dtype == F32
    n, turns = (rest * (2 / math.pi)).nearest_integer()
    widths = [53] * (1 if narrow else 2) if "fma" in x.native else [23] * (2 if narrow else 3)
    for piece in pieces(_HALF_PI, *widths):
        rest = n.fma(-piece, rest)
    # Where n is too large the rest means nothing, but the result must still be finite.
    return turns.to(x.bits.dtype), rest.to(x.dtype).at_least(-1).at_most(1)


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
    return _sine(*_quarter_turns(x)).times_sign_of(x)


def cos(x: Value) -> Value:
    turns, r = _quarter_turns(x)
    return _sine(turns + 1, r)


def tan(x: Value) -> Value:
    turns, r = _quarter_turns(x)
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
