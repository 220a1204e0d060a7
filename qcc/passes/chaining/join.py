"""Makes one task of a chain of kernels."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

from xdsl.ir import Operation, SSAValue

from qcc.core.expr import Expr, ceildiv, minimum, product
from qcc.core.indexing import unflatten
from qcc.dialects import kernel, tile
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder, loop_block, named
from qcc.dialects.cloner import Cloner
from qcc.dialects.kernel import MapOp, ReadOp, WriteOp
from qcc.dialects.types import BufferType, TensorType, memory_of
from qcc.passes import kernels
from qcc.passes.kernels import Indices

Places = tuple[int, ...]
Buffers = dict[SSAValue, SSAValue]
"""Where a task stores the tensors that are needed outside it."""


@dataclass(frozen=True)
class Chain:
    stages: dict[MapOp, Places]
    """In order, each with the positions of the loops that they share."""
    block: int | None = None
    """A task takes one step of each of those loops, or up to so many of the last."""


def readers(tensor: SSAValue) -> list[Operation]:
    users = (use.operation for use in tensor.uses)
    return [kernel.kernel_of(user) if isinstance(user, ReadOp) else user for user in users]


def written_axes(write: Op, loops: Places) -> Places | None:
    """The axes of a result that some of its kernel's loops are, if they are simply that."""
    op = kernel.kernel_of(write)
    at = write.exprs("at")
    shape = memory_of(cast(Any, write).tensor).shape
    wanted = [(Expr.of(op.loops[n]), op.extents.data[n]) for n in loops]
    axes = list(zip(at, shape, strict=True)) if len(at) == len(shape) else []
    return tuple(map(axes.index, wanted)) if all(item in axes for item in wanted) else None


@contextmanager
def new_task(
    stages: Sequence[MapOp], counts: Sequence[Expr]
) -> Generator[tuple[Builder, Buffers, list[Expr]]]:
    """Replaces the stages by what is built inside. It gives the task's place along each count."""
    builder, buffers = kernels.before(stages[-1]), Buffers()
    for tensor in (tensor for op in stages for tensor in op.outputs):
        if any(reader not in stages for reader in readers(tensor)):
            alloc = builder.make(tile.AllocOp, [], [BufferType(memory_of(tensor))])
            buffers[tensor] = named(alloc.result, tensor.name_hint)
    block, (task,) = loop_block([product(counts)], ["slice"])
    with builder.inside(block, isolated=True):
        yield builder, buffers, list(unflatten(task, counts))
    label = f"{stages[0].label.data}_chain"
    builder.make(tile.ParallelOp, [], [], block, label=label, extents=[product(counts)])
    for tensor, buffer in buffers.items():
        tensor.replace_all_uses_with(buffer)
    for op in reversed(stages):
        kernels.erase(op)


def join(chain: Chain) -> None:
    stages = list(chain.stages)
    *outer, size = (stages[0].extents.data[n] for n in chain.stages[stages[0]])
    counts, rows = [*outer, ceildiv(size, chain.block or 1)], None
    with new_task(stages, counts) as (builder, buffers, starts):
        if chain.block:
            # All blocks are as high, so the last may repeat a few rows, and store the same bits.
            rows = (size + counts[-1] - 1) // counts[-1]
            starts[-1] = minimum(starts[-1] * rows, size - rows)
        slicer = _Slicer(builder, buffers, [builder.let("start", s) for s in starts], rows)
        for op, loops in chain.stages.items():
            slicer.add(op, loops, [t for t in op.outputs if any(r in stages for r in readers(t))])


class _Slicer(Cloner):
    """Copies kernels, to work on one slice. What is needed outside the task goes to `buffers`."""

    def __init__(self, builder: Builder, buffers: Buffers, starts: Indices, rows: Expr | None):
        super().__init__(builder)
        self.buffers, self.starts, self.rows = buffers, starts, rows
        self.axes: dict[SSAValue, Places] = {}

    def kept(self, items: Sequence[Any], shared: Places, last: Any) -> list[Any]:
        """Without the shared axes, but with `last` for the last one if a task has several rows."""
        items = [last if n == shared[-1] else item for n, item in enumerate(items)]
        dropped = shared if self.rows is None else shared[:-1]
        return [item for n, item in enumerate(items) if n not in dropped]

    def local(self, tensor: SSAValue, at: Indices) -> Indices:
        return tuple(self.kept(at, self.axes[tensor], at[self.axes[tensor][-1]] - self.starts[-1]))

    def add(self, op: MapOp, shared: Places, results: Sequence[SSAValue]) -> None:
        self.results, types = results, list[TensorType]()
        self.axes |= {w.tensor: written_axes(w, shared) or () for w in op.writes}
        for tensor in results:
            shape = tuple(self.kept(memory_of(tensor).shape, self.axes[tensor], self.rows))
            types.append(TensorType(replace(memory_of(tensor), shape=shape, location="UB")))

        def body(at: Indices) -> None:
            own = dict(zip(self.kept(range(len(op.loops)), shared, shared[-1]), at, strict=True))
            starts = dict(zip(shared, self.starts, strict=True))
            for n, loop in enumerate(op.block.args):
                self.indices[loop] = Expr.of(0) + starts.get(n, 0) + own.get(n, 0)
            self.run(op.block.ops)

        loops = self.kept(kernels.loops_of(op), shared, ("i", self.rows))
        self.define(
            results, kernels.make_map(self.builder, op.label.data, loops, types, body).outputs
        )

    def copy(self, op: Op, fields: dict[str, Any]) -> None:
        if isinstance(op, ReadOp) and op.source in self.values:
            fields["at"] = self.local(op.source, fields["at"])
        if not isinstance(op, WriteOp):
            return super().copy(op, fields)
        value, at = self.value(op.value), fields["at"]
        if op.tensor in self.results:
            number = self.results.index(op.tensor)
            self.builder.make(WriteOp, [value], output=number, at=self.local(op.tensor, at))
        if op.tensor in self.buffers:
            self.builder.make(kernel.StoreOp, [value, self.buffers[op.tensor]], at=at)
