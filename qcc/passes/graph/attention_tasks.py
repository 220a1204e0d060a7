"""Runs the kernels of `library/attention.py` in tasks, each for one batch and key head."""

import contextvars
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from qcc.dialects import graph, tile
from qcc.dialects.builder import Builder, loop_block
from qcc.dialects.types import BufferType, dtype_of, memory_of
from qcc.frontend.builders.sizes import as_expr
from qcc.frontend.graph import Node
from qcc.frontend.tile import GlobalTensor, block_idx
from qcc.frontend.tile.indices import MAX_AXES, shown
from qcc.frontend.tile.trace import Trace
from qcc.library.attention import FEWEST_STEPS, Attention, Partial, Steps
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.analysis.problem import estimate
from qcc.passes.graph.stage_builder import StageBuilder, TileLayout
from qcc.passes.graph.stage_plan import ARRIVE
from qcc.symbolic.dtypes import BOOL, F32, I32
from qcc.symbolic.expr import ONE, ZERO, Expr, Var, ceildiv, maximum, minimum, product
from qcc.symbolic.indexing import unflatten
from qcc.symbolic.memory import Memory
from qcc.symbolic.schedule import ATTENTION, SPLIT_SUFFIX, Options
from qcc.targets import Target

_MOST_PARTS = 32
_TASKS_EACH = 4
"""So many warps on each of a GPU's processors keep its memory busy."""


class Plan(NamedTuple):
    target: Target
    options: Options
    on_tensor_cores: bool
    few: int
    """Up to so many queries take the kernels for a few."""


class Axis(NamedTuple):
    """An axis of a kernel's grid."""

    extent: Expr
    """It is enough for any sequence."""
    needed: Expr | None = None
    """How many tasks have work, if that depends on the sequence."""
    is_loop: bool = False
    """Whether one task takes all of it in turn."""


