"""The operators that count positions, or pick elements by them."""

from collections.abc import Sequence

import numpy as np

from qcc.frontend.builders import layers, reductions, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.sizes import as_expr
from qcc.frontend.graph import Node, constant
from qcc.frontend.onnx.operation import Operation, check_folded, operator
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import I64, INTEGERS, Array
from qcc.symbolic.expr import ONE, ZERO, Expr, ceildiv, maximum, product

_BASE = 4096
_LONGEST_SCAN = 2**14


def _first(table: Array, count: Expr, refusal: str) -> Node:
    if (count.constant or 0) > len(table):
        raise InvalidValue(refusal)
    return Node("window", (constant(table),), I64, (count,), {"at": [ZERO], "message": refusal})


def _counting(count: Expr) -> Node:
    """0, 1, 2 and so on. A position is no value, so it is put together from two short tables."""
    if count.constant is not None:
        check_folded((count,), I64)
        return constant(np.arange(count.constant))
    digits, rows = np.arange(_BASE), ceildiv(count, _BASE)
    high = _first(digits * _BASE, rows, f"a range has at most {_BASE**2} elements")
    table = apply("add", views.expand_dims(high, 1), constant(digits))
    return views.window(views.reshape(table, -1), 0, ZERO, count)


@operator("Range")
def arange(op: Operation) -> Node:
    op.ignore("stash_type")
    if op.has_sizes:
        (start,), (stop,), (step,) = map(op.sizes, range(3))
        if not isinstance(step, int) or step <= 0:
            raise InvalidValue("a range of run-time length needs a constant, positive step")
        count = ceildiv(maximum(as_expr(stop) - as_expr(start), 0), step)
        return apply("add", call(np.multiply, cast(_counting(count), op[0].dtype), step), op[0])
    start, stop, step = (op.known(number)[()] for number in range(3))
    count = max(int(np.ceil((float(stop) - float(start)) / float(step))), 0)
    check_folded(shapes.static([count]), np.dtype("int64"))
    return constant((start + np.arange(count) * step).astype(op[0].dtype))


@operator("Gather")
def gather(op: Operation) -> Node:
    return layers.take(op[0], op[1], op.attribute("axis", 0))


def _positions(shape: Sequence[Expr], axis: int) -> Node:
    """Each element's place along one axis, in a shape that broadcasts."""
    return views.reshaped(_counting(shape[axis]), [shape[axis], *[ONE] * len(shape[axis:][1:])])


def _pick(data: Node, indices: Sequence[Node]) -> Node:
    """One index for each of the first axes. If any is out of range, so is the position."""
    position, valid = constant(np.int64(0)), constant(np.True_)
    for index, size in zip(indices, data.shape, strict=False):
        if index.dtype not in INTEGERS:
            raise InvalidType(f"indices must be integers, got {index.dtype}")
        index, length = cast(index, I64), reductions.size_value(size)
        index = where(call(np.less, index, 0), apply("add", index, length), index)
        inside = apply("and", call(np.greater_equal, index, 0), apply("lt", index, length))
        position = apply("add", apply("mul", position, length), index)
        valid = apply("and", valid, inside)
    count = product(data.shape[: len(indices)])
    table = views.reshaped(data, [count, *data.shape[len(indices) :]])
    return layers.take(table, where(valid, position, reductions.size_value(count)), 0)


@operator("GatherElements")
def gather_elements(op: Operation) -> Node:
    data, indices, rank = op[0], op[1], len(op[0].shape)
    axis = views.axis_number(op.attribute("axis", 0), rank)
    if len(indices.shape) != rank:
        raise InvalidValue(f"the indices must have rank {rank}, got {shapes.show(indices.shape)}")
    return _pick(
        data, [indices if a == axis else _positions(indices.shape, a) for a in range(rank)]
    )


@operator("GatherND")
def gather_nd(op: Operation) -> Node:
    (*outer, last), batch = op[1].shape, op.attribute("batch_dims", 0)
    if not 0 <= batch <= len(outer) or not 0 < (last.constant or 0) <= len(op[0].shape) - batch:
        raise InvalidValue(
            f"indices of shape {shapes.show(op[1].shape)} do not fit data of shape "
            f"{shapes.show(op[0].shape)}, with batch_dims {batch}"
        )
    given = (views.index(op[1], (..., number)) for number in range(last.at({})))
    return _pick(op[0], [*(_positions(outer, axis) for axis in range(batch)), *given])


@operator("Trilu")
def triangle(op: Operation) -> Node:
    x, compare = op[0], np.greater_equal if op.attribute("upper", 1) else np.less_equal
    diagonal = apply("sub", _positions(x.shape, -1), _positions(x.shape, -2))
    kept = call(compare, diagonal, views.reshape(op[1], ()) if op.has(1) else 0)
    return apply("select", kept, x, constant(np.zeros((), x.dtype)))


@operator("CumSum")
def cumulative_sum(op: Operation) -> Node:
    """Each result is a masked sum of its own, which suits the short axes of token positions."""
    x, (axis,) = op[0], op.sizes(1)
    axis = views.axis_number(axis, len(x.shape))
    refusal = f"a cumulative sum has at most {_LONGEST_SCAN} steps"
    steps = _first(np.arange(_LONGEST_SCAN), x.shape[axis], refusal)
    pair = steps, views.expand_dims(steps, 1)
    compare = np.less if op.attribute("exclusive", 0) else np.less_equal
    kept = call(compare, *(pair[::-1] if op.attribute("reverse", 0) else pair))
    rows = views.expand_dims(views.swap_axes(x, axis, -1), -2)
    if x in op.model.constants:
        check_folded(shapes.broadcast(rows.shape, kept.shape), x.dtype)
    terms = apply("select", kept, rows, constant(np.zeros((), x.dtype)))
    return views.swap_axes(cast(reductions.total(terms, -1), x.dtype), axis, -1)
