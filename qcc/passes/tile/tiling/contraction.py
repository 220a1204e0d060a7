"""The loop nest of a kernel that has contractions. For each of them, within a task's block:

    for each block of K:
        stage the moving operand, if the schedule says so
        for each tile of the stationary operand:
            stage it, if the schedule says so
            for each tile of the moving operand:
                accumulate over the block of K, in registers, and spill
                after the last block of K, run the epilogue over the spill, a subtile at a time

The stationary operand's tile is reused by the whole inner loop, so it is what stays in L1. With
`overlap`, a tile's epilogue waits, and runs between the K steps of the next tile. With no epilogue
size, the block is one tile high and the accumulators never leave the registers.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from xdsl.ir import SSAValue

from qcc.dialects.builder import Values
from qcc.dialects.kernel import ContractOp
from qcc.dialects.types import dtype_of, with_dtype
from qcc.passes.analysis.cycles import narrows_last_panel
from qcc.passes.analysis.problem import PACED_TILES
from qcc.passes.tile.tiling.accumulate import Accumulation
from qcc.passes.tile.tiling.epilogue import Epilogue, finish_block
from qcc.passes.tile.tiling.k_blocks import KBlocks
from qcc.passes.tile.tiling.nest import Nest
from qcc.passes.tile.tiling.operands import Operand, Step
from qcc.passes.tile.tiling.overlap import OverlappedEpilogue
from qcc.passes.tile.tiling.staging import StagedOperand
from qcc.passes.tile.tiling.window import COLUMNS, ROWS, Place, Span, Window
from qcc.symbolic.dtypes import F64
from qcc.symbolic.expr import ZERO, Expr, minimum
from qcc.symbolic.schedule import OPERANDS


class ContractionNest(Nest):
    def task(self, batch: Expr, rows: Span, columns: Span) -> None:
        corner, products = Place(batch, (rows, columns)), self.products()
        if not self.options.epilogue:
            return self._in_registers(products, corner)
        if self.finishes_blocks:
            for product in products:
                _SpillingLoops(self, product, None).emit(corner)
            return finish_block(self, products, corner)
        epilogue = Epilogue(self, products)
        for product in products:
            is_last = product is products[-1]
            _SpillingLoops(self, product, epilogue if is_last else None).emit(corner)

    def products(self) -> Sequence[Accumulation]:
        operands = {c: (self._operand(c, 0), self._operand(c, 1)) for c in self.op.contractions}
        return [Accumulation(self, c, *pair) for c, pair in operands.items()]

    def _operand(self, contraction: ContractOp, side: int) -> Operand:
        kind = StagedOperand if OPERANDS[side] in self.options.stage else Operand
        return kind(self, contraction, side)

    def _in_registers(self, products: Sequence[Accumulation], corner: Place) -> None:
        def whole_tile(step: Step, window: Window) -> None:
            self.finish(window, {p.contraction.term: self.sum_over_k(p, step) for p in products})

        self.each_tile(corner, whole_tile)

    def each_tile(self, corner: Place, build: Callable[[Step, Window], None]) -> None:
        """Loops over a block that is one tile high."""

        def column(j: Expr, _: object) -> None:
            place, (height, width, _) = corner.at(COLUMNS, j), self.options.tile
            step = Step(place, ZERO, height, self.problem.rows - place.start(ROWS), width)
            step = replace(step, is_paced=self.prefetches)
            starts = place.start(ROWS), place.start(COLUMNS)
            window = self.window(place.batch, *starts, self.options.tile)
            build(step, replace(window, location="L0C"))

        self.builder.loop("j", corner.spans[COLUMNS].count, column)

    def sum_over_k(self, product: Accumulation, step: Step) -> SSAValue:
        def k_block(block: Expr, acc: Values) -> Values:
            product.stage_tiles(step.place, block)
            return product.accumulate(replace(step, block=block), acc)

        if product.blocks.part:
            return self._sum_of_parts(product.blocks, k_block, product.start(step)[0])
        return self.builder.loop("kb", product.blocks.count, k_block, product.start(step))[0]

    def _sum_of_parts(
        self, blocks: KBlocks, add_block: Callable[[Expr, Values], Values], zeros: SSAValue
    ) -> SSAValue:
        """One loop takes all blocks, so that a GPU's pipeline never drains."""
        builder, dtype = self.builder, dtype_of(zeros)
        wide = dtype if self.problem.target.is_gpu else F64

        def added(total: SSAValue, part: SSAValue) -> SSAValue:
            return builder.apply("add", total, builder.cast(part, wide))

        def k_block(block: Expr, carried: Values) -> Values:
            total, (part,) = carried[0], add_block(block, carried[1:])
            ends = [*blocks.is_long, blocks.ends_part(block)]
            return builder.branch(ends, lambda: [added(total, part), zeros], lambda: [total, part])

        start = builder.literal(0, with_dtype(zeros, wide))
        total, part = builder.loop("kb", blocks.count, k_block, [start, zeros])
        return builder.cast(added(total, part), dtype)


