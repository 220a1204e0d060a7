"""Makes one function of a layer that repeats, with its weights as arguments.

    %a = qcc.matmul %x, %w0                  %b = qcc.call "layer0" %x, %w0
    %b = qcc.gelu %a                ->       %d = qcc.call "layer0" %b, %w1
    %c = qcc.matmul %b, %w1                  ...
    %d = qcc.gelu %c ...

The passes on tensors then work on it once. `layers` finds the layers, and their boundaries.

A layer's kernels are named `layer0_kernel2`, and the others `main_kernel0`.
"""

from collections.abc import Sequence
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, Region, SSAValue

from qcc.dialects import control, graph, module, tile
from qcc.dialects.builder import named
from qcc.dialects.types import memory_of
from qcc.passes.analysis import kernels
from qcc.passes.graph import layers
from qcc.passes.graph.layers import Instance
from qcc.passes.settings import Settings


def outline_layers(program: ModuleOp, settings: Settings) -> None:
    entry = module.entry(program)
    structured = tile.ParallelOp | control.Call | control.AsSizeOp
    if any(isinstance(op, structured) for op in entry.body.ops):
        return
    taken = {function.sym_name.data for function in module.functions(program)}
    found = layers.find(entry, kernels.constants(program))
    passed = [_passed(instances) for instances in found]
    _move_weights_first(entry, [i for instances in found for i in instances])
    replaced: dict[SSAValue, SSAValue] = {}
    for number, (instances, positions) in enumerate(zip(found, passed, strict=True)):
        name = module.fresh_name(taken, f"layer{number}")
        program.body.block.add_op(_function(name, instances[0], positions))
        for instance in instances:
            arguments = [instance.arguments[n] for n in positions]
            types = [value.type for value in instance.results]
            call = kernels.before(instance.own[0]).make(graph.CallOp, arguments, types, callee=name)
            call.location = instance.own[0].location
            replaced.update(zip(instance.results, call.results, strict=True))
    for old, new in replaced.items():
        old.replace_all_uses_with(named(new, old.name_hint))
    module.remove_unused(entry.body.block)


def _passed(instances: Sequence[Instance]) -> list[int]:
    """Returns the positions of the arguments that calls pass. A number that all share is left out,
    to become a literal."""

    def is_literal(values: Sequence[SSAValue]) -> bool:
        ops = [value.owner for value in values]
        if not isinstance(ops[0], graph.ConstantOp) or memory_of(values[0]).elements != 1:
            return False
        constants = [cast(graph.ConstantOp, op).elements.data for op in ops]
        return not any(c.is_variable for c in constants) and 1 == len(
            {c.array.tobytes() for c in constants}
        )

    columns = zip(*(instance.arguments for instance in instances), strict=True)
    return [number for number, values in enumerate(columns) if not is_literal(values)]


def _move_weights_first(entry: FuncOp, instances: Sequence[Instance]) -> None:
    """A call stands where its layer starts, and some of its weights were defined later."""
    block = entry.body.block
    used = {value.owner for instance in instances for value in instance.arguments}
    weights = [op for op in block.ops if op in used and isinstance(op, graph.ConstantOp)]
    for op in weights:
        op.detach()
    block.insert_ops_before(
        weights, next(o for o in block.ops if not isinstance(o, graph.RequireOp))
    )


def _function(name: str, instance: Instance, positions: Sequence[int]) -> FuncOp:
    passed = [instance.arguments[number] for number in positions]
    block = Block(arg_types=[value.type for value in passed])
    values = {old: named(new, old.name_hint) for old, new in zip(passed, block.args, strict=True)}
    literals = [cast(Operation, value.owner) for value in instance.arguments if value not in values]
    block.add_ops([op.clone(values) for op in (*literals, *instance.body)])
    block.add_op(returned := ReturnOp(*(values[value] for value in instance.results)))
    function = FuncOp(name, (block.arg_types, returned.operand_types), Region(block), "private")
    weights = [n for n, value in enumerate(passed) if isinstance(value.owner, graph.ConstantOp)]
    module.mark_constant_arguments(function, weights)
    return function
