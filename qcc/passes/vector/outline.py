"""Moves the body of each `tile.parallel` into a function, and launches that.

Buffers, weights included, become arguments, so equal kernels share one function.
"""

from collections.abc import Hashable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from qcc.dialects import module, tile, vec
from qcc.dialects.base import expect
from qcc.dialects.cloner import Cloner
from qcc.dialects.types import BufferType
from qcc.passes.analysis import kernels, routines
from qcc.passes.analysis.equality import fingerprint
from qcc.passes.settings import Settings


def outline(program: ModuleOp, settings: Settings) -> None:
    entry, names = module.entry(program), dict[Hashable, str]()
    taken = {function.sym_name.data for function in module.functions(program)}
    for op in [op for op in program.walk() if isinstance(op, tile.ParallelOp)]:
        buffers, fields = _captured(op), op.fields()
        name = module.fresh_name(taken, fields["label"])
        # Only a kernel that starts early treats constants differently.
        starts_early = any(isinstance(inner, vec.AwaitLaunchOp) for inner in op.walk())
        make = routines.function_of if starts_early else module.private_function
        function = make(name, op.body.detach_block(0), buffers)
        key = fingerprint([function], id), tuple(map(module.is_constant_argument, function.args))
        first = names.setdefault(key, name)
        if first == name:
            taken.add(name)
            program.body.block.add_op(function)
        else:
            function.erase(safe_erase=False)
        fields |= {"kernel": first, "tasks": fields["extents"]}
        kernels.before(op).make(vec.LaunchOp, buffers, **fields)
        kernels.erase(op)
    _inline_routines(program)
    module.remove_unused(entry.body.block)


def _inline_routines(program: ModuleOp) -> None:
    """Inlines the routines that `deduplicate` made, which by now hold only launches."""
    functions = module.routines(program)
    for op in [op for op in module.entry(program).walk() if isinstance(op, tile.CallOp)]:
        block, cloner = functions[op.routine.data].body.block, Cloner(kernels.before(op))
        cloner.values.update(zip(block.args, op.buffers, strict=True))
        cloner.run(list(block.ops)[:-1])
        kernels.erase(op)
    for routine in functions.values():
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
