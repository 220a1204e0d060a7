"""Finds the i64 values that never fill a vector, and so do not decide how many lanes it has."""

from collections.abc import Iterable

from xdsl.ir import SSAValue, Use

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


def has_uniform_index(op: tile.LoadOp | tile.StoreOp) -> bool:
    """Whether a gather or a scatter uses one index for a whole row of its tile."""
    return bool(op.among) and 1 not in op.fields().get("varying", ())


def _is_uniform_index(use: Use) -> bool:
    op = use.operation
    if not isinstance(op, tile.LoadOp | tile.StoreOp):
        return False
    return use.index == len(op.values) - 1 and has_uniform_index(op)


def uniform_indices(tiles: Iterable[SSAValue]) -> set[SSAValue]:
    """Returns the tiles that are such indices, and the pointwise work that computes them."""
    found = set[SSAValue]()
    pending = [value for value in tiles if any(map(_is_uniform_index, value.uses))]
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.owner.inputs if isinstance(value.owner, PointwiseOp) else ()
    return found
