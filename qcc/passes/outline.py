"""Moves the body of each `tile.parallel` into a function, and launches that.

Buffers, weights included, become arguments, so equal kernels share one function.
"""

from itertools import zip_longest

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue

from qcc.dialects import module, tile, vec
from qcc.dialects.base import expect
from qcc.dialects.builder import named
from qcc.dialects.types import BufferType
from qcc.passes import kernels
from qcc.passes.settings import Settings


def outline(program: ModuleOp, settings: Settings) -> None:
    entry = module.entry(program)
    for op in [op for op in entry.walk() if isinstance(op, tile.ParallelOp)]:
        buffers, fields = _captured(op), op.fields()
        taken = {function.sym_name.data for function in module.functions(program)}
        name = module.identifier(fields["label"])
        while name in taken:
            name += "_"
        function = _as_function(op, name, buffers)
        twins = [other for other in module.kernels(program).values() if _are_equal(function, other)]
        if twins:
            function.erase(safe_erase=False)
        else:
            program.body.block.add_op(function)
        fields |= {"kernel": twins[0].sym_name.data if twins else name, "tasks": fields["extents"]}
        kernels.before(op).make(vec.LaunchOp, buffers, **fields)
        kernels.erase(op)
    module.remove_unused(entry.body.block)


def _captured(op: tile.ParallelOp) -> list[SSAValue]:
    used = dict.fromkeys(value for inner in op.walk() for value in inner.operands)
    inside = {block for region in op.regions for block in region.block.walk_blocks()}
    outside = [
        v for v in used if (v.owner if isinstance(v.owner, Block) else v.owner.parent) not in inside
    ]
    only_buffers = all(isinstance(value.type, BufferType) for value in outside)
    expect(only_buffers, f"{op.label.data} may use only buffers from outside it")
    return outside


def _as_function(op: tile.ParallelOp, name: str, buffers: list[SSAValue]) -> func.FuncOp:
    block = op.body.detach_block(0)
    arguments = {b: named(block.insert_arg(b.type, len(block.args)), b.name_hint) for b in buffers}
    for inner in block.walk():
        for position, value in enumerate(inner.operands):
            if value in arguments:
                inner.operands[position] = arguments[value]
    block.add_op(func.ReturnOp())
    return func.FuncOp(name, (block.arg_types, ()), Region(block), "private")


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
