"""The loop nests of a contraction of few rows, whose parts of K are tasks of their own.

Each stores its sums, and a second launch adds them, first to last, and runs the epilogue. That
gives the same bits as one task that takes the parts in turn.
"""

from collections.abc import Sequence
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
from qcc.symbolic.expr import Expr, ceildiv, maximum, minimum
from qcc.symbolic.memory import Memory, Tile
from qcc.symbolic.schedule import SPLIT_SUFFIX, Options


class PartsApart(ContractionNest):
    """Builds the first launch, in which a part counts as a member of the batch, and then has a
    `_Combining` build the second."""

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
        self._second = _Combining(self, problem)

    def emit(self, label: str, max_rows: int | None = None) -> None:
        super().emit(label + SPLIT_SUFFIX, max_rows)
        self._second.emit(label, max_rows)

    def kernel_batch(self, batch: Expr) -> Expr:
        return batch // self.parts

    def clear_rows(self, batch: Expr, first: Expr, columns: Span) -> None:
        """The second launch does that."""

    def task(self, batch: Expr, rows: Span, columns: Span) -> None:
        self._number = batch
        self.first_block = batch % self.parts * (self.options.split // self.options.block[2])
        super().task(self.kernel_batch(batch), rows, columns)

    def sum_over_k(self, product: Accumulation, step: Step) -> SSAValue:
        def k_block(number: Expr, acc: Values) -> Values:
            product.stage_tiles(step.place, block := self.first_block + number)
            return product.accumulate(replace(step, block=block), acc)

        blocks = product.blocks.per_part
        is_even = product.blocks.count == blocks * self.parts
        left = maximum(product.blocks.count - self.first_block, 0)
        count = Expr.of(blocks) if is_even else self.builder.let("blocks", minimum(left, blocks))
        return self.builder.loop("kb", count, k_block, product.start(step))[0]

    def finish_tile(self, place: Place, window: Window, known: dict[SSAValue, SSAValue]) -> None:
        for contraction, sums in self.sums.items():
            self.store(known[contraction.term], sums, _at(self._number, place), window.mask)


class _Combining(ContractionNest):
    def __init__(self, first: PartsApart, problem: Problem):
        super().__init__(first.builder, first.op, problem, first.options, first.variant)
        self.first = first

    def products(self) -> Sequence[Accumulation]:
        return ()

    def finish_tile(self, place: Place, window: Window, known: dict[SSAValue, SSAValue]) -> None:
        sums = {c.term: self._total(c, place, window) for c in self.op.contractions}
        super().finish_tile(place, window, sums)

    def _total(self, contraction: ContractOp, place: Place, window: Window) -> SSAValue:
        sums, parts = self.first.sums[contraction], self.first.parts
        type_ = TileType(Tile(dtype_of(sums), window.shape, "L0C"))

        def add(part: Expr, total: Values) -> Values:
            own = self.load(sums, _at(place.batch * parts + part, place), type_, window.mask)
            return [self.builder.apply("add", total[0], named(own, "part"))]

        return self.builder.loop("part", Expr.of(parts), add, [self.builder.literal(0, type_)])[0]


def _at(number: Expr, place: Place) -> tuple[Expr, ...]:
    return number, place.start(ROWS) + D0, place.start(COLUMNS) + D1


def _workspace(op: MapOp, memory: Memory) -> SSAValue:
    """Returns a buffer in the arena. A routine gets it from each of its callers."""
    function, type_ = cast(FuncOp, op.parent_op()), BufferType(memory)
    program, block = cast(ModuleOp, function.parent_op()), function.body.block

    def allocate(user: Operation) -> SSAValue:
        return named(kernels.before(user).make(tile.AllocOp, [], [type_]).result, "parts")

    if function is module.entry(program):
        return allocate(op)
    for call in list(module.planned(module.entry(program).body.block)):
        if isinstance(call, tile.CallOp) and call.routine.data == function.sym_name.data:
            call.operands = [*call.operands, allocate(call)]
    argument = named(block.insert_arg(type_, len(block.args)), "parts")
    function.update_function_type()
    return argument
