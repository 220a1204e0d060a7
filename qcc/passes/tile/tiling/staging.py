"""Operands that are copied into a local buffer, a block of K at a time, in the atom's order."""

import math
from collections.abc import Mapping
from typing import Any

from xdsl.ir import SSAValue

from qcc.dialects.builder import named
from qcc.dialects.kernel import ContractOp
from qcc.dialects.types import TileType, dtype_of, memory_of
from qcc.passes.analysis.legality import stages_whole_block
from qcc.passes.kernel.pack import copy_k, fragment_order, row_order
from qcc.passes.tile.tiling.nest import Nest
from qcc.passes.tile.tiling.operands import Operand, Step
from qcc.passes.tile.tiling.window import COLUMNS, D0, D1, Place, exprs_at
from qcc.symbolic.expr import ZERO, Expr, at_most, ceildiv, minimum
from qcc.symbolic.layout import Storage
from qcc.symbolic.memory import Memory, Tile
from qcc.symbolic.shapes import static

_ROWS_AT_ONCE = 4


class StagedOperand(Operand):
    """Its buffer is indexed [outer, K], and holds one tile of the outer axis or the whole block."""

    def __init__(self, nest: Nest, contraction: ContractOp, side: int):
        super().__init__(nest, contraction, side)
        self.whole_block = stages_whole_block(nest.problem, self.options, side)
        outer = (self.options.block if self.whole_block else self.options.tile)[side]
        self.buffer = nest.allocate(self.memory(outer, self.options.block[2]), f"{self.name}_block")

    def slot(self, place: Place) -> Expr:
        """Returns where on the buffer's outer axis a tile's operand starts."""
        return place.numbers[self.side] * self.options.tile[self.side] if self.whole_block else ZERO

    def memory(self, outer: int, k_size: int) -> Memory:
        shape, order = static((outer, k_size)), fragment_order(self.atom, self.options.tile[1])
        order = order if self.side else row_order(self.atom, 0)
        storage = Storage(shape, order) if self.side or order else None
        return Memory(dtype_of(self.value), shape, storage, "L1")

    def subscripts(self, block: Expr, outer: Expr, k: Expr) -> tuple[Expr, ...]:
        along, across = self.oriented(D0, D1)
        return outer + along, k + across

    def stage_block(self, corner: Place, block: Expr) -> None:
        def tile(number: Expr, _: object) -> None:
            self.copy_tile(corner.at(self.side, number), block)

        if self.whole_block:
            self.nest.builder.loop("ij"[self.side], corner.spans[self.side].count, tile)

    def stage_tile(self, place: Place, block: Expr) -> None:
        if not self.whole_block:
            self.copy_tile(place, block)

    def copy_tile(self, place: Place, block: Expr) -> None:
        size = copy_k(self.atom, self.options, self.nest.problem.target)
        if not self.is_plain and self.storage:  # a longer prologue needs the registers
            size = math.gcd(size, _ROWS_AT_ONCE * self.atom.shape[2])

        def step(k: Expr, _: object) -> None:
            self.copy(place, block, (ZERO, k * size), (self.options.tile[self.side], size))

        self.nest.builder.loop("k", ceildiv(self.block_k(block), size), step)

    def copy(
        self, place: Place, block: Expr, at: tuple[Expr, Expr], shape: tuple[int, int]
    ) -> None:
        """`at` and `shape` are (outer, K), within a tile's operand for one block of K."""
        outer = place.start(self.side) + at[0]
        start = outer, block * self.options.block[2] + at[1]
        with self.nest.guarded():
            value = self.compute(place.batch, start, shape, self.remaining(outer), shape[1])
            to = self.subscripts(block, self.slot(place) + at[0], at[1])
            self.nest.store(value, self.buffer, to)

    def load(self, step: Step, k: Expr, size: int, known: Mapping[Any, SSAValue] = {}) -> SSAValue:
        count = step.width if self.side else step.height
        staged = Tile(dtype_of(self.buffer), self.oriented(count, size), ("L0A", "L0B")[self.side])
        at = self.subscripts(step.block, self.slot(step.place) + step.left * self.side, k)
        value = self.nest.load(self.buffer, at, TileType(staged), streaming=self.streaming or None)
        named(value, self.name)
        if self.copies and self.read and not self.is_plain:
            return super().load(step, k, size, {self.read.result: value})
        return self.nest.builder.cast(value, dtype_of(self.value))


class ColumnMajorOperand(StagedOperand):
    """A run-time right operand whose columns lie far apart. A few at a time are read from end to
    end, in whole cache lines, since many would evict each other."""

    def copy_tile(self, place: Place, block: Expr) -> None:
        loop, (_, count, step), problem = self.nest.builder.loop, self.atom.shape, self.nest.problem
        wanted = min(int(problem.target.caches.line / problem.weight_bytes), 64)
        size = step * math.gcd(self.options.block[2] // step, max(1, wanted // step))
        whole, first = at_most(self.contraction.k_size, self.options.block[2]), place.start(COLUMNS)

        def columns(j: Expr, _: object) -> None:
            def copy(k: Expr, _: object) -> None:
                self.copy(place, block, (j * count, k * size), (count, size))
                if self.options.lookahead and self.is_plain and whole:
                    prefetch(first + (j + 1) * count, k)

            loop("k", ceildiv(self.block_k(block), size), copy)

        def prefetch(column: Expr, k: Expr) -> None:
            """Fetches as much of the next columns as a step reads, in the order of addresses."""
            assert self.read is not None
            memory = memory_of(self.read.source)
            corner = self.indices(place.batch, column, block * self.options.block[2])
            ahead = memory.offset(exprs_at(self.read, "at", corner)) + k * (count * size)
            fetched = count * size * memory.dtype.itemsize
            self.nest.prefetch(self.nest.buffer(self.read.source), [ahead], fetched, level=2)

        loop("j", ceildiv(minimum(self.remaining(first), self.options.tile[1]), count), columns)


class RowMajorOperand(StagedOperand):
    """A right operand whose rows are contiguous. All of the block's panels are staged together, a
    few rows at a time, so that it is read in long runs."""

    def stage_block(self, corner: Place, block: Expr) -> None:
        loop, step = self.nest.builder.loop, self.atom.shape[2]
        size = step * math.gcd(self.options.block[2] // step, max(1, _ROWS_AT_ONCE // step))

        def rows(k: Expr, _: object) -> None:
            def panel(j: Expr, _: object) -> None:
                shape = self.options.tile[1], size
                self.copy(corner.at(COLUMNS, j), block, (ZERO, k * size), shape)

            loop("j", corner.spans[COLUMNS].count, panel)

        loop("k", ceildiv(self.block_k(block), size), rows)


def staged_operand(nest: Nest, contraction: ContractOp, side: int) -> StagedOperand:
    problem = nest.problem
    if side and not (problem.packed or problem.row_major):
        return ColumnMajorOperand(nest, contraction, side)
    if side and problem.row_major and stages_whole_block(problem, nest.options, side):
        return RowMajorOperand(nest, contraction, side)
    return StagedOperand(nest, contraction, side)
