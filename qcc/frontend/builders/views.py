"""Builds NumPy's views from the IR's ops."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from qcc.frontend.builders import conform
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.sizes import as_expr, as_integer, checked_shape
from qcc.frontend.builders.slicing import index
from qcc.frontend.graph import Node, constant, solver
from qcc.support.errors import Contradiction, InvalidIndex, InvalidType, InvalidValue
from qcc.symbolic import dtypes, shapes
from qcc.symbolic.dtypes import BOOL, DType
from qcc.symbolic.expr import ONE, Expr, product


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or bool(getattr(value, "ndim", 0))


def as_list(value: Any) -> list[Any]:
    """NumPy takes axes and shapes as one number, or as any sequence of them."""
    return list(value) if is_sequence(value) else [value]


def axis_number(axis: Any, rank: int) -> int:
    number = as_integer(axis, "an axis")
    if not -rank <= number < rank:
        raise InvalidIndex(f"axis {number} is out of range for a tensor of rank {rank}")
    return number % rank


def reshaped(node: Node, shape: Sequence[Expr]) -> Node:
    shape = shapes.reshape(node.shape, tuple(shape))
    return node if shape == node.shape else Node("reshape", (node,), node.dtype, shape)


def reshape(node: Node, shape: Any) -> Node:
    sizes, count = [as_expr(size) for size in as_list(shape)], product(node.shape)
    why = f"cannot reshape {shapes.show(node.shape)} into {shapes.show(sizes)}"
    if sum(size == -1 for size in sizes) == 1:
        others = product(checked_shape(tuple(size for size in sizes if size != -1)))
        if others == 0:
            raise InvalidValue(why)
        rest = solver().floor_divide(count, others)
        sizes = [rest if size == -1 else size for size in sizes]
    target = checked_shape(tuple(sizes))
    if product(target) != count:
        node = conform.to_shape(reshaped(node, [count]), [product(target)], why)
    if product(target) != product(node.shape):
        raise Contradiction(why)
    return reshaped(node, target)


def transpose(node: Node, axes: Any = None) -> Node:
    rank = len(node.shape)
    given = reversed(range(rank)) if axes is None else as_list(axes)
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
    flipped = axes if axis is None else [axis_number(item, rank) for item in as_list(axis)]
    return index(node, tuple(slice(None, None, -1 if a in flipped else 1) for a in axes))


def broadcast_to(node: Node, shape: Any) -> Node:
    target = checked_shape(tuple(map(as_expr, as_list(shape))))
    return Node("broadcast", (conform.broadcastable(node, target),), node.dtype, target)


def spread_to(node: Node, shape: Sequence[Expr]) -> Node:
    """Broadcasts, unless the node has the shape already."""
    node = conform.broadcastable(node, tuple(shape))
    return node if node.shape == tuple(shape) else broadcast_to(node, shape)


def expand_dims(node: Node, axis: Any) -> Node:
    rank = len(node.shape) + len(as_list(axis))
    new, old = {axis_number(item, rank) for item in as_list(axis)}, iter(node.shape)
    if len(new) != len(as_list(axis)):
        raise InvalidValue(f"axes {axis} repeat")
    return reshaped(node, [ONE if number in new else next(old) for number in range(rank)])


def squeeze(node: Node, axis: Any = None) -> Node:
    if axis is None and any(size.constant is None for size in node.shape):
        raise InvalidValue(f"squeeze of shape {shapes.show(node.shape)} needs an axis")
    ones = {number for number, size in enumerate(node.shape) if size == 1}
    chosen = ones if axis is None else {axis_number(a, len(node.shape)) for a in as_list(axis)}
    for wide in chosen - ones:
        problem = f"axis {wide} of shape {shapes.show(node.shape)} does not have size 1"
        node = conform.to_shape(node, (ONE, *node.shape[wide + 1 :]), problem)
        if node.shape[wide] != 1:
            raise InvalidValue(problem)
    return reshaped(node, [size for number, size in enumerate(node.shape) if number not in chosen])


def grouped(node: Node, count: int, why: str) -> Node:
    """Splits the last axis into groups of `count` elements."""
    *outer, size = node.shape
    node = conform.to_shape(node, [size // count * count], why)
    if node.shape[-1] != size // count * count:
        raise InvalidValue(why)
    return reshaped(node, (*outer, size // count, Expr.of(count)))


def view(node: Node, dtype: DType) -> Node:
    """Reinterprets bytes as another dtype. The last axis grows or shrinks if the sizes differ."""
    if node.dtype == dtype:
        return node
    for part in (part for part in (node.dtype, dtype) if dtypes.width(part) < 8):
        raise InvalidType(f"{part} has no view; use astype, qcc.pack_int4 or qcc.unpack_int4")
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
    why = f"this view needs a last axis that is a multiple of {count}"
    groups = cast(grouped(parts, count, why), word)
    result = index(groups, (..., 0))
    for number in range(1, count):
        shift = cast(8 * parts.dtype.itemsize * number, word)
        result = apply("or", result, apply("shl", index(groups, (..., number)), shift))
    return result
