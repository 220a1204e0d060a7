"""Finds chains of small contractions that share their outermost loop.

This pays when one slice of everything stays in cache or shared memory, and when no contraction
loses the loop along which it would have reused an operand.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import cast

from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import kernel
from qcc.dialects.kernel import MapOp, ReadOp
from qcc.dialects.types import memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.agreement import sides_of
from qcc.passes.kernel.chaining.join import Chain
from qcc.passes.kernel.chaining.shared_loops import SharedLoops, readers
from qcc.passes.settings import Settings
from qcc.symbolic.expr import Expr, product

MAX_K = 64
"""A contraction with a longer K has enough work to pay for a trip through memory."""
_SMALLEST_SLICE = 8


@dataclass(eq=False)
class Run:
    stages: list[MapOp]
    is_open: bool = True
    """Whether more stages may join. A run closes once a kernel outside it needs its results."""


def find(ops: list[MapOp], constant: set[Operation], settings: Settings) -> list[Chain]:
    budget = settings.target.local_memory.fast_bytes
    return [chain for run in _runs(ops) for chain in _what_fits(run.stages, budget)]


def _runs(ops: list[MapOp]) -> list[Run]:
    chain_of: dict[object, Run] = {}
    # The stages of earlier chains count too, as readers.
    outer = cast(Block, ops[0].parent).ops if ops else ()
    every = (m for op in outer for m in (op, *kernels.maps_in(op)))
    order, free = {op: position for position, op in enumerate(every)}, set(ops)
    for op in order:
        if not isinstance(op, MapOp):
            for value in (value for value in op.operands if value.owner in chain_of):
                chain_of[value.owner].is_open = False  # a call needs it
            continue
        reads = [read for read in op.reads if read.source.owner in chain_of]
        sliceable = op in free and _is_sliceable(op)
        sources = dict.fromkeys(chain_of[read.source.owner] for read in reads)
        for read in reads:
            if not (sliceable and _reads_own_slice(op, read)):
                chain_of[read.source.owner].is_open = False
        if sliceable:
            runs = [source for source in sources if source.is_open]
            # The longest run absorbs the others, so that a long chain is not copied at each step.
            joined = max(runs, key=lambda run: len(run.stages), default=Run([]))
            added = [*(stage for run in runs if run is not joined for stage in run.stages), op]
            joined.stages += added
            chain_of.update(dict.fromkeys(added, joined))
    found = list(dict.fromkeys(chain_of.values()))
    for run in found:
        run.stages.sort(key=order.__getitem__)
    return found


def _is_sliceable(op: MapOp) -> bool:
    extents = op.bounds
    if (
        op.stores
        or len(extents) < 2
        or extents[0] in (0, 1)
        or not all(size.constant for size in extents[1:])
    ):
        return False
    first = Expr.of(op.loops[0])
    for write in (write for write in op.writes if not write.reduce):
        memory = memory_of(write.tensor)
        sliced = len(write.at.data) == len(memory.shape) and write.exprs("at")[0] == first
        if not sliced or memory.shape[0] != extents[0] or not kernels.is_static(memory.shape[1:]):
            return False
        if _slice_size(write.tensor) < _SMALLEST_SLICE:
            return False
    return all(_keeps_reuse(op, contraction) for contraction in op.contractions)


def _keeps_reuse(op: MapOp, contraction: kernel.ContractOp) -> bool:
    inner = set(op.block.args[1:])
    lhs, rhs = (kernel.loops_used(operand) & inner for operand in contraction.inputs)
    short_k = (contraction.k_size.constant or MAX_K + 1) <= MAX_K
    return short_k and not contraction.group and bool(lhs - rhs) and bool(rhs - lhs)


def _reads_own_slice(op: MapOp, read: ReadOp) -> bool:
    shape, at = memory_of(read.source).shape, read.exprs("at")
    return (
        not read.among
        and len(at) == len(shape) > 0
        and at[0] == Expr.of(op.loops[0])
        and shape[0] == op.bounds[0]
    )


def _slice_size(tensor: SSAValue) -> int:
    return product(memory_of(tensor).shape[1:]).at({})


def _peak_bytes(stages: list[MapOp]) -> int:
    """Returns the peak use of local memory. Each buffer counts as the largest, since they share
    slots."""
    position: dict[Operation, int] = {op: number for number, op in enumerate(stages)}
    changes, largest = [0] * (len(stages) + 1), 0  # in the count of live buffers, at each stage
    for number, op in enumerate(stages):
        for tensor in op.outputs:
            if ends := [position[reader] for reader in readers(tensor) if reader in position]:
                changes[number] += 1
                changes[max(ends) + 1] -= 1
                largest = max(largest, _slice_size(tensor) * memory_of(tensor).dtype.itemsize)
    return max(accumulate(changes)) * (largest + 64)


def _what_fits(stages: list[MapOp], budget: int) -> Iterator[Chain]:
    # A single kernel gains only if its contractions differ in the loops that their operands use.
    # They were fused for being tiny, and only a stage unrolls them.
    forms = {sides_of(contraction) for op in stages for contraction in op.contractions}
    if not forms or (len(stages) == 1 and len(forms) == 1):
        return
    if _peak_bytes(stages) <= budget:
        yield Chain(dict.fromkeys(stages, SharedLoops((0,))))
    else:
        for half in (stages[: len(stages) // 2], stages[len(stages) // 2 :]):
            yield from _what_fits(half, budget)
