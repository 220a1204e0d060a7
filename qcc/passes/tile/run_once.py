"""Loop-invariant code motion, for kernels: those that no trip changes run only once.

    plan.loop "i" while [...] {             plan.assign ["done"] to [0]
      %packed = tile.alloc                  %packed = tile.alloc
      tile.call "pack" %w, %packed    ->    plan.loop "i" while [...] {
      ...                                     plan.when [-done] { tile.call "pack" %w, %packed }
    }                                         plan.assign ["done"] to [1]
                                              ... }

Only a kernel's results move out of the loop. It stays behind the conditions that it relies on, and
so does nothing in a loop with no trips, or in a branch that is never taken.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import control, kernel, module, plan, tile
from qcc.passes.analysis import kernels
from qcc.symbolic.expr import ONE, ZERO, size

_DONE = "_done"


def run_invariants_once(program: ModuleOp) -> None:
    names = (f"{_DONE}{number}" for number in itertools.count())
    settled: set[Operation] = set()
    for loop in [op for op in module.entry(program).walk() if isinstance(op, plan.LoopOp)]:
        body = _Body(program, loop, settled)
        blocks: dict[Block | None, list[tile.CallOp]] = defaultdict(list)
        for call in body.invariant_calls():
            blocks[call.parent].append(call)
            settled.add(call)
            for alloc in (cast(Operation, buffer.owner) for buffer in body.written[call]):
                alloc.detach()
                kernels.before(loop).add(alloc)
        for calls in blocks.values():
            _guard(loop, calls, next(names))


class _Body:
    def __init__(self, program: ModuleOp, loop: plan.LoopOp, settled: set[Operation]):
        """The `settled` calls run once for a loop around this one."""
        routines, ops = module.routines(program), list(loop.walk())
        self._order = {op: number for number, op in enumerate(ops)}
        calls = [op for op in ops if isinstance(op, tile.CallOp) and op not in settled]
        self._routines = {call: routines[call.routine.data] for call in calls}
        self.written = {call: self._written(call) for call in calls}
        self._changing_sizes = {name for op in ops for name in plan.assigned(op)}
        self._moved = {v for op in ops if isinstance(op, plan.MoveOp) for v in op.operands}

    def _written(self, call: tile.CallOp) -> list[SSAValue]:
        routine = self._routines[call]
        stored = {op.tensor for op in routine.walk() if isinstance(op, kernel.StoreOp)}
        return [b for b, arg in zip(call.buffers, routine.args, strict=True) if arg in stored]

    def invariant_calls(self) -> Iterator[tile.CallOp]:
        calls = {call for call in self._routines if self._may_be_invariant(call)}
        while True:
            others = (buffers for call, buffers in self.written.items() if call not in calls)
            changing = self._moved.union(*others)
            kept = {call for call in calls if changing.isdisjoint(call.buffers)}
            if kept == calls:
                return (call for call in self._routines if call in calls)
            calls = kept

    def _may_be_invariant(self, call: tile.CallOp) -> bool:
        sizes = control.sizes_used(call) | control.sizes_used(self._routines[call])
        has_own_results = all(self._is_own_result(call, buffer) for buffer in self.written[call])
        return has_own_results and self._changing_sizes.isdisjoint(sizes)

    def _is_own_result(self, call: tile.CallOp, buffer: SSAValue) -> bool:
        """Whether a buffer starts anew in each trip, and is finished before anything reads it."""
        alloc = buffer.owner
        if not isinstance(alloc, tile.AllocOp) or alloc.parent is not call.parent:
            return False
        users = sorted((use.operation for use in buffer.uses), key=self._order.__getitem__)
        writes = [buffer in self.written.get(cast(tile.CallOp, user), ()) for user in users]
        return writes == sorted(writes, reverse=True)


def _guard(loop: plan.LoopOp, calls: list[tile.CallOp], done: str) -> None:
    kernels.before(loop).make(plan.AssignOp, sizes=(done,), to=[ZERO])
    kernels.after(calls[-1]).make(plan.AssignOp, sizes=(done,), to=[ONE])
    for call in calls:
        when = kernels.before(call).make(plan.WhenOp, [], [], Block(), predicates=[-size(done)])
        call.detach()
        when.block.add_op(call)


def is_guarded(call: tile.CallOp) -> bool:
    """Whether this pass has made a call run once."""
    when = call.parent_op()
    names = control.names_in(when.predicates.data) if isinstance(when, plan.WhenOp) else set[str]()
    return any(name.startswith(_DONE) for name in names)
