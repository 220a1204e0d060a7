"""Finds which loops of a kernel, and which axes of a tensor, the stages of a chain share."""

from dataclasses import dataclass
from typing import cast

from xdsl.ir import Operation, SSAValue

from qcc.dialects import kernel
from qcc.dialects.kernel import Access, MapOp, ReadOp, StoreOp, WriteOp
from qcc.dialects.types import memory_of
from qcc.symbolic.expr import Expr, product
from qcc.symbolic.indexing import flatten


@dataclass(frozen=True)
class SharedLoops:
    """The positions of the shared loops among a kernel's loops, or among a tensor's axes."""

    batch: tuple[int, ...]
    """A task takes one point of these loops, counted in C order. Stages may split them
    differently, as when attention's heads are grouped."""
    row: int | None = None
    """A task takes a block of this loop."""

    def __contains__(self, number: int) -> bool:
        return number in self.batch or number == self.row


def readers(tensor: SSAValue) -> list[Operation]:
    users = (use.operation for use in tensor.uses)
    return [kernel.kernel_of(user) if isinstance(user, ReadOp) else user for user in users]


def batch_extents(op: MapOp, loops: SharedLoops) -> list[Expr]:
    return [op.bounds[number] for number in loops.batch]


def written_axes(write: WriteOp | StoreOp, loops: SharedLoops) -> SharedLoops | None:
    """Returns the axes of a result that correspond one to one to some of its kernel's loops, or
    None if there are no such axes."""
    op, at = kernel.kernel_of(write), write.exprs("at")
    if write.reduce:
        return None

    def using(loop: int) -> list[int]:
        return [axis for axis, index in enumerate(at) if op.loops[loop] in index.variables]

    batch = tuple(dict.fromkeys(axis for loop in loops.batch for axis in using(loop)))
    axes = SharedLoops(batch, None if loops.row is None else next(iter(using(loops.row)), None))
    return axes if _coincide(write, loops, axes) else None


def intermediates(op: MapOp, stages: dict[MapOp, SharedLoops]) -> dict[SSAValue, SharedLoops]:
    """Returns the results that later stages read, each with its shared axes."""
    return {
        write.tensor: cast(SharedLoops, written_axes(write, stages[op]))
        for write in op.writes
        if any(reader in stages for reader in readers(write.tensor))
    }


def reading_loops(read: ReadOp, axes: SharedLoops) -> SharedLoops | None:
    """Returns the loops of a reading kernel that correspond one to one to some axes of a tensor, or
    None if there are no such loops."""
    op, at = kernel.kernel_of(read), read.exprs("at")
    if not read.is_plain or len(at) != len(memory_of(read.source).shape):
        return None

    def used(axis: int) -> list[int]:
        return [number for number, loop in enumerate(op.loops) if loop in at[axis].variables]

    batch = tuple(dict.fromkeys(loop for axis in axes.batch for loop in used(axis)))
    loops = SharedLoops(batch, None if axes.row is None else next(iter(used(axes.row)), None))
    return loops if _coincide(read, loops, axes) else None


def _coincide(access: Access, loops: SharedLoops, axes: SharedLoops) -> bool:
    op, at, shape = kernel.kernel_of(access), access.exprs("at"), memory_of(access.tensor).shape

    def correspond(numbers: tuple[int, ...], positions: tuple[int, ...]) -> bool:
        extents, sizes = [op.bounds[n] for n in numbers], [shape[p] for p in positions]
        position = flatten([Expr.of(op.loops[n]) for n in numbers], extents)
        same = position == flatten([at[p] for p in positions], sizes)
        return same and product(extents) == product(sizes)

    if len(at) != len(shape) or (loops.row is None) != (axes.row is None):
        return False
    if loops.row in loops.batch or not correspond(loops.batch, axes.batch):
        return False
    return loops.row is None or correspond((loops.row,), (cast(int, axes.row),))
