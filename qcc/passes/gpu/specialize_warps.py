"""Gives a task's warps roles: a producer fills rings of operands, and consumers multiply from them.

    producer, for each task and step:    wait until the slot is empty; start its copies
    consumers, for each task:
        for each step:                   wait until the slot is full; start its product;
                                         await the previous product, and release that one's slot
        await the last, release its slot, and run the epilogue

The kernel becomes persistent: each processor takes its share of the tasks in turn, and a ring's
steps count on across them. So the next task's operands arrive during an epilogue, and a warpgroup
that finishes first goes on to multiply them.

It applies where an atom reads local memory, and bulk copies can fetch all operands. Other kernels
are left to `stage-shared`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import roles, tile, vec
from qcc.dialects.base import Op, index_expr
from qcc.dialects.builder import Builder, loop_block, named
from qcc.dialects.cloner import Cloner
from qcc.dialects.pointwise import LiteralOp
from qcc.dialects.roles import WARPGROUP
from qcc.dialects.types import BufferType, memory_of, tile_of
from qcc.passes.analysis import kernels
from qcc.passes.gpu.bulk_copies import BulkCopy, bulk_copy
from qcc.passes.settings import Settings
from qcc.symbolic.dtypes import I64
from qcc.symbolic.expr import ZERO, Expr, ceildiv, minimum
from qcc.symbolic.layout import Storage, Swizzle
from qcc.symbolic.memory import Memory
from qcc.targets import Atom, Target
from qcc.targets.target import Device

_PRODUCER_REGISTERS, _ENOUGH_REGISTERS = 40, 232
_MOST_CONSUMERS, _MOST_PENDING = 2 * WARPGROUP, 7


@dataclass(frozen=True)
class _Ring:
    """A product, whose two operands pass through the same slot of their buffers."""

    product: tile.ContractOp
    atom: Atom
    stages: Sequence[tile.StageOp]
    copies: Sequence[BulkCopy]
    loop: scf.ForOp | None

    @property
    def slots(self) -> int:
        return memory_of(self.stages[0].buffer).shape[0].at({})

    @property
    def steps(self) -> Expr:
        return index_expr(self.loop.ub) if self.loop else Expr.of(1)

    @property
    def atoms(self) -> int:
        """How many each warp runs in a step."""
        share = math.prod(self.atom.shape[:2]) * math.prod(self.product.fields()["warps"])
        return math.prod(tile_of(self.product.result).shape) // share

    @property
    def stays_in_flight(self) -> bool:
        """Whether only the next step uses a step's result."""
        carried = self.loop and self.product.acc in self.loop.body.block.args
        yielded = isinstance(self.product.result.get_user_of_unique_use(), scf.YieldOp)
        room = self.slots > 1 and self.atoms <= _MOST_PENDING
        return bool(carried and yielded and room and not self.atom.promoted)


def specialize_warps(program: ModuleOp, settings: Settings) -> None:
    target = settings.target
    if target.device and any(atom.reads_in_place for atom in target.atoms):
        for task in [op for op in program.walk() if isinstance(op, tile.ParallelOp)]:
            if rings := _rings(task, target):
                _specialize(task, rings, target.device)


def _rings(task: tile.ParallelOp, target: Target) -> list[_Ring]:
    """Returns nothing if the task has another local buffer, since that would need barriers."""
    found = [_ring(op, task, target) for op in task.walk() if isinstance(op, tile.ContractOp)]
    rings, buffers = list(filter(None, found)), (isinstance(op, tile.AllocOp) for op in task.walk())
    fits = task.thread_count <= _MOST_CONSUMERS and sum(buffers) == 2 * len(rings)
    return rings if fits and all(found) else []


