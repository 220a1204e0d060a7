"""Selection: results whose sizes depend on data, and what a detector does with boxes."""

import numpy as np

from qcc.frontend.builders import (
    arranging,
    checks,
    conform,
    detection,
    layers,
    ordering,
    selection,
    slicing,
    views,
)
from qcc.frontend.builders.arithmetic import call, cast
from qcc.frontend.builders.detection import Interval
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.sizes import iota
from qcc.frontend.graph import Node, constant
from qcc.frontend.onnx.operation import Operation, operator
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BOOL, F32, I64, working_dtype
from qcc.symbolic.expr import Expr


@operator("NonZero")
def nonzero(op: Operation) -> Node:
    if op.is_known(0):
        return constant(np.array(np.nonzero(np.atleast_1d(op.known(0))), I64))
    x = op[0] if op[0].shape else views.reshape(op[0], 1)
    if len(x.shape) == 1 and _is_all_true(x):  # which is how old exporters wrote a range
        return views.expand_dims(iota(x.shape[0]), 0)
    return arranging.stack(selection.nonzero(x))


def _is_all_true(x: Node) -> bool:
    while x.op in ("broadcast", "reshape"):
        x = x.operands[0]
    return x.array is not None and bool(x.array.all())


@operator("Compress")
def compress(op: Operation) -> Node:
    """Flags beyond the axis are ignored, as in ONNX Runtime."""
    axis = op.attribute("axis", None)
    x, axis = (views.reshape(op[0], -1), 0) if axis is None else (op[0], axis)
    flags = slicing.index(op[1], slice(x.shape[views.axis_number(axis, len(x.shape))]))
    return layers.take(x, selection.flatnonzero(flags), axis, clamped=True)


@operator("Unique")
def unique(op: Operation) -> tuple[Node, ...]:
    axis = op.attribute("axis", None)
    x, axis = (views.reshape(op[0], -1), 0) if axis is None else (op[0], axis)
    values, firsts, inverse, counts = selection.distinct(x, axis)
    if op.attribute("sorted", 1):
        return values, firsts, inverse, counts
    order = ordering.argsort(firsts)
    inverse = layers.take(ordering.argsort(order), inverse, 0, clamped=True)
    firsts, counts = (layers.take(own, order, 0, clamped=True) for own in (firsts, counts))
    return layers.take(values, order, axis, clamped=True), firsts, inverse, counts


def _coordinates(boxes: Node, rank: int) -> list[Term]:
    why = f"boxes have {rank} axes, of which the last is 4; got {shapes.show(boxes.shape)}"
    if len(boxes.shape) != rank or conform.to_shape(boxes, [Expr.of(4)], why).shape[-1] != 4:
        raise InvalidValue(why)
    return [Term(boxes)[..., number] for number in range(4)]


@operator("NonMaxSuppression")
def suppress(op: Operation) -> Node:
    (a, b, c, d), scores = _coordinates(op[0], 3), op[1]
    if len(scores.shape) != 3:
        raise InvalidValue(f"scores are (batch, classes, boxes), got {shapes.show(scores.shape)}")
    shape, why = (a.node.shape[0], scores.shape[1], a.node.shape[1]), "each box needs a score"
    if (scores := conform.to_shape(scores, shape, why)).shape != shape:
        raise InvalidValue(why)
    pairs = (a, c), (b, d)
    if op.choice("center_point_box", 0, 1):
        sides = [Interval(middle - size / 2, middle + size / 2) for middle, size in pairs]
    else:
        sides = [Interval(p.apply("minimum", q), p.apply("maximum", q)) for p, q in pairs]
    most = views.reshape(op.optional(2) or cast(0, I64), ())
    threshold = views.reshape(op.optional(3) or cast(0, F32), ())
    is_share = ((Term(threshold) >= 0) & (Term(threshold) <= 1)).node
    most = checks.checked(most, is_share, "iou_threshold must be from 0 to 1")
    is_candidate = views.broadcast_to(cast(1, BOOL), shape)
    if op.has(4):
        is_candidate = call(np.greater, scores, views.reshape(op[4], ()))
    return arranging.stack(detection.suppressed(sides, scores, is_candidate, most, threshold), 1)


@operator("RoiAlign")
def align_regions(op: Operation) -> Node:
    x, (usual, other) = op[0], ("half_pixel", "output_half_pixel")[:: 1 if op.opset >= 16 else -1]
    if len(x.shape) != 4:
        raise InvalidValue(f"it takes images, of 4 axes, got {shapes.show(x.shape)}")
    dtype, scale = working_dtype(x.dtype), op.attribute("spatial_scale", 1.0)
    left, top, right, bottom = (end * scale for end in _coordinates(cast(op[1], dtype), 2))
    ends = (top, bottom), (left, right)
    if op.choice("coordinate_transformation_mode", usual, other) == "half_pixel":
        regions = [Interval(low - 0.5, high - 0.5) for low, high in ends]
    else:
        regions = [Interval(low, low + (high - low).apply("maximum", 1)) for low, high in ends]
    images = conform.to_shape(cast(op[2], I64), op[1].shape[:1], "each region needs an image")
    is_image = checks.within(images, 0, x.shape[0] - 1)
    images = checks.checked(images, is_image, "a batch index is out of range")
    bins = [op.attribute(f"output_{name}", 1) for name in ("height", "width")]
    samples, kind = max(op.attribute("sampling_ratio", 0), 0), op.choice("mode", "avg", "max")
    pooled = detection.aligned_regions(cast(x, dtype), images, regions, bins, samples, kind)
    return cast(pooled, x.dtype)
