"""Makes one routine of the kernels that differ only in their buffers.

The passes that follow then lower each routine once. `outline` inlines the launches that are left.
"""

from collections import defaultdict
from collections.abc import Hashable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import module, tile
from qcc.passes.analysis import kernels, routines
from qcc.passes.analysis.routines import Unit, key_and_buffers
from qcc.passes.settings import Settings

Group = dict[Operation, list[SSAValue]]
"""Structurally equal kernels and calls of them, in order, each with the buffers that it uses."""


def deduplicate(program: ModuleOp, settings: Settings) -> None:
    for group in _groups(program):
        first, *copies = group
        if isinstance(first, tile.CallOp):
            name = first.routine.data
        elif copies and isinstance(first, Unit):
            name = routines.outline(program, first, group[first]).sym_name.data
        else:
            continue
        for op in copies:
            if not (isinstance(op, tile.CallOp) and op.routine.data == name):
                kernels.before(op).make(tile.CallOp, group[op], routine=name)
                kernels.erase(op)
    routines.remove_uncalled(program)


def _groups(program: ModuleOp) -> list[Group]:
    groups: dict[Hashable, Group] = defaultdict(dict)
    of_routine: dict[str, Group] = {}
    for name, routine in module.routines(program).items():  # `bufferize` made them of layers
        first, *others = routine.body.ops
        if isinstance(first, Unit) and len(others) == 1:
            key, buffers = key_and_buffers(first)
            if buffers == list(routine.args):
                of_routine[name] = groups[key]
    for op in module.planned(module.entry(program).body.block):
        if isinstance(op, Unit):
            key, buffers = key_and_buffers(op)
            groups[key][op] = buffers
        elif isinstance(op, tile.CallOp) and op.routine.data in of_routine:
            of_routine[op.routine.data][op] = list(op.buffers)
    return [group for group in groups.values() if group]
