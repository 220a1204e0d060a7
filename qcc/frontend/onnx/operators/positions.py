"""Positions: the operators that count them, or read and write by them."""

from collections.abc import Callable

import numpy as np

from qcc.frontend.builders import arranging, conform, layers, ordering, slicing, views
from qcc.frontend.builders.accumulation import accumulate
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.control import as_size
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.indexing import pick, positions, put
from qcc.frontend.builders.sizes import as_expr, checked_shape, dim, iota, range_length
from qcc.frontend.graph import Node, constant, solver
from qcc.frontend.onnx import sizes
from qcc.frontend.onnx.model import dtype_of
from qcc.frontend.onnx.operation import Operation, check_folded, operator
from qcc.frontend.onnx.operators.pointwise import same_dtype
from qcc.frontend.onnx.values import Sizes
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BF16, F16, F32, F64, I64, INTEGERS, U64
from qcc.symbolic.expr import ONE, ZERO, Expr
from qcc.symbolic.functions import identity


@operator("Range")
def arange(op: Operation) -> Node:
    op.ignore("stash_type")
    if op[0].dtype in INTEGERS:
        start, stop, step = (as_expr(size) for number in range(3) for size in op.sizes(number))
        return cast(iota(range_length(start, stop, step), start, step), op[0].dtype)
    if not all(map(op.is_known, range(3))):
        start, step = (views.reshape(op[number], ()) for number in (0, 2))
        count = _exact_length(op)
        steps = cast(iota(_length_from_data(op) if count is None else count), op[0].dtype)
        return apply("add", start, apply("mul", steps, step))
    start, stop, step = (op.known(number)[()] for number in range(3))
    count = max(int(np.ceil((float(stop) - float(start)) / float(step))), 0)
    check_folded(shapes.static([count]), np.dtype("int64"))
    return constant((start + np.arange(count) * step).astype(op[0].dtype))


def _exact_length(op: Operation) -> Expr | None:
    """Returns the length of a range of floats, if it follows from sizes with no rounding."""
    try:
        start, stop, step = (sizes.ratio(op, number) for number in range(3))
    except InvalidValue:
        return None
    count = (distance := stop.minus(start)) and distance.over(step)
    return None if count is None else solver().maximum(count.ceil().truncated(), ZERO)


def _length_from_data(op: Operation) -> Expr:
    start, stop, step = (Term(views.reshape(op[number], ())) for number in range(3))
    count = ((stop - start).astype(F64) / step.astype(F64)).apply("ceil").apply("maximum", 0)
    return as_size((abs(step) > 0).choose(count, -1).astype(I64).node, "a range's length")


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(op: Operation) -> Node:
    rows = op[0] if op[0].shape[1:] else views.expand_dims(op[0], 0)
    return layers.take(rows, views.reshape(op[1], -1), -1)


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
    return pick(op[0], _along_axis(op))


def _along_axis(op: Operation) -> list[Node]:
    indices, rank = op[1], len(op[0].shape)
    axis = views.axis_number(op.attribute("axis", 0), rank)
    if len(indices.shape) != rank:
        raise InvalidValue(f"the indices must have rank {rank}, got {shapes.show(indices.shape)}")
    return [indices if a == axis else positions(indices.shape, a) for a in range(rank)]


@operator("GatherND")
def gather_nd(op: Operation) -> Node:
    return pick(op[0], _of_tuples(op, op.attribute("batch_dims", 0)))


def _of_tuples(op: Operation, batch: int) -> list[Node]:
    *outer, last = op[1].shape
    if not 0 <= batch <= len(outer) or not 0 < (last.constant or 0) <= len(op[0].shape) - batch:
        raise InvalidValue(
            f"indices of shape {shapes.show(op[1].shape)} do not fit data of shape "
            f"{shapes.show(op[0].shape)}, with batch_dims {batch}"
        )
    given = (slicing.index(op[1], (..., number)) for number in range(last.at({})))
    return [*(positions(outer, axis) for axis in range(batch)), *given]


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


