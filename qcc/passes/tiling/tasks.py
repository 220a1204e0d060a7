"""What the stages of one task decide together."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import cast

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from qcc.core.expr import Expr, Var
from qcc.core.memory import GLOBAL
from qcc.dialects.base import index_expr
from qcc.dialects.kernel import MapOp, ReadOp
from qcc.dialects.tile import ParallelOp
from qcc.dialects.types import memory_of
from qcc.passes import kernels
from qcc.passes.scheduling import cpu_model
from qcc.passes.scheduling.problem import Problem

_TYPICAL_STEPS = 16
_SLICES_AHEAD = 2
"""What a task's last stage asks for would arrive too late for the next task's first."""


@dataclass(frozen=True)
class Stretch:
    """Consecutive elements of a tensor."""

    tensor: SSAValue
    start: Expr
    count: int

    def part(self, start: float, end: float, line: int) -> "Stretch":
        """Between two fractions of it, in whole cache lines."""
        step = line // memory_of(self.tensor).dtype.itemsize
        first, last = (round(f * -(-self.count // step)) * step for f in (start, end))
        return Stretch(self.tensor, self.start + first, last - first)


def workers(task: ParallelOp, problems: Mapping[MapOp, Problem]) -> Expr:
    def runs(op: Operation) -> Expr:
        if not isinstance(loop := op.parent_op(), scf.ForOp):
            return task.extents.data[0]
        count = index_expr(loop.ub)
        return runs(loop) * (
            _TYPICAL_STEPS if any(v.kind != "size" for v in count.variables) else count
        )

    return cpu_model.workers((problems[op], runs(op)) for op in kernels.maps_in(task))


def next_slices(problems: Mapping[MapOp, Problem], line: int) -> dict[MapOp, list[Stretch]]:
    """A task that works on one slice of its tensors reads them in bursts, between which memory
    would be idle. So if it looks ahead, its stages fetch a later task's slices at an even pace."""
    shares: dict[MapOp, list[Stretch]] = {}
    for task in dict.fromkeys(op.parent_op() for op in problems):
        if not isinstance(task, ParallelOp):
            continue
        stages = [op for op in task.block.ops if isinstance(op, MapOp)]
        found = dict.fromkeys(s for op in stages for s in _slices(op, task.loops[0]))
        if any(op.fields()["schedule"][0][1].lookahead for op in stages):
            costs = (
                cpu_model.work(problems[op]).evaluate(lambda _: _TYPICAL_STEPS) for op in stages
            )
            ends = [0, *accumulate(max(cost, 1) for cost in costs)]
            for op, (start, end) in zip(stages, pairwise(ends), strict=True):
                parts = (s.part(start / ends[-1], end / ends[-1], line) for s in found)
                shares[op] = [part for part in parts if part.count]
    return shares


def _slices(op: MapOp, task: Var) -> list[Stretch]:
    found: list[Stretch] = []
    for access in (*op.reads, *op.writes):
        tensor = access.source if isinstance(access, ReadOp) else access.tensor
        memory = memory_of(tensor)
        step = memory.offset(access.exprs("at")).stride(task)
        if memory.location == GLOBAL and step is not None and (count := step.constant):
            if memory.elements == cast(Expr, task.extent) * count:
                found.append(Stretch(tensor, (Expr.of(task) + _SLICES_AHEAD) * count, count))
    return found
