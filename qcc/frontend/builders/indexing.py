"""Picks elements by arrays of integers: NumPy's advanced subscripts, and `take_along_axis`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import conform, layers, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.sizes import as_expr, dim, iota
from qcc.frontend.graph import Node, constant, solver
from qcc.support.errors import InvalidIndex, InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BOOL, I64, INTEGERS, U64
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


def merged(indices: Sequence[Node], sizes: Sequence[Expr]) -> Node:
    """Merges an index for each axis into one position, which is out of range if any of them is."""
    position, valid = constant(np.int64(0)), constant(np.True_)
    for index, size in zip(indices, sizes, strict=True):
        if index.dtype not in INTEGERS:
            raise InvalidType(f"indices must be integers, got {index.dtype}")
        if index.dtype == U64:  # so that none turns negative
            index = call(np.minimum, index, 2**62)
        index, length = cast(index, I64), dim(size)
        if len(indices) == 1:
            return index
        index = where(call(np.less, index, 0), apply("add", index, length), index)
        inside = apply("and", call(np.greater_equal, index, 0), apply("lt", index, length))
        position = apply("add", apply("mul", position, length), index)
        valid = apply("and", valid, inside)
    return where(valid, position, dim(product(sizes)))


def pick(data: Node, indices: Sequence[Node], axis: int = 0) -> Node:
    """Takes one index for each of the axes from `axis` on."""
    end = axis + len(indices)
    table = views.reshaped(
        data, [*data.shape[:axis], product(data.shape[axis:end]), *data.shape[end:]]
    )
    return layers.take(table, merged(indices, data.shape[axis:end]), axis)


def put(
    data: Node, indices: Sequence[Node], value: Node, axis: int = 0, combine: str | None = None
) -> Node:
    """Returns the data with the value where `pick` would take from. Of equal indices the last wins,
    unless a reduction combines them."""
    end = axis + len(indices)
    places = merged(indices, data.shape[axis:end])
    shape = (*data.shape[:axis], *places.shape, *data.shape[end:])
    value = views.spread_to(value, shape)
    fields = {"axes": (axis, end), "combine": combine}
    return Node("scatter", (data, places, value), data.dtype, data.shape, fields)


def take_along_axis(arr: Node, indices: Node, axis: Any = -1) -> Node:
    if axis is None:
        arr, axis = views.reshape(arr, -1), 0
    rank = len(arr.shape)
    if len(indices.shape) != rank:
        raise InvalidValue(f"the indices must have rank {rank}, got {shapes.show(indices.shape)}")
    axis = views.axis_number(axis, rank)
    return pick(arr, [indices if a == axis else positions(arr.shape, a) for a in range(rank)])


def has_arrays(key: Any) -> bool:
    return any(map(_is_array, key if isinstance(key, tuple) else (key,)))


def _is_array(item: Any) -> bool:
    return isinstance(item, Node | list | tuple | range) or bool(getattr(item, "ndim", 0))


@dataclass(frozen=True)
class Picks:
    """A key with arrays in it, as a view and an index for each of some adjacent axes of that.
    Integers beside arrays count as arrays."""

    slices: tuple[Any, ...]
    view: Node
    indices: list[Node]
    axis: int

    @staticmethod
    def of(node: Node, key: Any) -> "Picks":
        given = key if isinstance(key, tuple) else (key,)
        items = [part for item in given for part in _parts(item)]
        places = [place for place, item in enumerate(items) if isinstance(item, tuple)]
        slices = tuple(slice(None) if isinstance(item, tuple) else item for item in items)
        node = slicing.index(node, slices)
        dots = next((place for place, item in enumerate(items) if item is Ellipsis), len(items))
        rank = len(node.shape)
        axes = [place if place < dots else place + rank - len(items) for place in places]
        indices = [_checked(node.shape[a], *items[p]) for p, a in zip(places, axes, strict=True)]
        if places[-1] - places[0] >= len(places):  # arrays that stand apart put their axes first
            node = views.transpose(node, [*axes, *(a for a in range(rank) if a not in axes)])
            axes = [0]
        return Picks(slices, node, indices, axes[0])

    @property
    def shape(self) -> shapes.Shape:
        whole, own = self.view.shape, conform.broadcast(self.indices)[1]
        return (*whole[: self.axis], *own, *whole[self.axis + len(self.indices) :])

    def replaced(self, value: Node) -> Node:
        return put(self.view, self.indices, value, self.axis)


def _parts(item: Any) -> list[Any]:
    """Returns a subscript's part for each axis. That of an array is a pair: the indices, and the
    size that the axis must have if they come from a mask."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return [item]
    if not _is_array(item):
        return [(dim(as_expr(item, "a subscript")), None)]
    if isinstance(item, list | tuple | range) and not item:
        item = np.zeros(0, I64)
    array = item if isinstance(item, Node) else constant(item)
    if array.dtype != BOOL:
        return [(array, None)]
    if (mask := eager.value_of(array)) is None or not mask.ndim:
        raise InvalidType(
            "a mask as a subscript must be a constant array, since its values decide the "
            "result's shape; use qcc.where"
        )
    return list(zip(map(constant, np.nonzero(mask)), array.shape, strict=True))


def _checked(size: Expr, indices: Node, masked: Expr | None) -> Node:
    """Refuses constant indices here, where the message can name the index and its own axis."""
    why = f"a mask of size {masked} does not match an axis of size {size}"
    if masked is not None and conform.equated(size, masked, why) != size:
        raise InvalidIndex(why)
    values = eager.value_of(indices) if indices.dtype in INTEGERS else None
    for end in (int(values.min()), int(values.max())) if values is not None and values.size else ():
        needed, why = max(end + 1, -end), f"index {end} is out of range for an axis of size {size}"
        if size.constant is not None and size.constant < needed:
            raise InvalidIndex(why)
        solver().require(size - min(needed, 2**60), why)
    return indices
