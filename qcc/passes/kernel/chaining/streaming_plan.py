"""Plans a chain whose rows are too long for shared memory, so that it streams them in subtiles.

A long stage has a result for each position along the row, as attention's scores do. A short stage
has a few results for the whole row, from reductions or contractions along it. A row loop goes over
the row once. It computes the subtiles of the long stages that it needs, and accumulates every
reduction whose inputs are ready by then:

    row loop:  s = q k                       top = max(top, s)
    row loop:  s = q k,  e = exp(s - top)    total += e,  acc += e v
               y = acc / total

Unlike in FlashAttention, long stages are recomputed in each row loop, so no arithmetic has to be
rewritten.
"""

from dataclasses import dataclass
from typing import cast

from xdsl.ir import SSAValue

from qcc.dialects import kernel
from qcc.dialects.kernel import ContractOp, FoldOp, MapOp, ReadOp, kernel_of
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.kernel.chaining.join import task_label
from qcc.passes.kernel.chaining.shared_loops import (
    SharedLoops,
    intermediates,
    readers,
    written_axes,
)
from qcc.passes.settings import Settings
from qcc.support.errors import InvalidSchedule
from qcc.symbolic.expr import Expr, product
from qcc.symbolic.schedule import Schedule

_DEFAULT_TILE = 32, 64
_TILE_STEP = 16
SKEW = 8
"""The padding after each row of a tile, in elements, so that rows start in different banks."""
_MOST_RESULTS = 256
"""The most results that a short stage may have for each row."""


@dataclass(frozen=True)
class RowLoop:
    stages: list[MapOp]
    folds: list[FoldOp]


@dataclass(frozen=True)
class Plan:
    stages: dict[MapOp, SharedLoops]
    tile: tuple[int, ...]
    """A task's count of rows, and how much of each row one step of a row loop takes."""
    length: Expr
    axes: dict[SSAValue, int]
    """The axis that lies along the row, in each result of a long stage."""
    steps: list[RowLoop | MapOp]
    """The row loops and the short stages, in order."""

    def own(self, op: MapOp) -> list[int]:
        """Returns the loops of a stage that it does not share with the others."""
        return _own(op, self.stages[op])


def plan(stages: dict[MapOp, SharedLoops], settings: Settings) -> Plan | None:
    first = next(iter(stages))
    length = first.bounds[_own(first, stages[first])[-1]]
    axes, folds = dict[SSAValue, int](), dict[MapOp, list[FoldOp]]()
    for op, shared in stages.items():
        reads, own = [read for read in op.reads if read.source in axes], _own(op, shared)
        if not all(_can_be_masked(read, shared) for read in op.reads) or _has_rhs_from_chain(
            op, stages
        ):
            return None
        if op is not first and all(_reduces_row(read, axes, length) for read in reads):
            folds[op] = list(dict.fromkeys(cast(FoldOp, read.parent_op()) for read in reads))
            if not _is_short(op, own, folds[op]):
                return None
        elif len(own) == 1 and all(_reads_at(r, axes, Expr.of(op.loops[own[0]])) for r in reads):
            for write in op.writes:
                found = written_axes(write, SharedLoops((), own[0]))
                private = all(reader in stages for reader in readers(write.tensor))
                if not (found and private and op.bounds[own[0]] == length):
                    return None
                axes[write.tensor] = cast(int, found.row)
        else:
            return None
    asked = _scheduled_tile(label := task_label(first), settings.schedule)
    made = Plan(stages, asked or _DEFAULT_TILE, length, axes, _steps(list(stages), folds))
    # The rest is for staged operands, and for buffers that share a slot with larger ones.
    used, limit = _bytes(made), settings.target.local_memory.limit * 3 // 4
    if asked and used > limit:
        problem = f"tile {asked} needs {used} bytes of shared memory, and {limit} are free"
        raise InvalidSchedule.of(label, f"schedule of {label}, wide: {problem}")
    return made if used <= limit else None


def _scheduled_tile(label: str, schedule: Schedule) -> tuple[int, ...] | None:
    given = schedule.options(label, "wide", starred=False)
    tile = given.get("tile") or given.get("block")
    if schedule.kernels.get(label, {}).keys() - {"wide"} or any(v != tile for v in given.values()):
        raise InvalidSchedule.of(
            label, f"schedule of {label}: a streamed chain takes only a `wide` tile"
        )
    if tile and (len(tile) != 2 or any(size % _TILE_STEP for size in tile)):
        problem = f"a streamed chain's tile is two multiples of {_TILE_STEP}, got {tile}"
        raise InvalidSchedule.of(label, f"schedule of {label}, wide: {problem}")
    return tile


