"""Run-time sizes as integers and as values: `dim` and `iota`."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from qcc.frontend.graph import Node, constant, solver
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import I32, I64, INTEGERS, DType
from qcc.symbolic.expr import ONE, ZERO, Expr, at_most
from qcc.symbolic.shapes import MAX_ELEMENTS
from qcc.symbolic.solver import magnitude

_LARGEST_FOLDED_RANGE = 2**20
"""A static range up to this long is a constant, so that what follows from it is computed once."""
_LARGEST_FOLDED_COUNTER = 2**10
_LARGEST_DYADIC = 2**10
_LARGEST_VALUE = 2**61
"""A condition's own arithmetic must stay within 2^62."""


class Symbolic:
    """An integer that user code holds while it is traced, and whose value is not yet known."""

    def __init__(self, expr: Expr):
        self.expr = expr

    def __repr__(self) -> str:
        return str(self.expr)


@dataclass(frozen=True)
class Weak:
    """A run-time scalar that promotes as a Python number does: it takes its neighbour's dtype."""

    node: Node
    size: Expr | None = None
    """Its value, if the solver can express that."""
    wraps: bool = False
    """Whether it comes from data, and so is converted as a tensor is, with no check."""

    @staticmethod
    def of(size: Expr) -> Weak:
        return Weak(dim(size), size)

    @property
    def kind(self) -> type:
        return int if self.node.dtype == I64 else float

    def check_fits(self, dtype: DType) -> None:
        """NumPy refuses a Python integer that does not fit beside an array."""
        if self.kind is float or self.wraps or dtype not in INTEGERS or dtype == I64:
            return
        if self.size is None:
            raise InvalidType(
                f"this number is made from run-time sizes, and may not fit in {dtype}; write "
                f"qcc.asarray(number).astype('{dtype}')"
            )
        require_fits(self.size, dtype)


def require_fits(size: Expr, dtype: DType) -> None:
    low, high = dtypes.integer_range(dtype)
    for predicate in (size - low, high - size) if high < _LARGEST_VALUE else (size - low,):
        solver().require(predicate, f"the size {size} must fit in {dtype}")


def require_no_overflow(size: Expr) -> None:
    """A Python integer never wraps, and the int64 that holds a size such as `n**4` could."""
    bound = magnitude(size)
    if bound.at({str(var.key): MAX_ELEMENTS for var in bound.variables}) >= 2**63:
        solver().require(_LARGEST_VALUE - bound, f"the number {size} is too large for 64 bits")


def as_integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidType(f"{what} must be an integer, got {value!r}")
    try:
        number = operator.index(value)
    except InvalidType:
        raise
    except TypeError:
        raise InvalidType(f"{what} must be an integer, got {type(value).__name__}") from None
    return max(-(2**60), min(number, 2**60))


def as_expr(size: Any, what: str = "a size") -> Expr:
    if isinstance(size, Symbolic | Expr):
        return size.expr if isinstance(size, Symbolic) else size
    return Expr.of(as_integer(size, what))


def checked_shape(sizes: tuple[Expr, ...]) -> tuple[Expr, ...]:
    for size in sizes:
        solver().require(size, f"a size cannot be negative, and one is {size}")
    return tuple(map(solver().simplify, sizes))


def dim(size: Expr) -> Node:
    """Returns a size, of any sign, as an int64 scalar."""
    if size.constant is None:
        return Node("dim", (), I64, (), {"at": [size]})
    if not -(2**63) <= size.constant < 2**63:
        raise InvalidValue(f"the number {size} does not fit in int64")
    return constant(np.int64(size.constant))


def counting_dtype(count: Expr) -> DType:
    """Returns i32 if it holds the count, since a vector then has twice the lanes."""
    return I32 if solver().proves(2**31 - 1 - count) else I64


def unfolded_iota(count: Expr) -> Node:
    """Returns the positions along an axis. A long one's are never a constant, which would take as
    long to read as the data that they number."""
    if at_most(count, _LARGEST_FOLDED_COUNTER):
        return iota(count)
    return Node("iota", (), I64, (count,), {"at": [ZERO, ONE]})


def iota(count: Expr, start: Expr = ZERO, step: Expr | int = 1) -> Node:
    """Returns `count` integers, from `start` on."""
    step = Expr.of(step)
    if not any(e.variables for e in (count, start, step)) and count.at({}) <= _LARGEST_FOLDED_RANGE:
        return constant(start.at({}) + np.arange(count.at({}), dtype=I64) * step.at({}))
    return Node("iota", (), I64, (count,), {"at": [start, step]})


def range_length(start: Expr, stop: Expr, step: Expr) -> Expr:
    """Returns `len(range(start, stop, step))`."""
    known = solver()
    known.require_nonzero(step, f"a step cannot be zero, and one is {step}")
    distance, stride = (stop - start) * known.sign(step), known.absolute(step)
    return known.floor_divide(known.maximum(distance + stride - 1, ZERO), stride)


def dyadic(number: float) -> Fraction | None:
    """Returns a float such as 0.25 or 3.0 as a fraction, if it has so few bits that its product
    with a size is exact."""
    if not np.isfinite(number):
        return None
    fraction = Fraction(float(number))
    short = max(abs(fraction.numerator), fraction.denominator) <= _LARGEST_DYADIC
    return fraction if short or fraction.denominator == 1 else None
