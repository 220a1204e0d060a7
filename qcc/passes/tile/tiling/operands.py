"""How a factor reaches the atom: straight from its tensor, or through a staging buffer."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from xdsl.ir import SSAValue

from qcc.dialects import tile
from qcc.dialects.base import LoopValues
from qcc.dialects.builder import named
from qcc.dialects.kernel import ContractOp
from qcc.dialects.types import BufferType, TileType, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.legality import stages_whole_block
from qcc.passes.kernel.pack import copy_k, fragment_order, row_order
from qcc.passes.tile.tiling.interludes import Interludes
from qcc.passes.tile.tiling.nest import Nest
from qcc.passes.tile.tiling.window import D0, D1, Span, Window, exprs_at
from qcc.symbolic.expr import ZERO, Expr, at_most, ceildiv, maximum, minimum
from qcc.symbolic.indexing import recombine
from qcc.symbolic.layout import Storage
from qcc.symbolic.memory import Memory, Tile
from qcc.symbolic.shapes import static
from qcc.targets import Atom

T = TypeVar("T")

_ROWS_AT_ONCE = 4


@dataclass(frozen=True)
class Panel:
    """A task's rows, by one tile of columns."""

    batch: Expr
    rows: Span
    columns: Span
    number: Expr

    @property
    def column(self) -> Expr:
        return self.columns.start(self.number)


@dataclass(frozen=True)
class Step:
    """One tile of a panel, within one block of depth."""

    panel: Panel
    block: Expr
    number: Expr
    height: int
    valid_rows: Expr
    width: int
    left: Expr = ZERO
    """Where in the panel it starts, if it is narrower."""
    between: Interludes | None = None


