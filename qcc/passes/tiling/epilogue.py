"""The epilogue of a tile whose sums were spilled. It is a loop over small pieces, so that its code
exists once, whatever the tile's height."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, cast

from xdsl.ir import SSAValue

from qcc.core.expr import ONE, ZERO, Expr, at_most, ceildiv, maximum, minimum
from qcc.core.memory import GLOBAL, Memory
from qcc.core.shapes import static
from qcc.dialects import tile
from qcc.dialects.builder import Builder, Values, named
from qcc.dialects.kernel import ReadOp
from qcc.dialects.types import BufferType, dtype_of, memory_of
from qcc.passes.tiling.factors import Panel
from qcc.passes.tiling.window import D1, exprs_at

if TYPE_CHECKING:
    from qcc.passes.tiling.contraction import ContractionNest


class Epilogue:
    def __init__(self, nest: ContractionNest):
        self.nest, self.builder, self.tile = nest, nest.builder, nest.options.tile
        self.terms = {value: self._allocate(value) for value in nest.invariants(1)}

    def _allocate(self, value: SSAValue) -> SSAValue:
        memory = Memory(dtype_of(value), static([self.tile[1]]), None, "BT")
        alloc = self.builder.make(tile.AllocOp, [], [BufferType(memory)])
        return named(alloc.result, value.name_hint)

    def prepare(self, place: Panel) -> None:
        """The parts that all rows share are computed once for a panel."""
        window = self.nest.window(place.batch, ZERO, place.column, (1, self.tile[1]))
        window = replace(window, valid=(ONE, window.valid[1]))
        tiles = self.nest.compute(list(self.terms), window)
        for value, buffer in zip(tiles, self.terms.values(), strict=True):
            self.nest.store(value, buffer, [D1])

    def whole(self, place: Panel, i: Expr) -> None:
        """Of the panel's tile number i."""
        shape, problem = cast(tuple[int, int], self.nest.options.epilogue), self.nest.problem
        valid = problem.rows - place.rows.start(i), problem.columns - place.column
        down, across = map(_pieces, valid, self.tile, shape)

        def column(r: Expr, c: Expr, _: object) -> None:
            self.piece(place, i, (r * shape[0], c * shape[1]), shape)

        loop = self.builder.loop
        loop("r", down, lambda r, _: loop("c", across, partial(column, r)))

    def piece(
        self,
        place: Panel,
        i: Expr,
        at: tuple[Expr, Expr],
        shape: tuple[int, int],
        whole: bool = False,
    ) -> None:
        """`at` is within the tile. `whole` promises that its rows all exist."""
        nest, row, column = self.nest, place.rows.start(i) + at[0], place.column + at[1]
        window = nest.window(place.batch, row, column, shape)
        if whole:
            window = replace(window, valid=(Expr.of(shape[0]), window.valid[1]))
        if nest.options.lookahead:
            below = partial(self._prefetch, place.batch, row + self.tile[0], column, shape)
            self.builder.branch([] if whole else [place.rows.count - i - 2], below)
        known = {
            value: nest.load(buffer, [at[1] + D1], window.type(buffer))
            for value, buffer in self.terms.items()
        }
        for contraction, buffer in nest.spills.items():
            corner = nest.spilled_at(contraction, place, i)
            sums = nest.load(buffer, (corner[0] + at[0], corner[1] + at[1]), window.type(buffer))
            known[contraction.term] = named(sums, "acc")
        nest.finish(window, known)

    def _prefetch(self, batch: Expr, top: Expr, left: Expr, shape: Sequence[int]) -> None:
        """Results, and operands as large, are visited in narrow columns, which no hardware
        prefetcher follows."""
        op = self.nest.op
        reads = [read for read in op.block.ops if isinstance(read, ReadOp) and read.is_plain]
        for access, row in product((*op.writes, *reads), range(shape[0])):
            memory = memory_of(access.tensor)
            down, along = map(memory.offset(access.exprs("at")).stride, op.loops[1:])
            if along == 1 and down != 0 and memory.location == GLOBAL:
                indices = dict(zip(op.block.args, (batch, top + row, left), strict=True))
                at, size = exprs_at(access, "at", indices), shape[1] * memory.dtype.itemsize
                self.nest.prefetch(self.nest.buffer(access.tensor), at, size, level=2)


@dataclass(frozen=True)
class Interludes:
    """The pieces of an epilogue, to be run between the steps of a product. Each is so short that
    the CPU works on it and on the steps around it at once, in different units."""

    down: int
    across: int
    run: Callable[[Expr, Expr], None]

    def spread(
        self,
        builder: Builder,
        count: Expr,
        steps: Callable[[Expr, Expr, Values], Values],
        sums: Values,
    ) -> Values:
        """Of `count` steps, `steps(first, number, sums)` builds a stretch."""
        pieces = self.down * self.across
        share = builder.let("share", ceildiv(count, pieces))

        def piece(r: Expr, c: Expr, sums: Values) -> Values:
            self.run(r, c)
            done = (r * self.across + c) * share
            even = count.divisor % pieces == 0
            return steps(done, share if even else maximum(minimum(count - done, share), 0), sums)

        def row(r: Expr, sums: Values) -> Values:
            return builder.loop("c", Expr.of(self.across), partial(piece, r), sums)

        return builder.loop("r", Expr.of(self.down), row, sums)


def _pieces(valid: Expr, size: int, piece: int) -> Expr:
    if size == piece or at_most(size, valid) or valid.divisor % size == 0:
        return Expr.of(size // piece)
    return ceildiv(minimum(valid, size), piece)
