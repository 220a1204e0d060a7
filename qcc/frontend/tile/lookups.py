"""`tile.load_index` and `tile.take`: addresses that come from data."""

from typing import Any

import numpy as np

from qcc.frontend.builders import arithmetic, reductions
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node, at_user_line
from qcc.frontend.tile import checks
from qcc.frontend.tile.indices import LOADED_LIMIT, Index, check, positions
from qcc.frontend.tile.operations import (
    LocalTensor,
    checked_offsets,
    global_node,
    make_tile,
    tile_node,
)
from qcc.frontend.tile.trace import Trace
from qcc.support.errors import InvalidTile, InvalidType
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import I64, INTEGERS, U8
from qcc.symbolic.expr import Expr
from qcc.symbolic.indexing import in_bounds
from qcc.symbolic.memory import Memory


@at_user_line()
def load_index(tensor: Any, offsets: Any) -> Any:
    """Returns an element of an integer tensor as an index. The call fails if there is no such
    element, or if it is not from 0 to 2^31 - 1."""
    trace, source = Trace.current("load_index"), global_node(tensor, "load_index")
    at, shape = checked_offsets(offsets, source, (), trace), shapes.show(source.shape)
    for margin in in_bounds(at, source.shape):
        check(margin, f"an offset of tile.load_index is out of range for shape {shape}")
    element = make_tile(
        "tile.copy_in", [source], Memory(source.dtype, (), None, "UB"), at=at, fill=0
    )
    message = "a loaded index is out of range: it is negative, or 2^31 or more"
    value = _checked(element.node, Expr.of(LOADED_LIMIT), message, trace)
    return Index(checks.as_index(value, LOADED_LIMIT, trace), frozenset(trace.scopes[-1:]))


@at_user_line()
def take(tensor: Any, indices: Any) -> LocalTensor:
    """Returns the rows of a global tensor that a tile of integers names, in UB. The call fails if
    one is negative, or past the last row."""
    trace, table = Trace.current("take"), global_node(tensor, "take")
    if not table.shape or any(not size.constant for size in table.shape[1:]):
        raise InvalidTile(
            f"take needs a tensor whose rows have a static shape, got {shapes.show(table.shape)}"
        )
    message = f"an index of tile.take is out of range for an axis of size {table.shape[0]}"
    rows = _checked(tile_node(indices, "indices"), table.shape[0], message, trace)
    memory = Memory(table.dtype, (*rows.shape, *table.shape[1:]), None, "UB")
    return make_tile("tile.take", [table, rows], memory)


def _checked(values: Node, count: Expr, message: str, trace: Trace) -> Node:
    """Returns the values in int64, with 0 for those that fail the call by being out of range."""
    if values.dtype not in INTEGERS:
        raise InvalidType(f"indices must be integers, got {values.dtype}")
    values = arithmetic.cast(values, I64)
    end = positions((), count) if count.variables else dim(count)
    is_stray = arithmetic.apply(
        "or", arithmetic.call(np.less, values, 0), arithmetic.apply("le", end, values)
    )
    any_stray = reductions.extreme("max", arithmetic.cast(is_stray, U8), None)
    check(-checks.as_index(any_stray, 2, trace), message)
    return arithmetic.where(is_stray, 0, values)
