"""Expands `qcc.softmax`, and moves its normalization past the matmuls that read it.

    weights = exp(x - max(x))           softmax(x)      becomes   weights * scale
    scale = 1 / sum(weights)            softmax(x) @ v  becomes   (weights @ v) * scale

As in FlashAttention, the second form scales each row of the result rather than each score, and the
matmul need not wait for the sum. Its weights are scaled down by a power of two, which changes no
bit of the result, so that `weights @ v` is finite wherever the weighted mean is.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from qcc.dialects import graph
from qcc.dialects.pointwise import CastOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.analysis.problem import power_of_two
from qcc.passes.graph.rewriter import Rewriter
from qcc.symbolic.dtypes import F16, F32, working_dtype
from qcc.symbolic.expr import ONE, Expr
from qcc.symbolic.summation import HEADROOM


def expand_softmaxes(function: FuncOp) -> None:
    for op in [op for op in function.walk() if isinstance(op, graph.SoftmaxOp)]:
        _expand(op)


def _expand(op: graph.SoftmaxOp) -> None:
    rewriter, axes, dtype = Rewriter(op), op.axes.data, dtype_of(op.result)
    wide = working_dtype(dtype)
    x = rewriter.cast(op.source, wide)
    largest = rewriter.reduce("max", x, axes, empty=1)
    weights = rewriter.apply("exp", rewriter.apply("sub", x, largest))
    *rows, length = memory_of(x).shape or (ONE,)
    along_rows = memory_of(largest).shape == (*rows, ONE)
    matmuls = list(_matmuls_of(op.result)) if along_rows else []
    top_weight = rewriter.constant(np.array(_top_weight(matmuls, length), wide))
    if _top_weight(matmuls, length) != 1:
        weights = rewriter.apply("mul", weights, top_weight)
    # Only an empty row's total is below the top weight, and a matmul of such rows gives zeros.
    total = rewriter.apply("maximum", rewriter.reduce("sum", weights, axes), top_weight)
    scale = rewriter.reciprocal(total)
    result = rewriter.cast(rewriter.apply("mul", weights, scale), dtype)
    operands = {dtype_of(m.lhs): rewriter.cast(weights, dtype_of(m.lhs)) for m in matmuls}
    for matmul in matmuls:
        _scale_after(matmul, operands[dtype_of(matmul.lhs)], scale)
    rewriter.replace(result)


def _top_weight(matmuls: Sequence[graph.MatmulOp], length: Expr) -> float:
    """float16 has no room below its weights, and its values are too small to need any."""
    if not matmuls or any(dtype_of(matmul.lhs) == F16 for matmul in matmuls):
        return 1.0
    return HEADROOM if length.constant is None else 1 / power_of_two(max(length.constant, 1))


def _matmuls_of(softmax: SSAValue) -> Iterator[graph.MatmulOp]:
    """Yields the matrix-matrix products whose left operand is the softmax, either as it is or
    promoted from 16 bits to float32. In both cases the accumulator has the scale's dtype."""
    values = [softmax]
    if dtype_of(softmax).itemsize == 2:
        casts = [use.operation for use in softmax.uses if isinstance(use.operation, CastOp)]
        values += [cast.result for cast in casts if dtype_of(cast.result) == F32]
    for use in (use for value in values for use in value.uses):
        op = use.operation
        if isinstance(op, graph.MatmulOp) and use.index == 0 and not _is_matrix_vector(op):
            yield op


def _is_matrix_vector(op: graph.MatmulOp) -> bool:
    """Returns whether the right operand is a vector, which was made a column for this op alone."""
    column, user = op.rhs.owner, op.result.get_user_of_unique_use()
    return (
        isinstance(column, graph.ReshapeOp)
        and len(memory_of(column.source).shape) == 1
        and isinstance(user, graph.ReshapeOp)
        and (*memory_of(user.result).shape, ONE) == memory_of(op.result).shape
    )


def _scale_after(op: graph.MatmulOp, weights: SSAValue, scale: SSAValue) -> None:
    rewriter, result = Rewriter(op), memory_of(op.result)
    operands = [weights, op.rhs]
    accumulator = rewriter.make(graph.MatmulOp, operands, result.dtype, result.shape, **op.fields())
    rewriter.replace(rewriter.apply("mul", accumulator, scale))
