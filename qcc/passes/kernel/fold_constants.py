"""Replaces the kernels that read only constants by their results, in the layout that `pack` chose.

A result is a derivation from the weights, which runs when its data is needed. The cache keeps the
derivations with the code, so other weights need no compile. A layer's function takes its results as
arguments, in place of its weights.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import graph, kernel, module
from qcc.dialects.builder import named
from qcc.dialects.kernel import MapOp
from qcc.dialects.pointwise import ApplyOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.equality import fingerprint
from qcc.passes.analysis.values import Values, sources
from qcc.passes.settings import Settings
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import I4

NATIVE_BYTES = 2**26
"""Equal kernels that write this much in all are compiled. NumPy packs about 0.7 GB/s, and a
compile takes a tenth of a second."""


def fold_constants(program: ModuleOp, settings: Settings) -> None:
    constant, values, calls = (
        kernels.constants(program),
        Values(program, settings),
        module.calls(program),
    )
    ops = [op for op in kernels.maps(program) if op in constant]
    for group in _worth_compiling(ops, calls):
        values.functions |= dict.fromkeys(group, settings.compile(_as_program(group[0])))
    for function, sites in calls.items():
        _fold_layer(function, sites, constant, values)
    for op in (op for op in ops if op.parent_op() is module.entry(program)):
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


def _worth_compiling(
    ops: Sequence[MapOp], calls: dict[func.FuncOp, list[graph.CallOp]]
) -> list[list[MapOp]]:
    """Returns the groups of equal kernels that should run as native code."""
    written = {
        op: memory_of(op.outputs[0]).bytes.at({}) * len(calls.get(op.parent_op(), [None]))  # pyright: ignore
        for op in ops
    }
    groups: dict[Hashable, list[MapOp]] = defaultdict(list)
    for op in filter(_is_exact_natively, ops if sum(written.values()) >= NATIVE_BYTES else ()):
        groups[_key(op)].append(op)
    return [g for g in groups.values() if sum(written[op] for op in g) >= NATIVE_BYTES]


def _key(op: MapOp) -> Hashable:
    given = sources(op)
    return fingerprint([op], lambda value: (given.index(value), value.type))


def _is_exact_natively(op: MapOp) -> bool:
    """Whether compiled code gives NumPy's bits, so that the choice between them changes nothing.
    Kernels cannot store half a byte."""
    inner = list(op.block.ops)
    approximate = any(
        isinstance(o, kernel.FoldOp) or (isinstance(o, ApplyOp) and o.FUNCTION.costly)
        for o in inner
    )
    dense = not any(memory_of(value).storage for value in sources(op))
    plain = len(op.writes) == 1 and op.is_direct(op.writes[0]) and all(r.is_plain for r in op.reads)
    return plain and dense and not approximate and dtype_of(op.outputs[0]) != I4


def _as_program(op: MapOp) -> ModuleOp:
    """Returns a program of just this kernel, whose sources are its inputs."""
    given = sources(op)
    block = Block(arg_types=[value.type for value in given])
    copy = op.clone(dict(zip(given, block.args, strict=True)))
    block.add_ops([copy, func.ReturnOp(*copy.outputs)])
    program = module.create("fold", block, [f"x{number}" for number in range(len(given))])
    module.note(program, "stage", "chain")
    return program