def _ring(product: tile.ContractOp, task: tile.ParallelOp, target: Target) -> _Ring | None:
    atom, parent = target.atom(product.atom.data), cast(Operation, product.parent_op())
    loop = parent if isinstance(parent, scf.ForOp) and parent.parent_op() is task else None
    loads = [value.owner for value in product.values[:2]]
    buffers = [op.buffer for op in loads if isinstance(op, tile.LoadOp)]
    stages = [op for op in parent.regions[0].ops if isinstance(op, tile.StageOp)]
    stages = [op for op in stages if op.buffer in buffers and op.phase]
    copies = list(filter(None, (bulk_copy(op) for op in stages)))
    regular = parent is task or (loop and index_expr(loop.ub).constant)
    fits = atom.reads_in_place and regular and len(copies) == 2
    return _Ring(product, atom, stages, copies, loop) if fits else None


def _specialize(task: tile.ParallelOp, rings: list[_Ring], device: Device) -> None:
    builder, (tasks,), consumers = kernels.before(task), task.bounds, task.thread_count
    blocks, registers = minimum(tasks, device.processors), _consumer_registers(consumers, device)
    body, (block,) = loop_block([blocks], ["processor"])

    def role(kind: type[_Role], label: str, first: int, threads: int, own: int | None) -> None:
        def one_task(turn: Expr, _: object) -> None:
            cloner = kind(builder, rings, buffers, mbarriers, turn)
            cloner.indices[task.block.args[0]] = block + turn * device.processors
            cloner.run(op for op in task.block.ops if not isinstance(op, tile.AllocOp))

        with builder.inside(region := Block(), isolated=True):
            few = tasks.constant and tasks.constant <= device.processors
            count = Expr.of(1) if few else ceildiv(tasks - block, device.processors)
            builder.loop("turn", count, one_task)
        fields = {"label": label, "first": first, "threads": threads, "registers": own}
        builder.make(roles.RoleOp, [], [], region, **fields)

    with builder.inside(body, isolated=True):
        buffers = {op.buffer: _swizzled(builder, op.buffer) for r in rings for op in r.stages}
        mbarriers = [_mbarriers(builder, ring, consumers // device.lanes) for ring in rings]
        role(_Producer, "producer", consumers, 1, registers and _PRODUCER_REGISTERS)
        role(_Consumer, "consumer", 0, consumers, registers)
    fields = {"label": task.label.data, "extents": [blocks], "threads": consumers + WARPGROUP}
    builder.make(tile.ParallelOp, [], [], body, **fields).location = task.location
    kernels.erase(task)


def _consumer_registers(threads: int, device: Device) -> int | None:
    """Returns what a consumer has once the producer gives up its spare ones, if it needs them."""
    each = device.registers // (threads + WARPGROUP) // 8 * 8
    spare = (each - _PRODUCER_REGISTERS) * WARPGROUP // threads // 8 * 8
    return each + spare if each < _ENOUGH_REGISTERS else None


def _allocate(builder: Builder, memory: Memory, name: str | None) -> SSAValue:
    return named(builder.make(tile.AllocOp, [], [BufferType(memory)]).result, name)


def _swizzled(builder: Builder, buffer: SSAValue) -> SSAValue:
    memory = memory_of(buffer)
    storage = Storage(memory.shape, swizzle=Swizzle.of_lines(memory.dtype))
    return _allocate(builder, replace(memory, storage=storage), buffer.name_hint)


def _mbarriers(builder: Builder, ring: _Ring, warps: int) -> SSAValue:
    """One for each slot says that it is full, and then one for each that it is empty."""
    buffer = _allocate(builder, Memory(I64, (Expr.of(2 * ring.slots),), None, "UB"), "mbarriers")
    counts = (len(ring.copies),) * ring.slots + (warps,) * ring.slots
    builder.make(vec.MbarrierInitOp, [buffer], counts=counts)
    return buffer


class _Role(Cloner):
    """Copies one role's part of a task."""

    def __init__(
        self,
        builder: Builder,
        rings: Sequence[_Ring],
        buffers: dict[SSAValue, SSAValue],
        mbarriers: Sequence[SSAValue],
        turn: Expr,
    ):
        super().__init__(builder)
        self.values |= buffers
        self.rings, self.turn = rings, turn
        self.mbarriers = {id(ring): own for ring, own in zip(rings, mbarriers, strict=True)}

    def find(self, has: Callable[[_Ring], object]) -> _Ring | None:
        return next(filter(has, self.rings), None)

    def step(self, ring: _Ring) -> Expr:
        """Returns the current step's number, counted over all of this processor's tasks."""
        within = self.index(ring.loop.body.block.args[0]) if ring.loop else ZERO
        return self.turn * ring.steps + within

    def wait(self, ring: _Ring, is_empty: bool) -> None:
        step, mbarriers = self.step(ring), self.mbarriers[id(ring)]
        at, phase = ring.slots * is_empty + step % ring.slots, step // ring.slots - is_empty
        self.builder.make(vec.MbarrierWaitOp, [mbarriers], at=[at], phase=[phase])


class _Producer(_Role):
    def visit(self, op: Operation) -> None:
        if ring := self.find(lambda ring: op is ring.loop):
            self.builder.loop("kb", ring.steps, lambda step, _: self._iterate(op, step))
        elif ring := self.find(lambda ring: op is ring.stages[-1]):
            self.wait(ring, is_empty=True)
            slot, mbarriers = self.step(ring) % ring.slots, self.mbarriers[id(ring)]
            for stage, copy in zip(ring.stages, ring.copies, strict=True):
                copy.start(self.builder, self.value(stage.buffer), slot, mbarriers, self.index)
        elif isinstance(op, vec.LetOp | vec.LoadIndexOp):
            super().visit(op)

    def _iterate(self, loop: Operation, step: Expr) -> None:
        block = loop.regions[0].block
        self.indices[block.args[0]] = step
        self.run(block.ops)


class _Consumer(_Role):
    def visit(self, op: Operation) -> None:
        if ring := self.find(lambda ring: op is ring.product):
            self._multiply(ring)
        elif ring := self.find(lambda ring: op is ring.stages[-1]):
            self.wait(ring, is_empty=False)
        elif not isinstance(op, tile.StageOp):
            super().visit(op)
        if ring := self.find(lambda ring: op is ring.loop and ring.stays_in_flight):
            self.define(op.results, self._await(self.flat(op.results)))
            self._release(ring, (self.turn + 1) * ring.steps - 1)

    def fields(self, op: Op) -> dict[str, Any]:
        fields = super().fields(op)
        if ring := self.find(lambda ring: any(op is v.owner for v in ring.product.values[:2])):
            fields["at"] = self.step(ring) % ring.slots, *fields["at"][1:]
        return fields

    def _multiply(self, ring: _Ring) -> None:
        builder, op, step = self.builder, ring.product, self.step(ring)
        *operands, acc = self.flat(op.values)
        promotes = ring.atom.promoted and not isinstance(acc.owner, LiteralOp)
        start = builder.literal(0, acc.type) if promotes else acc
        fields: dict[str, Any] = self.fields(op) | {"deferred": True}
        token = builder.make(tile.ContractOp, [*operands, start], [acc.type], **fields).result
        if ring.stays_in_flight:
            builder.make(roles.AwaitOp, pending=ring.atoms)
            builder.branch(
                [step - self.turn * ring.steps - 1], lambda: self._release(ring, step - 1)
            )
            return self.define(op.results, [token])
        (value,) = self._await([named(token, "token")])
        self._release(ring, step)
        self.define(op.results, [builder.apply("add", acc, value) if promotes else value])

    def _await(self, tokens: Sequence[SSAValue]) -> Sequence[SSAValue]:
        return self.builder.make(roles.AwaitOp, tokens, [t.type for t in tokens], pending=0).results

    def _release(self, ring: _Ring, step: Expr) -> None:
        at = ring.slots + step % ring.slots
        self.builder.make(roles.MbarrierArriveOp, [self.mbarriers[id(ring)]], at=[at])
