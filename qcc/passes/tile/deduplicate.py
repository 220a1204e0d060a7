"""Makes one routine of the kernels that differ only in their buffers, as a model's layers do.

The passes that follow then lower each routine once. `outline` inlines the launches that are left.
"""

from collections.abc import Hashable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from qcc.dialects import graph, module, tile
from qcc.dialects.kernel import MapOp
from qcc.dialects.types import memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.equality import fingerprint
from qcc.passes.settings import Settings

Unit = MapOp | tile.ParallelOp
Group = dict[Unit, list[SSAValue]]
"""Structurally equal kernels in their order, each with the buffers that it uses."""


def deduplicate(program: ModuleOp, settings: Settings) -> None:
    groups: dict[Hashable, Group] = {}
    for op in module.entry(program).body.ops:
        if isinstance(op, Unit):
            key, buffers = _key_and_buffers(op)
            groups.setdefault(key, {})[op] = buffers
    taken = {function.sym_name.data for function in module.functions(program)}
    for group in groups.values():
        if len(group) > 1:
            name = module.fresh_name(taken, f"{next(iter(group)).label.data}_routine")
            taken.add(name)
            _call_one_routine(program, group, name)


def _is_constant(buffer: SSAValue) -> bool:
    return isinstance(buffer.owner, graph.ConstantOp)


def _key_and_buffers(unit: Unit) -> tuple[Hashable, list[SSAValue]]:
    buffers: dict[SSAValue, Hashable] = {}

    def describe(buffer: SSAValue) -> Hashable:
        return buffers.setdefault(buffer, (len(buffers), memory_of(buffer), _is_constant(buffer)))

    return fingerprint([unit], describe), list(buffers)


def _call_one_routine(program: ModuleOp, group: Group, name: str) -> None:
    first, *copies = group
    for op, buffers in group.items():
        kernels.before(op).make(tile.CallOp, buffers, routine=name)
    for op in copies:
        kernels.erase(op)
    first.detach()
    routine = module.private_function(name, Block([first]), group[first])
    if constants := [n for n, buffer in enumerate(group[first]) if _is_constant(buffer)]:
        module.mark_constant_arguments(routine, constants)
    program.body.block.add_op(routine)
