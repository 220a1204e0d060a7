"""Builds NumPy's ways to join, cut, pad, repeat and shift tensors, from views and `concat`."""

from collections.abc import Sequence
from itertools import cycle, pairwise
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import conform, control, indexing, layers, selection, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast
from qcc.frontend.builders.sizes import as_expr, as_integer, checked_shape, dim, iota
from qcc.frontend.builders.views import as_list, is_sequence
from qcc.frontend.graph import Node, constant, solver
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BOOL, INTEGERS
from qcc.symbolic.expr import ONE, ZERO, Expr

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _with_rank(x: Node, rank: int) -> Node:
    return views.reshaped(x, (*[ONE] * (rank - len(x.shape)), *x.shape))


def _part(x: Node, axis: int, start: Any, stop: Any) -> Node:
    return slicing.index(x, (*[slice(None)] * axis, slice(start, stop)))


def _resized(x: Node, axis: int, size: Expr) -> shapes.Shape:
    return shapes.take(x.shape, (size,), axis)


def stack(arrays: Sequence[Node], axis: Any = 0) -> Node:
    if len({len(x.shape) for x in arrays}) > 1:
        listed = " and ".join(shapes.show(x.shape) for x in arrays)
        raise InvalidValue(f"stack takes tensors of one shape, got {listed}")
    return layers.concat([views.expand_dims(x, axis) for x in arrays], axis)


def hstack(tup: Sequence[Node]) -> Node:
    return layers.concat([_with_rank(x, 1) for x in tup], int(len(tup[0].shape) > 1))


def vstack(tup: Sequence[Node]) -> Node:
    return layers.concat([_with_rank(x, 2) for x in tup], 0)


def split(ary: Node, indices_or_sections: Any, axis: Any = 0) -> list[Node]:
    axis = views.axis_number(axis, len(ary.shape))
    if is_sequence(indices_or_sections):
        return [_part(ary, axis, *ends) for ends in pairwise([None, *indices_or_sections, None])]
    count = as_integer(indices_or_sections, "the count of sections")
    why = f"an axis of size {ary.shape[axis]} does not split into {count} equal sections"
    if count < 1:
        raise InvalidValue(why)
    length = ary.shape[axis] // count
    solver().require(length * count - ary.shape[axis], why)
    return [slicing.window(ary, axis, length * number, length) for number in range(count)]


