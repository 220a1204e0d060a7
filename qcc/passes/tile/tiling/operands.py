"""Loads and prefetches a contraction's operand that is read in place."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

from xdsl.ir import SSAValue

from qcc.dialects.base import LoopValues
from qcc.dialects.builder import named
from qcc.dialects.kernel import ContractOp
from qcc.dialects.types import memory_of
from qcc.passes.analysis.operands import main_read, plain_read
from qcc.passes.tile.tiling.k_blocks import KBlocks
from qcc.passes.tile.tiling.lowering import NOTHING, Known
from qcc.passes.tile.tiling.nest import Nest
from qcc.passes.tile.tiling.overlap import OverlappedEpilogue
from qcc.passes.tile.tiling.window import COLUMNS, D0, D1, ROWS, Place, Window, exprs_at
from qcc.symbolic.expr import ZERO, Expr, ceildiv, maximum, minimum
from qcc.symbolic.indexing import recombine
from qcc.symbolic.schedule import OPERANDS
from qcc.targets import Atom

T = TypeVar("T")
_ROWS_AHEAD = 128


@dataclass(frozen=True)
class Step:
    """One register tile, within one block of K."""

    place: Place
    block: Expr
    height: int
    valid_rows: Expr
    width: int
    left: Expr = ZERO
    """The column of the tile at which it starts, if it is narrower than the tile."""
    between: OverlappedEpilogue | None = None


class Operand:
    """An operand that is read where it is. A left one's tiles are (M, K), and a right one's
    (K, N). M or N is called its outer axis here, and `side` is that axis's number."""

    copies = False
    """Whether it is staged by asynchronous copies."""

    def __init__(self, nest: Nest, contraction: ContractOp, side: int):
        self.nest, self.contraction, self.side = nest, contraction, side
        self.value, self.options = contraction.inputs[side], nest.options
        self.atom, self.name = cast(Atom, nest.problem.atom), OPERANDS[side]
        self.blocks = KBlocks.of(contraction, nest.problem, nest.options)
        self.read = main_read(contraction, side)
        self.is_plain = plain_read(self.value) is not None
        self.storage = memory_of(self.read.source).storage if self.read else None
        self.packing = self.storage.packing if self.storage else None
        self.streaming = self.name in self.options.stream

    @property
    def is_zero_filled(self) -> bool:
        """Whether a whole block of it can be multiplied, though K ends within that."""
        return False

    @property
    def k_step(self) -> int:
        """The least K that can be loaded."""
        whole_runs = self.packing and self.packing.axis and self.name not in self.options.stage
        return math.lcm(self.atom.shape[2], self.packing.span if self.packing and whole_runs else 1)

    def oriented(self, outer: T, k: T) -> tuple[T, T]:
        return (k, outer) if self.side else (outer, k)

    def indices(self, batch: Expr, outer: Expr, k: Expr) -> LoopValues:
        loops = self.nest.op.block.args
        own = {loops[0]: batch, loops[1 + self.side]: outer}
        return {**own, **self.nest.loaded, **self.contraction.at_position(k)}

    def remaining(self, outer: Expr) -> Expr:
        return self.nest.op.bounds[1 + self.side] - outer

    def stage_block(self, corner: Place, block: Expr) -> None:
        """Is called once for each block of K, before the loops over the task's tiles."""

    def stage_tile(self, place: Place, block: Expr) -> None:
        """Is called for each tile of the stationary operand, within a block of K."""

    def load(self, step: Step, k: Expr, size: int, known: Known = NOTHING) -> SSAValue:
        """Loads the tile that starts `k` into the step's block of K, with zeros beyond K's end."""
        outer = step.place.start(self.side) + step.left * self.side
        k, k_size = self.blocks.start(step.block) + k, self.contraction.k_size
        count = step.width if self.side else step.height
        # Packing pads K with zeros, and the loops reach no further than the next whole atom.
        whole = (self.storage and self.is_plain) or k_size.divisor % self.atom.shape[2] == 0
        extent = self.oriented(
            self.remaining(outer) if self.side else step.valid_rows,
            Expr.of(size) if whole else k_size - k,
        )
        (along, across), location = self.oriented(D0, D1), ("L0A", "L0B")[self.side]
        indices = self.indices(step.place.batch, outer + along, k + across)
        window = Window(indices, self.oriented(count, size), extent, location, self.streaming)
        (value,) = self.nest.compute([self.value], window, known)
        return named(self.nest.zero_beyond(value, window, along=1 - self.side), self.name)

    def prefetcher(self, step: Step, size: int) -> Callable[[Expr], None]:
        """Returns a function that, at a position in the block of K, prefetches what later steps
        will load. It does nothing unless the operand is one stream."""
        nest, options, place = self.nest, self.options, step.place
        if not self.read or nest.problem.target.is_gpu:
            return lambda k: None
        if not (self.storage and self.storage.block):
            streams = nest.problem.streams_rhs and options.lookahead and not options.stage
            return partial(self._prefetch_rows, step, size) if streams else lambda k: None
        memory, buffer = memory_of(self.read.source), self.read.source
        let, item = nest.builder.let, memory.dtype.itemsize
        start = self._packed_offset(place.batch, place.start(COLUMNS), step.block)
        width = options.tile[1] * (self.packing.bits if self.packing else 8) // 8
        # The tiles of rows each fetch a share of the next panel, so memory is never idle. With one
        # tile, or at the stream's end, the pace is 0 and one line is asked for repeatedly.
        count, whole = place.spans[ROWS].count, self.blocks.length(step.block)
        following = start + whole * width if options.stationary == "rhs" else self._next_block(step)
        following = let("following", minimum(following, memory.elements - 1))
        more = minimum(count - 1, maximum(memory.elements - following - 16 * width, 0))
        fetched = options.lookahead * nest.problem.target.caches.line
        share = minimum((count + width * size - 1) // count, fetched // item)
        pace = let("pace", share * minimum(more, 1))

        def prefetch(k: Expr) -> None:
            if options.prefetch and self.name not in options.stage:
                ahead = start + (k + options.prefetch) * width
                nest.prefetch(buffer, [ahead], width * size * item, level=1)
            if options.lookahead and 2 * step.height > options.tile[0]:  # a short tile has no time
                done = place.numbers[ROWS] * ceildiv(whole, size) + k // size
                nest.prefetch(buffer, [following + done * pace], fetched, level=2)

        return prefetch

    def _prefetch_rows(self, step: Step, size: int, k: Expr) -> None:
        """Fetches the same columns of later rows."""
        assert self.read is not None
        source, first = self.read.source, self.blocks.start(step.block) + k + _ROWS_AHEAD
        for row in range(size):
            at = self.indices(step.place.batch, step.place.start(COLUMNS) + step.left, first + row)
            bytes_ = step.width * memory_of(source).dtype.itemsize
            self.nest.prefetch(source, exprs_at(self.read, "at", at), bytes_, level=2)

    def _packed_offset(self, batch: Expr, column: Expr, block: Expr) -> Expr:
        assert self.read is not None
        corner = self.indices(batch, column, self.blocks.start(block))
        at = [recombine(index) for index in exprs_at(self.read, "at", corner)]
        return memory_of(self.read.source).offset(at)

    def _next_block(self, step: Step) -> Expr:
        """Returns the offset of the same panel in the next block of K, or else of columns."""
        columns, blocks = self.options.block[1], self.blocks.count
        column = step.place.start(COLUMNS) + (step.block + 1) // blocks * columns
        return self._packed_offset(step.place.batch, column, (step.block + 1) % blocks)
