"""Joins kernels that could not be inlined, but share their outermost loop, into one task each.

    for e: t[e] = f(x[e])            for e:  t = f(x[e])
    for e: y[e] = g(t[e])       ->           y[e] = g(t)

The kernels become the stages of a `tile.parallel`, and what passes between them becomes local. This
pays when one slice of everything stays in cache or shared memory, and when no contraction loses
the loop along which it would have reused a factor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.core.expr import Expr
from qcc.dialects import kernel, module, tile
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder, loop_block, named
from qcc.dialects.cloner import Cloner
from qcc.dialects.kernel import MapOp, ReadOp, WriteOp
from qcc.dialects.types import BufferType, TensorType, memory_of
from qcc.passes import kernels
from qcc.passes.kernels import Indices
from qcc.passes.settings import Settings
from qcc.targets import Target

MAX_DEPTH = 64
"""A deeper contraction has enough work of its own to pay for a trip through memory."""
_SMALLEST_SLICE = 8


@dataclass(eq=False)
class Chain:
    stages: list[MapOp]
    is_open: bool = True
    """It closes once a kernel outside it needs its results."""


def chain(program: ModuleOp, settings: Settings) -> None:
    constant = kernels.constants(program)
    ops = [op for op in kernels.maps(program) if op not in constant and not op.is_stage]
    for found in _chains(ops):
        _join_what_fits(found.stages, _budget(settings.target))
    module.entry(program).update_function_type()  # a result may now be a buffer


def _budget(target: Target) -> int:
    return target.device.shared_bytes if target.device else target.caches.l2 // 2


def _chains(ops: list[MapOp]) -> list[Chain]:
    chain_of: dict[object, Chain] = {}
    order = {op: position for position, op in enumerate(ops)}
    for op in ops:
        reads = [read for read in op.reads if read.source.owner in chain_of]
        sliceable = _is_sliceable(op)
        sources = dict.fromkeys(chain_of[read.source.owner] for read in reads)
        for read in reads:
            if not (sliceable and _reads_own_slice(op, read)):
                chain_of[read.source.owner].is_open = False
        if sliceable:
            stages = [stage for source in sources if source.is_open for stage in source.stages]
            joined = Chain(sorted([*stages, op], key=order.__getitem__))
            chain_of.update(dict.fromkeys(joined.stages, joined))
    return list(dict.fromkeys(chain_of.values()))


def _is_sliceable(op: MapOp) -> bool:
    extents = op.extents.data
    if len(extents) < 2 or extents[0] in (0, 1) or not all(size.constant for size in extents[1:]):
        return False
    first = Expr.of(op.loops[0])
    for write in op.writes:
        memory = memory_of(write.tensor)
        sliced = len(write.at.data) == len(memory.shape) and write.exprs("at")[0] == first
        if not sliced or memory.shape[0] != extents[0] or not kernels.is_static(memory.shape[1:]):
            return False
        if _local(write.tensor).data.elements.at({}) < _SMALLEST_SLICE:
            return False
    return all(_keeps_reuse(op, contraction) for contraction in op.contractions)


def _keeps_reuse(op: MapOp, contraction: kernel.ContractOp) -> bool:
    inner = set(op.block.args[1:])
    lhs, rhs = (kernel.loops_used(factor) & inner for factor in contraction.factors)
    shallow = (contraction.depth.constant or MAX_DEPTH + 1) <= MAX_DEPTH
    return shallow and not contraction.group and bool(lhs - rhs) and bool(rhs - lhs)


def _reads_own_slice(op: MapOp, read: ReadOp) -> bool:
    shape, at = memory_of(read.source).shape, read.exprs("at")
    return (
        len(at) == len(shape) and at[0] == Expr.of(op.loops[0]) and shape[0] == op.extents.data[0]
    )


def _local(tensor: SSAValue) -> TensorType:
    memory = memory_of(tensor)
    return TensorType(replace(memory, shape=memory.shape[1:], location="UB"))


def _readers(tensor: SSAValue) -> list[Operation]:
    users = (use.operation for use in tensor.uses)
    return [kernel.kernel_of(user) if isinstance(user, ReadOp) else user for user in users]


def _peak_bytes(stages: list[MapOp]) -> int:
    """Of local memory. It counts each buffer as the largest, since they share slots."""
    lives: list[tuple[range, int]] = []
    for number, op in enumerate(stages):
        for tensor in op.outputs:
            if ends := [stages.index(cast(MapOp, r)) for r in _readers(tensor) if r in stages]:
                lives.append((range(number, max(ends) + 1), _local(tensor).data.bytes.at({})))
    most = max(sum(number in life for life, _ in lives) for number in range(len(stages)))
    return most * (max((size for _, size in lives), default=0) + 64)


def _join_what_fits(stages: list[MapOp], budget: int) -> None:
    if len(stages) < 2 or not any(op.contractions for op in stages):
        return
    if _peak_bytes(stages) <= budget:
        return _join(stages)
    for half in (stages[: len(stages) // 2], stages[len(stages) // 2 :]):
        _join_what_fits(half, budget)


def _join(stages: list[MapOp]) -> None:
    builder, count = kernels.before(stages[-1]), stages[0].extents.data[0]
    buffers: dict[SSAValue, SSAValue] = {}
    for tensor in (tensor for op in stages for tensor in op.outputs):
        if any(reader not in stages for reader in _readers(tensor)):
            alloc = builder.make(tile.AllocOp, [], [BufferType(memory_of(tensor))])
            buffers[tensor] = named(alloc.result, tensor.name_hint)
    block, (task,) = loop_block([count], ["slice"])
    with builder.inside(block, isolated=True):
        slicer = _Slicer(builder, buffers)
        for op in stages:
            slicer.add(op, task, [t for t in op.outputs if any(r in stages for r in _readers(t))])
    label = f"{stages[0].label.data}_chain"
    builder.make(tile.ParallelOp, [], [], block, label=label, extents=[count])
    for tensor, buffer in buffers.items():
        tensor.replace_all_uses_with(buffer)
    for op in reversed(stages):
        kernels.erase(op)


class _Slicer(Cloner):
    """Copies kernels, to work on one slice. What is needed outside the task goes to `buffers`."""

    def __init__(self, builder: Builder, buffers: dict[SSAValue, SSAValue]):
        super().__init__(builder)
        self.buffers = buffers

    def add(self, op: MapOp, task: Expr, results: Sequence[SSAValue]) -> None:
        def body(at: Indices) -> None:
            self.indices.update(zip(op.block.args, (task, *at), strict=True))
            self.run(op.block.ops)

        self.results, loops = results, kernels.loops_of(op)[1:]
        stage = kernels.make_map(
            self.builder, op.label.data, loops, list(map(_local, results)), body
        )
        self.define(results, stage.outputs)

    def copy(self, op: Op, fields: dict[str, Any]) -> None:
        if isinstance(op, ReadOp) and op.source in self.values:
            fields["at"] = fields["at"][1:]
        if not isinstance(op, WriteOp):
            return super().copy(op, fields)
        value, at = self.value(op.value), fields["at"]
        if op.tensor in self.results:
            self.builder.make(WriteOp, [value], output=self.results.index(op.tensor), at=at[1:])
        if op.tensor in self.buffers:
            self.builder.make(kernel.StoreOp, [value, self.buffers[op.tensor]], at=at)
