"""Fuses a whole tensor's minimum or maximum (an extreme) into the kernel that computes the tensor.

On a CPU, `decompose` makes the reduction a kernel over the tensor's axes, whose write reduces.
`fuse` inlines into that as into any kernel, or else moves it into its producer. Once `schedule`
knows the tasks, it splits the reduction: each task gets a row of partial results, and a small
kernel after them combines the rows.
"""

from typing import cast

from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.rewriter import Rewriter

from qcc.dialects import graph, tile
from qcc.dialects.builder import named
from qcc.dialects.kernel import MapOp, StoreOp, WriteOp
from qcc.dialects.types import BufferType, TensorType, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.kernel.collapse import collapse_kernel
from qcc.passes.kernel.merging import merge, merge_into_producer
from qcc.symbolic.expr import ZERO, Expr
from qcc.symbolic.functions import EXTREMES
from qcc.symbolic.memory import Memory

_FEWEST = 1024
"""A smaller tensor is reduced in less time than combining partial results would take."""
_SHORTEST_ROW = 32
"""Shorter rows would leave vectors empty, and each might be a task with partial results."""


def decompose(function: FuncOp) -> None:
    """Replaces the graph's whole extremes by kernels."""
    for op in [op for op in function.body.ops if isinstance(op, graph.ReduceAxisOp)]:
        whole = op.kind.data in EXTREMES and memory_of(op.result).elements == 1
        if whole and _has_long_rows(source := _source_before_views(op)):
            kernels.replace(op, _as_kernel(op, source).outputs)


def _source_before_views(op: graph.ReduceAxisOp) -> SSAValue:
    """Returns a reduction's source, looking through views and partial reductions of its kind."""
    source = op.source
    while isinstance(inner := source.owner, graph.ReshapeOp | graph.TransposeOp) or (
        isinstance(inner, graph.ReduceAxisOp) and inner.kind == op.kind and source.has_one_use()
    ):
        source = inner.source
    return source


def _has_long_rows(tensor: SSAValue) -> bool:
    """Whether a tensor is large, with long rows. An input is dense, so it counts as one row."""
    memory = memory_of(tensor)
    sizes = [size for size in memory.shape if size != 1]
    if not sizes or memory.elements.constant in range(_FEWEST):
        return False
    one_row = len(sizes) == 1 or isinstance(tensor, BlockArgument)
    return one_row or (sizes[-1].constant or 0) >= _SHORTEST_ROW


def _as_kernel(op: graph.ReduceAxisOp, source: SSAValue) -> MapOp:
    builder, kind = kernels.before(op), op.kind.data

    def body(at: Indices) -> None:
        value = kernels.read(builder, source, at)
        builder.make(WriteOp, [value], output=0, at=[ZERO], reduce=kind)

    made = kernels.make_map(builder, kind, kernels.axes(source), op.result_types, body)
    named(made.outputs[0], kind)
    kernels.located(made, op)
    return made


def fuse_with_producers(ops: list[MapOp], constant: set[Operation]) -> None:
    """Merges each kernel that only takes extremes into its producer, or else with its siblings."""
    latest: dict[object, MapOp] = {}
    for op in [op for op in ops if op.extremes and op.extremes == op.writes]:
        if not op.contractions and not merge_into_producer(op, constant):
            other = latest.get(key := (op.extents, *(read.source for read in op.reads)))
            latest[key] = (other and merge(other, op)) or op


def split(op: MapOp, rows: Expr, width: int) -> MapOp:
    """Gives a kernel's extremes a row of partial results for each task, and returns the kernel that
    combines them."""
    unit, writes = tile.enclosing_kernel(op) or op, op.extremes
    builder = kernels.before(cast(Operation, unit.next_op))
    types = [TensorType(memory_of(write.tensor)) for write in writes]
    readers = [
        [u for u in write.tensor.uses if not isinstance(u.operation, StoreOp)] for write in writes
    ]
    for write in writes:
        kind = BufferType if op.is_stage else TensorType
        memory = Memory(dtype_of(write.tensor), (rows, Expr.of(width)))
        Rewriter.replace_value_with_new_type(write.tensor, kind(memory))

    def combined(write: WriteOp | StoreOp) -> SSAValue:
        def element(step: Expr) -> SSAValue:
            return kernels.read(builder, write.tensor, [step])

        kind = write.fields()["reduce"]
        return kernels.make_reduction(builder, kind, None, rows * width, element)

    def body(_: Indices) -> None:
        for number, write in enumerate(writes):
            builder.make(WriteOp, [combined(write)], output=number, at=[ZERO])

    made = kernels.make_map(builder, kernels.helper_name(op, "combine"), [], types, body)
    for write, uses, result in zip(writes, readers, made.outputs, strict=True):
        for use in uses:
            use.operation.operands[use.index] = named(result, write.tensor.name_hint)
    return collapse_kernel(made)
