"""Builds `nan_to_num`."""

from typing import Any

import numpy as np

from qcc.frontend.builders.arithmetic import Operand, call, cast, where
from qcc.frontend.graph import Node
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import FLOATS


def nan_to_num(
    x: Node, copy: Any = True, nan: Operand = 0.0, posinf: Operand | None = None,
    neginf: Operand | None = None,
) -> Node:  # fmt: skip
    if not copy:
        raise InvalidValue("nan_to_num takes no copy=False; write `x[...] = np.nan_to_num(x)`")
    if x.dtype not in FLOATS:
        return x
    largest = float(np.nextafter(x.dtype.type(np.inf), x.dtype.type(0)))
    high = cast(largest if posinf is None else posinf, x.dtype)
    low = cast(-largest if neginf is None else neginf, x.dtype)
    finite = where(call(np.equal, x, np.inf), high, where(call(np.equal, x, -np.inf), low, x))
    return where(call(np.isnan, x), cast(nan, x.dtype), finite)
