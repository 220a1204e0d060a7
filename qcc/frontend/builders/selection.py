"""Builds the functions whose results' sizes depend on values: `nonzero`, `unique` and `repeat`.

Each counts first, binds that count as a size, and then scatters positions into place.
"""

from typing import Any

import numpy as np

from qcc.frontend import graph
from qcc.frontend.builders import conform, indexing, layers, ordering, reductions, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.control import Loop, as_size
from qcc.frontend.builders.sizes import dim, iota, unfolded_iota
from qcc.frontend.graph import Node
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import BOOL, F64, I64, INTEGERS
from qcc.symbolic.expr import ONE, ZERO, Expr, product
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
    found = indexing.put(_zeros(count + 1), [places], unfolded_iota(mask.shape[0]), clamped=True)
    return slicing.window(found, 0, ZERO, count)


def _prefixed(first: Node, vector: Node) -> Node:
    return layers.concat([views.reshaped(first, [ONE]), vector], 0)


def nonzero(a: Node) -> tuple[Node, ...]:
    if not a.shape:
        raise InvalidValue("nonzero takes a tensor with at least one axis")
    return indexing.unmerged(flatnonzero(a), a.shape)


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
    x, number = (views.reshape(ar, -1), 0) if axis is None else (ar, axis)
    values, firsts, inverse, counts = distinct(x, number, equal_nan and len(x.shape) == 1)
    inverse = views.reshaped(inverse, ar.shape) if axis is None else inverse
    others = [firsts] * return_index + [inverse] * return_inverse + [counts] * return_counts
    return (values, *others) if others else values


def distinct(x: Node, axis: Any, equal_nan: bool = True) -> tuple[Node, Node, Node, Node]:
    """Returns the distinct slices along an axis in order, where each first occurs, which of them
    each slice is, and how often each occurs."""
    moved = views.move_axis(x, axis, 0)
    rows = views.reshaped(moved, [length := moved.shape[0], product(moved.shape[1:])])
    order = _lexical_order(rows)
    keys = layers.take(ordering.sort_keys(rows) if equal_nan else rows, order, 0, clamped=True)
    previous = layers.take(keys, call(np.maximum, iota(length, -ONE), 0), 0, clamped=True)
    differs = cast(count_nonzero(call(np.not_equal, keys, previous), 1), BOOL)
    starts = flatnonzero(is_first := apply("or", differs, call(np.equal, iota(length), 0)))
    firsts = layers.take(order, starts, 0, clamped=True)
    numbers = call(np.subtract, ordering.scan("sum", is_first, 0, I64), 1)
    bounds = layers.concat([starts, views.reshaped(dim(length), [ONE])], 0)
    counts = apply("sub", slicing.window(bounds, 0, ONE, starts.shape[0]), starts)
    inverse = indexing.put(_zeros(length), [order], numbers)
    return layers.take(x, firsts, axis, clamped=True), firsts, inverse, counts


def _lexical_order(rows: Node) -> Node:
    """Sorts by each column in turn, from the last, since the sort is stable."""
    length, width = rows.shape
    if width == 1:
        return ordering.argsort(views.reshaped(rows, [length]))
    loop = Loop(width)
    order = loop.carried(iota(length))
    with loop.tracing():
        column = loop.row(views.transpose(rows), width - 1 - loop.index)
        moves = ordering.argsort(layers.take(column, order, 0, clamped=True))
        loop.results = [layers.take(order, moves, 0, clamped=True)]
    return loop.finish()[0]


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
