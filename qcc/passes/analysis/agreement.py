"""Decides when contractions can share a kernel: they need one atom, and the same rows and
columns."""

from collections.abc import Iterable
from itertools import takewhile

from xdsl.ir import Operation

from qcc.dialects import kernel
from qcc.dialects.kernel import ContractOp, MapOp, kernel_of
from qcc.dialects.types import dtype_of
from qcc.symbolic.dtypes import I32
from qcc.symbolic.expr import Expr
from qcc.targets import Target

TINY = 16
MAX_CONTRACTIONS = 4

Sides = tuple[frozenset[object], ...]
"""The kernel's loops that the left and the right operand depend on."""


def sides_of(op: ContractOp) -> Sides:
    loops = set(kernel_of(op).block.args)
    return tuple(frozenset(kernel.loops_used(operand) & loops) for operand in op.inputs)


def kind_of(op: ContractOp) -> object:
    """Returns a key that is equal for contractions that can use the same atom."""
    if dtype_of(op.result) == I32:
        return dtype_of(op.inputs[0]).itemsize
    return op.inputs[0].type, op.is_hf32


def is_tiny(op: MapOp, target: Target) -> bool:
    """Whether a kernel is a batch of float matmuls, each small enough for a CPU to unroll."""
    sizes = [*op.bounds[1:], *(contraction.k_size for contraction in op.contractions)]
    floats = any(dtype_of(contraction.result) != I32 for contraction in op.contractions)
    return floats and are_tiny(sizes) and len(op.loops) > 2 and not target.is_gpu


def are_tiny(sizes: Iterable[Expr]) -> bool:
    return all(size.constant in range(1, TINY + 1) for size in sizes)


def agree(op: MapOp, sides: list[Sides], tiny: bool) -> bool:
    """Whether contractions whose operands use these loops can share a kernel. Tiny ones need only
    share the last two loops as their row and column. The other loops become the batch, which costs
    them no reuse that would fit in registers."""
    if len(sides) > MAX_CONTRACTIONS or (len(set(sides)) > 1 and not tiny):
        return False
    loops = op.block.args
    return len(set(sides)) == 1 or all(
        loops[-2] in lhs - rhs and loops[-1] in rhs - lhs for lhs, rhs in sides
    )


def inlining_order(ops: list[MapOp], constant: set[Operation], target: Target) -> list[MapOp]:
    """Returns the order in which `fuse` tries to inline kernels: last to first, so that each sees
    its final consumers. Constants follow, since what reads them decides whether they are folded.
    Tiny matmuls come last. Among them, those with the fewest columns go first, since they would be
    the slowest as kernels of their own."""

    def rank(op: MapOp) -> int:
        if op in constant:
            return -1
        if not is_tiny(op, target):
            return -2
        lhs = sides_of(op.contractions[0])[0]
        return len(list(takewhile(lambda loop: loop not in lhs, reversed(op.block.args))))

    return sorted(reversed(ops), key=rank)
