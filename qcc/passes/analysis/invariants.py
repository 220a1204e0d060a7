"""Finds the arithmetic of a kernel that some of its loops would only repeat.

Fusion inlines cheap kernels even where they are broadcast, such as a scale times a row of scales.
LLVM would leave that in the innermost loop, since a store there might change what it loads.
"""

from collections.abc import Collection

from xdsl.ir import SSAValue

from qcc.dialects.kernel import IndexOp, MapOp, ReadOp
from qcc.dialects.pointwise import LiteralOp, PointwiseOp
from qcc.dialects.types import is_scalar


def invariants(op: MapOp, loops: Collection[SSAValue]) -> list[SSAValue]:
    """The last scalars that are computed without these loops."""
    steady: dict[SSAValue, None] = {}
    for inner in op.block.ops:
        if isinstance(inner, PointwiseOp | ReadOp | IndexOp) and all(
            value in steady if is_scalar(value) else value not in loops for value in inner.operands
        ):
            steady[inner.results[0]] = None

    def is_last(value: SSAValue) -> bool:
        users = (use.operation for use in value.uses)
        return any(not user.results or user.results[0] not in steady for user in users)

    return [v for v in steady if not isinstance(v.owner, ReadOp | LiteralOp) and is_last(v)]
