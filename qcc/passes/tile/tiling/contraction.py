"""The loop nest of a kernel that has contractions. For each of them, within a task's block:

    for each block of depth, and each panel of columns:
        stage the operands that the schedule names
        for each tile of rows:
            accumulate over the block's depth, in registers, and spill
            after the last block, run the epilogue over the spill, in small pieces

With `overlap`, a tile's epilogue waits, and runs between the steps of the next tile. With no
epilogue size, the block is one tile high and the sums never leave the registers.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from xdsl.ir import SSAValue

from qcc.dialects import tile, vec
from qcc.dialects.builder import Values, named
from qcc.dialects.kernel import ContractOp
from qcc.dialects.types import BufferType, TileType, dtype_of
from qcc.passes.kernel.pack import row_order
from qcc.passes.tile.tiling.epilogue import Epilogue
from qcc.passes.tile.tiling.interludes import Interludes
from qcc.passes.tile.tiling.nest import Nest
from qcc.passes.tile.tiling.operands import Operand, Panel, Step, staged_operand
from qcc.passes.tile.tiling.shared_operands import shared_operand
from qcc.passes.tile.tiling.window import D0, D1, ROWS, Span, Window
from qcc.symbolic.expr import ZERO, Expr, ceildiv, maximum, minimum
from qcc.symbolic.layout import Storage
from qcc.symbolic.memory import Memory, Tile
from qcc.symbolic.shapes import static
from qcc.targets import Atom


class ContractionNest(Nest):
    inputs: dict[ContractOp, list[Operand]]
    spills: dict[ContractOp, SSAValue]
    epilogue: Epilogue
    """Only if there are spills."""

    @property
    def atom(self) -> Atom:
        return cast(Atom, self.problem.atom)

    def task(self, batch: Expr, rows: Span, columns: Span) -> None:
        contractions = self.op.contractions
        self.inputs = {c: [self._operand(c, side) for side in (0, 1)] for c in contractions}
        self.spills = {c: self._allocate_spill(c) for c in contractions if self.options.epilogue}
        if self.spills:
            self.epilogue = Epilogue(self)

        def in_registers(j: Expr, _: object) -> None:
            sums = {
                c.term: self._in_registers(c, Panel(batch, rows, columns, j)) for c in contractions
            }
            window = self.window(batch, rows.start(0), columns.start(j), self.options.tile)
            self.finish(replace(window, location="L0C"), sums)

        if not self.options.epilogue:
            self.builder.loop("j", columns.count, in_registers)
        for contraction in self.spills:
            self._through_spill(contraction, batch, rows, columns)

    def _operand(self, contraction: ContractOp, side: int) -> Operand:
        staged = shared_operand if self.problem.target.device else staged_operand
        kind = staged if ("lhs", "rhs")[side] in self.options.stage else Operand
        return kind(self, contraction, side)

    def _k_blocks(self, contraction: ContractOp) -> Expr:
        return maximum(ceildiv(contraction.k_size, self.options.block[2]), 1)

    def _keeps_block(self, contraction: ContractOp) -> bool:
        """Whether the sums of a tile must outlive the next tile."""
        return contraction is not self.op.contractions[-1] or self._k_blocks(contraction) != 1

    def _allocate_spill(self, contraction: ContractOp) -> SSAValue:
        shape = self.options.block if self._keeps_block(contraction) else self.options.tile
        order = row_order(self.atom, 2) if self.atom.registers else ()
        storage = Storage(static(shape[:2]), order) if order else None
        memory = Memory(dtype_of(contraction.term), static(shape[:2]), storage, "L0C")
        return named(self.builder.make(tile.AllocOp, [], [BufferType(memory)]).result, "sums")

    def _zeros(self, contraction: ContractOp, step: Step) -> list[SSAValue]:
        return [named(self.builder.literal(0, _sum_type(contraction.result, step)), "acc")]

    def _start(self, contraction: ContractOp, step: Step) -> list[SSAValue]:
        if not contraction.group:
            return self._zeros(contraction, step)
        window = Window({}, (step.height, step.width), (), "L0C")
        return [self.reductions.start(contraction.group, window)]

    def _stage(self, contraction: ContractOp, place: Panel, block: Expr) -> None:
        for side in self.inputs[contraction]:
            side.stage(place, block)
        if any(side.copies for side in self.inputs[contraction]):
            self.builder.make(vec.CommitOp)
            self.builder.make(vec.WaitOp, pending=0)
        for side in self.inputs[contraction]:
            side.await_block(block)

    def _in_registers(self, contraction: ContractOp, place: Panel) -> SSAValue:
        height, width = self.options.tile[:2]
        step = Step(place, ZERO, ZERO, height, self.problem.rows - place.rows.start(0), width)

        def k_block(block: Expr, sums: Values) -> Values:
            self._stage(contraction, place, block)
            return self._accumulate(contraction, replace(step, block=block), sums)

        blocks = self._k_blocks(contraction)
        return self.builder.loop("kb", blocks, k_block, self._start(contraction, step))[0]

    def _through_spill(
        self, contraction: ContractOp, batch: Expr, rows: Span, columns: Span
    ) -> None:
        blocks, loop = self._k_blocks(contraction), self.builder.loop
        last = contraction is self.op.contractions[-1]

        def row_tile(place: Panel, block: Expr, i: Expr, _: object) -> None:
            self._row_tile(contraction, place, block, i, None)
            if last:
                self.builder.branch([block + 1 - blocks], lambda: self.epilogue.run(place, i))

        def panel(block: Expr, j: Expr, _: object) -> None:
            place = Panel(batch, rows, columns, j)
            self._stage(contraction, place, block)
            if last:
                self.epilogue.prepare(place)
            if last and self.options.overlap and rows.count != 1:
                loop("i", rows.count + 1, partial(self._overlapped_tile, place, block))
            else:
                loop("i", rows.count, partial(row_tile, place, block))

        def k_block(block: Expr, _: object) -> None:
            for side in self.inputs[contraction]:
                side.stage_all(Panel(batch, rows, columns, ZERO), block)
            loop("j", columns.count, partial(panel, block))

        loop("kb", blocks, k_block)

    def _overlapped_tile(self, place: Panel, block: Expr, i: Expr, _: object) -> None:
        """Tile i, and the epilogue of the one before. If tile i is not there, or is too short to
        hide that, the epilogue runs first."""
        contraction, branch = self.op.contractions[-1], self.builder.branch
        (full, width), piece = self.options.tile[:2], self.options.overlap
        due = [i - 1, block + 1 - self._k_blocks(contraction)]
        more = place.rows.count - i
        rows_left = minimum(self.problem.rows - place.rows.start(i), more * full)  # in this task
        next_height = [*self._heights(), 0][1]
        branch([*due, next_height - rows_left], lambda: self.epilogue.run(place, i - 1))

        def finish(row: Expr, number: Expr) -> None:
            at, columns = (row, number * piece), self.problem.columns - place.column
            inside = [] if columns.divisor % width == 0 else [columns - at[1] - 1]
            branch(
                [*due, *inside], lambda: self.epilogue.piece(place, i - 1, at, (1, piece), (ROWS,))
            )

        between = Interludes(full, width // piece, finish)
        branch([more - 1], lambda: self._row_tile(contraction, place, block, i, between))

    def _heights(self) -> Sequence[int]:
        """Those that a tile may have, tallest first."""
        step, full, rows = self.atom.shape[0], self.options.tile[0], self.problem.rows.constant
        if self.options.edges != "shrink":
            return [full]
        if rows is None:
            return range(full, 0, -step)
        last = -(-(rows % full or full) // step) * step
        return [last] if rows <= full or last == full else [full, last]

    def _row_tile(
        self,
        contraction: ContractOp,
        place: Panel,
        block: Expr,
        i: Expr,
        between: Interludes | None,
    ) -> None:
        """There is code for each height that the tile may have."""
        valid, (full, width) = self.problem.rows - place.rows.start(i), self.options.tile[:2]
        exact = self.options.edges == "shrink" and self.atom.shape[0] == 1

        def choose(height: int, *lower: int) -> None:
            step = Step(place, block, i, height, Expr.of(height) if exact else valid, width)
            step = replace(step, between=between if height == full else None)
            taller = [valid - lower[0] - 1] if lower else []
            self.builder.branch(
                taller, lambda: self._spill(contraction, step), lambda: choose(*lower)
            )

        choose(*self._heights())

    def spilled_at(self, contraction: ContractOp, place: Panel, i: Expr) -> tuple[Expr, Expr]:
        if not self._keeps_block(contraction):
            return D0, D1
        return i * self.options.tile[0] + D0, place.number * self.options.tile[1] + D1

    def _spill(self, contraction: ContractOp, step: Step) -> None:
        """If no more than half of the tile's columns exist, they are taken an atom at a time."""
        (height, unit, _), half, branch = self.atom.shape, step.width // 2, self.builder.branch
        valid = self.problem.columns - step.panel.column

        def narrow(number: Expr, _: object) -> None:
            part = replace(step, width=unit, left=number * unit)
            branch([valid - part.left - 1], lambda: self._sum_and_spill(contraction, part))

        simple = height == 1 < unit and not (contraction.group or step.between)
        if not (simple and self.options.edges == "shrink" and self.narrows(half, unit)):
            return self._sum_and_spill(contraction, step)
        branch(
            [valid - half - 1],
            lambda: self._sum_and_spill(contraction, step),
            lambda: self.builder.loop("v", Expr.of(half // unit), narrow),
        )

    def _sum_and_spill(self, contraction: ContractOp, step: Step) -> None:
        buffer, at = self.spills[contraction], self.spilled_at(contraction, step.panel, step.number)
        at = at[0], at[1] + step.left
        sums = self.builder.branch(
            [step.block - 1],
            lambda: [self.load(buffer, at, _sum_type(buffer, step))],
            lambda: self._start(contraction, step),
        )
        self.store(self._accumulate(contraction, step, sums)[0], buffer, at)

    def _accumulate(self, contraction: ContractOp, step: Step, totals: Values) -> Values:
        """Add one block of depth. Each group is summed from zero, and scaled before it is added."""
        lhs, rhs = self.inputs[contraction]
        k_size, length, size = lhs.block_k(step.block), contraction.length, self.options.block[2]
        if (group := contraction.group) is None:
            zero_filled = all(side.copies and side.is_plain for side in (lhs, rhs))
            return self._multiply(
                contraction, step, ZERO, Expr.of(size) if zero_filled else k_size, totals
            )
        place, shape = step.panel, (step.height, self.options.tile[1])
        window = self.window(place.batch, place.rows.start(step.number), place.column, shape)
        window = replace(window, valid=(step.valid_rows, window.valid[1]), location="L0C")

        def add_group(g: Expr, totals: Values) -> Values:
            zeros = self._zeros(contraction, step)
            (sums,) = self._multiply(contraction, step, g * length, length, zeros)
            number = step.block * (size // length.at({})) + g
            value = self.reductions.element(group, window, number, {contraction.result: sums})
            return [self.reductions.combine(group, totals[0], value)]

        return self.builder.loop("g", k_size // length, add_group, totals)

    def _unrolled_k(self, step: Step) -> int:
        full, _, k_size = self.options.tile
        if step.height < full and self._short_tiles_are_minor():
            return self.atom.shape[2]
        return k_size * (2 if 2 * step.height <= full else 1)  # half the rows leave room for twice

    def _short_tiles_are_minor(self) -> bool:
        """With one for every count of rows, they are most of the code. They take little of the time
        after a variant for few rows, and in a stage, whose factors are in cache."""
        every_height = self.problem.rows.constant is None and self.atom.shape[0] == 1
        return every_height and (self.variant > 0 or self.op.is_stage)

    def _multiply(
        self, contraction: ContractOp, step: Step, first: Expr, k_size: Expr, sums: Values
    ) -> Values:
        """Add a stretch of a block's depth: in whole tiles, then in single atoms for the rest."""
        unit, unrolled = self.atom.shape[2], self._unrolled_k(step)
        lhs, rhs = self.inputs[contraction]
        atoms, prefetch = ceildiv(k_size, unit), rhs.prefetcher(step, unrolled)
        whole, rest = atoms // (unrolled // unit), atoms % (unrolled // unit)
        fields: dict[str, Any] = {"atom": self.atom.name}
        if self.problem.target.device:
            fields |= {"warps": self.options.warps, "interleave": self.options.interleave}

        def add(start: Expr, size: int, k: Expr, sums: Values) -> Values:
            operands = [side.load(step, start + k * size, size) for side in (lhs, rhs)]
            if size == unrolled:
                prefetch(start + k * size)
            op = self.builder.make(tile.ContractOp, [*operands, *sums], [sums[0].type], **fields)
            return [named(op.result, "acc")]

        def steps(done: Expr, count: Expr, sums: Values) -> Values:
            start = first + done * unrolled
            return self.builder.loop("k", count, partial(add, start, unrolled), sums)

        def run(sums: Values) -> Values:
            sums = (
                step.between.spread(self.builder, whole, steps, sums)
                if step.between
                else steps(ZERO, whole, sums)
            )
            return self.builder.loop("k", rest, partial(add, first + whole * unrolled, unit), sums)

        if not self.atom.base or k_size == 0:
            return run(sums)
        parts = run(self._zeros(contraction, step))
        folded = self.builder.make(tile.FoldOp, parts, [parts[0].type]).result
        return [self.builder.apply("add", sums[0], named(folded, "acc"))]


def _sum_type(like: SSAValue, step: Step) -> TileType:
    return TileType(Tile(dtype_of(like), (step.height, step.width), "L0C"))
