"""Gives each buffer its offset: global ones in the caller's arena, local ones in a task's scratch.

Sizes may be run-time values, so the arena is a sequence of slots. A slot is as large as the largest
of its buffers, and is reused once the buffer in it is dead. A buffer whose size is bound during the
call goes to a slot of the heap instead, which grows when it must.
"""

from dataclasses import dataclass
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from qcc.dialects import control, module, plan, tile, vec
from qcc.dialects.base import ancestor_in
from qcc.dialects.types import memory_of
from qcc.dialects.verify import place
from qcc.passes.analysis import kernels
from qcc.passes.kernel.pack import ALIASING_BYTES
from qcc.passes.settings import Settings
from qcc.passes.tile import structure
from qcc.support.arrays import ALIGNMENT
from qcc.support.errors import InvalidSchedule, InvalidTile
from qcc.symbolic.dtypes import U8
from qcc.symbolic.expr import ZERO, Expr, round_up, total
from qcc.symbolic.indexing import Limits, envelope
from qcc.symbolic.layout import Swizzle
from qcc.symbolic.memory import Memory
from qcc.symbolic.schedule import ATTENTION
from qcc.symbolic.shapes import show
from qcc.targets import Target

_SKEW = 5 * ALIGNMENT
"""The padding between scratch buffers whose elements would otherwise share cache sets."""
_SWIZZLE_PERIOD = 1024
"""The hardware derives a swizzle from the address, so a swizzled buffer is aligned to this."""


@dataclass
class Slot:
    size: Expr
    buffers: list[tile.AllocOp]
    busy_until: int


def place_buffers(program: ModuleOp, settings: Settings) -> None:
    top = module.entry(program).body.block
    allocs = [op for op in module.planned(top) if isinstance(op, tile.AllocOp)]
    bound = module.size_limits(module.entry(program))
    on_heap = bound if module.ALLOCATES in module.entry(program).attributes else ()
    late = {op for op in allocs if not control.sizes_used(op).isdisjoint(on_heap)}
    counters = [op for op in allocs if op.zeroed and op not in late]
    _place_on_heap(_slots(top, [op for op in allocs if op in late], grows=True))
    others = _slots(top, [op for op in allocs if not (op.zeroed or op in late)], bound)
    _place(top, [*_counter_slots(top, counters, bound), *others])
    for task in [op for op in program.walk() if isinstance(op, tile.ParallelOp)]:
        slots = _slots(task.block, [op for op in task.walk() if isinstance(op, tile.AllocOp)])
        _check_fit(task, slots, settings.target)
        for slot in slots[:-1] if settings.target.local_memory.cached else ():
            slot.size += _SKEW * (slot.size.divisor % ALIASING_BYTES == 0)
        _place(task.block, slots)


def _place_on_heap(slots: list[Slot]) -> None:
    for number, slot in enumerate(slots):
        for op in slot.buffers:
            heap = kernels.before(op).make(plan.HeapOp, [], op.result_types, slot=number)
            kernels.replace(op, heap.results)
            reserved = structure.reserve(heap.result)
            if op.zeroed:
                kernels.after(reserved).make(plan.ClearOp, heap.results)


def _counter_slots(block: Block, allocs: list[tile.AllocOp], bound: Limits) -> list[Slot]:
    """Counters share their slots with nothing else, so one clearing serves a whole call. They come
    first in the arena, and one more buffer stands for them all."""
    slots = _slots(block, allocs, bound)
    if slots:
        users = [user for op in allocs for user in kernels.users(op)]
        first = users[0] if len(allocs) == 1 else block.first_op
        first = tile.enclosing_kernel(cast(Operation, first)) or cast(Operation, first)
        memory = Memory(U8, (total(slot.size for slot in slots),))
        every = kernels.allocate(kernels.before(first), memory, "counters")
        kernels.before(first).make(plan.ClearOp, [every])
        slots[0].buffers.append(cast(tile.AllocOp, every.owner))
    return slots


def _is_swizzled_in_lines(slot: Slot) -> bool:
    memories = (memory_of(op.result) for op in slot.buffers)
    return any(m.storage and m.storage.swizzle == Swizzle.of_lines(m.dtype) for m in memories)


def _place(block: Block, slots: list[Slot]) -> None:
    offset = ZERO
    for slot in sorted(slots, key=lambda slot: not _is_swizzled_in_lines(slot)):
        if _is_swizzled_in_lines(slot):
            offset = round_up(offset, _SWIZZLE_PERIOD)
        for op in slot.buffers:
            builder = kernels.before(cast(Operation, ancestor_in(block, op)))
            placed = builder.make(vec.PlaceOp, [], op.result_types, offset=[offset])
            kernels.replace(op, placed.results)
        offset += slot.size


def _slots(
    block: Block, allocs: list[tile.AllocOp], bound: Limits | None = None, grows: bool = False
) -> list[Slot]:
    order = {op: position for position, op in enumerate(block.walk())} if allocs else {}

    def live_range(op: tile.AllocOp) -> tuple[int, int]:
        """Returns a buffer's live range. One that is used in a loop or a task is live throughout
        it."""
        users = [cast(Operation, ancestor_in(op.parent, user)) for user in kernels.users(op)]
        first, last = (pick(users or [op], key=order.__getitem__) for pick in (min, max))
        return order[first], order[next(last.walk(reverse=True, region_first=True))]

    slots, is_structured = list[Slot](), module.is_structured(block)
    for (start, end), op in sorted(
        ((live_range(op), op) for op in allocs), key=lambda item: item[0]
    ):
        size = module.room_for(op.result, is_structured, bound or {})
        # Sizes that depend on run-time sizes in different ways would add up, not overlap.
        alike = (s for s in slots if grows or s.size.terms.keys() == size.terms.keys())
        free = [s for s in alike if s.busy_until < start]
        fitting = [slot for slot in free if envelope(size, slot.size) == slot.size]
        if not free:
            slots.append(slot := Slot(size, [], 0))
        else:
            slot = (min if fitting else max)(
                fitting or free, key=lambda s: sum(s.size.terms.values())
            )
        slot.size, slot.busy_until = envelope(slot.size, size), end
        slot.buffers.append(op)
    return slots


def _check_fit(task: tile.ParallelOp, slots: list[Slot], target: Target) -> None:
    used = sum(s.size.constant or 0 for s in slots)
    limit, kind = target.local_memory.limit, target.local_memory.name
    if used <= limit:
        return
    if task.label.data.startswith(ATTENTION) and task.schedule:  # its tiles are not the user's
        ((_, options),) = task.fields()["schedule"]
        problem = f"block {options.block} needs {used} bytes of {kind}, of {limit}"
        raise InvalidSchedule.of(ATTENTION, f"schedule of {ATTENTION}, wide: {problem}")

    def size(op: tile.AllocOp) -> int:
        return memory_of(op.result).bytes.constant or 0

    largest = sorted((max(slot.buffers, key=size) for slot in slots), key=size, reverse=True)
    lines = [
        f"\n  {place(op)}{memory.dtype}{show(memory.shape)} in {memory.location}, {size(op)} bytes"
        for op in largest
        for memory in [memory_of(op.result)]
    ]
    raise InvalidTile(
        f"{place(largest[0]) or place(task)}{task.label.data} needs {used} bytes of {kind} "
        f"at once, and {target.name} has {limit}; make these tiles smaller:{''.join(lines)}"
    )
