"""The pointwise functions: one row each, with the types it takes and what it means in NumPy.

The dialects make an op of each row, and the evaluator calls `meaning`. Back ends implement only
the primitives. The `expand-math` pass writes the other functions in terms of those.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from qcc.support.errors import InvalidIndex, InvalidType
from qcc.symbolic.dtypes import (
    BOOL,
    COMPUTED,
    F32,
    F64,
    FLOATS,
    INTEGERS,
    Array,
    DType,
    integer_range,
)

NUMBERS = INTEGERS + FLOATS
BITS = (BOOL, *INTEGERS)


@dataclass(frozen=True)
class Function:
    name: str
    arity: int
    dtypes: tuple[DType, ...]
    meaning: Callable[..., Any]
    primitive: bool = True
    compares: bool = False
    costly: bool = False  # worth storing rather than computing again
    optional: bool = False  # only some targets have it

    def result_dtype(self, operands: Sequence[DType]) -> DType:
        if len(operands) != self.arity:
            raise InvalidType(f"{self.name} takes {self.arity} operands, got {len(operands)}")
        if self.name == "select":
            if operands[0] != BOOL:
                raise InvalidType(f"select takes a bool condition, got {operands[0]}")
            operands = operands[1:]
        if len(set(operands)) > 1:
            got = " and ".join(map(str, operands))
            raise InvalidType(f"{self.name} takes operands of one dtype, got {got}")
        if operands[0] not in self.dtypes:
            raise InvalidType(
                f"{self.name} does not take {operands[0]}; "
                f"it takes {', '.join(map(str, self.dtypes))}"
            )
        return BOOL if self.compares else operands[0]


def _exact(name: str, formula: Callable[..., Any], arity: int = 1) -> Function:
    """Returns a function whose meaning is its formula in float64, rounded at the end."""

    def meaning(*operands: Array) -> Array:
        return np.asarray(formula(*(x.astype(F64) for x in operands))).astype(operands[0].dtype)

    return Function(name, arity, FLOATS, meaning, primitive=False, costly=True)


_erf = np.vectorize(math.erf, otypes=[F64])
_erfc = np.vectorize(math.erfc, otypes=[F64])


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: Array) -> Array:
    # 0.5 (1 + tanh u) is sigmoid(2 u), which does not cancel for negative u.
    return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _fma(a: Array, b: Array, c: Array) -> Array:
    wide = F64 if a.dtype == F32 else np.longdouble
    return (a.astype(wide) * b.astype(wide) + c.astype(wide)).astype(a.dtype)


def _fraction(x: Array) -> Array:
    """`x - floor(x)`, rounded down, and 0 for an infinity."""
    exact = np.where(np.isinf(x), 0, x.astype(F64) - np.floor(x)).clip(max=1 - 2.0**-24)
    return np.where((near := exact.astype(F32)) > exact, np.nextafter(near, np.float32(0)), near)


def _scale(x: Array, exponent: Array) -> Array:
    return (x * np.exp2(np.floor(exponent).clip(-300, 300).astype(F64))).astype(F32)


def _hf32(x: Array) -> Array:
    bits = x.view(np.uint32)
    rounded = np.asarray((bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000, np.uint32)
    return np.where(np.isnan(x), np.float32("nan"), rounded.view(F32))


_TABLE = (
    Function("add", 2, NUMBERS, np.add),
    Function("sub", 2, NUMBERS, np.subtract),
    Function("mul", 2, NUMBERS, np.multiply),
    Function("div", 2, FLOATS, np.divide, costly=True),
    Function("fma", 3, (F32, F64), _fma),
    Function("neg", 1, NUMBERS, np.negative),
    Function("abs", 1, NUMBERS, np.abs),
    Function("sqrt", 1, FLOATS, np.sqrt, costly=True),
    Function("round", 1, FLOATS, np.rint),
    Function("floor", 1, FLOATS, np.floor),
    Function("ceil", 1, FLOATS, np.ceil),
    Function("trunc", 1, FLOATS, np.trunc),
    Function("and", 2, BITS, np.bitwise_and),
    Function("or", 2, BITS, np.bitwise_or),
    Function("xor", 2, BITS, np.bitwise_xor),
    Function("shl", 2, INTEGERS, np.left_shift),
    Function("shr", 2, INTEGERS, np.right_shift),
    Function("floordiv", 2, INTEGERS, np.floor_divide, costly=True),
    Function("eq", 2, COMPUTED, np.equal, compares=True),
    Function("ne", 2, COMPUTED, np.not_equal, compares=True),
    Function("lt", 2, COMPUTED, np.less, compares=True),
    Function("le", 2, COMPUTED, np.less_equal, compares=True),
    Function("select", 3, COMPUTED, np.where),
    # Of 0.0 and -0.0 these may give either.
    Function("fast_maximum", 2, (F32,), np.maximum, optional=True),
    Function("fast_minimum", 2, (F32,), np.minimum, optional=True),
    # Within 2 ulp, and with subnormal numbers flushed to zero.
    Function("fast_exp2", 1, (F32,), np.exp2, optional=True),
    Function("fast_reciprocal", 1, (F32,), np.reciprocal, optional=True),
    Function("fraction", 1, (F32,), _fraction, optional=True),
    Function("scale", 2, (F32,), _scale, optional=True),
    Function("hf32", 1, (F32,), _hf32, primitive=False),  # to ten fraction bits, ties to even
    # Its operand as it is, which `fuse` stores and never computes again where it is used.
    Function("keep", 1, COMPUTED, np.asarray, primitive=False),
    Function("maximum", 2, NUMBERS, np.maximum, primitive=False),
    Function("minimum", 2, NUMBERS, np.minimum, primitive=False),
    Function("fmod", 2, FLOATS, np.fmod, primitive=False, costly=True),
    Function("remainder", 2, FLOATS, np.remainder, primitive=False, costly=True),
    Function("floor_divide", 2, FLOATS, np.floor_divide, primitive=False, costly=True),
    _exact("exp", np.exp),
    _exact("expm1", np.expm1),
    _exact("log", np.log),
    _exact("log1p", np.log1p),
    _exact("log2", np.log2),
    _exact("log10", np.log10),
    _exact("sin", np.sin),
    _exact("cos", np.cos),
    _exact("tan", np.tan),
    _exact("arctan2", np.arctan2, arity=2),
    _exact("power", np.power, arity=2),
    _exact("tanh", np.tanh),
    _exact("erf", _erf),
    _exact("sigmoid", _sigmoid),
    _exact("silu", lambda x: x * _sigmoid(x)),
    _exact("gelu", lambda x: 0.5 * x * _erfc(-x / math.sqrt(2))),
    _exact("gelu_tanh", _gelu_tanh),
)

REDUCTIONS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
"""This maps each reduction to the function that it combines elements with."""
EXTREMES = ("max", "min")
"""These reductions may take their elements in any order, and more than once."""


def identity(reduction: str, dtype: DType) -> float:
    """Returns the identity element of a reduction."""
    low, high = (-math.inf, math.inf) if dtype in FLOATS else integer_range(dtype)
    return {"sum": 0, "prod": 1, "max": low, "min": high}[reduction]


def combiner(reduction: str) -> np.ufunc:
    return cast(np.ufunc, FUNCTIONS[REDUCTIONS[reduction]].meaning)


def reduce(reduction: str, values: Array, axis: int) -> Array:
    """Reduces along an axis. Floats are summed in float64, so that the order does not matter."""
    dtype, combine = values.dtype, combiner(reduction)
    wide = values.astype(F64) if dtype in FLOATS else values
    result = combine.reduce(wide, axis, wide.dtype, initial=identity(reduction, dtype))
    return np.asarray(result).astype(dtype)


def take(table: Array, indices: Array, axis: int) -> Array:
    count = table.shape[axis]
    for stray in indices[(indices < -count) | (indices >= count)].flat[:1]:
        raise InvalidIndex(f"index {stray} is out of range for an axis of size {count}")
    return np.asarray(np.take(table, indices, axis))


FUNCTIONS = {function.name: function for function in _TABLE}
