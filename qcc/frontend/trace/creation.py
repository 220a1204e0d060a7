"""The functions that make new tensors, whose sizes may be run-time sizes.

While a function is traced they give tensors, and otherwise NumPy arrays.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import arithmetic, sizes, views
from qcc.frontend.builders.ratios import Ratio
from qcc.frontend.graph import RECORDER, Node, at_user_line, constant, solver
from qcc.frontend.trace.scalars import Scalar, Size
from qcc.frontend.trace.tensor import Tensor, computed, operand
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import F64, I64, INTEGERS, as_dtype
from qcc.symbolic.expr import Expr


def _finished(node: Node, *operands: Any) -> Any:
    if RECORDER.get():
        return computed(node, operands, array=True)
    if not node.is_static or node.op == "dim":
        raise InvalidType("a run-time size can be used only in a function that is being compiled")
    return np.array(eager.compute(node))


def _converted(value: Any, dtype: Any) -> Node:
    given = operand(value)
    return arithmetic.strong(given) if dtype is None else arithmetic.cast(given, as_dtype(dtype))


@at_user_line()
def asarray(value: Any, dtype: Any = None) -> Any:
    """Returns an array, a number or a size as a tensor, which run-time sizes can then slice."""
    if isinstance(value, Tensor) and not value.is_scalar:
        return value if dtype is None else value.astype(dtype, copy=False)
    if isinstance(value, list | tuple) and _holds_scalar(value):
        return np.concatenate([asarray(item, dtype)[None] for item in value])
    return _finished(_converted(value, dtype), value)


def _holds_scalar(value: Any) -> bool:
    nested = isinstance(value, list | tuple)
    return any(map(_holds_scalar, value)) if nested else isinstance(value, Scalar)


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
    floats = not all(isinstance(bound, Size | int | np.integer) for bound in bounds)
    if not any(isinstance(bound, Scalar) for bound in bounds) and (floats or not RECORDER.get()):
        return _finished(constant(_static_range(bounds, dtype)))
    dtype = as_dtype((F64 if floats else I64) if dtype is None else dtype)
    # Floats such as 0.5 are scaled to integers, which the solver can count.
    ratios = list(map(_exact_ratio, bounds))
    scale = Expr.of(max(ratio.bottom.offset for ratio in ratios))
    first, last, stride = (replace(r, top=r.top * scale).truncated() for r in ratios)
    count = sizes.range_length(first, last, stride)
    if dtype in INTEGERS:  # NumPy converts the first two numbers, and repeats their difference
        first, second = (solver().truncate_divide(n, scale) for n in (first, first + stride))
        return _finished(arithmetic.cast(sizes.iota(count, first, second - first), dtype))
    values = sizes.iota(count, first, stride)
    if floats:
        values = arithmetic.call(np.divide, values, scale.offset)
    return _finished(arithmetic.cast(values, dtype))


def _static_range(bounds: tuple[Any, ...], dtype: Any) -> Any:
    try:
        return np.arange(*bounds, dtype=dtype and as_dtype(dtype))
    except (ZeroDivisionError, ValueError, MemoryError) as error:
        raise InvalidValue(f"arange{bounds}: {error}") from None
    except TypeError as error:
        raise InvalidType(f"arange{bounds}: {error}") from None


def _exact_ratio(bound: Any) -> Ratio:
    if not isinstance(bound, Scalar | float | np.floating):
        return Ratio(sizes.as_expr(bound, "each of arange's bounds"))
    ratio = bound.exact if isinstance(bound, Scalar) else Ratio.of(float(bound))
    if ratio is None or not ratio.exact:
        raise InvalidValue(
            f"the length of this range depends on how a float rounds ({bound}); "
            "write `start + step * qcc.arange(count)`"
        )
    return ratio
