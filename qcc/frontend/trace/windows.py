"""Convolution, pooling and resizing, on shapes (batch, channels, *spatial), with 1 to 3 of those.

`stride` and `dilation` are a number, or one for each axis. `padding` may also be a pair for each,
or "same", which gives a result for every `stride` elements and puts the odd one at the end.
"""

from typing import Any

from qcc.frontend.builders.arithmetic import Operand, strong
from qcc.frontend.builders.windows import convolution, pooling, resizing, transposed
from qcc.frontend.graph import Node
from qcc.frontend.trace.functions import traced


def _convolving(
    function: Any, options: tuple[Any, ...], x: Any, w: Any, bias: Any, *points: Any
) -> Any:
    def build(x: Operand, w: Operand, x_point: Operand, w_point: Operand, *bias: Operand) -> Node:
        added = strong(bias[0]) if bias else None
        return function(
            convolution.Operands(strong(x), strong(w), x_point, w_point, added), *options
        )

    given = (0 if point is None else point for point in points)
    return traced(build, x, w, *given, *(() if bias is None else (bias,)))


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    x_zero_point: Any = None,
    w_zero_point: Any = None,
) -> Any:
    """Convolves by weights of shape (outputs, channels / groups, *taps), with the dtypes of
    `matmul`. The weights' zero point is one number, or one for each output."""
    options = stride, padding, dilation, groups
    return _convolving(convolution.conv, options, x, w, bias, x_zero_point, w_zero_point)


def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    x_zero_point: Any = None,
    w_zero_point: Any = None,
) -> Any:
    """The transpose of `conv`, by weights of shape (channels, outputs / groups, *taps)."""
    options = stride, padding, output_padding, dilation, groups
    return _convolving(transposed.conv_transpose, options, x, w, bias, x_zero_point, w_zero_point)


def max_pool(
    x: Any,
    kernel: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    """Returns each window's maximum, never its padding. The stride defaults to `kernel`."""

    def build(value: Operand) -> Node:
        axes = pooling.axes_of(node := strong(value), "max_pool", kernel, stride, padding, dilation)
        return pooling.max_pool(node, axes, bool(ceil_mode))

    return traced(build, x)


def avg_pool(
    x: Any,
    kernel: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """Returns each window's mean. The stride defaults to `kernel`."""

    def build(value: Operand) -> Node:
        axes = pooling.axes_of(node := strong(value), "avg_pool", kernel, stride, padding, 1)
        return pooling.avg_pool(node, axes, bool(ceil_mode), bool(count_include_pad))

    return traced(build, x)


def resize(
    x: Any,
    size: Any = None,
    *,
    scale: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Any:
    """Resizes the spatial axes to a size or by a scale, as PyTorch's `interpolate` does. The mode
    is "nearest", "linear" or "cubic"."""
    options = size, scale, mode, bool(align_corners), bool(antialias)
    return traced(lambda value: resizing.resize(strong(value), *options), x)
