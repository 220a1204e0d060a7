"""Finds chains that work on a few whole rows at a time. A row's length may be a run-time size.

One kind is reductions with pointwise work between them, as in a normalization, whose rows then stay
in L1. The other is a matmul with a short K whose long rows are the K of a second one, as in
attention. The tensor between the two is then never materialized. Shared memory has a static size,
so a GPU takes the second kind in subtiles, as `streaming_plan` describes, and leaves the first to
`long_rows` and `merge-rows`.
"""

from typing import cast

from xdsl.ir import Operation

from qcc.dialects import kernel
from qcc.dialects.kernel import MapOp, ReduceOp
from qcc.dialects.types import dtype_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.problem import estimate
from qcc.passes.analysis.rows import has_short_groups, is_along_rows
from qcc.passes.kernel.chaining import streaming_plan
from qcc.passes.kernel.chaining.join import Chain
from qcc.passes.kernel.chaining.shared_loops import (
    SharedLoops,
    readers,
    reading_loops,
    written_axes,
)
from qcc.passes.kernel.chaining.slices import MAX_K
from qcc.passes.kernel.chaining.streaming_plan import Plan
from qcc.passes.settings import Settings
from qcc.symbolic.dtypes import FLOATS
from qcc.symbolic.expr import Expr, product
from qcc.targets import Target

_PRODUCT_ROWS = 128
"""This many rows repay staging the right operands again for each block."""
_SHORT_K = 256
_SHORTEST_ROW = 32


def find(ops: list[MapOp], constant: set[Operation], settings: Settings) -> list[Chain | Plan]:
    target = settings.target
    if not ops or ops[0].parent is None:
        return []
    order = {op: position for position, op in enumerate(ops[0].parent.ops)}
    chains, free = list[Chain | Plan](), set(ops)
    for op in ops:
        if op in free and (loops := _starting_loops(op, target)):
            stages = grow_chain(op, loops, order, free)
            if op.contractions:
                chain = _matmul_chain(stages, constant, settings)
            else:
                chain = _reduction_chain(stages, target)
            if chain:
                chains.append(chain)
                free -= chain.stages.keys()
    return chains


def _reductions(op: MapOp) -> list[ReduceOp]:
    return [inner for inner in op.block.ops if isinstance(inner, ReduceOp)]


def _starting_loops(op: MapOp, target: Target) -> SharedLoops | None:
    """Returns a kernel's loops over rows, if a chain can start at it."""
    extents = op.bounds
    loops = [n for n, extent in enumerate(extents) if extent != 1]
    if not loops or (not target.local_memory.cached and not op.contractions):
        return None
    if op.contractions:
        fits = _has_long_rows(op, extents[column := loops.pop()])
        # A GPU sums a chain's rows in another order, so one row must be chained as several are.
        single_row = not target.local_memory.cached and column > 0 and extents[column - 1] == 1
    else:
        lengths = [reduction.bounds[0] for reduction in _reductions(op)]
        fits = (
            bool(lengths)
            and min(map(estimate, lengths)) >= _SHORTEST_ROW
            and all(map(is_along_rows, _reductions(op)))
        )
        single_row = False
    choices = [SharedLoops(tuple(loops[:-1]), loops[-1])] if loops else []
    choices += [SharedLoops(tuple(loops))] * single_row
    return next(
        (c for c in choices if fits and _can_slice(op, c) and _has_sliceable_results(op, c)), None
    )


def _has_long_rows(op: MapOp, length: Expr) -> bool:
    """Whether the rows of a matmul's result can be far longer than its K."""
    k_size = max(estimate(contraction.k_size) for contraction in op.contractions)
    if length.constant is None:
        return True
    return length.constant > MAX_K and (k_size <= _SHORT_K or 8 * k_size <= length.constant)


def _can_slice(op: MapOp, loops: SharedLoops) -> bool:
    if op.stores or 0 in op.bounds:
        return False
    for contraction in op.contractions:
        lhs, rhs = map(kernel.loops_used, contraction.inputs)
        if contraction.group or not (loops.row is None or op.block.args[loops.row] in lhs - rhs):
            return False
    return True


def _has_sliceable_results(op: MapOp, loops: SharedLoops) -> bool:
    return all(write.reduce or written_axes(write, loops) for write in op.writes)


def grow_chain(
    first: MapOp, loops: SharedLoops, order: dict[Operation, int], free: set[MapOp]
) -> dict[MapOp, SharedLoops]:
    """Returns the chain from `first`. It adds the earliest consumer of the results so far, until
    one needs more than the task's own rows."""
    stages, waiting = {first: loops}, {r for tensor in first.outputs for r in readers(tensor)}
    while waiting and all(reader in order for reader in waiting):
        waiting.remove(op := cast(MapOp, min(waiting, key=order.__getitem__)))
        if op not in free or (op.contractions and not first.contractions):
            break
        if not (own := _shared_loops(op, stages)) or not _can_slice(op, own):
            break
        if op.contractions:  # it is the last, so its results may have any shape
            return stages | {op: own}
        if not _has_sliceable_results(op, own):
            break
        stages[op] = own
        waiting |= {reader for tensor in op.outputs for reader in readers(tensor)}
    return stages


def _shared_loops(op: MapOp, stages: dict[MapOp, SharedLoops]) -> SharedLoops | None:
    found: set[SharedLoops | None] = set()
    for read in (read for read in op.reads if read.source.owner in stages):
        producer = cast(MapOp, read.source.owner)
        write = next(write for write in producer.writes if write.tensor is read.source)
        axes = written_axes(write, stages[producer])
        found.add(axes and reading_loops(read, axes))
    return found.pop() if len(found) == 1 else None


def _row_bytes(stages: dict[MapOp, SharedLoops]) -> int:
    """Returns the size in bytes of the longest row that a stage produces."""
    return max(
        estimate(product(s for n, s in enumerate(op.bounds) if n not in loops))
        * dtype_of(tensor).itemsize
        for op, loops in stages.items()
        for tensor in op.outputs
    )


def _matmul_chain(
    stages: dict[MapOp, SharedLoops], constant: set[Operation], settings: Settings
) -> Chain | Plan | None:
    """Returns a chain from one matmul to another, if it pays. A matmul with constant weights, or on
    a GPU any matmul, is faster in a kernel of its own. Only reductions, which would read the rows
    several more times, outweigh that."""
    first, *others = stages
    if not others or not others[-1].contractions:
        return None
    reduces, products = any(map(_reductions, others)), first.contractions + others[-1].contractions
    for op in products:
        weights = all(
            kernels.is_constant(read.source, constant) for read in kernel.reads_of(op.inputs[1])
        )
        if weights and not (reduces and dtype_of(op.result) in FLOATS):
            return None
    if not settings.target.local_memory.cached:
        short_k = all(estimate(op.k_size) <= _SHORT_K for op in first.contractions)
        return streaming_plan.plan(stages, settings) if reduces and short_k else None
    rows = min(_PRODUCT_ROWS, 4 * settings.target.caches.l2 // _row_bytes(stages))
    return Chain(stages, rows) if rows else None


def _reduction_chain(stages: dict[MapOp, SharedLoops], target: Target) -> Chain | None:
    if all(map(has_short_groups, filter(_reductions, stages))):
        return None  # `merge-rows` keeps those in registers
    size = _row_bytes(stages)
    pays = len(stages) > 2 and sum(map(len, map(_reductions, stages))) > 1
    rows = max(1, min(target.caches.l1 // 3 // size, 32))
    return Chain(stages, rows) if pays and size <= target.caches.l2 else None
