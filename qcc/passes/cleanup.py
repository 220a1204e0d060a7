"""Removes dead code, and moves each load down to its first use.

Unrolling loads whole tiles before it computes on them, which would need far more registers than
there are. LLVM's scheduler mostly keeps the order that it is given.
"""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from qcc.dialects import module, vec
from qcc.dialects.pointwise import LiteralOp, PointwiseOp
from qcc.passes import kernels
from qcc.passes.settings import Settings


def cleanup(program: ModuleOp, settings: Settings) -> None:
    function = module.entry(program)
    module.remove_unused(function.body.block)
    for block in list(function.body.block.walk_blocks()):
        _sink(block)


def _sinks(op: Operation) -> bool:
    """Arithmetic stays where it is, so that its independent chains stay interleaved."""
    if isinstance(op, vec.LoadOp | vec.ShuffleOp | vec.MaskOp | LiteralOp):
        return True
    return isinstance(op, PointwiseOp) and all(isinstance(u, vec.MmaOp) for u in kernels.users(op))


def _sink(block: Block) -> None:
    order: list[Operation] = []
    waiting: dict[Operation, None] = {}

    def release(op: Operation) -> None:
        waiting.pop(op, None)
        for source in op.operands:
            if isinstance(source.owner, Operation) and source.owner in waiting:
                release(source.owner)
        order.append(op)

    for op in list(block.ops):
        op.detach()
        if _sinks(op):
            waiting[op] = None
            continue
        if op.regions or not (op.results or isinstance(op, vec.PrefetchOp)):
            while waiting:  # nothing moves past a store, a barrier or control flow
                release(next(iter(waiting)))
        release(op)
    block.add_ops([*order, *waiting])
