"""Builds pooling, as a reduction over a view of the input's windows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qcc.frontend.builders import reductions, views
from qcc.frontend.builders.arithmetic import call, cast, clip, where
from qcc.frontend.builders.sizes import dim, iota
from qcc.frontend.builders.windows import geometry
from qcc.frontend.builders.windows.geometry import Axis
from qcc.frontend.graph import Node, constant
from qcc.support.errors import InvalidType
from qcc.symbolic.dtypes import F32, F64, FLOATS, I64
from qcc.symbolic.expr import ONE, ZERO, Expr
from qcc.symbolic.functions import identity


def axes_of(
    x: Node, name: str, kernel: Any, stride: Any, padding: Any, dilation: Any
) -> list[Axis]:
    taps = geometry.each(kernel, geometry.spatial_rank(x, name), "kernel")
    return geometry.axes_of(x, taps, taps if stride is None else stride, padding, dilation)


def _windows(x: Node, axes: Sequence[Axis], ceil_mode: bool, fill: float) -> Node:
    counts = [axis.count(ceil_mode) for axis in axes]
    return geometry.windows(x, axes, counts, constant(np.array(fill, x.dtype)))


def max_pool(x: Node, axes: Sequence[Axis], ceil_mode: bool) -> Node:
    return reductions.extreme("max", _windows(x, axes, ceil_mode, identity("max", x.dtype)), 2)


def max_pool_places(x: Node, places: Node, axes: Sequence[Axis], ceil_mode: bool) -> Node:
    """Returns the lowest of `places`, which has x's shape, where each window has its maximum."""
    values, beyond = _windows(x, axes, ceil_mode, identity("max", x.dtype)), identity("min", I64)
    top = reductions.extreme("max", values, 2, keepdims=True)
    hit = call(np.logical_or, call(np.equal, values, top), call(np.not_equal, values, values))
    return reductions.extreme(
        "min", where(hit, _windows(places, axes, ceil_mode, beyond), beyond), 2
    )


def sum_pool(x: Node, axes: Sequence[Axis], ceil_mode: bool) -> Node:
    """Gives float32 at least."""
    if x.dtype not in FLOATS:
        raise InvalidType(f"this pooling takes floats, got {x.dtype}")
    wide = F64 if x.dtype == F64 else F32
    return reductions.reduce("sum", cast(_windows(x, axes, ceil_mode, 0), wide), 2)


def avg_pool(x: Node, axes: Sequence[Axis], ceil_mode: bool, count_include_pad: bool) -> Node:
    total, divisor = sum_pool(x, axes, ceil_mode), dim(ONE)
    for axis in axes:
        counted = _counted(axis, ceil_mode, count_include_pad)
        divisor = call(np.multiply, views.expand_dims(divisor, -1), counted)
    return cast(call(np.divide, total, cast(divisor, total.dtype)), x.dtype)


def _counted(axis: Axis, ceil_mode: bool, with_padding: bool) -> Node:
    """Returns how many elements each window has. What `ceil_mode` adds is never among them."""
    if not ceil_mode and (with_padding or axis.before == axis.after == 0):
        return constant([axis.taps])
    starts = iota(axis.count(ceil_mode), -axis.before, axis.stride)
    first, end = (-axis.before, axis.length + axis.after) if with_padding else (ZERO, axis.length)

    def taps_before(place: Expr) -> Node:
        distance = call(np.subtract, dim(place + axis.dilation - 1), starts)
        whole = distance if axis.dilation == 1 else call(np.floor_divide, distance, axis.dilation)
        return clip(whole, 0, axis.taps)

    return call(np.subtract, taps_before(end), taps_before(first))
