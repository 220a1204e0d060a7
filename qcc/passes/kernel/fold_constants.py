"""Replaces the kernels that read only constants by their results, in the layout that `pack` chose.

A result is a derivation from the weights, which runs when its data is needed. The cache keeps the
derivations with the code, so other weights need no compile. A layer's function takes its results as
arguments, in place of its weights.
"""

from collections.abc import Sequence
from typing import cast

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import graph, kernel, module
from qcc.dialects.builder import named
from qcc.passes.analysis import kernels
from qcc.passes.analysis.values import Values
from qcc.passes.kernel import native_folds
from qcc.passes.settings import Settings
from qcc.symbolic.constants import Constant


def fold_constants(program: ModuleOp, settings: Settings) -> None:
    constant, calls = kernels.constants(program), module.layers(program)
    ops, values = [op for op in kernels.maps(program) if op in constant], Values(program, settings)
    runs = {op: len(calls.get(cast(func.FuncOp, op.parent_op()), [None])) for op in ops}
    values.functions.update(native_folds.compiled(runs, settings))
    for function, sites in calls.items():
        _fold_layer(function, sites, constant, values)
    for op in (op for op in ops if op.parent and op.parent_op() not in calls):
        for result in (result for result in op.outputs if _is_needed(result, constant)):
            result.replace_all_uses_with(_constant_like(result, values.in_call(result, None), op))
    kernels.remove_unused(program)


def _is_needed(value: SSAValue, constant: set[Operation]) -> bool:
    """Whether something other than a constant kernel uses a value."""
    users = (use.operation for use in value.uses)
    return any(
        not isinstance(u, kernel.ReadOp) or kernel.kernel_of(u) not in constant for u in users
    )


def _constant_like(value: SSAValue, elements: Constant, place: Operation) -> SSAValue:
    op = kernels.before(place).make(graph.ConstantOp, [], [value.type], elements=elements)
    return named(op.result, value.name_hint)


def _fold_layer(
    function: func.FuncOp, sites: Sequence[graph.CallOp], constant: set[Operation], values: Values
) -> None:
    block = function.body.block
    weights = [arg for arg in block.args if module.is_constant_argument(arg)]
    made = [result for op in block.ops if op in constant for result in op.results]
    needed = [value for value in (*weights, *made) if _is_needed(value, constant)]
    for call in sites:
        kept = [v for v, arg in zip(call.operands, block.args, strict=True) if arg not in weights]
        call.operands = kept + [_constant_like(v, values.in_call(v, call), call) for v in needed]
    for value in needed:
        argument = named(block.insert_arg(value.type, len(block.args)), value.name_hint)
        value.replace_all_uses_with(argument)
    module.remove_unused(block)
    for argument in reversed(weights):
        block.erase_arg(argument)
    module.mark_constant_arguments(function, range(len(block.args) - len(needed), len(block.args)))
    function.update_function_type()
