"""Layout: the operators that make or move elements."""

from functools import reduce
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

import numpy as np

from qcc.frontend.builders import arranging, conform, indexing, layers, slicing, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.control import as_size
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.sizes import as_expr, checked_shape, dim, iota
from qcc.frontend.graph import Node, constant, solver
from qcc.frontend.onnx.operation import Operation, operator
from qcc.frontend.onnx.values import Value, settled
from qcc.runtime.signature import IF_FIXED
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BOOL
from qcc.symbolic.expr import (
    ONE,
    ZERO,
    Call,
    Expr,
    exact_quotient,
    maximum,
    minimum,
    product,
    total,
)

_ENDLESS = 2**31 - 1
"""Exporters write this, or more, for "to the end"."""


def _along(axis: int, item: Any) -> tuple[Any, ...]:
    return *[slice(None)] * axis, item


def _from_elements(op: Operation, *sizes: Any) -> bool:
    """Whether a tensor's elements decide these sizes, so that nothing is known of their signs."""
    return any(v.key in op.model.element_sizes for size in sizes for v in as_expr(size).variables)


@operator("Identity")
def identity(op: Operation) -> Value | None:
    return op.values[0] if op.has_sequences else op[0]


@operator("Constant")
def literal(op: Operation) -> Node:
    if (tensor := op.attribute("value", None)) is not None:
        return op.model.constant(tensor, op.proto.output[0])
    name = op.proto.attribute[0].name
    if name not in ("value_int", "value_ints", "value_float", "value_floats"):
        raise InvalidValue(f"the attribute {name!r} is not supported")
    return constant(np.array(op.attribute(name), np.int64 if "int" in name else np.float32))


@operator("ConstantOfShape")
def constant_of_shape(op: Operation) -> Node:
    tensor = op.attribute("value", None)
    value = constant(np.float32(0)) if tensor is None else op.model.constant(tensor)
    return views.broadcast_to(views.reshape(value, ()), op.sizes(0))


@operator("Shape")
def shape(op: Operation) -> Value:
    return settled(op[0].shape[op.attribute("start", 0) : op.attribute("end", None)])


@operator("Size")
def size(op: Operation) -> Value:
    return settled(product(op[0].shape))


@operator("Reshape")
def reshape(op: Operation) -> Node:
    x, copies = op[0], not op.attribute("allowzero", 0)
    sizes = list(map(as_expr, op.sizes(1)))
    if any(solver().is_late(size) and _from_elements(op, size) for size in sizes):
        return views.reshape(x, _resolved_in_call(sizes, x, copies))
    if _from_elements(op, *sizes) or _may_infer_a_size(sizes, x.shape):
        return indexing.refolded(views.reshape(x, [product(x.shape)]), _resolved(sizes, x, copies))
    return views.reshape(x, _with_zeros_copied(sizes, x.shape) if copies else sizes)


def _resolved_in_call(sizes: list[Expr], x: Node, copies: bool) -> list[Expr]:
    """Binds a shape from data anew, once a kernel has replaced each 0 and -1."""
    own = [*x.shape, *[ZERO] * len(sizes)] if copies else [ZERO] * len(sizes)
    sizes = [old if size == 0 else size for size, old in zip(sizes, own, strict=False)]
    given = [Term(dim(size)) for size in sizes]
    given = [(abs(size) > 0).choose(size, dim(old)) for size, old in zip(given, own, strict=False)]
    rest = Term(dim(product(x.shape))) // abs(reduce(mul, given)).apply("maximum", 1)
    resolved = ((abs(size + 1) > 0).choose(size, rest).node for size in given)
    pairs = zip(sizes, resolved, strict=True)
    return [as_size(node, "a reshape's size") if size.variables else size for size, node in pairs]


def _may_infer_a_size(sizes: list[Expr], shape: shapes.Shape) -> bool:
    """Whether a computed size may be -1 at some call, and stand for the rest of the elements."""
    known = solver()
    if -1 in sizes or product(sizes) == known.simplify(product(shape)):
        return False
    own = list(map(known.simplify, shape))
    computed = (s for s in sizes if s.variables and s not in own and not _counts_windows(s, sizes))
    return not all(map(known.proves, computed))


