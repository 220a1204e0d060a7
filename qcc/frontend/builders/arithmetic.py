"""Builds NumPy's promotion and ufuncs from the pointwise functions that the IR has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qcc.frontend.builders import conform
from qcc.frontend.builders.sizes import Weak
from qcc.frontend.graph import Node, constant
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import BOOL, F64, FLOATS, I8, INTEGERS, DType
from qcc.symbolic.expr import maximum, minimum
from qcc.symbolic.functions import FUNCTIONS

Operand = Node | Weak | int | float
"""A Python number is weak: it takes the type of the tensor beside it."""

_MAX_EXPONENT = 64
_MAX_ROUNDED_EXPONENT = 3
"""A root or a reciprocal is rounded, and a power magnifies that."""


def apply(name: str, *operands: Node) -> Node:
    function = FUNCTIONS[name]
    dtype = function.result_dtype([node.dtype for node in operands])
    nodes, shape = conform.broadcast(operands)
    operands = tuple(nodes)
    if all(node.array is not None for node in operands):
        with np.errstate(all="ignore"):
            return constant(function.meaning(*(node.array for node in operands)))
    return Node(name, operands, dtype, shape)


def cast(value: Operand, dtype: DType, lazily: bool = False) -> Node:
    """Converts a value. A constant is folded, unless `lazily` leaves that to the passes, which
    may never need the whole converted copy."""
    if isinstance(value, Weak):
        value.check_fits(dtype)
        value = value.node
    if not isinstance(value, Node):
        try:
            with np.errstate(all="ignore"):
                return constant(np.array(value, dtype))
        except (OverflowError, ValueError, TypeError):
            raise InvalidValue(f"the number {value} does not fit in {dtype}") from None
    if value.dtype == dtype:
        return value
    if value.array is not None and not lazily:
        return constant(dtypes.cast(value.array, dtype))
    return Node("cast", (value,), dtype, value.shape)


def strong(value: Operand) -> Node:
    """Returns the value as a node, so that a Python number gets a dtype of its own."""
    if isinstance(value, Node | Weak):
        return value.node if isinstance(value, Weak) else value
    return constant(value)


def promote(ufunc: np.ufunc, operands: Sequence[Operand]) -> list[Node]:
    """Returns the operands, cast to the types that NumPy would compute this ufunc in."""
    if not any(isinstance(value, Node) for value in operands):
        operands = [strong(value) for value in operands]
    operands = [_computable(v) if isinstance(v, Node) else v for v in operands]
    given = list(map(_promotes_as, operands))
    try:
        resolved = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))
    except TypeError:
        names = " and ".join(getattr(item, "__name__", str(item)) for item in given)
        raise InvalidType(f"{ufunc.__name__} does not take {names}") from None
    return [cast(v, dtypes.as_dtype(t)) for v, t in zip(operands, resolved, strict=False)]


def _computable(node: Node) -> Node:
    return cast(node, I8) if node.dtype in dtypes.NARROW_INTEGERS else node


def _promotes_as(value: Operand) -> Any:
    if isinstance(value, Node | Weak):
        return value.kind if isinstance(value, Weak) else value.dtype
    return type(value)


def floating(name: str, value: Operand) -> Node:
    """Applies a function of floats. Integers are promoted as for `np.tanh`."""
    return apply(name, *promote(np.tanh, [value]))


def where(condition: Operand, chosen: Operand, otherwise: Operand) -> Node:
    return apply("select", cast(strong(condition), BOOL), *promote(np.maximum, [chosen, otherwise]))


def clip(value: Operand, low: Operand | None, high: Operand | None) -> Node:
    result = strong(value)
    limits = dtypes.integer_range(result.dtype) if result.dtype in INTEGERS else None
    # As in NumPy, a Python integer beyond the type's range is no bound at all.
    if limits and isinstance(low, Weak) and low.size is not None:
        low = Weak.of(maximum(low.size, limits[0]))
    if limits and isinstance(high, Weak) and high.size is not None:
        high = Weak.of(minimum(high.size, min(limits[1], 2**62)))
    if low is not None and not (limits and isinstance(low, int) and low < limits[0]):
        result = call(np.maximum, result, low)
    if high is not None and not (limits and isinstance(high, int) and high > limits[1]):
        result = call(np.minimum, result, high)
    return result


def round_to_even(value: Operand) -> Node:
    node = strong(value)
    return node if node.dtype in INTEGERS else call(np.rint, node)


def call(ufunc: np.ufunc, *operands: Operand) -> Node:
    name = ufunc.__name__
    if name not in _UFUNCS:
        raise InvalidType(f"numpy.{name} is not supported on traced tensors")
    if name in _COMPARISONS:
        operands = _comparable(*operands)
    if name.startswith("logical_"):
        operands = tuple(cast(strong(value), BOOL) for value in operands)
    promoted = promote(ufunc, operands)
    try:
        return _UFUNCS[name](*promoted)
    except InvalidType:
        names = " and ".join(str(node.dtype) for node in promoted)
        raise InvalidType(f"{name} of {names} is not supported; cast with astype first") from None


def _comparable(*operands: Operand) -> tuple[Operand, ...]:
    """Replaces a Python integer beyond the other operand's range by an infinity, since NumPy
    compares an integer array with any Python integer."""
    if any(isinstance(v, Node) and v.dtype in INTEGERS for v in operands):
        operands = tuple(v.node if isinstance(v, Weak) and v.kind is int else v for v in operands)
    for node, number in (operands, operands[::-1]):
        if isinstance(node, Node) and node.dtype in INTEGERS and isinstance(number, int):
            low, high = dtypes.integer_range(node.dtype)
            if not low <= number <= high:
                beyond = np.inf if number > high else -np.inf
                return tuple(v if v is node else beyond for v in operands)
    return operands


def _or_on_bool(name: str, logical: str) -> Callable[..., Node]:
    return lambda a, b: apply(logical if a.dtype == BOOL else name, a, b)


def _rounding(name: str) -> Callable[..., Node]:
    return lambda x: apply(name, x) if x.dtype in FLOATS else x


def _invert(x: Node) -> Node:
    return apply("xor", x, constant(~np.zeros((), x.dtype)))


def _floor_divide(a: Node, b: Node) -> Node:
    return apply("floor_divide" if a.dtype in FLOATS else "floordiv", a, b)


def truncated_quotient(a: Node, b: Node) -> Node:
    """Divides integers as C does, toward zero."""
    floor = apply("floordiv", a, b)
    inexact = apply("and", apply("ne", apply("mul", floor, b), a), call(np.less, floor, 0))
    return apply("add", floor, cast(inexact, a.dtype))


def _fmod(a: Node, b: Node) -> Node:
    if a.dtype in FLOATS:
        return apply("fmod", a, b)
    rest = _remainder(a, b)
    opposed = apply("and", call(np.not_equal, rest, 0), call(np.less, apply("xor", a, b), 0))
    return where(opposed, apply("sub", rest, b), rest)


def _remainder(a: Node, b: Node) -> Node:
    if a.dtype in FLOATS:
        return apply("remainder", a, b)
    zero = cast(0, a.dtype)
    rest = apply("sub", a, apply("mul", apply("floordiv", a, b), b))
    return apply("select", apply("eq", b, zero), zero, rest)


def _sign(x: Node) -> Node:
    zero, one = cast(0, x.dtype), cast(1, x.dtype)
    rest = apply("select", apply("lt", x, zero), apply("neg", one), apply("add", x, zero))
    return apply("select", apply("lt", zero, x), one, rest)


def power(base: Node, exponent: Node) -> Node:
    """Raises to a power, in the base's dtype. A small constant exponent is multiplied out."""
    value = math.nan if exponent.array is None or exponent.shape else float(exponent.array)
    is_whole = value.is_integer() and abs(value) <= _MAX_EXPONENT
    if base.dtype not in FLOATS:
        if is_whole and value < 0:
            raise InvalidValue("an integer cannot be raised to a negative power")
        if is_whole:
            return _multiplied_out(base, int(value))
        if exponent.dtype in INTEGERS:
            return _integer_power(base, exponent)
        return cast(apply("power", cast(base, F64), cast(exponent, F64)), base.dtype)
    if value == 0.5:
        return apply("sqrt", base)
    wide = cast(base, dtypes.working_dtype(base.dtype))
    if is_whole and value >= 0:
        return cast(_multiplied_out(wide, int(value)), base.dtype)
    if (2 * value).is_integer() and abs(value) <= _MAX_ROUNDED_EXPONENT:
        return cast(_by_root_or_reciprocal(wide, value), base.dtype)
    if exponent.dtype not in FLOATS or exponent.dtype == F64:  # float32 may not hold it
        wide = cast(base, F64)
    return cast(apply("power", wide, cast(exponent, wide.dtype)), base.dtype)


