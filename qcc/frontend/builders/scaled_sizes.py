"""`int(n * scale)` of a run-time size, with the product rounded to a float as the model rounds it.

In float32, 0.7 is 0.69999999, and yet `int(10 * 0.7)` is 7, since the product rounds up to 7.0. Let
`N` be the integer nearest to the exact product. The result is `N`, unless the product falls short
of it by more than half an ulp, and then it is `N - 1`. Half an ulp below `N` is
`2**(bit_length(N - 1) - 25)` in float32, so the test compares the bit lengths of two integers.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from qcc.frontend.builders.ratios import Ratio
from qcc.frontend.graph import solver
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import F32, F64, DType
from qcc.symbolic.expr import ONE, ZERO, Expr, maximum, minimum, total

_LONGEST = 2**23
"""Up to here, float32 holds each integer and each half."""
_OCTAVES = 8
"""A scale that is computed from sizes lies within so many powers of two of 1."""
SMALLEST_SCALE = 2.0**-14
"""With a smaller one, the test would not fit in 64 bits."""


def scaled(length: Expr, scale: float, dtype: DType) -> Expr:
    """Returns `int(length * scale)` for a product in float32 or float64."""
    if not 0 < scale < math.inf:
        raise InvalidValue(f"a scale must be positive, got {scale}")
    if length.constant is not None:
        return Expr.of(math.floor(dtype.type(length.constant) * dtype.type(scale)))
    if ratio := Ratio.of(scale):
        return length * ratio.top // ratio.bottom
    if scale < SMALLEST_SCALE:
        raise InvalidValue(f"the run-time size {length} cannot be scaled by as little as {scale}")
    build = _scaled_in_float64 if dtype == F64 else _scaled_in_float32
    return build(length, Fraction(scale))


def _require_at_most(length: Expr, longest: int, scale: Fraction) -> None:
    why = f"to be scaled by {float(scale):.7g}, {length} can be at most {longest}"
    solver().require(longest - length, why)


def _scaled_in_float32(length: Expr, scale: Fraction) -> Expr:
    """Most scales such as 0.7 give the floors of a plain fraction, which the solver can follow."""
    near, longest = scale.limit_denominator(10), _LONGEST // math.ceil(scale)
    if -near / 2**24 <= near - scale <= near / 2**25:
        _require_at_most(length, _LONGEST // near.numerator, scale)
        return length * near.numerator // near.denominator
    _require_at_most(length, longest, scale)
    top, bottom = length * scale.numerator, scale.denominator
    return _rounded_down(_nearest(top, Expr.of(bottom)), top, bottom)


def _scaled_in_float64(length: Expr, scale: Fraction) -> Expr:
    """A size times 53 bits would overflow. So the scale is replaced by the nearest fraction whose
    denominator could be a size, which has the same floors, but for its own whole multiples."""
    longest = _LONGEST // math.ceil(scale)
    _require_at_most(length, longest, scale)
    near = scale.limit_denominator(longest)
    top, bottom = length * near.numerator, near.denominator
    shortfall = (near - scale) * 2**54  # for each element, in half ulps of what is just below 1
    if shortfall <= near:
        return top // bottom
    below = maximum(top - 1, ZERO) // bottom
    if shortfall >= 2 * near:
        return below
    gap = maximum(length * shortfall.numerator - 1, ZERO) // shortfall.denominator
    return maximum(top - _has_more_bits(gap, below), ZERO) // bottom


@dataclass(frozen=True)
class Quotient:
    """The float32 quotient of two run-time sizes."""

    top: Expr
    bottom: Expr

    @staticmethod
    def of(ratio: Ratio) -> "Quotient":
        ratio.require_assumed()
        top, bottom = map(solver().simplify, (ratio.top, ratio.bottom))
        if not (top.variables or bottom.variables):
            return Quotient(top, bottom)
        why = f"the scale {top} / {bottom} must be from 1/{2**_OCTAVES} to below {2**_OCTAVES}"
        solver().require(top * 2**_OCTAVES - bottom, why)
        solver().require(bottom * 2**_OCTAVES - top - 1, why)
        return Quotient(top, bottom)

    def times(self, length: Expr) -> Expr:
        """Returns `int(length * quotient)`."""
        if self.top == self.bottom:
            return length
        if not (self.top.variables or self.bottom.variables):
            return scaled(length, float(np.float32(self.top.offset / self.bottom.offset)), F32)
        nearest = _nearest(length * self.top, self.bottom)
        solver().require(_LONGEST // 2 - nearest, f"{length} is too long to be scaled in float32")
        binade = _power_of_two_below(self.top * 2**_OCTAVES // self.bottom, 2 * _OCTAVES)
        unit = 2 ** (23 + _OCTAVES)
        mantissa = (self.top * (2 * unit) // (self.bottom * binade) + 1) // 2
        # Neither minimum changes its value. They tell the check for overflow how large that is.
        fixed_point = minimum(minimum(mantissa, 2**24) * binade, unit * 2**_OCTAVES)
        return _rounded_down(nearest, length * fixed_point, unit)


def _nearest(top: Expr, bottom: Expr) -> Expr:
    return solver().floor_divide(2 * top + bottom, 2 * bottom)


def _rounded_down(nearest: Expr, product: Expr, unit: int) -> Expr:
    """Returns the floor of `product / unit` in float32, given the integer nearest to it."""
    shortfall = Fraction(2**25, unit)
    gap = maximum((nearest * unit - product) * shortfall.numerator - 1, ZERO)
    is_short = _has_more_bits(gap // shortfall.denominator, maximum(nearest - 1, ZERO))
    return maximum(nearest - is_short, ZERO)


def _has_more_bits(a: Expr, b: Expr) -> Expr:
    """Returns 1 where `a.bit_length() > b.bit_length()`, and otherwise 0."""
    return minimum(maximum(minimum(a, a ^ b) - b, ZERO), ONE)


def _power_of_two_below(value: Expr, bits: int) -> Expr:
    """Rounds a positive value of at most so many bits down to a power of two."""
    power = 1 + total(minimum(value // 2**bit, ONE) * 2 ** (bit - 1) for bit in range(1, bits))
    return minimum(power, value)  # the same number, as one factor that products do not multiply out
