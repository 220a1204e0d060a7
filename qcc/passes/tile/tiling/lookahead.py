"""Spreads the prefetches that the `prefetch` pass planned for a stage over that stage's steps."""

import math
from collections.abc import Sequence

from qcc.dialects.tile import PrefetchAheadOp
from qcc.dialects.types import dtype_of
from qcc.passes.tile.tiling.lowering import TileLowering
from qcc.symbolic.expr import Expr, ceildiv

_MOST_PREFETCHED = 8192
"""The most bytes that one step prefetches. Each cache line takes an instruction."""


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
