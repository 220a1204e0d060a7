"""The K loop of one register tile, and the buffer that its accumulators are spilled to."""

import math
from dataclasses import replace
from typing import Any, cast

from xdsl.ir import SSAValue

from qcc.dialects import tile
from qcc.dialects.builder import Builder, Values, named
from qcc.dialects.kernel import ContractOp, ReduceOp
from qcc.dialects.pointwise import ApplyOp
from qcc.dialects.types import TileType, dtype_of
from qcc.passes.kernel.pack import row_order
from qcc.passes.tile.tiling.nest import Nest
from qcc.passes.tile.tiling.operands import Operand, Step
from qcc.passes.tile.tiling.weight_stream import prefetcher
from qcc.passes.tile.tiling.window import COLUMNS, D0, D1, ROWS, Place, Window
from qcc.symbolic.dtypes import F32, F64, DType
from qcc.symbolic.expr import ZERO, Expr, ceildiv, maximum, minimum
from qcc.symbolic.layout import Storage
from qcc.symbolic.memory import Memory, Tile
from qcc.symbolic.shapes import static
from qcc.targets import Atom

_SCALED_ROWS = 4
"""This many rows of a spilled group are scaled at once, and so share the loads of its scales."""


class Accumulation:
    def __init__(self, nest: Nest, contraction: ContractOp, lhs: Operand, rhs: Operand):
        self.nest, self.builder, self.options = nest, nest.builder, nest.options
        self.contraction, self.operands = contraction, (lhs, rhs)
        self.atom = cast(Atom, nest.problem.atom)
        self.blocks = lhs.blocks
        is_last = contraction is nest.op.contractions[-1]
        self._keeps_block = not is_last or self.blocks.count != 1 or nest.finishes_blocks
        if self.options.epilogue:
            shape = self.options.block if self._keeps_block else self.options.tile
            self.spill = self._allocate(dtype_of(contraction.term), shape, "acc_spill")
            if self.blocks.part:
                self._totals = self._allocate(F64, shape, "totals")
            if contraction.group and self.atom.registers:
                dtype = dtype_of(contraction.result)
                self._group_spill = self._allocate(dtype, self.options.tile, "group")

    def _allocate(self, dtype: DType, sizes: tuple[int, ...], name: str) -> SSAValue:
        shape, order = static(sizes[:2]), row_order(self.atom, 2) if self.atom.registers else ()
        storage = Storage(shape, order) if order else None
        return self.nest.allocate(Memory(dtype, shape, storage, "L0C"), name)

    def spilled_at(self, place: Place) -> tuple[Expr, Expr]:
        """Returns the subscripts of a tile in the spill, which holds the whole block if a tile's
        accumulators must outlive the next tile."""
        if not self._keeps_block:
            return D0, D1
        (i, j), (height, width, _) = place.numbers, self.options.tile
        return i * height + D0, j * width + D1

    def stage_tiles(self, place: Place, block: Expr) -> None:
        for operand in self.operands:
            operand.stage_tile(place, block)

    def _zeros(self, step: Step) -> list[SSAValue]:
        return [named(self.builder.literal(0, _tile_type(self.contraction.result, step)), "acc")]

    def start(self, step: Step) -> list[SSAValue]:
        if not (group := self.contraction.group):
            return self._zeros(step)
        return [self.nest.reductions.start(group, Window({}, (step.height, step.width), (), "L0C"))]

    def accumulate_in_spill(self, step: Step) -> None:
        if self.contraction.group and self.atom.registers:
            return self._groups_through_memory(self.contraction.group, step)
        row, column = self.spilled_at(step.place)
        at = row, column + step.left
        acc = self.builder.branch(
            [step.block - 1],
            lambda: [self.nest.load(self.spill, at, _tile_type(self.spill, step))],
            lambda: self.start(step),
        )
        self.nest.store(self.accumulate(step, acc)[0], self.spill, at)

    def flush_spill(self, place: Place, block: Expr) -> None:
        """At the end of each part of a long sum, adds a spilled tile to its float64 total. The next
        part then starts from zero, and after the last the epilogue finds the total."""
        if not self.blocks.part:
            return
        nest, builder, blocks = self.nest, self.builder, self.blocks
        (height, width, _), (top, left) = self.options.tile, self.spilled_at(place)
        narrow, wide = (TileType(Tile(dtype, (1, width), "UB")) for dtype in (F32, F64))

        def flush_row(row: Expr, _: object) -> None:
            at = top + row, left
            part = builder.cast(nest.load(self.spill, at, narrow), F64)
            (total,) = builder.branch(
                [block - blocks.per_part],
                lambda: [builder.apply("add", nest.load(self._totals, at, wide), part)],
                lambda: [part],
            )
            nest.store(total, self._totals, at)
            (following,) = builder.branch(
                [blocks.is_last(block)],
                lambda: [builder.cast(total, F32)],
                lambda: [builder.literal(0, narrow)],
            )
            nest.store(following, self.spill, at)

        rows = minimum(nest.problem.rows - place.start(ROWS), height)
        ends = maximum(blocks.ends_part(block), blocks.is_last(block))
        builder.branch([*blocks.is_long, ends], lambda: builder.loop("r", rows, flush_row))

    def accumulate(self, step: Step, acc: Values) -> Values:
        """Adds one block of K. Each group is summed from zero, and scaled before it is added."""
        if (group := self.contraction.group) is None:
            zero_filled = all(side.is_zero_filled for side in self.operands)
            k_size = self.blocks.length(step.block)
            return self._multiply(
                step, ZERO, Expr.of(self.options.block[2]) if zero_filled else k_size, acc
            )
        window = self._window(step, ZERO, step.height)

        def add_group(g: Expr, acc: Values) -> Values:
            return [self._add_scaled(group, step, g, window, self._group_product(step, g), acc[0])]

        return self.builder.loop("g", self._group_count(step), add_group, acc)

    def _group_count(self, step: Step) -> Expr:
        return self.blocks.length(step.block) // self.contraction.length

    def _group_product(self, step: Step, g: Expr) -> SSAValue:
        length = self.contraction.length
        return self._multiply(step, g * length, length, self._zeros(step))[0]

    def _window(self, step: Step, first_row: Expr, height: int) -> Window:
        place, shape = step.place, (height, self.options.tile[1])
        row, column = place.start(ROWS) + first_row, place.start(COLUMNS)
        window = self.nest.window(place.batch, row, column, shape)
        return replace(
            window, extent=(step.valid_rows - first_row, window.extent[1]), location="L0C"
        )

    def _add_scaled(
        self, group: ReduceOp, step: Step, g: Expr, window: Window, product: SSAValue, acc: SSAValue
    ) -> SSAValue:
        reductions = self.nest.reductions
        number = self.blocks.start(step.block) // self.contraction.length + g
        scaled = reductions.element(group, window, number, {self.contraction.result: product})
        sums_floats = group.kind.data == "sum" and dtype_of(acc) in (F32, F64)
        if sums_floats and "fma" in self.nest.problem.target.native:
            return _fused_sum(self.builder, scaled, acc)
        return reductions.combine(group, acc, scaled)

    def _groups_through_memory(self, group: ReduceOp, step: Step) -> None:
        """Accumulates groups on an atom with matrix registers. Those cannot be scaled, so each
        group's product is stored, and vector code scales it into the spill. That code comes after
        the next group's multiplies, which the matrix unit then works on at the same time."""
        nest, builder = self.nest, self.builder
        height, (row, column) = math.gcd(step.height, _SCALED_ROWS), self.spilled_at(step.place)
        subtiles = ceildiv(minimum(step.valid_rows, step.height), height)

        def reset(r: Expr, _: object) -> None:
            start = nest.reductions.start(group, self._window(step, r * height, height))
            nest.store(start, self.spill, (row + r * height, column))

        def scale(g: Expr) -> None:
            def subtile(r: Expr, _: object) -> None:
                window, at = self._window(step, r * height, height), (row + r * height, column)
                source = D0 + r * height, D1
                product = nest.load(self._group_spill, source, window.type(self._group_spill))
                acc = nest.load(self.spill, at, window.type(self.spill))
                nest.store(self._add_scaled(group, step, g, window, product, acc), self.spill, at)

            builder.loop("r", subtiles, subtile)

        def multiply(g: Expr, _: object) -> None:
            product = self._group_product(step, g)
            builder.branch([g - 1], lambda: scale(g - 1))
            nest.store(product, self._group_spill, (D0, D1))

        builder.branch([-step.block], lambda: builder.loop("r", subtiles, reset))
        builder.loop("g", count := self._group_count(step), multiply)
        builder.branch([count - 1], lambda: scale(count - 1))

    def _unrolled_k(self, step: Step) -> int:
        full, _, k_size = self.options.tile
        if step.height < full and self._short_tiles_are_minor():
            return self.operands[1].k_step
        roomy = 2 * step.height <= full  # half the rows leave room for twice the steps
        return k_size * (2 if roomy and self.contraction.length != k_size else 1)

    def _short_tiles_are_minor(self) -> bool:
        """Whether short tiles should not be unrolled. With one for every count of rows, they are
        most of the code. They take little of the time after a variant for few rows, and in a stage,
        whose operands are in cache."""
        every_height = self.nest.problem.rows.constant is None and self.atom.shape[0] == 1
        return every_height and (self.nest.variant > 0 or self.nest.op.is_stage)

    def _multiply(self, step: Step, first: Expr, k_size: Expr, acc: Values) -> Values:
        """Adds a range of the block's K to the accumulators."""
        if run := self._run(step, first, k_size):

            def one_run(number: Expr, acc: Values) -> Values:
                return self._k_loops(step, first + number * run, Expr.of(run), acc)

            return self.builder.loop("tap", k_size // run, one_run, acc)
        if not self.atom.base or k_size == 0:
            return self._k_loops(step, first, k_size, acc)
        parts = self._k_loops(step, first, k_size, self._zeros(step))
        summed = self.builder.make(tile.FoldOp, parts, [parts[0].type]).result
        return [self.builder.apply("add", acc[0], named(summed, "acc"))]

    def _run(self, step: Step, first: Expr, k_size: Expr) -> int | None:
        """Returns the length of the contiguous runs of a left operand that is read in place. With a
        loop over those, the inner loop has no division."""
        run, sizes = self.nest.problem.run, (first.divisor, k_size.divisor, self.options.block[2])
        plain = "lhs" not in self.options.stage and not (self.atom.base or step.between)
        whole = run % self.operands[1].k_step == 0 and not any(size % run for size in sizes)
        return run if run > 1 and plain and whole else None

    def _k_loops(self, step: Step, first: Expr, k_size: Expr, acc: Values) -> Values:
        """Builds a loop of unrolled steps, and then one of single atoms for the rest."""
        builder, unit, unrolled = self.builder, self.operands[1].k_step, self._unrolled_k(step)
        atoms, prefetch = ceildiv(k_size, unit), prefetcher(self.operands[1], step, unrolled)
        whole, rest = atoms // (unrolled // unit), atoms % (unrolled // unit)

        def k_loop(start: Expr, count: Expr, size: int, acc: Values) -> Values:
            def k_step(k: Expr, acc: Values) -> Values:
                lhs, rhs = (side.load(step, start + k * size, size) for side in self.operands)
                if size == unrolled:
                    prefetch(start + k * size)
                return [self._contract(lhs, rhs, acc[0])]

            return builder.loop("k", count, k_step, acc)

        def steps(done: Expr, count: Expr, acc: Values) -> Values:
            return k_loop(first + done * unrolled, count, unrolled, acc)

        if step.between:
            acc = step.between.interleave(builder, whole, steps, acc)
        else:
            acc = steps(ZERO, whole, acc)
        return k_loop(first + whole * unrolled, rest, unit, acc)

    def _contract(self, *operands: SSAValue) -> SSAValue:
        fields: dict[str, Any] = {"atom": self.atom.name}
        if self.nest.problem.target.is_gpu:
            fields |= {"warps": self.options.warps, "interleave": self.options.interleave}
        op = self.builder.make(tile.ContractOp, operands, [operands[-1].type], **fields)
        return named(op.result, "acc")


def _operands(value: SSAValue, name: str) -> Values:
    op = value.owner
    return op.inputs if isinstance(op, ApplyOp) and op.FUNCTION.name == name else ()


def _fused_sum(builder: Builder, term: SSAValue, acc: SSAValue) -> SSAValue:
    """Returns `acc + term` with fused multiply-adds. A grouped sum is one operator, held to an
    error bound and not to an order of steps."""
    if addends := _operands(term, "add"):
        return _fused_sum(builder, addends[1], _fused_sum(builder, addends[0], acc))
    if not (factors := _operands(term, "mul")):
        return builder.apply("add", acc, term)
    fused = (_fused_sum(builder, *pair) if (pair := _operands(f, "add")) else f for f in factors)
    return builder.apply("fma", *fused, acc)


def _tile_type(like: SSAValue, step: Step) -> TileType:
    return TileType(Tile(dtype_of(like), (step.height, step.width), "L0C"))
