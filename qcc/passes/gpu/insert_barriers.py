"""Inserts a barrier wherever two threads of a task could race on local memory.

The pass runs after placement, so it sees which buffers share bytes. Any two accesses of overlapping
buffers conflict if one writes, unless they are provably in different slots of a ring buffer, or
each element that both touch belongs to one thread. An asynchronous copy writes at some time between
its start and the wait for it, so it counts at both. An input that the kernel updates in place
counts too. Warps that have roles order their accesses by mbarriers.
"""

from dataclasses import dataclass, replace
from typing import cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from qcc.dialects import module, tile, vec
from qcc.dialects.base import expect
from qcc.dialects.roles import roles_of
from qcc.dialects.types import memory_of
from qcc.passes.analysis import kernels
from qcc.passes.gpu.footprint import Footprint
from qcc.passes.settings import Settings
from qcc.symbolic.expr import Call, Expr
from qcc.symbolic.memory import GLOBAL, Tile


@dataclass(frozen=True)
class MemoryAccess:
    buffer: SSAValue
    writes: bool
    slot: Expr | None = None
    stored: Tile | None = None
    footprint: Footprint | None = None

    @property
    def bytes(self) -> range:
        start = cast(vec.PlaceOp, self.buffer.owner).offset.data[0].at({})
        return range(start, start + memory_of(self.buffer).bytes.at({}))

    def conflicts(self, other: "MemoryAccess") -> bool:
        if GLOBAL in (memory_of(self.buffer).location, memory_of(other.buffer).location):
            return self.buffer is other.buffer and (self.writes or other.writes)
        if self.buffer is other.buffer and self.stored and self.stored == other.stored:
            return False  # whole tiles of one layout, so each element is one thread's
        if self.buffer is other.buffer and self.footprint and other.footprint:
            if not (self.writes or other.writes) or self.footprint.is_private(other.footprint):
                return False
        overlap = self.bytes.start < other.bytes.stop and other.bytes.start < self.bytes.stop
        if self.buffer is other.buffer and self.slot is not None and other.slot is not None:
            distance = (self.slot - other.slot).constant
            overlap = not distance or distance % memory_of(self.buffer).shape[0].at({}) == 0
        return overlap and (self.writes or other.writes)


@dataclass(frozen=True)
class State:
    recent: frozenset[MemoryAccess] = frozenset()
    """The accesses since the last barrier."""

    copied: frozenset[SSAValue] = frozenset()
    """The buffers into which asynchronous copies have been started."""

    def __or__(self, other: "State") -> "State":
        return State(self.recent | other.recent, self.copied | other.copied)


def insert_barriers(program: ModuleOp, settings: Settings) -> None:
    for op in program.walk():
        if isinstance(op, tile.ParallelOp) and op.thread_count > 1 and not roles_of(op):
            _scan(op.block, State())


def _is_updated(buffer: SSAValue) -> bool:
    """Whether a buffer is an input that is updated in place. Only a kernel in the tile language has
    those, and no other can write and then access the same element of global memory."""
    function = buffer.owner.parent_op()
    updates = module.updated(function) if isinstance(function, FuncOp) else ()
    return isinstance(buffer, BlockArgument) and buffer.index in updates


def _access_of(op: Operation) -> MemoryAccess | None:
    if isinstance(op, vec.LoadIndexOp):
        may_change = memory_of(op.source).location != GLOBAL or _is_updated(op.source)
        return MemoryAccess(op.source, writes=False) if may_change else None
    if not isinstance(op, tile.LoadOp | tile.StoreOp | tile.CopyOp | vec.BulkCopyOp):
        return None
    place, memory = op.buffer.owner, memory_of(op.buffer)
    expect(not isinstance(place, tile.AllocOp), "`place-buffers` must run before `insert-barriers`")
    if memory.location == GLOBAL:
        return (
            MemoryAccess(op.buffer, isinstance(op, tile.StoreOp))
            if _is_updated(op.buffer)
            else None
        )
    at = op.exprs("to") or op.exprs("at")
    slot = (
        at[0]
        if len(memory.shape) == 3
        and (at[2:] or "to" in op.properties)
        and all(var.kind != "axis" for var in at[0].variables)
        else None
    )
    call = None if slot is None else slot.factor
    if isinstance(call, Call) and call.op == "mod" and call.right == memory.shape[0]:
        slot = call.left
    stored = op.tile_type.data if isinstance(op, tile.StoreOp) else None
    return MemoryAccess(op.buffer, not isinstance(op, tile.LoadOp), slot, stored, Footprint.of(op))


def _scan(block: Block, state: State) -> State:
    for op in list(block.ops):
        if isinstance(op, vec.BarrierOp):
            state = State(copied=state.copied)
        elif isinstance(op, vec.WaitOp):
            state |= State(frozenset(MemoryAccess(buffer, writes=True) for buffer in state.copied))
        elif isinstance(op, scf.ForOp):
            state = _scan_loop(op.body.block, state)
        elif op.regions:
            ends = [_scan(inner, state) for region in op.regions for inner in region.blocks]
            state = ends[0] | (ends[1] if ends[1:] else state)
        elif access := _access_of(op):
            if any(access.conflicts(other) for other in state.recent):
                kernels.before(op).make(vec.BarrierOp)
                state = State(copied=state.copied)
            started = frozenset([access.buffer] if isinstance(op, tile.CopyOp) else [])
            state |= State(frozenset([access]), started)
    return state


def _scan_loop(body: Block, state: State) -> State:
    """Scans a loop's body twice. The second scan sees the previous iteration's accesses, whose
    slots count as unknown since the index has moved."""
    end = _scan(body, state)
    state |= State(frozenset(map(_from_last_iteration, end.recent)), end.copied)
    _scan(body, state)
    return state


def _from_last_iteration(access: MemoryAccess) -> MemoryAccess:
    stays = access.footprint and access.footprint.base.constant is not None
    return replace(access, slot=None, footprint=access.footprint if stays else None)
