"""A radix sort from the least significant digit, which is stable.

A row is cut into parts, for the threads. For each digit, every part counts its values, a scan of
the counts gives each part a cursor for each value, and the parts move their records to those.
"""

import math
from functools import partial

import numpy as np
from xdsl.ir import SSAValue

from qcc.dialects.builder import Values
from qcc.dialects.types import SCALARS
from qcc.passes.analysis import kernels
from qcc.passes.analysis.problem import estimate
from qcc.passes.graph.sequences import scan_in_order
from qcc.passes.graph.sorting.rows import Rows
from qcc.symbolic.dtypes import I32, I64, integer_range
from qcc.symbolic.expr import ONE, ZERO, Expr, ceildiv, minimum
from qcc.symbolic.memory import Memory

_DIGIT_BITS = 11
"""The cursors then stay in L1, and the lines that they point to in L2."""
_SHORTEST_PART, _MOST_PARTS = 2**15, 16


class RadixSort:
    def __init__(self, rows: Rows, count: Expr):
        """It sorts the first `count` rows."""
        self.rows, self.builder, self.count = rows, rows.builder, count
        self.parts = minimum(rows.length // _SHORTEST_PART + 1, _MOST_PARTS)
        self.part_length = ceildiv(rows.length, self.parts)
        self.padded = self.parts * self.part_length
        self.bits = 8 * rows.fields[0].itemsize
        most = _DIGIT_BITS if estimate(rows.length) >= 2**_DIGIT_BITS else 8
        self.digit_bits = math.ceil(self.bits / math.ceil(self.bits / most))
        self.values = Expr.of(2**self.digit_bits)

    def build(self, result: SSAValue) -> None:
        rows, buffers = self.rows, self.rows.allocate(self.count, self.padded)

        def load(row: Expr, position: Expr) -> None:
            record = rows.record(row, position, [rows.length - 1 - position])
            for value, buffer in zip(record, buffers, strict=True):
                kernels.store(self.builder, value, buffer, (row, position))

        def unload(*at: Expr) -> None:
            rows.store_result(kernels.read(self.builder, buffers[-1], at), result, at)

        rows.kernel((self.count, self.padded), load)
        for shift in range(0, self.bits, self.digit_bits):
            # The shift is a tensor, so that `deduplicate` finds all digits' kernels equal.
            buffers = self._by_digit(buffers, rows.table(np.array([shift] * 2, rows.fields[0])))
        rows.kernel((self.count, rows.length), unload)

    def _by_digit(self, source: Values, shift: SSAValue) -> list[SSAValue]:
        rows, builder = self.rows, self.builder
        counts, moved = self._counters("counts"), rows.allocate(self.count, self.padded)

        def clear(*at: Expr) -> None:
            kernels.store(builder, builder.literal(0, SCALARS[I32]), counts, at)

        def record(task: Expr, step: Expr) -> Values:
            at = task // self.parts, task % self.parts * self.part_length + step
            return [kernels.read(builder, buffer, at) for buffer in source]

        def count(task: Expr, step: Expr, _: Expr) -> None:
            self._advance(counts, task, record(task, step)[0], shift)

        def move(cursors: SSAValue, task: Expr, step: Expr, _: Expr) -> None:
            values = record(task, step)
            place = builder.cast(self._advance(cursors, task, values[0], shift), I64)
            for value, buffer in zip(values, moved, strict=True):
                rows.scatter(value, buffer, (task // self.parts, ZERO), 1, place)

        tasks = self.count * self.parts
        rows.kernel((tasks, self.values), clear)
        rows.kernel((tasks, self.part_length, ONE), count, ordered=True)
        cursors = self._cursors(counts)
        rows.kernel((tasks, self.part_length, ONE), partial(move, cursors), ordered=True)
        return moved

    def _counters(self, name: str) -> SSAValue:
        memory = Memory(I32, (self.count * self.parts, self.values))
        return kernels.allocate(self.builder, memory, name)

    def _advance(self, counters: SSAValue, task: Expr, key: SSAValue, shift: SSAValue) -> SSAValue:
        """Adds one to the counter of a key's digit, and returns what it held."""
        builder, apply = self.builder, self.builder.apply
        unsigned = apply(
            "xor", key, builder.literal(integer_range(self.rows.fields[0])[0], key.type)
        )
        shifted = builder.cast(apply("shr", unsigned, kernels.read(builder, shift, [ZERO])), I64)
        digit = apply("and", shifted, self.rows.number(self.values - 1))
        old = self.rows.gather(counters, (task, ZERO), 1, digit)
        new = apply("add", old, builder.literal(1, old.type))
        self.rows.scatter(new, counters, (task, ZERO), 1, digit)
        return old

    def _cursors(self, counts: SSAValue) -> SSAValue:
        """Returns where each part's first record of each value goes."""
        builder = self.builder

        def from_part(row: Expr, first: Expr, value: Expr) -> SSAValue:
            def own(part: Expr) -> SSAValue:
                count = kernels.read(builder, counts, (row * self.parts + part, value))
                zero = builder.literal(0, count.type)
                return builder.select(builder.holds([part - first]), count, zero)

            return kernels.make_reduction(builder, "sum", "steps", self.parts, own)

        def start(row: Expr, part: Expr, value: Expr) -> None:
            end = kernels.read(builder, ends, (row, value))
            place = builder.apply("sub", end, from_part(row, part, value))
            kernels.store(builder, place, cursors, (row * self.parts + part, value))

        loops = [("i", self.count), ("j", self.values)]
        totals = kernels.make_tensor(
            builder, "sort", loops, lambda at: from_part(at[0], ZERO, at[1])
        )
        ends, cursors = scan_in_order(builder, "sort", "sum", totals, 1), self._counters("cursors")
        self.rows.kernel((self.count, self.parts, self.values), start)
        return cursors
