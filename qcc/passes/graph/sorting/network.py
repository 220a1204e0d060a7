"""Batcher's bitonic sort, with a row in each lane of a vector, so that it needs no shuffle.

Rows are transposed in blocks to [block, position, lane]. Each eight positions are sorted, and then
merged in levels. A level's first stage compares each position with its mirror image in the other
run, and its later stages halve the distance. So every comparison puts the lower key first, and
positions past the end can all be clamped to one sentinel, which holds the highest key.

A pass does three stages at once, on eight positions in registers: a butterfly.
"""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
from xdsl.ir import SSAValue

from qcc.dialects.builder import Values
from qcc.dialects.types import SCALARS
from qcc.passes.analysis import kernels
from qcc.passes.analysis.problem import estimate, power_of_two
from qcc.passes.graph.sorting.rows import Rows
from qcc.symbolic.dtypes import I64, integer_range
from qcc.symbolic.expr import ONE, ZERO, Expr, ceildiv, exceeds, round_up, total
from qcc.targets import Target

_STAGES, _LAST_LEVEL = 3, 14
_MEMBERS = 2**_STAGES
LONGEST = 2**_LAST_LEVEL
"""A block of longer rows would not stay in the cache."""

_HALVING = [(m, m + step) for step in (4, 2, 1) for m in range(_MEMBERS) if not m & step]
_EIGHT = [
    (0, 2), (1, 3), (4, 6), (5, 7), (0, 4), (1, 5), (2, 6), (3, 7), (0, 1), (2, 3), (4, 5), (6, 7),
    (2, 4), (3, 5), (1, 4), (3, 6), (1, 2), (3, 4), (5, 6),
]  # fmt: skip
"""The fewest comparisons that sort eight."""


def lanes_for(rows: Rows, target: Target) -> int:
    """Returns the rows of a block: as many as leave a butterfly two registers for each member."""
    record = power_of_two(sum(dtype.itemsize for dtype in rows.fields))
    return 2 * target.vector_bytes // max(record, 4)


def _passes(level: int) -> list[tuple[int, int]]:
    """Returns the passes that merge runs into 2^level. Each has the log of the distance between
    members, and the bits that mirror a position. To do a stage again changes nothing."""
    shifts = [max(shift, 0) for shift in range(level - _STAGES, -_STAGES, -_STAGES)]
    return [(shifts[0], 2 ** (level - 1) - 1), *((shift, 0) for shift in shifts[1:])]


