"""Reductions on tiles.

Usually each element of a tile has a reduction of its own, and they all step together. For a lone
element, the reduction's own axis goes along a row of partial results instead. Those are then folded
through a local buffer, which on a GPU is also how the threads meet.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from xdsl.ir import SSAValue

from qcc.core.dtypes import BOOL
from qcc.core.expr import Expr, axis
from qcc.core.functions import REDUCTIONS, identity
from qcc.core.memory import Memory
from qcc.core.shapes import static
from qcc.dialects import tile
from qcc.dialects.builder import Values, named
from qcc.dialects.kernel import ReduceOp
from qcc.dialects.types import BufferType, dtype_of, with_dtype
from qcc.passes.scheduling import rules
from qcc.passes.scheduling.problem import estimate, power_of_two, runs_along_itself
from qcc.passes.tiling.window import D1, Window

if TYPE_CHECKING:
    from qcc.passes.tiling.nest import Nest

_FAN_IN = 4


class Reductions:
    def __init__(self, nest: Nest):
        self.nest, self.builder = nest, nest.builder
        self.threads = rules.threads(nest.problem, nest.options.warps)
        lone = nest.problem.sweeps and nest.options.tile == (1, 1)
        self.partials = {
            op: self._allocate(op)
            for op in nest.op.block.ops
            if lone and isinstance(op, ReduceOp) and runs_along_itself(op)
        }

    def _width(self, op: ReduceOp) -> int:
        vectors = power_of_two(
            -(-estimate(op.extents.data[0]) // (self.threads * self.nest.problem.lanes))
        )
        return self.threads * self.nest.problem.lanes * min(vectors, _FAN_IN)

    def _allocate(self, op: ReduceOp) -> SSAValue:
        type_ = BufferType(Memory(dtype_of(op.result), static([self._width(op)]), None, "UB"))
        return named(self.builder.make(tile.AllocOp, [], [type_]).result, "partials")

    def start(self, op: ReduceOp, window: Window) -> SSAValue:
        number = identity(op.kind.data, dtype_of(op.result))
        return named(self.builder.literal(number, window.type(op.result)), op.kind.data)

    def combine(self, op: ReduceOp, first: SSAValue, second: SSAValue) -> SSAValue:
        return self.builder.apply(REDUCTIONS[op.kind.data], first, second)

    def element(
        self, op: ReduceOp, window: Window, step: Expr, known: Mapping[Any, SSAValue] = {}
    ) -> SSAValue:
        window = replace(window, indices={**window.indices, op.block.args[0]: step})
        return self.nest.compute(op.yielded, window, known)[0]

    def reduce(self, op: ReduceOp, window: Window) -> SSAValue:
        if op in self.partials:
            return self._fold(op, self._sweep(op, window), window)

        def step(number: Expr, carried: Values) -> Values:
            return [self.combine(op, carried[0], self.element(op, window, number))]

        return self.builder.loop("r", op.extents.data[0], step, [self.start(op, window)])[0]

    def _sweep(self, op: ReduceOp, window: Window) -> SSAValue:
        count, width, zero = op.extents.data[0], self._width(op), Expr.of(0)
        origin = {axis(0): zero, axis(1): zero}
        indices = {loop: index.substitute(origin) for loop, index in window.indices.items()}
        row, whole = Window(indices, (1, width), static([1, width])), count // width
        start = self.start(op, row)

        def step(number: Expr, carried: Values) -> Values:
            return [self.combine(op, carried[0], self.element(op, row, number * width + D1))]

        def last() -> Values:
            part = replace(row, valid=(Expr.of(1), count % width))
            value = self.element(op, part, whole * width + D1)
            inside = self.nest.zero_beyond(
                self.builder.literal(True, with_dtype(value, BOOL)), part, 1
            )
            return [
                self.combine(op, partials[0], self.builder.apply("select", inside, value, start))
            ]

        partials = self.builder.loop("r", whole, step, [start])
        return self.builder.branch([count % width - 1], last, lambda: partials)[0]

    def _fold(self, op: ReduceOp, value: SSAValue, window: Window) -> SSAValue:
        buffer, width = self.partials[op], self._width(op)
        while width > 1:
            self.nest.store(value, buffer, [D1])
            # What is left must still be shared by the threads, or be held by each.
            smaller = width // _FAN_IN if width // _FAN_IN >= max(self.threads, 2) else 1
            type_ = replace(window, shape=(1, smaller)).type(value)
            parts = (
                self.nest.load(buffer, [D1 + start], type_) for start in range(0, width, smaller)
            )
            value, width = reduce(partial(self.combine, op), parts), smaller
        return value
