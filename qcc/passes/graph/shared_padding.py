"""Lets convolutions of one tensor read one padded copy of it, as a vocoder's branches do.

Its producer writes a single padded copy in place, but would be copied into each of several.
"""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from qcc.dialects import graph
from qcc.dialects.composites import ConvOp
from qcc.dialects.pointwise import PointwiseOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.graph.matching import Apply, Matcher
from qcc.passes.graph.rewriter import Rewriter
from qcc.symbolic import shapes
from qcc.symbolic.expr import ZERO, Expr

_DEEPEST = 3


def share_padding(function: FuncOp) -> None:
    matcher, groups = Matcher(function.body.block), defaultdict[object, list[graph.ConcatOp]](list)
    for op in function.body.ops:
        if isinstance(op, graph.ConcatOp) and _pads_with_zeros(op, matcher):
            groups[_formula(op.parts[1], matcher, _DEEPEST), op.axis.data].append(op)
    for ops in (ops for ops in groups.values() if ops[1:]):
        _share(ops)


def _formula(value: SSAValue, matcher: Matcher, depth: int) -> Hashable:
    """Each branch may spell the same activation out for itself."""
    if (number := matcher.number(value)) is not None:
        return number.hex(), value.type
    if not (depth and isinstance(op := value.owner, PointwiseOp)):
        return value
    return (
        op.name,
        repr(op.fields()),
        value.type,
        *(_formula(own, matcher, depth - 1) for own in op.operands),
    )


def _pads_with_zeros(op: graph.ConcatOp, matcher: Matcher) -> bool:
    if len(op.parts) != 3 or not all(isinstance(u.operation, ConvOp) for u in op.result.uses):
        return False
    zeros = Apply("broadcast", 0)
    return all(
        _width(op, end) and matcher.first(zeros, op.parts[end]) is not None for end in (0, 2)
    )


def _width(op: graph.ConcatOp, part: int) -> int:
    return memory_of(op.parts[part]).shape[op.axis.data].constant or 0


def _share(ops: list[graph.ConcatOp]) -> None:
    rewriter, x, axis = Rewriter(ops[0]), ops[0].parts[1], ops[0].axis.data
    shape, dtype = memory_of(x).shape, dtype_of(x)
    before, after = (max(_width(op, end) for op in ops) for end in (0, 2))

    def along(size: Expr) -> shapes.Shape:
        return shapes.take(shape, (size,), axis)

    def zeros(width: int) -> SSAValue:
        zero = rewriter.constant(np.zeros((), dtype))
        return rewriter.make(graph.BroadcastOp, [zero], dtype, along(Expr.of(width)))

    parts = zeros(before), x, zeros(after)
    whole = rewriter.make(
        graph.ConcatOp, parts, dtype, along(shape[axis] + before + after), axis=axis
    )
    for op in ops:
        at = shapes.take((ZERO,) * len(shape), (Expr.of(before - _width(op, 0)),), axis)
        own = Rewriter(op)
        own.replace(own.make(graph.WindowOp, [whole], dtype, memory_of(op.result).shape, at=at))
