"""Builds pooling, as a reduction over a view of the input's windows."""

from typing import Any

import numpy as np

from qcc.frontend.builders import reductions, views
from qcc.frontend.builders.arithmetic import call, cast
from qcc.frontend.builders.sizes import dim, iota
from qcc.frontend.builders.windows import geometry
from qcc.frontend.builders.windows.geometry import Axis
from qcc.frontend.graph import Node, constant
from qcc.support.errors import InvalidType
from qcc.symbolic.dtypes import F32, F64, FLOATS
from qcc.symbolic.expr import ONE, ZERO, Expr
from qcc.symbolic.functions import identity


def _axes(x: Node, name: str, kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[Axis]:
    taps = geometry.each(kernel, geometry.spatial_rank(x, name), "kernel")
    return geometry.axes_of(x, taps, taps if stride is None else stride, padding, dilation)


def max_pool(
    x: Node, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Node:
    axes = _axes(x, "max_pool", kernel, stride, padding, dilation)
    lowest = constant(np.array(identity("max", x.dtype), x.dtype))
    counts = [axis.count(ceil_mode) for axis in axes]
    return reductions.extreme("max", geometry.windows(x, axes, counts, lowest), 2)


def avg_pool(
    x: Node, kernel: Any, stride: Any, padding: Any, ceil_mode: bool, count_include_pad: bool
) -> Node:
    if x.dtype not in FLOATS:
        raise InvalidType(f"avg_pool takes floats, got {x.dtype}")
    axes, wide = _axes(x, "avg_pool", kernel, stride, padding, 1), F64 if x.dtype == F64 else F32
    counts, divisor = [axis.count(ceil_mode) for axis in axes], dim(ONE)
    for axis, count in zip(axes, counts, strict=True):
        divisor = call(
            np.multiply, views.expand_dims(divisor, -1), _counted(axis, count, count_include_pad)
        )
    total = reductions.reduce(
        "sum", cast(geometry.windows(x, axes, counts, cast(0, x.dtype)), wide), 2
    )
    return cast(call(np.divide, total, cast(divisor, wide)), x.dtype)


def _counted(axis: Axis, count: Expr, with_padding: bool) -> Node:
    """Returns how many elements each window has. What `ceil_mode` adds is never among them."""
    starts = iota(count, -axis.before, axis.stride)
    first, end = (-axis.before, axis.length + axis.after) if with_padding else (ZERO, axis.length)
    last = call(np.minimum, call(np.add, starts, axis.taps), dim(end))
    return call(np.subtract, last, call(np.maximum, starts, dim(first)))
