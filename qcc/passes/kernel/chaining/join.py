"""Makes one task of a chain of kernels."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from xdsl.ir import SSAValue

from qcc.dialects import kernel, tile
from qcc.dialects.base import LoopValues, Op
from qcc.dialects.builder import Builder, loop_block, named
from qcc.dialects.cloner import Cloner
from qcc.dialects.kernel import MapOp, ReadOp, WriteOp
from qcc.dialects.types import BufferType, TensorType, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.kernel.chaining.shared_loops import (
    SharedLoops,
    batch_extents,
    intermediates,
    readers,
)
from qcc.passes.kernel.naming import CHAIN
from qcc.symbolic.expr import ONE, Expr, ceildiv, minimum, product
from qcc.symbolic.indexing import unflatten

Buffers = dict[SSAValue, SSAValue]
"""Maps each tensor that is needed outside a task to the buffer that the task stores it in."""


@dataclass(frozen=True)
class Chain:
    stages: dict[MapOp, SharedLoops]
    """The kernels in order, each with the positions of the loops that they share."""
    block: int | None = None
    """The most rows that a task takes, if the stages share a row loop."""


def task_label(first: MapOp) -> str:
    return f"{first.label.data}_{CHAIN}"


@contextmanager
def new_task(
    stages: dict[MapOp, SharedLoops], blocks: Expr, copies: Expr = ONE, **fields: Any
) -> Generator[tuple[Builder, Buffers, dict[SSAValue, Expr], Expr]]:
    """Replaces the stages by a task, whose body the caller builds. It yields the builder, the
    output buffers, the values of the stages' batch loops, and the number of the task's block of
    rows. `copies` is 1, or 0 at the sizes that the task is not for."""
    first, last = next(iter(stages)), next(reversed(stages))
    builder, buffers = kernels.before(last), Buffers()
    for tensor in (tensor for op in stages for tensor in op.outputs):
        if any(reader not in stages for reader in readers(tensor)):
            alloc = builder.make(tile.AllocOp, [], [BufferType(memory_of(tensor))])
            buffers[tensor] = named(alloc.result, tensor.name_hint)
    count = product([*batch_extents(first, stages[first]), blocks]) * copies
    body, (task,) = loop_block([count], ["slice"])
    with builder.inside(body, isolated=True):
        indices: dict[SSAValue, Expr] = {}
        for op, loops in stages.items():
            *batch, _ = unflatten(task, [*batch_extents(op, loops), blocks])
            pairs = zip(loops.batch, batch, strict=True)
            indices |= {op.block.args[n]: builder.let("start", start) for n, start in pairs}
        yield builder, buffers, indices, task if count == blocks else task % blocks
    builder.make(tile.ParallelOp, [], [], body, label=task_label(first), extents=[count], **fields)
    for tensor, buffer in buffers.items():
        tensor.replace_all_uses_with(buffer)
    for op in reversed(stages):
        kernels.erase(op)


def join(chain: Chain) -> None:
    first, shared = next(iter(chain.stages.items()))
    size = ONE if shared.row is None else first.bounds[shared.row]
    blocks = ceildiv(size, chain.block or 1)
    # All blocks are as high, so the last may repeat a few rows, and store the same bits.
    rows = ceildiv(size, blocks)
    with new_task(chain.stages, blocks) as (builder, buffers, indices, block):
        top = builder.let("start", minimum(block * rows, size - rows))
        slicer = Slicer(builder, indices, buffers, top, rows)
        for op, loops in chain.stages.items():
            slicer.add(op, loops, intermediates(op, chain.stages))


def _kept(items: Sequence[Any], shared: SharedLoops, row: Any) -> list[Any]:
    """Returns the items without those of the batch, and with `row` in place of the row's."""
    kept = ((n, item) for n, item in enumerate(items) if n not in shared.batch)
    return [row if n == shared.row else item for n, item in kept]


class StageCloner(Cloner):
    """Copies kernels into a task. What later stages read becomes local, and what is needed outside
    the task goes to `buffers`."""

    def __init__(self, builder: Builder, indices: LoopValues, buffers: Buffers):
        super().__init__(builder, indices)
        self.buffers = buffers
        self.axes: dict[SSAValue, SharedLoops] = {}
        """The local tensors, with the axes that the stages share."""
        self.results: list[SSAValue] = []
        """The local results of the stage that is being built."""

    def local(self, tensor: SSAValue, at: Indices) -> Indices:
        raise NotImplementedError

    def bounded(self, access: Op, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns the fields of an access to global memory, with predicates if the task may run out
        of bounds."""
        return fields

    def copy(self, op: Op, fields: dict[str, Any]) -> None:
        if isinstance(op, ReadOp) and op.source in self.axes:
            fields["at"] = self.local(op.source, fields["at"])
        elif isinstance(op, ReadOp):
            fields = self.bounded(op, fields)
        if not isinstance(op, WriteOp):
            return super().copy(op, fields)
        value = self.value(op.value)
        if op.tensor in self.results:
            number, at = self.results.index(op.tensor), self.local(op.tensor, fields["at"])
            self.builder.make(WriteOp, [value], output=number, at=at)
        if op.tensor in self.buffers:
            values = [value, self.buffers[op.tensor]]
            self.builder.make(kernel.StoreOp, values, [], None, **self.bounded(op, fields))


class Slicer(StageCloner):
    """Builds stages that work on one slice, or on one block of rows."""

    def __init__(
        self, builder: Builder, indices: LoopValues, buffers: Buffers, top: Expr, rows: Expr
    ):
        super().__init__(builder, indices, buffers)
        self.top, self.rows = top, rows

    def local(self, tensor: SSAValue, at: Indices) -> Indices:
        axes = self.axes[tensor]
        return tuple(_kept(at, axes, None if axes.row is None else at[axes.row] - self.top))

    def add(self, op: MapOp, shared: SharedLoops, results: dict[SSAValue, SharedLoops]) -> None:
        self.results, types = list(results), list[TensorType]()
        self.axes |= results
        for tensor, axes in results.items():
            shape = tuple(_kept(memory_of(tensor).shape, axes, self.rows))
            types.append(TensorType(replace(memory_of(tensor), shape=shape, location="UB")))

        def body(at: Indices) -> None:
            for n, index in zip(_kept(range(len(op.loops)), shared, shared.row), at, strict=True):
                self.indices[op.block.args[n]] = self.top + index if n == shared.row else index
            self.run(op.block.ops)

        loops = _kept(kernels.loops_of(op), shared, ("i", self.rows))
        self.define(
            results, kernels.make_map(self.builder, op.label.data, loops, types, body).outputs
        )
