"""Sampling: on a regular grid, or on one that is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product as every
from typing import Any

import numpy as np

from qcc.frontend.builders import indexing, layers, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.ratios import Ratio
from qcc.frontend.builders.scaled_sizes import Quotient, scaled
from qcc.frontend.builders.sizes import as_expr, checked_shape, dim, iota
from qcc.frontend.builders.windows import resizing
from qcc.frontend.builders.windows.resizing import MODES, Filter
from qcc.frontend.graph import Node, solver
from qcc.frontend.onnx.operation import Operation, operator
from qcc.frontend.onnx.values import Sizes
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import F32, F64, FLOATS, I8, I32, I64, U8, working_dtype
from qcc.symbolic.expr import ONE, Expr, product, total

_COORDINATES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip
_POLICIES = {"not_larger": "minimum", "not_smaller": "maximum"}
_TIE = 1e-6
"""ONNX Runtime takes a place that is this near to a half for a tie."""
_FIXED_POINT = 1024
"""It weighs 8-bit channels-last images in steps of one over this."""


def _float(size: Expr) -> Term:
    return Term(cast(dim(size), F32))


@dataclass(frozen=True)
class _Target:
    axis: int
    length: Expr
    count: Expr
    scale: Term

    @property
    def numbers(self) -> Term:
        return Term(cast(iota(self.count), F32))

    @property
    def is_kept(self) -> bool:
        """Whether its scale is 1 at every call."""
        scale = self.scale.node.array
        return self.count == self.length and (scale is None or scale == 1)

    def places(self, mode: str, region: Any) -> Term:
        """Returns where each result lies in the source, in float32 as ONNX Runtime finds it."""
        at, length, count = self.numbers, _float(self.length), _float(self.count)
        steps = (count - 1).apply("maximum", 1)
        if mode == "align_corners":
            return at * (length - 1) / steps
        if mode == "tf_crop_and_resize":
            start, end = region
            spread = start * (length - 1) + at * (end - start) * (length - 1) / steps
            return (count > 1).choose(spread, (start + end) * 0.5 * (length - 1))
        if mode in ("asymmetric", "tf_half_pixel_for_nn"):
            return (at + 0.5 * (mode != "asymmetric")) / self.scale
        if mode == "half_pixel_symmetric":
            offset = length * 0.5 * (1 - count / (self.scale * length))
            offset, at, scale = (Term(cast(term.node, F64)) for term in (offset, at, self.scale))
            return Term(cast((offset + (at + 0.5) / scale - 0.5).node, F32))
        centres = (at + 0.5) / self.scale - 0.5
        return (count > 1).choose(centres, 0) if mode == "pytorch_half_pixel" else centres


def _targets(op: Operation, is_old: bool) -> list[_Target]:
    shape, policy = op[0].shape, op.choice("keep_aspect_ratio_policy", "stretch", *_POLICIES)
    axes = [views.axis_number(a, len(shape)) for a in op.attribute("axes", range(len(shape)))]
    lengths = [shape[axis] for axis in axes]
    if not (op.has(3) and product(op[3].shape) != 0):
        counts, scales = _by_scales(op, 1 if is_old else 2, lengths)
    else:
        counts = checked_shape(tuple(map(as_expr, op.sizes(3))))
        scales = [_float(new) / _float(old) for old, new in zip(lengths, counts, strict=True)]
        if policy != "stretch":
            scales = [reduce(lambda a, b: a.apply(_POLICIES[policy], b), scales)] * len(axes)
            counts = _in_proportion(lengths, counts, getattr(solver(), _POLICIES[policy]))
    return [_Target(*fields) for fields in zip(axes, lengths, counts, scales, strict=True)]


def _by_scales(op: Operation, number: int, lengths: list[Expr]) -> tuple[list[Expr], list[Term]]:
    """Returns the new sizes, and the scales."""
    numbers = op.attribute("scales", None)
    if not numbers and op.has(number) and isinstance(given := op.values[number], Sizes):
        if given.dtype == F32:
            pairs = zip(lengths, given.items.flat, strict=True)
            counts = [Quotient.of(ratio).times(length) for length, ratio in pairs]
            return counts, [Term(slicing.index(op[number], n)) for n in range(len(lengths))]
    numbers = numbers or op.known(number).astype(F32).tolist()
    counts = [scaled(length, scale, F32) for length, scale in zip(lengths, numbers, strict=True)]
    return counts, [Term(cast(scale, F32)) for scale in numbers]


def _in_proportion(
    lengths: Sequence[Expr], limits: Sequence[Expr], extreme: Callable[[Expr, Expr], Expr]
) -> list[Expr]:
    """Scales each length by the least or the greatest of the ratios, and rounds halves up."""
    for length in lengths:
        solver().require(length - 1, "an empty axis has no aspect ratio")
    scales = [Quotient.of(Ratio(*pair)) for pair in zip(limits, lengths, strict=True)]
    return [
        reduce(extreme, ((scale.times(2 * length) + 1) // 2 for scale in scales))
        for length in lengths
    ]


def _rounded(places: Term, mode: str) -> Term:
    if mode in ("floor", "ceil"):
        return places.apply(mode)
    below = places.apply("floor")
    past = places - below - 0.5
    return (past > _TIE if mode == "round_prefer_floor" else past >= -_TIE).choose(below + 1, below)


Places = Sequence[tuple[_Target, Term]]
"""For each axis that is resized, where its results lie in the source."""


@operator("Resize", "Upsample")
def resize(op: Operation) -> Node:
    is_old = op.opset < 11 or op.proto.op_type == "Upsample"
    mode = "asymmetric" if is_old else op.choice("coordinate_transformation_mode", *_COORDINATES)
    outside, targets = op.attribute("extrapolation_value", 0.0), _targets(op, is_old)
    if mode != "tf_crop_and_resize":
        return _sampled(op, _moved(targets, mode, op.attribute("antialias", 0)), is_old)
    ends = [Term(cast(slicing.index(op[1], n), F32)) for n in range(2 * len(targets))]
    axes = [(t, t.places(mode, ends[n :: len(targets)])) for n, t in enumerate(targets)]
    result = _sampled(op, axes, is_old)
    for target, places in axes:
        inside = ((places >= 0) & (places <= _float(target.length - 1))).node
        result = where(_along(inside, target.axis, result), result, cast(outside, result.dtype))
    return result


def _along(vector: Node, axis: int, like: Node) -> Node:
    return views.reshaped(vector, [*vector.shape, *[ONE] * len(like.shape[axis + 1 :])])


def _moved(targets: Sequence[_Target], mode: str, antialias: bool) -> Places:
    """ONNX Runtime copies a tensor that keeps its shape, an axis whose scale is 1, and with
    antialiasing any axis that keeps its length."""
    changes = [solver().absolute(target.count - target.length) for target in targets]
    found: list[tuple[_Target, Term]] = []
    for target, own in zip(targets, changes, strict=True):
        change = own if antialias else total(changes)
        if change != 0 and not target.is_kept:
            moves = (Term(dim(change)) > 0) & (abs(target.scale - 1) > 0)
            found.append((target, moves.choose(target.places(mode, ()), target.numbers)))
    return found


def _sampled(op: Operation, axes: Places, is_old: bool) -> Node:
    x, radius, antialias = op[0], MODES[op.choice("mode", *MODES)], op.attribute("antialias", 0)
    rounding = op.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    filter_ = Filter(
        radius, op.attribute("cubic_coeff_a", -0.75), op.attribute("exclude_outside", 0)
    )
    if not radius:
        for target, places in axes:
            old = (target.scale < 1).choose(places.apply("ceil"), places.apply("floor"))
            whole = old if is_old else _rounded(places, rounding)
            x = resizing.nearest(x, target.axis, whole.node)
        return x
    dtype = x.dtype
    if dtype in FLOATS:
        x = cast(x, working_dtype(dtype))
        for target, places in axes:
            x = _filtered(x, target, places, filter_, antialias)
        return cast(x, dtype)
    if dtype not in (I8, U8, I32):
        raise InvalidValue(f"only floats, bytes and int32 can be interpolated, and this is {dtype}")
    axes = sorted(axes, key=lambda pair: -pair[0].axis)  # the order shows in the rounding
    if radius == 1 and not antialias:
        return _linear_integers(x, axes)
    for target, places in axes:
        exact = Term(_filtered(cast(x, F32), target, places, filter_, antialias))
        x = cast((exact + 0.5).apply("floor").node, dtype)  # which saturates
    return x


def _filtered(x: Node, target: _Target, places: Term, filter_: Filter, antialias: bool) -> Node:
    if not antialias:
        return resizing.interpolated(x, target.axis, places.node, filter_)
    return resizing.antialiased(x, target.axis, places.node, filter_, (1 / target.scale).node)


def _linear_integers(x: Node, axes: Places) -> Node:
    """The result is truncated, so its last bit matters. It is therefore summed as ONNX Runtime sums
    it: over all corners, each with the product of its weights."""
    moved = {target.axis for target, _ in axes}
    is_fixed_point = x.dtype.itemsize == 1 and len(x.shape) == 4 and moved in ({1}, {1, 2})
    wide = F64 if is_fixed_point else F32  # which holds the fixed-point sums exactly
    corners = [(x, cast(1, wide))]
    for target, unbounded in axes:
        last = _float(target.length - 1)
        places = unbounded.clip(0, last)
        if is_fixed_point:
            places = (places * _FIXED_POINT).apply("floor") / _FIXED_POINT
        below = places.apply("floor")
        weights = ((below < last).choose(w, 0.5) for w in (below + 1 - places, places - below))
        corners = [
            (
                resizing.nearest(values, target.axis, tap.node),
                apply("mul", so_far, _along(cast(weight.node, wide), target.axis, x)),
            )
            for tap, weight in zip((below, below + 1), weights, strict=True)
            for values, so_far in corners
        ]
    terms = (apply("mul", weight, cast(values, wide)) for values, weight in corners)
    return cast(reduce(partial(apply, "add"), terms), x.dtype) if axes else x


def _reflected(places: Term, low: Term, high: Term) -> Term:
    span = high - low
    along = abs(places - low) % (span * 2)
    return (span > 0).choose(along.apply("minimum", span * 2 - along) + low, 0)


def _grid_taps(op: Operation, coordinate: Node, size: Expr, radius: int) -> list[tuple[Node, Term]]:
    """Returns the elements along one axis that a sample weighs, and their weights."""
    aligned, length = op.attribute("align_corners", 0), Term(cast(dim(size), coordinate.dtype))
    padding = op.choice("padding_mode", "zeros", "border", "reflection")
    unit, last = (Term(coordinate) + 1) * 0.5, length - 1
    places = unit * last if aligned else unit * length - 0.5
    low, high = last * 0 - 0.5 * (not aligned), last + 0.5 * (not aligned)

    def padded(at: Term) -> Term:
        return (_reflected(at, low, high) if padding == "reflection" else at).clip(0, last)

    places = padded(places) if padding != "zeros" and radius < 2 else places
    first = places.apply("floor" if radius else "round")
    found: list[tuple[Node, Term]] = []
    for tap in (first + offset for offset in (range(1 - radius, 1 + radius) or [0])):
        weight = Term(Filter(radius).weight((places - tap).node)) if radius else last * 0 + 1
        weight = ((tap >= 0) & (tap <= last)).choose(weight, 0) if padding == "zeros" else weight
        found.append((cast(padded(tap).node, I64), weight))
    return found


@operator("GridSample")
def grid_sample(op: Operation) -> Node:
    (batch, channels, *sizes), wide = op[0].shape, working_dtype(op[0].dtype)
    mode = op.choice("mode", "linear", *MODES, "bilinear", "bicubic").removeprefix("bi")
    if op[1].shape[-1] != len(sizes) or len(op[1].shape) != len(op[0].shape):
        raise InvalidValue(f"its grid must have the input's rank, and {len(sizes)} coordinates")
    solver().require(product(sizes) - 1, "an empty image cannot be sampled")
    coordinates = [cast(slicing.index(op[1], (..., n)), wide) for n in reversed(range(len(sizes)))]
    taps = [_grid_taps(op, *pair, MODES[mode]) for pair in zip(coordinates, sizes, strict=True)]
    table = views.reshaped(views.move_axis(op[0], 1, -1), [batch * product(sizes), channels])
    terms: list[Node] = []
    for corner in every(*taps):
        place = indexing.positions([batch, *[ONE] * len(sizes)], 0)
        for (index, _), size in zip(corner, sizes, strict=True):
            place = apply("add", apply("mul", place, dim(size)), index)
        weight = views.expand_dims(reduce(Term.__mul__, (w for _, w in corner)).node, -1)
        value = cast(layers.take(table, place, 0, clamped=True), wide)
        terms.append(where(call(np.equal, weight, 0), 0, apply("mul", value, weight)))
    return views.move_axis(cast(op.run_as("Sum", *terms), op[0].dtype), -1, 1)
