"""A format is data: where in a block of bytes its codes and scales lie, and how they combine.

Q4_0 has a float16 scale, and then 32 codes of 4 bits, of which those 16 apart share a byte:

    Format(18, Field(packed(2, 4, 32, apart=16)), [Field(packed(0, 16), "float16")], zero=8)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from qcc.frontend.builders.blocks.weights import Weight
from qcc.runtime.arguments import as_array
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import F32, I4, I8, I16, U8, Array


def packed(start: int, bits: int, count: int = 1, apart: int = 1) -> Array:
    """Returns the place in a block of each bit of `count` numbers, from byte `start` on. A byte
    holds numbers that are `apart` apart, lowest first. `np.hstack` joins planes of bits."""
    numbers, shared = np.arange(count)[:, None], max(8 // bits, 1)
    run, part, within = numbers // (apart * shared), numbers // apart % shared, numbers % apart
    spread = 8 * (run * apart + within) + part * bits
    return 8 * start + (spread if apart > 1 else numbers * bits) + np.arange(bits)


@dataclass(frozen=True, eq=False)
class Field:
    """Some numbers of each block. They share its elements evenly."""

    places: Array
    """For each number, where its bits are, lowest first."""
    dtype: Any = "uint8"
    table: Sequence[float] | None = None
    """The value of each code, if it is not that of the dtype."""

    def read(self, blocks: Array) -> Array:
        """Returns a row of numbers for each row of bytes. Bits that stay together move together."""
        places, dtype = self.places, dtypes.as_dtype(self.dtype)
        cuts = ((np.diff(places) != 1) | (places[:, 1:] % 8 == 0)).any(0).nonzero()[0] + 1
        bits = np.zeros((len(blocks), len(places)), dtypes.unsigned_like(dtype))
        for low, high in pairwise([0, *cuts.tolist(), places.shape[1]]):
            byte, shift = np.divmod(places[:, low], 8)
            part = blocks.take(byte, 1) >> shift.astype(U8) & (1 << high - low) - 1
            bits |= part.astype(bits.dtype, copy=False) << low
        return bits.view(dtype) if self.table is None else np.array(self.table, F32)[bits]


@dataclass(frozen=True, eq=False)
class Format:
    """An element is `product(scales) * (code - zero) + sign * product(offsets)`."""

    size: int
    """The bytes of a block."""
    codes: Field
    scales: Sequence[Field]
    zero: int = 0
    offsets: Sequence[Field] = ()
    sign: int = 1

    def __post_init__(self) -> None:
        for part in self.codes, *self.scales, *self.offsets:
            inside = 0 <= part.places.min() <= part.places.max() < 8 * self.size
            if not inside or self.elements % len(part.places):
                raise InvalidValue("each field must lie in the block, and share its codes evenly")

    @property
    def elements(self) -> int:
        return len(self.codes.places)

    @property
    def groups(self) -> int:
        """How many runs of a block have a scale of their own."""
        return int(np.lcm.reduce([len(part.places) for part in (*self.scales, *self.offsets)]))

    def read(self, blocks: Any, name: str = "this format") -> Weight:
        """Makes a weight of uint8 rows, each of which is whole blocks."""
        data = as_array(blocks, "blocks")
        if data.dtype != U8:
            raise InvalidType(f"blocks must be uint8, got {data.dtype}")
        if data.ndim != 2 or data.shape[1] % self.size:
            raise InvalidValue(
                f"{name} takes rows of whole blocks of {self.size} bytes, got shape {data.shape}"
            )
        flat, (rows, count) = data.reshape(-1, self.size), (len(data), data.shape[1] // self.size)

        def product(parts: Sequence[Field]) -> Array:
            each = (p.read(flat).astype(F32).repeat(self.groups // len(p.places), 1) for p in parts)
            return reduce(np.multiply, each).reshape(rows, count * self.groups)

        with np.errstate(all="ignore"):
            scale, offset = (
                product(self.scales),
                self.sign * product(self.offsets) if self.offsets else None,
            )
        codes, zero = self._codes(flat)
        codes, group = codes.reshape(rows, count * self.elements), self.elements // self.groups
        return Weight(codes, group, scale, data.nbytes, np.array(self.zero - zero, I16), offset)

    def _codes(self, blocks: Array) -> tuple[Array, int]:
        """Returns the codes in the narrowest type that the compiler packs, and what they lack."""
        codes = self.codes.read(blocks)
        if self.codes.table is not None:
            if not np.array_equal(np.array(self.codes.table).astype(I8), self.codes.table):
                raise InvalidValue("a table of codes must hold integers from -128 to 127")
            return codes.astype(I8), 0
        if codes.dtype != U8:
            return codes, 0
        return centred(codes, bits := self.codes.places.shape[1]), 1 << bits - 1


def centred(codes: Array, bits: int) -> Array:
    """Returns unsigned codes less half of their range."""
    signed = (codes - np.uint8(1 << bits - 1)).view(I8)
    return (signed & 15).view(I4) if bits <= 4 else signed
