"""A float64 power that is correctly rounded in nearly all cases, and so exact where it can be.

`exp(y log x)` magnifies the error of the logarithm. So that estimate r is corrected by one Newton
step, `r (1 + y log x - log r)`, with both logarithms taken as pairs of floats. Pointwise arithmetic
is done as written, which is what the error-free sums and products here rely on.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcc.frontend.graph import Node, constant
from qcc.symbolic.dtypes import F64, I64

Apply = Callable[..., Node]
"""Builds a pointwise function of nodes, given its name."""

_LN2 = 0.6931471803691238, 1.9082149292705877e-10
"""The first part has 32 bits, so its product with an exponent is exact."""
_TWO_THIRDS = 2 / 3, 3.700743415417188e-17
_ROOT_HALF_BITS = int(np.float64(0.5**0.5).view(I64))
_SERIES_TERMS = 12
_LARGEST = float(np.finfo(F64).max)


@dataclass(frozen=True)
class _Float:
    node: Node
    apply: Apply

    def _with(self, name: str, other: Any) -> _Float:
        right = (
            other.node if isinstance(other, _Float) else constant(np.array(other, self.node.dtype))
        )
        return _Float(self.apply(name, self.node, right), self.apply)

    def __add__(self, other: Any) -> _Float:
        return self._with("add", other)

    def __sub__(self, other: Any) -> _Float:
        return self._with("sub", other)

    def __mul__(self, other: Any) -> _Float:
        return self._with("mul", other)

    def __truediv__(self, other: Any) -> _Float:
        return self._with("div", other)

    def __lt__(self, other: Any) -> _Float:
        return self._with("lt", other)

    def __lshift__(self, count: int) -> _Float:
        return self._with("shl", count)

    def __rshift__(self, count: int) -> _Float:
        return self._with("shr", count)

    def converted(self, op: str, dtype: np.dtype[Any]) -> _Float:
        return _Float(Node(op, (self.node,), dtype, self.node.shape), self.apply)

    def like(self, number: float) -> _Float:
        return _Float(constant(np.float64(number)), self.apply)

    def choose(self, chosen: _Float, otherwise: _Float) -> _Float:
        return _Float(self.apply("select", self.node, chosen.node, otherwise.node), self.apply)


Pair = tuple[_Float, _Float]
"""A number as a float, and what that float lacks of it."""


def _exact_sum(a: _Float, b: _Float) -> Pair:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _halves(a: _Float) -> Pair:
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def _exact_product(a: _Float, b: _Float) -> Pair:
    product, (a1, a2), (b1, b2) = a * b, _halves(a), _halves(b)
    return product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2


def _product(a: Pair, b: Pair) -> Pair:
    high, low = _exact_product(a[0], b[0])
    return high, low + (a[0] * b[1] + a[1] * b[0])


def _split(x: _Float) -> tuple[_Float, _Float]:
    """Returns n and m, where x is 2^n m, and m lies between the square roots of 1/2 and 2."""
    subnormal = x < 2.0**-1022
    bits = subnormal.choose(x * 2.0**54, x).converted("bitcast", I64)
    n = (bits - _ROOT_HALF_BITS) >> 52
    shift = subnormal.choose(x.like(54), x.like(0))
    return n.converted("cast", F64) - shift, (bits - (n << 52)).converted("bitcast", F64)


def _log(x: _Float) -> Pair:
    """log m = 2 s + 2 s^3 / 3 + 2 s^5 / 5 + ..., where s = (m - 1) / (m + 1)."""
    n, m = _split(x)
    top, bottom = m - 1, _exact_sum(m, x.like(1))
    high = top / bottom[0]
    back = _exact_product(high, bottom[0])
    s = high, (top - back[0] - back[1] - high * bottom[1]) / bottom[0]
    square = _product(s, s)
    tail = x.like(0)
    for k in reversed(range(2, _SERIES_TERMS + 2)):
        tail = (tail + 2 / (2 * k + 1)) * square[0]
    coefficient = _exact_sum(x.like(_TWO_THIRDS[0]), tail)
    rest = _product(_product(square, s), (coefficient[0], coefficient[1] + _TWO_THIRDS[1]))
    total, first_error = _exact_sum(n * _LN2[0], s[0] * 2)
    total, second_error = _exact_sum(total, rest[0])
    return _exact_sum(total, first_error + second_error + (s[1] * 2 + rest[1]) + n * _LN2[1])


def corrected_power(apply: Apply, x: Node, y: Node, estimate: Node) -> Node:
    """Improves an estimate of `x ** y`, for x >= 0. One that is far off, or NaN, is kept."""
    base, exponent, kept = (_Float(node, apply) for node in (x, y, estimate))
    r = (kept < _LARGEST).choose(kept, kept.like(_LARGEST))  # it may only just have overflowed
    wanted, reached = _product(_log(base), (exponent, r.like(0))), _log(r)
    error = (wanted[0] - reached[0]) + (wanted[1] - reached[1])
    corrected = (error * error < 2.0**-60).choose(r + r * error, kept)
    return (base < np.inf).choose((base.like(0) < base).choose(corrected, kept), kept).node