def _multiplied_out(base: Node, count: int) -> Node:
    if count == 0:
        return Node("broadcast", (cast(1, base.dtype),), base.dtype, base.shape)
    result = base
    for bit in f"{count:b}"[1:]:
        result = apply("mul", result, result)
        result = apply("mul", result, base) if bit == "1" else result
    return result


def _by_root_or_reciprocal(base: Node, exponent: float) -> Node:
    """The reciprocal comes first, since a product could overflow where the power does not."""
    if not exponent.is_integer():  # then `pow` takes -0 and -inf as positive
        base = where(call(np.equal, base, -np.inf), np.inf, call(np.add, base, 0))
    if exponent == -0.5:
        return call(np.reciprocal, apply("sqrt", base))
    base = call(np.reciprocal, base) if exponent < 0 else base
    whole = _multiplied_out(base, int(abs(exponent)))
    return whole if exponent.is_integer() else apply("mul", whole, apply("sqrt", base))


def _by_squaring(base: Node, exponent: Node, bits: int) -> Node:
    result = cast(1, base.dtype)
    for bit in range(bits):
        is_set = call(np.not_equal, call(np.bitwise_and, call(np.right_shift, exponent, bit), 1), 0)
        result, base = where(is_set, apply("mul", result, base), result), apply("mul", base, base)
    return result


