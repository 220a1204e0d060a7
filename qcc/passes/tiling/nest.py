"""What every kernel's loop nest has: tasks, and scalar code computed on tiles."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from xdsl.ir import Block, SSAValue

from qcc.core.expr import Expr, ceildiv, minimum, product
from qcc.core.indexing import recombine, unflatten
from qcc.core.schedule import Options
from qcc.dialects import kernel, tile
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder, family, loop_block, named
from qcc.dialects.kernel import MapOp, ReadOp, ReduceOp
from qcc.dialects.pointwise import LiteralOp
from qcc.dialects.types import TileType, memory_of
from qcc.passes.scheduling import cpu_model, rules
from qcc.passes.scheduling.problem import Problem
from qcc.passes.tiling.reductions import Reductions
from qcc.passes.tiling.window import D0, D1, Span, Window


class Nest:
    def __init__(
        self,
        builder: Builder,
        op: MapOp,
        problem: Problem,
        options: Options,
        buffers: Mapping[SSAValue, SSAValue],
    ):
        self.builder, self.op, self.problem, self.options = builder, op, problem, options
        self._buffers = buffers
        # A kernel also writes the zeros that pad its result.
        padded = [memory_of(result) for result in op.outputs if memory_of(result).storage]
        self.columns = padded[0].padded[-1] if padded else problem.columns

    def buffer(self, tensor: SSAValue) -> SSAValue:
        return self._buffers.get(tensor, tensor)

    def task(self, batch: Expr, rows: Span, columns: Span) -> None:
        raise NotImplementedError

    def emit(self, label: str, max_rows: int | None = None) -> None:
        problem, options = self.problem, self.options
        sizes = problem.rows, self.columns
        tiles = [ceildiv(size, step) for size, step in zip(sizes, options.tile, strict=False)]
        shares = [whole // step for whole, step in zip(options.block, options.tile, strict=True)]
        blocks = [ceildiv(count, share) for count, share in zip(tiles, shares, strict=False)]
        if max_rows is not None and max_rows <= options.block[0] and shares[0] > 1:
            blocks[0] = Expr.of(1)
        tasks = product([problem.batch, *blocks])
        if tasks == 0:
            return
        body, (task,) = loop_block([tasks], ["task"])
        with self.builder.inside(body, isolated=True):
            batch, row, column = _block_order(task, problem.batch, blocks, options.group)
            self.reductions = Reductions(self)
            self.task(
                self.builder.let("batch", batch),
                self._rows(self.builder.let("block_row", row), tiles[0], blocks[0], shares[0]),
                self._columns(self.builder.let("block_column", column), tiles[1], shares[1]),
            )
        if problem.target.device:
            fields = {"threads": rules.threads(problem, options.warps)}
        else:
            fields = {"workers": [cpu_model.workers(problem)]}
        self.builder.make(tile.ParallelOp, [], [], body, label=label, extents=[tasks], **fields)

    def _rows(self, block: Expr, tiles: Expr, blocks: Expr, share: int) -> Span:
        """Rows are shared out evenly, since each block fetches the whole right factor again."""
        let, size = self.builder.let, self.options.tile[0]
        if blocks != 1 and (share == 1 or tiles.divisor % share == 0):
            return Span(block * share, Expr.of(share), size)
        tiles, blocks = let("row_tiles", tiles), let("row_blocks", blocks)
        first = let("first", block * tiles // blocks)
        return Span(first, let("count", (block + 1) * tiles // blocks - first), size)

    def _columns(self, block: Expr, tiles: Expr, share: int) -> Span:
        count = Expr.of(share)
        if tiles.divisor % share:
            count = minimum(tiles - block * share, share)
        return Span(block * share, count, self.options.tile[1])

    @contextmanager
    def guarded(self) -> Generator[None]:
        block = Block()
        with self.builder.inside(block):
            yield
        self.builder.make(tile.GuardedOp, [], [], block)

    def window(self, batch: Expr, row: Expr, column: Expr, shape: Sequence[int]) -> Window:
        indices = dict(zip(self.op.block.args, (batch, row + D0, column + D1), strict=True))
        valid = self.problem.rows - row, self.problem.columns - column
        return Window(indices, (shape[0], shape[1]), valid)

    def compute(
        self, values: Sequence[SSAValue], window: Window, known: Mapping[Any, SSAValue] = {}
    ) -> list[SSAValue]:
        """The tiles of some scalars of the kernel. `known` gives those of its contractions."""
        tiles = dict(known)
        for op in kernel.computing(values):
            if (result := op.results[0]) not in tiles:
                tiles[result] = named(self._on_tiles(op, window, tiles), result.name_hint)
        return [tiles[value] for value in values]

    def _on_tiles(self, op: Op, window: Window, tiles: Mapping[SSAValue, SSAValue]) -> SSAValue:
        type_ = window.type(op.results[0])
        if isinstance(op, ReadOp):
            at = [recombine(index) for index in op.exprs("at", window.indices.__getitem__)]
            storage = memory_of(op.source).storage
            padded = storage and storage.block  # to whole tiles, on both axes
            return self.load(self.buffer(op.source), at, type_, None if padded else window.overhang)
        if isinstance(op, ReduceOp):
            return self.reductions.reduce(op, window)
        if isinstance(op, LiteralOp):
            return self.builder.literal(op.value.data, type_)
        inputs = [tiles[value] for value in op.operands]
        return self.builder.value(family(type_).counterpart(op), inputs, type_)

    def load(
        self,
        buffer: SSAValue,
        at: Sequence[Expr],
        type_: TileType,
        valid: Sequence[Expr] | None = None,
    ) -> SSAValue:
        return self.builder.make(tile.LoadOp, [buffer], [type_], at=at, valid=valid).result

    def store(
        self,
        value: SSAValue,
        buffer: SSAValue,
        at: Sequence[Expr],
        valid: Sequence[Expr] | None = None,
    ) -> None:
        self.builder.make(tile.StoreOp, [value, buffer], at=at, valid=valid)

    def prefetch(self, buffer: SSAValue, at: Sequence[Expr], size: int, level: int) -> None:
        self.builder.make(tile.PrefetchOp, [buffer], at=at, bytes=size, level=level)

    def zero_beyond(self, value: SSAValue, window: Window, along: int) -> SSAValue:
        """Zero the part of a tile that overhangs along one axis."""
        limits = [Expr.of(size) for size in window.shape]
        limits[along] = window.valid[along]
        if (valid := tile.overhang(tuple(limits), window.shape)) is None:
            return value
        return self.builder.make(tile.MaskOp, [value], [value.type], valid=valid).result

    def write(self, window: Window, values: Sequence[SSAValue]) -> None:
        for write, value in zip(self.op.writes, values, strict=True):
            at = write.exprs("at", window.indices.__getitem__)
            if memory_of(write.tensor).storage:  # an axis of size 1 has no subscript, but padding
                at = tuple(window.indices.values())
            self.store(value, self.buffer(write.tensor), at, window.overhang)

    def finish(self, window: Window, known: Mapping[Any, SSAValue] = {}) -> None:
        """Compute and store one tile of the kernel's results."""
        with self.guarded():
            values = self.compute([write.value for write in self.op.writes], window, known)
            if (padding := self.columns - self.problem.columns) != 0:
                values = [self.zero_beyond(value, window, along=1) for value in values]
                window = replace(window, valid=(window.valid[0], window.valid[1] + padding))
            self.write(window, values)


