"""Builds the reductions that are made of others: `argmax`, `any`, `var`, `norm` and their kin."""

import math
from numbers import Real
from typing import Any

import numpy as np

from qcc.frontend.builders import layers, reductions, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast, power, where
from qcc.frontend.builders.sizes import counting_dtype, dim, unfolded_iota
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import BOOL, F64, FLOATS, I64, DType, working_dtype
from qcc.symbolic.expr import ONE, ZERO, Expr, at_most, minimum, product

_GROUP, _FEWEST_GROUPS = 2048, 16


def position_of(kind: str, x: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    """Returns where the "max" or "min" first is. If there is a NaN, only NaNs are candidates."""
    if axis is None:
        found = position_of(kind, views.reshape(x, -1), 0)
        return views.reshaped(found, [ONE] * len(x.shape)) if keepdims else found
    axis = views.axis_number(axis, len(x.shape))
    solver().require(x.shape[axis] - 1, f"the arg{kind} of no elements has no value")
    if not _is_long_input(x):
        return _first_extreme(kind, x, axis, keepdims)
    found = _by_groups(kind, x)
    return views.reshaped(found, [ONE]) if keepdims else found


def _first_extreme(kind: str, x: Node, axis: int = 0, keepdims: bool = False) -> Node:
    miss = call(np.not_equal, x, reductions.extreme(kind, x, axis, keepdims=True))
    if x.dtype in FLOATS:
        miss = apply("and", miss, apply("eq", x, x))
    dtype = counting_dtype(x.shape[axis])
    counted = views.reshaped(
        unfolded_iota(x.shape[axis]), [x.shape[axis], *[ONE] * len(x.shape[axis + 1 :])]
    )
    places = where(miss, int(np.iinfo(dtype).max), cast(counted, dtype))
    return cast(reductions.extreme("min", places, axis, keepdims=keepdims), I64)


def _is_long_input(x: Node) -> bool:
    """Whether a vector may be long, and is in memory already, as a gather needs."""
    is_long = len(x.shape) == 1 and not at_most(x.shape[0], _FEWEST_GROUPS * _GROUP)
    while x.op == "reshape":
        x = x.operands[0]
    return is_long and x.op in ("input", "parameter") and not x.location


def _by_groups(kind: str, x: Node) -> Node:
    """Reads a vector once, for each group's extreme, and then searches only the best group."""
    (length,) = x.shape
    end = length // _GROUP * _GROUP
    groups = views.reshaped(slicing.window(x, 0, ZERO, end), [length // _GROUP, Expr.of(_GROUP)])
    rest = views.expand_dims(slicing.window(x, 0, end, length % _GROUP), 0)
    extremes = [reductions.extreme(kind, part, 1, empty=1) for part in (groups, rest)]
    start = call(np.multiply, _first_extreme(kind, layers.concat(extremes, 0)), _GROUP)
    places = apply("add", start, unfolded_iota(minimum(length, _GROUP)))
    group = layers.take(x, apply("minimum", places, dim(length - 1)), 0, clamped=True)
    return apply("add", start, _first_extreme(kind, group))


def truth(kind: str, x: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    """`any` is the "max" of bools, and `all` their "min"."""
    return reductions.extreme(kind, cast(x, BOOL), axis, keepdims=keepdims, empty=1)


def _widened(x: Node) -> tuple[Node, DType]:
    """Returns x in a dtype whose squares keep their digits, and the result's dtype."""
    dtype = x.dtype if x.dtype in FLOATS else F64
    return cast(x, working_dtype(dtype)), dtype


def _variance(x: Node, axis: Any, ddof: Any, keepdims: bool) -> Node:
    """The mean is subtracted before squaring, since the difference of two sums would cancel."""
    centred = apply("sub", x, reductions.mean(x, axis, keepdims=True))
    squares = reductions.total(apply("mul", centred, centred), axis, keepdims=keepdims)
    count = dim(product(x.shape[a] for a in reductions.sorted_axes(x, axis)))
    freedom = call(np.maximum, call(np.subtract, count, _number(ddof, "ddof")), 0)
    return apply("div", squares, cast(freedom, x.dtype))


def _number(value: Any, name: str) -> float:
    if not isinstance(value, Real):
        raise InvalidValue(f"{name} must be a number, got {value!r}")
    return float(value)


def var(x: Node, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Node:
    wide, dtype = _widened(x)
    return cast(_variance(wide, axis, ddof, keepdims), dtype)


def std(x: Node, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Node:
    wide, dtype = _widened(x)
    return cast(apply("sqrt", _variance(wide, axis, ddof, keepdims)), dtype)


def norm(x: Node, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node:
    (wide, dtype), axes = _widened(x), reductions.sorted_axes(x, axis)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise InvalidValue(f"norm takes one axis or two, got {len(axes)}")
    if ord is None or (ord == "fro" and len(axes) == 2):
        result = _vector_norm(wide, 2, axes)
    elif len(axes) == 1:
        result = _vector_norm(wide, _number(ord, "the order of a vector's norm"), axes)
    elif ord in (1, -1, math.inf, -math.inf):
        inner, outer = (axis or axes)[:: 1 if abs(ord) == 1 else -1]
        result = _vector_norm(_vector_norm(wide, 1, inner), ord * math.inf, outer)
    else:
        raise InvalidValue(f"the order of a matrix's norm must be 'fro', ±1 or ±inf, got {ord!r}")
    return cast(result if keepdims else views.squeeze(result, axes), dtype)


def _vector_norm(x: Node, order: float, axis: Any) -> Node:
    if order == math.inf:
        largest = reductions.extreme("max", apply("abs", x), axis, keepdims=True, empty=1)
        return call(np.maximum, largest, 0)
    if order == -math.inf:
        return reductions.extreme("min", apply("abs", x), axis, keepdims=True)
    if order == 0:
        return reductions.total(call(np.not_equal, x, 0), axis, x.dtype, keepdims=True)
    terms = power(x if order == 2 else apply("abs", x), cast(order, F64))
    return power(reductions.total(terms, axis, keepdims=True), cast(1 / order, F64))