def pad(array: Node, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Node:
    if mode not in _PAD_MODES:
        raise InvalidValue(f"pad: mode must be one of {', '.join(_PAD_MODES)}, got {mode!r}")
    widths = _pairs(pad_width, len(array.shape), "pad_width")
    values = _pairs(constant_values, len(array.shape), "constant_values")
    for axis, pair in enumerate(widths):
        before, after = checked_shape(tuple(as_expr(width, "a pad's width") for width in pair))
        if before == 0 and after == 0:
            continue
        if mode == "constant":
            array = _bordered(array, axis, (before, after), values[axis])
        else:
            array = _extended(array, axis, before, after, mode)
    return array


def _pairs(value: Any, rank: int, name: str) -> list[list[Any]]:
    """Broadcasts a number, a pair or a list of pairs to a pair for each axis."""
    rows = list(map(as_list, value)) if any(map(is_sequence, as_list(value))) else [as_list(value)]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise InvalidValue(f"pad: {name} must be a number, a pair, or {rank} pairs")
    return [[row[0], row[-1]] for row in (rows if len(rows) == rank else rows * rank)]


def _bordered(x: Node, axis: int, widths: Sequence[Expr], values: Sequence[Any]) -> Node:
    before, after = (
        [views.broadcast_to(cast(value, x.dtype), _resized(x, axis, width))] * (width != 0)
        for width, value in zip(widths, values, strict=True)
    )
    return layers.concat([*before, x, *after], axis)


def _extended(x: Node, axis: int, before: Expr, after: Expr, mode: str) -> Node:
    size = x.shape[axis]
    why = f"pad: mode {mode!r} cannot extend an empty axis"
    solver().require(size - solver().minimum(before + after, ONE), why)
    places = iota(before + size + after, -before)
    if mode == "edge":
        places = call(np.minimum, call(np.maximum, places, 0), dim(size - 1))
    elif mode == "wrap":
        places = call(np.remainder, places, dim(size))
    else:  # a period goes there and back, and "symmetric" repeats the element at each turn
        repeats = int(mode == "symmetric")
        period = 2 * (size - 1 + repeats)
        places = call(np.remainder, places, dim(period))
        places = call(np.minimum, places, apply("sub", dim(period - repeats), places))
    return layers.take(x, places, axis)


def _repeated(x: Node, axis: int, count: Expr, whole: bool) -> Node:
    """Repeats the `whole` axis, or each of its elements."""
    if count == 1:
        return x
    single = views.expand_dims(x, new := axis if whole else axis + 1)
    copies = views.broadcast_to(single, _resized(single, new, count))
    return views.reshaped(copies, _resized(x, axis, x.shape[axis] * copies.shape[new]))


def tile(A: Node, reps: Any) -> Node:
    counts = [as_expr(count, "each of reps") for count in as_list(reps)]
    result = _with_rank(A, len(counts))
    for axis, count in enumerate(counts, len(result.shape) - len(counts)):
        result = _repeated(result, axis, count, whole=True)
    return result


def repeat(a: Node, repeats: Any, axis: Any = None) -> Node:
    if axis is None:
        a, axis = views.reshape(a, -1), 0
    axis = views.axis_number(axis, len(a.shape))
    if isinstance(repeats, Node) and eager.value_of(repeats) is None:
        if repeats.shape in ((), (ONE,)):
            count = control.as_size(views.reshaped(repeats, []), "repeats")
            return _repeated(a, axis, count, whole=False)
        return layers.take(a, selection.repeated_positions(repeats, a.shape[axis]), axis, True)
    repeats = eager.value_of(repeats) if isinstance(repeats, Node) else repeats
    if len(counts := as_list(repeats)) == 1:
        return _repeated(a, axis, as_expr(counts[0], "repeats"), whole=False)
    given, size = constant(counts), a.shape[axis]
    why = f"repeats must be one count, or {size} counts that are not negative"
    if given.dtype not in INTEGERS or len(given.shape) != 1 or min(counts) < 0:
        raise InvalidValue(why)
    if conform.equated(size, given.shape[0], why) != size:
        raise InvalidValue(why)
    return layers.take(a, constant(np.repeat(np.arange(len(counts)), list(map(int, counts)))), axis)


def roll(a: Node, shift: Any, axis: Any = None) -> Node:
    if axis is None:
        return views.reshaped(roll(views.reshape(a, -1), shift, 0), a.shape)
    shifts, axes = as_list(shift), as_list(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise InvalidValue(f"roll: {len(shifts)} shifts do not match {len(axes)} axes")
    for distance, number in zip(cycle(shifts), axes * len(shifts) if len(axes) == 1 else axes):
        a = _rolled(a, views.axis_number(number, len(a.shape)), as_expr(distance, "a shift"))
    return a


def _rolled(x: Node, axis: int, shift: Expr) -> Node:
    known, size = solver(), x.shape[axis]
    period = known.maximum(size, ONE)
    moved = shift - period * known.floor_divide(shift, period)
    parts = (
        slicing.window(x, axis, size - moved, moved),
        slicing.window(x, axis, ZERO, size - moved),
    )
    return conform.respelled(layers.concat(parts, axis), x.shape)


def diff(
    a: Node, n: Any = 1, axis: Any = -1, prepend: Node | None = None, append: Node | None = None
) -> Node:
    axis, order = views.axis_number(axis, len(a.shape)), as_integer(n, "the order of diff")
    if order < 0:
        raise InvalidValue(f"the order of diff cannot be negative, got {order}")
    parts = [part for part in (prepend, a, append) if part is not None]
    if order and parts[1:]:
        edge = _resized(a, axis, ONE)
        a = layers.concat([p if p.shape else views.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(order):
        later = _part(a, axis, 1, None)
        earlier = slicing.window(a, axis, ZERO, later.shape[axis])
        a = call(np.not_equal if a.dtype == BOOL else np.subtract, later, earlier)
    return a


def triangle(compare: np.ufunc, m: Node, k: Any = 0) -> Node:
    """Keeps the elements whose column minus row compares so with k."""
    if not m.shape:
        raise InvalidValue("a tensor of rank 0 has no triangle")
    shape = m.shape if m.shape[1:] else m.shape * 2  # NumPy repeats a vector in each row
    diagonal = apply("sub", indexing.positions(shape, -1), indexing.positions(shape, -2))
    kept = call(compare, diagonal, k if isinstance(k, Node) else dim(as_expr(k, "k")))
    return apply("select", kept, m, constant(np.zeros((), m.dtype)))
