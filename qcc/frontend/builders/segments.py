"""Builds `ufunc.reduceat`.

Segments may have any lengths, and may overlap. Each is cut into chunks of one length, which are
reduced side by side, and then combined by index.
"""

from typing import Any

import numpy as np

from qcc.frontend.builders import (
    accumulation,
    arranging,
    checks,
    indexing,
    layers,
    ordering,
    reductions,
    selection,
    slicing,
    views,
)
from qcc.frontend.builders.arithmetic import cast
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.sizes import dim, iota
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidType
from qcc.symbolic import dtypes, functions, shapes
from qcc.symbolic.dtypes import BOOL, FLOATS, I64, INTEGERS, U8, working_dtype
from qcc.symbolic.expr import ONE, Expr, product

UFUNCS = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_or: "max",
    np.logical_and: "min",
}
"""The ufuncs whose `reduceat` can be traced, and their reductions."""
_CHUNK = 16


def reduceat(ufunc: np.ufunc, array: Node, indices: Node, axis: Any = 0, dtype: Any = None) -> Node:
    kind, axis = UFUNCS[ufunc], views.axis_number(axis, len(array.shape))
    if ufunc in (np.logical_or, np.logical_and):
        dtype = BOOL
    elif kind in ("sum", "prod"):
        dtype = reductions.result_dtype(array, dtype)
    x = cast(array, array.dtype if dtype is None else dtypes.as_dtype(dtype))
    starts, lengths = _segments(indices, x.shape[axis])
    if x.dtype == BOOL:
        kind = "max" if kind in ("sum", "max") else "min"
    wide = working_dtype(x.dtype) if x.dtype in FLOATS else U8 if x.dtype == BOOL else x.dtype
    return cast(_reduced(kind, cast(x, wide), axis, starts, lengths), x.dtype)


def _segments(indices: Node, size: Expr) -> tuple[Term, Term]:
    """Returns their starts and lengths. One that the next does not start after has one element."""
    if len(indices.shape) != 1 or (indices.dtype not in INTEGERS and indices.shape != (0,)):
        given = f"{indices.dtype}{shapes.show(indices.shape)}"
        raise InvalidType(f"reduceat: indices must be a vector of integers, got {given}")
    starts = cast(indices, I64)
    message = f"{solver().origin()}reduceat: an index is out of range for an axis of size {size}"
    starts = checks.checked(starts, checks.within(starts, 0, size - 1), message)
    starts = Term(starts).clip(0, dim(size))  # a call may go on for a while after a failed check
    bounds = layers.concat([starts.node, views.reshaped(dim(size), [ONE])], 0)
    ends = Term(slicing.window(bounds, 0, ONE, indices.shape[0]))
    return starts, (ends - starts).apply("maximum", 1)


def _reduced(kind: str, x: Node, axis: int, starts: Term, lengths: Term) -> Node:
    # Where whole rows are combined, those fill the vectors.
    chunk = _CHUNK if product(x.shape[axis + 1 :]) == 1 else 1
    counts, (segments,) = (lengths + (chunk - 1)) // chunk, starts.node.shape
    owners = selection.repeated_positions(counts.node, segments)

    def of_owner(values: Term) -> Term:
        return Term(indexing.looked_up(values.node, owners, 0))

    earlier = Term(ordering.scan("sum", counts.node, 0)) - counts
    firsts = of_owner(starts - earlier * chunk) + Term(iota(owners.shape[0])) * chunk
    identity = cast(functions.identity(kind, x.dtype), x.dtype)
    if chunk == 1:
        partials = layers.take(x, firsts.node, axis, clamped=True)
    else:
        is_inside = Term(iota(Expr.of(chunk))) < (of_owner(starts + lengths) - firsts)[:, None]
        elements = is_inside.choose(_chunks(x, axis, firsts.node), identity)
        partials = reductions.reduce(kind, elements.node, -1)
        partials = views.reshaped(partials, shapes.take(x.shape, owners.shape, axis))
    result = views.broadcast_to(identity, shapes.take(x.shape, (segments,), axis))
    return accumulation.accumulate(result, [owners], partials, axis, kind)


def _chunks(x: Node, axis: int, firsts: Node) -> Node:
    """Takes rows from a view of windows, so that each chunk is one load and no gather."""
    rows = views.reshaped(x, x.shape[: axis + 1])
    padded = arranging.pad(rows, [*[(0, 0)] * axis, (0, _CHUNK)])
    shape = (*x.shape[:axis], x.shape[axis] + 1, Expr.of(_CHUNK))
    windows = Node("sliding", (padded,), x.dtype, shape, {"axis": axis, "step": 1, "dilation": 1})
    return layers.take(windows, firsts, axis, clamped=True)
