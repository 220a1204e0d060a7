"""Spreads the prefetches that the `prefetch` pass planned for a stage over that stage's steps."""

import math
from collections.abc import Sequence

from qcc.dialects.kernel import MapOp
from qcc.dialects.tile import PrefetchAheadOp, enclosing_kernel
from qcc.dialects.types import dtype_of
from qcc.passes.analysis.agreement import TINY
from qcc.passes.analysis.problem import Problem, estimate
from qcc.passes.tile.tiling.lowering import TileLowering
from qcc.symbolic.expr import Expr, ceildiv, product

_MOST_PREFETCHED = 8192
"""The most bytes that one step prefetches. Each cache line takes an instruction."""


def is_cached(op: MapOp, problem: Problem) -> Expr:
    """Returns the predicate under which a stage should not prefetch: all tasks' slices are about
    what L2 holds. Only tiny products are so short of loads that a second version pays."""
    task = enclosing_kernel(op)
    if task is None or not 0 < max(map(estimate, problem.k_sizes), default=0) <= TINY:
        return Expr.of(-1)
    hints = [own for own in task.block.ops if isinstance(own, PrefetchAheadOp) and not own.rows]
    size = sum(hint.count.data * dtype_of(hint.buffer).itemsize for hint in hints)
    return 2 * problem.target.caches.l2 - size * product(task.bounds) if hints else Expr.of(-1)


class Lookahead:
    def __init__(self, lowering: TileLowering, hints: Sequence[PrefetchAheadOp]):
        self.lowering, self.builder = lowering, lowering.builder
        self._slices = [hint for hint in hints if not hint.rows]
        self._rows = {h: self.builder.let("next", h.exprs("at")[0]) for h in hints if h.rows}

    def fetch_slices(self, step: Expr, steps: int) -> None:
        """Fetches one step's share of each slice, or the start of that if there are few steps."""
        for hint in self._slices:
            share, item = -(-hint.count.data // steps), dtype_of(hint.buffer).itemsize
            size = min(share * item, math.ceil(_MOST_PREFETCHED / len(self._slices)))
            at = hint.exprs("at")[0] + step * share
            self.lowering.prefetch(hint.buffer, [at], size, hint.level.data)

    def fetch_rows(self, step: Expr, steps: Expr) -> None:
        """Fetches one step's share of the next task's rows."""
        for hint, start in self._rows.items():
            self._fetch_rows(hint, start, step, steps)

    def _fetch_rows(self, hint: PrefetchAheadOp, start: Expr, step: Expr, steps: Expr) -> None:
        (rows, pitch), size = hint.exprs("rows"), hint.count.data * dtype_of(hint.buffer).itemsize
        share = self.builder.let("share", ceildiv(rows, steps))

        def fetch(row: Expr, _: object) -> None:
            at = start + (step * share + row) * pitch
            self.lowering.prefetch(hint.buffer, [at], size, hint.level.data)

        self.builder.loop("p", share, fetch)
