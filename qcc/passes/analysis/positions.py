"""Finds the i64 values that never fill a vector, and so do not decide how many lanes it has."""

from collections.abc import Iterable

from xdsl.ir import SSAValue

from qcc.dialects import kernel, tile
from qcc.dialects.pointwise import CastOp, PointwiseOp
from qcc.dialects.types import dtype_of
from qcc.symbolic.dtypes import I32


def is_narrowed_iota(value: SSAValue) -> bool:
    """Whether a position is only cast to i32, in which it can be made at once."""
    users = [use.operation for use in value.uses]
    return isinstance(value.owner, kernel.IndexOp | tile.IotaOp) and all(
        isinstance(user, CastOp) and dtype_of(user.result) == I32 for user in users
    )


def shared_indices(tiles: Iterable[SSAValue]) -> set[SSAValue]:
    """Returns the tiles that make an index which is the same along a row."""
    found, pending = (
        set[SSAValue](),
        [
            value
            for value in tiles
            for use in value.uses
            if isinstance(op := use.operation, tile.LoadOp | tile.StoreOp)
            and op.among
            and use.index == len(op.values) - 1
            and 1 not in op.fields().get("varying", ())
        ],
    )
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.owner.inputs if isinstance(value.owner, PointwiseOp) else ()
    return found
