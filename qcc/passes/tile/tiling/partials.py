"""Builds the writes that reduce. A task keeps a row of partial results for each."""

import math
from typing import cast

from xdsl.ir import SSAValue

from qcc.dialects.base import expect
from qcc.dialects.kernel import MapOp, StoreOp, WriteOp
from qcc.dialects.types import TileType, dtype_of, memory_of, tile_of
from qcc.passes.analysis import legality
from qcc.passes.analysis.problem import Problem
from qcc.passes.tile.tiling.lowering import TileLowering
from qcc.passes.tile.tiling.reductions import mask_with_identity, reduce_halves
from qcc.passes.tile.tiling.window import D0, D1, Window
from qcc.symbolic.expr import ONE, Expr, ceildiv
from qcc.symbolic.functions import REDUCTIONS, identity
from qcc.symbolic.schedule import Options


class Partials:
    def __init__(
        self,
        lowering: TileLowering,
        kernel: MapOp,
        problem: Problem,
        options: Options,
        task: Expr,
        tasks: Expr,
    ):
        """Initializes the task's row, and its share of the rows that only another variant has tasks
        for."""
        self.lowering, self.builder, self.task = lowering, lowering.builder, task
        self.lanes = problem.lanes
        for write in kernel.extremes:
            shape = memory_of(write.tensor).shape
            fits = len(shape) == 2 and (shape[1].constant or 0) >= math.prod(
                legality.largest_subtile(options)
            )
            expect(fits and not problem.target.is_gpu, "`schedule` must split this reduction")
            rows = ONE if shape[0] == tasks else ceildiv(shape[0] - task, tasks)
            self._start_rows(write, rows, tasks)

    def _start_rows(self, write: WriteOp | StoreOp, count: Expr, tasks: Expr) -> None:
        def row(number: Expr, _: object) -> None:
            self._start(write, self.task + number * tasks)

        self.builder.loop("p", count, row)

    def _start(self, write: WriteOp | StoreOp, row: Expr) -> None:
        window = Window({}, (1, memory_of(write.tensor).shape[1].at({})), ())
        number = identity(write.fields()["reduce"], dtype_of(write.value))
        value = self.builder.literal(number, window.type(write.value))
        self.lowering.store(value, write.tensor, [row, D1])

    def add(self, write: WriteOp | StoreOp, value: SSAValue, window: Window) -> None:
        """Combines a tile into the task's row. Its vectors are combined with each other first, so
        that only one goes through memory."""
        kind, buffer = write.fields()["reduce"], write.tensor
        value = mask_with_identity(self.builder, kind, value, window)
        value = reduce_halves(self.builder, kind, value, self.lanes)
        at = self.task, D0 * tile_of(value).shape[1] + D1
        old = self.lowering.load(buffer, at, cast(TileType, value.type))
        self.lowering.store(self.builder.apply(REDUCTIONS[kind], value, old), buffer, at)
