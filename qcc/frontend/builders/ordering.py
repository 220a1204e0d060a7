"""Builds scans, sorts and `top_k`."""

from collections.abc import Callable
from math import isqrt
from typing import Any

import numpy as np

from qcc.frontend.builders import float_keys, layers, reductions, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.sizes import as_expr, dim, iota
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import BOOL, FLOATS, I8, I64, working_dtype
from qcc.symbolic.expr import ONE, ZERO, Expr, product

_GROUP = 256
"""`top_k` looks at groups of so many elements, along an axis of a run-time size."""
_SMALLEST_GROUP = 8


def _along(a: Node, axis: Any, name: str) -> tuple[Node, int]:
    if a.location:
        raise InvalidType(f"{name} does not work on tiles")
    return (views.reshape(a, -1), 0) if axis is None else (a, views.axis_number(axis, len(a.shape)))


def scan(kind: str, a: Node, axis: Any = None, dtype: Any = None) -> Node:
    """Goes from first to last in the result's dtype, and so gives NumPy's bits."""
    a, axis = _along(a, axis, f"cum{kind}")
    a = cast(a, reductions.result_dtype(a, dtype))
    return Node("scan", (a,), a.dtype, a.shape, {"kind": kind, "axis": axis})


def sort_keys(x: Node) -> Node:
    """Returns integers that are ordered as the elements are. NaNs are last, and zeros are equal."""
    if (x := cast(x, dtypes.widened(x.dtype))).dtype not in FLOATS:
        return cast(x, I8) if x.dtype == BOOL else x
    x = cast(x, working_dtype(x.dtype))
    bits = views.view(x, dtypes.signed_like(x.dtype))
    highest = dtypes.integer_range(bits.dtype)[1]
    magnitude = call(np.bitwise_and, bits, highest)
    signed = where(call(np.less, bits, 0), apply("neg", magnitude), magnitude)
    return where(call(np.isnan, x), highest, signed)


def _descending(x: Node) -> Node:
    return call(np.invert, sort_keys(x))


def _order(keys: Node) -> Node:
    return Node("argsort", (keys,), I64, keys.shape)


def _picked(x: Node, places: Node) -> Node:
    """Takes from each row the elements at places that are known to be in range."""
    *outer, length = x.shape
    rows = views.reshaped(iota(product(outer), ZERO, length), [*outer, ONE])
    return layers.take(views.reshaped(x, [product(x.shape)]), apply("add", rows, places), 0, True)


def _check_options(kind: Any, order: Any) -> None:
    if order is not None or kind not in (None, "quicksort", "mergesort", "heapsort", "stable"):
        raise InvalidValue(
            "a sort takes no order, and only NumPy's kinds, which are all stable here"
        )


def argsort(
    a: Node, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Node:
    _check_options(kind, order)
    a, axis = _along(a, axis, "argsort")
    return views.swap_axes(_order(sort_keys(views.swap_axes(a, axis, -1))), axis, -1)


def sort(
    a: Node, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Node:
    _check_options(kind, order)
    a, axis = _along(a, axis, "sort")
    rows = views.swap_axes(a, axis, -1)
    if rows.dtype in FLOATS and (stable or kind in ("stable", "mergesort")):  # NaNs' bits too
        return views.swap_axes(_picked(rows, _order(sort_keys(rows))), axis, -1)
    keys = float_keys.encoded(rows) if rows.dtype in FLOATS else sort_keys(rows)
    keys = Node("sort", (keys,), keys.dtype, keys.shape)
    values = float_keys.decoded(keys) if rows.dtype in FLOATS else keys
    return views.swap_axes(cast(values, a.dtype), axis, -1)


def top_k(x: Node, k: Any, axis: Any = -1, largest: bool = True) -> tuple[Node, Node]:
    x, axis = _along(x, axis, "top_k")
    count, rows = as_expr(k, "k"), views.swap_axes(x, axis, -1)
    why = f"top_k: k must be from 0 to the size of the axis, {rows.shape[-1]}, and is {count}"
    for margin in count, rows.shape[-1] - count:
        solver().require(margin, why)
    places = _lowest(rows, count, _descending if largest else sort_keys)
    return views.swap_axes(_picked(rows, places), axis, -1), views.swap_axes(places, axis, -1)


def _first(x: Node, count: Expr) -> Node:
    return slicing.window(x, len(x.shape) - 1, ZERO, count)


def _lowest(x: Node, count: Expr, key: Callable[[Node], Node]) -> Node:
    """Returns the places of the lowest keys of each row. Cut into groups, a row has them all in the
    `count` groups with the lowest minima, so only those minima and those groups are sorted."""
    known, (*outer, length), keys = solver(), x.shape, key(x)
    if length.constant is not None and count.constant is not None:
        size = Expr.of(isqrt(length.constant // max(count.constant, 1)))
        if size.offset < _SMALLEST_GROUP:
            return _first(_order(keys), count)
    else:
        size = known.maximum(
            known.minimum(length // (known.maximum(count, ONE) * 16), Expr.of(_GROUP)), ONE
        )
    # The last few elements, which fill no group, are candidates in any case.
    groups, last = length // size, len(outer)
    grouped = views.reshaped(_first(keys, groups * size), [*outer, groups, size])
    minima = reductions.reduce("min", grouped, -1, empty=1)
    best = sort(_first(_order(minima), count))  # so that the candidates are in their own order
    inner = apply("add", call(np.multiply, views.expand_dims(best, -1), dim(size)), iota(size))
    rest = views.broadcast_to(iota(length % size, groups * size), [*outer, length % size])
    candidates = layers.concat([views.reshaped(inner, [*outer, count * size]), rest], last)
    return _picked(candidates, _first(_order(key(_picked(x, candidates))), count))
