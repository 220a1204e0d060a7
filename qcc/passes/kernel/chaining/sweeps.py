"""Plans a chain of rows that are too long for shared memory, so that it takes them in pieces.

A long stage has a result for each position along the row, as attention's scores do. A short one
has a few for the whole row, from folds along it. A sweep goes over the row once, computes the
pieces of the long stages that it needs, and advances every fold that can run by then:

    sweep:  s = q k              top = max(top, s)
    sweep:  s = q k,  e = exp(s - top)        total += e,  sums += e v
            y = sums / total

So long stages are computed again for each sweep, and no arithmetic has to be rewritten.
"""

from dataclasses import dataclass
from typing import cast

from xdsl.ir import SSAValue

from qcc.dialects import kernel
from qcc.dialects.kernel import ContractOp, FoldOp, MapOp, ReadOp, kernel_of
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.kernel.chaining.join import task_label
from qcc.passes.kernel.chaining.places import Places, passed_on, readers, written_axes
from qcc.passes.settings import Settings
from qcc.support.errors import InvalidValue
from qcc.symbolic.expr import Expr, product
from qcc.symbolic.schedule import Schedule

_DEFAULT_TILE = 32, 64
_TILE_STEP = 16
SKEW = 8
"""Unused elements after each row of a tile, so that its rows start in different banks."""
_MOST_RESULTS = 256
"""Of a short stage, for each row."""


@dataclass(frozen=True)
class Sweep:
    stages: list[MapOp]
    folds: list[FoldOp]


@dataclass(frozen=True)
class Plan:
    stages: dict[MapOp, Places]
    tile: tuple[int, ...]
    """A task's rows, and how much of each row one step of a sweep takes."""
    length: Expr
    axes: dict[SSAValue, int]
    """Which axis lies along the row, in each result of a long stage."""
    steps: list[Sweep | MapOp]
    """The sweeps and the short stages, in order."""

    def own(self, op: MapOp) -> list[int]:
        """The loops that it does not share."""
        return _own(op, self.stages[op])


def plan(stages: dict[MapOp, Places], settings: Settings) -> Plan | None:
    first = next(iter(stages))
    length = first.extents.data[_own(first, stages[first])[-1]]
    axes, folds = dict[SSAValue, int](), dict[MapOp, list[FoldOp]]()
    for op, shared in stages.items():
        reads, own = [read for read in op.reads if read.source in axes], _own(op, shared)
        if not all(_can_overhang(read, shared) for read in op.reads) or _multiplies_by_chain(
            op, stages
        ):
            return None
        if op is not first and all(_folds_row(read, axes, length) for read in reads):
            folds[op] = list(dict.fromkeys(cast(FoldOp, read.parent_op()) for read in reads))
            if not _is_short(op, own, folds[op]):
                return None
        elif len(own) == 1 and all(_follows(r, axes, Expr.of(op.loops[own[0]])) for r in reads):
            for write in op.writes:
                found = written_axes(write, Places((), own[0]))
                private = all(reader in stages for reader in readers(write.tensor))
                if not (found and private and op.extents.data[own[0]] == length):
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
        raise InvalidValue(f"schedule of {label}, wide: {problem}")
    return made if used <= limit else None


def _scheduled_tile(label: str, schedule: Schedule) -> tuple[int, ...] | None:
    given = schedule.options(label, "wide", starred=False)
    tile = given.get("tile") or given.get("block")
    if schedule.kernels.get(label, {}).keys() - {"wide"} or any(v != tile for v in given.values()):
        raise InvalidValue(f"schedule of {label}: a sweep takes only a `wide` tile")
    if tile and (len(tile) != 2 or any(size % _TILE_STEP for size in tile)):
        problem = f"a sweep's tile is two multiples of {_TILE_STEP}, got {tile}"
        raise InvalidValue(f"schedule of {label}, wide: {problem}")
    return tile


def _own(op: MapOp, shared: Places) -> list[int]:
    return [n for n, extent in enumerate(op.extents.data) if n not in shared and extent != 1]


def _can_overhang(read: ReadOp, shared: Places) -> bool:
    """A lookup takes no margin, so only its index may move within a task."""
    batch = {kernel_of(read).block.args[number] for number in shared.batch}
    return read.is_plain or (not read.inside and batch.issuperset(read.index_operands))


def _multiplies_by_chain(op: MapOp, stages: dict[MapOp, Places]) -> bool:
    """Whether a right factor comes from the chain."""
    reads = (read for c in op.contractions for read in kernel.reads_of(c.inputs[1]))
    return any(read.source.owner in stages for read in reads)


def _follows(read: ReadOp, axes: dict[SSAValue, int], position: Expr) -> bool:
    return read.exprs("at")[axes[read.source]] == position


def _folds_row(read: ReadOp, axes: dict[SSAValue, int], length: Expr) -> bool:
    fold = read.parent_op()
    if not isinstance(fold, FoldOp) or fold.extents.data != (length,):
        return False
    alone = sum(isinstance(op, FoldOp) for op in fold.walk()) == 1
    return alone and fold.parent_op() is kernel_of(fold) and _follows(read, axes, _step(fold))


def _step(fold: FoldOp) -> Expr:
    return Expr.of(fold.loops[0])


def _is_short(op: MapOp, own: list[int], folds: list[FoldOp]) -> bool:
    """What a fold takes from the row must be the same for all of the row's results."""
    loops = {op.block.args[n] for n in own}
    few = (product(op.extents.data[n] for n in own).constant or _MOST_RESULTS + 1) <= _MOST_RESULTS
    return few and not any(kernel.loops_used(fold.yielded[0]) & loops for fold in folds)


def _steps(stages: list[MapOp], folds: dict[MapOp, list[FoldOp]]) -> list[Sweep | MapOp]:
    def sources(op: MapOp | FoldOp) -> set[MapOp]:
        """Of the chain: what it reads, and what the long ones of those read."""
        reads = (inner for inner in op.walk() if isinstance(inner, ReadOp))
        near = {cast(MapOp, read.source.owner) for read in reads if read.source.owner in stages}
        return near.union(*(sources(source) for source in near - folds.keys()))

    steps: list[Sweep | MapOp] = []
    waiting, pending = list(folds), [fold for group in folds.values() for fold in group]
    while waiting:
        if not any(fold in pending for fold in folds[waiting[0]]):
            steps.append(waiting.pop(0))
            continue
        ready = [fold for fold in pending if sources(fold).isdisjoint(waiting)]
        needed = set[MapOp]().union(*map(sources, ready)) - folds.keys()
        steps.append(Sweep([op for op in stages if op in needed], ready))
        pending = [fold for fold in pending if fold not in ready]
    return steps


def _bytes(made: Plan) -> int:
    """Returns an upper bound on the local memory that a plan needs."""
    height, step = made.tile

    def results(op: MapOp) -> int:
        return product(op.extents.data[n] for n in made.own(op)).at({})

    def of_sweep(sweep: Sweep) -> int:
        long = (memory_of(t).dtype.itemsize for op in sweep.stages for t in op.outputs)
        return height * (step + SKEW) * sum(long) + sum(map(of_fold, sweep.folds))

    def of_fold(fold: FoldOp) -> int:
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
        for tensor in passed_on(op, made.stages)
    )
    return kept + max((of_sweep(s) for s in made.steps if isinstance(s, Sweep)), default=0)
