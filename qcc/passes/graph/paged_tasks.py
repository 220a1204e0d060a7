"""Runs attention's kernels for each sequence of `qcc.paged_attention`.

The sequences' sizes are data, and no host waits to learn them. So each grid is large enough for any
sequence, and a task first loads its own sequence's sizes, and leaves if it has no work.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from qcc.dialects.builder import Builder
from qcc.dialects.paged_attention import PagedAttentionOp
from qcc.dialects.types import memory_of
from qcc.frontend.builders.sizes import as_expr
from qcc.frontend.graph import Node
from qcc.frontend.tile import GlobalTensor
from qcc.frontend.tile.indices import shown
from qcc.library.attention import Steps
from qcc.library.paged_attention import PagedAttention
from qcc.passes.analysis.kernels import Indices
from qcc.passes.graph.attention_tasks import Axis, Plan, Tasks
from qcc.passes.graph.stage_plan import LOAD_INDEX
from qcc.symbolic.dtypes import I32
from qcc.symbolic.expr import ONE, Expr, Var, maximum, minimum
from qcc.symbolic.indexing import unflatten

_COUNT, _LENGTH = Var("block", "count"), Var("block", "length")
"""These stand for a sequence's counts of queries and of keys, until a task has loaded them."""


class PagedTasks(Tasks):
    loops_over_queries = True

    def __init__(
        self, builder: Builder, op: PagedAttentionOp, result: SSAValue, order: Sequence[int],
        plan: Plan,
    ):  # fmt: skip
        super().__init__(builder, op, plan)
        (sequences, width), (self._pages, heads, *_) = (
            memory_of(x).shape for x in (op.pages, op.k)
        )
        self.heads, self._capacity = (sequences, heads), width * op.page_size
        self._first_query = Expr.of(0)
        self._table = self.view(op.pages, (width,), lambda at: (self.head[0], *at))
        rows = Expr.of(_COUNT) * self.group
        self.attention = PagedAttention(
            q=self._by_rows(op.q, (0, 1, 2)),
            k=self._by_page(op.k),
            v=self._by_page(op.v),
            out=self._by_rows(result, order),
            sinks=op.sinks and self.view(op.sinks, (rows,), lambda at: [self.query_head(at[0])]),
            masks=(),
            fills=(),
            length=shown(Expr.of(_LENGTH)),
            past=shown(Expr.of(_LENGTH) - Expr.of(_COUNT)),
            causal=True,
            nan=False,
            no_nan=False,
            steps=Steps(None, *map(self._by_page, op.steps)) if op.steps else None,
            in_integers=op.integers is not None,
            hf32=False,
            page_at=self._page_at,
            **self.settings(),
        )

    def forms(self) -> tuple[Expr, Expr]:
        return ONE, minimum(maximum(self.queries - self.plan.few, 0), 1)

    def few_of_queries(self, has_few: Expr) -> Expr:
        return minimum(self.queries, self.plan.few)

    def few_keys(self) -> int:
        return math.gcd(super().few_keys(), self.op.page_size)

    def most_blocks(self) -> Expr:
        blocks, window = self._capacity // self.block[1], self.op.window
        if window is None:
            return blocks
        return minimum(blocks, (window.data[0] + self.plan.few) // self.block[1] + 2)

    def most_parts(self, keys: int) -> int:
        """The count of sequences has no say, since it would change their bits."""
        return self.parts_to_fill(self.heads[1])

    def own_grid(self, grid: Sequence[Axis]) -> list[Expr]:
        return [axis.extent if axis.needed is None else axis.needed for axis in grid]

    def place(self, task: Expr, counts: Sequence[Expr], is_few: bool) -> tuple[Indices, Indices]:
        """A CPU's few queries take a page's heads in turn, which are one stream in memory."""
        if not (is_few and self.is_cached):
            return super().place(task, counts, is_few)
        sequence, *at, head = unflatten(task, [self.heads[0], *counts[::-1], self.heads[1]])
        return (sequence, head), at[::-1]

    def run(
        self, stages: Callable[[dict[Var, Expr]], None], block: dict[Var, Expr],
        grid: Sequence[Axis], is_few: bool,
    ) -> None:  # fmt: skip
        def load(column: int, most: Expr, name: str) -> Expr:
            return self.builder.load_index(
                self.op.spans, [self.head[0], Expr.of(column)], most + 1, name
            )

        self._first_query = load(0, self.queries, "first")
        count = load(1, self.queries - self._first_query, "count")
        sizes = {_COUNT: count, _LENGTH: load(2, self._capacity, "length")}
        runs = minimum(self.plan.few + 1 - count if is_few else count - self.plan.few, 1)
        looped = next((var for var, axis in zip(block, grid, strict=True) if axis.is_loop), None)
        for axis, index in zip(grid, block.values(), strict=True):
            if axis.needed is not None:
                runs = minimum(runs, axis.needed.substitute(sizes) - index)
        trips = maximum(runs, 0)
        if looped is None:
            self.builder.loop("when", trips, lambda *_: stages(block | sizes))
        else:
            trips = minimum(trips * count, self.plan.few)
            self.builder.loop("query", trips, lambda n, _: stages(block | sizes | {looped: n}))

    def _by_rows(self, value: SSAValue, order: Sequence[int]) -> GlobalTensor:
        def subscripts(at: Indices) -> Indices:
            row, column = at
            at = self.query_head(row), self._first_query + row // self.group, column
            return [at[axis] for axis in order]

        shape = Expr.of(_COUNT) * self.group, memory_of(value).shape[-1]
        return self.view(value, shape, subscripts)

    def _by_page(self, value: SSAValue) -> GlobalTensor:
        pages, _, *others = memory_of(value).shape
        return self.view(value, (pages, *others), lambda at: (at[0], self.head[1], *at[1:]))

    def _page_at(self, position: Any) -> Any:
        page = Var("block", "page", self._pages)  # a kernel is at one page at a time
        fields = {"at": (as_expr(position),), "variable": page}
        Node(LOAD_INDEX, (self._table.node,), I32, (), fields, location="UB")
        return shown(Expr.of(page))
