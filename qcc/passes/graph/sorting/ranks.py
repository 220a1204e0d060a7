"""A GPU's sort: a merge of many ways, in which each element finds its own place.

An element's place among some sorted runs is the count of keys that precede it, which a binary
search of each run gives. Equal keys of earlier runs precede it too, so the sort is stable. The
first pass takes runs of one element.
"""

from xdsl.ir import SSAValue

from qcc.dialects.builder import Values
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.graph.sorting.rows import Rows
from qcc.symbolic.dtypes import I64
from qcc.symbolic.expr import ONE, ZERO, Expr, ceildiv, exceeds, minimum
from qcc.symbolic.indexing import flatten

_FIRST_WAYS, _WAYS = 256, 16
_LONGEST = 2**31


class RankSort:
    def __init__(self, rows: Rows):
        self.rows, self.builder, self.length = rows, rows.builder, rows.length
        self.buffers = rows.allocate(Expr.of(2), rows.count, rows.length)

    def build(self) -> SSAValue:
        """Passes go from one half of a double buffer to the other. One that a run-time length does
        not need has no points."""
        passes, run = ONE, _FIRST_WAYS
        self._merge(0, 1, _FIRST_WAYS, ONE)
        for number in range(1, _LONGEST.bit_length()):
            if run >= (self.length.constant if self.length.constant is not None else _LONGEST):
                break
            is_needed = exceeds(self.length, run)
            self._merge(number, run, _WAYS, is_needed)
            passes, run = passes + is_needed, run * _WAYS
        return self._result((passes + 1) % 2)

    def _result(self, half: Expr) -> SSAValue:
        builder, result = self.builder, self.rows.result

        def element(at: Indices) -> SSAValue:
            place = half, flatten(at[:-1], result.shape[:-1]), at[-1]
            return builder.cast(kernels.read(builder, self.buffers[-1], place), result.dtype)

        return kernels.make_tensor(builder, "sort", kernels.axes(self.rows.source), element)

    def _record(self, number: int, row: Expr, position: Expr) -> Values:
        if not number:
            return self.rows.record(row, position)
        at = Expr.of((number - 1) % 2), row, position
        return [kernels.read(self.builder, buffer, at) for buffer in self.buffers]

    def _merge(self, number: int, run: int, ways: int, is_needed: Expr) -> None:
        builder, ways = self.builder, min(ways, ceildiv(self.length, run).constant or ways)

        def body(row: Expr, _: Expr, position: Expr) -> None:
            first = position // (run * ways) * (run * ways)

            def preceding(way: Expr) -> SSAValue:
                return self._preceding(number, row, position, first + way * run, run)

            count = kernels.make_reduction(builder, "sum", "steps", Expr.of(ways), preceding)
            target = builder.apply("add", count, self.rows.number(first))
            record = self._record(number, row, position)
            for value, buffer in zip(record, self.buffers, strict=True):
                self.rows.scatter(value, buffer, (Expr.of(number % 2), row, ZERO), 2, target)

        # It scatters, which takes an ordered kernel, but no two places are the same.
        self.rows.kernel((self.rows.count, ONE, self.length * is_needed), body, ordered=True)

    def _preceding(self, number: int, row: Expr, position: Expr, start: Expr, run: int) -> SSAValue:
        """Returns how many keys of the run that begins at `start` precede the one at a position."""
        builder, apply, rows = self.builder, self.builder.apply, self.rows
        own, here = self._record(number, row, position)[0], rows.number(position)

        def precedes(key: SSAValue, index: SSAValue) -> SSAValue:
            is_tie = apply("and", apply("eq", key, own), apply("lt", index, here))
            exists = apply("lt", index, rows.number(self.length))
            return apply("and", exists, apply("or", apply("lt", key, own), is_tie))

        if not number:
            key = self._record(number, row, minimum(start, self.length - 1))[0]
            return builder.cast(precedes(key, rows.number(start)), I64)
        index, at = rows.number(start), (Expr.of((number - 1) % 2), row, ZERO)
        for step in (*(run >> n for n in range(1, run.bit_length())), 1):
            probe = apply("add", index, rows.number(step - 1))
            key = rows.gather(self.buffers[0], at, 2, probe)
            following = apply("add", index, rows.number(step))
            index = apply("select", precedes(key, probe), following, index)
        return apply("sub", index, rows.number(start))
