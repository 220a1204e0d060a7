"""The largest or least element of a whole tensor, found by the kernel that computes the tensor.

On a CPU, `decompose` makes it a kernel over the tensor's axes, whose write reduces. `fuse` inlines
into that as into any kernel, or else moves it into its producer. `schedule` then knows the tasks:
each gets a row of partial results, and a small kernel after them folds the rows.
"""

from typing import cast

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from qcc.core.expr import ZERO, Expr
from qcc.core.functions import EXTREMES
from qcc.core.memory import GLOBAL, Memory
from qcc.dialects import graph, tile
from qcc.dialects.builder import named
from qcc.dialects.cloner import Cloner
from qcc.dialects.kernel import MapOp, ReadOp, StoreOp, WriteOp
from qcc.dialects.types import BufferType, TensorType, dtype_of, memory_of
from qcc.passes import kernels
from qcc.passes.collapse import collapse_kernel
from qcc.passes.kernels import Indices
from qcc.passes.merging import is_movable, merge

_FEWEST = 1024
"""Fewer elements are swept faster than partial results are folded."""


def swept(op: Operation) -> SSAValue | None:
    """The tensor that an op takes a whole extreme of, before any rearranging or partial extreme."""
    if not isinstance(op, graph.ReduceAxisOp) or op.kind.data not in EXTREMES:
        return None
    source = op.source
    while isinstance(inner := source.owner, graph.ReshapeOp | graph.TransposeOp) or (
        isinstance(inner, graph.ReduceAxisOp) and inner.kind == op.kind and source.has_one_use()
    ):
        source = inner.source
    count, whole = memory_of(source).elements.constant, memory_of(op.result).elements == 1
    many = count is None or count >= _FEWEST
    return source if whole and many and memory_of(source).location == GLOBAL else None


def as_kernel(op: graph.ReduceAxisOp, source: SSAValue) -> SSAValue:
    builder, kind = kernels.before(op), op.kind.data

    def body(at: Indices) -> None:
        value = kernels.read(builder, source, at)
        builder.make(WriteOp, [value], output=0, at=[ZERO], reduce=kind)

    return kernels.make_map(builder, kind, kernels.axes(source), op.result_types, body).outputs[0]


def ride(ops: list[MapOp], constant: set[Operation]) -> None:
    """A kernel that only takes extremes joins its producer, or else its siblings."""
    latest: dict[object, MapOp] = {}
    for op in [op for op in ops if op.extremes and op.extremes == op.writes]:
        if not op.contractions and not _join_producer(op, constant):
            other = latest.get(key := (op.extents, *(read.source for read in op.reads)))
            latest[key] = (other and merge(other, op)) or op


def _join_producer(op: MapOp, constant: set[Operation]) -> bool:
    """The one that runs last, if each of its elements is read at one point."""
    sources = {read.source.owner for read in op.reads} - constant
    host = op.prev_op
    while host is not None and host not in sources and not isinstance(host, tile.ParallelOp):
        host = host.prev_op
    if not isinstance(host, MapOp) or not is_movable(host) or _reads_buffers(op):
        return False
    reads = [read for read in op.reads if read.source.owner is host]
    written = {write.tensor: write for write in host.writes}
    places = {written[read.source].exprs("at") for read in reads}
    if len(places) > 1 or not all(
        _reads_own_element(op, r) and not written[r.source].reduce for r in reads
    ):
        return False
    if len(place := places.pop()) != len(op.loops):
        return False
    builder = kernels.before(host)

    def body(at: Indices) -> None:
        first = Cloner(builder, dict(zip(host.block.args, at, strict=True)))
        first.run(host.block.ops)
        moved = dict(zip(host.loops, at, strict=True))
        second = Cloner(
            builder, {a: i.substitute(moved) for a, i in zip(op.block.args, place, strict=True)}
        )
        second.values = {r.result: first.value(written[r.source].value) for r in reads}
        second.run(inner for inner in op.block.ops if inner.results and inner not in reads)
        for write in op.writes:
            fields = second.fields(write)
            second.copy(write, fields | {"output": fields["output"] + len(host.outputs)})

    types = (*host.result_types, *op.result_types)
    joined = kernels.make_map(builder, host.label.data, kernels.loops_of(host), types, body)
    joined.attributes.update(host.attributes)
    kernels.replace(op, joined.outputs[len(host.outputs) :])
    kernels.replace(host, joined.outputs[: len(host.outputs)])
    return True


def _reads_buffers(op: MapOp) -> bool:
    """Their stores may come after the producer."""
    return any(not isinstance(read.source.type, TensorType) for read in op.reads)


def _reads_own_element(op: MapOp, read: ReadOp) -> bool:
    loops = tuple(Expr.of(0 if var.extent == 1 else var) for var in op.loops)
    whole = memory_of(read.source).shape == op.extents.data and read.exprs("at") == loops
    return whole and read.is_plain and read.parent is op.block


def split(op: MapOp, rows: Expr, width: int) -> MapOp:
    """Makes room for partial results, and returns the kernel that folds them."""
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

    def body(_: Indices) -> None:
        for number, write in enumerate(writes):
            value = kernels.make_reduction(
                builder, write.fields()["reduce"], None, rows * width,
                lambda step, write=write: kernels.read(builder, write.tensor, [step]),
            )  # fmt: skip
            builder.make(WriteOp, [value], output=number, at=[ZERO])

    fold = kernels.make_map(builder, kernels.label(op, kernels.FOLD), [], types, body)
    for write, uses, result in zip(writes, readers, fold.outputs, strict=True):
        for use in uses:
            use.operation.operands[use.index] = named(result, write.tensor.name_hint)
    return collapse_kernel(fold)
