"""Prefetches a CPU's right operand from within the K loop, so that reading overlaps the arithmetic.

The first tile of rows reads a panel from memory, and the others find it in cache. So that memory
is busy during all of them, each tile fetches a share of what comes next.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from qcc.dialects.kernel import ReadOp
from qcc.dialects.types import memory_of
from qcc.passes.tile.tiling.operands import Operand, Step
from qcc.passes.tile.tiling.window import COLUMNS, ROWS, exprs_at
from qcc.symbolic.expr import Expr, ceildiv, maximum, minimum
from qcc.symbolic.indexing import recombine

Prefetch = Callable[[Expr], None]
"""Takes the position of a step in the block of K."""

_ROWS_AHEAD = 128
_PACE_UNIT = 256


def prefetcher(rhs: Operand, step: Step, size: int) -> Prefetch:
    """`size` is the K of one step. Nothing is fetched unless the operand is one stream."""
    problem, options = rhs.nest.problem, rhs.options
    if rhs.read and not problem.target.is_gpu:
        stream = _Stream(rhs, rhs.read, step, size)
        if not (rhs.storage and rhs.storage.block):
            if problem.streams_rhs and options.lookahead and not options.stage:
                return stream.later_rows
        elif step.is_paced:
            return stream.paced()
        elif options.lookahead and 2 * step.height > options.tile[0]:  # a short tile has no time
            return stream.next_panel()
    return lambda k: None


@dataclass(frozen=True)
class _Stream:
    rhs: Operand
    read: ReadOp
    step: Step
    size: int

    @property
    def width(self) -> int:
        """How many elements a panel stores for each unit of K."""
        packing = self.rhs.packing
        return self.rhs.options.tile[1] * (packing.bits if packing else 8) // 8

    def paced(self) -> Prefetch:
        """Fetches all of the codes and their scales, evenly over the time of the block's rows.

        Take 8 rows in tiles of 6 and 2. The first tile reads the whole panel in 3/4 of the time, so
        the stream must run 1/4 of a panel ahead, beyond the distance that the schedule gives.
        """
        rhs, place, let = self.rhs, self.step.place, self.rhs.nest.builder.let
        full, whole = rhs.options.tile[0], rhs.blocks.length(self.step.block)
        rows = maximum(rhs.nest.rows_of_block(place), 1)
        spent = maximum(rows - full, 0) + place.numbers[ROWS] * full
        lead = let("lead", whole * spent // rows + rhs.options.prefetch)
        pace = let("pace", _PACE_UNIT * minimum(rows, self.step.height) // rows)
        streams = [(self.read, self.width, 1), *self._scales()]
        starts = [let("stream", self._offset(read)) for read, _, _ in streams]

        def prefetch(k: Expr) -> None:
            ahead = let("ahead", lead + k * pace // _PACE_UNIT)
            for (read, width, length), start in zip(streams, starts, strict=True):
                size = max(width * self.size // length, 1) * memory_of(read.source).dtype.itemsize
                rhs.nest.prefetch(read.source, [start + ahead * width // length], size, level=1)

        return prefetch

    def _scales(self) -> Iterator[tuple[ReadOp, int, int]]:
        """Yields the packed reads that take new columns for each group, with their width and the
        group's length."""
        contraction = self.rhs.contraction
        if not (group := contraction.group):
            return
        for op in group.block.ops:
            if isinstance(op, ReadOp) and (storage := memory_of(op.source).storage):
                if storage.block and op.exprs("at")[-1] == Expr.of(group.loops[0]):
                    yield op, self.rhs.options.tile[1], contraction.length.at({})

    def next_panel(self) -> Prefetch:
        """Fetches a few lines of the next panel in each step. With one tile of rows, or at the
        stream's end, the pace is 0 and one line is asked for repeatedly."""
        nest, options, place = self.rhs.nest, self.rhs.options, self.step.place
        memory, let, size = memory_of(self.read.source), nest.builder.let, self.size
        count, whole = place.spans[ROWS].count, self.rhs.blocks.length(self.step.block)
        is_next = options.stationary == "rhs"
        following = self._offset(self.read) + whole * self.width if is_next else self._next_block()
        following = let("following", minimum(following, memory.elements - 1))
        more = minimum(count - 1, maximum(memory.elements - following - 16 * self.width, 0))
        fetched = options.lookahead * nest.problem.target.caches.line
        share = minimum((count + self.width * size - 1) // count, fetched // memory.dtype.itemsize)
        pace = let("pace", share * minimum(more, 1))

        def prefetch(k: Expr) -> None:
            done = place.numbers[ROWS] * ceildiv(whole, size) + k // size
            nest.prefetch(self.read.source, [following + done * pace], fetched, level=2)

        return prefetch

    def later_rows(self, k: Expr) -> None:
        """Fetches the same columns of later rows, of an operand that is not packed."""
        rhs, step, source = self.rhs, self.step, self.read.source
        first = rhs.blocks.start(step.block) + k + _ROWS_AHEAD
        together = rhs.atom.shape[2] if rhs.nest.problem.in_fragments else 1
        for row in range(0, self.size, together):
            at = rhs.indices(step.place.batch, step.place.start(COLUMNS) + step.left, first + row)
            size = together * step.width * memory_of(source).dtype.itemsize
            rhs.nest.prefetch(source, exprs_at(self.read, "at", at), size, level=2)

    def _offset(self, read: ReadOp, column: Expr | None = None, block: Expr | None = None) -> Expr:
        """Returns where a block of K starts in a panel: by default, the step's own."""
        place = self.step.place
        k = self.rhs.blocks.start(self.step.block if block is None else block)
        corner = self.rhs.indices(
            place.batch, place.start(COLUMNS) if column is None else column, k
        )
        return memory_of(read.source).offset(list(map(recombine, exprs_at(read, "at", corner))))

    def _next_block(self) -> Expr:
        """Returns the offset of the same panel in the next block of K, or else of columns."""
        following, blocks = self.step.block + 1, self.rhs.blocks.count
        column = self.step.place.start(COLUMNS) + following // blocks * self.rhs.options.block[1]
        return self._offset(self.read, column, following % blocks)
