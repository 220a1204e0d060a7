"""The loop nest of a contraction of few rows, whose parts of K are tasks of their own.

Each stores its sums. Whichever ends last then adds them all, first to last, and runs the epilogue.
That gives the same bits as one task that takes the parts in turn, and no task waits for another.
"""

from dataclasses import replace
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import module, tile
from qcc.dialects.builder import Builder, Values, named
from qcc.dialects.kernel import ContractOp, MapOp
from qcc.dialects.types import BufferType, TileType, dtype_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.problem import Problem
from qcc.passes.tile.tiling.accumulate import Accumulation
from qcc.passes.tile.tiling.contraction import ContractionNest
from qcc.passes.tile.tiling.operands import Step
from qcc.passes.tile.tiling.window import COLUMNS, D0, D1, ROWS, Place, Span, Window
from qcc.symbolic.dtypes import I32
from qcc.symbolic.expr import Expr, ceildiv, maximum, minimum, product
from qcc.symbolic.indexing import flatten
from qcc.symbolic.memory import Memory, Tile
from qcc.symbolic.schedule import Options


class PartsApart(ContractionNest):
    """A part counts as a member of the tasks' batch."""

    def __init__(
        self, builder: Builder, op: MapOp, problem: Problem, options: Options, number: int
    ):
        self.parts = max(ceildiv(k_size, options.split).at({}) for k_size in problem.k_sizes)
        batch = problem.batch * self.parts
        super().__init__(builder, op, replace(problem, batch=batch), options, number)
        rows = (
            problem.rows if problem.rows.constant else minimum(problem.rows, options.max_rows or 0)
        )
        shape = batch, rows, problem.columns
        self.sums = {c: _workspace(op, Memory(dtype_of(c.term), shape)) for c in op.contractions}
        most_rows = problem.rows.constant or options.max_rows or 0
        self._tiles = problem.batch, ceildiv(most_rows, options.tile[0]), self.tile_counts[1]
        self.counters = _workspace(op, Memory(I32, (product(self._tiles),)), zeroed=True)

    def kernel_batch(self, batch: Expr) -> Expr:
        return batch // self.parts

    def clear_rows(self, batch: Expr, first: Expr, columns: Span) -> None:
        clear, own = super().clear_rows, self.kernel_batch(batch)
        self.builder.branch([-(batch % self.parts)], lambda: clear(own, first, columns))

    def task(self, batch: Expr, rows: Span, columns: Span) -> None:
        self.first_block = batch % self.parts * (self.options.split // self.options.block[2])
        corner, products = Place(self.kernel_batch(batch), (rows, columns)), self.products()

        def store_sums(step: Step, window: Window) -> None:
            sums = {p.contraction: self.sum_over_k(p, step) for p in products}
            for contraction, value in sums.items():
                self.store(value, self.sums[contraction], _at(batch, step.place), window.mask)

        def finish(step: Step, window: Window) -> None:
            self.finish(window, {c.term: self._total(c, step.place, window) for c in self.sums})

        self.each_tile(corner, store_sums)
        counter = flatten((corner.batch, rows.first, columns.first), self._tiles)
        is_last = self.builder.arrive(self.counters, counter, Expr.of(self.parts))
        self.builder.branch([is_last - 1], lambda: self.each_tile(corner, finish))

    def sum_over_k(self, product: Accumulation, step: Step) -> SSAValue:
        def k_block(number: Expr, acc: Values) -> Values:
            product.stage_tiles(step.place, block := self.first_block + number)
            return product.accumulate(replace(step, block=block), acc)

        blocks = product.blocks.per_part
        is_even = product.blocks.count == blocks * self.parts
        left = maximum(product.blocks.count - self.first_block, 0)
        count = Expr.of(blocks) if is_even else self.builder.let("blocks", minimum(left, blocks))
        return self.builder.loop("kb", count, k_block, product.start(step))[0]

    def _total(self, contraction: ContractOp, place: Place, window: Window) -> SSAValue:
        sums, parts = self.sums[contraction], self.parts
        type_ = TileType(Tile(dtype_of(sums), window.shape, "L0C"))

        def add(part: Expr, total: Values) -> Values:
            own = self.load(sums, _at(place.batch * parts + part, place), type_, window.mask)
            return [self.builder.apply("add", total[0], named(own, "part"))]

        return self.builder.loop("part", Expr.of(parts), add, [self.builder.literal(0, type_)])[0]


def _at(number: Expr, place: Place) -> tuple[Expr, ...]:
    return number, place.start(ROWS) + D0, place.start(COLUMNS) + D1


def _workspace(op: MapOp, memory: Memory, zeroed: bool = False) -> SSAValue:
    """Returns a buffer in the arena. A routine gets it from each of its callers."""
    function, type_ = cast(FuncOp, op.parent_op()), BufferType(memory)
    program, block = cast(ModuleOp, function.parent_op()), function.body.block
    name = "counters" if zeroed else "parts"

    def allocate(user: Operation) -> SSAValue:
        alloc = kernels.before(user).make(tile.AllocOp, [], [type_], zeroed=zeroed or None)
        return named(alloc.result, name)

    if function is module.entry(program):
        return allocate(op)
    for call in list(module.planned(module.entry(program).body.block)):
        if isinstance(call, tile.CallOp) and call.routine.data == function.sym_name.data:
            call.operands = [*call.operands, allocate(call)]
    argument = named(block.insert_arg(type_, len(block.args)), name)
    function.update_function_type()
    return argument
