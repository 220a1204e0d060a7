"""The base of every kernel's loop nest: it builds the tasks, and computes scalar code on tiles."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from qcc.dialects import tile
from qcc.dialects.base import LoopValues, Op
from qcc.dialects.builder import Builder, loop_block
from qcc.dialects.kernel import AcrossOp, MapOp, ReduceOp, indirect_indices
from qcc.dialects.types import memory_of
from qcc.passes.analysis import legality
from qcc.passes.analysis.invariants import invariants
from qcc.passes.analysis.problem import Problem
from qcc.passes.kernel.scheduling import cpu_model
from qcc.passes.tile.tiling import loaded_indices
from qcc.passes.tile.tiling.lookahead import Lookahead
from qcc.passes.tile.tiling.lowering import NOTHING, Known, TileLowering, indirection
from qcc.passes.tile.tiling.partials import Partials
from qcc.passes.tile.tiling.reductions import Reductions, mask_with_identity, reduce_across
from qcc.passes.tile.tiling.window import D0, D1, ROWS, Place, Span, Window
from qcc.symbolic.expr import ZERO, Expr, Var, axis, ceildiv, minimum, product
from qcc.symbolic.indexing import flatten, unflatten
from qcc.symbolic.schedule import Options


class Nest(TileLowering):
    reductions: Reductions
    partials: Partials
    """`reductions` and `partials` belong to the task that is being built."""
    first_block = ZERO
    """The block of K at which that task starts."""
    loaded: LoopValues
    """That task's value of each of the kernel's loaded indices."""

    def __init__(
        self,
        builder: Builder,
        op: MapOp,
        problem: Problem,
        options: Options,
        variant: int,
    ):
        """`variant` is the number of the variant, counted from the one for the fewest rows."""
        super().__init__(builder)
        self.op, self.problem, self.options, self.variant = op, problem, options, variant
        # A kernel also writes the zeros that pad its result.
        padded = [memory_of(w.tensor) for w in op.writes if memory_of(w.tensor).storage]
        self.columns = padded[0].padded[-1] if padded else problem.columns
        self.tile_counts = list(map(ceildiv, (problem.rows, self.columns), options.tile))
        self._shares = [a // b for a, b in zip(options.block, options.tile, strict=True)]
        self._blocks = list(map(ceildiv, self.tile_counts, self._shares))
        if op.ordered:
            self._blocks[0] = Expr.of(1)
        self.lookahead = Lookahead(self, ())

    def task(self, batch: Expr, rows: Span, columns: Span) -> None:
        raise NotImplementedError

    @property
    def finishes_blocks(self) -> bool:
        """Whether the epilogue waits for a whole block, since its subtiles would cut a group."""
        return bool(self.options.epilogue and self.options.epilogue[1] % self.problem.span)

    @property
    def prefetches(self) -> bool:
        return bool(self.options.prefetch) and "rhs" not in self.options.stage

    def rows_of_block(self, place: Place) -> Expr:
        span = place.spans[ROWS]
        return minimum(self.problem.rows - span.start(0), span.count * span.size)

    def has_remainder_loop(self, width: int, unit: int) -> bool:
        """Whether a loop with steps of `width` leaves its remainder to steps of `unit`. Masks that
        are known only at run time would not spare the work of a step's empty vectors."""
        ragged = self.columns.constant is None and self.columns.divisor % width != 0
        plain = self.columns == self.problem.columns and not self.problem.target.is_gpu
        return ragged and plain and width > unit and width % unit == 0 and not self.op.spans

    def emit(self, label: str, max_rows: int | None = None) -> None:
        problem, options, blocks = self.problem, self.options, list(self._blocks)
        if max_rows is not None and max_rows <= options.block[0] and self._shares[0] > 1:
            blocks[0] = Expr.of(1)
        tasks = product([problem.batch, *blocks])
        if tasks == 0:
            return
        body, (task,) = loop_block([tasks], ["task"])
        with self.builder.inside(body, isolated=True):
            self.partials = self._partials(task, tasks)
            self._block(_block_order(task, problem.batch, blocks, options.group), blocks[0])
        if problem.target.is_gpu:
            fields = {"threads": legality.threads(problem, options.warps)}
        else:
            fields = {"workers": [cpu_model.workers([(problem, Expr.of(1))])]}
        self.builder.make(tile.ParallelOp, [], [], body, label=label, extents=[tasks], **fields)

    def emit_stage(self, hints: Sequence[tile.PrefetchAheadOp]) -> None:
        """Builds a stage: a loop over its blocks, within a task. A partial last block is peeled,
        and gets code of its own size."""
        counts = [self.problem.batch, *self._blocks]
        task = tile.enclosing_kernel(self.op)
        if task and self.op.extremes:
            tasks = task.bounds
            self.partials = self._partials(
                flatten(list(map(Expr.of, task.loops)), tasks), product(tasks)
            )
        self.lookahead = Lookahead(self, hints)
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
                    self.lookahead.fetch_slices(flatten(at, counts), steps)
                return self._block(at, self._blocks[0])
            whole = counts[level] - int(ragged[level])
            self.builder.loop("bij"[level], whole, lambda index, _: nest((*at, index)))
            if ragged[level]:
                nest((*at, whole))

        nest(())

    def _partials(self, task: Expr, tasks: Expr) -> Partials:
        return Partials(self, self.op, self.problem, self.options, task, tasks)

    def _block(self, at: Sequence[Expr], row_blocks: Expr) -> None:
        let, (tiles, shares) = self.builder.let, (self.tile_counts, self._shares)
        self.reductions = Reductions(self, self.op, self.problem, self.options)
        batch = let("batch", at[0])
        self.loaded = loaded_indices.load(self.builder, self.op, self.kernel_batch(batch))
        live = loaded_indices.live_rows(self.op, self.loaded)
        row_tiles = tiles[0] if live is None else ceildiv(live, self.options.tile[0])
        block_row = let("block_row", at[1])
        rows = self._rows(block_row, row_tiles, row_blocks, shares[0])
        columns = self._columns(let("block_column", at[2]), tiles[1], shares[1])
        if live is None:
            return self.task(batch, rows, columns)
        whole, self.problem = self.problem, replace(self.problem, rows=live)
        has_rows = [rows.count - 1, live - rows.start(0) - 1]
        self.builder.branch(has_rows, lambda: self.task(batch, rows, columns))
        self.problem = whole
        if loaded_indices.are_skipped_rows_read(self.op):
            self.builder.branch([-block_row], lambda: self.clear_rows(batch, live, columns))

    def clear_rows(self, batch: Expr, first: Expr, columns: Span) -> None:
        """Writes zeros to some columns of the rows from `first` on."""
        height, width = self.options.tile[:2]
        height = height if self.problem.target.is_gpu else 1

        def clear_tile(i: Expr, j: Expr) -> None:
            window = self.window(batch, first + i * height, columns.start(j), (height, width))
            zeros = [self.builder.literal(0, window.type(write.value)) for write in self.op.writes]
            with self.guarded():
                self.write(window, zeros)

        def clear_row(i: Expr, _: object) -> None:
            self.builder.loop("j", columns.count, lambda j, _: clear_tile(i, j))

        self.builder.loop("i", ceildiv(self.problem.rows - first, height), clear_row)

    def kernel_batch(self, batch: Expr) -> Expr:
        """Returns the value of the kernel's batch loop for a member of the tasks' batch."""
        return batch

    def _rows(self, block: Expr, tiles: Expr, blocks: Expr, share: int) -> Span:
        """Returns a block's tiles of rows. They are divided evenly, since each block fetches the
        whole right operand again."""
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

    def indices(self, batch: Expr, row: Expr, column: Expr) -> LoopValues:
        return {**dict(zip(self.op.block.args, (batch, row, column), strict=True)), **self.loaded}

    def window(self, batch: Expr, row: Expr, column: Expr, shape: Sequence[int]) -> Window:
        indices = self.indices(batch, row + D0, column + D1)
        valid = self.problem.rows - row, self.problem.columns - column
        return Window(indices, (shape[0], shape[1]), valid)

    def invariants(self, *loops: int) -> list[SSAValue]:
        """Returns the scalars to hoist out of these loops."""
        args = [self.op.block.args[number] for number in loops]
        stays = self.problem.target.is_gpu or self.op.ordered
        return [] if stays else invariants(self.op, args)

    def reduce(self, op: ReduceOp, window: Window) -> SSAValue:
        return self.reductions.reduce(op, window)

    def across(self, op: AcrossOp, value: SSAValue, window: Window) -> SSAValue:
        kind, size = op.kind.data, op.size.data
        if self.problem.columns == size != window.shape[1]:  # a whole row, in a wider tile
            value = mask_with_identity(self.builder, kind, value, window.reaching(ROWS))
            size = window.shape[1]
        return reduce_across(self.builder, kind, value, size, bool(op.prefix))

    def write(self, window: Window, values: Sequence[SSAValue], indices: Known = NOTHING) -> None:
        for write, value in zip(self.op.writes, values, strict=True):
            if write.reduce:
                self.partials.add(write, value, window)
                continue
            at = window.exprs(write, "at")
            if memory_of(write.tensor).storage:  # an axis of size 1 has no subscript, but padding
                at = tuple(window.indices[loop] for loop in self.op.block.args)
            mask = *window.mask, *self.predicates(write, window), *self._first_in_group(at)
            picks = [indices[index] for index in indirect_indices(write)]
            self.store(value, write.tensor, at, mask, picks, **indirection(write, window))

    def _first_in_group(self, at: Sequence[Expr]) -> tuple[Expr, ...]:
        """Returns the predicate by which only one of a group's points stores what they share."""
        for size in sorted(self.op.spans, reverse=True):
            group, within = Var("digit", 0), Var("digit", 1, Expr.of(size))
            column = {axis(1): Expr.of(group) * size + Expr.of(within)}
            if not any(within in index.substitute(column).variables for index in at):
                return (-(D1 % size),)
        return ()

    def finish(self, window: Window, known: Known = NOTHING) -> None:
        """Computes and stores one tile of the kernel's results."""
        with self.guarded():
            self.store_results(window, known)

    def store_results(self, window: Window, known: Known) -> dict[Op, SSAValue]:
        """Does that with no version for interior tiles, and returns what each write stores."""
        writes = self.op.writes
        picks = [index for write in writes for index in indirect_indices(write)]
        tiles = self.compute([*(write.value for write in writes), *picks], window, known)
        values, indices = tiles[: len(writes)], tiles[len(writes) :]
        padding = self.columns - self.problem.columns
        if padding != 0:
            values = [self.zero_beyond(value, window, along=1) for value in values]
            window = replace(window, extent=(window.extent[0], window.extent[1] + padding))
        self.write(window, values, dict(zip(picks, indices, strict=True)))
        return dict(zip(writes, values, strict=True))


def _block_order(task: Expr, batch: Expr, blocks: Sequence[Expr], group: int) -> tuple[Expr, ...]:
    """Returns a task's batch, block row and block column. Tasks run down `group` rows and then move
    right, as in Triton's grouped ordering."""
    if group == 1 or blocks[0] == 1:
        return unflatten(task, [batch, *blocks])
    number, task = unflatten(task, [batch, blocks[0] * blocks[1]])
    band, task = task // (blocks[1] * group), task % (blocks[1] * group)
    height = minimum(blocks[0] - band * group, group)
    return number, band * group + task % height, task // height
