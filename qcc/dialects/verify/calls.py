"""Checks the calls of functions on tensors, and that each size is bound before it is used.

A branch's side and a loop's body are each called from one place, and nothing in a layer calls a
layer. So no program is recursive, and a size has one meaning wherever it is in scope.
"""

from collections.abc import Sequence
from typing import cast

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import control, graph, kernel, module, plan, tile
from qcc.dialects.base import expect
from qcc.dialects.types import MemoryType, TensorType, memory_of
from qcc.runtime.signature import SIZE_NAME
from qcc.symbolic.expr import Expr, size


class Scopes:
    """The sizes that are in scope in each function, which its callers decide."""

    def __init__(self, program: ModuleOp, given: set[str]):
        self._program, self._taken = program, set(given)
        self._entry, self._functions = module.entry(program), module.routines(program)
        self._layers: set[func.FuncOp] = set()
        self._in_layers: set[func.FuncOp] = set()
        self._repeating: set[str] = set()
        self.of: dict[func.FuncOp, set[str]] = {self._entry: given}

    def in_order(self) -> list[func.FuncOp]:
        """Returns every function after those that call it."""
        called = reversed(module.calls(self._program))
        return list(dict.fromkeys([self._entry, *called, *module.functions(self._program)]))

    def declare(self, op: Operation, function: func.FuncOp, scope: set[str]) -> None:
        """The copies of an inlined layer's loop share their index, and its body's own sizes."""
        is_local = isinstance(op, control.AsSizeOp) and function not in (self._entry, *self._layers)
        for name in plan.assigned(op):
            expect(SIZE_NAME.fullmatch(name), f"{name!r} cannot name a size")
            may_repeat = is_local or name not in control.binds(op)
            is_shared = may_repeat and name in self._repeating - scope
            expect(is_shared or name not in self._taken, f"the size {name} is bound twice")
            self._taken.add(name)
            self._repeating |= {name} if may_repeat else set()
        if not is_local and (function in self._layers or function in self._in_layers):
            is_plain = isinstance(op, control.IfOp | control.LoopOp) and "flag" not in op.properties
            expect(is_plain and not control.binds(op), "a layer's control flow follows its sizes")
            self._in_layers.update(filter(None, map(self._functions.get, control.callees(op))))

    def call(self, op: control.Call, scope: set[str]) -> None:
        """Checks a call, given the sizes that are bound before it."""
        inner = scope | set(plan.assigned(op)) if isinstance(op, control.LoopOp) else scope
        for name in control.callees(op):
            callee = self._functions.get(name)
            last = callee and callee.body.blocks.first and callee.body.block.last_op
            expect(isinstance(last, func.ReturnOp), "no function has that name")
            assert callee and last
            is_layer = isinstance(op, graph.CallOp)
            shared = is_layer and callee in self._layers
            expect(shared or callee not in self.of, f"{name} is called from two places")
            self._layers |= {callee} if is_layer else set()
            self.of[callee] = self.of.get(callee, inner) & inner
            _check_types(op, callee, last.operands)
            _check_arguments(op, callee)
        named = [s for result in op.results for s in memory_of(result).shape]
        once = all(named.count(size(name)) == 1 for name in control.binds(op))
        expect(once, "each size that it binds is one axis of one result")


def _check_types(op: control.Call, callee: func.FuncOp, returned: Sequence[SSAValue]) -> None:
    """Where `chain` has made a tensor a buffer, that may stand for it."""
    free, problem = (
        set(map(size, control.binds(op))),
        f"its types are not those of {callee.sym_name.data}",
    )
    expect(all(isinstance(v.type, MemoryType) for v in (*callee.args, *returned)), problem)
    expect(len(op.operands) == len(callee.args) and len(op.results) == len(returned), problem)
    carried = op.carried.data if isinstance(op, control.LoopOp) else ()
    for position, (argument, operand) in enumerate(zip(callee.args, op.operands, strict=True)):
        changes = free if position in carried else set[Expr]()
        expect(_fits(argument, operand, changes), problem)
        expect(changes or free.isdisjoint(memory_of(argument).shape), problem)
    expect(all(_fits(a, b, free) for a, b in zip(op.results, returned, strict=True)), problem)
    for position, result in zip(carried, op.results, strict=False):
        expect(memory_of(callee.args[position]) == memory_of(result), problem)


def _fits(declared: SSAValue, given: SSAValue, free: set[Expr]) -> bool:
    """Whether two types are equal, but along the axes whose declared sizes are `free`."""
    ours, theirs = memory_of(declared), memory_of(given)
    if free.isdisjoint(ours.shape) or len(ours.shape) != len(theirs.shape):
        return ours == theirs
    pairs = zip(ours.shape, theirs.shape, strict=True)
    return ours.dtype == theirs.dtype and all(a == b or a in free for a, b in pairs)


def _check_arguments(op: control.Call, callee: func.FuncOp) -> None:
    committed = {c.input for c in callee.body.ops if isinstance(c, graph.CommitOp)}
    for position, (value, argument) in enumerate(zip(op.operands, callee.args, strict=True)):
        if module.is_constant_argument(argument):
            expect(isinstance(op, graph.CallOp), "only a layer takes weights")
            expect(isinstance(value.owner, graph.ConstantOp), "a weight is a qcc.constant")
        if position in control.updated_positions(op):
            owns = isinstance(value.owner, kernel.ReuseOp | tile.AllocOp)
            expect(owns, "what it updates comes from a qcc.reuse")
        else:
            expect(argument not in committed, "it must list what its function updates")


def check_callee(function: func.FuncOp, at_graph_level: bool) -> None:
    returned = cast(Operation, function.body.block.last_op).operands
    expect(all(isinstance(v.type, TensorType) for v in function.args), "it takes only tensors")
    expect(all(isinstance(v.type, MemoryType) for v in returned), "it returns only tensors")
    lowered = any(isinstance(op, tile.ParallelOp | graph.CommitOp) for op in function.body.ops)
    expect(not (at_graph_level and lowered), "it holds only graph ops, and gives new values")
