"""Translates the operators that make or move elements."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from qcc.frontend.builders import conform, layers, slicing, views
from qcc.frontend.builders.sizes import as_expr, checked_shape
from qcc.frontend.graph import Node, constant, solver
from qcc.frontend.onnx.operation import Operation, operator
from qcc.frontend.onnx.values import Value, settled
from qcc.support.errors import InvalidValue
from qcc.symbolic.expr import ZERO, Expr, product, total

_ENDLESS = 2**31 - 1
"""Exporters write this, or more, for "to the end"."""


def _along(axis: int, item: Any) -> tuple[Any, ...]:
    return *[slice(None)] * axis, item


@operator("Identity")
def identity(op: Operation) -> Node:
    return op[0]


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
    return views.reshape(
        x, [x.shape[a] if copies and s == 0 else s for a, s in enumerate(op.sizes(1))]
    )


@operator("Flatten")
def flatten(op: Operation) -> Node:
    x, axis = op[0], op.attribute("axis", 1)
    return views.reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Transpose")
def transpose(op: Operation) -> Node:
    return views.transpose(op[0], op.attribute("perm", None))


@operator("Squeeze")
def squeeze(op: Operation) -> Node:
    return views.squeeze(op[0], op.axes(1))


@operator("Unsqueeze")
def unsqueeze(op: Operation) -> Node:
    return views.expand_dims(op[0], op.axes(1))


@operator("Expand")
def expand(op: Operation) -> Node:
    given = checked_shape(tuple(map(as_expr, op.sizes(1))))
    return views.broadcast_to(op[0], conform.common_shape(op[0].shape, given))


def _slice_end(end: Any, length: Expr, open_side: int) -> Expr | None:
    """Returns None for an end that lies beyond any axis, on the side where the slice is open."""
    endless = isinstance(end, int) and end * open_side >= max(_ENDLESS, (length.constant or 0) + 1)
    return None if endless else as_expr(end)


@operator("Slice")
def slice_(op: Operation) -> Node:
    x, starts = op[0], op.sizes(1)
    axes = op.sizes(3) if op.has(3) else range(len(starts))
    steps = op.sizes(4) if op.has(4) else [1] * len(starts)
    for start, stop, axis, step in zip(starts, op.sizes(2), axes, steps, strict=True):
        axis, step = views.axis_number(axis, len(x.shape)), as_expr(step)
        length, way = x.shape[axis], solver().sign(step).constant or 0
        first, last = _slice_end(start, length, -way), _slice_end(stop, length, way)
        if way == 1:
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
        parts = list(checked_shape(tuple(map(as_expr, sizes))))
    elif op.opset < 18:
        parts = [length // count] * count
    else:  # the last part may be shorter
        parts = [(length + count - 1) // count] * (count - 1)
        parts = list(checked_shape((*parts, length - total(parts))))
    why = f"the parts add up to {total(parts)}, and the axis has size {length}"
    solver().equate(length, total(parts), why)
    ends = pairwise([ZERO, *accumulate(parts)])
    if not any(size.variables for size in (length, *parts)):
        return tuple(slicing.index(x, _along(axis, slice(*pair))) for pair in ends)
    return tuple(slicing.window(x, axis, start, stop - start) for start, stop in ends)


@operator("Concat")
def concat(op: Operation) -> Node:
    return layers.concat([op[number] for number in range(len(op.values))], op.attribute("axis"))
