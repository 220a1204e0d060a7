"""Makes one launch of a GPU's norm or softmax whose rows are too long for `merge-rows`.

A block takes one row, and goes over it once for each stage, from L2 after the first. Only the row's
statistics are local, since shared memory has a static size: its other tensors are recomputed.

A row of millions needs many blocks. So for a run-time length the kernels also stay apart, for
`split-reductions`, and the length gives one of the two forms no blocks.
"""

from dataclasses import dataclass
from typing import Any, cast

from xdsl.ir import Operation, SSAValue

from qcc.dialects import kernel
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder
from qcc.dialects.cloner import Cloner
from qcc.dialects.kernel import FoldOp, MapOp, ReadOp, ReduceOp, WriteOp
from qcc.dialects.types import memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.analysis.rows import LONGEST_ROW, is_along_rows
from qcc.passes.kernel.chaining.join import Buffers, Slicer, new_task
from qcc.passes.kernel.chaining.rows import grow_chain
from qcc.passes.kernel.chaining.shared_loops import SharedLoops, intermediates, readers
from qcc.passes.settings import Settings
from qcc.symbolic.expr import ONE, ZERO, Expr, at_most, exceeds, product

_LONGEST_IN_A_BLOCK = 2**18
"""One block goes over so many elements in about the time that the launches it spares would take."""


@dataclass(frozen=True)
class LongRows:
    stages: dict[MapOp, SharedLoops]
    length: Expr


def find(ops: list[MapOp], constant: set[Operation], settings: Settings) -> list[LongRows]:
    if not (settings.target.is_gpu and ops and ops[0].parent):
        return []
    order = {op: position for position, op in enumerate(ops[0].parent.ops)}
    found, free = list[LongRows](), {op for op in ops if _is_plain(op)}
    for op in ops:
        length = _row_length(op) if op in free else None
        if length is None:
            continue
        loops = SharedLoops(tuple(n for n, extent in enumerate(op.bounds) if extent != 1))
        stages = _leading_stages(grow_chain(op, loops, order, free), length)
        if any(_own_points(*stage) != 1 for stage in stages.items()):
            found.append(LongRows(stages, length))
            free -= stages.keys()
    return found


def _is_plain(op: MapOp) -> bool:
    return not (op.contractions or op.ordered or op.stores or op.extremes or 0 in op.bounds)


def _row_length(op: MapOp) -> Expr | None:
    """Returns the length of a kernel's reductions, if they are along rows that a block may take."""
    folds = [inner for inner in op.walk() if isinstance(inner, FoldOp)]
    lengths = {fold.bounds[0] for fold in folds}
    if len(lengths) != 1 or not all(map(op.is_direct, op.writes)):
        return None
    if not all(
        isinstance(f, ReduceOp) and f.parent is op.block and is_along_rows(f) for f in folds
    ):
        return None
    (length,) = lengths
    is_outside = at_most(length, LONGEST_ROW) or at_most(_LONGEST_IN_A_BLOCK + 1, length)
    return None if is_outside else length


def _own_points(op: MapOp, shared: SharedLoops) -> Expr:
    return product(extent for n, extent in enumerate(op.bounds) if n not in shared)


def _leading_stages(stages: dict[MapOp, SharedLoops], length: Expr) -> dict[MapOp, SharedLoops]:
    """Returns the first stages that each give a statistic of the row, or are pointwise."""
    kept: dict[MapOp, SharedLoops] = {}
    for op, shared in stages.items():
        folds, points = [f for f in op.walk() if isinstance(f, FoldOp)], _own_points(op, shared)
        is_statistic = points == 1 and (not folds or _row_length(op) == length)
        is_pointwise = points == length and not folds and all(map(op.is_direct, op.writes))
        if not (is_statistic or is_pointwise):
            break
        kept[op] = shared
    return kept


def build(rows: LongRows) -> None:
    stages = _recompute_rows(rows.stages)
    is_long = exceeds(rows.length, _LONGEST_IN_A_BLOCK)
    is_long = ZERO if at_most(rows.length, _LONGEST_IN_A_BLOCK) else is_long
    outside = kernels.after(next(reversed(stages)))
    with new_task(stages, ONE, copies=1 - is_long) as (builder, buffers, indices, _):
        slicer = Slicer(builder, indices, buffers, ZERO, ONE)
        for op, loops in stages.items():
            slicer.add(op, loops, intermediates(op, stages))
        if is_long != 0:
            apart = _Apart(outside, buffers)
            for op in stages:
                apart.add(op, is_long)


def _recompute_rows(stages: dict[MapOp, SharedLoops]) -> dict[MapOp, SharedLoops]:
    """Inlines the pointwise stages into the later ones, and returns those that are still needed."""
    for op in [op for op, shared in stages.items() if _own_points(op, shared) != 1]:
        for write in op.writes:
            reads = [use.operation for use in write.tensor.uses]
            for read in (r for r in reads if isinstance(r, ReadOp)):
                if kernel.kernel_of(read) in stages:
                    indices = dict(zip(op.block.args, read.exprs("at"), strict=True))
                    value = kernels.recompute(kernels.before(read), write.value, indices)
                    kernels.replace(read, [value])
    needed = {op: stages[op] for op in stages if any(map(readers, op.outputs))}
    for op in stages.keys() - needed.keys():
        kernels.erase(op)
    return needed


class _Apart(Cloner):
    """Copies the stages as kernels of their own, which store to the task's buffers."""

    def __init__(self, builder: Builder, buffers: Buffers):
        super().__init__(builder)
        self.buffers = buffers

    def add(self, op: MapOp, is_needed: Expr) -> None:
        for tensor in op.outputs:
            if tensor in self.buffers:
                self.values[tensor] = self.buffers[tensor]
            else:
                memory = memory_of(tensor)
                self.values[tensor] = kernels.allocate(self.builder, memory, tensor.name_hint)

        def body(at: Indices) -> None:
            self.indices.update(zip(op.block.args, at[1:], strict=True))
            self.run(op.block.ops)

        loops = [("needed", is_needed), *kernels.loops_of(op)]
        kernels.make_map(self.builder, kernels.helper_name(op, "parts"), loops, [], body)

    def copy(self, op: Op, fields: dict[str, Any]) -> None:
        if not isinstance(op, WriteOp):
            return super().copy(op, fields)
        value, buffer = self.value(op.value), self.value(cast(SSAValue, op.tensor))
        kernels.store(self.builder, value, buffer, fields["at"])
