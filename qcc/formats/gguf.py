"""The block formats of GGUF files."""

from functools import cache
from typing import Any

import numpy as np

from qcc.formats.grids import GRIDS
from qcc.formats.layout import Format
from qcc.frontend.builders.blocks.fields import Codebook, Field, half, packed
from qcc.frontend.builders.blocks.weights import Weight
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import E4M3, U8, Array


def _planes(*parts: Array) -> Field:
    return Field(np.hstack(parts))


def _six_bits(first: int, nibble: int) -> Field:
    """Eight scales of a K-quant: four fill most of a byte each, and four take what is left over."""
    own, shared = packed(first, 8, 4), packed(12, 8, 4)[:, 4 * nibble :][:, :4]
    return Field(np.vstack([own[:, :6], np.hstack([shared, own[:, 6:]])]))


def _nibbles(start: int) -> Array:
    return packed(start, 4, 32, apart=16)


def _less_32(*planes: Array) -> Field:
    return Field(np.hstack(planes), "int8", range(-32, 32))


def _base_three() -> Codebook:
    """A byte is a fraction of 256, whose first five digits in base 3 are codes."""
    runs = (0, 32, 5), (32, 16, 5), (48, 4, 4)  # the first byte, the bytes, and the digits of each
    order = [5 * (at + n) + d for at, size, digits in runs for d, n in np.ndindex(digits, size)]
    entries = np.outer(range(256), 3 ** np.arange(5)) % 256 * 3 >> 8
    return Codebook([(packed(0, 8, 52), entries)], order=np.array(order))


_K: dict[str, Any] = {
    "scales": [half(0), _six_bits(4, 0)],
    "offsets": [half(2), _six_bits(8, 1)],
    "sign": -1,
}
_NONLINEAR = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
TWICE_E2M1 = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]
HALF_E8M0 = [2.0 ** (code - 128) for code in range(256)]
_MAGNITUDES = np.arange(127, dtype=U8).view(E4M3).astype(float).tolist()
_HALF_UE4M3 = [value / 2 for value in (*_MAGNITUDES, 0, *_MAGNITUDES, 480)]
FORMATS = {
    "Q4_0": Format(18, Field(_nibbles(2)), [half(0)], zero=8),
    "Q4_1": Format(20, Field(_nibbles(4)), [half(0)], offsets=[half(2)]),
    "Q5_0": Format(22, _planes(_nibbles(6), packed(2, 1, 32)), [half(0)], zero=16),
    "Q5_1": Format(24, _planes(_nibbles(8), packed(4, 1, 32)), [half(0)], offsets=[half(2)]),
    "Q8_0": Format(34, Field(packed(2, 8, 32), "int8"), [half(0)]),
    "Q2_K": Format(
        84, Field(packed(16, 2, 256, 32)), [half(80), Field(packed(0, 8, 16)[:, :4])],
        offsets=[half(82), Field(packed(0, 8, 16)[:, 4:])], sign=-1,
    ),
    "Q3_K": Format(
        110, _planes(packed(32, 2, 256, 32), packed(0, 1, 256, 32)),
        [half(108), _less_32(packed(96, 4, 16, 8), packed(104, 2, 16, 4))], zero=4,
    ),
    "Q4_K": Format(144, Field(packed(16, 4, 256, 32)), **_K),
    "Q5_K": Format(176, _planes(packed(48, 4, 256, 32), packed(16, 1, 256, 32)), **_K),
    "Q6_K": Format(
        210,
        _planes(packed(0, 4, 256, 64), packed(128, 2, 256, 32)),
        [half(208), Field(packed(192, 8, 16), "int8")],
        zero=32,
    ),
    "IQ4_NL": Format(18, Field(_nibbles(2), table=_NONLINEAR), [half(0)]),
    "IQ4_XS": Format(
        136, Field(packed(8, 4, 256, 16), table=_NONLINEAR),
        [half(0), _less_32(packed(4, 4, 8), packed(2, 2, 8))],
    ),
    "MXFP4": Format(
        17, Field(_nibbles(1), table=TWICE_E2M1), [Field(packed(0, 8), "bfloat16", HALF_E8M0)]
    ),
}  # fmt: skip
"""The types that `quantize` can round to."""
_ONLY_READ = {
    "Q1_0": Format(18, Field(packed(2, 1, 128), table=(-1, 1)), [half(0)]),
    "TQ1_0": Format(54, _base_three(), [half(52)], zero=1),
    "TQ2_0": Format(66, Field(packed(0, 2, 256, 32)), [half(64)], zero=1),
    "NVFP4": Format(
        36, Field(packed(4, 4, 64, 8), table=TWICE_E2M1),
        [Field(packed(0, 8, 4), "bfloat16", _HALF_UE4M3)],
    ),
}  # fmt: skip
TYPES = (*FORMATS, *_ONLY_READ, *GRIDS)


@cache
def format_of(name: str) -> Format:
    if name not in TYPES:
        raise InvalidValue(f"the type {name!r} is not supported; qcc has {', '.join(TYPES)}")
    return GRIDS[name]() if name in GRIDS else (FORMATS | _ONLY_READ)[name]


def from_gguf(blocks: Any, type: Any) -> Weight:
    """Reads uint8 rows, as `gguf.GGUFReader` gives a tensor's data. The type is a name such as
    "Q4_K", in any case, or a member of that package's enumeration."""
    name = str(getattr(type, "name", type)).upper()
    return format_of(name).read(blocks, name)