class Tasks(ABC):
    attention: Attention
    heads: Sequence[Expr]
    """The sizes of the batch, and then the count of key heads."""
    loops_over_queries = False

    def __init__(self, builder: Builder, op: Any, plan: Plan):
        self.builder, self.op, self.plan, self.block = builder, op, plan, plan.options.block
        self.group: int = op.group
        self.queries = memory_of(op.q).shape[-2]
        self.head: Indices = ()
        """The batch and key head of the task that is being built."""
        self.tensors: dict[Node, tuple[SSAValue, Callable[[Indices], Indices]]] = {}
        self.is_cached = plan.target.local_memory.cached
        skew = 16 if self.is_cached else 0 if plan.on_tensor_cores else 8
        self.layout = TileLayout(skew, longest=max(self.block))

    @abstractmethod
    def forms(self) -> tuple[Expr, Expr]:
        """Returns whether a call needs the kernels for a few queries, and that for many."""

    @abstractmethod
    def most_blocks(self) -> Expr:
        """Returns how many blocks of keys a few queries may see."""

    @abstractmethod
    def most_parts(self, keys: int) -> int:
        """Returns how many tasks a GPU's few queries are worth, in blocks of so many keys."""

    def build(self, label: str) -> None:
        has_few, has_many = self.forms()
        if has_few != 0 and self.plan.target.is_gpu:
            self._few_queries_at_once(label, has_few)
        elif has_few != 0:
            self._few_queries(label, has_few)
        if has_many != 0:
            self._many_queries(label, has_many)

    def settings(self) -> dict[str, Any]:
        """Returns the fields of `Attention` that depend on no layout."""
        op = self.op
        return {
            "scale": self.view(op.scale, (), lambda at: at),
            "cap": self.view(op.cap, (), lambda at: at) if op.cap else None,
            "group": self.group,
            "window": shown(op.window.data[0]) if op.window else None,
            "block_rows": self.block[0],
            "block_keys": self.block[1],
            "on_tensor_cores": self.plan.on_tensor_cores,
        }

    def view(
        self, value: SSAValue, shape: Sequence[Expr], subscripts: Callable[[Indices], Indices]
    ) -> GlobalTensor:
        node = Node("input", (), dtype_of(value), tuple(shape))
        self.tensors[node] = value, subscripts
        return GlobalTensor(node)

    def by_head(self, value: SSAValue) -> GlobalTensor:
        shape = memory_of(value).shape[len(self.heads) :]
        return self.view(value, shape, lambda at: (*self.head, *at))

    def query_head(self, row: Expr) -> Expr:
        return self.head[-1] * self.group + row % self.group

    def few_of_queries(self, has_few: Expr) -> Expr:
        """Returns how many queries of one sequence the kernels for a few may meet."""
        return self.queries * has_few

    def _own_rows(self) -> Expr:
        return self.attention.q.node.shape[0]

    def _many_queries(self, label: str, is_used: Expr) -> None:
        height = self.block[0]
        blocks = ceildiv(self.queries * self.group, height) * is_used
        layout = replace(self.layout, widens_operands=self.is_cached)
        layout = replace(layout, column_major=not self.plan.on_tensor_cores)
        grid = [Axis(blocks, ceildiv(self._own_rows(), height))]
        self._task(label, self.attention.prefill, grid, layout, self.plan.options, is_few=False)

    def _few_queries_at_once(self, label: str, is_used: Expr) -> None:
        """The grid and the buffers do not depend on the count of keys, so one CUDA graph serves a
        cache as it grows."""
        height, keys = block = 16, self.few_keys()
        attention = replace(self.attention, block_rows=height, block_keys=keys)
        blocks = ceildiv(self.few_of_queries(ONE) * self.group, height) * is_used
        parts = Expr.of(min(self.most_parts(keys), _MOST_PARTS))
        partials = self._partials((blocks, parts, Expr.of(height)))
        memory = BufferType(Memory(I32, (*self.heads, blocks)))
        counters = self.by_head(self.builder.make(tile.AllocOp, [], [memory], zeroed=True).result)

        def arrive(tasks: Any) -> Any:
            is_last, number = Var("block", MAX_AXES, Expr.of(2)), as_expr(block_idx(1))
            fields = {"at": (number,), "tasks": as_expr(tasks), "is_last": is_last}
            Node(ARRIVE, (counters.node,), BOOL, (), fields, location="UB")
            return shown(Expr.of(is_last))

        kernel = partial(attention.split_and_merge, partials, arrive)
        layout = replace(self.layout, longest=max(parts.at({}), height, keys))
        grid = [Axis(parts), Axis(blocks, ceildiv(self._own_rows(), height))]
        self._task(label + SPLIT_SUFFIX, kernel, grid, layout, Options(block, block))

    def few_keys(self) -> int:
        return 32 if self.attention.v.node.shape[-1].at({}) <= 128 else 16

    def parts_to_fill(self, heads: Expr) -> int:
        device = self.plan.target.device
        assert device is not None
        return math.ceil(_TASKS_EACH * device.processors / estimate(heads, 1))

    def _partials(self, shape: Sequence[Expr]) -> Partial:
        shapes = shape, shape, (*shape, self.attention.v.node.shape[-1])
        buffers = (
            kernels.allocate(self.builder, Memory(F32, (*self.heads, *sizes)), name)
            for name, sizes in zip(Partial._fields, shapes, strict=True)
        )
        return Partial(*map(self.by_head, buffers))

    def _few_queries(self, label: str, is_used: Expr) -> None:
        attention, shared = self.attention, (self.layout, self.plan.options)
        queries = Axis(
            self.few_of_queries(is_used), self._own_rows() // self.group, self.loops_over_queries
        )
        blocks = Axis(self.most_blocks(), as_expr(attention.blocks_seen()))
        partials = self._partials((queries.extent, blocks.extent, Expr.of(self.group)))
        if blocks.extent != 0:
            split = partial(attention.split, partials)
            self._task(label + SPLIT_SUFFIX, split, [queries, blocks], *shared)
        self._task(f"{label}_merge", partial(attention.merge, partials), [queries], *shared)

    def _task(
        self, label: str, kernel: Callable[[], None], grid: Sequence[Axis], layout: TileLayout,
        options: Options, is_few: bool = True,
    ) -> None:  # fmt: skip
        """Runs a kernel on a grid, for each batch and key head."""
        counts = [ONE if axis.is_loop else axis.extent for axis in grid]
        trace = Trace(self.own_grid(grid), has_run_time_shapes=True)
        variables = [Var("block", number, axis.extent) for number, axis in enumerate(grid)]
        trace.block = tuple(map(Expr.of, variables))
        contextvars.Context().run(trace.run, kernel)  # apart from any function that is being traced
        extent = product([*self.heads, *counts])
        body, (task,) = loop_block([extent], ["task"])
        with self.builder.inside(body, isolated=True):
            head, at = self.place(task, counts, is_few)
            self.head = [self.builder.let("head", index) for index in head]
            # A name keeps subscripts short, but hides the bound by which static tiles are whole.
            block = {
                var: self.builder.let("block", index) if count.variables else index
                for var, count, index in zip(variables, counts, at, strict=True)
            }
            stages = StageBuilder(self.builder, ATTENTION, self.tensors, layout)
            self.run(partial(stages.build, trace.scopes[0].nodes), block, grid, is_few)
        fields: dict[str, Any] = {"label": label, "extents": [extent]}
        fields["schedule"] = (("wide", options),)
        fields["in_registers"] = self.plan.on_tensor_cores or None
        self.builder.make(tile.ParallelOp, [], [], body, **fields)

    def own_grid(self, grid: Sequence[Axis]) -> list[Expr]:
        """Returns the grid as a kernel sees it."""
        return [axis.extent for axis in grid]

    def place(self, task: Expr, counts: Sequence[Expr], is_few: bool) -> tuple[Indices, Indices]:
        """Returns a task's batch and key head, and its place in the grid."""
        at = unflatten(task, [*self.heads, *counts[::-1]])
        return at[: len(self.heads)], at[len(self.heads) :][::-1]

    def run(
        self, stages: Callable[[dict[Var, Expr]], None], block: dict[Var, Expr],
        grid: Sequence[Axis], is_few: bool,
    ) -> None:  # fmt: skip
        stages(block)


