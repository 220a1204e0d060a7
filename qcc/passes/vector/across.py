"""Unrolls `tile.across`. A group's elements lie in registers, within a vector and in the lanes of a
warp, and are combined in that order, which is from the cheapest to the dearest.

Each step within the vectors halves every group, and packs what is left of several into one vector.
So the results end side by side, and arithmetic on them alone is done once for all of them.
"""

from functools import reduce
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np

from qcc.dialects import tile, vec
from qcc.dialects.base import expect
from qcc.dialects.builder import Builder, Values
from qcc.dialects.types import lanes_of, tile_of, with_dtype
from qcc.passes.tile.math import Combine, reducer
from qcc.symbolic.dtypes import BOOL, Array
from qcc.symbolic.expr import Expr
from qcc.symbolic.layout import Digits, Layout, count, primes, within_groups
from qcc.targets import Target


class Packed(NamedTuple):
    """A tile with many equal elements, each of which is held only once."""

    vectors: Values
    where: Array
    """The position of each [register, element] in the concatenation of the vectors."""

    def is_like(self, other: "Packed") -> bool:
        sizes = [(len(item.vectors), lanes_of(item.vectors[0])) for item in (self, other)]
        return sizes[0] == sizes[1] and np.array_equal(self.where, other.where)

    def registers(self, builder: Builder) -> Values:
        return [builder.gather(self.vectors, positions) for positions in self.where]


def reduce_groups(builder: Builder, op: tile.AcrossOp, registers: Values, target: Target) -> Packed:
    layout, size = tile_of(op.value).layout, op.size.data
    assert layout is not None
    expect(op.in_warps or not within_groups(layout.warp, size), "`assign-layouts` joins the warps")
    combine, lanes = reducer(builder, target.native, op.kind.data), primes(layout.lane)
    numbers, elements = _groups(layout.register, size), _groups(layout.element, size)
    vectors = [reduce(combine, (registers[n] for n in members)) for members in numbers]
    places = np.arange(len(vectors))[:, None, None] * elements.size + elements
    vectors = _fold_vectors(builder, combine, vectors, places.reshape(-1, elements.shape[1]))
    for n in reversed([n for n, digit in enumerate(lanes) if within_groups([digit], size)]):
        mask = count(lanes[:n])
        vectors = [
            combine(v, builder.value(vec.ExchangeOp, [v], v.type, mask=mask)) for v in vectors
        ]
    return Packed(vectors, _group_of(numbers)[:, None] * len(elements) + _group_of(elements))


def scan_groups(
    builder: Builder, op: tile.AcrossOp, registers: Values, thread: Expr, target: Target
) -> Values:
    """Scans a thread's elements in order. A butterfly then gives it what the lanes before it hold,
    since at each step the upper lane of a pair takes the lower one's total."""
    layout, size = tile_of(op.value).layout, op.size.data
    assert layout is not None
    lanes, element = primes(layout.lane), primes(layout.element)
    is_adjacent = len(registers) == 1 and within_groups(element, size) == element
    expect(is_adjacent, "a thread's elements of a scan are one vector, within one group")
    combine = reducer(builder, target.native, op.kind.data)
    scalars = (builder.gather(registers, np.array([n])) for n in range(count(element)))
    value = builder.gather(sums := list(accumulate(scalars, combine)), np.arange(len(sums)))
    total, every = sums[-1], builder.literal(True, with_dtype(value, BOOL))
    for mask in (count(lanes[:n]) for n, d in enumerate(lanes) if within_groups([d], size)):
        other = builder.value(vec.ExchangeOp, [total], total.type, mask=mask)
        fields = {"positions": (0,) * len(sums), "limit": (thread // mask % 2,)}
        is_upper = builder.value(vec.MaskOp, [every], every.type, **fields)
        moved = combine(builder.gather([other], np.zeros(len(sums), int)), value)
        value, total = builder.select(is_upper, moved, value), combine(total, other)
    return [value]


def same_rows(op: tile.RowsOp, registers: Values) -> Packed:
    old, new = (cast(Layout, tile_of(value).layout) for value in (op.value, op.result))
    held, wanted = old.positions()[0], new.positions()[0]
    where = (wanted[0][:, None] == held[0]).argmax(1)
    expect(np.array_equal(held[:, where], wanted), "a thread must keep the rows that it has")
    return Packed(registers, where.reshape(count(new.register), -1))


def _fold_vectors(builder: Builder, combine: Combine, vectors: Values, places: Array) -> Values:
    """Returns the reduction of each row of `places`, which are positions in the vectors."""
    while (length := places.shape[1]) > 1:
        ways = 2 if length % 2 == 0 else length
        parts = places.reshape(len(places), ways, -1).swapaxes(0, 1).reshape(ways, -1)
        lanes = min(lanes_of(vectors[0]), 1 << (parts.shape[1] - 1).bit_length())
        parts = np.pad(parts, [(0, 0), (0, -parts.shape[1] % lanes)], "edge")
        vectors = [
            reduce(combine, (builder.gather(vectors, part[n : n + lanes]) for part in parts))
            for n in range(0, parts.shape[1], lanes)
        ]
        places = np.arange(places.size // ways).reshape(len(places), -1)
    return vectors


def _groups(digits: Digits, size: int) -> Array:
    """Returns the numbers that some digits spell, with a row for each group."""
    digits = primes(digits)[::-1]
    inner = [n for n, digit in enumerate(digits) if within_groups([digit], size)]
    outer = [n for n in range(len(digits)) if n not in inner]
    numbers = np.arange(count(digits)).reshape([digit.size for digit in digits])
    return numbers.transpose(outer + inner).reshape(-1, count([digits[n] for n in inner]))


def _group_of(groups: Array) -> Array:
    return np.argsort(groups.reshape(-1)) // groups.shape[1]
