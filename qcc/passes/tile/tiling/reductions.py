"""Reductions on tiles.

Usually each element of a tile has a reduction of its own, and they all step together. For a tile of
one element, the reduction is vectorized along its own axis instead, into a row of partial results.
Those are combined in a tree: in registers, and on a GPU by shuffles.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from xdsl.ir import SSAValue

from qcc.dialects import tile
from qcc.dialects.builder import Builder, Values, named
from qcc.dialects.kernel import MapOp, ReduceOp, reads_of
from qcc.dialects.types import TileType, dtype_of, tile_of, with_dtype
from qcc.passes.analysis import legality
from qcc.passes.analysis.problem import Problem, estimate, is_vector_reduction, power_of_two
from qcc.passes.tile.tiling.lowering import TileLowering
from qcc.passes.tile.tiling.window import D1, Window
from qcc.symbolic import summation
from qcc.symbolic.dtypes import BOOL, F32, FLOATS, working_dtype
from qcc.symbolic.expr import ONE, ZERO, Expr, at_most, axis, ceildiv, minimum
from qcc.symbolic.functions import REDUCTIONS, identity
from qcc.symbolic.schedule import Options
from qcc.symbolic.shapes import static

_FAN_IN = 4
_MOST_UNROLLED = 9


class Reductions:
    def __init__(self, lowering: TileLowering, kernel: MapOp, problem: Problem, options: Options):
        self.lowering, self.builder, self.lanes = lowering, lowering.builder, problem.lanes
        self.threads = legality.threads(problem, options.warps)
        one_element = problem.reduces_in_vectors and options.tile == (1, 1)
        self.vectorized = [op for op in kernel.block.ops if one_element and is_vector_reduction(op)]

    def _width(self, op: ReduceOp) -> int:
        vectors = power_of_two(-(-estimate(op.bounds[0]) // (self.threads * self.lanes)))
        return self.threads * self.lanes * min(vectors, _FAN_IN)

    def start(self, op: ReduceOp, window: Window) -> SSAValue:
        number = identity(op.kind.data, dtype_of(op.result))
        return named(self.builder.literal(number, window.type(op.result)), op.kind.data)

    def combine(self, op: ReduceOp, first: SSAValue, second: SSAValue) -> SSAValue:
        return self.builder.apply(REDUCTIONS[op.kind.data], first, second)

    def element(
        self, op: ReduceOp, window: Window, step: Expr, known: Mapping[Any, SSAValue] = {}
    ) -> SSAValue:
        window = replace(window, indices={**window.indices, op.block.args[0]: step})
        return self.lowering.compute(op.yielded, window, known)[0]

    def reduce(self, op: ReduceOp, window: Window) -> SSAValue:
        if op in self.vectorized:
            return self._reduce_in_vectors(op, window)

        def step(number: Expr, acc: SSAValue) -> SSAValue:
            return self.combine(op, acc, self.element(op, window, number))

        if _runs_over_taps(op):
            steps = (self.element(op, window, Expr.of(n)) for n in range(op.bounds[0].at({})))
            return reduce(partial(self.combine, op), steps, self.start(op, window))
        return self._fold(op, op.bounds[0], step, self.start(op, window))

    def _fold(
        self, op: ReduceOp, count: Expr, step: Callable[[Expr, SSAValue], SSAValue], start: SSAValue
    ) -> SSAValue:
        """Builds a loop of steps. A float32 sum that may be long is taken in parts."""
        loop, length = self.builder.loop, summation.PART

        def steps(first: Expr, count: Expr, start: SSAValue) -> SSAValue:
            return loop("r", count, lambda n, acc: [step(first + n, acc[0])], [start])[0]

        def add_part(number: Expr, total: Values) -> Values:
            first, zeros = number * length, self.builder.literal(0, start.type)
            return [self.combine(op, total[0], steps(first, minimum(count - first, length), zeros))]

        sums_floats = op.kind.data == "sum" and dtype_of(start) == F32
        if not sums_floats or at_most(count, length):
            return steps(ZERO, count, start)
        return loop("part", ceildiv(count, length), add_part, [start])[0]

    def _reduce_in_vectors(self, op: ReduceOp, window: Window) -> SSAValue:
        """Reduces in steps of several vectors. A single thread takes the remainder a vector at a
        time."""
        count, width = op.bounds[0], self._width(op)
        origin = {axis(0): ZERO, axis(1): ZERO}
        indices = {loop: index.substitute(origin) for loop, index in window.indices.items()}
        row = Window(indices, (1, width), static([1, width]))
        partials = self._steps(op, row, ZERO, count // width, self.start(op, row))
        if self.threads > 1:
            partials = self._masked_step(op, row, partials)
            whole = reduce_across(self.builder, op.kind.data, partials, width)
            return self.builder.value(tile.RowsOp, [whole], window.type(whole))
        lanes = self.lanes
        row, partials = (
            Window(indices, (1, lanes), static([1, lanes])),
            reduce_halves(self.builder, op.kind.data, partials, lanes),
        )
        partials = self._steps(op, row, count // width * width, count % width // lanes, partials)
        return reduce_halves(self.builder, op.kind.data, self._masked_step(op, row, partials), 1)

    def _steps(
        self, op: ReduceOp, row: Window, first: Expr, count: Expr, start: SSAValue
    ) -> SSAValue:
        def step(number: Expr, acc: SSAValue) -> SSAValue:
            return self.combine(op, self.element(op, row, first + number * row.shape[1] + D1), acc)

        return self._fold(op, count, step, start)

    def _masked_step(self, op: ReduceOp, row: Window, partials: SSAValue) -> SSAValue:
        count, width = op.bounds[0], row.shape[1]

        def step() -> Values:
            part = replace(row, extent=(ONE, count % width))
            value = self.element(op, part, count // width * width + D1)
            return [
                self.combine(
                    op, mask_with_identity(self.builder, op.kind.data, value, part), partials
                )
            ]

        return self.builder.branch([count % width - 1], step, lambda: [partials])[0]


def _runs_over_taps(op: ReduceOp) -> bool:
    """Whether a reduction is short, and has divisions in its subscripts, which unrolling folds."""
    subscripts = (index for read in reads_of(op.yielded[0]) for index in read.exprs("at"))
    divides = any(op.loops[0] in call.variables for index in subscripts for call in index.calls())
    return divides and op.bounds[0].constant in range(_MOST_UNROLLED + 1)


def mask_with_identity(builder: Builder, kind: str, value: SSAValue, window: Window) -> SSAValue:
    """Returns a tile with the reduction's identity in its out-of-bounds elements."""
    if not (mask := window.mask):
        return value
    every = builder.literal(True, with_dtype(value, BOOL))
    inside = builder.make(tile.MaskOp, [every], [every.type], inside=mask).result
    neutral = builder.literal(identity(kind, dtype_of(value)), value.type)
    return builder.apply("select", inside, value, neutral)


def reduce_across(
    builder: Builder, kind: str, value: SSAValue, size: int, prefix: bool = False
) -> SSAValue:
    """Gives each element the reduction of its group of columns."""
    dtype, fields = dtype_of(value), {"kind": kind, "size": size, "prefix": prefix or None}
    wide = builder.cast(value, working_dtype(dtype) if dtype in FLOATS else dtype)
    return builder.cast(builder.value(tile.AcrossOp, [wide], wide.type, **fields), dtype)


def reduce_halves(builder: Builder, kind: str, value: SSAValue, until: int) -> SSAValue:
    """Combines the halves of each row, while they are wider than `until` and can be halved."""
    old = tile_of(value)
    if (width := old.shape[1]) <= until or width % 2:
        return value
    type_ = TileType(replace(old, shape=(old.shape[0], width // 2)))
    halves = (builder.value(tile.SliceOp, [value], type_, start=n) for n in (0, width // 2))
    return reduce_halves(builder, kind, builder.apply(REDUCTIONS[kind], *halves), until)
