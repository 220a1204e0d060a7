"""Builds reductions by index: `ufunc.at`, `bincount`, and the importers' scatters that reduce."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import assignment, conform, indexing, reductions, subscripts, views
from qcc.frontend.builders.arithmetic import apply, call, cast, promote, where
from qcc.frontend.builders.control import as_size
from qcc.frontend.builders.sizes import as_expr
from qcc.frontend.graph import Node, constant, solver
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import dtypes, shapes
from qcc.symbolic.dtypes import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    I64,
    INTEGERS,
    NARROW_FLOATS,
    U8,
    U64,
    DType,
)
from qcc.symbolic.expr import Expr
from qcc.symbolic.shapes import Shape

UFUNCS = {
    np.add: "sum",
    np.subtract: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
}
"""The ufuncs whose `at` can be traced, and their reductions."""


def accumulate(
    data: Node,
    indices: Sequence[Node],
    value: Node,
    axis: int,
    kind: str,
    *,
    round_once: bool = True,
) -> Node:
    """Returns the data, with each value combined into the element that `indexing.pick` would take,
    in the order of the indices. With `round_once`, 16-bit floats accumulate in float32."""
    if round_once and data.dtype in (F16, BF16) and kind in ("sum", "prod"):
        if any(size != 1 for index in indices for size in index.shape):
            wide = accumulate(cast(data, F32, lazily=True), indices, value, axis, kind)
            return cast(wide, data.dtype)
        # One index rounds each element once anyway, so the data needs no copy.
        return indexing.put(data, indices, cast(value, _step_dtype(kind, F32, value)), axis, kind)
    value = cast(value, _step_dtype(kind, data.dtype, value))
    if value.dtype == BOOL:  # a sum is an or, and a product an and
        value, kind = cast(value, U8), "max" if kind in ("sum", "max") else "min"
    return indexing.put(data, indices, value, axis, kind)


def _step_dtype(kind: str, dtype: DType, value: Node) -> DType:
    """Returns the dtype in which an element meets a value. That is NumPy's promotion of the two,
    unless the element's own gives the same bits with no conversions."""
    own = F32 if dtype in NARROW_FLOATS else dtypes.widened(dtype)
    promoted = promote(np.add, [cast(0, own), cast(value, dtypes.widened(value.dtype))])[0].dtype
    wraps_alike = own in INTEGERS and promoted in INTEGERS and kind in ("sum", "prod")
    rounds_alike = own in FLOATS and value.array is not None and _is_exact(value.array, own)
    return own if wraps_alike or rounds_alike else promoted


def _is_exact(array: dtypes.Array, dtype: DType) -> bool:
    return np.array_equal(dtypes.cast(array, dtype), array)


def ufunc_at(ufunc: np.ufunc, picks: subscripts.Picks, value: Node) -> Node:
    """Returns what the view of `picks` holds after `ufunc.at`."""
    if ufunc is np.subtract:
        _, value = promote(ufunc, [picks.view, value])
        value = apply("neg", cast(value, dtypes.widened(value.dtype)))
    value = assignment.fitted(value, picks.shape)
    return accumulate(picks.view, picks.indices, value, picks.axis, UFUNCS[ufunc])


def bincount(x: Node, weights: Node | None = None, minlength: Any = 0) -> Node:
    if len(x.shape) != 1 or x.dtype not in (*INTEGERS, BOOL):
        raise InvalidType(
            f"bincount takes a vector of integers, got {x.dtype}{shapes.show(x.shape)}"
        )
    least = as_expr(minlength, "minlength")
    solver().require(least, f"bincount: minlength must not be negative, and is {least}")
    value = cast(1, I64) if weights is None else _checked_weights(weights, x.shape)
    # The cap keeps a uint64 from turning negative, and the largest int64 from wrapping below.
    bins = cast(call(np.minimum, x, 2**62) if x.dtype in (I64, U64) else x, I64)
    zeros = views.broadcast_to(cast(0, value.dtype), [solver().maximum(_bin_count(bins), least)])
    return indexing.put(zeros, [bins], value, 0, "sum")


def _checked_weights(weights: Node, shape: Shape) -> Node:
    why = (
        f"bincount: weights must have shape {shapes.show(shape)}, got {shapes.show(weights.shape)}"
    )
    if len(weights.shape) == 1:
        weights = conform.to_shape(weights, shape, why)
    if weights.shape != shape:
        raise InvalidValue(why)
    return cast(weights, F64)


def _bin_count(bins: Node) -> Expr:
    """Returns the largest element plus 1. A negative element takes its place, and is refused."""
    lowest, highest = (reductions.reduce(kind, bins, 0, empty=1) for kind in ("min", "max"))
    count = call(np.maximum, call(np.add, highest, 1), 0)
    count = where(call(np.less, lowest, 0), lowest, count)
    if bins.array is not None:
        count = constant(eager.compute(count))
    return as_size(count, "the elements of bincount, and its length,")
