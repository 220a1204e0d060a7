"""Builds NumPy's views from the IR's ops."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.sizes import Size, as_expr, as_integer, checked_shape
from qcc.frontend.graph import Node, constant
from qcc.support.errors import InvalidIndex, InvalidType, InvalidValue
from qcc.symbolic import dtypes, shapes
from qcc.symbolic.dtypes import BOOL, DType
from qcc.symbolic.expr import ONE, ZERO, Expr, at_most, exact_quotient, maximum, minimum, product
from qcc.symbolic.shapes import Shape, Slice, Subscript


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def axis_number(axis: Any, rank: int) -> int:
    number = as_integer(axis, "an axis")
    if not -rank <= number < rank:
        raise InvalidIndex(f"axis {number} is out of range for a tensor of rank {rank}")
    return number % rank


def reshaped(node: Node, shape: Sequence[Expr]) -> Node:
    shape = shapes.reshape(node.shape, tuple(shape))
    return node if shape == node.shape else Node("reshape", (node,), node.dtype, shape)


def reshape(node: Node, shape: Any) -> Node:
    sizes = [as_expr(size) for size in _items(shape)]
    if sum(size == -1 for size in sizes) == 1:
        others = product(checked_shape(tuple(size for size in sizes if size != -1)))
        if (rest := exact_quotient(product(node.shape), others)) is None:
            raise InvalidValue(
                f"cannot reshape {shapes.show(node.shape)} into {shapes.show(sizes)}"
            )
        sizes = [rest if size == -1 else size for size in sizes]
    return reshaped(node, checked_shape(tuple(sizes)))


def transpose(node: Node, axes: Any = None) -> Node:
    rank = len(node.shape)
    given = reversed(range(rank)) if axes is None else _items(axes)
    order = tuple(axis_number(axis, rank) for axis in given)
    shape = shapes.transpose(node.shape, order)
    if order == tuple(range(rank)):
        return node
    return Node("transpose", (node,), node.dtype, shape, {"order": order})


def swap_axes(node: Node, axis1: Any, axis2: Any) -> Node:
    order = list(range(len(node.shape)))
    first, second = axis_number(axis1, len(order)), axis_number(axis2, len(order))
    order[first], order[second] = second, first
    return transpose(node, order)


def move_axis(node: Node, source: Any, destination: Any) -> Node:
    order = list(range(rank := len(node.shape)))
    order.insert(axis_number(destination, rank), order.pop(axis_number(source, rank)))
    return transpose(node, order)


def flip(node: Node, axis: Any = None) -> Node:
    axes = range(rank := len(node.shape))
    flipped = axes if axis is None else [axis_number(item, rank) for item in _items(axis)]
    return index(node, tuple(slice(None, None, -1 if a in flipped else 1) for a in axes))


def broadcast_to(node: Node, shape: Any) -> Node:
    target = shapes.broadcast_to(node.shape, checked_shape(tuple(map(as_expr, _items(shape)))))
    return Node("broadcast", (node,), node.dtype, target)


def expand_dims(node: Node, axis: Any) -> Node:
    rank = len(node.shape) + len(_items(axis))
    new, old = {axis_number(item, rank) for item in _items(axis)}, iter(node.shape)
    if len(new) != len(_items(axis)):
        raise InvalidValue(f"axes {axis} repeat")
    return reshaped(node, [ONE if number in new else next(old) for number in range(rank)])


def squeeze(node: Node, axis: Any = None) -> Node:
    if axis is None and any(size.constant is None for size in node.shape):
        raise InvalidValue(f"squeeze of shape {shapes.show(node.shape)} needs an axis")
    ones = {number for number, size in enumerate(node.shape) if size == 1}
    chosen = ones if axis is None else {axis_number(a, len(node.shape)) for a in _items(axis)}
    for wide in chosen - ones:
        problem = f"axis {wide} of shape {shapes.show(node.shape)} does not have size 1"
        raise shapes.differ(problem, ONE, node.shape[wide])
    return reshaped(node, [size for number, size in enumerate(node.shape) if number not in chosen])


def index(node: Node, key: Any) -> Node:
    items = _spell_out(list(key) if isinstance(key, tuple) else [key], node.shape)
    node, items = _without_sizes(node, items)
    subscripts = tuple(_subscript(item) for item in items if item is not None)
    shape = shapes.subscript(node.shape, subscripts)
    if any(item != Slice() for item in subscripts):
        node = Node("slice", (node,), node.dtype, shape, {"subscripts": subscripts})
    kept = iter(shape)
    axes = [item for item in items if item is None or isinstance(item, slice)]
    return reshaped(node, [ONE if item is None else next(kept) for item in axes])


def window(node: Node, axis: int, start: Expr, stop: Expr) -> Node:
    at = [start if a == axis else ZERO for a in range(len(node.shape))]
    shape = shapes.take(node.shape, (maximum(stop - start, 0),), axis)
    if shape == node.shape and start == 0:
        return node
    return Node("window", (node,), node.dtype, shape, {"at": at})


def _from_start(end: Expr, size: Expr) -> Expr:
    """A negative end of a slice counts back, but minus zero is the start."""
    if at_most(0, end):
        return end
    if not at_most(end, 0):
        raise InvalidValue(f"a slice cannot have {end} for an end, since its sign is unknown")
    return maximum(size + end, 0) * minimum(-end, 1)


def _without_sizes(node: Node, items: list[Any]) -> tuple[Node, list[Any]]:
    """Carry out the slices that have a run-time size for an end."""
    items = list(items)
    for axis, place in enumerate(n for n, item in enumerate(items) if item is not None):
        item = items[place]
        if isinstance(item, slice) and Size in (type(item.start), type(item.stop)):
            size = node.shape[axis]
            start, stop = (
                default if end is None else _from_start(as_expr(end), size)
                for end, default in ((item.start, ZERO), (item.stop, size))
            )
            if item.step not in (None, 1):
                raise InvalidValue("a slice with a run-time size has step 1")
            node, items[place] = window(node, axis, start, stop), slice(None)
    return node, items


def _spell_out(items: list[Any], shape: Shape) -> list[Any]:
    """Replace the ellipsis, written or implied, by whole slices."""
    dots = [position for position, item in enumerate(items) if item is Ellipsis]
    given = sum(item is not None and item is not Ellipsis for item in items)
    if len(dots) > 1 or given > len(shape):
        raise InvalidIndex(f"too many subscripts for shape {shapes.show(shape)}")
    at = dots[0] if dots else len(items)
    return items[:at] + [slice(None)] * (len(shape) - given) + items[at + 1 :]


def _subscript(item: Any) -> Subscript:
    if not isinstance(item, slice):
        if isinstance(item, list) or getattr(item, "ndim", 0):
            raise InvalidType(
                "a subscript is an integer, a slice, None or ..., not an array; see qcc.take"
            )
        return as_integer(item, "a subscript")
    ends = (item.start, item.stop, item.step)
    start, stop, step = (None if end is None else as_integer(end, "a slice's end") for end in ends)
    return Slice(start, stop, 1 if step is None else step)


def view(node: Node, dtype: DType) -> Node:
    """Reinterprets bytes as another dtype. The last axis grows or shrinks if the sizes differ."""
    if node.dtype == dtype:
        return node
    if dtypes.I4 in (node.dtype, dtype):
        raise InvalidType("int4 has no view; use astype, qcc.pack_int4 or qcc.unpack_int4")
    if node.dtype == BOOL:
        return view(cast(node, dtypes.U8), dtype)
    if dtype == BOOL:
        raise InvalidType("bytes other than 0 and 1 are no bool; write `x != 0`, not a view")
    if node.dtype.itemsize == dtype.itemsize:
        return Node("bitcast", (node,), dtype, node.shape)
    if not node.shape or sys.byteorder != "little":
        raise InvalidValue(f"a scalar of {node.dtype} cannot be viewed as {dtype}")
    bits, new = view(node, dtypes.unsigned_like(node.dtype)), dtypes.unsigned_like(dtype)
    return view(
        _split(bits, new) if new.itemsize < bits.dtype.itemsize else _join(bits, new), dtype
    )


def _split(words: Node, part: DType) -> Node:
    count = words.dtype.itemsize // part.itemsize
    shifts = constant(np.arange(count, dtype=words.dtype) * (8 * part.itemsize))
    parts = cast(apply("shr", expand_dims(words, -1), shifts), part)
    return reshaped(parts, (*words.shape[:-1], words.shape[-1] * count))


def _join(parts: Node, word: DType) -> Node:
    count = word.itemsize // parts.dtype.itemsize
    if (length := exact_quotient(parts.shape[-1], Expr.of(count))) is None:
        raise InvalidValue(f"this view needs a last axis that is a multiple of {count}")
    groups = cast(reshaped(parts, (*parts.shape[:-1], length, Expr.of(count))), word)
    result = index(groups, (..., 0))
    for number in range(1, count):
        shift = cast(8 * parts.dtype.itemsize * number, word)
        result = apply("or", result, apply("shl", index(groups, (..., number)), shift))
    return result
