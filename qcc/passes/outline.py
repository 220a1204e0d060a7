"""Moves the body of each `tile.parallel` into a function, and launches that.

Buffers, weights included, become arguments, so equal kernels share one function.
"""

from collections.abc import Hashable

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Region, SSAValue

from qcc.dialects import module, tile, vec
from qcc.dialects.base import expect
from qcc.dialects.builder import named
from qcc.dialects.types import BufferType
from qcc.passes import kernels
from qcc.passes.settings import Settings


def outline(program: ModuleOp, settings: Settings) -> None:
    entry = module.entry(program)
    known: dict[Hashable, str] = {}
    for op in [op for op in entry.walk() if isinstance(op, tile.ParallelOp)]:
        buffers, fields = _captured(op), op.fields()
        taken = {function.sym_name.data for function in module.functions(program)}
        name = module.identifier(fields["label"])
        while name in taken:
            name += "_"
        function = _as_function(op, name, buffers)
        if (key := _fingerprint(function)) in known:
            function.erase(safe_erase=False)
        else:
            program.body.block.add_op(function)
        fields |= {"kernel": known.setdefault(key, name), "tasks": fields["extents"]}
        kernels.before(op).make(vec.LaunchOp, buffers, **fields)
        kernels.erase(op)
    module.remove_unused(entry.body.block)


def _captured(op: tile.ParallelOp) -> list[SSAValue]:
    used = dict.fromkeys(value for inner in op.walk() for value in inner.operands)
    outside = [value for value in used if not op.is_ancestor(value.owner)]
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


def _fingerprint(function: func.FuncOp) -> Hashable:
    numbers: dict[SSAValue, int] = {}
    parts: list[Hashable] = [function.function_type]
    for block in function.body.block.walk_blocks():
        numbers.update({arg: len(numbers) + n for n, arg in enumerate(block.args)})
        for op in block.ops:
            operands = tuple(numbers[value] for value in op.operands)
            parts.append((op.name, operands, op.result_types, *op.properties.items()))
            numbers.update({result: len(numbers) + n for n, result in enumerate(op.results)})
    return tuple(parts)
