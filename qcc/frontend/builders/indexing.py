"""Picks and replaces elements by arrays of integers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qcc.frontend import graph
from qcc.frontend.builders import layers, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.sizes import dim, iota
from qcc.frontend.graph import Node, constant
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import I64, INTEGERS, U64
from qcc.symbolic.expr import ONE, ZERO, Expr, product


def positions(shape: Sequence[Expr], axis: int) -> Node:
    """Returns each element's place along one axis, in a shape that broadcasts."""
    return views.reshaped(iota(shape[axis]), [shape[axis], *[ONE] * len(shape[axis:][1:])])


def refolded(flat: Node, shape: Sequence[Expr], start: Expr = ZERO) -> Node:
    """Looks up a vector's elements from `start` on, in a shape. Unlike a reshape, this needs no
    proof about the count, which the caller answers for."""
    places = dim(start)
    for axis in range(len(shape)):
        step = apply("mul", positions(shape, axis), dim(product(shape[axis + 1 :])))
        places = apply("add", places, step)
    return looked_up(flat, places, 0)


def looked_up(table: Node, places: Node, axis: int) -> Node:
    """Takes places that are in range. A spare element keeps an empty table from being refused."""
    spare = views.broadcast_to(cast(0, table.dtype), shapes.take(table.shape, (ONE,), axis))
    table = table if table.shape[axis].constant else layers.concat([table, spare], axis)
    return layers.take(table, places, axis, clamped=True)


def _are_positions(index: Node, size: Expr) -> bool:
    """Whether an index only counts along an axis of this size, and so is in range."""
    while index.op in ("reshape", "broadcast"):
        index = index.operands[0]
    return index.op == "iota" and (*index.fields["at"], *index.shape) == (ZERO, ONE, size)


def merged(indices: Sequence[Node], sizes: Sequence[Expr]) -> Node:
    """Merges an index for each axis into one position, which is out of range if any of them is."""
    flat = graph.solver().shared.get(("merged", *indices, *sizes))
    return _merged(indices, sizes) if flat is None else flat


def unmerged(flat: Node, sizes: Sequence[Expr]) -> tuple[Node, ...]:
    """Splits positions that are in range into an index for each axis. `merged` gives them back with
    no arithmetic."""
    rest, later = flat, list[Node]()
    for size in reversed(sizes[1:]):
        length = dim(graph.solver().maximum(size, ONE))
        later.insert(0, call(np.remainder, rest, length))
        rest = call(np.floor_divide, rest, length)
    graph.shared(("merged", rest, *later, *sizes), lambda: flat)
    return rest, *later


def _merged(indices: Sequence[Node], sizes: Sequence[Expr]) -> Node:
    position, valid = constant(np.int64(0)), constant(np.True_)
    for index, size in zip(indices, sizes, strict=True):
        if index.dtype not in INTEGERS:
            raise InvalidType(f"indices must be integers, got {index.dtype}")
        if index.dtype == U64:  # so that none turns negative
            index = call(np.minimum, index, 2**62)
        index, length = cast(index, I64), dim(size)
        if len(indices) == 1:
            return index
        if not _are_positions(index, size):
            index = where(call(np.less, index, 0), apply("add", index, length), index)
            inside = apply("and", call(np.greater_equal, index, 0), apply("lt", index, length))
            valid = apply("and", valid, inside)
        position = apply("add", apply("mul", position, length), index)
    return where(valid, position, dim(product(sizes)))


def pick(data: Node, indices: Sequence[Node], axis: int = 0) -> Node:
    """Takes one index for each of the axes from `axis` on."""
    end = axis + len(indices)
    table = views.reshaped(
        data, [*data.shape[:axis], product(data.shape[axis:end]), *data.shape[end:]]
    )
    return layers.take(table, merged(indices, data.shape[axis:end]), axis)


def put(
    data: Node, indices: Sequence[Node], value: Node, axis: int = 0, combine: str | None = None,
    clamped: bool = False,
) -> Node:  # fmt: skip
    """Returns the data with the value where `pick` would take from. Of equal indices the last wins,
    unless a reduction combines them."""
    end = axis + len(indices)
    places = merged(indices, data.shape[axis:end])
    shape = (*data.shape[:axis], *places.shape, *data.shape[end:])
    value = views.spread_to(value, shape)
    fields = {"axes": (axis, end), "combine": combine, "clamped": clamped or None}
    return Node("scatter", (data, places, value), data.dtype, data.shape, fields)


def take_along_axis(arr: Node, indices: Node, axis: Any = -1) -> Node:
    if axis is None:
        arr, axis = views.reshape(arr, -1), 0
    rank = len(arr.shape)
    if len(indices.shape) != rank:
        raise InvalidValue(f"the indices must have rank {rank}, got {shapes.show(indices.shape)}")
    axis = views.axis_number(axis, rank)
    return pick(arr, [indices if a == axis else positions(arr.shape, a) for a in range(rank)])
