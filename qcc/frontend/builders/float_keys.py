"""Integers that are ordered as floats are, and from which the floats come back.

All NaNs become one, the highest. The codes that they leave go to the zeros, which are equal and
yet differ. A zero's code has its position in the row and its sign, so a sort of the codes is
stable. In float32, positions past 2^23 - 2 count as that one.
"""

import numpy as np

from qcc.frontend.builders import views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.sizes import unfolded_iota
from qcc.frontend.graph import Node
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import F32, F64, DType


def _gap(dtype: DType) -> int:
    """The codes from -gap to gap - 2 are the zeros'."""
    return 2 ** int(np.finfo(dtype).nmant)


def encoded(x: Node) -> Node:
    x = cast(x, dtypes.working_dtype(x.dtype))
    bits, gap = views.view(x, dtypes.signed_like(x.dtype)), _gap(x.dtype)
    highest = dtypes.integer_range(bits.dtype)[1]
    magnitude, is_negative = call(np.bitwise_and, bits, highest), call(np.less, bits, 0)
    position = call(np.minimum, cast(unfolded_iota(x.shape[-1]), bits.dtype), gap - 2)
    twice = apply("add", position, position)
    zero = call(np.subtract, apply("add", twice, cast(is_negative, bits.dtype)), gap)
    other = where(is_negative, call(np.subtract, -gap, magnitude), call(np.add, magnitude, gap - 2))
    return where(call(np.isnan, x), highest, where(call(np.equal, magnitude, 0), zero, other))


def decoded(codes: Node) -> Node:
    dtype = F32 if codes.dtype.itemsize == 4 else F64
    gap, (sign, highest) = _gap(dtype), dtypes.integer_range(codes.dtype)
    negative = call(np.bitwise_or, call(np.subtract, -gap, codes), sign)
    zero = call(np.left_shift, codes, 8 * dtype.itemsize - 1)
    other = where(call(np.less, codes, gap - 1), zero, call(np.subtract, codes, gap - 2))
    bits = where(call(np.less, codes, -gap), negative, other)
    return where(call(np.equal, codes, highest), np.nan, views.view(bits, dtype))
