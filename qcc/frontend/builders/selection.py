"""Builds the functions whose results' sizes depend on values: `nonzero`, `unique` and `repeat`.

Each counts first, binds that count as a size, and then scatters positions into place.
"""

from typing import Any

import numpy as np

from qcc.frontend import graph
from qcc.frontend.builders import conform, indexing, layers, ordering, reductions, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.control import as_size
from qcc.frontend.builders.sizes import dim, iota
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import BOOL, F64, I64, INTEGERS
from qcc.symbolic.expr import ONE, ZERO, Expr
from qcc.symbolic.shapes import MAX_ELEMENTS


def _zeros(count: Expr) -> Node:
    return views.broadcast_to(cast(0, I64), [count])


def flatnonzero(a: Node) -> Node:
    """One mask gives one size, however many tensors it picks from."""
    return graph.shared(("flatnonzero", a), lambda: _positions(cast(views.reshape(a, -1), BOOL)))


def _positions(mask: Node) -> Node:
    ends = ordering.scan("sum", mask, 0, I64)
    count = as_size(reductions.reduce("max", _prefixed(cast(0, I64), ends), 0), "a count")
    # The positions that are not picked all go to a spare element, so that no branch is needed.
    places = where(mask, call(np.subtract, ends, 1), dim(count))
    found = indexing.put(_zeros(count + 1), [places], iota(mask.shape[0]))
    return slicing.window(found, 0, ZERO, count)


def _prefixed(first: Node, vector: Node) -> Node:
    return layers.concat([views.reshaped(first, [ONE]), vector], 0)


def nonzero(a: Node) -> tuple[Node, ...]:
    if not a.shape:
        raise InvalidValue("nonzero takes a tensor with at least one axis")
    flat, indices = flatnonzero(a), list[Node]()
    for size in reversed(a.shape[1:]):
        length = dim(solver().maximum(size, ONE))
        indices.append(call(np.remainder, flat, length))
        flat = call(np.floor_divide, flat, length)
    return flat, *reversed(indices)


def argwhere(a: Node) -> Node:
    return layers.concat([views.expand_dims(index, 1) for index in nonzero(a)], 1)


def count_nonzero(a: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    return reductions.total(cast(a, BOOL), axis, I64, keepdims=keepdims)


def unique(
    ar: Node,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Node | tuple[Node, ...]:
    if axis is not None and (len(ar.shape) != 1 or views.axis_number(axis, 1)):
        raise InvalidType("numpy.unique on a traced tensor takes no axis, but that of a vector")
    flat = views.reshape(ar, -1)
    order, (length,) = ordering.argsort(flat), flat.shape
    values = layers.take(flat, order, 0, clamped=True)
    keys = ordering.sort_keys(values) if equal_nan else values
    previous = layers.take(keys, call(np.maximum, iota(length, -ONE), 0), 0, clamped=True)
    starts = apply("or", call(np.not_equal, keys, previous), call(np.equal, iota(length), 0))
    firsts = flatnonzero(starts)
    results = [layers.take(values, firsts, 0, clamped=True)]
    if return_index:
        results.append(layers.take(order, firsts, 0, clamped=True))
    if return_inverse:
        numbers = call(np.subtract, ordering.scan("sum", starts, 0, I64), 1)
        results.append(views.reshaped(indexing.put(_zeros(length), [order], numbers), ar.shape))
    if return_counts:
        bounds = layers.concat([firsts, views.reshaped(dim(length), [ONE])], 0)
        results.append(apply("sub", slicing.window(bounds, 0, ONE, firsts.shape[0]), firsts))
    return tuple(results) if results[1:] else results[0]


def repeated_positions(counts: Node, size: Expr) -> Node:
    """Returns each position along an axis of this size, as often as its count says."""
    why = f"repeats must be one count, or {size} counts that are not negative"
    if counts.dtype not in (*INTEGERS, BOOL) or len(counts.shape) != 1:
        raise InvalidValue(why)
    if conform.equated(size, counts.shape[0], why) != size:
        raise InvalidValue(why)
    wide, zero = cast(counts, I64), cast(0, I64)
    ends, least = ordering.scan("sum", wide, 0), reductions.reduce("min", _prefixed(zero, wide), 0)
    # In floats the sum cannot wrap around to a size that looks right.
    is_huge = call(np.greater, reductions.total(counts, None, F64), float(MAX_ELEMENTS))
    total = where(is_huge, 2**62, reductions.total(wide, None, I64))
    total = as_size(where(call(np.less, least, 0), least, total), "repeats, and their sum,")
    marks = indexing.put(_zeros(total + 1), [ends], cast(1, I64), combine="sum")
    return ordering.scan("sum", slicing.window(marks, 0, ZERO, total), 0)
