"""Builds what object detectors do with boxes: suppression, and pooling from regions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qcc.frontend.builders import indexing, layers, ordering, reductions, selection, slicing, views
from qcc.frontend.builders.arithmetic import call, cast
from qcc.frontend.builders.control import Loop, as_size
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.sizes import dim, iota
from qcc.frontend.graph import Node, solver
from qcc.symbolic.dtypes import I64
from qcc.symbolic.expr import ONE, Expr, product


class Interval(NamedTuple):
    low: Term
    high: Term

    def at(self, places: Node) -> "Interval":
        return Interval(*(_taken(end, places) for end in self))


Box = Sequence[Interval]
"""One interval for each axis."""


def _taken(values: Term, places: Node) -> Term:
    return Term(indexing.looked_up(views.reshape(values.node, -1), places, 0))


def _area(box: Box) -> Term:
    return (box[0].high - box[0].low) * (box[1].high - box[1].low)


def _overlaps(first: Box, second: Box, threshold: Node) -> Term:
    """Whether the intersection over the union is above the threshold."""
    common = [
        Interval(a.low.apply("maximum", b.low), a.high.apply("minimum", b.high))
        for a, b in zip(first, second, strict=True)
    ]
    meet, area = (common[0].high > common[0].low) & (common[1].high > common[1].low), _area(common)
    return meet & (area / (_area(first) + _area(second) - area) > threshold)


def suppressed(
    boxes: Box, scores: Node, is_candidate: Node, most: Node, threshold: Node
) -> list[Node]:
    """Returns the batch, the class and the number of each box that non-maximum suppression keeps.
    Scores are (batch, classes, boxes). Each trip keeps the best that is left of every class."""
    batch, classes, count = scores.shape
    per_row, per_image = (dim(solver().maximum(size, ONE)) for size in (count, classes))
    places = selection.flatnonzero(is_candidate)
    order = ordering.argsort((-_taken(Term(scores), places)).node)
    places = _taken(Term(places), order)
    rows, numbers = places // per_row, places % per_row
    own = [side.at((rows // per_image * per_row + numbers).node) for side in boxes]
    (total,) = places.node.shape
    loop, ranks = Loop(None, has_flag=True), Term(iota(total))
    nobody, starts = views.broadcast_to(cast(0, np.dtype(bool)), [total]), (Term(most) > 0).node
    _, is_gone, is_kept = (Term(loop.carried(x)) for x in (starts, nobody, nobody))
    with loop.tracing():
        none = views.broadcast_to(dim(total), [batch * classes])
        left = is_gone.choose(dim(total), ranks).node
        firsts = indexing.put(none, [rows.node], left, combine="min", clamped=True)
        best = _taken(Term(firsts), rows.node)
        is_best = Term(call(np.equal, best.node, ranks.node))
        is_gone |= is_best | _overlaps([side.at(best.node) for side in own], own, threshold)
        remain = Term(reductions.total((~is_gone).node, None, I64)) > 0
        goes_on = remain & (Term(dim(loop.index + 1)) < most)
        loop.results = [goes_on.node, is_gone.node, (is_kept | is_best).node]
    kept = selection.flatnonzero(loop.finish()[2])
    kept = _taken(Term(kept), ordering.argsort(_taken(rows, kept).node)).node
    return [_taken(x, kept).node for x in (rows // per_image, rows % per_image, numbers)]


def _taps(region: Interval, bins: int, samples: Expr, length: Expr) -> tuple[Term, Term]:
    """Returns the places and the weights of linear interpolation along one axis, as (regions, bins,
    taps). A sample within 1 of the image takes its edge, and one beyond that is 0."""
    dtype = region.low.node.dtype
    size = ((region.high - region.low) / bins)[:, None, None]
    start = region.low[:, None, None] + Term(iota(Expr.of(bins))).astype(dtype)[:, None] * size
    within = (Term(iota(samples)).astype(dtype) + 0.5) * size / cast(dim(samples), dtype)
    at, last = start + within, Term(dim(length - 1))
    is_inside = (at >= -1) & (at <= (last + 1).astype(dtype))
    at = is_inside.choose(at.clip(0, last.astype(dtype)), 0)
    below = at.apply("floor")
    places = below.astype(I64), (below.astype(I64) + 1).apply("minimum", last)
    weights = (is_inside.choose(part, 0) for part in (1 - (at - below), at - below))
    return _joined(places), _joined(list(weights))


def _joined(parts: Sequence[Term]) -> Term:
    return Term(layers.concat([part.node for part in parts], -1))


def _pooled(
    x: Node, images: Node, regions: Box, bins: Sequence[int], samples: Sequence[Expr], kind: str
) -> Node:
    """Takes and gives channels last."""
    (rows, down), (columns, across) = map(_taps, regions, bins, samples, x.shape[1:3])
    by_row, by_column = (slice(None), slice(None), None, slice(None), None), (slice(None), None)
    by_column = *by_column, slice(None), None, slice(None)
    lines = Term(images)[:, None, None] * dim(x.shape[1]) + rows
    places = lines[by_row] * dim(x.shape[2]) + columns[by_column]
    pixels = views.reshaped(x, [product(x.shape[:3]), x.shape[3]])
    values = Term(layers.take(pixels, places.node, 0, clamped=True))
    values *= (down[by_row] * across[by_column])[..., None]
    count = Term(dim(product(samples)))
    if kind == "max":
        return (count > 0).choose(reductions.extreme("max", values.node, (3, 4), empty=1), 0).node
    total = Term(reductions.reduce("sum", values.node, (3, 4)))
    return (total / count.apply("maximum", 1).astype(x.dtype)).node


def aligned_regions(
    x: Node, images: Node, regions: Box, bins: Sequence[int], samples: int, kind: str
) -> Node:
    """Pools each region of an image into bins. With 0 samples, a bin has one for each pixel."""
    x = views.move_axis(x, 1, -1)
    if samples:
        result = _pooled(x, images, regions, bins, [Expr.of(samples)] * 2, kind)
        return views.move_axis(result, -1, 1)
    loop = Loop(images.shape[0])
    with loop.tracing():

        def own(values: Node) -> Node:
            return slicing.window(values, 0, loop.index, ONE)

        region = [Interval(*(Term(own(end.node)) for end in side)) for side in regions]
        sizes = ((side.high - side.low) / count for side, count in zip(region, bins, strict=True))
        counts = [size[0].apply("ceil").apply("maximum", 0).astype(I64).node for size in sizes]
        grid = [as_size(count, "a bin's count of samples") for count in counts]
        row = slicing.index(_pooled(x, own(images), region, bins, grid, kind), 0)
    loop.stack(views.move_axis(row, -1, 0), loop.index)
    return loop.finish()[0]
