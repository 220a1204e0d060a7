"""`qcc.linear`, which stands above the formats that it may round its weights to."""

from typing import Any

import numpy as np

from qcc.formats import named, quantize
from qcc.frontend.builders.blocks import linear as dense
from qcc.frontend.builders.blocks import routed
from qcc.frontend.builders.blocks.weights import Weight
from qcc.frontend.graph import Node, at_user_line
from qcc.frontend.trace.functions import traced_with_weights
from qcc.frontend.trace.tensor import Tensor
from qcc.support.errors import InvalidType
from qcc.symbolic.precision import EXACT, checked_level


@at_user_line()
def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    experts: Any = None,
    precision: str = EXACT,
    weights: str | None = None,
) -> Any:
    """Returns `x @ w.T + bias` in float32, for an array or a `qcc.formats.Weight`. `precision` is
    as in `qcc.compile`, for this product alone. `weights` first rounds an array to that format.

    With `experts` of shape (..., top), w is a stack (experts, n, k), and each row of the result
    (..., top, n) comes from its own matrix and bias. x is (..., k) or (..., top, k).
    """
    level = checked_level(precision)

    def build(x: Node, w: Any, bias: Node | None, experts: Node | None) -> Node:
        if experts is None:
            return dense.linear(x, w, bias, level)
        return routed.linear(x, w, bias, experts, level)

    if weights is not None:
        if isinstance(w, Tensor | Weight):
            raise InvalidType("linear: weights= rounds an array, not a traced tensor or a Weight")
        name = named.checked_name(weights)
        w = quantize(w, named.for_width(name, np.shape(w)[-1] if np.ndim(w) else 0) or name)
    return traced_with_weights(build, x, w, bias, experts)
