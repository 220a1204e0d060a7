"""Carries out each kernel's schedule: it becomes tasks, and loops over tiles within them."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from qcc.dialects import module
from qcc.dialects.base import expect
from qcc.dialects.fields import Exprs
from qcc.dialects.kernel import MapOp
from qcc.dialects.tile import ParallelOp, PrefetchAheadOp
from qcc.passes.analysis import kernels
from qcc.passes.analysis.legality import check
from qcc.passes.analysis.problem import Problem
from qcc.passes.settings import Settings
from qcc.passes.tile.tiling import lookahead, tasks
from qcc.passes.tile.tiling.contraction import ContractionNest
from qcc.passes.tile.tiling.pointwise import PointwiseNest
from qcc.passes.tile.tiling.registers import keep_in_registers
from qcc.passes.tile.tiling.split import PartsApart
from qcc.symbolic.expr import Expr


def tile(program: ModuleOp, settings: Settings) -> None:
    constant = kernels.constants(program)
    for function in module.bodies(program):
        for task in (op for op in function.body.ops if isinstance(op, ParallelOp)):
            if settings.target.is_gpu:
                keep_in_registers(task, constant, settings)
        ops = list(kernels.maps_in(function))
        problems = {op: Problem.of(op, settings.target, constant) for op in ops}
        for task in (op for op in function.body.ops if isinstance(op, ParallelOp)):
            if not settings.target.is_gpu:  # each task is a thread's, from a pool
                task.properties["workers"] = Exprs((tasks.workers(task, problems),))
        cached = {op: lookahead.is_cached(op, problems[op]) for op in ops}
        for op in ops:
            hints = _prefetch_hints(op)
            _tile_kernel(op, problems[op], hints, cached[op])
            for old in (*hints, op):
                kernels.erase(old)
        module.remove_unused(function.body.block)


def _prefetch_hints(op: Operation) -> list[PrefetchAheadOp]:
    before = op.prev_op
    return [*_prefetch_hints(before), before] if isinstance(before, PrefetchAheadOp) else []


def _tile_kernel(
    op: MapOp, problem: Problem, hints: list[PrefetchAheadOp], is_cached: Expr
) -> None:
    """Builds each variant before the kernel, behind a test of the number of rows."""
    builder, variants = kernels.before(op), op.fields().get("schedule")
    expect(variants and not op.outputs, f"{problem.name} needs a schedule, and buffers")
    assert variants is not None

    def emit(number: int) -> None:
        (variant, options), last = variants[number], number + 1 == len(variants)
        check(problem, variant, options)
        label = f"{problem.name}_{variant}" if len(variants) > 1 else problem.name
        kind = ContractionNest if problem.atom else PointwiseNest
        if options.split and variant == "small" and problem.is_splittable:
            kind = PartsApart
        nest = kind(builder, op, problem.using(options.atom), options, number)
        if op.is_stage:
            predicates = [is_cached if hints else Expr.of(-1)]
            builder.branch(predicates, lambda: nest.emit_stage(()), lambda: nest.emit_stage(hints))
            return
        limit = None if last else options.max_rows or 0
        predicates = [] if limit is None else [limit - problem.rows]
        builder.branch(predicates, lambda: nest.emit(label, limit), lambda: emit(number + 1))

    emit(0)
