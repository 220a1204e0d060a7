"""What every kernel's loop nest has: tasks, and scalar code computed on tiles."""

import math
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from xdsl.ir import Block, SSAValue

from qcc.dialects import kernel, tile
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder, family, loop_block, named
from qcc.dialects.cloner import with_predicates
from qcc.dialects.kernel import MapOp, ReadOp, ReduceOp
from qcc.dialects.pointwise import LiteralOp
from qcc.dialects.types import BufferType, TileType, memory_of
from qcc.passes.analysis import legality
from qcc.passes.analysis.invariants import invariants
from qcc.passes.analysis.problem import Problem
from qcc.passes.kernel.scheduling import cpu_model
from qcc.passes.tile.tiling.lookahead import Stretch
from qcc.passes.tile.tiling.partials import Partials
from qcc.passes.tile.tiling.reductions import Reductions
from qcc.passes.tile.tiling.window import COLUMNS, D0, D1, Span, Window
from qcc.symbolic.expr import Expr, axis, ceildiv, minimum, product
from qcc.symbolic.indexing import flatten, recombine, unflatten
from qcc.symbolic.memory import Memory
from qcc.symbolic.schedule import Options

_MOST_PREFETCHED = 8192
"""Bytes, in one step. Each cache line is an instruction."""

Known = Mapping[Any, SSAValue]
"""The tiles of some of a kernel's scalars."""


