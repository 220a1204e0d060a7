"""Removes dead code, and moves each load down to its first use.

Unrolling loads whole tiles before it computes on them, which would need far more registers than
there are. The schedulers of LLVM and ptxas mostly keep the order that they are given.
"""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from qcc.core.memory import GLOBAL
from qcc.dialects import module, vec
from qcc.dialects.pointwise import LiteralOp, PointwiseOp
from qcc.dialects.types import memory_of
from qcc.passes import kernels
from qcc.passes.settings import Settings

_LOADS = vec.LoadOp | vec.LoadMatricesOp


def cleanup(program: ModuleOp, settings: Settings) -> None:
    for function in module.bodies(program):
        module.remove_unused(function.body.block)
        for block in list(function.body.block.walk_blocks()):
            _sink(block, arithmetic=settings.target.device is not None)
            _spread_prefetches(block)


def _spread_prefetches(block: Block) -> None:
    """A burst of them would fill the queue of cache misses, and stall until it drained."""
    products = [op for op in block.ops if isinstance(op, vec.MmaOp)]
    order = {op: position for position, op in enumerate(block.ops)}
    prefetches = [op for op in block.ops if isinstance(op, vec.PrefetchOp)]
    for number, op in enumerate(prefetches if products else ()):
        if order[place := products[number * len(products) // len(prefetches)]] > order[op]:
            op.detach()
            block.insert_op_before(op, place)


def _sinks(op: Operation, arithmetic: bool) -> bool:
    """A CPU's arithmetic stays put, so that its independent chains stay interleaved. A GPU has
    other warps to run meanwhile, and its whole tile would not fit in the registers twice."""
    if isinstance(op, _LOADS | vec.ShuffleOp | vec.UnpackOp | vec.MaskOp | LiteralOp):
        return True
    if not isinstance(op, PointwiseOp):
        return False
    return arithmetic or all(isinstance(user, vec.MmaOp) for user in kernels.users(op))


def _stops(effect: Operation, op: Operation) -> bool:
    """Whether `op` must stay before an op that has no result."""
    if not isinstance(effect, vec.StoreOp):
        return not isinstance(effect, vec.PrefetchOp)
    if not isinstance(op, _LOADS):
        return False
    local = all(memory_of(access.buffer).location != GLOBAL for access in (effect, op))
    return local or op.buffer is effect.buffer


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
        if _sinks(op, arithmetic):
            waiting[op] = None
            continue
        for earlier in list(waiting) if op.regions or not op.results else ():
            if earlier in waiting and _stops(op, earlier):
                release(earlier)
        release(op)
    block.add_ops([*order, *waiting])
