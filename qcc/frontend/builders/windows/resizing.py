"""Builds resizing, an axis at a time, as weighted lookups around each result's place in the source.

A place counts in elements of the source, so 1.5 is halfway between its second and third.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from numbers import Real
from typing import Any

import numpy as np

from qcc.frontend.builders import layers, reductions, views
from qcc.frontend.builders.arithmetic import apply, call, cast, clip, where
from qcc.frontend.builders.scaled_sizes import scaled
from qcc.frontend.builders.sizes import as_expr, checked_shape, dim, iota
from qcc.frontend.builders.windows import geometry
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import F64, FLOATS, I64, working_dtype
from qcc.symbolic.expr import ONE, Expr

MODES = {"nearest": 0, "linear": 1, "cubic": 2}
"""Each mode's radius: how many elements it weighs on either side of a place."""


@dataclass(frozen=True)
class Filter:
    radius: int
    cubic: float = -0.75
    """The parameter of Keys' cubic, which is its slope at 1."""
    inside_only: bool = False
    """Whether the places beyond an edge have no weight. Otherwise they repeat the edge."""

    def weight(self, distance: Node) -> Node:
        d, a = apply("abs", distance), self.cubic
        if self.radius == 1:
            return call(np.maximum, call(np.subtract, 1, d), 0)
        near, far = _polynomial(d, a + 2, -a - 3, 0, 1), _polynomial(d, a, -5 * a, 8 * a, -4 * a)
        return where(call(np.less_equal, d, 1), near, where(call(np.less, d, 2), far, 0))


def _polynomial(x: Node, *coefficients: float) -> Node:
    total = cast(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = call(np.add, apply("mul", total, x), coefficient)
    return total


def nearest(x: Node, axis: int, places: Node) -> Node:
    """Looks up whole places. One beyond an edge gives the edge."""
    length, count = x.shape[axis], places.shape[0]
    solver().require(length - solver().minimum(count, ONE), "an empty axis cannot be resized")
    inside = clip(cast(places, I64), 0, dim(length - 1))
    return layers.take(x, inside, axis, clamped=True)


def interpolated(x: Node, axis: int, places: Node, filter_: Filter) -> Node:
    below, radius = apply("floor", places), filter_.radius
    taps = [call(np.add, below, offset) for offset in range(1 - radius, 1 + radius)]
    weights = [_weight(x.shape[axis], tap, apply("sub", places, tap), filter_) for tap in taps]
    if filter_.inside_only:
        weights = [apply("div", w, reduce(partial(apply, "add"), weights)) for w in weights]
    terms = (_weighted(x, axis, tap, weight) for tap, weight in zip(taps, weights, strict=True))
    return reduce(partial(apply, "add"), terms)


def antialiased(x: Node, axis: int, places: Node, filter_: Filter, step: Node) -> Node:
    """Interpolates by a filter that is widened by the step between places, if that is above 1."""
    known, (count,), length = solver(), places.shape, x.shape[axis]
    reach = known.ceil_divide(length * filter_.radius, known.maximum(count, ONE))
    reach = known.maximum(reach, Expr.of(filter_.radius))
    column = views.expand_dims(places, 1)
    taps = apply("add", apply("floor", column), cast(iota(2 * reach, 1 - reach), places.dtype))
    distances = apply("div", apply("sub", column, taps), call(np.maximum, step, 1))
    weights = _weight(length, taps, distances, filter_)
    weights = apply("div", weights, reductions.total(weights, 1, keepdims=True))
    return reductions.total(_weighted(x, axis, taps, weights), axis + 1)


def _weight(length: Expr, tap: Node, distance: Node, filter_: Filter) -> Node:
    weight = filter_.weight(distance)
    if not filter_.inside_only:
        return weight
    before_end = apply("lt", tap, cast(dim(length), tap.dtype))
    return where(apply("and", call(np.greater_equal, tap, 0), before_end), weight, 0)


def _weighted(x: Node, axis: int, taps: Node, weights: Node) -> Node:
    weights = views.reshaped(weights, [*weights.shape, *[ONE] * len(x.shape[axis + 1 :])])
    return apply("mul", nearest(x, axis, taps), cast(weights, x.dtype))


def resize(x: Node, size: Any, scale: Any, mode: Any, align_corners: bool, antialias: bool) -> Node:
    """Follows PyTorch's `interpolate`."""
    if not isinstance(mode, str) or mode not in MODES:
        raise InvalidValue(f"resize: mode must be one of {', '.join(MODES)}, got {mode!r}")
    return resized(x, _targets(x, size, scale), mode, align_corners, antialias)


def resized(
    x: Node,
    targets: Sequence[tuple[Expr, float | None]],
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> Node:
    if mode == "nearest" and (align_corners or antialias):
        raise InvalidValue("resize: align_corners and antialias go with linear and cubic")
    if align_corners and antialias:
        raise InvalidValue("resize: align_corners and antialias do not go together")
    if mode != "nearest" and x.dtype not in FLOATS:
        raise InvalidType(f"resize: mode {mode!r} takes floats, got {x.dtype}")
    wide = working_dtype(x.dtype)
    result = x if mode == "nearest" else cast(x, wide)
    filter_ = Filter(MODES[mode], -0.5 if antialias else -0.75, antialias)
    for axis, (count, factor) in enumerate(targets, geometry.FIRST_SPATIAL):
        ends = (
            n - align_corners for n in (x.shape[axis], solver().maximum(count, ONE + align_corners))
        )
        step = apply("div", *(cast(dim(n), wide) for n in ends))
        step = cast(1 / factor, wide) if factor and not align_corners else step
        if mode != "cubic" or antialias:  # PyTorch copies an axis that keeps its length
            step = where(call(np.equal, dim(count), dim(x.shape[axis])), 1, step)
        numbers = cast(iota(count), wide)
        places = apply("mul", numbers, step)
        if mode == "nearest":
            result = nearest(result, axis, places)
            continue
        if not align_corners:
            places = call(np.subtract, apply("mul", call(np.add, numbers, 0.5), step), 0.5)
        build = partial(antialiased, step=step) if antialias else interpolated
        result = build(result, axis, places, filter_)
    return cast(result, x.dtype)


def _targets(x: Node, size: Any, scale: Any) -> list[tuple[Expr, float | None]]:
    """Returns each spatial axis's new size, and its scale if that is what was given."""
    rank, given = geometry.spatial_rank(x, "resize"), size if scale is None else scale
    items = list(given) if isinstance(given, tuple | list) else [given] * rank
    if (size is None) == (scale is None) or len(items) != rank:
        raise InvalidValue(f"resize takes either a size or a scale: one number, or {rank}")
    if scale is None:
        return [(count, None) for count in checked_shape(tuple(map(as_expr, items)))]
    if not all(isinstance(item, Real) for item in items):
        raise InvalidType(f"resize: a scale must be a number, got {scale!r}")
    pairs = zip(x.shape[geometry.FIRST_SPATIAL :], map(float, items), strict=True)
    return [(scaled(length, factor, F64), factor) for length, factor in pairs]
