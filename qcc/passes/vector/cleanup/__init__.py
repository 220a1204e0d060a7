"""Removes dead code, and orders the rest: above all, each load moves down to its first use.

Unrolling loads whole tiles before it computes on them, which would need far more registers than
there are. The schedulers of LLVM and ptxas mostly keep the order that they are given.
"""

from collections import Counter
from itertools import combinations, count, groupby, starmap
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from qcc.dialects import module, vec
from qcc.dialects.pointwise import LiteralOp, PointwiseOp
from qcc.passes.analysis import kernels
from qcc.passes.analysis.aliasing import may_overlap
from qcc.passes.settings import Settings
from qcc.passes.vector.cleanup.independent_stores import hoist_independent_stores
from qcc.targets import Target

_LOADS = vec.LoadOp | vec.LoadMatricesOp


def cleanup(program: ModuleOp, settings: Settings) -> None:
    target = settings.target
    for function in module.bodies(program):
        module.remove_unused(function.body.block)
        for block in list(function.body.block.walk_blocks()):
            _interleave_stores(block)
            if target.is_gpu:
                _sink(block, arithmetic=True)
            else:
                # The arithmetic that a hoisted store shares must sink along with it.
                hoisted = hoist_independent_stores(block)
                _sink(block, arithmetic=hoisted or _has_register_pressure(block, target))
            _spread_prefetches(block)


def _has_register_pressure(block: Block, target: Target) -> bool:
    """Whether a block has too many vectors live at once to leave registers for temporaries."""
    counts = Counter(op.buffer for op in block.ops if isinstance(op, vec.StoreOp))
    most = max(counts.values(), default=0)
    # A further result is held too, along with what it shares with the others.
    return 4 * most + 2 * (counts.total() - most) > target.registers


def _interleave_stores(block: Block) -> None:
    """Interleaves consecutive stores to different buffers, so that values they share die early."""
    for is_store, group in groupby(list(block.ops), lambda op: isinstance(op, vec.StoreOp)):
        stores = cast(list[vec.StoreOp], list(group)) if is_store else []
        buffers = {op.buffer: count() for op in stores}
        if len(buffers) > 1 and not any(starmap(may_overlap, combinations(buffers, 2))):
            following = stores[-1].next_op
            for op in sorted(stores, key=lambda op: next(buffers[op.buffer])):
                op.detach()
                block.insert_op_before(op, following) if following else block.add_op(op)


def _spread_prefetches(block: Block) -> None:
    """Spreads a block's prefetches among its mma ops. A burst of prefetches would fill the queue of
    cache misses, and stall until it drained."""
    mmas = [op for op in block.ops if isinstance(op, vec.MmaOp)]
    order = {op: position for position, op in enumerate(block.ops)}
    prefetches = [op for op in block.ops if isinstance(op, vec.PrefetchOp)]
    for number, op in enumerate(prefetches if mmas else ()):
        if order[place := mmas[number * len(mmas) // len(prefetches)]] > order[op]:
            op.detach()
            block.insert_op_before(op, place)


def _should_sink(op: Operation, arithmetic: bool) -> bool:
    """Whether an op should move down to its first use. Arithmetic on a few vectors stays, so that
    its independent chains stay interleaved. That on a large tile sinks, since the tile would not
    fit in the registers twice, and so does a GPU's, which has other warps to run meanwhile."""
    if isinstance(op, _LOADS | vec.ShuffleOp | vec.UnpackOp | vec.MaskOp | LiteralOp):
        return True
    if not isinstance(op, PointwiseOp):
        return False
    return arithmetic or all(isinstance(user, vec.MmaOp) for user in kernels.users(op))


def _blocks_sinking(effect: Operation, op: Operation) -> bool:
    """Whether `op` must stay before an op that has no result."""
    if not isinstance(effect, vec.StoreOp):
        return not isinstance(effect, vec.PrefetchOp)
    return isinstance(op, _LOADS) and may_overlap(effect.buffer, op.buffer)


def _sink(block: Block, arithmetic: bool) -> None:
    order: list[Operation] = []
    waiting: dict[Operation, None] = {}

    def release(last: Operation) -> None:
        path = [last]
        while path:
            owners = (value.owner for value in path[-1].operands)
            source = next(
                (op for op in owners if isinstance(op, Operation) and op in waiting), None
            )
            if source is None:
                waiting.pop(path[-1], None)
                order.append(path.pop())
            else:
                path.append(source)

    for op in list(block.ops):
        op.detach()
        if _should_sink(op, arithmetic):
            waiting[op] = None
            continue
        for earlier in list(waiting) if op.regions or not op.results else ():
            if earlier in waiting and _blocks_sinking(op, earlier):
                release(earlier)
        release(op)
    block.add_ops([*order, *waiting])
