"""Builds `ufunc.reduceat`.

Segments may have any lengths, and may overlap. The axis is cut into chunks of a few vectors. Each
chunk that a segment meets is reduced under a mask, and those results are combined by index.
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
from qcc.symbolic.dtypes import BOOL, FLOATS, I32, I64, INTEGERS, U8, working_dtype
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
_CHUNK = 64


def reduceat(ufunc: np.ufunc, array: Node, indices: Node, axis: Any = 0, dtype: Any = None) -> Node:
    kind, axis = UFUNCS[ufunc], views.axis_number(axis, len(array.shape))
    if ufunc in (np.logical_or, np.logical_and):
        dtype = BOOL
    elif kind in ("sum", "prod"):
        dtype = reductions.result_dtype(array, dtype)
    x = cast(array, array.dtype if dtype is None else dtypes.as_dtype(dtype))
    starts, ends = _segments(indices, x.shape[axis])
    if x.dtype == BOOL:
        kind = "max" if kind in ("sum", "max") else "min"
    wide = working_dtype(x.dtype) if x.dtype in FLOATS else U8 if x.dtype == BOOL else x.dtype
    return cast(_reduced(kind, cast(x, wide), axis, starts, ends), x.dtype)


def _segments(indices: Node, size: Expr) -> tuple[Term, Term]:
    """Returns their starts and ends. If the next starts no later, a segment has one element."""
    if len(indices.shape) != 1 or (indices.dtype not in INTEGERS and indices.shape != (0,)):
        given = f"{indices.dtype}{shapes.show(indices.shape)}"
        raise InvalidType(f"reduceat: indices must be a vector of integers, got {given}")
    starts = cast(indices, I64)
    message = f"{solver().origin()}reduceat: an index is out of range for an axis of size {size}"
    starts = checks.checked(starts, checks.within(starts, 0, size - 1), message)
    starts = Term(starts).clip(0, dim(size))  # a call may go on for a while after a failed check
    bounds = layers.concat([starts.node, views.reshaped(dim(size), [ONE])], 0)
    ends = Term(slicing.window(bounds, 0, ONE, indices.shape[0]))
    return starts, ends.apply("maximum", starts + 1)


def _reduced(kind: str, x: Node, axis: int, starts: Term, ends: Term) -> Node:
    # Where whole rows are combined, those fill the vectors.
    chunk = _CHUNK if product(x.shape[axis + 1 :]) == 1 else 1
    counts, (segments,) = (ends - 1) // chunk - starts // chunk + 1, starts.node.shape
    owners = selection.repeated_positions(counts.node, segments)

    def of_owner(values: Term) -> Term:
        return Term(indexing.looked_up(values.node, owners, 0))

    earlier = Term(ordering.scan("sum", counts.node, 0)) - counts
    numbers = of_owner(starts // chunk - earlier) + Term(iota(owners.shape[0]))
    identity = cast(functions.identity(kind, x.dtype), x.dtype)
    if chunk == 1:
        partials = layers.take(x, numbers.node, axis, clamped=True)
    else:
        is_inside = _mask(of_owner(starts) - numbers * chunk, of_owner(ends) - numbers * chunk)
        chunks = layers.take(_in_chunks(x, axis), numbers.node, axis, clamped=True)
        partials = reductions.reduce(kind, is_inside.choose(chunks, identity).node, -1)
        partials = views.reshaped(partials, shapes.take(x.shape, owners.shape, axis))
    result = views.broadcast_to(identity, shapes.take(x.shape, (segments,), axis))
    return accumulation.accumulate(result, [owners], partials, axis, kind)


def _mask(starts: Term, ends: Term) -> Term:
    """Returns which elements of each chunk lie between two places, counted from its first."""
    low, high = (bound.clip(0, _CHUNK).astype(I32).apply("keep") for bound in (starts, ends))
    places = Term(iota(Expr.of(_CHUNK))).astype(I32)
    return (low[:, None] <= places) & (places < high[:, None])


def _in_chunks(x: Node, axis: int) -> Node:
    """Splits the last axis that matters. There is always a chunk, to be looked up in."""
    *outer, length = x.shape[: axis + 1]
    count = solver().maximum((length + _CHUNK - 1) // _CHUNK, ONE)
    widths = [*[(0, 0)] * axis, (0, count * _CHUNK - length)]
    padded = arranging.pad(views.reshaped(x, [*outer, length]), widths)
    return views.reshape(padded, [*outer, count, _CHUNK])
