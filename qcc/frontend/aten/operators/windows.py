"""Convolution, pooling and resizing."""

from typing import Any

from qcc.frontend.aten.operation import Declined, Operation, operator
from qcc.frontend.builders import views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.sizes import iota
from qcc.frontend.builders.windows import convolution, pooling, resizing, transposed
from qcc.frontend.builders.windows.geometry import Axis
from qcc.frontend.graph import Node
from qcc.symbolic.dtypes import FLOATS, working_dtype
from qcc.symbolic.expr import product

_MODES = {
    "nearest": "nearest",
    "bicubic": "cubic",
    **dict.fromkeys(["linear", "bilinear", "trilinear"], "linear"),
}


def _each(values: Any, rank: int) -> list[int]:
    """One number serves for all axes."""
    given = values if isinstance(values, list) else [values]
    return given * rank if len(given) == 1 else given


@operator("convolution")
def convolve(op: Operation) -> Node:
    rank, given = len(op[0].shape) - 2, convolution.Operands(op[0], op[1], 0, 0, op["bias"])
    if op.dtype not in FLOATS:
        raise Declined("qcc has no convolution of wide integers")
    names = ["stride", "padding", *["output_padding"] * op["transposed"], "dilation"]
    build: Any = transposed.conv_transpose if op["transposed"] else convolution.conv
    return build(given, *(_each(op[name], rank) for name in names), op["groups"])


def _rank(op: Operation) -> int:
    return int(next(letter for letter in op.name if letter.isdigit()))


def _pooled(op: Operation) -> tuple[Node, list[Axis]]:
    """Returns the input with a batch, and its windows."""
    rank = _rank(op)
    x = op[0] if len(op[0].shape) == rank + 2 else views.expand_dims(op[0], 0)
    given = (
        op["kernel_size"],
        op["stride"] or op["kernel_size"],
        op["padding"],
        op.get("dilation", 1),
    )
    return x, pooling.axes_of(x, op.name, *(_each(values, rank) for values in given))


@operator("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool(op: Operation) -> list[Node]:
    x, axes = _pooled(op)
    places = views.spread_to(views.reshaped(iota(product(x.shape[2:])), x.shape[2:]), x.shape)
    mode = op["ceil_mode"]
    return [pooling.max_pool(x, axes, mode), pooling.max_pool_places(x, places, axes, mode)]


@operator("avg_pool2d avg_pool3d")
def avg_pool(op: Operation) -> Node:
    x, axes = _pooled(op)
    if op["divisor_override"] is None:
        return pooling.avg_pool(x, axes, op["ceil_mode"], op["count_include_pad"])
    total = pooling.sum_pool(x, axes, op["ceil_mode"])
    return apply("div", total, cast(op["divisor_override"], total.dtype))


@operator("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_avg_pool(op: Operation) -> Node:
    x = cast(op[0], working_dtype(op.dtype))
    for axis in range(len(x.shape) - _rank(op), len(x.shape)):
        x = pooling.adaptive_mean(x, axis, op.shape[axis])
    return x


@operator(
    "upsample_nearest1d.default upsample_nearest2d.default upsample_nearest3d.default "
    "upsample_linear1d.default upsample_bilinear2d.default upsample_trilinear3d.default "
    "upsample_bicubic2d.default _upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default"
)
def resize(op: Operation) -> Node:
    mode = _MODES[op.name.removesuffix("_aa").rpartition("_")[2][:-2]]
    scales = [op[name] for name in op.arguments if name.startswith("scales")]
    if not all(isinstance(scale, float | None) for scale in scales):
        raise Declined("its scale depends on run-time sizes")
    targets = list(zip(op.shape[2:], scales, strict=True))
    return resizing.resized(
        op[0], targets, mode, op.get("align_corners", False), op.name.endswith("_aa")
    )
