"""Reduces an angle modulo pi/2.

Cody and Waite's method subtracts a multiple of pi/2 in a few pieces. It is quick, and accurate for
the angles that are usual. Only a tile that has a larger one runs Payne and Hanek's, which
multiplies by just those bits of 2/pi that decide the product modulo 4.
"""

import math
from fractions import Fraction

import numpy as np

from qcc.passes.tile.math.value import Value, pieces, where, where_rarely
from qcc.symbolic.dtypes import F32, F64, I64, U64

_LARGEST_USUAL = 1e9
_PI_BITS = 1400
"""The largest float64 needs 2/pi to 1161 places."""
_LOWEST_EXPONENT = -24
"""An angle that is not usual is m 2^e, with m a 53-bit integer and e at least this."""
_HALF_WORD = 2**32 - 1


def _arctan_of_inverse(n: int) -> int:
    """Returns arctan(1/n) in fixed point, by Gregory's series."""
    orders = range(math.ceil(_PI_BITS / math.log2(n * n)))
    return sum((-1) ** k * (2**_PI_BITS // ((2 * k + 1) * n ** (2 * k + 1))) for k in orders)


_HALF_PI = Fraction(8 * _arctan_of_inverse(5) - 2 * _arctan_of_inverse(239), 2**_PI_BITS)  # Machin


def quarter_turns(x: Value) -> tuple[Value, Value]:
    """Returns the low bits of an integer n, and the small r for which |x| is n pi/2 + r."""
    angle = abs(x)
    usual = _cody_waite(angle)
    turns, rest = where_rarely(angle > _LARGEST_USUAL, lambda: _payne_hanek(angle), usual)
    return turns, rest


def _cody_waite(angle: Value) -> tuple[Value, Value]:
    """It works in float64, where a product of n and a leading piece of pi/2 is exact for n up to
    2^51 with a fused multiply-add, and up to 2^30 without."""
    rest, narrow = angle.to(F64), angle.dtype == F32
    n, turns = (rest * (2 / math.pi)).nearest_integer()
    widths = [53] * (1 if narrow else 2) if "fma" in angle.native else [23] * (2 if narrow else 3)
    for piece in pieces(_HALF_PI, *widths):
        rest = n.fma(-piece, rest)
    return turns.to(angle.bits.dtype), rest.to(angle.dtype)


def _payne_hanek(angle: Value) -> tuple[Value, Value]:
    """Computes angle * 2/pi modulo 4, in fixed point with 126 places. No float64 is nearer than
    2^-62 to a multiple of pi/2, so that leaves enough of them."""
    bits = angle.to(F64).view(U64)
    mantissa, exponent = (bits & (2**52 - 1)) | 2**52, (bits >> 52) - (1075 + _LOWEST_EXPONENT)
    highest = np.finfo(angle.dtype).maxexp - 53 - _LOWEST_EXPONENT
    top, middle, bottom = _window_of_two_over_pi(exponent, highest)
    carried = _high_product(mantissa, bottom)
    low = mantissa * middle + carried
    high = mantissa * top + _high_product(mantissa, middle) + (low < carried).to(U64)
    # Both words are read as signed, so that a rest just below 0 does not cancel between them.
    high = high + (low >> 63)
    turns = (high + 2**61) >> 62
    fraction = (high << 2).view(I64).to(F64) + low.view(I64).to(F64) * 2.0**-62
    rest = (fraction * (math.pi / 2 * 2.0**-64)).to(angle.dtype)
    return turns.to(angle.bits.dtype), where(angle < math.inf, rest, math.nan)


def _window_of_two_over_pi(shift: Value, highest: int) -> list[Value]:
    """Returns the three 64-bit words of 2^e 2/pi modulo 4, where e is `shift` above the lowest
    exponent. Selects shift the table by whole words, as a barrel shifter does."""
    stages = (highest // 64).bit_length()
    count = 2**stages + 3
    table = math.floor(Fraction(2) ** (_LOWEST_EXPONENT + 64 * count - 2) / _HALF_PI)
    words = [shift.like((table >> 64 * n) % 2**64) for n in reversed(range(count))]
    for step in (2**stage for stage in reversed(range(stages))):
        is_shifted = (shift & 64 * step) > 0
        words = [
            where(is_shifted, far, near) for near, far in zip(words, words[step:], strict=False)
        ]
    within = shift & 63
    return [(words[n] << within) | (words[n + 1] >> 1 >> (63 - within)) for n in range(3)]


def _high_product(mantissa: Value, word: Value) -> Value:
    """Returns the upper word of a 53-bit number times a 64-bit one."""
    (a_high, a_low), (b_high, b_low) = ((v >> 32, v & _HALF_WORD) for v in (mantissa, word))
    cross = a_low * b_high
    middle = (a_low * b_low >> 32) + a_high * b_low + (cross & _HALF_WORD)
    return a_high * b_high + (cross >> 32) + (middle >> 32)