class DenseTasks(Tasks):
    def __init__(
        self, builder: Builder, op: graph.AttentionOp, result: SSAValue, order: Sequence[int],
        plan: Plan,
    ):  # fmt: skip
        """`result` has its axes in this `order`."""
        super().__init__(builder, op, plan)
        *self.heads, self.length, _ = memory_of(op.k).shape
        self.attention = Attention(
            q=self._by_rows(op.q),
            k=self.by_head(op.k),
            v=self.by_head(op.v),
            out=self._by_rows(op.result, result, order),
            sinks=self._of_heads(op.sinks) if op.sinks else None,
            masks=[self._by_rows(mask) for mask in op.masks],
            fills=[fill.array for fill in op.fields().get("fills", ())],
            length=shown(self.length),
            past=shown(self.length - self.queries),
            causal=op.causal is not None,
            nan=op.nan is not None,
            no_nan=op.no_nan is not None,
            steps=self._steps(*op.steps) if op.steps else None,
            in_integers=bool(op.steps),
            hf32=op.hf32 is not None,
            **self.settings(),
        )

    def forms(self) -> tuple[Expr, Expr]:
        is_few = minimum(maximum(self.plan.few + 1 - self.queries, 0), 1)
        has_few_keys = self.length == self.queries and self.queries.variables
        is_few = ZERO if has_few_keys or self.op.steps else is_few
        return is_few, 1 - is_few

    def most_blocks(self) -> Expr:
        return as_expr(self.attention.blocks_seen())

    def most_parts(self, keys: int) -> int:
        worth = math.ceil(estimate(self.length, 2**20) / (FEWEST_STEPS * keys))
        return min(self.parts_to_fill(product(self.heads)), worth or 1)

    def _by_rows(
        self, value: SSAValue, stored: SSAValue | None = None, order: Sequence[int] = ()
    ) -> GlobalTensor:
        """Views a tensor with the queries' heads as a matrix, with a row for each in the group."""

        def subscripts(at: Indices) -> Indices:
            row, *column = at
            at = *self.head[:-1], self.query_head(row), row // self.group, *column
            return [at[axis] for axis in order] or at

        columns = memory_of(value).shape[len(self.heads) + 1 :]
        return self.view(stored or value, (self.queries * self.group, *columns), subscripts)

    def _steps(self, q: SSAValue, k: SSAValue, v: SSAValue) -> Steps:
        return Steps(self._by_rows(q), self.by_head(k), self.by_head(v))

    def _of_heads(self, value: SSAValue) -> GlobalTensor:
        """Views a number for each head as one for each row."""
        rows = self.queries * self.group
        return self.view(value, (rows,), lambda at: (*self.head[:-1], self.query_head(at[0])))
