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
from qcc.passes.graph.rank_sort import RankSort
from qcc.passes.graph.sort_buffers import BufferedSort
from qcc.symbolic.dtypes import FLOATS, I32, I64
from qcc.symbolic.expr import ONE, ZERO, Expr, minimum, product, total
from qcc.symbolic.functions import REDUCTIONS, identity
from qcc.symbolic.indexing import unflatten
from qcc.symbolic.memory import Memory
from qcc.symbolic.shapes import Shape
from qcc.targets import Target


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


class _MergeSort(BufferedSort):
    """A bottom-up merge sort of each row, with no branches. Pass p merges neighbouring runs of 2^p
    elements, from one half of a double buffer into the other. Each step places one element, and
    keeps its position in the left run, from which that in the right run follows."""

    def __init__(self, builder: Builder, source: SSAValue):
        super().__init__(builder, source)
        self.cursors = kernels.allocate(builder, Memory(I64, (self.rows,)), "cursors")

    def build(self) -> SSAValue:
        # Sizes have no logarithm, so this counts the powers below the length.
        if self.length.constant is None:
            passes = 2 * total(minimum(self.length // (4**p + 1), 1) for p in range(16))
        else:
            passes = Expr.of(max(self.length.constant - 1, 0).bit_length())
        kernels.make_map(self.builder, "sort", kernels.axes(self.source), [], self._start)
        _ordered(self.builder, "sort", ((self.rows,), (passes, self.length), ()), self._merge)
        return self._order(passes % 2)

    def _start(self, at: Indices) -> None:
        builder, place = self.builder, (ZERO, self._row(at), at[-1])
        kernels.store(builder, kernels.read(builder, self.source, at), self.keys, place)
        kernels.store(builder, builder.cast(self._number(at[-1]), I32), self.places, place)

    def _merge(self, rows: Indices, step: Indices, _: Indices) -> None:
        builder, apply, (row,), (number, position) = self.builder, self.builder.apply, rows, step

        def gather(buffer: SSAValue, index: SSAValue) -> SSAValue:
            fields = {"at": (number % 2, row, ZERO), "among": (self.length, ONE)}
            type_ = SCALARS[dtype_of(buffer)]
            return builder.value(kernel.ReadOp, [buffer, index], type_, **fields)

        here, length = self._number(position), self._number(self.length)
        width = apply("shl", self._number(ONE), self._number(number))
        start = apply("and", here, apply("neg", apply("add", width, width)))
        middle = apply("minimum", apply("add", start, width), length)
        end = apply("minimum", apply("add", middle, width), length)
        fields = with_predicates({"at": (row,), "fill": Scalar.of(0, I64)}, [position - 1])
        kept = builder.value(kernel.ReadOp, [self.cursors], SCALARS[I64], **fields)
        left = apply("select", apply("eq", here, start), start, kept)
        right = apply("sub", apply("add", here, middle), left)
        keys = gather(self.keys, left), gather(self.keys, right)
        precedes = apply("or", apply("le", end, right), apply("le", *keys))
        takes_left = apply("and", apply("lt", left, middle), precedes)

        place = gather(self.places, apply("select", takes_left, left, right))
        at = (number + 1) % 2, row, position
        kernels.store(builder, apply("select", takes_left, *keys), self.keys, at)
        kernels.store(builder, place, self.places, at)
        kernels.store(
            builder, apply("add", left, builder.cast(takes_left, I64)), self.cursors, rows
        )


Sequential = graph.ScanOp | graph.ScatterOp | graph.ArgsortOp


def decompose(builder: Builder, op: Sequential, target: Target) -> SSAValue:
    if isinstance(op, graph.ArgsortOp):
        return (RankSort if target.is_gpu else _MergeSort)(builder, op.source).build()
    return _scan(builder, op) if isinstance(op, graph.ScanOp) else _scatter(builder, op)
