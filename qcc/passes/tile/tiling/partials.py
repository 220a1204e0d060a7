"""What a task does for the writes that reduce: it keeps a row of partial results for each."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, cast

from xdsl.ir import SSAValue

from qcc.dialects.base import expect
from qcc.dialects.kernel import StoreOp, WriteOp
from qcc.dialects.types import TileType, dtype_of, memory_of, tile_of
from qcc.passes.analysis import legality
from qcc.passes.tile.tiling.reductions import halved, neutral_beyond
from qcc.passes.tile.tiling.window import D0, D1, Window
from qcc.symbolic.expr import ONE, Expr, ceildiv
from qcc.symbolic.functions import REDUCTIONS, identity

if TYPE_CHECKING:
    from qcc.passes.tile.tiling.nest import Nest


class Partials:
    def __init__(self, nest: Nest, task: Expr, tasks: Expr):
        """Starts the task's row, and its share of those that only another variant has tasks for."""
        self.nest, self.builder, self.task = nest, nest.builder, task
        for write in nest.op.extremes:
            shape = memory_of(write.tensor).shape
            roomy = len(shape) == 2 and (shape[1].constant or 0) >= math.prod(
                legality.largest_subtile(nest.options)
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
        """A row's vectors are combined first, so that only one goes through memory."""
        nest, kind, buffer = self.nest, write.fields()["reduce"], self.nest.buffer(write.tensor)
        value = neutral_beyond(self.builder, kind, value, window)
        value = halved(self.builder, kind, value, nest.problem.lanes)
        at = self.task, D0 * tile_of(value).shape[1] + D1
        old = nest.load(buffer, at, cast(TileType, value.type))
        nest.store(self.builder.apply(REDUCTIONS[kind], value, old), buffer, at)
