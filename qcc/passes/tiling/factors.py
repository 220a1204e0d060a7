"""How a factor reaches the atom: straight from its tensor, or through a staging buffer."""

from dataclasses import dataclass, replace
from typing import cast

from xdsl.ir import SSAValue

from qcc.core import layout
from qcc.core.errors import InvalidIR
from qcc.core.expr import Expr, ceildiv, maximum, minimum
from qcc.core.layout import Storage, Swizzle, merged, primes
from qcc.core.memory import Memory, Tile
from qcc.core.shapes import static
from qcc.dialects import tile
from qcc.dialects.builder import named
from qcc.dialects.kernel import ContractOp, ReadOp
from qcc.dialects.types import BufferType, TileType, dtype_of, memory_of
from qcc.passes import kernels
from qcc.passes.assign_layouts import interleaved
from qcc.passes.pack import copy_depth, fragment_order
from qcc.passes.scheduling.problem import power_of_two
from qcc.passes.tiling.nest import D0, D1, Nest, Span, Window
from qcc.targets import Atom

_BANK_BYTES = 128
"""Shared memory's banks repeat after this many bytes."""


@dataclass(frozen=True)
class Panel:
    """A task's rows, by one tile of columns."""

    batch: Expr
    rows: Span
    column: Expr


@dataclass(frozen=True)
class Step:
    """One tile of a panel, within one block of depth."""

    panel: Panel
    block: Expr
    number: Expr
    height: int
    valid_rows: Expr


