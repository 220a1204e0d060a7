"""Conditions on a tensor's values, which end a call with an error."""

import numpy as np

from qcc.frontend.builders import layers, reductions
from qcc.frontend.builders.arithmetic import Operand, apply, call, cast, where
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node, constant
from qcc.symbolic.dtypes import I64
from qcc.symbolic.expr import Expr


def within(x: Node, low: Operand, high: Expr) -> Node:
    return apply("and", call(np.less_equal, low, x), call(np.less_equal, x, dim(high)))


def checked(x: Node, holds: Node, message: str) -> Node:
    """Returns numbers unchanged, through a lookup that fails unless all elements hold."""
    faults = reductions.reduce("sum", where(holds, cast(0, I64), cast(1, I64)), None)
    zero = layers.take(constant(np.zeros(1, x.dtype)), faults, 0)
    zero.fields["message"] = message
    return apply("add", x, zero)
