"""Spreads long reductions over many tasks, in an order that only their length decides.

A reduction's whole parts are reduced by a kernel of their own. The original then takes those
results, and the elements that are left over:

    parts[p] = sum(x[8192 p + r] for r in 8192)
    y = sum(parts[p] for p in n // 8192) + sum(x[n // 8192 * 8192 + r] for r in n % 8192)

A launch of no tasks is skipped, so a run-time length that turns out short costs nothing.
"""

from typing import NamedTuple, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from qcc.dialects import graph
from qcc.dialects.builder import Builder
from qcc.dialects.kernel import FoldOp, MapOp, ReduceOp
from qcc.dialects.types import dtype_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.analysis.problem import estimate, is_vector_reduction
from qcc.passes.analysis.rows import LONGEST_ROW
from qcc.passes.kernel.collapse import collapse_kernel
from qcc.passes.settings import Settings
from qcc.symbolic import summation
from qcc.symbolic.expr import Expr, at_most, product
from qcc.symbolic.functions import REDUCTIONS
from qcc.symbolic.indexing import unflatten
from qcc.targets import Target

_GPU_ROW_PART = 8192
_GPU_COLUMN_PART, _LONGEST_GPU_COLUMN = 128, 512
"""One thread reduces a column, so its parts are short."""
_GPU_LEVELS = 2
"""Parts of parts shorten any tensor that fits in memory enough."""
_CPU_COLUMN_PART, _CPU_WAYS, _LONGEST_CPU_COLUMN = 32, 16, 1024
"""A CPU's parts of a column are interleaved, so that even a thin matrix fills vectors."""
_ENOUGH_ROWS = 64


class _Cut(NamedTuple):
    """`groups` of `ways` interleaved parts, which have `length` elements each, and then `rest`."""

    groups: Expr
    ways: int
    length: int
    rest: Expr


def split_reductions(program: ModuleOp, settings: Settings) -> None:
    for op in kernels.running(program):
        if not (op.is_stage or op.contractions or op.loaded_indices or op.ordered):
            for reduction in [inner for inner in op.block.ops if isinstance(inner, ReduceOp)]:
                _split(op, reduction, settings.target, _GPU_LEVELS if settings.target.is_gpu else 1)


def _cut(op: MapOp, reduction: ReduceOp, target: Target) -> _Cut | None:
    along_row, (count,) = is_vector_reduction(reduction), reduction.bounds
    if target.is_gpu:
        ways, length = 1, _GPU_ROW_PART if along_row else _GPU_COLUMN_PART
        longest = LONGEST_ROW if along_row else _LONGEST_GPU_COLUMN
    elif along_row:
        parts, rest = summation.row_parts(count)
        return _Cut(parts, 1, summation.ROW_PART, rest) if _lacks_tasks(op, parts) else None
    else:
        ways, length, longest = _CPU_WAYS, _CPU_COLUMN_PART, _LONGEST_CPU_COLUMN
    size = ways * length
    return None if at_most(count, longest) else _Cut(count // size, ways, length, count % size)


def _lacks_tasks(op: MapOp, parts: Expr) -> bool:
    """Whether a CPU's long rows may be too few for its threads. `tile` adds a row's parts in the
    same order, so this changes no bit. A check of indices is too quick to be worth a kernel."""
    rows = product(op.bounds)
    is_check = any(isinstance(user, graph.AssertOp) for user in kernels.users(op))
    may_be_few = estimate(rows) < _ENOUGH_ROWS or (rows.constant is None and parts.constant)
    return bool(may_be_few) and not is_check and not at_most(parts, 2)


def _split(op: MapOp, reduction: ReduceOp, target: Target, levels: int) -> None:
    is_nested = any(isinstance(inner, FoldOp) for inner in reduction.block.ops)
    if not levels or is_nested or not (cut := _cut(op, reduction, target)):
        return
    kind, order = reduction.kind.data, reduction.fields().get("order")
    along_row, own = is_vector_reduction(reduction), kernels.loops_of(op)

    def reduced(builder: Builder, at: Indices, first: Expr, step: int, count: Expr) -> SSAValue:
        def element(number: Expr) -> SSAValue:
            indices = dict(zip(op.block.args, at, strict=True))
            indices[reduction.block.args[0]] = first + number * step
            return kernels.recompute(builder, reduction.yielded[0], indices)

        return kernels.make_reduction(builder, kind, order, count, element)

    # The parts lie as the elements did: side by side for a row, and apart for a column.
    place = len(own) if along_row else 0 if target.is_gpu else len(own) - 1
    shape, outside = [cut.groups, *[Expr.of(cut.ways)] * (cut.ways > 1)], kernels.before(op)

    def of_part(at: Indices) -> SSAValue:
        end = place + len(shape)
        first = at[place] * cut.ways * cut.length + sum(at[place + 1 : end])
        return reduced(outside, [*at[:place], *at[end:]], first, cut.ways, Expr.of(cut.length))

    loops = [*own[:place], *zip(("part", "way"), shape, strict=False), *own[place:]]
    parts = kernels.make_tensor(outside, kernels.helper_name(op, "parts"), loops, of_part)
    (parts,) = kernels.located(collapse_kernel(cast(MapOp, parts.owner)), reduction).outputs
    builder, at, dtype = kernels.before(reduction), kernels.subscripts(op, own), dtype_of(parts)
    in_order = along_row and order and not target.is_gpu
    wide = summation.row_total_dtype(dtype) if in_order else dtype

    def part_result(number: Expr) -> SSAValue:
        subscripts = [*at[:place], *unflatten(number, shape), *at[place:]]
        return builder.cast(kernels.read(builder, parts, subscripts), wide)

    result = of_parts = kernels.make_reduction(
        builder, kind, "steps" if in_order else order, product(shape), part_result
    )
    if cut.rest != 0:
        rest = reduced(builder, at, product(shape) * cut.length, 1, cut.rest)
        result = builder.apply(REDUCTIONS[kind], of_parts, builder.cast(rest, wide))
    kernels.replace(reduction, [builder.cast(result, dtype)])
    if not along_row:
        _split(op, cast(ReduceOp, of_parts.owner), target, levels - 1)
