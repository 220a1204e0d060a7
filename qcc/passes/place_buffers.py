"""Gives each buffer its offset: global ones in the caller's arena, local ones in a task's scratch.

Sizes may be run-time values, so the arena is a row of slots. A slot is as large as the largest of
its buffers, and takes a new one once the last is dead.
"""

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from qcc.core.arrays import ALIGNMENT
from qcc.core.expr import ZERO, Expr, at_most, maximum, round_up
from qcc.dialects import module, tile, vec
from qcc.dialects.types import memory_of
from qcc.passes import kernels
from qcc.passes.settings import Settings


@dataclass
class Slot:
    size: Expr
    buffers: list[tile.AllocOp]
    busy_until: int


def place_buffers(program: ModuleOp, settings: Settings) -> None:
    function = module.entry(program)
    tasks = [op.block for op in function.walk() if isinstance(op, tile.ParallelOp)]
    for block in (function.body.block, *tasks):
        offset = ZERO
        for slot in _slots(block):
            for op in slot.buffers:
                placed = kernels.before(op).make(vec.PlaceOp, [], op.result_types, offset=[offset])
                kernels.replace(op, placed.results)
            offset += round_up(slot.size, ALIGNMENT)


def _slots(block: Block) -> list[Slot]:
    order = {op: position for position, op in enumerate(block.ops)}

    def position(op: Operation | None) -> int:
        assert op is not None
        return order[op] if op in order else position(op.parent_op())

    slots: list[Slot] = []
    for op in (op for op in block.ops if isinstance(op, tile.AllocOp)):
        size = memory_of(op.result).bytes
        times = [position(user) for user in kernels.users(op)] or [order[op]]
        free = [slot for slot in slots if slot.busy_until < min(times)]
        slot = next((slot for slot in free if at_most(size, slot.size)), free[0] if free else None)
        if slot is None:
            slots.append(slot := Slot(size, [], 0))
        slot.size, slot.busy_until = maximum(slot.size, size), max(times)
        slot.buffers.append(op)
    return slots