def _with_zeros_copied(sizes: list[Expr], shape: shapes.Shape) -> list[Expr]:
    """Returns a shape in which a size that is 0, now or at a call, is the input's on that axis.

    A choice at each call hides a size from the solver, so exporters' usual reshapes are spared it.
    Those regroup the input's sizes, so that only an empty input gives a 0, or count windows."""
    sizes = [shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    known, count = solver(), solver().simplify(product(shape))
    if product(sizes) == count:
        return sizes
    for axis, (size, own) in enumerate(zip(tuple(sizes), shape, strict=False)):
        if not size.variables or size == known.simplify(own) or known.proves(size - 1):
            continue
        is_factor = -1 in sizes and exact_quotient(count, size) is not None
        if is_factor or _counts_windows(size, sizes):
            why = f"the size {size} is 0, which here would stand for the input's {own}"
            known.require(size - known.minimum(own, ONE), why)
        else:
            checked_shape((size,))
            sizes[axis] = known.maximum(size, own * (1 - size))
    return sizes


def _counts_windows(size: Expr, sizes: list[Expr]) -> bool:
    """Whether a size is a quotient by another of the sizes, as in `(height // 7, 7)`."""
    quotient = size.factor
    return isinstance(quotient, Call) and quotient.op == "floordiv" and quotient.right in sizes


def _resolved(sizes: list[Expr], x: Node, copies: bool) -> list[Expr]:
    """Returns a shape in which any size may turn out to be 0 or -1. Each is written as a maximum,
    which stays one factor of a product."""
    count, given, open_ = product(x.shape), list[Expr](), [maximum(-s, ZERO) for s in sizes]
    why = f"cannot reshape {shapes.show(x.shape)} into {shapes.show(sizes)}"
    for axis, own in enumerate(maximum(size, -size) for size in sizes):
        copied = x.shape[axis] if copies and axis < len(x.shape) else ZERO
        given.append(maximum(own, copied * maximum(1 - own, ZERO)))
    rest = count // maximum(product(given), ONE)
    made = product(given) * maximum(rest * total(open_), 1 - total(open_))
    for margin in 1 - total(open_), minimum(made - count, count - made):
        solver().require(margin, why)
    return [maximum(own * (1 - flag), rest * flag) for own, flag in zip(given, open_, strict=True)]


@operator("Flatten")
def flatten(op: Operation) -> Node:
    x, axis = op[0], op.attribute("axis", 1)
    return views.reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Transpose")
def transpose(op: Operation) -> Node:
    return views.transpose(op[0], op.attribute("perm", None))


@operator("Squeeze")
def squeeze(op: Operation) -> Node:
    if (axes := op.axes(1)) is not None:
        return views.squeeze(op[0], axes)
    x = conform.with_ones(op[0])
    for size in (size for size in x.shape if size.variables):
        why = f"with no axes, it drops one of size {size} {IF_FIXED}"
        if solver().is_late(size):
            why = "its result's rank would depend on data; give it axes, as in squeeze(1)"
        solver().require_nonzero(size - 1, why)
    return views.squeeze(x, [axis for axis, size in enumerate(x.shape) if size == 1])


@operator("Unsqueeze")
def unsqueeze(op: Operation) -> Node:
    return views.expand_dims(op[0], op.axes(1))


@operator("Expand")
def expand(op: Operation) -> Node:
    given = checked_shape(tuple(map(as_expr, op.sizes(1))))
    own = (*[ONE] * (len(given) - len(op[0].shape)), *op[0].shape)[-len(given) :]
    wanted = [_expansion(op, *pair) for pair in zip(own, given, strict=False)]
    (x, _), shape = conform.broadcast([op[0], views.broadcast_to(cast(0, BOOL), wanted)])
    return views.broadcast_to(x, shape)


def _expansion(op: Operation, own: Expr, wanted: Expr) -> Expr:
    """An input's element may be 1, where no other run-time size may."""
    if own == 1 or not _from_elements(op, wanted):
        return wanted
    distance = minimum(*(maximum(wanted - size, size - wanted) for size in (ONE, own)))
    solver().require(-distance, f"an axis of size {own} does not broadcast to {wanted}")
    return own


def _slice_end(end: Any, length: Expr, open_side: int) -> Expr | None:
    """Returns None for an end that lies beyond any axis, on the side where the slice is open."""
    endless = isinstance(end, int) and end * open_side >= max(_ENDLESS, (length.constant or 0) + 1)
    return None if endless else as_expr(end)


def _slice_places(start: Expr, stop: Expr, step: Expr, length: Expr) -> Node:
    stride = maximum(step, -step)
    solver().require(stride - 1, f"a slice's step cannot be zero, and one is {step}")
    back, *wraps = (minimum(maximum(-value, ZERO), ONE) for value in (step, start, stop))
    first = minimum(maximum(start + wraps[0] * length, ZERO), length - back)
    last = minimum(maximum(stop + wraps[1] * length, -back), length - back)
    span = maximum(maximum((last - first) * (1 - back), (first - last) * back), ZERO)
    return iota((span + maximum(stride - 1, ZERO)) // maximum(stride, ONE), first, step)


@operator("Slice")
def slice_(op: Operation) -> Node:
    x, starts, stops = op[0], op.axes(1, "starts") or [], op.axes(2, "ends") or []
    axes = op.axes(3) or range(len(starts))
    steps = op.sizes(4) if op.has(4) else [1] * len(starts)
    for start, stop, axis, step in zip(starts, stops, axes, steps, strict=True):
        axis, step = views.axis_number(axis, len(x.shape)), as_expr(step)
        length, way = x.shape[axis], solver().sign(step).constant or 0
        first, last = _slice_end(start, length, -way), _slice_end(stop, length, way)
        if _from_elements(op, start, stop, step):
            x = indexing.looked_up(
                x, _slice_places(as_expr(start), as_expr(stop), step, length), axis
            )
        elif way == 1:
            x = slicing.index(x, _along(axis, slice(first, last, step)))
        else:
            x = slicing.sliced(x, axis, first, last, step, onnx=True)
    return x


@operator("Split")
def split(op: Operation) -> tuple[Node, ...]:
    x, count = op[0], op.attribute("num_outputs", len(op.proto.output))
    axis = views.axis_number(op.attribute("axis", 0), len(x.shape))
    length = x.shape[axis]
    if sizes := op.axes(1, "split"):
        parts = list(map(as_expr, sizes))
    elif op.opset < 18:
        parts = [length // count] * count
    else:  # the last part may be shorter
        parts = [(length + count - 1) // count] * (count - 1)
        parts.append(length - total(parts))
    return parts_of(x, axis, parts)


def parts_of(x: Node, axis: int, sizes: list[Expr]) -> tuple[Node, ...]:
    parts, length = checked_shape(tuple(sizes)), x.shape[axis]
    why = f"the parts add up to {total(parts)}, and the axis has size {length}"
    solver().equate(length, total(parts), why)
    ends = pairwise([ZERO, *accumulate(parts)])
    if not any(size.variables for size in (length, *parts)):
        return tuple(slicing.index(x, _along(axis, slice(*pair))) for pair in ends)
    return tuple(slicing.window(x, axis, start, stop - start) for start, stop in ends)


@operator("Concat")
def concat(op: Operation) -> Node:
    return layers.concat([op[number] for number in range(len(op.values))], op.attribute("axis"))


@operator("Tile")
def tile(op: Operation) -> Node:
    if len(counts := op.sizes(1)) != len(op[0].shape):
        raise InvalidValue(f"it takes a count for each of {len(op[0].shape)} axes")
    return arranging.tile(op[0], checked_shape(tuple(map(as_expr, counts))))


@operator("Pad")
def pad(op: Operation) -> Node:
    """A negative width cuts the input, before any of it is repeated."""
    x, pads, known = op[0], list(map(as_expr, op.axes(1, "pads") or [])), solver()
    axes = [views.axis_number(a, len(x.shape)) for a in op.axes(3) or range(len(x.shape))]
    fill = views.reshape(op[2], ()) if op.has(2) else op.attribute("value", 0)
    mode = op.choice("mode", "constant", "edge", "reflect", "wrap")
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if mode == "constant" and _from_elements(op, before, after):
            x = _bordered(x, axis, before, after, cast(fill, x.dtype))
            continue
        first, last = (known.maximum(-end, ZERO) for end in (before, after))
        widths = [(ZERO, ZERO)] * len(x.shape)
        widths[axis] = before + first, after + last
        if mode == "constant":
            x = _cut(arranging.pad(x, widths, constant_values=fill), axis, first, last)
        else:
            x = arranging.pad(_cut(x, axis, first, last), widths, mode)
    return x


def _cut(x: Node, axis: int, first: Expr, last: Expr) -> Node:
    return slicing.window(x, axis, first, *checked_shape((x.shape[axis] - first - last,)))


def _bordered(x: Node, axis: int, before: Expr, after: Expr, fill: Node) -> Node:
    """Pads by a lookup, for widths of any sign."""
    (count,) = checked_shape((before + x.shape[axis] + after,))
    places = Term(iota(count, -before))
    inside = ((places >= 0) & (places < dim(x.shape[axis]))).node
    inside = views.reshaped(inside, [count, *[ONE] * len(x.shape[axis + 1 :])])
    return apply("select", inside, indexing.looked_up(x, places.node, axis), fill)


@operator("DepthToSpace", "SpaceToDepth")
def shuffle(op: Operation) -> Node:
    (batch, channels, *space), block = op[0].shape, op.attribute("blocksize")
    # The order of the image's six axes (batch, channel, row, its block, column, its block)
    order = [0, 3, 5, 1, 2, 4] if op.choice("mode", "DCR", "CRD") == "DCR" else [0, 1, 3, 5, 2, 4]
    if op.proto.op_type == "SpaceToDepth":
        rows, columns = (size // block for size in space)
        image = views.reshape(op[0], [batch, channels, rows, block, columns, block])
        return views.reshape(
            views.transpose(image, order), [batch, channels * block**2, rows, columns]
        )
    sizes = [batch, channels // block**2, space[0], block, space[1], block]
    deep = views.reshape(op[0], [sizes[axis] for axis in order])
    image = views.transpose(deep, [order.index(axis) for axis in range(6)])
    return views.reshape(image, [*sizes[:2], *(size * block for size in space)])
