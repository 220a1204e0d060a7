"""Absmax quantization, in which the largest magnitude of a group becomes the largest code.

`quantize_rows`, `quantize_blocks` and the fast `linear` differ in how they form the groups.
"""

from collections.abc import Callable

import numpy as np

from qcc.frontend.builders import quantization, reductions, views
from qcc.frontend.builders.arithmetic import Operand, apply, call, cast, clip, strong, where
from qcc.frontend.graph import Node
from qcc.support.errors import InvalidType
from qcc.symbolic import dtypes, shapes
from qcc.symbolic.dtypes import E8M0, F32, FLOATS, I8, I32, U8, DType, working_dtype

LEAST_SCALE = 2.0**-126
"""The smallest normal number, whose reciprocal is finite."""
_ROUNDER = 1.5 * 2**23
"""Next to this, floats are 1 apart, and their low bits are the integer."""


def row_magnitudes(x: Node, axis: int = -1) -> Node:
    """Returns the largest magnitude in each row, or 0 if the rows are empty."""
    # As integers, magnitudes keep their order and NaN is the largest, so no step must test for it.
    bits = views.view(apply("abs", x), dtypes.signed_like(x.dtype))
    if x.shape[axis].constant:
        return views.view(reductions.reduce("max", bits, axis), x.dtype)
    return views.view(call(np.maximum, reductions.reduce("max", bits, axis, empty=1), 0), x.dtype)


def _along_rows(scale: Node) -> Node:
    return views.expand_dims(scale, -1)


def normalize(
    x: Node,
    magnitude: Node,
    codes: DType = I8,
    scale_dtype: DType = F32,
    spread: Callable[[Node], Node] = _along_rows,
    fast: bool = False,
    limit: float | None = None,
) -> tuple[Node, Node]:
    """Returns x in units of its group's scale, not yet rounded, and the scales. `spread` takes a
    number for each group to that group's elements. `fast` multiplies where it would divide. The
    largest magnitude becomes `limit`, or else the largest code."""
    limit = limit or dtypes.largest(codes)
    if fast:
        scale = call(np.maximum, call(np.multiply, magnitude, 1 / limit), LEAST_SCALE)
        return apply("mul", x, spread(call(np.divide, 1, scale))), scale
    if scale_dtype == E8M0:
        scale = _power_of_two(magnitude, limit)
    else:
        scale = cast(call(np.divide, magnitude, limit), scale_dtype)
    wide = cast(scale, F32)
    divisor = where(call(np.equal, wide, 0), 1, wide)  # the scale may have underflowed
    return apply("div", x, spread(cast(divisor, x.dtype))), scale


def nearest(quotient: Node, codes: DType) -> Node:
    """Rounds float32 that the codes can hold, with no steps to saturate. A group that is not finite
    gets any codes, and its scale is not finite either."""
    return cast(views.view(call(np.add, quotient, _ROUNDER), I32), codes)


def _power_of_two(magnitude: Node, limit: float) -> Node:
    """Returns OCP's shared exponent: the magnitude's, less that of the codes' largest value."""
    exponent = call(np.right_shift, views.view(apply("abs", magnitude), I32), 23)
    shared = clip(call(np.subtract, exponent, int(np.log2(limit))), 0, 0xFE)
    return views.view(cast(where(call(np.equal, exponent, 0xFF), 0xFF, shared), U8), E8M0)


def quantize_rows(x: Operand) -> tuple[Node, Node]:
    x = strong(x)
    if x.dtype not in FLOATS or not x.shape:
        raise InvalidType(
            f"quantize_rows takes rows of floats, got {x.dtype}{shapes.show(x.shape)}"
        )
    x = cast(x, working_dtype(x.dtype))
    quotient, scale = normalize(x, row_magnitudes(x))
    return quantization.to_codes(quotient, 0, I8), scale
