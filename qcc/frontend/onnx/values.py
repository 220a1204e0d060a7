"""What an ONNX value is while importing: a node, or an array of expressions in run-time sizes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qcc.frontend.builders import layers, views
from qcc.frontend.builders.arithmetic import cast
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node, constant, solver
from qcc.symbolic.dtypes import I64, Array, DType
from qcc.symbolic.expr import ONE, Expr


@dataclass(frozen=True)
class Sizes:
    """A shape, or what a model has computed from shapes."""

    items: Array
    """Each is an `Expr`, or for a float dtype a `Ratio`."""
    dtype: DType
    node: Node | None = None
    """For floats: the same numbers as the model computes them, rounding included."""


Value = Node | Sizes


def settled(sizes: Any, dtype: DType = I64) -> Value:
    """Returns integer or boolean sizes, as a constant if no run-time size is left in them."""
    items = np.asarray(np.frompyfunc(solver().simplify, 1, 1)(np.asarray(sizes, object)), object)
    numbers = [size.constant for size in items.flat]
    if None in numbers:
        return Sizes(items, dtype)
    wrapped = np.array([number % 2**64 for number in numbers], np.uint64).view(I64)
    return constant(wrapped.astype(dtype).reshape(items.shape))


def as_node(value: Value) -> Node:
    if isinstance(value, Node):
        return value
    if value.node:
        return value.node
    parts = [dim(size) for size in value.items.flat]
    whole = layers.concat([views.reshape(p, 1) for p in parts], 0) if parts[1:] else parts[0]
    return cast(views.reshape(whole, value.items.shape), value.dtype)


@dataclass(frozen=True)
class Ratio:
    """A float that a model has made from sizes, such as `n / 2.0`, as a fraction.

    While the denominator is a power of two and the numerator fits the mantissa, the float is that
    fraction exactly. Any other division is rounded, but not past an integer, so that its floor and
    its ceiling are still the fraction's.
    """

    top: Expr
    bottom: Expr
    limits: tuple[tuple[Expr, int], ...] = ()
    """The numerators on the way here, each with the largest integer that its float can hold."""

    @property
    def exact(self) -> bool:
        return (self.bottom.constant or 0).bit_count() == 1

    def rounded_to(self, largest: int) -> Ratio:
        return replace(self, limits=tuple(dict.fromkeys((*self.limits, (self.top, largest)))))

    def _with(self, other: Ratio, top: Expr, bottom: Expr) -> Ratio | None:
        return (
            Ratio(top, bottom, self.limits + other.limits) if self.exact and other.exact else None
        )

    def negated(self) -> Ratio:
        return replace(self, top=-self.top)

    def plus(self, other: Ratio) -> Ratio | None:
        top = self.top * other.bottom + other.top * self.bottom
        return self._with(other, top, self.bottom * other.bottom)

    def times(self, other: Ratio) -> Ratio | None:
        return self._with(other, self.top * other.top, self.bottom * other.bottom)

    def over(self, other: Ratio) -> Ratio | None:
        """A divisor that may be 0 would give an infinity, which is no fraction."""
        sign = next((s for s in (1, -1) if solver().proves(other.top * s - 1)), None)
        if sign is None:
            return None
        return self._with(other, self.top * other.bottom * sign, self.bottom * other.top * sign)

    def floor(self) -> Ratio:
        return Ratio(solver().floor_divide(self.top, self.bottom), ONE, self.limits)

    def truncated(self) -> Expr:
        """Returns the integer that a cast gives. Calls must then keep the floats exact."""
        for top, largest in self.limits:
            why = f"the model computes the size {top} in floats, which are exact up to {largest}"
            solver().require(largest - top, why)
            solver().require(largest + top, why)
        return solver().truncate_divide(self.top, self.bottom)
