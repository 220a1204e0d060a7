"""The epilogue of a tile whose accumulators were spilled. It is a loop over subtiles, so that its
code exists once, whatever the tile's height."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import cast

from xdsl.ir import SSAValue

from qcc.dialects.builder import named
from qcc.dialects.kernel import ReadOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.tile.tiling.accumulate import Accumulation
from qcc.passes.tile.tiling.nest import Nest
from qcc.passes.tile.tiling.window import COLUMNS, D1, ROWS, Place, Window, exprs_at
from qcc.symbolic.expr import ONE, ZERO, Expr, at_most, ceildiv, minimum
from qcc.symbolic.memory import GLOBAL, Memory
from qcc.symbolic.shapes import static


class Epilogue:
    def __init__(self, nest: Nest, products: Sequence[Accumulation]):
        self.nest, self.builder, self.tile = nest, nest.builder, nest.options.tile
        self._products = products
        self._inner = COLUMNS if nest.options.stationary == "lhs" else ROWS
        self._row_invariants = {value: self._allocate(value) for value in nest.invariants(1)}

    def _allocate(self, value: SSAValue) -> SSAValue:
        width = (self.nest.options.block if self._inner == COLUMNS else self.tile)[1]
        memory = Memory(dtype_of(value), static([width]), None, "BT")
        return self.nest.allocate(memory, value.name_hint)

    def _invariant_at(self, place: Place) -> Expr:
        return D1 + (place.numbers[COLUMNS] * self.tile[1] if self._inner == COLUMNS else 0)

    def prepare_panel(self, place: Place) -> None:
        """Computes the terms that all rows share, for one tile of columns."""
        window = self.nest.window(place.batch, ZERO, place.start(COLUMNS), (1, self.tile[1]))
        window = replace(window, extent=(ONE, window.extent[1]))
        tiles = self.nest.compute(list(self._row_invariants), window)
        for value, buffer in zip(tiles, self._row_invariants.values(), strict=True):
            self.nest.store(value, buffer, [self._invariant_at(place)])

    def prepare_block(self, corner: Place) -> None:
        if self._row_invariants:
            count = corner.spans[COLUMNS].count
            self.builder.loop("j", count, lambda j, _: self.prepare_panel(corner.at(COLUMNS, j)))

    def run(self, place: Place) -> None:
        shape, problem = cast(tuple[int, int], self.nest.options.epilogue), self.nest.problem
        valid = problem.rows - place.start(ROWS), problem.columns - place.start(COLUMNS)

        def subtiles(shape: tuple[int, int], whole: tuple[int, ...]) -> None:
            known = [Expr.of(self.tile[a]) if a in whole else valid[a] for a in (0, 1)]
            down, across = map(_subtile_count, known, self.tile, shape)

            def row(r: Expr, _: object) -> None:
                def column(c: Expr, _: object) -> None:
                    self.subtile(place, (r * shape[0], c * shape[1]), shape, whole)

                self.builder.loop("c", across, column)

            self.builder.loop("r", down, row)

        if self.nest.has_remainder_loop(shape[1], problem.lanes):
            self.builder.branch(
                [valid[1] - self.tile[1]],
                lambda: subtiles(shape, (COLUMNS,)),
                lambda: subtiles((shape[0], problem.lanes), ()),
            )
        elif self.nest.prefetches and shape[0] > 2:  # one row must not pay for a tall subtile
            self.builder.branch(
                [valid[0] - 3], lambda: subtiles(shape, ()), lambda: subtiles((1, shape[1]), ())
            )
        else:
            subtiles(shape, ())

    def subtile(
        self, place: Place, at: tuple[Expr, Expr], shape: tuple[int, int], whole: tuple[int, ...]
    ) -> None:
        """Builds the epilogue of the subtile at `at` within the tile. It is in bounds along the
        axes in `whole`."""
        nest, row, column = self.nest, place.start(ROWS) + at[0], place.start(COLUMNS) + at[1]
        window = nest.window(place.batch, row, column, shape).reaching(*whole)
        if nest.options.lookahead and self._inner == ROWS:
            # A tile's rows are known to be whole only when another tile follows it.
            follows = [] if ROWS in whole else [place.spans[ROWS].count - place.numbers[ROWS] - 2]
            below = row + self.tile[0]
            self.builder.branch(follows, lambda: self._prefetch(place.batch, below, column, shape))
        known = {
            value: nest.load(buffer, [at[1] + self._invariant_at(place)], window.type(buffer))
            for value, buffer in self._row_invariants.items()
        }
        nest.finish(window, known | _spilled(self._products, place, at, window))

    def _prefetch(self, batch: Expr, top: Expr, left: Expr, shape: Sequence[int]) -> None:
        """Prefetches a later subtile of the results, and of the inputs that are as large. They are
        visited in narrow columns, which no hardware prefetcher follows."""
        op = self.nest.op
        reads = [read for read in op.block.ops if isinstance(read, ReadOp) and read.is_plain]
        for access, row in product((*op.writes, *reads), range(shape[0])):
            memory = memory_of(access.tensor)
            down, along = map(memory.offset(access.exprs("at")).stride, op.loops[1:])
            if along == 1 and down != 0 and memory.location == GLOBAL:
                indices = self.nest.indices(batch, top + row, left)
                at, size = exprs_at(access, "at", indices), shape[1] * memory.dtype.itemsize
                self.nest.prefetch(access.tensor, at, size, level=2)


def finish_block(nest: Nest, products: Sequence[Accumulation], corner: Place) -> None:
    """Builds the epilogue of a whole block, a group of columns at a time."""
    builder, size, sizes = nest.builder, nest.problem.span, (nest.problem.rows, nest.columns)
    top, left = corner.start(ROWS), corner.start(COLUMNS)
    height, _ = cast(tuple[int, int], nest.options.epilogue)
    rows, columns = (
        minimum(span.count * span.size, size - span.start(0))
        for span, size in zip(corner.spans, sizes, strict=True)
    )

    def group(row: Expr, column: Expr) -> None:
        window = nest.window(corner.batch, top + row, left + column, (height, size))
        window = window.reaching(COLUMNS)
        nest.finish(window, _spilled(products, corner, (row, column), window))

    def row(number: Expr, _: object) -> None:
        builder.loop("c", columns // size, lambda c, _: group(number * height, c * size))

    builder.loop("r", ceildiv(rows, height), row)


def _spilled(
    products: Sequence[Accumulation], place: Place, at: tuple[Expr, Expr], window: Window
) -> dict[SSAValue, SSAValue]:
    """Loads each product's subtile at `at` within a tile."""
    loaded: dict[SSAValue, SSAValue] = {}
    for item in products:
        top, left = item.spilled_at(place)
        acc = item.nest.load(item.spill, (top + at[0], left + at[1]), window.type(item.spill))
        loaded[item.contraction.term] = named(acc, "acc")
    return loaded


def _subtile_count(valid: Expr, size: int, subtile: int) -> Expr:
    if size == subtile or at_most(size, valid) or valid.divisor % size == 0:
        return Expr.of(size // subtile)
    return ceildiv(minimum(valid, size), subtile)