class Operand:
    """A factor that is read where it is. A left one's tiles are (rows, depth), and a right one's
    (depth, columns). Its rows or columns are called its outer axis here."""

    copies = False

    def __init__(self, nest: Nest, contraction: ContractOp, side: int):
        self.nest, self.contraction, self.side = nest, contraction, side
        self.value, self.options = contraction.inputs[side], nest.options
        self.atom, self.name = cast(Atom, nest.problem.atom), ("lhs", "rhs")[side]
        self.read = kernels.main_read(contraction, side)
        self.is_plain = kernels.plain_read(self.value) is not None
        self.storage = memory_of(self.read.source).storage if self.read else None
        self.nibble = self.storage.nibble if self.storage else None

    def block_k(self, block: Expr) -> Expr:
        """How much of one block of depth exists."""
        k_size, size = self.contraction.k_size, self.options.block[2]
        if k_size.constant and k_size.constant % size == 0:
            return Expr.of(size)
        return minimum(k_size - block * size, size)

    def oriented(self, outer: T, k_size: T) -> tuple[T, T]:
        return (k_size, outer) if self.side else (outer, k_size)

    def indices(self, batch: Expr, outer: Expr, k: Expr) -> LoopValues:
        loops = self.nest.op.block.args
        return {loops[0]: batch, loops[1 + self.side]: outer, **self.contraction.at_position(k)}

    def start(self, panel: Panel, number: Expr | int) -> Expr:
        return panel.column if self.side else panel.rows.start(number)

    def left(self, outer: Expr) -> Expr:
        return self.nest.op.extents.data[1 + self.side] - outer

    def compute(
        self,
        batch: Expr,
        start: tuple[Expr, Expr],
        shape: tuple[int, int],
        valid: Expr,
        unit: int,
        known: Mapping[Any, SSAValue] = {},
    ) -> SSAValue:
        """A tile, given as (outer, depth), with zeros beyond the depth's end. The loops reach no
        further than the next multiple of `unit`."""
        (outer, k), (along, across) = start, self.oriented(D0, D1)
        whole = (self.storage and self.is_plain) or self.contraction.k_size.divisor % unit == 0
        limits = valid, Expr.of(shape[1]) if whole else self.contraction.k_size - k
        indices = self.indices(batch, outer + along, k + across)
        location = ("L0A", "L0B")[self.side]
        window = Window(indices, self.oriented(*shape), self.oriented(*limits), location)
        (value,) = self.nest.compute([self.value], window, known)
        return named(self.nest.zero_beyond(value, window, along=1 - self.side), self.name)

    def stage_all(self, first: Panel, block: Expr) -> None:
        """Prepare one block of depth, for all of a task's panels."""

    def stage(self, panel: Panel, block: Expr) -> None:
        """Prepare one block of depth, for one panel."""

    def await_block(self, block: Expr) -> None:
        """If `vec.wait` does not cover what `stage` started."""

    def load(
        self, step: Step, k: Expr, k_size: int, known: Mapping[Any, SSAValue] = {}
    ) -> SSAValue:
        """The tile that starts `k` into the step's block of depth."""
        outer = self.start(step.panel, step.number) + step.left * self.side
        count, valid = (
            (step.width, self.left(outer)) if self.side else (step.height, step.valid_rows)
        )
        start = outer, step.block * self.options.block[2] + k
        unit = self.atom.shape[2]
        return self.compute(step.panel.batch, start, (count, k_size), valid, unit, known)

    def prefetcher(self, step: Step, k_size: int) -> Callable[[Expr], None]:
        """What asks, at each position in the block, for what later steps will load, if the factor
        is packed into one stream."""
        nest, options = self.nest, self.options
        if not (self.read and self.storage and self.storage.block) or nest.problem.target.device:
            return lambda k: None
        memory, buffer = memory_of(self.read.source), nest.buffer(self.read.source)
        let, item = nest.builder.let, memory.dtype.itemsize
        first = self.indices(step.panel.batch, step.panel.column, step.block * options.block[2])
        start = memory.offset([recombine(i) for i in exprs_at(self.read, "at", first)])
        width = options.tile[1] // (2 if self.nibble else 1)
        # The tiles of rows each fetch a share of the next block, so memory is never idle. With one
        # tile, or at the stream's end, the pace is 0 and one line is asked for repeatedly.
        count, whole = step.panel.rows.count, self.block_k(step.block)
        following = let("following", minimum(start + whole * width, memory.elements - 1))
        more = minimum(count - 1, maximum(memory.elements - following - 16 * width, 0))
        size = options.lookahead * nest.problem.target.caches.line
        share = minimum((count + width * k_size - 1) // count, size // item)
        pace = let("pace", share * minimum(more, 1))

        def prefetch(k: Expr) -> None:
            if options.prefetch and self.name not in options.stage:
                ahead = start + (k + options.prefetch) * width
                nest.prefetch(buffer, [ahead], width * k_size * item, level=1)
            if options.lookahead and 2 * step.height > options.tile[0]:  # a short tile has no time
                done = step.number * ceildiv(whole, k_size) + k // k_size
                nest.prefetch(buffer, [following + done * pace], size, level=2)

        return prefetch


class StagedOperand(Operand):
    """Computed a block at a time into a local buffer, indexed [outer, depth]."""

    def __init__(self, nest: Nest, contraction: ContractOp, side: int):
        super().__init__(nest, contraction, side)
        type_ = BufferType(self.memory(self.outer_size, self.options.block[2]))
        self.buffer = named(
            nest.builder.make(tile.AllocOp, [], [type_]).result, f"{self.name}_block"
        )

    @property
    def outer_size(self) -> int:
        return self.options.tile[1] if self.side else self.options.block[0]

    def outer_start(self, step: Step) -> Expr:
        """Where in the buffer a step's tile is."""
        return ZERO if self.side else step.number * self.options.tile[0]

    def memory(self, outer: int, k_size: int) -> Memory:
        shape, order = static((outer, k_size)), fragment_order(self.atom, self.options.tile[1])
        order = order if self.side else row_order(self.atom, 0)
        storage = Storage(shape, order) if self.side or order else None
        return Memory(dtype_of(self.value), shape, storage, "L1")

    def subscripts(self, block: Expr, outer: Expr, k: Expr) -> tuple[Expr, ...]:
        along, across = self.oriented(D0, D1)
        return outer + along, k + across

    def stage(self, panel: Panel, block: Expr) -> None:
        loop = self.nest.builder.loop
        k_size = copy_k(self.atom, self.options, self.nest.problem.target)
        if not self.is_plain and self.storage:  # a longer prologue needs the registers
            k_size = math.gcd(k_size, _ROWS_AT_ONCE * self.atom.shape[2])

        count = self.options.tile[self.side]

        def copy_tile(i: Expr, _: object) -> None:
            steps, outer = ceildiv(self.block_k(block), k_size), self.start(panel, i)
            loop(
                "k",
                steps,
                lambda k, _: self.copy(
                    panel, block, (outer, i * count, k * k_size), (count, k_size)
                ),
            )

        loop("i", Expr.of(1) if self.side else panel.rows.count, copy_tile)

    def copy(self, panel: Panel, block: Expr, at: tuple[Expr, ...], shape: tuple[int, int]) -> None:
        """`at` is the outer position in the factor and in the buffer, then the depth."""
        outer, place, k = at
        start = outer, block * self.options.block[2] + k
        with self.nest.guarded():
            value = self.compute(panel.batch, start, shape, self.left(outer), shape[1])
            self.nest.store(value, self.buffer, self.subscripts(block, place, k))

    def load(
        self, step: Step, k: Expr, k_size: int, known: Mapping[Any, SSAValue] = {}
    ) -> SSAValue:
        count = step.width if self.side else step.height
        staged = Tile(
            dtype_of(self.buffer), self.oriented(count, k_size), ("L0A", "L0B")[self.side]
        )
        at = self.subscripts(step.block, self.outer_start(step) + step.left * self.side, k)
        value = named(self.nest.load(self.buffer, at, TileType(staged)), self.name)
        if self.copies and self.read and not self.is_plain:
            return super().load(step, k, k_size, {self.read.result: value})
        return self.nest.builder.cast(value, dtype_of(self.value))


class RowsOperand(StagedOperand):
    """A left factor, staged once for all of a task's panels."""

    def stage(self, panel: Panel, block: Expr) -> None:
        pass

    def stage_all(self, first: Panel, block: Expr) -> None:
        super().stage(first, block)


class TransposedOperand(StagedOperand):
    """A run-time right factor whose columns lie far apart. A few at a time are read from end to
    end, in whole cache lines, since many would evict each other."""

    def stage(self, panel: Panel, block: Expr) -> None:
        loop, (_, count, step) = self.nest.builder.loop, self.atom.shape
        wanted = min(int(self.nest.problem.target.caches.line / self.nest.problem.weight_bytes), 64)
        k_size = step * math.gcd(self.options.block[2] // step, max(1, wanted // step))
        whole = at_most(self.contraction.k_size, self.options.block[2])

        def columns(j: Expr, _: object) -> None:
            def copy(k: Expr, _: object) -> None:
                at = panel.column + j * count, j * count, k * k_size
                self.copy(panel, block, at, (count, k_size))
                if self.options.lookahead and self.is_plain and whole:
                    fetch_next(at[0] + count, block * self.options.block[2], k)

            loop("k", ceildiv(self.block_k(block), k_size), copy)

        def fetch_next(column: Expr, start: Expr, k: Expr) -> None:
            """As much as a step reads, of the next columns, in the order of their addresses."""
            assert self.read is not None
            memory, first = memory_of(self.read.source), self.indices(panel.batch, column, start)
            ahead = memory.offset(exprs_at(self.read, "at", first)) + k * (count * k_size)
            size = count * k_size * memory.dtype.itemsize
            self.nest.prefetch(self.nest.buffer(self.read.source), [ahead], size, level=2)

        valid = minimum(self.left(panel.column), self.options.tile[1])
        loop("j", ceildiv(valid, count), columns)


class BlockOperand(StagedOperand):
    """A right factor whose rows are contiguous. All panels are staged at once, a few rows at a
    time, so that it is read in long stretches."""

    @property
    def outer_size(self) -> int:
        return self.options.block[1]

    def outer_start(self, step: Step) -> Expr:
        return step.panel.number * self.options.tile[1]

    def stage(self, panel: Panel, block: Expr) -> None:
        pass

    def stage_all(self, first: Panel, block: Expr) -> None:
        loop, step = self.nest.builder.loop, self.atom.shape[2]
        k_size = step * math.gcd(self.options.block[2] // step, max(1, _ROWS_AT_ONCE // step))

        def rows(k: Expr, _: object) -> None:
            def copy(j: Expr, _: object) -> None:
                at = first.columns.start(j), j * self.options.tile[1], k * k_size
                self.copy(first, block, at, (self.options.tile[1], k_size))

            loop("j", first.columns.count, copy)

        loop("k", ceildiv(self.block_k(block), k_size), rows)


def staged_operand(nest: Nest, contraction: ContractOp, side: int) -> StagedOperand:
    if not side and nest.options.epilogue:
        return RowsOperand(nest, contraction, side)
    if side and not (nest.problem.packed or nest.problem.row_major):
        return TransposedOperand(nest, contraction, side)
    whole = side and stages_whole_block(nest.problem, nest.options)
    return (BlockOperand if whole else StagedOperand)(nest, contraction, side)
