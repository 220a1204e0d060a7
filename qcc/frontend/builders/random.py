"""Builds random numbers. Each is a hash of a key and of its own position, by SplitMix64, so it
depends neither on the threads nor on the target."""

import math
from collections.abc import Iterable

from qcc.frontend.builders import views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.sizes import dim, iota
from qcc.frontend.graph import Node
from qcc.symbolic.dtypes import F32, F64, I32, I64, U64, DType
from qcc.symbolic.expr import Expr, product
from qcc.symbolic.shapes import Shape

_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)


def _hashed(key: Node, number: Node) -> Node:
    z = (Term(cast(number, U64)) + 1) * _GOLDEN + key
    for shift, factor in _ROUNDS:
        z = z.apply("xor", z.apply("shr", shift)) * factor
    return z.apply("xor", z.apply("shr", 31)).node


def key_of(numbers: Iterable[Expr]) -> Node:
    key = cast(0, U64)
    for number in numbers:
        key = _hashed(key, dim(number))
    return key


def uniform(key: Node, shape: Shape, dtype: DType) -> Node:
    """Returns multiples of the dtype's epsilon, from 0 to below 1, in float32 at least."""
    digits = 53 if dtype == F64 else {"float16": 11, "bfloat16": 8}.get(dtype.name, 24)
    integer, real = (I64, F64) if dtype == F64 else (I32, F32)
    bits = _hashed(key, views.reshaped(iota(product(shape)), shape))
    top = cast(apply("shr", bits, cast(64 - digits, U64)), integer)
    return (Term(cast(top, real)) * 2.0**-digits).node


def normal(key: Node, shape: Shape, dtype: DType) -> Node:
    """Uses the transform of Box and Muller."""
    real = F64 if dtype == F64 else F32
    first, second = (Term(uniform(_hashed(key, cast(n, I64)), shape, real)) for n in (0, 1))
    radius = ((1 - first).apply("log") * -2).apply("sqrt")
    return (radius * (second * (2 * math.pi)).apply("cos")).node
