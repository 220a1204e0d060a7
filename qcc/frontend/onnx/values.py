"""What an ONNX value is while importing: a node, an array of run-time sizes, or a sequence."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import layers, views
from qcc.frontend.builders.arithmetic import cast
from qcc.frontend.builders.sizes import dim, require_fits
from qcc.frontend.graph import Node, constant, solver
from qcc.frontend.onnx.sequences import Sequence
from qcc.support.errors import InvalidType
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import I32, I64, Array, DType
from qcc.symbolic.expr import Expr, product


@dataclass(frozen=True)
class Sizes:
    """A shape, or what a model has computed from shapes."""

    items: Array
    """Each is an `Expr`, or for a float dtype a `Ratio`."""
    dtype: DType
    node: Node | None = None
    """For an input, itself. For floats, the numbers as the model computes and rounds them."""

    def unwrapped(self) -> Array:
        """Returns the items, for a use that would notice if the model's int32 had wrapped."""
        for size in self.items.flat if self.dtype == I32 else ():
            require_fits(size, I32)
        return self.items


Value = Node | Sizes | Sequence


def settled(sizes: Any, dtype: DType = I64) -> Value:
    """Returns integer or boolean sizes, as a constant if no run-time size is left in them."""
    items = np.asarray(np.frompyfunc(solver().simplify, 1, 1)(np.asarray(sizes, object)), object)
    numbers = [size.constant for size in items.flat]
    if None in numbers:
        return Sizes(items, dtype)
    wrapped = np.array([number % 2**64 for number in numbers], np.uint64).view(I64)
    return constant(wrapped.astype(dtype).reshape(items.shape))


def as_node(value: Value | None) -> Node:
    if not isinstance(value, Node | Sizes):
        raise InvalidType(
            "a sequence cannot stand for a tensor, nor be a model's or an If's result"
        )
    if isinstance(value, Node):
        return value
    if value.node:
        return value.node
    parts = [dim(size) for size in value.items.flat]
    whole = layers.concat([views.reshape(p, 1) for p in parts], 0) if parts[1:] else parts[0]
    return cast(views.reshape(whole, value.items.shape), value.dtype)


def sizes_of(value: Value, constants: Container[Node]) -> Sizes | None:
    """Returns a value as integer sizes, if it is such, or a short constant."""
    if isinstance(value, Sequence) or value.dtype not in (I32, I64):
        return None
    if isinstance(value, Sizes):
        return value
    if value not in constants or product(value.shape).at({}) > shapes.MAX_RANK:
        return None
    return Sizes(
        np.asarray(np.frompyfunc(Expr.of, 1, 1)(eager.compute(value).astype(object)), object),
        value.dtype,
    )