def _own(op: MapOp, shared: SharedLoops) -> list[int]:
    return [n for n, extent in enumerate(op.bounds) if n not in shared and extent != 1]


def _can_be_masked(read: ReadOp, shared: SharedLoops) -> bool:
    """Whether a read can be masked where a tile runs out of bounds. A gather takes no predicate, so
    only its index may vary within a task."""
    batch = {kernel_of(read).block.args[number] for number in shared.batch}
    return read.is_plain or (not read.inside and batch.issuperset(read.index_operands))


def _has_rhs_from_chain(op: MapOp, stages: dict[MapOp, SharedLoops]) -> bool:
    """Whether a right operand comes from the chain."""
    reads = (read for c in op.contractions for read in kernel.reads_of(c.inputs[1]))
    return any(read.source.owner in stages for read in reads)


def _reads_at(read: ReadOp, axes: dict[SSAValue, int], position: Expr) -> bool:
    return read.exprs("at")[axes[read.source]] == position


def _reduces_row(read: ReadOp, axes: dict[SSAValue, int], length: Expr) -> bool:
    fold = read.parent_op()
    if not isinstance(fold, FoldOp) or fold.bounds != (length,):
        return False
    alone = sum(isinstance(op, FoldOp) for op in fold.walk()) == 1
    return alone and fold.parent_op() is kernel_of(fold) and _reads_at(read, axes, _step(fold))


def _step(fold: FoldOp) -> Expr:
    return Expr.of(fold.loops[0])


def _is_short(op: MapOp, own: list[int], folds: list[FoldOp]) -> bool:
    """Whether a stage has few results for each row, all of which reduce the same values of the
    row."""
    loops = {op.block.args[n] for n in own}
    few = (product(op.bounds[n] for n in own).constant or _MOST_RESULTS + 1) <= _MOST_RESULTS
    return few and not any(kernel.loops_used(fold.yielded[0]) & loops for fold in folds)


def _steps(stages: list[MapOp], folds: dict[MapOp, list[FoldOp]]) -> list[RowLoop | MapOp]:
    def sources(op: MapOp | FoldOp) -> set[MapOp]:
        """Returns the stages that an op reads, directly or through long stages."""
        reads = (inner for inner in op.walk() if isinstance(inner, ReadOp))
        near = {cast(MapOp, read.source.owner) for read in reads if read.source.owner in stages}
        return near.union(*(sources(source) for source in near - folds.keys()))

    steps: list[RowLoop | MapOp] = []
    waiting, pending = list(folds), [fold for group in folds.values() for fold in group]
    while waiting:
        if not any(fold in pending for fold in folds[waiting[0]]):
            steps.append(waiting.pop(0))
            continue
        ready = [fold for fold in pending if sources(fold).isdisjoint(waiting)]
        needed = set[MapOp]().union(*map(sources, ready)) - folds.keys()
        steps.append(RowLoop([op for op in stages if op in needed], ready))
        pending = [fold for fold in pending if fold not in ready]
    return steps


def _bytes(made: Plan) -> int:
    """Returns an upper bound on the local memory that a plan needs."""
    height, step = made.tile

    def results(op: MapOp) -> int:
        return product(op.bounds[n] for n in made.own(op)).at({})

    def of_row_loop(row_loop: RowLoop) -> int:
        long = (memory_of(t).dtype.itemsize for op in row_loop.stages for t in op.outputs)
        return height * (step + SKEW) * sum(long) + sum(map(of_accumulator, row_loop.folds))

    def of_accumulator(fold: FoldOp) -> int:
        width = results(kernel_of(fold)) if isinstance(fold, ContractOp) else 0
        computed = [not isinstance(value.owner, ReadOp) for value in fold.yielded]
        tiles = (height, width or step), (height * computed[0], step), (step * computed[-1], width)
        return (
            sum(rows * (length + SKEW) for rows, length in tiles) * dtype_of(fold.result).itemsize
        )

    short = (op for op in made.steps if isinstance(op, MapOp))
    kept = sum(
        height * results(op) * memory_of(tensor).dtype.itemsize
        for op in short
        for tensor in intermediates(op, made.stages)
    )
    return kept + max((of_row_loop(s) for s in made.steps if isinstance(s, RowLoop)), default=0)
