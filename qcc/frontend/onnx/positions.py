"""The operators that count positions, or pick elements by them."""

import numpy as np

from qcc.frontend.builders import arranging, layers, reductions, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast
from qcc.frontend.builders.indexing import pick, positions
from qcc.frontend.builders.sizes import as_expr, dim, iota, range_length
from qcc.frontend.graph import Node, constant, solver
from qcc.frontend.onnx import sizes
from qcc.frontend.onnx.operation import Operation, check_folded, operator
from qcc.frontend.onnx.values import Sizes
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import INTEGERS
from qcc.symbolic.expr import ZERO, Expr

_LONGEST_SCAN = 2**14
"""A cumulative sum takes time in the square of its length."""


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


@operator("CumSum")
def cumulative_sum(op: Operation) -> Node:
    """Each result is a masked sum of its own, which suits the short axes of token positions."""
    x, (axis,) = op[0], op.sizes(1)
    axis = views.axis_number(axis, len(x.shape))
    refusal = f"a cumulative sum has at most {_LONGEST_SCAN} steps"
    solver().require(_LONGEST_SCAN - x.shape[axis], refusal)
    steps = iota(x.shape[axis])
    pair = steps, views.expand_dims(steps, 1)
    compare = np.less if op.attribute("exclusive", 0) else np.less_equal
    kept = call(compare, *(pair[::-1] if op.attribute("reverse", 0) else pair))
    rows = views.expand_dims(views.swap_axes(x, axis, -1), -2)
    if x in op.model.constants:
        check_folded(shapes.broadcast(rows.shape, kept.shape), x.dtype)
    terms = apply("select", kept, rows, constant(np.zeros((), x.dtype)))
    return views.swap_axes(cast(reductions.total(terms, -1), x.dtype), axis, -1)
