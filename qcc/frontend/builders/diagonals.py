"""Builds `diagonal`, `diag` and `trace`."""

from typing import Any

import numpy as np

from qcc.frontend.builders import arranging, indexing, reductions, slicing, views
from qcc.frontend.builders.arithmetic import apply
from qcc.frontend.builders.sizes import as_expr, dim
from qcc.frontend.graph import Node, constant, solver
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.expr import ZERO, Expr


def diagonal(
    a: Node, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, *, length: Expr | None = None
) -> Node:
    """Returns a view, whose last axis is the diagonal. An importer may know its `length`."""
    rank, known, shift = len(a.shape), solver(), as_expr(offset, "a diagonal's offset")
    if rank < 2:
        raise InvalidValue(f"a diagonal needs two axes, got shape {shapes.show(a.shape)}")
    axes = [views.axis_number(axis, rank) for axis in (axis1, axis2)]
    if axes[0] == axes[1]:
        raise InvalidValue("a diagonal's axis1 and axis2 must differ")
    x = views.transpose(a, [*(number for number in range(rank) if number not in axes), *axes])
    *outer, rows, columns = x.shape
    row, column = known.maximum(-shift, ZERO), known.maximum(shift, ZERO)
    if length is None:
        length = known.maximum(known.minimum(rows - row, columns - column), ZERO)
    flat = views.reshaped(x, [*outer, rows * columns])
    return slicing.window(flat, rank - 2, row * columns + column, length, columns + 1)


def diag(v: Node, k: Any = 0) -> Node:
    if len(v.shape) == 2:
        return diagonal(v, k)
    if len(v.shape) != 1:
        raise InvalidValue(f"diag takes a vector or a matrix, got shape {shapes.show(v.shape)}")
    shift = as_expr(k, "k")
    by_column = arranging.pad(v, (solver().maximum(shift, ZERO), solver().maximum(-shift, ZERO)))
    square = by_column.shape * 2
    offsets = apply("sub", indexing.positions(square, 1), indexing.positions(square, 0))
    zero = constant(np.zeros((), v.dtype))
    return apply("select", apply("eq", offsets, dim(shift)), by_column, zero)


def trace(a: Node, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Node:
    return reductions.total(diagonal(a, offset, axis1, axis2), -1, dtype)
