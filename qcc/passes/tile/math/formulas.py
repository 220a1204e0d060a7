"""Expands the functions that no target has into float32 and float64 arithmetic."""

import math
from collections.abc import Callable, Sequence
from decimal import Context
from fractions import Fraction
from functools import reduce

import numpy as np
from numpy.polynomial import Polynomial

from qcc.passes.tile.math import polynomials
from qcc.passes.tile.math.value import Value, pieces, where, where_rarely
from qcc.symbolic.dtypes import F32, FLOATS, I32, U32, U64

_LOG2_E = math.log2(math.e)
_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)

# ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
LN2 = {4: (0.693359375, -2.12194440054690583e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}


def _format(x: Value) -> tuple[int, int]:
    """Returns a float type's count of fraction bits, and its exponent bias."""
    info = np.finfo(x.dtype)
    return int(info.nmant), int(info.maxexp) - 1


def _rounder(x: Value) -> float:
    """Returns the magic number that, when added, rounds to an integer in the sum's lowest bits."""
    return 1.5 * 2.0 ** _format(x)[0]


def _exp2(x: Value, coefficients: tuple[float, ...]) -> tuple[Value, Value]:
    """Returns 2^x in float32 as two factors, for x in [-127, 128]. The ends give 0 and infinity."""
    if "fast_exp2" in x.native:
        return x.like(1), x.apply("fast_exp2")
    magic = _rounder(x) + 127
    rounded = x + magic
    return (x - (rounded - magic)).polynomial(coefficients), (rounded.bits << 23).view(F32)


def _scaled_exp2(x: Value, coefficients: tuple[float, ...]) -> Value:
    """Returns 2^x for any x, on a target that has "scale". The fraction is in [0, 1), so the
    polynomial is shifted to that interval."""
    moved = Polynomial(coefficients)(Polynomial([-0.5, 1])) * math.sqrt(2)
    return x.apply("fraction").polynomial(moved.coef.tolist()).apply("scale", x)


def _reduce(x: Value) -> tuple[Value, Value]:
    """Range reduction: returns the integer n and the small p for which e^x is 2^n (1 + p)."""
    magic, (high, low) = _rounder(x), LN2[x.dtype.itemsize]
    rounded = x.fma(_LOG2_E, magic)
    n = rounded - magic
    r = n.fma(-low, n.fma(-high, x))
    taylor = [1 / math.factorial(k) for k in range(2, 8 if x.dtype == F32 else 14)]
    return rounded.bits - x.like(magic).bits, (r * r).fma(r.polynomial(taylor), r)


def _power_of_two(n: Value, like: Value) -> Value:
    fraction, bias = _format(like)
    return ((n + bias) << fraction).view(like.dtype)


def _has_tables(x: Value) -> bool:
    return x.dtype == F32 and {"lookup", "scale"} <= x.native


def _exp_by_table(x: Value) -> Value:
    """Returns e^x from a table of 2^(i/16), which leaves only a short polynomial."""
    magic, (high, low) = _rounder(x) / 16, LN2[4]
    rounded = x.fma(_LOG2_E, magic)
    n = rounded - magic
    rest = n.fma(-low, n.fma(-high, x)).polynomial([1, 1, 1 / 2, 1 / 6])
    mantissa = rounded.lookup([2 ** (step / 16) for step in range(16)]) * rest
    # Below this the result rounds to 0, and far below it the mantissa is not a number.
    return where(x < -104, 0, mantissa).apply("scale", n)


def exp(x: Value) -> Value:
    """Returns e^x. Far below zero, where softmax has its masked scores, one factor is exactly 0,
    since a product that underflows to 0 would take Intel's CPUs a microcode assist."""
    x = x.at_most(110 if x.dtype == F32 else 760)
    if _has_tables(x):
        return _exp_by_table(x)
    n, p = _reduce(x.at_least(-2 * _format(x)[1] * math.log(2)))  # there, both exponents are 0
    half = n >> 1  # in two steps, the scaling reaches both subnormal numbers and infinity
    return (p + 1) * _power_of_two(half, x) * _power_of_two(n - half, x)


def expm1(x: Value) -> Value:
    n, p = _reduce(x.at_least(-40).at_most(89 if x.dtype == F32 else 710))
    half = _power_of_two(n - 1, x)  # 2^n may overflow where the result does not
    return where(abs(x) < 2.0**-60, x, half.fma(p, half - 0.5) * 2)


def exponent_and_mantissa(x: Value) -> tuple[Value, Value]:
    """Returns n and m, where a normal x is 2^n m, and m lies between the roots of 1/2 and 2."""
    fraction = _format(x)[0]
    exponent = (x.bits - x.like(math.sqrt(0.5)).bits) >> fraction
    return exponent.to(I32).to(x.dtype), (x.bits - (exponent << fraction)).view(x.dtype)


def exponent_and_mantissa_of_any(x: Value) -> tuple[Value, Value]:
    """Returns the same n and m for any positive x, subnormal numbers included."""
    fraction, bias = _format(x)
    tiny = x < 2.0 ** (1 - bias)
    n, m = exponent_and_mantissa(where(tiny, x * 2.0**fraction, x))
    return n - where(tiny, x.like(fraction), 0), m


def is_abnormal(x: Value) -> Value:
    """Whether x is anything but a positive normal number, by one unsigned comparison."""
    fraction, bias = _format(x)
    return x.view(U32 if x.dtype == F32 else U64) - (1 << fraction) >= 2 * bias << fraction


def _logarithm(x: Value, combined: Callable[[Value, Value, Value], Value]) -> Value:
    """`combined` takes the integer n, the exact f and the small c for which log x is
    n log 2 + f + c."""

    def of_parts(n: Value, m: Value) -> Value:
        # log(1 + f) = 2 atanh s = f - s (f - 2 s^2 / 3 - 2 s^4 / 5 - ...)
        f = m - 1
        s = f / (f + 2)
        series = (s * s).polynomial([2 / (2 * k + 3) for k in range(4 if x.dtype == F32 else 10)])
        return combined(n, f, s * (s * s).fma(series, -f))

    def abnormal() -> list[Value]:
        special = where(x < 0, math.nan, where(x <= 0, -math.inf, x))
        return [
            where((x > 0) & (x < math.inf), of_parts(*exponent_and_mantissa_of_any(x)), special)
        ]

    return where_rarely(is_abnormal(x), abnormal, [of_parts(*exponent_and_mantissa(x))])[0]


def log(x: Value) -> Value:
    high, low = LN2[x.dtype.itemsize]
    return _logarithm(x, lambda n, f, c: n.fma(high, f + n.fma(low, c)))


def log1p(x: Value) -> Value:
    u, (high, low) = x + 1, LN2[x.dtype.itemsize]
    lost = (x - (u - 1)) / u  # what rounding the sum took from its logarithm
    result = _logarithm(u, lambda n, f, c: n.fma(high, f + n.fma(low, c + lost)))
    return where(u.apply("eq", 1), x, result)


def log2(x: Value) -> Value:
    return _logarithm(x, lambda n, f, c: (f + c).fma(_LOG2_E, n))


def log10(x: Value) -> Value:
    """The leading products are of half-width factors, and so exact. Only the last sum rounds much,
    so a power of ten gives its exponent exactly."""
    width, digits = (_format(x)[0] + 1) // 2, Context(prec=40)
    scale = 1 / Fraction(digits.ln(10))
    high, low = pieces(scale, width)
    two_high, two_low = pieces(scale * Fraction(digits.ln(2)), width)

    def combined(n: Value, f: Value, c: Value) -> Value:
        head = (f.bits & -(1 << _format(x)[0] + 1 - width)).view(x.dtype)
        whole, part = n * two_high, head * high
        total = whole + part
        rest = head.fma(low, n.fma(two_low, whole - total + part))
        return total + (f - head + c).fma(float(scale), rest)

    return _logarithm(x, combined)


def _logistic(top: Value, u: Value, coefficients: tuple[float, ...]) -> Value:
    """Returns `top / (1 + 2^u)` in float32. Where 2^u overflows, the quotient is rightly 0."""
    if {"fast_exp2", "fast_reciprocal"} <= u.native:
        return top * (u.apply("fast_exp2") + 1).apply("fast_reciprocal")
    if "scale" in u.native:  # the bound keeps out subnormal numbers, which are slow
        return top / (_scaled_exp2(u.at_least(-64), coefficients) + 1)
    mantissa, scale = _exp2(u.at_least(-64).at_most(128), coefficients)
    return top / mantissa.fma(scale, 1)


def sigmoid(x: Value) -> Value:
    if x.dtype == F32:
        return _logistic(x.like(1), x * -_LOG2_E, polynomials.EXP2)
    return 1 / (exp(-x) + 1)


def silu(x: Value) -> Value:
    return _logistic(x, x * -_LOG2_E, polynomials.EXP2) if x.dtype == F32 else x / (exp(-x) + 1)


def _gelu_by_table(x: Value, pieces: Sequence[Sequence[float]]) -> Value:
    """Returns max(x, 0) plus |x| times a piecewise polynomial of |x|, which is zero in the last
    interval."""
    a = abs(x).at_most(len(pieces) * polynomials.INTERVAL)
    interval = a.fma(1 / polynomials.INTERVAL, _rounder(x))
    # Each term is looked up only once it is needed, to spare registers.
    terms = (interval.lookup([*column, 0]) for column in [*zip(*pieces, strict=True)][::-1])
    return reduce(lambda total, term: total.fma(a, term), terms).fma(a, x.at_least(0))


def gelu_tanh(x: Value) -> Value:
    """Computes 0.5 (1 + tanh u) as sigmoid(2 u), which neither cancels nor overflows to NaN."""
    if _has_tables(x):
        return _gelu_by_table(x, polynomials.GELU_TANH_PIECES)
    scale = -2 * math.sqrt(2 / math.pi) * (_LOG2_E if x.dtype == F32 else 1)
    u = x * (x * x).fma(0.044715 * scale, scale)
    return _logistic(x, u, polynomials.EXP2_SHORT) if x.dtype == F32 else x / (exp(u) + 1)


def tanh(x: Value) -> Value:
    a = abs(x).at_most(20)
    if x.dtype == F32:
        large = 1 - _logistic(x.like(2), a * (2 * _LOG2_E), polynomials.EXP2)
        return where(a < 0.55, a * (a * a).polynomial(polynomials.TANH), large).with_sign_of(x)
    n, p = _reduce(a + a)
    scale = _power_of_two(n, x)
    less_one = scale.fma(p, scale - 1)
    return (less_one / (less_one + 2)).with_sign_of(x)


def _erfc(a: Value) -> Value:
    """Returns erfc in float64, for an argument that is not negative."""
    a = a.at_most(28)
    scaled = ((a - 4) / (a + 4)).polynomial(polynomials.SCALED_ERFC) / a.fma(2, 1)
    # The square of the upper half of the bits is exact, and the rest is a small correction.
    high = (a.bits & -(1 << 32)).view(a.dtype)
    return scaled * exp((high - a) * (high + a)) * exp(-(high * high))


def erf(x: Value) -> Value:
    if x.dtype == F32:
        a, series = abs(x).at_most(4), polynomials.ERF
        mantissa, scale = _exp2(a.polynomial(polynomials.LOG2_ERFC), polynomials.EXP2)
        large = (-mantissa).fma(scale, 1)
    else:
        a, large = abs(x), 1 - _erfc(abs(x))
        series = [
            _TWO_OVER_ROOT_PI * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(19)
        ]
    return where(a < 1, a * (a * a).polynomial(series), large).with_sign_of(x)


def gelu(x: Value) -> Value:
    """Computes x times the normal CDF as max(x, 0) minus |x| times the tail beyond |x|."""
    if x.dtype != F32:
        a = abs(x).at_most(40)
        return x.at_least(0) - a * 0.5 * _erfc(a * math.sqrt(0.5))
    if _has_tables(x):
        return _gelu_by_table(x, polynomials.GELU_PIECES)
    a = abs(x).at_most(6)
    tail, weight = a.polynomial(polynomials.LOG2_NORMAL_TAIL), where(a < 6, a, 0)
    mantissa, scale = _exp2(tail, polynomials.EXP2_SHORT)
    return (weight * -mantissa).fma(scale, x.at_least(0))


def maximum(a: Value, b: Value) -> Value:
    larger = where(a > b, a, b)  # `b`, if either is NaN, as x86's own instruction has it
    # Testing for a number, and not for NaN, lets LLVM make the test that instruction's mask.
    return where(a.apply("eq", a), larger, a) if a.dtype in FLOATS else larger


def minimum(a: Value, b: Value) -> Value:
    smaller = where(a < b, a, b)
    return where(a.apply("eq", a), smaller, a) if a.dtype in FLOATS else smaller


def hf32(x: Value) -> Value:
    rounded = (x.bits + 0xFFF + ((x.bits >> 13) & 1)) & -0x2000
    return where(x.is_nan, math.nan, rounded.view(F32))


def _nearest(x: Value) -> Value:
    magic = 2.0 ** _format(x)[0]
    return where(abs(x) < magic, (abs(x) + magic - magic).with_sign_of(x), x)


def _floor(x: Value) -> Value:
    nearest = _nearest(x)
    return where(x < nearest, nearest - 1, nearest)


def floor_of(x: Value) -> Value:
    return x.apply("floor") if "round" in x.native else _floor(x)


Formula = Callable[..., Value]

FORMULAS: dict[str, Formula] = {
    formula.__name__: formula
    for formula in (
        exp, expm1, log, log1p, log2, log10, sigmoid, silu, gelu_tanh, tanh, erf, gelu,
        maximum, minimum, hf32,
    )
}  # fmt: skip

ROUNDINGS: dict[str, Formula] = {
    "round": _nearest,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": lambda x: _floor(abs(x)).with_sign_of(x),
}
"""The formulas for targets that have no rounding instruction."""
