"""Builds a convolution as a matmul of its weights by a view of the input's windows.

The view is only addressing. A CPU stages it a block at a time, as it does any run-time operand.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcc.frontend.builders import arithmetic, conform, quantization, reductions, slicing, views
from qcc.frontend.builders.arithmetic import Operand, cast
from qcc.frontend.builders.sizes import as_integer
from qcc.frontend.builders.windows import geometry
from qcc.frontend.builders.windows.geometry import FIRST_SPATIAL, Axis
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import FLOATS
from qcc.symbolic.expr import ONE, Expr


@dataclass(frozen=True)
class Operands:
    x: Node
    w: Node
    x_zero_point: Operand
    w_zero_point: Operand
    bias: Node | None

    @property
    def fill(self) -> Node:
        """Integers are padded with their zero point."""
        point = cast(self.x_zero_point, self.x.dtype)
        if any(size != 1 for size in point.shape):
            raise InvalidValue(f"x_zero_point is one number, got shape {shapes.show(point.shape)}")
        return views.reshaped(point, [])


def conv(given: Operands, stride: Any, padding: Any, dilation: Any, groups: Any) -> Node:
    axes = geometry.axes_of(given.x, _taps(given, "conv"), stride, padding, dilation)
    return _convolved(given, given.x, given.w, axes, _checked_groups(groups, given.w))


def conv_transpose(
    given: Operands, stride: Any, padding: Any, output_padding: Any, dilation: Any, groups: Any
) -> Node:
    """It is a convolution of the spread input by the flipped weights, whose ends are then cut."""
    x, taps, groups = given.x, _taps(given, "conv_transpose"), _checked_groups(groups, given.w)
    rank, axes = len(taps), list[Axis]()
    options = zip(
        geometry.each(stride, rank, "stride"),
        geometry.each(dilation, rank, "dilation"),
        geometry.each(output_padding, rank, "output_padding", least=0),
        strict=True,
    )
    for number, (step, gap, extra) in enumerate(options):
        solver().require(x.shape[FIRST_SPATIAL + number] - 1, "conv_transpose of an empty axis")
        x, edge = (
            geometry.spread(x, FIRST_SPATIAL + number, step, given.fill),
            (taps[number] - 1) * gap,
        )
        ends = Expr.of(edge), Expr.of(edge + extra)
        axes.append(Axis(x.shape[FIRST_SPATIAL + number], taps[number], 1, gap, *ends))
    w = views.flip(given.w, list(range(FIRST_SPATIAL, FIRST_SPATIAL + rank)))
    w = views.swap_axes(views.reshape(w, [groups, w.shape[0] // groups, *w.shape[1:]]), 1, 2)
    w = views.reshaped(w, [w.shape[0] * w.shape[1], *w.shape[2:]])
    result = _convolved(given, x, w, axes, groups)
    for number, (before, after) in enumerate(geometry.pairs(padding, rank), FIRST_SPATIAL):
        count = result.shape[number] - before - after
        solver().require(count - 1, f"conv_transpose: the padding {padding} leaves no result")
        result = slicing.window(result, number, Expr.of(before), count)
    return result


def _taps(given: Operands, name: str) -> list[int]:
    rank, shape = geometry.spatial_rank(given.x, name), given.w.shape
    if len(shape) != FIRST_SPATIAL + rank or not all(size.constant for size in shape):
        shown = f"{shapes.show(shape)} for an input of shape {shapes.show(given.x.shape)}"
        raise InvalidValue(f"{name}: weights have the input's rank, and fixed sizes; got {shown}")
    return [size.at({}) for size in shape[FIRST_SPATIAL:]]


def _checked_groups(groups: Any, w: Node) -> int:
    if (count := as_integer(groups, "groups")) < 1 or w.shape[0].at({}) % count:
        raise InvalidValue(f"groups={count} must divide the {w.shape[0]} rows of the weights")
    return count


def _convolved(given: Operands, x: Node, w: Node, axes: Sequence[Axis], groups: int) -> Node:
    outputs, channels, counts = w.shape[0], w.shape[1] * groups, [axis.count() for axis in axes]
    why = f"the weights take {channels} channels, and the input has shape {shapes.show(x.shape)}"
    if (x := conform.to_shape(x, (channels, *x.shape[FIRST_SPATIAL:]), why)).shape[1] != channels:
        raise InvalidValue(why)
    patches = geometry.windows(x, axes, counts, given.fill)
    column = (outputs, *[ONE] * len(axes))
    if outputs == groups == channels and x.dtype in FLOATS and w.dtype in FLOATS:
        result = _depthwise(patches, w)
    else:
        result = _by_matmul(given, patches, w, Expr.of(groups))
    if given.bias is None:
        return result
    if given.bias.shape != (outputs,):
        raise InvalidValue(
            f"bias: expected shape ({outputs},), got {shapes.show(given.bias.shape)}"
        )
    return arithmetic.call(np.add, result, views.reshaped(given.bias, column))


def _depthwise(patches: Node, w: Node) -> Node:
    """With one row of weights for each channel, a matmul would have nothing to reuse."""
    dtype = np.result_type(*(shapes.matmul_dtype(n.dtype, n.dtype) for n in (patches, w)))
    taps = views.reshaped(w, [*patches.shape[1:3], *[ONE] * len(patches.shape[3:])])
    products = arithmetic.call(np.multiply, cast(patches, dtype), cast(taps, dtype))
    return reductions.reduce("sum", products, 2)


def _by_matmul(given: Operands, patches: Node, w: Node, groups: Expr) -> Node:
    """The last spatial axis gives the columns, and the others join the batch."""
    (batch, _, taps, *counts), rows = patches.shape, w.shape[0] // groups
    k_size, outer = w.shape[1] * taps, range(3, 2 + len(counts))
    patches = views.reshaped(patches, [batch, groups, k_size, *counts])
    rhs = views.transpose(patches, [0, *outer, 1, 2, -1])
    point = given.w_zero_point
    if isinstance(point, Node) and any(size != 1 for size in point.shape):
        point = views.reshape(point, [groups, rows, 1])
    x_point = given.fill if isinstance(given.x_zero_point, Node) else given.x_zero_point
    product = quantization.matmul(views.reshaped(w, [groups, rows, k_size]), rhs, point, x_point)
    ordered = views.transpose(product, [0, -3, -2, *range(1, len(counts)), -1])
    return views.reshaped(ordered, [batch, w.shape[0], *counts])
