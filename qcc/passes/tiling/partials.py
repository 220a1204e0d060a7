"""What a task does for the writes that reduce: it keeps a row of partial results for each."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from xdsl.ir import SSAValue

from qcc.core.expr import ONE, Expr, ceildiv
from qcc.core.functions import REDUCTIONS, identity
from qcc.dialects.base import expect
from qcc.dialects.kernel import StoreOp, WriteOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.scheduling import rules
from qcc.passes.tiling.window import D0, D1, Window

if TYPE_CHECKING:
    from qcc.passes.tiling.nest import Nest


class Partials:
    def __init__(self, nest: Nest, task: Expr, tasks: Expr):
        """Starts the task's row, and its share of those that only another variant has tasks for."""
        self.nest, self.builder, self.task = nest, nest.builder, task
        for write in nest.op.extremes:
            shape = memory_of(write.tensor).shape
            roomy = len(shape) == 2 and (shape[1].constant or 0) >= math.prod(
                rules.step(nest.options)
            )
            expect(roomy and not nest.problem.target.device, "`schedule` makes room for extremes")
            rows = ONE if shape[0] == tasks else ceildiv(shape[0] - task, tasks)
            self.builder.loop("p", rows, lambda n, _, w=write: self._start(w, task + n * tasks))

    def _start(self, write: WriteOp | StoreOp, row: Expr) -> None:
        window = Window({}, (1, memory_of(write.tensor).shape[1].at({})), ())
        number = identity(write.fields()["reduce"], dtype_of(write.value))
        value = self.builder.literal(number, window.type(write.value))
        self.nest.store(value, self.nest.buffer(write.tensor), [row, D1])

    def add(self, write: WriteOp | StoreOp, value: SSAValue, window: Window) -> None:
        buffer, at = self.nest.buffer(write.tensor), [self.task, D0 * window.shape[1] + D1]
        old = self.nest.load(buffer, at, window.type(value))
        new = self.builder.apply(REDUCTIONS[write.fields()["reduce"]], value, old)
        self.nest.store(new, buffer, at, window.overhang)
