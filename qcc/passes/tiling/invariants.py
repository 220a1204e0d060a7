"""Finds the arithmetic of a kernel that some of its loops would only repeat.

Fusion inlines cheap kernels even where they are broadcast, such as a scale times a row of scales.
LLVM would leave that in the innermost loop, since a store there might change what it loads.
"""

from collections.abc import Collection

from xdsl.ir import SSAValue

from qcc.dialects.kernel import MapOp, ReadOp
from qcc.dialects.pointwise import LiteralOp, PointwiseOp
from qcc.dialects.types import is_scalar


def invariants(op: MapOp, loops: Collection[SSAValue]) -> list[SSAValue]:
    """The last scalars that are computed without these loops."""
    steady: dict[SSAValue, None] = {}
    for inner in op.block.ops:
        if isinstance(inner, PointwiseOp | ReadOp) and all(
            value in steady if is_scalar(value) else value not in loops for value in inner.operands
        ):
            steady[inner.results[0]] = None
    return [
        value
        for value in steady
        if _is_work(value)
        and any(not set(use.operation.results[:1]) & steady.keys() for use in value.uses)
    ]


def _is_work(value: SSAValue) -> bool:
    return not isinstance(value.owner, ReadOp | LiteralOp)
