"""How many threads a task of several stages is worth."""

from collections.abc import Mapping

from xdsl.dialects import scf
from xdsl.ir import Operation

from qcc.core.expr import Expr
from qcc.dialects.base import index_expr
from qcc.dialects.kernel import MapOp
from qcc.dialects.tile import ParallelOp
from qcc.passes import kernels
from qcc.passes.scheduling import cpu_model
from qcc.passes.scheduling.problem import Problem

_TYPICAL_STEPS = 16


def workers(task: ParallelOp, problems: Mapping[MapOp, Problem]) -> Expr:
    def runs(op: Operation) -> Expr:
        if not isinstance(loop := op.parent_op(), scf.ForOp):
            return task.extents.data[0]
        count = index_expr(loop.ub)
        return runs(loop) * (
            _TYPICAL_STEPS if any(v.kind != "size" for v in count.variables) else count
        )

    return cpu_model.workers((problems[op], runs(op)) for op in kernels.maps_in(task))
