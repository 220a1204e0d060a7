"""Expands `qcc.norm` into reductions and pointwise ops, which `chain` then joins into one task."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from qcc.dialects import graph
from qcc.dialects.composites import NormOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.graph.rewriter import Rewriter
from qcc.symbolic import summation
from qcc.symbolic.dtypes import I64
from qcc.symbolic.expr import product


def expand_norms(function: FuncOp) -> None:
    """A norm and its statistics share one expansion."""
    expansions: dict[object, dict[str | None, SSAValue]] = {}
    for op in [op for op in function.walk() if isinstance(op, NormOp)]:
        key = op.parent, *op.operands, op.axes.data, bool(op.centred)
        if key not in expansions:
            expansions[key] = _expand(op)
        Rewriter(op).replace(expansions[key][op.fields().get("statistic")])


def _expand(op: NormOp) -> dict[str | None, SSAValue]:
    """Returns the normalized tensor, and each statistic under its name."""
    rewriter, x, axes = Rewriter(op), op.source, op.axes.data
    results: dict[str | None, SSAValue] = {}
    if op.centred:
        results["mean"] = _mean(rewriter, x, axes)
        x = rewriter.apply("sub", x, results["mean"])
    variance = _mean(rewriter, rewriter.apply("mul", x, x), axes)
    deviation = rewriter.apply("sqrt", rewriter.apply("add", variance, op.eps))
    results["scale"] = rewriter.reciprocal(deviation)
    return results | {None: rewriter.apply("mul", x, results["scale"])}


def _mean(rewriter: Rewriter, x: SSAValue, axes: Sequence[int]) -> SSAValue:
    count = product(memory_of(x).shape[axis] for axis in axes)
    wide = summation.accumulator(dtype_of(x), count)
    total = rewriter.reduce("sum", rewriter.cast(x, wide), axes)
    if count.constant is None:
        divisor = rewriter.cast(rewriter.make(graph.DimOp, [], I64, (), at=[count]), wide)
    else:
        divisor = rewriter.constant(np.array(count.constant, wide))
    return rewriter.cast(rewriter.apply("div", total, divisor), dtype_of(x))
