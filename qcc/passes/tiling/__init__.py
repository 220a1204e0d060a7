"""Carries out each kernel's schedule: tensors become buffers, and kernels become loops on tiles."""

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from qcc.dialects import graph, module
from qcc.dialects.base import expect
from qcc.dialects.builder import Builder, named
from qcc.dialects.kernel import MapOp
from qcc.dialects.tile import AllocOp
from qcc.dialects.types import BufferType, memory_of
from qcc.passes import kernels
from qcc.passes.scheduling.problem import Problem
from qcc.passes.scheduling.rules import check
from qcc.passes.settings import Settings
from qcc.passes.tiling.contraction import ContractionNest
from qcc.passes.tiling.nest import PointwiseNest


def tile(program: ModuleOp, settings: Settings) -> None:
    function, constant = module.entry(program), kernels.constants(program)
    block, ops = function.body.block, kernels.maps(program)
    expect(ops == kernels.running(program), "`fold-constants` must run before `tile`")
    module.name_inputs(function, module.input_names(function))  # before results join them
    returned = block.last_op
    assert returned is not None
    results = list(returned.operands)
    written = all(isinstance(value.owner, MapOp) for value in results)
    expect(written and len(set(results)) == len(results) > 0, "each result needs its own kernel")
    for value in (
        *block.args,
        *(op.result for op in block.ops if isinstance(op, graph.ConstantOp)),
    ):
        Rewriter.replace_value_with_new_type(value, _buffer(value))
    buffers = {v: named(block.insert_arg(_buffer(v), len(block.args)), "out") for v in results}
    for op in ops:
        _tile_kernel(op, buffers, constant, settings)
    for old in (returned, *reversed(ops)):
        kernels.erase(old)
    block.add_op(func.ReturnOp())
    function.update_function_type()


def _buffer(value: SSAValue) -> BufferType:
    return BufferType(memory_of(value))


def _tile_kernel(
    op: MapOp, buffers: dict[SSAValue, SSAValue], constant: set[Operation], settings: Settings
) -> None:
    builder: Builder = kernels.before(op)
    for result in (result for result in op.outputs if result not in buffers):
        alloc = builder.make(AllocOp, [], [_buffer(result)])
        buffers[result] = named(alloc.result, result.name_hint)
    problem, variants = Problem.of(op, settings.target, constant), op.fields().get("schedule")
    expect(variants, f"{problem.name} needs a schedule")
    assert variants is not None

    def emit(number: int) -> None:
        (variant, options), last = variants[number], number + 1 == len(variants)
        check(problem, variant, options)
        label = f"{problem.name}_{variant}" if len(variants) > 1 else problem.name
        nest = (ContractionNest if problem.atom else PointwiseNest)(
            builder, op, problem, options, buffers
        )
        limit = None if last else options.max_rows or 0
        margins = [] if limit is None else [limit - problem.rows]
        builder.branch(margins, lambda: nest.emit(label, limit), lambda: emit(number + 1))

    emit(0)
