"""Lets formulas be written with Python's operators. Each operator builds one op."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from xdsl.dialects.builtin import i1
from xdsl.ir import SSAValue

from qcc.dialects import vec
from qcc.dialects.builder import Builder, family, named
from qcc.dialects.fields import Scalar
from qcc.dialects.types import dtype_of, with_dtype
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import DType


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        return self.like(other).apply(name, self) if reflected else self.apply(name, other)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    builder: Builder
    native: frozenset[str]
    ssa: SSAValue

    @property
    def dtype(self) -> DType:
        return dtype_of(self.ssa)

    def _new(self, ssa: SSAValue) -> Value:
        return Value(self.builder, self.native, ssa)

    def like(self, other: Value | float, dtype: DType | None = None) -> Value:
        """Returns a number as a literal of this value's shape."""
        if isinstance(other, Value):
            return other
        type_ = self.ssa.type if dtype is None else with_dtype(self.ssa, dtype)
        return self._new(self.builder.literal(other, type_))

    def apply(self, name: str, *others: Value | float) -> Value:
        return self._new(self.builder.apply(name, self.ssa, *(self.like(o).ssa for o in others)))

    def to(self, dtype: DType) -> Value:
        return self._new(self.builder.cast(self.ssa, dtype))

    def view(self, dtype: DType) -> Value:
        return self._new(self.builder.bitcast(self.ssa, dtype))

    @property
    def bits(self) -> Value:
        return self.view(dtypes.signed_like(self.dtype))

    @property
    def is_nan(self) -> Value:
        return self.apply("ne", self)

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __abs__(self) -> Value:
        return self.apply("abs")

    __add__, __radd__ = _operator("add"), _operator("add")
    __mul__, __rmul__ = _operator("mul"), _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")

    def fma(self, multiplier: Value | float, addend: Value | float) -> Value:
        """Returns `self * multiplier + addend`, for formulas that are accurate with one rounding or
        two."""
        return (
            self.apply("fma", multiplier, addend)
            if "fma" in self.native
            else self * multiplier + addend
        )

    def at_most(self, limit: float) -> Value:
        """Clamps from above, and keeps NaN. This form of select is one instruction on x86."""
        return where(self > limit, limit, self)

    def at_least(self, limit: float) -> Value:
        return where(self < limit, limit, self)

    def with_sign_of(self, other: Value) -> Value:
        """Returns this value, which must not be negative, with the sign of `other`."""
        return (self.bits | (other.bits & -(1 << 8 * self.dtype.itemsize - 1))).view(self.dtype)

    def times_sign_of(self, other: Value) -> Value:
        """Returns this value, negated where the sign bit of `other` is set."""
        return (self.bits ^ (other.bits & -(1 << 8 * self.dtype.itemsize - 1))).view(self.dtype)

    def nearest_integer(self) -> tuple[Value, Value]:
        """Rounds a float64 below 2^51, and returns it both as a float and as an integer."""
        magic = self.like(1.5 * 2.0**52)
        return self + magic - magic, (self + magic).bits - magic.bits

    def polynomial(self, coefficients: Sequence[float]) -> Value:
        result = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = result.fma(self, coefficient)
        return result

    def lookup(self, table: Sequence[float]) -> Value:
        """Returns the entry of a 16-entry table that this value's lowest four bits select."""
        cls, type_ = family(self.ssa.type).lookup, with_dtype(self.ssa, dtypes.F32)
        numbers = tuple(Scalar.of(number, dtypes.F32) for number in table)
        return self._new(self.builder.value(cls, [self.bits.ssa], type_, table=numbers))


def pieces(number: Fraction, *widths: int) -> list[float]:
    """Splits a positive number into floats with so many bits each, and one more for the rest."""
    if not widths:
        return [float(number)]
    unit = Fraction(2) ** (math.frexp(number)[1] - widths[0])
    return [float(number - number % unit), *pieces(number % unit, *widths[1:])]


def where(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    model = chosen if isinstance(chosen, Value) else otherwise
    assert isinstance(model, Value)
    return condition.apply("select", model.like(chosen), model.like(otherwise))


def where_rarely(
    condition: Value, chosen: Callable[[], Sequence[Value]], otherwise: Sequence[Value]
) -> list[Value]:
    """Is `where` for several values, of which `chosen` is computed only if an element needs it."""
    builder, usual = condition.builder, [value.ssa for value in otherwise]

    def mended() -> list[SSAValue]:
        return [where(condition, *pair).ssa for pair in zip(chosen(), otherwise, strict=True)]

    needed = named(builder.value(vec.AnyOp, [condition.ssa], i1), "rare")
    results = builder.branch_on(needed, mended, lambda: usual)
    return [replace(condition, ssa=result) for result in results]
