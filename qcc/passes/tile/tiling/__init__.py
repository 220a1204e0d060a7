"""Carries out each kernel's schedule: tensors become buffers, and kernels become loops on tiles."""

from typing import cast

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from qcc.dialects import graph, module
from qcc.dialects.base import ancestor_in, expect
from qcc.dialects.builder import Builder, named
from qcc.dialects.fields import Exprs
from qcc.dialects.kernel import MapOp
from qcc.dialects.tile import AllocOp, ParallelOp
from qcc.dialects.types import BufferType, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.carries import carries
from qcc.passes.analysis.legality import check
from qcc.passes.analysis.problem import Problem
from qcc.passes.settings import Settings
from qcc.passes.tile.tiling import lookahead, sharing, tasks
from qcc.passes.tile.tiling.contraction import ContractionNest
from qcc.passes.tile.tiling.nest import PointwiseNest


def tile(program: ModuleOp, settings: Settings) -> None:
    function, constant = module.entry(program), kernels.constants(program)
    block, ops = function.body.block, kernels.maps(program)
    expect(ops == kernels.running(program), "`fold-constants` must run before `tile`")
    module.set_names(function, module.input_names(function))  # before results join them
    returned = cast(Operation, block.last_op)
    for value in (
        *block.args,
        *(op.result for op in block.ops if isinstance(op, graph.ConstantOp)),
    ):
        Rewriter.replace_value_with_new_type(value, _buffer(value))
    buffers = _result_buffers(block, list(returned.operands))
    families = sharing.families(block, constant)
    copies = {op for family in families for op in list(family.members)[1:]}
    unique = [op for op in ops if ancestor_in(block, op) not in copies]
    problems = {op: Problem.of(op, settings.target, constant) for op in unique}
    kept = (inner for op in block.ops if op not in copies for inner in op.walk())
    loops = [op for op in kept if isinstance(op, scf.ForOp)]
    for loop in loops:
        _share_buffers(loop, buffers)
    for task in (op for op in block.ops if isinstance(op, ParallelOp) and op not in copies):
        if not settings.target.device:
            task.properties["workers"] = Exprs((tasks.workers(task, problems),))
    ahead = {} if settings.target.device else lookahead.shares(problems)
    made: dict[Operation, list[Operation]] = {}
    for op in ops:
        buffers |= {result: _allocate(op, result) for result in op.outputs if result not in buffers}
        if op in problems:
            made[op] = _tile_kernel(op, problems[op], buffers, ahead.get(op, []))
    for op in (op for op in block.ops if isinstance(op, graph.AssertOp)):
        op.operands = [buffers[op.flag]]
    for family in families:
        sharing.share(program, family, made.get(family.first, [family.first]), buffers)
    for old in (returned, *reversed(ops), *(op for op in copies if isinstance(op, ParallelOp))):
        kernels.erase(old)
    for loop in reversed(loops):
        _drop_carries(loop)
    block.add_op(func.ReturnOp())
    for body in module.bodies(program):
        module.remove_unused(body.body.block)
    function.update_function_type()


def _result_buffers(block: Block, results: list[SSAValue]) -> dict[SSAValue, SSAValue]:
    written = all(isinstance(value.owner, MapOp | AllocOp) for value in results)
    expect(written and len(set(results)) == len(results), "each result needs its own kernel")
    return {v: named(block.insert_arg(_buffer(v), len(block.args)), "out") for v in results}


def _allocate(before: Operation, tensor: SSAValue) -> SSAValue:
    alloc = kernels.before(before).make(AllocOp, [], [_buffer(tensor)])
    write = next(w for w in cast(MapOp, tensor.owner).writes if w.tensor is tensor)
    alloc.location = cast(Operation, write.value.owner).location
    return named(alloc.result, tensor.name_hint)


def _share_buffers(loop: scf.ForOp, buffers: dict[SSAValue, SSAValue]) -> None:
    for values in carries(loop):
        own = all(isinstance(v.owner, MapOp) and v.has_one_use() for v in values[::2])
        expect(own, "what a loop carries needs kernels of its own")
        buffers.update(dict.fromkeys(values, _allocate(cast(MapOp, values[0].owner), values[0])))


def _drop_carries(loop: scf.ForOp) -> None:
    block = loop.body.detach_block(0)
    kernels.erase(cast(Operation, block.last_op))
    block.add_op(scf.YieldOp())
    for argument in block.args[:0:-1]:
        block.erase_arg(argument, safe_erase=False)
    kernels.before(loop).add(scf.ForOp(loop.lb, loop.ub, loop.step, [], block))
    kernels.erase(loop)


def _buffer(value: SSAValue) -> BufferType:
    return BufferType(memory_of(value))


def _tile_kernel(
    op: MapOp, problem: Problem, buffers: dict[SSAValue, SSAValue], ahead: list[lookahead.Stretch]
) -> list[Operation]:
    """Returns the ops that it puts before the kernel."""
    builder, variants = Builder(draft := Block()), op.fields().get("schedule")
    expect(variants, f"{problem.name} needs a schedule")
    assert variants is not None

    def emit(number: int) -> None:
        (variant, options), last = variants[number], number + 1 == len(variants)
        check(problem, variant, options)
        label = f"{problem.name}_{variant}" if len(variants) > 1 else problem.name
        nest = (ContractionNest if problem.atom else PointwiseNest)(
            builder, op, problem.using(options.atom), options, buffers, number
        )
        if op.is_stage:
            return nest.emit_stage(ahead)
        limit = None if last else options.max_rows or 0
        predicates = [] if limit is None else [limit - problem.rows]
        builder.branch(predicates, lambda: nest.emit(label, limit), lambda: emit(number + 1))

    emit(0)
    made = [draft.detach_op(inner) for inner in list(draft.ops)]
    Rewriter.insert_op(made, InsertPoint.before(op))
    return made
