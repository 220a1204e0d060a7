"""Builds `searchsorted` as a branchless binary search, and `interp` on top of it."""

from typing import Any

import numpy as np

from qcc.frontend.builders import conform, layers, ordering, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast, promote, where
from qcc.frontend.builders.control import Loop
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import F64, FLOATS, I64
from qcc.symbolic.expr import ONE, ZERO, total

_STEPS_PER_TRIP = 4
"""Each trip is a pass over the values. More steps in one would leave fewer loads in flight."""


def searchsorted(a: Node, v: Node, side: Any = "left", sorter: Node | None = None) -> Node:
    if side not in ("left", "right"):
        raise InvalidValue(f"searchsorted: side must be 'left' or 'right', got {side!r}")
    if len(a.shape) != 1:
        raise InvalidValue(f"searchsorted searches a vector, got shape {shapes.show(a.shape)}")
    if sorter is not None:
        a = layers.take(a, _as_long_as(sorter, a, "searchsorted: sorter"), 0)
    (length,), first = a.shape, views.broadcast_to(cast(0, I64), v.shape)
    if length.constant is not None and length.constant.bit_length() <= 2 * _STEPS_PER_TRIP:
        for step in range(length.constant.bit_length()):
            first = _bisected(a, v, side, first, cast(step, I64))
        return first
    # The count of trips is a logarithm, which an index expression can only spell out.
    bits = range(0, shapes.MAX_ELEMENTS.bit_length(), _STEPS_PER_TRIP)
    loop = Loop(total(solver().minimum(length // 2**bit, ONE) for bit in bits))
    first = loop.carried(first)
    with loop.tracing():
        for step in range(_STEPS_PER_TRIP):
            first = _bisected(a, v, side, first, dim(loop.index * _STEPS_PER_TRIP + step))
        loop.results = [first]
    return loop.finish()[0]


def _bisected(table: Node, values: Node, side: str, first: Node, step: Node) -> Node:
    """Halves the `(length >> step) + 1` candidates from `first` on. A single one stays."""
    half = (Term(call(np.right_shift, dim(table.shape[0]), step)) + 1).apply("shr", 1)
    middle = Term(first) + half
    element = layers.take(table, (middle - 1).node, 0, clamped=True)
    return where(_precedes(element, values, side), middle.node, first)


def _precedes(element: Node, value: Node, side: str) -> Node:
    """Compares in the order of a sort, where NaN is last."""
    element, value = promote(np.maximum, [element, value])
    is_before = call(np.less if side == "left" else np.less_equal, element, value)
    if value.dtype not in FLOATS:
        return is_before
    is_before_nan = call(np.isnan, value)
    if side == "left":
        is_before_nan = apply("and", is_before_nan, apply("eq", element, element))
    return apply("or", is_before, is_before_nan)


def _as_long_as(vector: Node, other: Node, name: str) -> Node:
    why = f"{name} must have shape {shapes.show(other.shape)}, got {shapes.show(vector.shape)}"
    if len(vector.shape) != 1:
        raise InvalidValue(why)
    return conform.ending_in(vector, other.shape, why)


def interp(
    x: Node, xp: Node, fp: Node, left: Node | None = None, right: Node | None = None,
    period: Any = None,
) -> Node:  # fmt: skip
    if len(xp.shape) != 1:
        raise InvalidValue(f"interp: xp must be a vector, got shape {shapes.show(xp.shape)}")
    solver().require(xp.shape[0] - 1, "interp: xp is empty")
    x, xp, fp = (cast(node, F64) for node in (x, xp, _as_long_as(fp, xp, "interp: fp")))
    if period is not None:
        x, xp, fp = _periodic(x, xp, fp, period)
        left = right = None
    below, above = (
        slicing.index(fp, end) if given is None else cast(views.reshape(given, ()), F64)
        for given, end in ((left, 0), (right, -1))
    )
    inside = where(call(np.less, x, slicing.index(xp, 0)), below, _piecewise_linear(x, xp, fp))
    return where(call(np.greater, x, slicing.index(xp, -1)), above, inside)


def _periodic(x: Node, xp: Node, fp: Node, period: Any) -> tuple[Node, Node, Node]:
    """Brings all points into one period, and adds a sample from each of its neighbours."""
    if not isinstance(period, int | float | np.number) or period == 0:
        raise InvalidValue(f"interp: period must be a plain number other than 0, got {period!r}")
    length = abs(float(period))
    x, xp = (call(np.remainder, node, length) for node in (x, xp))
    order = ordering.argsort(xp)
    xp, fp = (layers.take(node, order, 0, clamped=True) for node in (xp, fp))

    def extended(samples: Node, shift: float) -> Node:
        first, last = (Term(slicing.window(samples, 0, at, ONE)) for at in (ZERO, xp.shape[0] - 1))
        return layers.concat([(last - shift).node, samples, (first + shift).node], 0)

    return x, extended(xp, length), extended(fp, 0)


def _piecewise_linear(points: Node, xp: Node, fp: Node) -> Node:
    """Follows NumPy where samples are infinite: it tries the line from each end in turn."""
    after = searchsorted(xp, points, "right")
    places = call(np.maximum, call(np.subtract, after, 1), 0), after
    x0, x1, y0, y1 = (Term(layers.take(t, at, 0, clamped=True)) for t in (xp, fp) for at in places)
    x, slope = Term(points), (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    y = y.apply("ne", y).choose(slope * (x - x1) + y1, y)
    is_flat = y.apply("ne", y) & y0.apply("eq", y1)
    y = (is_flat | x.apply("eq", x0)).choose(y0, y)
    has_interval = Term(dim(xp.shape[0])) > 1
    return (x.apply("ne", x) & has_interval).choose(x, y).node