class PointwiseNest(Nest):
    def task(self, batch: Expr, rows: Span, columns: Span) -> None:
        def row(i: Expr, _: object) -> None:
            def column(j: Expr, _: object) -> None:
                self._tile(self.window(batch, rows.start(i), columns.start(j), self.options.tile))

            self.builder.loop("j", columns.count, column)

        self.builder.loop("i", rows.count, row)

    def _tile(self, window: Window) -> None:
        padding = self.columns - self.problem.columns

        def only_padding() -> None:
            zeros = [self.builder.literal(0, window.type(write.value)) for write in self.op.writes]
            with self.guarded():
                self.write(
                    replace(window, valid=(window.valid[0], window.valid[1] + padding)), zeros
                )

        inside = [] if padding == 0 else [window.valid[1] - 1]
        self.builder.branch(inside, lambda: self.finish(window), only_padding)


def _block_order(task: Expr, batch: Expr, blocks: Sequence[Expr], group: int) -> tuple[Expr, ...]:
    """A task's batch, row and column of blocks. Tasks run down `group` rows, then move right."""
    if group == 1 or blocks[0] == 1:
        return unflatten(task, [batch, *blocks])
    number, task = unflatten(task, [batch, blocks[0] * blocks[1]])
    band, task = task // (blocks[1] * group), task % (blocks[1] * group)
    height = minimum(blocks[0] - band * group, group)
    return number, band * group + task % height, task // height
