"""The functions that make new tensors, whose sizes may be run-time sizes.

While a function is traced they give tensors, and otherwise NumPy arrays.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import arithmetic, sizes, views
from qcc.frontend.graph import RECORDER, Node, at_user_line, constant
from qcc.frontend.trace.scalars import Scalar, Size
from qcc.frontend.trace.tensor import Tensor, operand
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import F64, as_dtype
from qcc.symbolic.expr import Expr


def _finished(node: Node) -> Any:
    if RECORDER.get():
        return Tensor(node)
    if not node.is_static or node.op == "dim":
        raise InvalidType("a run-time size can be used only in a function that is being compiled")
    return np.array(eager.compute(node))


def _converted(value: Any, dtype: Any) -> Node:
    given = operand(value)
    return arithmetic.strong(given) if dtype is None else arithmetic.cast(given, as_dtype(dtype))


@at_user_line()
def asarray(value: Any, dtype: Any = None) -> Any:
    """Returns an array, a number or a size as a tensor, which run-time sizes can then slice."""
    if isinstance(value, Tensor):
        return value if dtype is None else value.astype(dtype, copy=False)
    if isinstance(value, list | tuple) and any(isinstance(item, Scalar) for item in value):
        parts = [asarray(item, dtype).reshape(1) for item in value]
        return np.concatenate(parts)
    return _finished(_converted(value, dtype))


@at_user_line()
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    """Returns a tensor of this shape that holds `fill_value`, which may be a size or a tensor."""
    return _finished(views.broadcast_to(_converted(fill_value, dtype), shape))


def zeros(shape: Any, dtype: Any = F64) -> Any:
    """Returns a tensor of zeros."""
    return full(shape, 0, dtype or F64)


def ones(shape: Any, dtype: Any = F64) -> Any:
    """Returns a tensor of ones."""
    return full(shape, 1, dtype or F64)


@at_user_line()
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    """Returns the numbers from `start` up to `stop`, or down to it, as `numpy.arange` does."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    floats = [bound for bound in bounds if isinstance(bound, float | np.floating)]
    if not any(isinstance(bound, Size) for bound in bounds) and (floats or not RECORDER.get()):
        return _finished(constant(_static_range(bounds, dtype)))
    # Floats such as 0.5 are scaled to integers, which the solver can count.
    fractions = {float(bound): _fraction(bound) for bound in floats}
    scale = math.lcm(*(fraction.denominator for fraction in fractions.values()))
    first, last, stride = (
        Expr.of(int(fractions[float(bound)] * scale))
        if isinstance(bound, float | np.floating)
        else sizes.as_expr(bound, "each of arange's bounds") * scale
        for bound in bounds
    )
    values = sizes.iota(sizes.range_length(first, last, stride), first, stride)
    if floats:
        values = arithmetic.call(np.divide, values, scale)
    return _finished(values if dtype is None else arithmetic.cast(values, as_dtype(dtype)))


def _static_range(bounds: tuple[Any, ...], dtype: Any) -> Any:
    try:
        return np.arange(*bounds, dtype=dtype and as_dtype(dtype))
    except (ZeroDivisionError, ValueError, MemoryError) as error:
        raise InvalidValue(f"arange{bounds}: {error}") from None
    except TypeError as error:
        raise InvalidType(f"arange{bounds}: {error}") from None


def _fraction(number: Any) -> Fraction:
    if (fraction := sizes.dyadic(number)) is None:
        raise InvalidValue(
            f"the length of a range with the float {number} and a run-time size depends on "
            "rounding; write `start + step * qcc.arange(count)`"
        )
    return fraction
