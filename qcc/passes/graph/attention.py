"""Schedules `qcc.attention`, and runs the kernels of `library/attention.py` on each head.

- For many queries, a task has a block of them, from all the heads that share a key head. Its tiles
  are column-major: queries lie along the vectors, so keys and values are read in place, and the
  softmax needs no reduction across lanes.
- For a few queries, each block of keys is a task, and a second kernel merges their results.
- On a GPU, a few queries take one launch. With 16-bit operands the tiles are row-major, and `tile`
  keeps them in the tensor cores' registers.
"""

import contextvars
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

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
from qcc.passes.settings import Settings
from qcc.support.errors import InvalidSchedule
from qcc.symbolic.dtypes import BOOL, F32, I32
from qcc.symbolic.expr import ZERO, Expr, Var, ceildiv, maximum, minimum, product
from qcc.symbolic.indexing import unflatten
from qcc.symbolic.memory import Memory
from qcc.symbolic.schedule import ATTENTION, EVERY_KERNEL, SPLIT_SUFFIX, Options
from qcc.targets import Target

_FEW = 4
"""Up to this many queries of one key head would leave the lanes of a vector mostly empty."""
_FEW_ON_GPU, _MOST_PARTS = 8, 32
_TASKS_EACH = 4
"""So many warps on each of a GPU's processors keep its memory busy."""


def decompose(builder: Builder, op: graph.AttentionOp, label: str, settings: Settings) -> SSAValue:
    memory, order = memory_of(op.result), _order_in_memory(op, settings.target)
    shape = tuple(memory.shape[axis] for axis in order)
    result = kernels.allocate(builder, replace(memory, shape=shape), "attention")
    if memory.elements != 0:
        _build_tasks(_Tasks(builder, op, result, order, settings), op, label, settings.target)
    if order == sorted(order):
        return result

    def element(at: Indices) -> SSAValue:
        return kernels.read(builder, result, [at[axis] for axis in order])

    return kernels.make_tensor(builder, "attention", kernels.axes(op.result), element)


def _order_in_memory(op: graph.AttentionOp, target: Target) -> list[int]:
    """Where the heads are joined next, a GPU stores them so, and its product then copies whole
    rows."""
    user, axes = op.result.get_user_of_unique_use(), list(range(len(memory_of(op.q).shape)))
    is_moved = isinstance(user, graph.TransposeOp) and user.order.data[-1] == axes[-1]
    return list(cast(graph.TransposeOp, user).order.data) if target.is_gpu and is_moved else axes