class Nest:
    reductions: Reductions
    partials: Partials
    """These two belong to the task that is being built."""

    def __init__(
        self,
        builder: Builder,
        op: MapOp,
        problem: Problem,
        options: Options,
        buffers: Mapping[SSAValue, SSAValue],
        variant: int,
    ):
        """`variant` counts from the one for the fewest rows."""
        self.builder, self.op, self.problem, self.options = builder, op, problem, options
        self._buffers, self.variant = buffers, variant
        # A kernel also writes the zeros that pad its result.
        padded = [memory_of(result) for result in op.outputs if memory_of(result).storage]
        self.columns = padded[0].padded[-1] if padded else problem.columns
        self._tiles = list(map(ceildiv, (problem.rows, self.columns), options.tile))
        self._shares = [a // b for a, b in zip(options.block, options.tile, strict=True)]
        self._blocks = list(map(ceildiv, self._tiles, self._shares))
        self._next_rows: list[Stretch] = []

    def buffer(self, tensor: SSAValue) -> SSAValue:
        return self._buffers.get(tensor, tensor)

    def allocate(self, memory: Memory, name: str | None) -> SSAValue:
        return named(self.builder.make(tile.AllocOp, [], [BufferType(memory)]).result, name)

    def task(self, batch: Expr, rows: Span, columns: Span) -> None:
        raise NotImplementedError

    def narrows(self, width: int, unit: int) -> bool:
        """Whether steps of this width leave a ragged end to steps of one unit. Masks that are known
        only at run time would not spare the work of a step's empty vectors."""
        ragged = self.columns.constant is None and self.columns.divisor % width != 0
        plain = self.columns == self.problem.columns and not self.problem.target.device
        return ragged and plain and width > unit and width % unit == 0

    def emit(self, label: str, max_rows: int | None = None) -> None:
        problem, options, blocks = self.problem, self.options, list(self._blocks)
        if max_rows is not None and max_rows <= options.block[0] and self._shares[0] > 1:
            blocks[0] = Expr.of(1)
        tasks = product([problem.batch, *blocks])
        if tasks == 0:
            return
        body, (task,) = loop_block([tasks], ["task"])
        with self.builder.inside(body, isolated=True):
            self.partials = Partials(self, task, tasks)
            self._block(_block_order(task, problem.batch, blocks, options.group), blocks[0])
        if problem.target.device:
            fields = {"threads": legality.threads(problem, options.warps)}
        else:
            fields = {"workers": [cpu_model.workers([(problem, Expr.of(1))])]}
        self.builder.make(tile.ParallelOp, [], [], body, label=label, extents=[tasks], **fields)

    def emit_stage(self, ahead: Sequence[Stretch]) -> None:
        """The blocks in turn, within a task. A ragged last one gets code of its own size."""
        counts = [self.problem.batch, *self._blocks]
        let, task = self.builder.let, tile.enclosing_kernel(self.op)
        if task and self.op.extremes:
            tasks = task.extents.data
            self.partials = Partials(
                self, flatten(list(map(Expr.of, task.loops)), tasks), product(tasks)
            )
        self._next_rows = [replace(s, start=let("next", s.start)) for s in ahead if s.pitch != 0]
        ahead = [stretch for stretch in ahead if stretch.pitch == 0]
        sizes = zip(
            (self.problem.rows, self.columns), self.options.block, self.options.tile, strict=False
        )
        ragged = [
            False,
            *((size.constant or 0) % block != 0 and block == step for size, block, step in sizes),
        ]

        def nest(at: tuple[Expr, ...]) -> None:
            if (level := len(at)) == len(counts):
                if steps := product(counts).constant:
                    self._fetch(ahead, flatten(at, counts), steps)
                return self._block(at, self._blocks[0])
            whole = counts[level] - int(ragged[level])
            self.builder.loop("bij"[level], whole, lambda index, _: nest((*at, index)))
            if ragged[level]:
                nest((*at, whole))

        nest(())

    def _fetch(self, ahead: Sequence[Stretch], step: Expr, steps: int) -> None:
        """One step's share of each stretch, or the start of it, if there are too few steps."""
        for stretch in ahead:
            share, item = -(-stretch.count // steps), memory_of(stretch.tensor).dtype.itemsize
            size = min(share * item, math.ceil(_MOST_PREFETCHED / len(ahead)))
            at = stretch.start + step * share
            self.prefetch(self.buffer(stretch.tensor), [at], size, stretch.level)

    def fetch_rows(self, number: Expr) -> None:
        """One tile of rows' share of the next task's rows."""
        for s in self._next_rows:
            share = self.builder.let("share", ceildiv(s.rows, self._tiles[0]))

            def fetch(row: Expr, _: object, s: Stretch = s, first: Expr = number * share) -> None:
                self.prefetch(
                    self.buffer(s.tensor), [s.start + (first + row) * s.pitch], s.bytes, s.level
                )

            self.builder.loop("p", share, fetch)

    def _block(self, at: Sequence[Expr], row_blocks: Expr) -> None:
        let, (tiles, shares) = self.builder.let, (self._tiles, self._shares)
        self.reductions = Reductions(self)
        self.task(
            let("batch", at[0]),
            self._rows(let("block_row", at[1]), tiles[0], row_blocks, shares[0]),
            self._columns(let("block_column", at[2]), tiles[1], shares[1]),
        )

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
        """The tiles of some scalars of the kernel. `known` gives those that exist already."""
        tiles = dict(known)
        for op in kernel.computing(values, known):
            result = op.results[0]
            tiles[result] = named(self._on_tiles(op, window, tiles), result.name_hint)
        return [tiles[value] for value in values]

    def invariants(self, *loops: int) -> list[SSAValue]:
        """A GPU's assembler moves these out of loops by itself."""
        args = [self.op.block.args[number] for number in loops]
        return [] if self.problem.target.device else invariants(self.op, args)

    def _on_tiles(self, op: Op, window: Window, tiles: Mapping[SSAValue, SSAValue]) -> SSAValue:
        type_ = window.type(op.results[0])
        if isinstance(op, ReadOp):
            at = [recombine(index) for index in window.exprs(op, "at")]
            storage = memory_of(op.source).storage
            padded = storage and storage.block  # to whole tiles, on both axes
            valid = None if padded else window.overhang
            picks = [tiles[value] for value in op.values[1:]]
            fields = _bounds(op, window) | {"streaming": window.streaming or None}
            return self.load(self.buffer(op.source), at, type_, valid, picks, **fields)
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
        picks: Sequence[SSAValue] = (),
        **bounds: Any,
    ) -> SSAValue:
        return self.builder.make(
            tile.LoadOp, [buffer, *picks], [type_], at=at, valid=valid, **bounds
        ).result

    def store(
        self,
        value: SSAValue,
        buffer: SSAValue,
        at: Sequence[Expr],
        valid: Sequence[Expr] | None = None,
        **bounds: Any,
    ) -> None:
        self.builder.make(tile.StoreOp, [value, buffer], at=at, valid=valid, **bounds)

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
            if write.reduce:
                self.partials.add(write, value, window)
                continue
            at = window.exprs(write, "at")
            if memory_of(write.tensor).storage:  # an axis of size 1 has no subscript, but padding
                at = tuple(window.indices.values())
            self.store(
                value, self.buffer(write.tensor), at, window.overhang, **_bounds(write, window)
            )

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
        def window(i: Expr | int, j: Expr | int) -> Window:
            return self.window(batch, rows.start(i), columns.start(j), self.options.tile)

        uniform = self._hoisted(self.invariants(1, 2), window(0, 0), {})

        def row(i: Expr, _: object) -> None:
            self.fetch_rows(rows.first + i)
            known = self._hoisted(self.invariants(2), window(i, 0), uniform)

            def column(j: Expr, _: object) -> None:
                if self.narrows(self.options.tile[1], self.problem.lanes):
                    self._tile_or_vectors(batch, rows.start(i), columns.start(j), known)
                else:
                    self._tile(window(i, j), known)

            self.builder.loop("j", columns.count, column)

        self.builder.loop("i", rows.count, row)

    def _hoisted(self, values: list[SSAValue], window: Window, known: Known) -> Known:
        return {**known, **dict(zip(values, self.compute(values, window, known), strict=True))}

    def _tile_or_vectors(self, batch: Expr, row: Expr, column: Expr, known: Known) -> None:
        (height, width), lanes, valid = self.options.tile, self.problem.lanes, self.columns - column
        whole = self.window(batch, row, column, (height, width))

        def vector(number: Expr, _: object) -> None:
            self.finish(self.window(batch, row, column + number * lanes, (height, lanes)))

        self.builder.branch(
            [valid - width],
            lambda: self.finish(whole.reaching(COLUMNS), known),
            lambda: self.builder.loop("v", ceildiv(valid, lanes), vector),
        )

    def _tile(self, window: Window, known: Known) -> None:
        padding = self.columns - self.problem.columns

        def only_padding() -> None:
            zeros = [self.builder.literal(0, window.type(write.value)) for write in self.op.writes]
            with self.guarded():
                self.write(
                    replace(window, valid=(window.valid[0], window.valid[1] + padding)), zeros
                )

        inside = [] if padding == 0 else [window.valid[1] - 1]
        self.builder.branch(inside, lambda: self.finish(window, known), only_padding)


def _bounds(op: Op, window: Window) -> dict[str, Any]:
    fill = {"fill": op.fill.data} if isinstance(op, ReadOp) and op.fill else {}
    if isinstance(op, ReadOp) and op.among:
        loops = kernel.loops_used(op.values[1]) & window.indices.keys()
        moving = {var for loop in loops for var in window.indices[loop].variables}
        return {"among": op.among.data, "varying": tuple(a for a in (0, 1) if axis(a) in moving)}
    return with_predicates(fill, window.exprs(op, "inside"))


def _block_order(task: Expr, batch: Expr, blocks: Sequence[Expr], group: int) -> tuple[Expr, ...]:
    """A task's batch, row and column of blocks. Tasks run down `group` rows, then move right."""
    if group == 1 or blocks[0] == 1:
        return unflatten(task, [batch, *blocks])
    number, task = unflatten(task, [batch, blocks[0] * blocks[1]])
    band, task = task // (blocks[1] * group), task % (blocks[1] * group)
    height = minimum(blocks[0] - band * group, group)
    return number, band * group + task % height, task // height
