"""Reductions: along axes, and to positions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qcc.frontend.builders import indexing, layers, ordering, reductions, statistics, views
from qcc.frontend.builders.arithmetic import apply, call, cast
from qcc.frontend.builders.sizes import as_expr, dim
from qcc.frontend.graph import Node
from qcc.frontend.onnx.operation import Operation, operator
from qcc.symbolic.dtypes import BF16, F16, F32, F64, FLOATS
from qcc.symbolic.expr import product

_total = partial(reductions.total, keepdims=True)


def widened(x: Node) -> Node:
    return cast(x, F32) if x.dtype in (F16, BF16) else x


def _real(x: Node) -> Node:
    return widened(x) if x.dtype in FLOATS else cast(x, F64)


def _squares(x: Node, axes: Any) -> Node:
    return _total(apply("mul", x := widened(x), x), axes)


_KINDS: dict[str, Callable[[Node, Any], Node]] = {
    "ReduceSum": _total,
    "ReduceMean": partial(reductions.mean, keepdims=True),
    "ReduceProd": partial(reductions.multiplied, keepdims=True),
    "ReduceMax": partial(reductions.extreme, "max", keepdims=True, empty=1),
    "ReduceMin": partial(reductions.extreme, "min", keepdims=True, empty=1),
    "ReduceSumSquare": _squares,
    "ReduceL1": lambda x, axes: _total(apply("abs", x), axes),
    "ReduceL2": lambda x, axes: apply("sqrt", _squares(_real(x), axes)),
    "ReduceLogSum": lambda x, axes: apply("log", _total(_real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: apply("add", *layers.log_sum_exp(_real(x), axes)),
}


@operator(*_KINDS)
def reduction(op: Operation) -> Node:
    x, given, is_noop = op[0], op.axes(1), op.attribute("noop_with_empty_axes", 0)
    axes = reductions.sorted_axes(x, given or ([] if is_noop else None))
    result = cast(_KINDS[op.proto.op_type](x, axes), x.dtype)
    return result if op.attribute("keepdims", 1) else views.squeeze(result, axes)


@operator("ArgMax", "ArgMin")
def position_of_extreme(op: Operation) -> Node:
    x, kind, keepdims = op[0], op.proto.op_type[3:].lower(), bool(op.attribute("keepdims", 1))
    axis = views.axis_number(op.attribute("axis", 0), len(x.shape))
    if not op.attribute("select_last_index", 0):
        return statistics.position_of(kind, x, axis, keepdims=keepdims)
    from_end = statistics.position_of(kind, views.flip(x, axis), axis, keepdims=keepdims)
    return apply("sub", dim(x.shape[axis] - 1), from_end)


@operator("Hardmax")
def hardmax(op: Operation) -> Node:
    x = rows = op[0]
    axis = views.axis_number(op.attribute("axis", -1 if op.opset >= 13 else 1), len(x.shape))
    if op.opset < 13:
        rows = views.reshaped(x, [*x.shape[:axis], product(x.shape[axis:])])
    best = statistics.position_of("max", rows, axis, keepdims=True)
    hot = call(np.equal, indexing.positions(rows.shape, axis), best)
    return views.reshaped(cast(hot, x.dtype), x.shape)


@operator("TopK")
def top_k(op: Operation) -> tuple[Node, Node]:
    op.ignore("sorted")  # any order will do where it is 0
    (k,) = op.sizes(1) if op.has(1) else [op.attribute("k")]
    largest = bool(op.attribute("largest", 1))
    return ordering.top_k(op[0], as_expr(k), op.attribute("axis", -1), largest)
