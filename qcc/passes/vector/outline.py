"""Moves the body of each `tile.parallel` into a function, and launches that.

Buffers, weights included, become arguments, so equal kernels share one function.
"""

from itertools import zip_longest

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from qcc.dialects import module, tile, vec
from qcc.dialects.base import expect
from qcc.dialects.cloner import Cloner
from qcc.dialects.types import BufferType
from qcc.passes.analysis import kernels
from qcc.passes.settings import Settings


def outline(program: ModuleOp, settings: Settings) -> None:
    entry = module.entry(program)
    for op in [op for op in program.walk() if isinstance(op, tile.ParallelOp)]:
        buffers, fields = _captured(op), op.fields()
        name = module.fresh_name(program, fields["label"])
        function = module.private_function(name, op.body.detach_block(0), buffers)
        twins = [other for other in module.kernels(program).values() if _are_equal(function, other)]
        if twins:
            function.erase(safe_erase=False)
        else:
            program.body.block.add_op(function)
        fields |= {"kernel": twins[0].sym_name.data if twins else name, "tasks": fields["extents"]}
        kernels.before(op).make(vec.LaunchOp, buffers, **fields)
        kernels.erase(op)
    _inline_routines(program)
    module.remove_unused(entry.body.block)


def _inline_routines(program: ModuleOp) -> None:
    """All that is left of them is their launches."""
    routines = module.routines(program)
    for op in [op for op in module.entry(program).walk() if isinstance(op, tile.CallOp)]:
        block, cloner = routines[op.routine.data].body.block, Cloner(kernels.before(op))
        cloner.values.update(zip(block.args, op.buffers, strict=True))
        cloner.run(list(block.ops)[:-1])
        kernels.erase(op)
    for routine in routines.values():
        kernels.erase(routine)


def _captured(op: tile.ParallelOp) -> list[SSAValue]:
    used = dict.fromkeys(value for inner in op.walk() for value in inner.operands)
    inside = {block for region in op.regions for block in region.block.walk_blocks()}
    outside = [
        v for v in used if (v.owner if isinstance(v.owner, Block) else v.owner.parent) not in inside
    ]
    only_buffers = all(isinstance(value.type, BufferType) for value in outside)
    expect(only_buffers, f"{op.label.data} may use only buffers from outside it")
    return outside


def _are_equal(first: func.FuncOp, second: func.FuncOp) -> bool:
    if first.function_type != second.function_type:
        return False
    same: dict[SSAValue, SSAValue] = {}
    for a, b in zip_longest(first.body.walk(), second.body.walk()):
        if (
            type(a) is not type(b)
            or a.properties != b.properties
            or a.result_types != b.result_types
        ):
            return False
        if a.prev_op is None and a.parent and b.parent:
            same.update(zip(a.parent.args, b.parent.args, strict=False))
        if [same.get(value) for value in a.operands] != list(b.operands):
            return False
        if (a.next_op is None, len(a.regions)) != (b.next_op is None, len(b.regions)):
            return False
        same.update(zip(a.results, b.results, strict=True))
    return True
