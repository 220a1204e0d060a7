"""Schedules `qcc.attention`, and runs the kernels of `library/attention.py` on each head.

- For many queries, a task has a block of them, from all the heads that share a key head. Its tiles
  are column-major: queries lie along the vectors, so keys and values are read in place, and the
  softmax needs no reduction across lanes.
- For a few queries, each block of keys is a task, and a second kernel merges their results.
"""

import contextvars
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from xdsl.ir import SSAValue

from qcc.dialects import graph, tile
from qcc.dialects.builder import Builder, loop_block
from qcc.dialects.types import dtype_of, memory_of
from qcc.frontend.builders.sizes import as_expr
from qcc.frontend.graph import Node
from qcc.frontend.tile import GlobalTensor
from qcc.frontend.tile.indices import shown
from qcc.frontend.tile.trace import Trace
from qcc.library.attention import Attention, Partial
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.graph.stage_builder import StageBuilder, TileLayout
from qcc.passes.settings import Settings
from qcc.support.errors import InvalidSchedule
from qcc.symbolic.dtypes import F32
from qcc.symbolic.expr import ZERO, Expr, Var, ceildiv, maximum, minimum, product
from qcc.symbolic.indexing import unflatten
from qcc.symbolic.memory import Memory
from qcc.symbolic.schedule import ATTENTION, SPLIT_SUFFIX, Options

_FEW = 4
"""Up to this many queries of one key head would leave the lanes of a vector mostly empty."""


def decompose(builder: Builder, op: graph.AttentionOp, label: str, settings: Settings) -> SSAValue:
    result = kernels.allocate(builder, memory_of(op.result), "attention")
    if memory_of(result).elements == 0:
        return result
    queries, length = memory_of(op.q).shape[-2], memory_of(op.k).shape[-2]
    most = max(1, _FEW // op.group)
    is_few = minimum(maximum(most + 1 - queries, 0), 1)
    if length == queries and queries.variables:  # a few queries then have as few keys
        is_few = ZERO
    tasks = _Tasks(builder, op, result, settings)
    if is_few != 0:
        tasks.few_queries(label, queries * is_few)
    if is_few != 1:
        tasks.many_queries(label, 1 - is_few)
    return result


def _block(op: graph.AttentionOp, settings: Settings) -> tuple[int, ...]:
    """Returns how many rows a task takes, and how many keys a step does."""
    with suppress(InvalidSchedule):  # `schedule` refuses it, with every other illegal entry
        given = settings.schedule.attention_block()
        if given:
            return given
    if settings.target.local_memory.cached:
        return 64, 128
    head_dims = memory_of(op.k).shape[-1] + memory_of(op.v).shape[-1]
    return 32 if head_dims.at({}) <= 256 else 16, 32


class _Tasks:
    """Builds tasks, each of which sees the tensors of one batch and key head."""

    def __init__(
        self, builder: Builder, op: graph.AttentionOp, result: SSAValue, settings: Settings
    ):
        self.builder, self.group, self.block = builder, op.group, _block(op, settings)
        *self.heads, self.length, _ = memory_of(op.k).shape
        self.head: Indices = ()
        """The batch and key head of the task that is being built."""
        self.tensors: dict[Node, tuple[SSAValue, Callable[[Indices], Indices]]] = {}
        self.is_cached = settings.target.local_memory.cached
        self.layout = TileLayout(skew=16 if self.is_cached else 8, longest=max(self.block))
        self.attention = Attention(
            q=self._by_rows(op.q),
            k=self._by_head(op.k),
            v=self._by_head(op.v),
            out=self._by_rows(result),
            scale=self._scalar(op.scale),
            cap=self._scalar(op.cap) if op.cap else None,
            masks=[self._by_rows(mask) for mask in op.masks],
            fills=[fill.array for fill in op.fields().get("fills", ())],
            group=op.group,
            past=shown(self.length - memory_of(op.q).shape[-2]),
            causal=op.causal is not None,
            window=shown(op.window.data[0]) if op.window else None,
            nan=op.nan is not None,
            no_nan=op.no_nan is not None,
            block_rows=self.block[0],
            block_keys=self.block[1],
        )

    def _view(
        self, value: SSAValue, shape: Sequence[Expr], subscripts: Callable[[Indices], Indices]
    ) -> GlobalTensor:
        node = Node("input", (), dtype_of(value), tuple(shape))
        self.tensors[node] = value, subscripts
        return GlobalTensor(node)

    def _scalar(self, value: SSAValue) -> GlobalTensor:
        return self._view(value, (), lambda at: at)

    def _by_head(self, value: SSAValue) -> GlobalTensor:
        shape = memory_of(value).shape[len(self.heads) :]
        return self._view(value, shape, lambda at: (*self.head, *at))

    def _by_rows(self, value: SSAValue) -> GlobalTensor:
        """Views a tensor with the queries' heads as a matrix, with a row for each in the group."""
        *_, queries, columns = memory_of(value).shape

        def subscripts(at: Indices) -> Indices:
            (*batch, head), (row, column) = self.head, at
            return *batch, head * self.group + row % self.group, row // self.group, column

        return self._view(value, (queries * self.group, columns), subscripts)

    def many_queries(self, label: str, is_used: Expr) -> None:
        blocks = ceildiv(self.attention.q.node.shape[0], self.block[0]) * is_used
        layout = replace(self.layout, column_major=True, widens_operands=self.is_cached)
        self._task(label, self.attention.prefill, [blocks], layout)

    def few_queries(self, label: str, queries: Expr) -> None:
        attention = self.attention
        first = as_expr(attention.first_block(0))
        blocks = maximum(ceildiv(self.length, self.block[1]) - first, 0)
        shape = (*self.heads, queries, blocks, Expr.of(self.group))
        shapes = shape, shape, (*shape, attention.v.node.shape[1])
        buffers = [
            kernels.allocate(self.builder, Memory(F32, sizes), name)
            for name, sizes in zip(Partial._fields, shapes, strict=True)
        ]
        partials = Partial(*map(self._by_head, buffers))
        split = partial(attention.split, partials)
        if blocks != 0:
            self._task(label + SPLIT_SUFFIX, split, [queries, blocks], self.layout)
        self._task(f"{label}_merge", partial(attention.merge, partials), [queries], self.layout)

    def _task(
        self, label: str, kernel: Callable[[], None], grid: Sequence[Expr], layout: TileLayout
    ) -> None:
        """Runs a kernel on a grid, for each batch and key head."""
        trace = Trace(grid, has_run_time_shapes=True)
        variables = [Var("block", axis, count) for axis, count in enumerate(grid)]
        trace.block = tuple(map(Expr.of, variables))
        contextvars.Context().run(trace.run, kernel)  # apart from any function that is being traced
        extents = [*self.heads, *grid[::-1]]
        body, (task,) = loop_block([product(extents)], ["task"])
        with self.builder.inside(body, isolated=True):
            at = unflatten(task, extents)
            self.head = [self.builder.let("head", index) for index in at[: len(self.heads)]]
            # A name keeps subscripts short, but hides the bound by which static tiles are whole.
            block = {
                var: self.builder.let("block", index) if count.variables else index
                for var, count, index in zip(variables, grid, reversed(at), strict=False)
            }
            stages = StageBuilder(self.builder, ATTENTION, self.tensors, layout)
            stages.build(trace.scopes[0].nodes, block)
        fields: dict[str, Any] = {"label": label, "extents": [product(extents)]}
        fields["schedule"] = (("wide", Options(self.block, self.block)),)
        self.builder.make(tile.ParallelOp, [], [], body, **fields)
