"""Moves code into functions and out of them."""

from collections.abc import Callable, Hashable, Sequence

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue

from qcc.dialects import control, graph, module, tile
from qcc.dialects.builder import Builder
from qcc.dialects.fields import Text
from qcc.dialects.kernel import MapOp
from qcc.dialects.types import memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.equality import fingerprint

Unit = MapOp | tile.ParallelOp
"""What one launch runs: a kernel, or a task with its stages."""


def paste(builder: Builder, callee: FuncOp, arguments: Sequence[SSAValue]) -> list[SSAValue]:
    """Adds a copy of a function's ops, and returns what they give."""
    *ops, returned = callee.body.block.ops
    values: dict[SSAValue, SSAValue] = dict(zip(callee.args, arguments, strict=True))
    for op in ops:
        builder.add(op.clone(values))
    return [values[value] for value in returned.operands]


def inline_layers(program: ModuleOp, keeps: Callable[[FuncOp], bool]) -> None:
    for callee, calls in module.layers(program).items():
        if not keeps(callee):
            for call in calls:
                own = callee.clone()
                _copy_callees(program, own)
                kernels.replace(call, paste(kernels.before(call), own, call.operands))
            for function in (callee, *module.called_by(program, callee)):
                kernels.erase(function)


def _copy_callees(program: ModuleOp, function: FuncOp) -> None:
    """Gives a function's loops and branches functions of their own."""
    for op in function.body.ops:
        keys = ("then", "otherwise") if isinstance(op, control.IfOp) else ("callee",)
        for key, name in zip(keys, control.callees(op), strict=False):
            taken = {other.sym_name.data for other in module.functions(program)}
            copy, fresh = module.routines(program)[name].clone(), module.fresh_name(taken, name)
            copy.sym_name, op.properties[key] = StringAttr(fresh), Text(fresh)
            program.body.block.add_op(copy)
            _copy_callees(program, copy)


def is_constant(buffer: SSAValue) -> bool:
    return isinstance(buffer.owner, graph.ConstantOp) or module.is_constant_argument(buffer)


def key_and_buffers(unit: Unit) -> tuple[Hashable, list[SSAValue]]:
    """Returns a key that is equal for units that differ only in their buffers, and those."""
    buffers: dict[SSAValue, Hashable] = {}

    def describe(buffer: SSAValue) -> Hashable:
        return buffers.setdefault(buffer, (len(buffers), memory_of(buffer), is_constant(buffer)))

    return fingerprint([unit], describe), list(buffers)


def outline(program: ModuleOp, unit: Unit, buffers: Sequence[SSAValue]) -> FuncOp:
    """Moves a unit into a routine of its own, and calls that."""
    place = kernels.after(unit)
    unit.detach()
    routine = make(program, unit.label.data, Block([unit]), buffers)
    place.make(tile.CallOp, buffers, routine=routine.sym_name.data)
    return routine


def make(program: ModuleOp, label: str, body: Block, buffers: Sequence[SSAValue]) -> FuncOp:
    """Adds a routine, whose arguments stand for these buffers."""
    taken = {function.sym_name.data for function in module.functions(program)}
    routine = function_of(module.fresh_name(taken, f"{label}_routine"), body, buffers)
    program.body.block.add_op(routine)
    return routine


def function_of(name: str, body: Block, buffers: Sequence[SSAValue]) -> FuncOp:
    """Makes a block a function, which knows which of its buffers are constants."""
    constants = [n for n, buffer in enumerate(buffers, len(body.args)) if is_constant(buffer)]
    function = module.private_function(name, body, buffers)
    if constants:
        module.mark_constant_arguments(function, constants)
    return function


def remove_uncalled(program: ModuleOp) -> None:
    planned = module.planned(module.entry(program).body.block)
    called = {op.routine.data for op in planned if isinstance(op, tile.CallOp)}
    for name, routine in module.routines(program).items():
        if name not in called:
            kernels.erase(routine)
