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
from qcc.dialects.types import TileType, dtype_of, is_scalar, tile_of, with_dtype
from qcc.passes.analysis import legality
from qcc.passes.analysis.positions import is_narrowed_iota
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
        self.lowering, self.builder, self.problem = lowering, lowering.builder, problem
        self.threads = legality.threads(problem, options.warps)
        one_element = problem.reduces_in_vectors and options.tile == (1, 1)
        self.vectorized = [op for op in kernel.block.ops if one_element and is_vector_reduction(op)]

    def _lanes(self, op: ReduceOp) -> int:
        """On a CPU only the reduction's own dtypes decide its lanes, so fusion changes no bit."""
        if self.problem.target.is_gpu:
            return self.problem.lanes
        values = (v for inner in op.walk() for v in inner.results if is_scalar(v))
        widest = max(dtype_of(value).itemsize for value in values if not is_narrowed_iota(value))
        return self.problem.target.vector_bytes // widest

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
            return self._reduce_row(op, window)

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

    def _reduce_row(self, op: ReduceOp, window: Window) -> SSAValue:
        """Takes a CPU's float row in the parts that `split-reductions` may give to threads."""
        builder, (count,), dtype = self.builder, op.bounds, dtype_of(op.result)
        (parts, rest), length = summation.row_parts(count), summation.ROW_PART
        if parts == 0 or not op.order or self.problem.target.is_gpu:
            return self._reduce_in_vectors(op, window, ZERO, count)
        wide = summation.row_total_dtype(dtype)

        def added(total: SSAValue, first: Expr, size: Expr) -> SSAValue:
            part = self._reduce_in_vectors(op, window, first, size)
            return self.combine(op, total, builder.cast(part, wide))

        def add_part(number: Expr, total: Values) -> Values:
            return [added(total[0], number * length, Expr.of(length))]

        start = builder.cast(self.start(op, window), wide)
        (total,) = builder.loop("part", parts, add_part, [start])
        return builder.cast(added(total, parts * length, rest), dtype)

    def _reduce_in_vectors(
        self, op: ReduceOp, window: Window, first: Expr, count: Expr
    ) -> SSAValue:
        """Reduces in steps of several vectors. A single thread takes the remainder a vector at a
        time."""
        lanes, kind = self._lanes(op), op.kind.data
        vectors = power_of_two(-(-estimate(count) // (self.threads * lanes)))
        width, origin = self.threads * lanes * min(vectors, _FAN_IN), {axis(0): ZERO, axis(1): ZERO}
        indices = {loop: index.substitute(origin) for loop, index in window.indices.items()}
        row = Window(indices, (1, width), static([1, width]))
        partials = self._steps(op, row, first, count // width, self.start(op, row))
        if self.threads > 1:
            partials = self._masked_step(op, row, first, count, partials)
            whole = reduce_across(self.builder, kind, partials, width)
            return self.builder.value(tile.RowsOp, [whole], window.type(whole))
        row, done = Window(indices, (1, lanes), static([1, lanes])), first + count // width * width
        partials = reduce_halves(self.builder, kind, partials, lanes)
        partials = self._steps(op, row, done, count % width // lanes, partials)
        return reduce_halves(
            self.builder, kind, self._masked_step(op, row, first, count, partials), 1
        )

    def _steps(
        self, op: ReduceOp, row: Window, first: Expr, count: Expr, start: SSAValue
    ) -> SSAValue:
        def step(number: Expr, acc: SSAValue) -> SSAValue:
            return self.combine(op, self.element(op, row, first + number * row.shape[1] + D1), acc)

        return self._fold(op, count, step, start)

    def _masked_step(
        self, op: ReduceOp, row: Window, first: Expr, count: Expr, partials: SSAValue
    ) -> SSAValue:
        width = row.shape[1]

        def step() -> Values:
            part = replace(row, extent=(ONE, count % width))
            value = self.element(op, part, first + count // width * width + D1)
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
