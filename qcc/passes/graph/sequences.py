"""Decomposes the ops whose steps depend on each other into ordered kernels."""

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from qcc.dialects import graph, kernel
from qcc.dialects.builder import Builder
from qcc.dialects.cloner import with_predicates
from qcc.dialects.fields import Scalar
from qcc.dialects.types import SCALARS, BufferType, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices, Name
from qcc.symbolic.dtypes import FLOATS
from qcc.symbolic.expr import ZERO, product
from qcc.symbolic.functions import REDUCTIONS, identity
from qcc.symbolic.indexing import unflatten
from qcc.symbolic.shapes import Shape


def _ordered(
    builder: Builder, label: Name | str, shapes: Sequence[Shape], body: Callable[..., None]
) -> None:
    """Builds an ordered kernel. Each of its three loops runs over a shape, and `body` takes the
    indices into those."""

    def point(at: Indices) -> None:
        body(*map(unflatten, at, shapes))

    loops = list(zip(("i", "step", "j"), map(product, shapes), strict=True))
    kernels.make_map(builder, label, loops, [], point, ordered=True)


def _scan(builder: Builder, op: graph.ScanOp) -> SSAValue:
    return scan_in_order(builder, "scan", op.kind.data, op.source, op.axis.data)


def scan_in_order(
    builder: Builder, name: Name | str, kind: str, source: SSAValue, axis: int
) -> SSAValue:
    memory = memory_of(source)
    result = kernels.allocate(builder, memory, kind)
    # Unlike 0.0, a negative zero leaves every float as it is.
    start = -0.0 if kind == "sum" and memory.dtype in FLOATS else identity(kind, memory.dtype)

    def body(before: Indices, steps: Indices, after: Indices) -> None:
        (step,), fill = steps, Scalar.of(start, memory.dtype)
        fields = with_predicates({"at": (*before, step - 1, *after), "fill": fill}, [step - 1])
        earlier = builder.value(kernel.ReadOp, [result], SCALARS[memory.dtype], **fields)
        at = *before, step, *after
        value = builder.apply(REDUCTIONS[kind], earlier, kernels.read(builder, source, at))
        kernels.store(builder, value, result, at)

    shape = memory.shape
    _ordered(builder, name, (shape[:axis], shape[axis : axis + 1], shape[axis + 1 :]), body)
    return result


def _scatter(builder: Builder, op: graph.ScatterOp) -> SSAValue:
    result = builder.make(kernel.ReuseOp, [op.source], [BufferType(memory_of(op.result))]).result
    outer, indexed, inner = op.shapes
    dtype = dtype_of(op.result)

    def body(before: Indices, step: Indices, after: Indices) -> None:
        index = kernels.read(builder, op.indices, step)
        value = kernels.read(builder, op.value, (*before, *step, *after))
        at, among = (*before, *[ZERO] * len(indexed), *after), (product(indexed), product(inner))
        if op.combine:
            old = builder.value(kernel.ReadOp, [result, index], SCALARS[dtype], at=at, among=among)
            old = builder.cast(old, dtype_of(value))
            value = builder.cast(builder.apply(REDUCTIONS[op.combine.data], old, value), dtype)
        builder.make(kernel.StoreOp, [value, result, index], at=at, among=among)

    def any_point(at: Indices) -> None:
        end = len(at) - len(inner)
        body(at[: len(outer)], at[len(outer) : end], at[end:])

    if op.unordered:  # an ordinary kernel, so the value's producer can fuse with it
        kernels.make_map(builder, "scatter", kernels.axes(op.value), [], any_point)
    else:
        _ordered(builder, "scatter", (outer, memory_of(op.indices).shape, inner), body)
    return result


Sequential = graph.ScanOp | graph.ScatterOp


def decompose(builder: Builder, op: Sequential) -> SSAValue:
    return _scan(builder, op) if isinstance(op, graph.ScanOp) else _scatter(builder, op)
