"""Builds a convolution: its padding, layout, zero points and bias, around a `qcc.conv`.

It works channels-last, as a matmul in which each position is a row, and K runs over the taps and
then the channels. A depthwise one is a sum over a view of the input's windows instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import (
    arithmetic,
    conform,
    layers,
    quantization,
    reductions,
    views,
)
from qcc.frontend.builders.arithmetic import Operand, apply, cast
from qcc.frontend.builders.sizes import as_integer
from qcc.frontend.builders.windows import geometry
from qcc.frontend.builders.windows.geometry import FIRST_SPATIAL, Axis
from qcc.frontend.graph import Node, constant, solver
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import FLOATS, I8, U8
from qcc.symbolic.expr import ONE, ZERO, Expr, product

_MOST_EXACT_TAPS = 2**31 // 383**2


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

    @property
    def x_point(self) -> Operand:
        return self.fill if isinstance(self.x_zero_point, Node) else self.x_zero_point


def conv(given: Operands, stride: Any, padding: Any, dilation: Any, groups: Any) -> Node:
    axes = geometry.axes_of(given.x, taps_of(given, "conv"), stride, padding, dilation)
    return along(given, axes, groups)


def along(given: Operands, axes: Sequence[Axis], groups: Any) -> Node:
    return _convolved(given, given.x, given.w, axes, checked_groups(groups, given.w))


def taps_of(given: Operands, name: str) -> list[int]:
    rank, shape = geometry.spatial_rank(given.x, name), given.w.shape
    if len(shape) != FIRST_SPATIAL + rank or not all(size.constant for size in shape):
        shown = f"{shapes.show(shape)} for an input of shape {shapes.show(given.x.shape)}"
        raise InvalidValue(f"{name}: weights have the input's rank, and fixed sizes; got {shown}")
    return [size.at({}) for size in shape[FIRST_SPATIAL:]]


def checked_groups(groups: Any, w: Node) -> int:
    if (count := as_integer(groups, "groups")) < 1 or w.shape[0].at({}) % count:
        raise InvalidValue(f"groups={count} must divide the {w.shape[0]} rows of the weights")
    return count


def _convolved(given: Operands, x: Node, w: Node, axes: Sequence[Axis], groups: int) -> Node:
    outputs, channels, counts = w.shape[0], w.shape[1] * groups, [axis.count() for axis in axes]
    why = f"the weights take {channels} channels, and the input has shape {shapes.show(x.shape)}"
    if (x := conform.to_shape(x, (channels, *x.shape[FIRST_SPATIAL:]), why)).shape[1] != channels:
        raise InvalidValue(why)
    column = (outputs, *[ONE] * len(axes))
    if outputs == groups == channels:
        result = _depthwise(given, geometry.windows(x, axes, counts, given.fill), w)
    else:
        x = views.move_axis(x, 1, -1)
        if groups == 1 and x.dtype in (I8, U8):  # so that each tap is whole words
            extra = Expr.of(-channels.at({}) % 4)
            x = geometry.padded(x, len(axes) + 1, ZERO, extra, given.fill)
            w = _with_channels(w, extra)
        x = geometry.padded_for(x, 1, axes, counts, given.fill)
        result = _channels_last(given, x, w, axes, Expr.of(groups))
    if given.bias is None:
        return result
    if given.bias.shape != (outputs,):
        raise InvalidValue(
            f"bias: expected shape ({outputs},), got {shapes.show(given.bias.shape)}"
        )
    return arithmetic.call(np.add, result, views.reshaped(given.bias, column))


def _with_channels(w: Node, extra: Expr) -> Node:
    """Any weights will do for channels that hold the input's zero point."""
    if extra == 0:
        return w
    zeros = constant(np.zeros([size.at({}) for size in shapes.take(w.shape, (extra,), 1)], w.dtype))
    return layers.concat([w, zeros], 1)


def _depthwise(given: Operands, patches: Node, w: Node) -> Node:
    """With one row of weights for each channel, a matmul would have nothing to reuse. This sum
    works in whichever layout its input has."""
    channels, count, *positions = patches.shape[1:]
    w, ones = views.reshaped(w, [channels, count]), [ONE] * len(positions)
    # The matmul of one window by the weights refuses the same types and zero points.
    dtype = quantization.matmul(
        w, views.broadcast_to(given.fill, [count, 1]), given.w_zero_point, given.x_point
    ).dtype
    x, w = cast(patches, dtype), cast(w, dtype)
    if dtype not in FLOATS:
        solver().require(_MOST_EXACT_TAPS - count, f"a sum of {count} taps could overflow int32")
        x = apply("sub", x, cast(given.fill, dtype))
        w = apply("sub", w, views.reshape(cast(given.w_zero_point, dtype), [-1, 1]))
    return reductions.reduce("sum", apply("mul", x, views.reshaped(w, [*w.shape, *ones])), 2)


def _channels_last(given: Operands, x: Node, w: Node, axes: Sequence[Axis], groups: Expr) -> Node:
    """Builds a `qcc.conv`, with the dtypes and zero points of the matmul that it stands for. That
    multiplies patches, indexed [batch, *position, channel, *tap], and its batch has the groups."""
    patches = geometry.as_windows(x, 1, axes, [axis.count() for axis in axes])

    def convolution(matmul: Node) -> Node:
        operands = cast(x, matmul.operands[0].dtype, lazily=True), matmul.operands[1]
        shape = (*outer, groups, matmul.shape[-1])
        fields = {
            "taps": tuple(axis.taps for axis in axes),
            "steps": tuple(axis.stride for axis in axes),
            "dilations": tuple(axis.dilation for axis in axes),
            "zero_points": matmul.fields["zero_points"],
        }
        return views.swap_axes(Node("conv", operands, matmul.dtype, shape, fields), -3, -2)

    rank, (outputs, channels, *taps) = len(w.shape) - FIRST_SPATIAL, w.shape
    outer, k_size = patches.shape[: rank + 1], channels * product(taps)
    patches = views.reshaped(patches, [*outer, groups, channels, *taps])
    patches = views.reshaped(views.move_axis(patches, rank + 2, -1), [*outer, groups, k_size])
    w = views.reshaped(views.move_axis(w, 1, -1), [groups, outputs // groups, k_size])
    point = given.w_zero_point
    if isinstance(point, Node) and any(size != 1 for size in point.shape):
        point = views.reshape(point, [groups, 1, outputs // groups])
    if isinstance(point, Node) and (values := eager.value_of(point)) is not None:
        point = constant(values)  # so that zeros are seen, and need no sums of the windows
    lhs, rhs = views.swap_axes(patches, -3, -2), views.swap_axes(w, -2, -1)
    result = quantization.matmul(lhs, rhs, given.x_point, point, substitute=convolution)
    return channels_first(views.reshaped(views.swap_axes(result, -3, -2), [*outer, outputs]))


def channels_first(x: Node) -> Node:
    """Returns a transpose that sinks through the graph, until it meets the next convolution's."""
    order = 0, len(x.shape) - 1, *range(1, len(x.shape) - 1)
    shape = shapes.transpose(x.shape, order)
    return Node("transpose", (x,), x.dtype, shape, {"order": order, "layout": True})