def _build_tasks(tasks: "_Tasks", op: graph.AttentionOp, label: str, target: Target) -> None:
    queries, length = memory_of(op.q).shape[-2], memory_of(op.k).shape[-2]
    device = target.device
    most = _FEW_ON_GPU if device else max(1, _FEW // op.group)
    is_few = minimum(maximum(most + 1 - queries, 0), 1)
    if (length == queries and queries.variables) or op.steps:  # as few keys, or a known count
        is_few = ZERO
    if is_few != 0 and device:
        tasks.few_queries_at_once(label, is_few, device.processors)
    elif is_few != 0:
        tasks.few_queries(label, queries * is_few)
    if is_few != 1:
        tasks.many_queries(label, 1 - is_few)


def _is_for_tensor_cores(op: graph.AttentionOp, target: Target) -> bool:
    (dtype, *others), depths = set(map(dtype_of, (op.q, op.k, op.v))), _depths(op)
    return target.is_gpu and dtype.itemsize == 2 and not others and min(depths) > 1


def _depths(op: graph.AttentionOp) -> list[int]:
    return [memory_of(value).shape[-1].at({}) for value in (op.k, op.v)]


def _options(op: graph.AttentionOp, settings: Settings) -> Options:
    """The block is how many rows a task takes, and how many keys a step does."""
    given, depths = dict[str, Any](), _depths(op)
    with suppress(InvalidSchedule):  # `schedule` refuses it, with every other illegal entry
        given = settings.schedule.attention_options()
    atom = _wgmma(op, given.get("atom"), settings)
    if settings.target.local_memory.cached:
        block = 64, 128
    elif not _is_for_tensor_cores(op, settings.target):
        block = 32 if sum(depths) <= 256 else 16, 32
    elif atom:
        block = 128, 128 if max(depths) <= 128 else 64
    else:
        block = 128 if max(depths) <= 128 else 64, 64 if max(depths) <= 64 else 32
    block = given.get("block", block)
    return Options(block, block, atom)


def _wgmma(op: graph.AttentionOp, asked: str | None, settings: Settings) -> str | None:
    """Returns the wgmma that a schedule names for attention, or for every product if it fits."""
    name = asked or settings.schedule.options(EVERY_KERNEL, "wide", starred=False).get("atom")
    atoms = (atom for atom in settings.target.atoms if atom.reads_in_place)
    fitting = [atom.name for atom in atoms if atom.dtypes[0] == dtype_of(op.q)]
    fitting *= _is_for_tensor_cores(op, settings.target)
    if asked and asked not in fitting:
        options = (
            f"one of {', '.join(fitting)}" if fitting else "a wgmma, for 16-bit operands on sm_90a"
        )
        raise InvalidSchedule.of(ATTENTION, f"schedule of {ATTENTION}: its atom is {options}")
    return name if name in fitting else None


class _Tasks:
    """Builds tasks, each of which sees the tensors of one batch and key head."""

    def __init__(
        self,
        builder: Builder,
        op: graph.AttentionOp,
        result: SSAValue,
        order: Sequence[int],
        settings: Settings,
    ):
        """`result` has its axes in this `order`."""
        self.builder, self.group, self.options = builder, op.group, _options(op, settings)
        *self.heads, self.length, _ = memory_of(op.k).shape
        self.head: Indices = ()
        """The batch and key head of the task that is being built."""
        self.tensors: dict[Node, tuple[SSAValue, Callable[[Indices], Indices]]] = {}
        self.is_cached, self.block = settings.target.local_memory.cached, self.options.block
        on_tensor_cores = _is_for_tensor_cores(op, settings.target)
        skew = 16 if self.is_cached else 0 if on_tensor_cores else 8
        self.layout = TileLayout(skew, longest=max(self.block))
        self.attention = Attention(
            q=self._by_rows(op.q),
            k=self._by_head(op.k),
            v=self._by_head(op.v),
            out=self._by_rows(op.result, result, order),
            scale=self._scalar(op.scale),
            cap=self._scalar(op.cap) if op.cap else None,
            sinks=self._of_heads(op.sinks, memory_of(op.q).shape[-2]) if op.sinks else None,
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
            on_tensor_cores=on_tensor_cores,
            steps=self._steps(*op.steps) if op.steps else None,
            hf32=op.hf32 is not None,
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

    def _by_rows(
        self, value: SSAValue, stored: SSAValue | None = None, order: Sequence[int] = ()
    ) -> GlobalTensor:
        """Views a tensor with the queries' heads as a matrix, with a row for each in the group."""
        *_, queries, columns = memory_of(value).shape

        def subscripts(at: Indices) -> Indices:
            (*batch, head), (row, column) = self.head, at
            at = *batch, head * self.group + row % self.group, row // self.group, column
            return [at[axis] for axis in order] or at

        return self._view(stored or value, (queries * self.group, columns), subscripts)

    def _steps(self, q: SSAValue, k: SSAValue, v: SSAValue) -> Steps:
        def subscripts(at: Indices) -> Indices:
            (*batch, head), (row,) = self.head, at
            return *batch, head * self.group + row % self.group, row // self.group

        rows = memory_of(q).shape[-1] * self.group
        return Steps(self._view(q, (rows,), subscripts), self._by_head(k), self._by_head(v))

    def _of_heads(self, value: SSAValue, queries: Expr) -> GlobalTensor:
        """Views a number for each head as one for each row."""

        def subscripts(at: Indices) -> Indices:
            return *self.head[:-1], self.head[-1] * self.group + at[0] % self.group

        return self._view(value, (queries * self.group,), subscripts)

    def many_queries(self, label: str, is_used: Expr) -> None:
        blocks = ceildiv(self.attention.q.node.shape[0], self.block[0]) * is_used
        layout = replace(self.layout, widens_operands=self.is_cached)
        layout = replace(layout, column_major=not self.attention.on_tensor_cores)
        self._task(label, self.attention.prefill, [blocks], layout, self.options)

    def few_queries_at_once(self, label: str, is_used: Expr, processors: int) -> None:
        """The grid and the buffers do not depend on the count of keys, so one CUDA graph serves a
        cache as it grows."""
        rows, depth = self.attention.q.node.shape[0], self.attention.v.node.shape[1].at({})
        height, keys = block = 16, 32 if depth <= 128 else 16
        attention = replace(self.attention, block_rows=height, block_keys=keys)
        blocks, wanted = ceildiv(rows, height) * is_used, _TASKS_EACH * processors
        parts = min(math.ceil(wanted / estimate(product(self.heads), 1)), _MOST_PARTS)
        parts = min(parts, math.ceil(estimate(self.length, 2**20) / (FEWEST_STEPS * keys)) or 1)
        partials = self._partials((blocks, Expr.of(parts), Expr.of(height)))
        memory = BufferType(Memory(I32, (*self.heads, blocks)))
        counters = self._by_head(self.builder.make(tile.AllocOp, [], [memory], zeroed=True).result)

        def arrive(tasks: Any) -> Any:
            is_last, number = Var("block", MAX_AXES, Expr.of(2)), as_expr(block_idx(1))
            fields = {"at": (number,), "tasks": as_expr(tasks), "is_last": is_last}
            Node(ARRIVE, (counters.node,), BOOL, (), fields, location="UB")
            return shown(Expr.of(is_last))

        kernel = partial(attention.split_and_merge, partials, arrive)
        layout = replace(self.layout, longest=max(parts, height, keys))
        options = Options(block, block)
        self._task(label + SPLIT_SUFFIX, kernel, [Expr.of(parts), blocks], layout, options)

    def _partials(self, shape: Sequence[Expr]) -> Partial:
        shapes = shape, shape, (*shape, self.attention.v.node.shape[1])
        buffers = (
            kernels.allocate(self.builder, Memory(F32, (*self.heads, *sizes)), name)
            for name, sizes in zip(Partial._fields, shapes, strict=True)
        )
        return Partial(*map(self._by_head, buffers))

    def few_queries(self, label: str, queries: Expr) -> None:
        attention = self.attention
        first = as_expr(attention.first_block(0))
        blocks = maximum(ceildiv(self.length, self.block[1]) - first, 0)
        partials = self._partials((queries, blocks, Expr.of(self.group)))
        shared = self.layout, self.options
        split = partial(attention.split, partials)
        if blocks != 0:
            self._task(label + SPLIT_SUFFIX, split, [queries, blocks], *shared)
        self._task(f"{label}_merge", partial(attention.merge, partials), [queries], *shared)

    def _task(
        self,
        label: str,
        kernel: Callable[[], None],
        grid: Sequence[Expr],
        layout: TileLayout,
        options: Options,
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
        fields["schedule"] = (("wide", options),)
        fields["in_registers"] = self.attention.on_tensor_cores or None
        self.builder.make(tile.ParallelOp, [], [], body, **fields)
