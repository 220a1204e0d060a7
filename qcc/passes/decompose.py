"""Turns each graph op into a kernel of its own, and refuses sums that could overflow."""

from typing import cast

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.core.dtypes import FLOATS, I4, I8, I32, I64, integer_range
from qcc.core.errors import InvalidValue
from qcc.core.expr import ZERO, Expr
from qcc.core.functions import identity
from qcc.core.indexing import flatten, unflatten
from qcc.core.shapes import Slice
from qcc.dialects import graph, module
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder, named
from qcc.dialects.pointwise import PointwiseOp
from qcc.dialects.types import SCALARS, dtype_of, memory_of
from qcc.dialects.verify import place
from qcc.passes import kernels
from qcc.passes.kernels import Indices
from qcc.passes.settings import Settings


def decompose(program: ModuleOp, settings: Settings) -> None:
    block = module.entry(program).body.block
    module.remove_unused(block)
    for op in list(block.ops):
        if isinstance(op, graph.MatmulOp) and dtype_of(op.result) == I32:
            _require_exact_sum(program, op, settings)
        elif isinstance(op, graph.SliceOp):
            _require_in_range(op)
        elif isinstance(op, graph.ReduceAxisOp) and op.kind.data != "sum" and not op.empty:
            size = memory_of(op.source).shape[op.axis.data]
            _require(op, size - 1, f"the {op.kind.data} of no elements has no value")
    for op in list(block.ops):
        if isinstance(op, PointwiseOp | graph.MatmulOp | graph.ReduceAxisOp | graph.ViewOp):
            kernels.replace(op, [_as_kernel(op)])
        elif isinstance(op, func.ReturnOp):
            # With a copy for each result, no other kernel's place in memory is fixed.
            op.operands = [_copy(op, value) for value in op.operands]
    module.remove_unused(block)


def _loops(value: SSAValue) -> list[tuple[str, Expr]]:
    return list(zip("ijlnopqrstuvwxyzabcdefghIJLNOPQR", memory_of(value).shape, strict=False))


def _copy(op: Operation, value: SSAValue) -> SSAValue:
    builder = kernels.before(op)
    copy = kernels.make_tensor(
        builder, "result", _loops(value), lambda at: kernels.read(builder, value, at)
    )
    return named(copy, "out")


def _as_kernel(op: Op) -> SSAValue:
    builder, result = kernels.before(op), op.results[0]

    def element(at: Indices) -> SSAValue:
        if isinstance(op, graph.MatmulOp):
            return _product(builder, op, at)
        if isinstance(op, graph.ReduceAxisOp):
            return _reduction(builder, op, at)
        if isinstance(op, graph.ViewOp):
            return kernels.read(builder, op.source, _viewed(op, at))
        inputs = [kernels.read(builder, value, _broadcast(value, at)) for value in op.operands]
        return named(builder.value(type(op), inputs, SCALARS[dtype_of(result)]), result.name_hint)

    return kernels.make_tensor(builder, op.name.removeprefix("qcc."), _loops(result), element)


def _broadcast(tensor: SSAValue, at: Indices) -> Indices:
    shape = memory_of(tensor).shape
    pairs = zip(shape, at[len(at) - len(shape) :], strict=True)
    return [ZERO if size == 1 else index for size, index in pairs]


def _product(builder: Builder, op: graph.MatmulOp, at: Indices) -> SSAValue:
    *batch, row, column = at
    depth = memory_of(op.lhs).shape[-1]
    if depth == 0:
        return builder.literal(0, SCALARS[dtype_of(op.result)])

    def factors(k: Expr) -> list[SSAValue]:
        sides = (op.lhs, [*batch, row, k]), (op.rhs, [*batch, k, column])
        values = [kernels.read(builder, side, _broadcast(side, at)) for side, at in sides]
        return [builder.cast(value, I8) if dtype_of(value) == I4 else value for value in values]

    return kernels.make_contraction(builder, depth, factors)


def _reduction(builder: Builder, op: graph.ReduceAxisOp, at: Indices) -> SSAValue:
    axis = op.axis.data
    count = memory_of(op.source).shape[axis]

    def element(step: Expr) -> SSAValue:
        return kernels.read(builder, op.source, [*at[:axis], step, *at[axis:]])

    kind, dtype = op.kind.data, dtype_of(op.result)
    if count == 0:
        return builder.literal(identity(kind, dtype), SCALARS[dtype])
    if count == 1:
        return element(ZERO)
    order = "lanes" if axis == len(at) else "steps"
    rounds = kind == "sum" and dtype in FLOATS
    return kernels.make_reduction(builder, kind, order if rounds else None, count, element)


def _viewed(op: graph.ViewOp, at: Indices) -> Indices:
    """Where in the source an element of the view is."""
    source = memory_of(op.source).shape
    if isinstance(op, graph.TransposeOp):
        return [at[op.order.data.index(axis)] for axis in range(len(source))]
    if isinstance(op, graph.ReshapeOp):
        return unflatten(flatten(at, memory_of(op.result).shape), source)
    if isinstance(op, graph.SliceOp):
        kept = iter(at)
        return [
            item.resolve(size)[0] + next(kept) * item.step
            if isinstance(item, Slice)
            else size * (item < 0) + item
            for item, size in zip(op.subscripts.data, source, strict=True)
        ]
    return _broadcast(op.source, at)


def _require(op: Op, margin: Expr, message: str) -> None:
    if margin.constant is None:
        kernels.before(op).make(graph.RequireOp, margin=[margin], message=message)
    elif margin.constant < 0:
        raise InvalidValue(f"{place(op)}{message}")


def _require_in_range(op: graph.SliceOp) -> None:
    for item, size in zip(op.subscripts.data, memory_of(op.source).shape, strict=True):
        if isinstance(item, int):
            needed = item + 1 if item >= 0 else -item
            _require(op, size - needed, f"index {item} needs an axis of size {needed} or more")


def _require_exact_sum(program: ModuleOp, op: graph.MatmulOp, settings: Settings) -> None:
    points = op.fields().get("zero_points", (0, 0, 0, 0))
    offsets, ranges = (
        (points[:2], points[2:]),
        [integer_range(dtype_of(side)) for side in op.operands],
    )
    ranges = [
        (min(r[0] - z[1], 0), max(r[1] - z[0], 0)) for r, z in zip(ranges, offsets, strict=True)
    ]
    products = [a * b for a in ranges[0] for b in ranges[1]]
    low, high = integer_range(I32)
    limit = min(high // max(*products, 1), low // min(*products, -1))
    depth = memory_of(op.lhs).shape[-1]
    if depth.constant is not None and depth.constant > limit:
        known = kernels.constants(program)
        for side, axis in ((1, -2), (0, -1)):
            if (source := op.operands[side].owner) in known:
                values, other = (
                    settings.fold(cast(Operation, source))[0].astype(I32),
                    ranges[1 - side],
                )
                up = np.maximum(values - offsets[side][0], 0).sum(axis, I64)
                down = np.minimum(values - offsets[side][1], 0).sum(axis, I64)
                largest, smallest = (up * a + down * b for a, b in (other[::-1], other))
                if np.all(largest <= high) and np.all(smallest >= low):
                    return
    types = " by ".join(str(dtype_of(side)) for side in op.operands)
    types += " with these zero points" * any(points)
    message = f"a matmul of {types} could overflow int32 unless its inner size ({depth}) is"
    _require(op, limit - depth, f"{message} at most {limit}")
