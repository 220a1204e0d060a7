"""Builds reductions by index: `ufunc.at`, `bincount`, and the importers' scatters that reduce."""

from collections.abc import Sequence

import numpy as np

from qcc.frontend.builders import assignment, indexing, subscripts
from qcc.frontend.builders.arithmetic import apply, cast, promote
from qcc.frontend.graph import Node
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import BF16, BOOL, F16, F32, FLOATS, INTEGERS, NARROW_FLOATS, U8, DType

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
