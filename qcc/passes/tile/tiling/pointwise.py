"""The loop nest of a kernel that has no contraction."""

from collections.abc import Callable
from dataclasses import replace

from xdsl.ir import SSAValue

from qcc.dialects.builder import Values
from qcc.dialects.kernel import ReadOp, StoreOp
from qcc.passes.analysis.recurrences import recurrences
from qcc.passes.tile.tiling.lowering import Known
from qcc.passes.tile.tiling.nest import Nest
from qcc.passes.tile.tiling.window import COLUMNS, Span, Window
from qcc.symbolic.expr import ZERO, Expr, at_most, ceildiv


class PointwiseNest(Nest):
    def task(self, batch: Expr, rows: Span, columns: Span) -> None:
        def window(i: Expr | int, j: Expr | int) -> Window:
            return self.window(batch, rows.start(i), columns.start(j), self.options.tile)

        carried = recurrences(self.op)
        if carried and at_most(self.columns, self.options.tile[1]):
            return self._recurrence(rows.count, lambda i: window(i, 0), carried)
        uniform = self._hoisted(self.invariants(1, 2), window(0, 0), {})

        def row(i: Expr, _: object) -> None:
            self.lookahead.fetch_rows(rows.first + i, self.tile_counts[0])
            known = self._hoisted(self.invariants(2), window(i, 0), uniform)

            def column(j: Expr, _: object) -> None:
                if self.has_remainder_loop(self.options.tile[1], self.problem.lanes):
                    self._tile_or_vectors(batch, rows.start(i), columns.start(j), known)
                else:
                    self._tile(window(i, j), known)

            self.builder.loop("j", columns.count, column)

        self.builder.loop("i", rows.count, row)

    def _recurrence(
        self, steps: Expr, window: Callable[[Expr], Window], carried: dict[ReadOp, StoreOp]
    ) -> None:
        """Builds the steps of a kernel that is one tile wide, and keeps its state in registers."""

        def step(number: Expr, state: Values) -> Values:
            known = {read.result: value for read, value in zip(carried, state, strict=True)}
            stored = self.store_results(window(number), known)
            return [stored[store] for store in carried.values()]

        fills = [(read.fields()["fill"], window(ZERO).type(read.result)) for read in carried]
        self.builder.loop("i", steps, step, [self.builder.literal(*fill) for fill in fills])

    def _hoisted(self, values: list[SSAValue], window: Window, known: Known) -> Known:
        return {**known, **dict(zip(values, self.compute(values, window, known), strict=True))}

    def _tile_or_vectors(self, batch: Expr, row: Expr, column: Expr, known: Known) -> None:
        (height, width), lanes, left = self.options.tile, self.problem.lanes, self.columns - column
        whole = self.window(batch, row, column, (height, width))

        def vector(number: Expr, _: object) -> None:
            self.finish(self.window(batch, row, column + number * lanes, (height, lanes)))

        self.builder.branch(
            [left - width],
            lambda: self.finish(whole.reaching(COLUMNS), known),
            lambda: self.builder.loop("v", ceildiv(left, lanes), vector),
        )

    def _tile(self, window: Window, known: Known) -> None:
        padding = self.columns - self.problem.columns

        def only_padding() -> None:
            zeros = [self.builder.literal(0, window.type(write.value)) for write in self.op.writes]
            with self.guarded():
                self.write(
                    replace(window, extent=(window.extent[0], window.extent[1] + padding)), zeros
                )

        inside = [] if padding == 0 else [window.extent[1] - 1]
        self.builder.branch(inside, lambda: self.finish(window, known), only_padding)