def _integer_power(base: Node, exponent: Node) -> Node:
    """Computes a power that wraps. A negative one truncates to 0, unless the base is 1 or -1."""
    result = _by_squaring(base, exponent, 8 * exponent.dtype.itemsize)
    vanishes = apply("and", call(np.less, exponent, 0), call(np.not_equal, apply("abs", base), 1))
    return where(vanishes, 0, result)


_COMPARISONS: dict[str, Callable[..., Node]] = {
    "equal": partial(apply, "eq"),
    "not_equal": partial(apply, "ne"),
    "less": partial(apply, "lt"),
    "less_equal": partial(apply, "le"),
    "greater": lambda a, b: apply("lt", b, a),
    "greater_equal": lambda a, b: apply("le", b, a),
}
_RENAMED = {
    "subtract": "sub", "divide": "div", "negative": "neg",
    "rint": "round", "fabs": "abs", "left_shift": "shl", "right_shift": "shr",
    "sqrt": "sqrt", "exp": "exp", "log": "log", "tanh": "tanh", "erf": "erf", "expit": "sigmoid",
    **{name: name for name in ("sin", "cos", "tan", "arctan2", "expm1", "log1p", "log2", "log10")},
    **{f"{kind}_{op}": op for kind in ("bitwise", "logical") for op in ("and", "or", "xor")},
}  # fmt: skip
_UFUNCS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **{name: partial(apply, function) for name, function in _RENAMED.items()},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    "add": _or_on_bool("add", "or"),
    "multiply": _or_on_bool("mul", "and"),
    "maximum": _or_on_bool("maximum", "or"),
    "minimum": _or_on_bool("minimum", "and"),
    "absolute": lambda x: x if x.dtype == BOOL else apply("abs", x),
    "positive": lambda x: x,
    "square": lambda x: apply("mul", x, x),
    "reciprocal": lambda x: apply("div", cast(1, x.dtype), x),
    "invert": _invert,
    "logical_not": _invert,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "remainder": _remainder,
    "sign": _sign,
    "power": power,
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: call(np.equal, call(np.absolute, x), np.inf),
    "isfinite": lambda x: call(np.less, call(np.absolute, x), np.inf),
}