class NetworkSort:
    def __init__(self, rows: Rows, count: Expr, lanes: int):
        """It sorts the first `count` rows."""
        lanes = min(lanes, power_of_two(estimate(rows.count)))
        self.rows, self.builder, self.lanes = rows, rows.builder, Expr.of(lanes)
        self.blocks = ceildiv(count, lanes)
        self.members = min(rows.length.constant or _MEMBERS, _MEMBERS)
        self.end = round_up(rows.length, self.members)
        self.buffers = rows.allocate(self.blocks, self.end + 1, self.lanes)

    def build(self, result: SSAValue) -> None:
        rows, blocks, lanes = self.rows, self.blocks, self.lanes

        def unload(block: Expr, lane: Expr, position: Expr) -> None:
            value = kernels.read(self.builder, self.buffers[-1], (block, position, lane))
            row = block * lanes + lane
            rows.store_result(value, result, (row, position), [rows.count - 1 - row])

        rows.kernel((blocks, rows.length, lanes), self._load)
        rows.kernel((blocks, self.end + 1 - rows.length, lanes), self._pad)
        rows.kernel((blocks, self.end // self.members, lanes), self._sort_eight, ordered=True)
        self._merge()
        rows.kernel((blocks, lanes, rows.length), unload)

    def _store(self, record: Values, *at: Expr) -> None:
        for value, buffer in zip(record, self.buffers, strict=True):
            kernels.store(self.builder, value, buffer, at)

    def _load(self, block: Expr, position: Expr, lane: Expr) -> None:
        row = block * self.lanes + lane
        record = self.rows.record(row, position, [self.rows.count - 1 - row])
        self._store(record, block, position, lane)

    def _pad(self, block: Expr, offset: Expr, lane: Expr) -> None:
        literal = self.builder.literal
        highest = [literal(integer_range(own)[1], SCALARS[own]) for own in self.rows.fields]
        self._store(highest, block, self.rows.length + offset, lane)

    def _sort_eight(self, block: Expr, group: Expr, lane: Expr) -> None:
        places = [(block, group * self.members + m, lane) for m in range(self.members)]
        records = [[kernels.read(self.builder, own, at) for own in self.buffers] for at in places]
        pairs = (pair for pair in _EIGHT if pair[1] < self.members)
        for record, at in zip(self._compared(records, pairs), places, strict=True):
            self._store(record, *at)

    def _compared(
        self, records: Sequence[Values], pairs: Iterable[tuple[int, int]]
    ) -> list[Values]:
        records = list(records)
        for low, high in pairs:
            records[low], records[high] = self._compare_exchange(records[low], records[high])
        return records

    def _compare_exchange(self, first: Values, second: Values) -> tuple[Values, Values]:
        apply = self.builder.apply
        if len(first) == 1:
            return [apply("minimum", *first, *second)], [apply("maximum", *first, *second)]
        keys, places = fields = list(zip(first, second, strict=True))
        stays = apply(
            "or", apply("lt", *keys), apply("and", apply("eq", *keys), apply("lt", *places))
        )
        return (
            [apply("select", stays, a, b) for a, b in fields],
            [apply("select", stays, b, a) for a, b in fields],
        )

    def _merge(self) -> None:
        """One kernel does every pass. Its step has the pass in its high bits."""
        levels = range(_STAGES + 1, _LAST_LEVEL + 1)
        needed = {level: exceeds(self.rows.length, 2 ** (level - 1)) for level in levels}
        passes = total(flag * len(_passes(level)) for level, flag in needed.items())
        if passes == 0:
            return
        butterflies = 1 + total(flag * 2 ** (level - 1 - _STAGES) for level, flag in needed.items())
        table = self.rows.table(np.array([own for level in levels for own in _passes(level)], I64))
        rows, apply = self.rows, self.builder.apply

        def step(block: Expr, number: Expr, lane: Expr) -> None:
            current = apply("shr", rows.number(number), rows.number(total(needed.values())))
            shift, mirror = (rows.gather(table, (ZERO, own), 0, current) for own in (ZERO, ONE))
            within = apply("and", rows.number(number), rows.number(butterflies - 1))
            self._butterfly((block, ZERO, lane), *self._positions(within, shift, mirror))

        rows.kernel((self.blocks, passes * butterflies, self.lanes), step, ordered=True)

    def _positions(
        self, butterfly: SSAValue, shift: SSAValue, mirror: SSAValue
    ) -> tuple[Values, Values]:
        """Returns where the members are read, and where they are stored. A mirrored half is read
        backward, so that the comparisons are those of any pass."""
        apply, number = self.builder.apply, self.rows.number
        distance = apply("shl", number(1), shift)
        low_bits = apply("sub", distance, number(1))
        low = apply("and", butterfly, low_bits)
        members = [apply("add", apply("shl", apply("sub", butterfly, low), number(_STAGES)), low)]
        while len(members) < _MEMBERS:
            members.append(apply("add", members[-1], distance))

        def mirrored(bits: SSAValue) -> Values:
            half = _MEMBERS // 2
            places = *members[:half], *(apply("xor", own, bits) for own in members[half:])
            return [apply("minimum", own, number(self.end)) for own in places]

        return mirrored(mirror), mirrored(apply("and", mirror, low_bits))

    def _butterfly(self, at: kernels.Indices, sources: Values, destinations: Values) -> None:
        records = [
            [self.rows.gather(own, at, 1, place) for own in self.buffers] for place in sources
        ]
        results = self._compared(records, _HALVING)
        for m, field in product(range(_MEMBERS), range(len(self.buffers))):
            self.rows.scatter(results[m][field], self.buffers[field], at, 1, destinations[m])
