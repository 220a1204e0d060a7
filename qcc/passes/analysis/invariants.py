"""Finds the loop-invariant arithmetic in a kernel's body.

Fusion inlines cheap kernels even where they are broadcast, such as a scale times a row of scales.
LLVM would leave that in the innermost loop, since a store there might change what it loads.
"""

from collections.abc import Collection

from xdsl.ir import SSAValue

from qcc.dialects.kernel import MapOp, PositionOp, ReadOp
from qcc.dialects.pointwise import LiteralOp, PointwiseOp
from qcc.dialects.types import is_scalar


def invariants(op: MapOp, loops: Collection[SSAValue]) -> list[SSAValue]:
    """Returns the computed scalars that are invariant in these loops and have a user that is
    not."""
    invariant: dict[SSAValue, None] = {}
    for inner in op.block.ops:
        if isinstance(inner, PointwiseOp | ReadOp | PositionOp) and all(
            value in invariant if is_scalar(value) else value not in loops
            for value in inner.operands
        ):
            invariant[inner.results[0]] = None

    def has_varying_user(value: SSAValue) -> bool:
        users = (use.operation for use in value.uses)
        return any(not user.results or user.results[0] not in invariant for user in users)

    return [
        v for v in invariant if not isinstance(v.owner, ReadOp | LiteralOp) and has_varying_user(v)
    ]
