"""Translates the operators that make or move elements."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from qcc.frontend.builders import layers, views
from qcc.frontend.builders.sizes import as_expr, shown
from qcc.frontend.graph import Node, constant
from qcc.frontend.onnx.operation import Operation, Value, operator
from qcc.frontend.onnx.sizes import settled
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.expr import Expr, maximum, minimum, product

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
    sizes = enumerate(op.sizes(1))
    return views.reshape(
        x, [shown(x.shape[a]) if copies and as_expr(s) == 0 else s for a, s in sizes]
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
    target = shapes.broadcast(op[0].shape, tuple(map(as_expr, op.sizes(1))))
    return views.broadcast_to(op[0], list(map(shown, target)))


def _reversed_from(x: Node, axis: int, start: int, stop: int | None) -> Node:
    """ONNX moves a start that lies before the first element onto it."""
    length = x.shape[axis]
    first = minimum(-start - 1, maximum(length - 1, 0))
    end = length if stop is None else -stop - 1 if stop < 0 else maximum(length - 1 - stop, 0)
    return views.window(views.flip(x, axis), axis, first, minimum(end, length))


@operator("Slice")
def slice_(op: Operation) -> Node:
    x, starts = op[0], op.sizes(1)
    axes = op.sizes(3) if op.has(3) else range(len(starts))
    steps = op.sizes(4) if op.has(4) else [1] * len(starts)
    for start, stop, axis, step in zip(starts, op.sizes(2), axes, steps, strict=True):
        axis = views.axis_number(axis, len(x.shape))
        length = x.shape[axis].constant
        if length is None and isinstance(stop, int) and stop * step >= _ENDLESS:
            stop = None
        if step < 0 and isinstance(start, int) and start < -1:  # Python might give nothing
            x, start, stop, step = _reversed_from(x, axis, start, stop), None, None, -step
        x = views.index(x, _along(axis, slice(start, stop, step)))
    return x


@operator("Split")
def split(op: Operation) -> tuple[Node, ...]:
    x, count = op[0], op.attribute("num_outputs", len(op.proto.output))
    axis = views.axis_number(op.attribute("axis", 0), len(x.shape))
    length = x.shape[axis]
    if sizes := op.axes(1, "split"):
        ends = [Expr.of(0), *accumulate(map(as_expr, sizes))]
    else:
        step = (length + (count - 1)) // count
        ends = [*(step * n for n in range(len(op.proto.output))), length]
    if ends[-1] != length:
        raise InvalidValue(f"the parts add up to {ends[-1]}, and the axis has size {length}")
    parts = (slice(shown(start), shown(stop)) for start, stop in pairwise(ends))
    return tuple(views.index(x, _along(axis, part)) for part in parts)


@operator("Concat")
def concat(op: Operation) -> Node:
    return layers.concat([op[number] for number in range(len(op.values))], op.attribute("axis"))
