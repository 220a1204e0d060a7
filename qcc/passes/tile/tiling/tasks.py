"""Estimates how many threads a task of several stages is worth."""

from collections.abc import Mapping

from xdsl.dialects import scf
from xdsl.ir import Operation

from qcc.dialects.base import index_expr
from qcc.dialects.kernel import MapOp
from qcc.dialects.tile import ParallelOp
from qcc.passes.analysis import kernels
from qcc.passes.analysis.problem import Problem
from qcc.passes.kernel.scheduling import cpu_model
from qcc.symbolic.expr import Expr

_TYPICAL_STEPS = 16


def workers(task: ParallelOp, problems: Mapping[MapOp, Problem]) -> Expr:
    def runs(op: Operation) -> Expr:
        if not isinstance(loop := op.parent_op(), scf.ForOp):
            return task.bounds[0]
        count = index_expr(loop.ub)
        return runs(loop) * (
            _TYPICAL_STEPS if any(v.kind != "size" for v in count.variables) else count
        )

    return cpu_model.workers((problems[op], runs(op)) for op in kernels.maps_in(task))