class Factor:
    """A left factor's tiles are (rows, depth) and a right one's (depth, columns). Staged, both are
    indexed [row or column, depth]."""

    def __init__(self, nest: Nest, contraction: ContractOp, side: int):
        self.nest, self.contraction, self.side = nest, contraction, side
        self.value, self.options = contraction.factors[side], nest.options
        self.atom, self.name = cast(Atom, nest.problem.atom), ("lhs", "rhs")[side]
        self.read = kernels.plain_read(self.value)
        self.storage = memory_of(self.read.source).storage if self.read else None
        staged = self.name in self.options.stage
        self.copies = staged and nest.problem.target.device is not None
        self.staging = self._allocate() if staged else None

    def _allocate(self) -> SSAValue:
        outer = self.options.tile[1] if self.side else self.options.block[0]
        shape = static((outer, self.options.block[2]))
        storage = Storage(shape, fragment_order(self.atom, outer)) if self.side else None
        if self.copies:
            shape = (Expr.of(self.options.stages), *shape)
            storage = Storage(shape, swizzle=self._swizzle())
        type_ = BufferType(Memory(dtype_of(self.value), shape, storage, "L1"))
        return named(self.nest.builder.make(tile.AllocOp, [], [type_]).result, f"{self.name}_block")

    def _swizzle(self) -> Swizzle | None:
        """Sends the rows that a warp reads at once to different banks."""
        size, target = dtype_of(self.value).itemsize, self.nest.problem.target
        lanes = interleaved(self.atom, self.side, self.options.interleave).lane
        row_bytes, chunk = self.options.block[2] * size, target.vector_bytes // size
        rows = [
            d for d in primes(lanes) if d.axis == self.side and d.stride * row_bytes >= _BANK_BYTES
        ]
        while rows and self.options.block[2] % (chunk * power_of_two(layout.count(rows))):
            rows.pop()
        return Swizzle(chunk, merged([replace(d, axis=0) for d in rows])) if rows else None

    def block_depth(self, block: Expr) -> Expr:
        """How much of one block of depth exists."""
        depth, size = self.contraction.depth, self.options.block[2]
        if depth.constant and depth.constant % size == 0:
            return Expr.of(size)
        return minimum(depth - block * size, size)

    def _oriented(self, outer: object, depth: object) -> tuple:
        return (depth, outer) if self.side else (outer, depth)

    def _window(self, batch: Expr, outer: Expr, count: int, k: Expr, depth: int) -> Window:
        """`count` rows or columns from `outer`, by `depth` from `k`."""
        along, across = self._oriented(D0, D1)
        loops = self.nest.op.block.args[0], self.nest.op.block.args[1 + self.side]
        indices = {
            loops[0]: batch,
            loops[1]: outer + along,
            self.contraction.block.args[0]: k + across,
        }
        extent = self.nest.op.extents.data[1 + self.side]
        valid = [extent - outer, self.contraction.depth - k]
        if self.storage:  # its padding is there to be read
            valid[1] = Expr.of(depth)
            valid[0] = Expr.of(count) if self.storage.block else valid[0]
        shape, location = self._oriented(count, depth), ("L0A", "L0B")[self.side]
        return Window(indices, shape, self._oriented(*valid), location)

    def _compute(self, window: Window) -> SSAValue:
        (value,) = self.nest.compute([self.value], window)
        return named(self.nest.zero_beyond(value, window, along=1 - self.side), self.name)

    def _staged_at(self, block: Expr, outer: Expr, k: Expr) -> tuple[Expr, ...]:
        along, across = self._oriented(D0, D1)
        slot = [block % self.options.stages] if self.copies else []
        return *slot, outer + along, k + across

    def _copy(self, staging: SSAValue, panel: Panel, block: Expr) -> None:
        read, op, depth = self.value.owner, self.nest.op, self.options.block[2]
        if not isinstance(read, ReadOp):
            raise InvalidIR("`hoist-operands` must run before `tile`")
        outer, k = panel.column if self.side else panel.rows.start(0), block * depth
        loops = op.block.args[0], op.block.args[1 + self.side], self.contraction.block.args[0]
        indices = dict(zip(loops, (panel.batch, outer + D0, k + D1), strict=True))
        end = self.storage.padded[-1] if self.storage else self.contraction.depth
        shape = self.options.tile[self.side], depth
        valid = op.extents.data[1 + self.side] - outer, end - k
        # A task's rows and columns are never empty, though its depth may be.
        valid = (tile.overhang(valid[:1], shape) or static(shape))[0], valid[1]
        self.nest.builder.make(
            tile.CopyOp,
            [self.nest.buffer(read.source), staging],
            at=read.exprs("at", indices.__getitem__),
            to=(block % self.options.stages, D0, D1),
            valid=tile.overhang(valid, shape, may_be_empty=True),
            moved=TileType(Tile(dtype_of(self.value), shape, "L1")),
        )

    def stage(self, panel: Panel, block: Expr) -> None:
        if (staging := self.staging) is None:
            return
        if self.copies:
            return self._copy(staging, panel, block)
        builder, count = self.nest.builder, self.options.tile[self.side]
        depth, start = (
            copy_depth(self.atom, self.options, self.nest.problem.target),
            block * self.options.block[2],
        )

        def copy_tile(i: Expr, _: object) -> None:
            def copy(k: Expr, _: object) -> None:
                outer = panel.column if self.side else panel.rows.start(i)
                window = self._window(panel.batch, outer, count, start + k * depth, depth)
                with self.nest.guarded():
                    at = self._staged_at(block, i * count, k * depth)
                    self.nest.store(self._compute(window), staging, at)

            builder.loop("k", ceildiv(self.block_depth(block), depth), copy)

        builder.loop("i", Expr.of(1) if self.side else panel.rows.count, copy_tile)

    def load(self, step: Step, k: Expr, depth: int) -> SSAValue:
        """The tile that starts `k` into the step's block of depth."""
        panel, count = step.panel, self.options.tile[1] if self.side else step.height
        if self.staging is not None:
            at = self._staged_at(
                step.block, step.number * (0 if self.side else self.options.tile[0]), k
            )
            shape, location = self._oriented(count, depth), ("L0A", "L0B")[self.side]
            type_ = TileType(Tile(dtype_of(self.value), shape, location))
            return named(self.nest.load(self.staging, at, type_), self.name)
        outer = panel.column if self.side else panel.rows.start(step.number)
        window = self._window(
            panel.batch, outer, count, step.block * self.options.block[2] + k, depth
        )
        valid = list(self._oriented(*window.valid))
        valid[0] = valid[0] if self.side else step.valid_rows
        if self.contraction.depth.divisor % self.atom.shape[2] == 0:
            valid[1] = Expr.of(depth)
        return self._compute(
            Window(window.indices, window.shape, self._oriented(*valid), window.location)
        )

    def prefetch(self, step: Step, number: Expr, depth: int) -> None:
        """Ask for what later steps will load, if the factor is packed into one stream."""
        if not (self.read and self.storage and self.storage.block):
            return
        memory, buffer = memory_of(self.read.source), self.nest.buffer(self.read.source)
        options, let, item = self.options, self.nest.builder.let, memory.dtype.itemsize
        loops = *self.nest.op.block.args[::2], self.contraction.block.args[0]
        first = step.panel.batch, step.panel.column, step.block * options.block[2]
        start = memory.offset(
            self.read.exprs("at", dict(zip(loops, first, strict=True)).__getitem__)
        )
        width, stride = options.tile[1], options.tile[1] * depth
        if options.prefetch and self.staging is None:
            ahead = start + number * stride + options.prefetch * width
            self.nest.prefetch(buffer, [ahead], stride * item, level=1)
        if options.lookahead and 2 * step.height > options.tile[0]:  # a short tile has no time
            # The tiles of rows each fetch a share of the next block, so memory is never idle. With
            # one tile, or at the stream's end, the pace is 0 and one line is asked for repeatedly.
            count, whole = step.panel.rows.count, self.block_depth(step.block)
            following = let("following", minimum(start + whole * width, memory.elements - 1))
            more = minimum(count - 1, maximum(memory.elements - following - 16 * width, 0))
            pace = let("pace", (count + stride - 1) // count * minimum(more, 1))
            done = step.number * ceildiv(whole, depth) + number
            size = options.lookahead * self.nest.problem.target.caches.line
            self.nest.prefetch(buffer, [following + done * pace], size, level=2)
