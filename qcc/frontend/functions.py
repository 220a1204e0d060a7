"""The functions of the graph language. On plain arrays they compute at once, in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qcc.core import dtypes
from qcc.core.errors import InvalidValue
from qcc.frontend import arithmetic, views
from qcc.frontend.graph import Node, at_user_line
from qcc.frontend.tensor import Tensor, operand


@at_user_line()
def _trace(build: Callable[..., Node], *values: Any) -> Any:
    result = build(*map(operand, values))
    return Tensor(result) if any(isinstance(value, Tensor) for value in values) else result.array


def _floating(name: str, x: Any) -> Any:
    return _trace(lambda value: arithmetic.floating(name, value), x)


def _ufunc(ufunc: np.ufunc, *values: Any) -> Any:
    return _trace(lambda *operands: arithmetic.call(ufunc, *operands), *values)


@at_user_line()
def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, for int8 or uint8 operands. The result is the exact sum, in int32."""
    left, right = (arithmetic.strong(operand(value)) for value in (a, b))
    product = views.matmul(left, right)
    if left.array is None or right.array is None:
        return Tensor(product)
    exact = left.array.astype(dtypes.F64) @ right.array.astype(dtypes.F64)
    if np.any(exact != dtypes.cast(exact, dtypes.I32)):
        raise InvalidValue("the sum overflows int32")
    return exact.astype(dtypes.I32)


@at_user_line()
def gelu(x: Any, approximate: str = "none") -> Any:
    """`x` times the normal distribution function: exactly, or in the "tanh" approximation."""
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise InvalidValue(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    return _floating("gelu" if approximate == "none" else "gelu_tanh", x)


def relu(x: Any) -> Any:
    """`maximum(x, 0)`."""
    return maximum(x, 0)


def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    return _floating("silu", x)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _floating("sigmoid", x)


def tanh(x: Any) -> Any:
    return _floating("tanh", x)


def erf(x: Any) -> Any:
    return _floating("erf", x)


def exp(x: Any) -> Any:
    return _floating("exp", x)


def log(x: Any) -> Any:
    return _floating("log", x)


def sqrt(x: Any) -> Any:
    return _floating("sqrt", x)


def abs(x: Any) -> Any:
    return _ufunc(np.absolute, x)


def round(x: Any) -> Any:
    """To the nearest integer, with ties to even. The dtype stays."""
    return _trace(arithmetic.round_to_even, x)


def maximum(a: Any, b: Any) -> Any:
    """As in NumPy, NaN on either side gives NaN."""
    return _ufunc(np.maximum, a, b)


def minimum(a: Any, b: Any) -> Any:
    """As in NumPy, NaN on either side gives NaN."""
    return _ufunc(np.minimum, a, b)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """`minimum(maximum(x, min), max)`. A bound may be None."""

    def build(value: arithmetic.Operand, *bounds: arithmetic.Operand) -> Node:
        given = iter(bounds)
        return arithmetic.clip(value, *(None if b is None else next(given) for b in (min, max)))

    return _trace(build, x, *(bound for bound in (min, max) if bound is not None))


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, and `b` elsewhere."""
    return _trace(arithmetic.where, condition, a, b)
