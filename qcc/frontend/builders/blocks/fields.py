"""Numbers that lie at given bits of each block of bytes, and the graph ops that extract them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import layers, slicing, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.graph import Node, constant, owned_constant
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import U8, Array, DType
from qcc.symbolic.shapes import static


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

    @property
    def bits(self) -> int:
        return self.places.shape[1]

    @property
    def count(self) -> int:
        return len(self.places)

    @property
    def _word(self) -> DType:
        plain = dtypes.unsigned_like(dtypes.as_dtype(self.dtype))
        return plain if self.table is None else np.min_scalar_type((1 << self.bits) - 1)

    def _pieces(self) -> Iterator[tuple[Array, Array, int, int]]:
        """Yields the bits that stay together in every number: their bytes and their shifts there,
        their width, and their place in the number."""
        places = self.places
        cuts = ((np.diff(places) != 1) | (places[:, 1:] % 8 == 0)).any(0).nonzero()[0] + 1
        for low, high in pairwise([0, *cuts.tolist(), self.bits]):
            byte, shift = np.divmod(places[:, low], 8)
            yield byte, shift.astype(U8), high - low, low

    def raw(self, blocks: Node) -> Node:
        """Returns each number's bits, as an unsigned integer. The last axis is a block's bytes."""
        result = None
        for byte, shift, width, place in self._pieces():
            part = _bytes_at(blocks, byte)
            if shift.any():
                part = apply("shr", part, constant(shift))
            if width < 8:
                part = apply("and", part, cast((1 << width) - 1, U8))
            part = cast(part, self._word)
            part = apply("shl", part, cast(place, self._word)) if place else part
            result = apply("or", result, part) if result else part
        assert result is not None
        return result

    def decode(self, blocks: Node) -> Node:
        raw, dtype = self.raw(blocks), dtypes.as_dtype(self.dtype)
        if self.table is not None:
            return layers.take(constant(np.array(self.table, dtype)), raw, 0, clamped=True)
        if dtype in dtypes.SIGNED and (spare := 8 * dtype.itemsize - self.bits):
            highest = views.view(apply("shl", raw, cast(spare, raw.dtype)), dtype)
            return apply("shr", highest, cast(spare, dtype))
        return raw if dtype == raw.dtype else Node("bitcast", (raw,), dtype, raw.shape)

    def read(self, blocks: Array) -> Array:
        """Returns a row of numbers for each row of bytes."""
        return eager.compute(self.decode(owned_constant(blocks)))

    def write(self, numbers: Array, blocks: Array) -> None:
        """Sets bits of rows that are zero there. With a table, the numbers are its codes."""
        raw = numbers.view(self._word)
        for byte, shift, width, place in self._pieces():
            part = (raw >> place).astype(U8) & (1 << width) - 1
            for own in np.unique(shift):
                (chosen,) = (shift == own).nonzero()
                blocks[:, _as_slice(byte[chosen])] |= part[:, _as_slice(chosen)] * (1 << own)


@dataclass(frozen=True, eq=False)
class Codebook:
    """Codes that are looked up in runs. Each book has the places of some indices, and a row of
    entries for each value of those. Several books give different bits of the same codes."""

    books: Sequence[tuple[Array, Array]]
    table: Sequence[float] | None = None
    order: Array | None = None
    """Which of the entries is each element's code, if they are not in order."""

    @property
    def bits(self) -> int:
        return max(int(entries.max()) for _, entries in self.books).bit_length()

    @property
    def count(self) -> int:
        places, entries = self.books[0]
        return len(places) * entries.shape[1] if self.order is None else len(self.order)

    @property
    def places(self) -> Array:
        return np.concatenate([places.ravel() for places, _ in self.books])

    def raw(self, blocks: Node) -> Node:
        planes: list[Node] = []
        for places, entries in self.books:
            index = Field(places, "uint16").raw(blocks)
            runs = layers.take(constant(entries.astype(U8)), index, 0, clamped=True)
            planes.append(views.reshape(runs, [*blocks.shape[:-1], len(places) * len(entries.T)]))
        codes = reduce(partial(apply, "or"), planes)
        if self.order is not None:
            codes = layers.take(codes, constant(self.order), -1, clamped=True)
        return apply("and", codes, cast((1 << self.bits) - 1, U8))  # to show how few bits they need

    decode = raw


def half(start: int) -> Field:
    return Field(packed(start, 16), "float16")


def _bytes_at(blocks: Node, places: Array) -> Node:
    """Picks bytes of each block. Most formats read a run of bytes a few times, and then the next
    run. That is a view, which compiles to vector code, as a gather does not."""
    first, rows = int(places[0]), blocks.shape[:-1]
    repeats = int(np.count_nonzero(places == first))
    count = len(places) // repeats
    run = int(np.flatnonzero(places == first)[1]) if repeats > 1 else count
    regular = np.arange(first, first + count - count % run).reshape(-1, 1, run).repeat(repeats, 1)
    if not np.array_equal(regular.ravel(), places):
        return layers.take(blocks, constant(places), -1, clamped=True)
    part = slicing.index(blocks, (..., slice(first, first + count)))
    if repeats == 1:
        return part
    runs = views.reshape(part, [*rows, count // run, 1, run])
    spread = views.spread_to(runs, (*rows, *static(regular.shape)))
    return views.reshape(spread, [*rows, len(places)])


def _as_slice(indices: Array) -> Any:
    """Returns consecutive indices as a slice, which needs no gather, and others as they are."""
    first = int(indices[0])
    return slice(first, first + len(indices)) if np.all(np.diff(indices) == 1) else indices