_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}


@operator("ScatterElements", "Scatter", "ScatterND")
def scatter(op: Operation) -> Node:
    data, updates = same_dtype([op[0], op[2]])
    indices = _of_tuples(op, 0) if op.proto.op_type == "ScatterND" else _along_axis(op)
    kind = op.choice("reduction", "none", *_REDUCTIONS, "sub", "mean")
    if kind == "mean":
        return _scattered_mean(data, indices, updates)
    if kind == "sub":
        kind, updates = "add", apply("neg", updates)
    if kind == "none":
        return put(data, indices, updates)
    return accumulate(data, indices, updates, 0, _REDUCTIONS[kind])


def _scattered_mean(data: Node, indices: list[Node], updates: Node) -> Node:
    """Integers are summed in two halves, which cannot overflow, and their mean rounds down."""

    def total(part: Callable[[Term], Term]) -> Term:
        return Term(accumulate(part(Term(data)).node, indices, part(Term(updates)).node, 0, "sum"))

    wide = F64 if data.dtype not in INTEGERS else U64 if data.dtype == U64 else I64
    count = total(lambda x: Term(views.broadcast_to(cast(1, wide), x.node.shape)))
    if wide == F64:
        return cast((total(lambda x: x.astype(wide)) / count).node, data.dtype)
    high, low = total(lambda x: x.astype(wide) // 2**32), total(lambda x: x.astype(wide) % 2**32)
    return cast((high // count * 2**32 + (high % count * 2**32 + low) // count).node, data.dtype)


@operator("TensorScatter")
def write_cache(op: Operation) -> Node:
    cache, new = same_dtype([op[0], op[1]])
    axis = views.axis_number(op.attribute("axis", -2), len(cache.shape))
    *outer, places = (positions(new.shape[: axis + 1], a) for a in range(axis + 1))
    if op.has(2):
        places = call(np.add, places, views.expand_dims(op[2], list(range(1, axis + 1))))
    if op.choice("mode", "linear", "circular") == "circular":
        places = call(np.remainder, places, dim(cache.shape[axis]))
    return put(cache, [*outer, places], new)


@operator("OneHot")
def one_hot(op: Operation) -> Node:
    given = op.sizes(1) if op[1].dtype in INTEGERS else op.known(1).astype(int).ravel().tolist()
    (depth,) = checked_shape(tuple(map(as_expr, given)))
    axis = views.axis_number(op.attribute("axis", -1), len(op[0].shape) + 1)
    indices = views.expand_dims(cast(op[0], I64), axis)
    indices = where(call(np.less, indices, 0), apply("add", indices, dim(depth)), indices)
    hot = call(np.equal, indices, positions(shapes.take(indices.shape, (depth,), axis), axis))
    return apply("select", hot, *(slicing.index(op[2], number) for number in (1, 0)))


@operator("EyeLike")
def eye(op: Operation) -> Node:
    rows, columns = (positions(op[0].shape, axis) for axis in (-2, -1))
    dtype = dtype_of(code) if (code := op.attribute("dtype", 0)) else op[0].dtype
    return cast(call(np.equal, apply("sub", columns, rows), op.attribute("k", 0)), dtype)


@operator("ReverseSequence")
def reverse_sequences(op: Operation) -> Node:
    time = op.choice("time_axis", 0, 1)
    if op.attribute("batch_axis", 1) != 1 - time:
        raise InvalidValue("the axes of its batch and its time must be 0 and 1")
    places = [positions(op[0].shape[:2], axis) for axis in (0, 1)]
    lengths = conform.broadcastable(views.expand_dims(op[1], time), op[0].shape[:2])
    mirrored = apply("sub", call(np.subtract, lengths, 1), places[time])
    places[time] = where(apply("lt", places[time], lengths), mirrored, places[time])
    return pick(op[0], places)
