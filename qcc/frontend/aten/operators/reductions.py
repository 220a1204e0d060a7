"""Reductions, scans and sorts."""

import numpy as np

from qcc.frontend.aten.operation import Declined, Operation, converted, operator
from qcc.frontend.builders import layers, ordering, reductions, statistics
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.graph import Node
from qcc.symbolic.dtypes import BOOL, F32, F64, FLOATS, I64, working_dtype


@operator("sum prod mean")
def reduction(op: Operation) -> Node:
    x = converted(op.x, op.dtype)
    if op.name == "mean":
        return reductions.mean(x, op.axes)
    build = reductions.total if op.name == "sum" else reductions.prod
    return build(x, op.axes, I64 if op.dtype == BOOL else op.dtype)


@operator("amax amin max.default min.default")
def extreme(op: Operation) -> Node:
    return reductions.extreme(op.name[-3:], op.x, op.axes)


@operator("max.dim min.dim")
def extreme_and_position(op: Operation) -> list[Node]:
    return [extreme(op), position(op)]


@operator("argmax argmin")
def position(op: Operation) -> Node:
    return statistics.position_of(op.name[-3:], op.x, op.get("dim"))


@operator("any all")
def truth(op: Operation) -> Node:
    if op.get("dim") == []:  # here that means none
        return cast(op[0], BOOL)
    return statistics.truth("max" if op.name == "any" else "min", op.x, op.axes)


@operator("var.correction std.correction var_mean.correction std_mean.correction")
def spread(op: Operation) -> Node | list[Node]:
    build = statistics.var if op.name.startswith("var") else statistics.std
    result = build(op.x, op.axes, ddof=op.get("correction", 1))
    return [result, reductions.mean(op.x, op.axes)] if op.name.endswith("mean") else result


@operator("logsumexp.default")
def log_sum_exp(op: Operation) -> Node:
    return apply("add", *layers.log_sum_exp(cast(op.x, working_dtype(op.dtype)), op.axes))


@operator("_softmax _log_softmax _safe_softmax")
def softmax(op: Operation) -> Node:
    x = converted(op.x, op.dtype)
    result = (layers.log_softmax if "log" in op.name else layers.softmax)(x, op.axis)
    if op.name != "_safe_softmax":
        return result
    top = reductions.extreme("max", x, op.axis, keepdims=True)
    return where(call(np.equal, top, -np.inf), cast(0, x.dtype), result)


@operator("cumsum.default cumprod.default")
def scan(op: Operation) -> Node:
    """PyTorch keeps the running value in the next wider float."""
    if op.dtype == BOOL:
        raise Declined("qcc has no scan of bools")
    wide = op.dtype if op.dtype not in FLOATS else F32 if op.dtype.itemsize == 2 else F64
    return ordering.scan(op.name[3:], converted(op.x, op.dtype), op.axis, wide)


@operator("sort.default sort.stable topk")
def sort(op: Operation) -> tuple[Node, Node]:
    count, largest = op.get("k", op.x.shape[op.axis]), op.get("largest", op.get("descending"))
    values, places = ordering.top_k(op.x, count, op.axis, bool(largest))
    if op.name == "sort" and not largest:  # that takes no gather, and `places` may be unused
        values = ordering.sort(op.x, op.axis, stable=op.get("stable"))
    return values, places
