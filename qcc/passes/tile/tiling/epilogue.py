"""The epilogue of a tile whose sums were spilled. It is a loop over small pieces, so that its code
exists once, whatever the tile's height."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, cast

from xdsl.ir import SSAValue

from qcc.dialects import tile
from qcc.dialects.builder import named
from qcc.dialects.kernel import ReadOp
from qcc.dialects.types import BufferType, dtype_of, memory_of
from qcc.passes.tile.tiling.operands import Panel
from qcc.passes.tile.tiling.window import COLUMNS, D1, ROWS, exprs_at
from qcc.symbolic.expr import ONE, ZERO, Expr, at_most, ceildiv, minimum
from qcc.symbolic.memory import GLOBAL, Memory
from qcc.symbolic.shapes import static

if TYPE_CHECKING:
    from qcc.passes.tile.tiling.contraction import ContractionNest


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

    def run(self, place: Panel, i: Expr) -> None:
        """Of the panel's tile number i."""
        shape, problem = cast(tuple[int, int], self.nest.options.epilogue), self.nest.problem
        valid = problem.rows - place.rows.start(i), problem.columns - place.column

        def pieces(shape: tuple[int, int], full: tuple[int, ...]) -> None:
            known = [Expr.of(self.tile[a]) if a in full else valid[a] for a in (0, 1)]
            down, across = map(_pieces, known, self.tile, shape)

            def column(r: Expr, c: Expr, _: object) -> None:
                self.piece(place, i, (r * shape[0], c * shape[1]), shape, full)

            loop = self.builder.loop
            loop("r", down, lambda r, _: loop("c", across, partial(column, r)))

        if self.nest.narrows(shape[1], problem.lanes):
            narrow = partial(pieces, (shape[0], problem.lanes), ())
            self.builder.branch(
                [valid[1] - self.tile[1]], partial(pieces, shape, (COLUMNS,)), narrow
            )
        else:
            pieces(shape, ())

    def piece(
        self,
        place: Panel,
        i: Expr,
        at: tuple[Expr, Expr],
        shape: tuple[int, int],
        full: tuple[int, ...],
    ) -> None:
        """`at` is within the tile. Along the axes in `full`, the tile does not overhang."""
        nest, row, column = self.nest, place.rows.start(i) + at[0], place.column + at[1]
        window = nest.window(place.batch, row, column, shape).reaching(*full)
        if nest.options.lookahead:
            below = partial(self._prefetch, place.batch, row + self.tile[0], column, shape)
            # A tile's rows are known to be full only when another tile follows it.
            self.builder.branch([] if ROWS in full else [place.rows.count - i - 2], below)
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


def _pieces(valid: Expr, size: int, piece: int) -> Expr:
    if size == piece or at_most(size, valid) or valid.divisor % size == 0:
        return Expr.of(size // piece)
    return ceildiv(minimum(valid, size), piece)
