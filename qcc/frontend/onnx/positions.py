"""The operators that count positions, or pick elements by them."""

import numpy as np

from qcc.frontend.builders import arranging, layers, ordering, slicing, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.indexing import pick, positions
from qcc.frontend.builders.sizes import as_expr, dim, iota, range_length
from qcc.frontend.graph import Node, constant, solver
from qcc.frontend.onnx import sizes
from qcc.frontend.onnx.operation import Operation, check_folded, operator
from qcc.frontend.onnx.values import Sizes
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BF16, F16, F32, INTEGERS
from qcc.symbolic.expr import ONE, ZERO, Expr
from qcc.symbolic.functions import identity


@operator("Range")
def arange(op: Operation) -> Node:
    op.ignore("stash_type")
    if op[0].dtype in INTEGERS:
        start, stop, step = (as_expr(size) for number in range(3) for size in op.sizes(number))
        return cast(iota(range_length(start, stop, step), start, step), op[0].dtype)
    if op.has_sizes:
        steps = cast(iota(_float_range_length(op)), op[0].dtype)
        return apply("add", op[0], apply("mul", steps, op[2]))
    start, stop, step = (op.known(number)[()] for number in range(3))
    count = max(int(np.ceil((float(stop) - float(start)) / float(step))), 0)
    check_folded(shapes.static([count]), np.dtype("int64"))
    return constant((start + np.arange(count) * step).astype(op[0].dtype))


def _float_range_length(op: Operation) -> Expr:
    start, stop, step = (sizes.ratio(op, number) for number in range(3))
    distance = stop.minus(start)
    if (count := distance and distance.over(step)) is None:
        raise InvalidValue("the length of this range of floats depends on rounding; use integers")
    return solver().maximum(count.ceil().truncated(), ZERO)


@operator("Gather")
def gather(op: Operation) -> Node:
    indices, axis = op.values[1], op.attribute("axis", 0)
    if isinstance(indices, Sizes) and indices.items.size == 1 and indices.dtype in INTEGERS:
        axis = views.axis_number(axis, len(op[0].shape))
        picked = layers.take(
            op[0], dim(*indices.unwrapped().flat), axis
        )  # checked before any write
        return views.expand_dims(picked, list(range(axis, axis + indices.items.ndim)))
    return layers.take(op[0], op[1], axis)


@operator("GatherElements")
def gather_elements(op: Operation) -> Node:
    data, indices, rank = op[0], op[1], len(op[0].shape)
    axis = views.axis_number(op.attribute("axis", 0), rank)
    if len(indices.shape) != rank:
        raise InvalidValue(f"the indices must have rank {rank}, got {shapes.show(indices.shape)}")
    return pick(data, [indices if a == axis else positions(indices.shape, a) for a in range(rank)])


@operator("GatherND")
def gather_nd(op: Operation) -> Node:
    (*outer, last), batch = op[1].shape, op.attribute("batch_dims", 0)
    if not 0 <= batch <= len(outer) or not 0 < (last.constant or 0) <= len(op[0].shape) - batch:
        raise InvalidValue(
            f"indices of shape {shapes.show(op[1].shape)} do not fit data of shape "
            f"{shapes.show(op[0].shape)}, with batch_dims {batch}"
        )
    given = (slicing.index(op[1], (..., number)) for number in range(last.at({})))
    return pick(op[0], [*(positions(outer, axis) for axis in range(batch)), *given])


@operator("Trilu")
def triangle(op: Operation) -> Node:
    x, compare = op[0], np.greater_equal if op.attribute("upper", 1) else np.less_equal
    return arranging.triangle(compare, x, views.reshape(op[1], ()) if op.has(1) else 0)


@operator("CumSum", "CumProd")
def scan(op: Operation) -> Node:
    x, (axis,), kind = op[0], op.sizes(1), op.proto.op_type[3:].lower()
    axis, reverse = views.axis_number(axis, len(x.shape)), op.attribute("reverse", 0)
    x = views.flip(x, axis) if reverse else x
    if op.attribute("exclusive", 0):
        start = constant(np.array(identity(kind, x.dtype), x.dtype))
        first = views.broadcast_to(start, shapes.take(x.shape, (ONE,), axis))
        x = slicing.window(layers.concat([first, x], axis), axis, ZERO, x.shape[axis])
    wide = F32 if x.dtype in (F16, BF16) else x.dtype
    result = cast(ordering.scan(kind, x, axis, wide), x.dtype)
    return views.flip(result, axis) if reverse else result
