"""A GPU's sort: a merge of many ways, in which each element finds its own place.

An element's place among some sorted runs is the count of keys that precede it, which a binary
search of each run gives. Equal keys of earlier runs precede it too, so the sort is stable. The
first pass takes runs of one element.
"""

from xdsl.ir import SSAValue

from qcc.dialects import kernel
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.graph.sort_buffers import BufferedSort
from qcc.symbolic.dtypes import I32, I64
from qcc.symbolic.expr import ONE, ZERO, Expr, ceildiv, minimum
from qcc.symbolic.indexing import unflatten

_FIRST_WAYS, _WAYS = 256, 16
_LONGEST = 2**31


class RankSort(BufferedSort):
    def build(self) -> SSAValue:
        """Passes go from one half of a double buffer to the other. One that a run-time length does
        not need has no points."""
        passes, run = ONE, _FIRST_WAYS
        self._merge(0, 1, _FIRST_WAYS, ONE)
        for number in range(1, _LONGEST.bit_length()):
            if run >= (self.length.constant if self.length.constant is not None else _LONGEST):
                break
            is_needed = minimum(self.length // (run + 1), 1)
            self._merge(number, run, _WAYS, is_needed)
            passes, run = passes + is_needed, run * _WAYS
        return self._order((passes + 1) % 2)

    def _key(self, number: int, row: Expr, position: Expr) -> SSAValue:
        if number:
            return kernels.read(self.builder, self.keys, (Expr.of((number - 1) % 2), row, position))
        return kernels.read(self.builder, self.source, (*unflatten(row, self.shape[:-1]), position))

    def _merge(self, number: int, run: int, ways: int, is_needed: Expr) -> None:
        builder, ways = self.builder, min(ways, ceildiv(self.length, run).constant or ways)

        def body(at: Indices) -> None:
            row, _, position = at
            first = position // (run * ways) * (run * ways)

            def preceding(way: Expr) -> SSAValue:
                return self._preceding(number, row, position, first + way * run, run)

            count = kernels.make_reduction(builder, "sum", "steps", Expr.of(ways), preceding)
            target = builder.apply("add", count, self._number(first))
            if number:
                old = Expr.of((number - 1) % 2), row, position
                origin = kernels.read(builder, self.places, old)
            else:
                origin = builder.cast(self._number(position), I32)
            fields = {"at": (Expr.of(number % 2), row, ZERO), "among": (self.length, ONE)}
            for value, buffer in (
                (self._key(number, row, position), self.keys),
                (origin, self.places),
            ):
                builder.make(kernel.StoreOp, [value, buffer, target], [], None, **fields)

        # It scatters, which takes an ordered kernel, but no two places are the same.
        loops = [("i", self.rows), ("step", ONE), ("j", self.length * is_needed)]
        kernels.make_map(builder, "sort", loops, [], body, ordered=True)

    def _preceding(self, number: int, row: Expr, position: Expr, start: Expr, run: int) -> SSAValue:
        """Returns how many keys of the run that begins at `start` precede the one at a position."""
        builder, apply = self.builder, self.builder.apply
        own, here = self._key(number, row, position), self._number(position)

        def precedes(key: SSAValue, index: SSAValue) -> SSAValue:
            is_tie = apply("and", apply("eq", key, own), apply("lt", index, here))
            exists = apply("lt", index, self._number(self.length))
            return apply("and", exists, apply("or", apply("lt", key, own), is_tie))

        if not number:
            key = self._key(number, row, minimum(start, self.length - 1))
            return builder.cast(precedes(key, self._number(start)), I64)
        fields = {"at": (Expr.of((number - 1) % 2), row, ZERO), "among": (self.length, ONE)}
        index = self._number(start)
        for step in (*(run >> n for n in range(1, run.bit_length())), 1):
            probe = apply("add", index, self._number(step - 1))
            key = builder.value(kernel.ReadOp, [self.keys, probe], own.type, **fields)
            following = apply("add", index, self._number(step))
            index = apply("select", precedes(key, probe), following, index)
        return apply("sub", index, self._number(start))