class _SpillingLoops:
    """Builds the loops of a contraction whose tiles are spilled. A kernel's last one runs the
    epilogue."""

    def __init__(self, nest: Nest, product: Accumulation, epilogue: Epilogue | None):
        self.nest, self.builder, self.options = nest, nest.builder, nest.options
        self.product, self.blocks, self.epilogue = product, product.blocks, epilogue
        self.outer = OPERANDS.index(self.options.stationary)
        self.inner = 1 - self.outer

    def emit(self, corner: Place) -> None:
        def k_block(block: Expr, _: object) -> None:
            def stationary_tile(number: Expr, _: object) -> None:
                self._inner_loop(corner.at(self.outer, number), block)

            for operand in self.product.operands:
                operand.stage_block(corner, block)
            self.builder.loop("ij"[self.outer], corner.spans[self.outer].count, stationary_tile)

        if self.epilogue and self.outer == ROWS:
            self.epilogue.prepare_block(corner)
        self.builder.loop("kb", self.blocks.count, k_block)

    def _inner_loop(self, first: Place, block: Expr) -> None:
        epilogue, count = self.epilogue, first.spans[self.inner].count
        self.product.stage_tiles(first, block)
        if epilogue and self.outer == COLUMNS:
            epilogue.prepare_panel(first)

        def plain(number: Expr, _: object) -> None:
            self._tile(place := first.at(self.inner, number), block, None)
            if epilogue:
                self.builder.branch([self.blocks.is_last(block)], partial(epilogue.run, place))

        def overlapped(number: Expr, _: object) -> None:
            assert epilogue is not None
            self._overlapped_tile(epilogue, first.at(self.inner, number), block)

        if epilogue and self.options.overlap and count != 1:
            self.builder.loop("ij"[self.inner], count + 1, overlapped)
        else:
            self.builder.loop("ij"[self.inner], count, plain)

    def _overlapped_tile(self, epilogue: Epilogue, place: Place, block: Expr) -> None:
        """Builds a tile, and the epilogue of the one before it. If the tile lies past the block's
        end, or is too short to hide that epilogue, the epilogue runs first."""
        branch, problem, number = self.builder.branch, self.nest.problem, place.numbers[self.inner]
        (full, width), part = self.options.tile[:2], self.options.overlapped_subtile
        previous, pending = (
            place.at(self.inner, number - 1),
            [number - 1, self.blocks.is_last(block)],
        )
        tiles_left = place.spans[self.inner].count - number
        rows_left = minimum(problem.rows - place.start(ROWS), tiles_left * full)
        next_height = max((height for height in self._heights() if height < full), default=0)
        branch([*pending, next_height - rows_left], lambda: epilogue.run(previous))

        def finish_subtile(row: Expr, column: Expr) -> None:
            # Another tile follows the previous one, so that can overhang only on the outer axis.
            at, size = (
                (row * part[0], column * part[1]),
                (problem.rows, problem.columns)[self.outer],
            )
            left = size - place.start(self.outer) - at[self.outer]
            exists = [] if size.divisor % self.options.tile[self.outer] == 0 else [left - 1]
            whole = (self.inner, ROWS) if part[0] == 1 else (self.inner,)
            branch([*pending, *exists], lambda: epilogue.subtile(previous, at, part, whole))

        between = OverlappedEpilogue(full // part[0], width // part[1], finish_subtile)
        branch([tiles_left - 1], lambda: self._tile(place, block, between))

    def _heights(self) -> Sequence[int]:
        """Returns the heights that a tile may have, tallest first."""
        step, full = self.product.atom.shape[0], self.options.tile[0]
        if self.options.edges != "shrink":
            return [full]
        if (rows := self.nest.problem.rows.constant) is None:
            unit = math.gcd(self.nest.problem.rows.divisor, full)  # it divides what is left over
            return range(full, 0, -unit if unit % step == 0 else -step)
        last = -(-(rows % full or full) // step) * step
        return [last] if rows <= full or last == full else [full, last]

    def _tile(self, place: Place, block: Expr, between: OverlappedEpilogue | None) -> None:
        """Builds a version for each height that the tile may have."""
        valid, (full, width) = self.nest.problem.rows - place.start(ROWS), self.options.tile[:2]
        exact = self.options.edges == "shrink" and self.product.atom.shape[0] == 1

        def choose(height: int, *lower: int) -> None:
            step = Step(place, block, height, Expr.of(height) if exact else valid, width)
            step = replace(step, between=between if height == full else None)
            taller = [valid - lower[0] - 1] if lower else []
            self.builder.branch(taller, lambda: self._paced_or_not(step), lambda: choose(*lower))

        choose(*self._heights())
        self.product.flush_spill(place, block)

    def _paced_or_not(self, step: Step) -> None:
        """Among many tiles of rows, each needs so few lines that most prefetches would be waste."""
        paced, full = replace(step, is_paced=self.nest.prefetches), self.options.tile[0]
        spare = PACED_TILES * full - self.nest.rows_of_block(step.place)
        has_both = paced != step and step.height == full and self.options.lookahead
        few = [spare] if has_both and self.options.block[0] > PACED_TILES * full else []
        self.builder.branch(few, lambda: self._columns(paced), lambda: self._columns(step))

    def _columns(self, step: Step) -> None:
        """Builds a tile. If at most half of its columns exist, they are taken an atom at a time."""
        product, branch = self.product, self.builder.branch
        (height, unit, _), half = product.atom.shape, step.width // 2
        valid = self.nest.problem.columns - step.place.start(COLUMNS)

        def narrow(number: Expr, _: object) -> None:
            part = replace(step, width=unit, left=number * unit)
            branch([valid - part.left - 1], lambda: product.accumulate_in_spill(part))

        def whole() -> None:
            # Masks would take registers from the K loop of an operand that is read in place.
            is_masked = self.nest.problem.local[1] and "rhs" not in self.options.stage
            with self.nest.guarded() if is_masked else nullcontext():
                product.accumulate_in_spill(step)

        simple = height == 1 < unit and not (product.contraction.group or step.between)
        ragged = self.nest.has_remainder_loop(half, unit) or (
            half % unit == 0 and narrows_last_panel(self.nest.problem, step.width)
        )
        if not (simple and self.options.edges == "shrink" and ragged):
            return whole()
        branch(
            [valid - half - 1],
            whole,
            lambda: self.builder.loop("v", Expr.of(half // unit), narrow),
        )
