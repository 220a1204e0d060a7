"""Float32 products on the instructions for bfloat16, which has their range and a third of their
bits.

With `x = high + low`, each in bfloat16, three products leave out only `low * low`, which is 2^-14
of a term at most. They are one product of three times the K.
"""

import numpy as np

from qcc.frontend.builders import quantization, views
from qcc.frontend.builders.arithmetic import apply, cast, where
from qcc.frontend.graph import Node, constant
from qcc.library.operands import Operands
from qcc.symbolic.dtypes import BF16, F32, I32, Array

_HIGH_HALF = -(2**16)


def three_products(given: Operands) -> Node:
    *stack, k_size, columns = given.w.shape
    by_tap = views.reshape(given.w, [*stack, given.taps, given.channels, columns])
    x = _halves(views.expand_dims(given.x, -2), np.array([[True], [False], [False]]))
    w = _halves(views.expand_dims(by_tap, -3), np.array([[[False]], [[True]], [[False]]]))
    x = views.reshape(x, [*given.x.shape[:-1], 3 * given.channels])
    w = views.reshape(w, [*stack, 3 * k_size, columns])
    return quantization.matmul(given.arrange(x, 1), given.pick(w), 0, 0)


def one_product(given: Operands) -> Node:
    """Rounds only the activations, for weights that have no more bits."""
    x, w = cast(given.x, BF16), cast(given.w, BF16)
    return quantization.matmul(given.arrange(x, 1), given.pick(w), 0, 0)


def _halves(x: Node, is_low: Array) -> Node:
    """The high half is truncated, since the largest floats would round to infinity."""
    x = cast(x, F32)
    high = views.view(apply("and", views.view(x, I32), cast(_HIGH_HALF, I32)), F32)
    return apply("keep", cast(where(constant(is_low), apply("sub", x, high), high), BF16))
