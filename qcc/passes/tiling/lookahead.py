"""What a task fetches for a later one. It reads and writes its share of the tensors in bursts,
between which memory would be idle."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise, zip_longest
from typing import cast

from xdsl.ir import SSAValue

from qcc.core.expr import ONE, ZERO, Expr, Var
from qcc.core.memory import GLOBAL
from qcc.dialects.base import index_expr
from qcc.dialects.kernel import Access, LoopsOp, MapOp, kernel_of
from qcc.dialects.tile import ParallelOp
from qcc.dialects.types import memory_of
from qcc.dialects.vec import LetOp
from qcc.passes.scheduling import cpu_model
from qcc.passes.scheduling.problem import Problem, estimate

_SLICES_AHEAD = 2
"""What a task's last stage asks for would arrive too late for the next task's first."""
_PIECE = 4096
"""Bytes. A stage fetches a few such pieces, since a bit of every tensor would take more pointers
than there are registers."""
_LONGEST_ROW = 2048
"""Bytes. The hardware follows longer ones by itself."""


@dataclass(frozen=True)
class Stretch:
    """Consecutive elements of a tensor, or several rows of them."""

    tensor: SSAValue
    start: Expr
    count: int
    rows: Expr = ONE
    pitch: Expr = ZERO

    @property
    def bytes(self) -> int:
        return self.count * memory_of(self.tensor).dtype.itemsize

    def pieces(self, line: int) -> list["Stretch"]:
        """Equal ones, in whole cache lines."""
        step = line // memory_of(self.tensor).dtype.itemsize
        size = step * -(-self.count // (step * -(-self.bytes // _PIECE)))
        starts = range(0, self.count, size)
        return [Stretch(self.tensor, self.start + n, min(size, self.count - n)) for n in starts]


Shares = dict[MapOp, list[Stretch]]


def shares(problems: Mapping[MapOp, Problem]) -> Shares:
    """What each stage fetches."""
    found: Shares = {}
    for task in dict.fromkeys(op.parent_op() for op in problems):
        if isinstance(task, ParallelOp):
            stages = {op: problems[op] for op in task.block.ops if isinstance(op, MapOp)}
            asks = [op.fields()["schedule"][0][1].lookahead for op in stages if op.contractions]
            if any(asks) or not asks:
                found |= (any(asks) and _of_slices(task, stages)) or _of_rows(task, stages)
    return found


def _accesses(stages: Mapping[MapOp, Problem]) -> list[Access]:
    every = (access for op in stages for access in (*op.reads, *op.writes))
    return [access for access in every if memory_of(access.tensor).location == GLOBAL]


def _of_slices(task: ParallelOp, stages: Mapping[MapOp, Problem]) -> Shares:
    """Where tensors are cut into one slice for each task, all stages fetch at an even pace."""
    (number,), slices = task.loops, dict[Stretch, None]()
    caches = next(iter(stages.values())).target.caches
    for access in _accesses(stages):
        memory = memory_of(tensor := access.tensor)
        step = memory.offset(access.exprs("at")).stride(number)
        if step is not None and (count := step.constant):
            if memory.elements == cast(Expr, number.extent) * count:
                slices[Stretch(tensor, (Expr.of(number) + _SLICES_AHEAD) * count, count)] = None
    ends = [0, *accumulate(estimate(cpu_model.work(problem)) for problem in stages.values())]
    rounds = zip_longest(*(s.pieces(caches.line) for s in slices if s.bytes <= caches.l2))
    pieces = list(filter(None, chain(*rounds)))
    cuts = pairwise(round(len(pieces) * end / ends[-1]) for end in ends)
    shares = (pieces[first:last] for first, last in cuts)
    return dict(zip(stages, shares, strict=True)) if pieces else {}


def _of_rows(task: ParallelOp, stages: Mapping[MapOp, Problem]) -> Shares:
    """Where a task takes some rows, its busiest pointwise stage fetches the next task's."""
    (number,), rows = task.loops, dict[Stretch, None]()
    lets = {
        cast(Var, index_expr(op.result).factor): op.exprs("named")[0]
        for op in task.block.ops
        if isinstance(op, LetOp)
    }
    for own in filter(None, map(_rows, _accesses(stages))):
        start = own.start.substitute(lets)
        if number in start.variables:
            rows[replace(own, start=start.substitute({number: Expr.of(number) + 1}))] = None
    able = [op for op, problem in stages.items() if not problem.atom and problem.rows != 1]
    return {max(able, key=lambda op: stages[op].work): list(rows)} if able else {}


def _rows(access: Access) -> Stretch | None:
    """What a stage accesses, if that is short rows at an even pitch."""
    offset = memory_of(access.tensor).offset(access.exprs("at"))
    around = dict.fromkeys((*kernel_of(access).loops, *cast(LoopsOp, access.parent_op()).loops))
    loops = sorted(
        (v for v in around if v in offset.variables), key=lambda v: offset.stride(v) != 1
    )
    if len(loops) != 2 or offset.stride(loops[0]) != 1:
        return None
    (count, rows), pitch = (cast(Expr, v.extent) for v in loops), offset.stride(loops[1])
    if pitch is None or count.constant is None:
        return None
    start = offset.substitute(dict.fromkeys(loops, ZERO))
    found = Stretch(access.tensor, start, count.constant, rows, pitch)
    return found if found.bytes <= _LONGEST_ROW else None
