"""Keeps numbers such as `2**n` within the int64 that holds them, since Python's never wrap.

The solver cannot express these numbers, but it can express a bound on their logarithms. Each
operation requires that bound to be small enough, which becomes a condition of the call.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from qcc.frontend.graph import solver
from qcc.support.errors import InvalidType
from qcc.symbolic.expr import ONE, ZERO, Expr

_MOST_BITS = 62
_BIT_STEPS = (0, 1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48)
"""The logarithm of a size is rounded up to one of these, at a comparison for each."""
_FRACTION = 1024
_TOO_LARGE = "this number, which is made from run-time sizes, is too large for 64 bits"


@dataclass(frozen=True)
class Bound:
    """An integer's magnitude is at most `2**bits`."""

    bits: Expr
    is_natural: bool
    """Whether it is surely not negative."""


BOOLEAN = Bound(ZERO, True)

Integer = Expr | Bound


def checked_result(ufunc: np.ufunc, operands: Sequence[Integer]) -> Bound:
    """Returns a bound on an integer result, and requires that it fits."""
    if ufunc in (np.power, np.left_shift, np.right_shift):
        return _scaled(ufunc, operands[0], _largest_exponent(operands[1]))
    bounds = list(map(_bound, operands))
    first, last, is_natural = bounds[0], bounds[-1], all(b.is_natural for b in bounds)
    if ufunc in (np.floor_divide, np.positive):
        return Bound(first.bits, is_natural)
    if ufunc is np.remainder:
        return last
    if ufunc is np.bitwise_and and (masks := [b for b in bounds if b.is_natural]):
        return min(masks, key=lambda mask: len(mask.bits.variables))
    if ufunc in (np.negative, np.absolute):
        return Bound(first.bits, ufunc is np.absolute)
    if ufunc is np.multiply:
        return _fitting(Bound(first.bits + last.bits, is_natural))
    larger = solver().maximum(first.bits, last.bits)
    result = Bound(larger + 1, is_natural and ufunc not in (np.subtract, np.invert))
    # The sum of two magnitudes is below 2^63, unless both are 2^62.
    solver().require(_MOST_BITS - larger, _TOO_LARGE)
    solver().require(2 * _MOST_BITS - 1 - first.bits - last.bits, _TOO_LARGE)
    return result


def _fitting(bound: Bound) -> Bound:
    solver().require(_MOST_BITS - bound.bits, _TOO_LARGE)
    return bound


def _bound(value: Integer) -> Bound:
    if isinstance(value, Bound):
        return value
    if value.constant is not None:
        return Bound(Expr.of(max(abs(value.constant) - 1, 0).bit_length()), value.constant >= 0)
    known, bits = solver(), ZERO
    magnitude = known.absolute(value)
    known.require(2 ** _BIT_STEPS[-1] - magnitude, _TOO_LARGE)
    for low, high in pairwise(_BIT_STEPS):
        bits += known.less(Expr.of(2**low), magnitude) * (high - low)
    return Bound(bits, known.proves(value))


def _largest_exponent(exponent: Integer) -> Expr:
    if isinstance(exponent, Expr):
        solver().require(exponent, f"the exponent or shift {exponent} cannot be negative")
        return exponent
    if not exponent.is_natural or exponent.bits.constant is None:
        raise InvalidType("this exponent or shift may be negative, or overflow; use a float")
    return Expr.of(2**exponent.bits.constant)


def _scaled(ufunc: np.ufunc, base: Integer, exponent: Expr) -> Bound:
    if ufunc is np.power and isinstance(base, Expr):
        if base.constant is not None:
            scale = math.ceil(math.log2(max(abs(base.constant), 1)) * _FRACTION)
            bits = solver().ceil_divide(exponent * scale, ONE * _FRACTION)
            return _fitting(Bound(bits, base.constant >= 0))
        if exponent.constant:  # a limit on the base is exact, where its rounded logarithm is not
            limit = int(2 ** (_MOST_BITS / exponent.constant))
            solver().require(limit - solver().absolute(base), _TOO_LARGE)
            bound = _bound(base)
            return Bound(
                solver().minimum(bound.bits * exponent, ONE * _MOST_BITS), bound.is_natural
            )
    bound = _bound(base)
    if ufunc is np.right_shift:
        return bound
    bits = bound.bits * exponent if ufunc is np.power else bound.bits + exponent
    return _fitting(Bound(bits, bound.is_natural))
