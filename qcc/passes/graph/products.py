"""Expands each kind of product into the scalar code of one element, around a contraction.

A block-scaled product is a contraction inside a reduction over its groups, and a convolution is one
that is marked as reading `windows`. So later passes see what they are, and need not infer it.
"""

from collections.abc import Callable, Iterable, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import graph, module
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder
from qcc.dialects.composites import ConvOp, EitherOp, ScaledMatmulOp
from qcc.dialects.pointwise import PointwiseOp
from qcc.dialects.types import SCALARS, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices, broadcast_indices
from qcc.symbolic.composites import scaled
from qcc.symbolic.dtypes import F32, FLOATS, I8, NARROW_INTEGERS
from qcc.symbolic.expr import ZERO, Expr, product
from qcc.symbolic.indexing import unflatten
from qcc.targets import Target


def resolve_eithers(program: ModuleOp, target: Target) -> None:
    """Replaces each `qcc.either` by the operand that suits the target."""
    for function in module.bodies(program):
        choices = [op for op in function.body.ops if isinstance(op, EitherOp)]
        for op in choices:
            kernels.replace(op, [op.in_halves if "half_pairs" in target.native else op.in_integers])
        if choices:
            module.remove_unused(function.body.block)


def matmul(builder: Builder, op: Op, at: Indices) -> SSAValue:
    result = _matrix_product(builder, op, at)
    for tensor in op.operands[2:]:
        value = kernels.read(builder, tensor, broadcast_indices(tensor, at))
        result = builder.apply("add", result, builder.cast(value, dtype_of(result)))
    return result


def einsum(builder: Builder, op: graph.EinsumOp, at: Indices) -> SSAValue:
    equation = op.equation
    sizes = equation.sizes([memory_of(value).shape for value in op.inputs])
    summed = [sizes[letter] for letter in equation.summed]

    def subscripts(k: Expr) -> list[Indices]:
        positions = (*at, *unflatten(k, summed))
        index = dict(zip(equation.output + equation.summed, positions, strict=True))
        return [[index[letter] for letter in letters] for letters in equation.inputs]

    if not summed:
        return kernels.read(builder, op.inputs[0], subscripts(ZERO)[0])
    return _contraction(builder, op, product(summed), subscripts)


def convolution(builder: Builder, op: ConvOp, at: Indices) -> SSAValue:
    image, *positions, group, output = at
    groups, k_size, _ = memory_of(op.rhs).shape
    channels = memory_of(op.lhs).shape[-1] // groups

    def subscripts(k: Expr) -> list[Indices]:
        *taps, channel = unflatten(k, [*map(Expr.of, op.taps.data), channels])
        axes = zip(positions, taps, op.steps.data, op.dilations.data, strict=True)
        pixel = [position * step + tap * dilation for position, tap, step, dilation in axes]
        return [[image, *pixel, group * channels + channel], [group, k, output]]

    return _contraction(builder, op, k_size, subscripts)


def scaled_matmul(builder: Builder, op: ScaledMatmulOp, at: Indices) -> SSAValue:
    def term(group: Expr) -> SSAValue:
        place = [*at[:-2], group, *at[-2:]]
        codes = builder.cast(_matrix_product(builder, op, place), F32)
        factors = (kernels.read(builder, f, broadcast_indices(f, place)) for f in op.factors)
        return scaled(codes, op.scaling.data, factors, builder.apply)

    groups = max(memory_of(side).shape[-3].at({}) for side in (op.lhs, op.rhs))
    if groups == 1:
        return term(ZERO)
    return kernels.make_reduction(builder, "sum", "steps", Expr.of(groups), term)


def readers_of_windows(ops: Iterable[Operation]) -> set[Operation]:
    """Returns the products whose left operand is windows that overlap: convolutions, and products
    of a `qcc.sliding`, such as the frames of a signal."""
    found, windows = set[Operation](), set[SSAValue]()
    for op in ops:
        if isinstance(op, ConvOp):
            if any(_overlap(count, Expr.of(taps), step) for count, taps, step, _ in op.axes):
                found.add(op)
        elif isinstance(op, graph.MatmulOp | graph.EinsumOp | ScaledMatmulOp):
            if op.operands[0] in windows:
                found.add(op)
        elif isinstance(op, graph.ViewOp | PointwiseOp):
            if _slides_with_overlap(op) or not windows.isdisjoint(op.operands):
                windows.add(op.result)
    return found


def is_by_vector(op: Operation) -> bool:
    """Whether a float product has an operand that is one vector, and not a matrix that happens to
    have one column."""
    if not isinstance(op, graph.MatmulOp | graph.EinsumOp) or dtype_of(op.result) not in FLOATS:
        return False
    if isinstance(op, graph.EinsumOp):
        left, *others = map(set, op.equation.inputs)
        return any(right <= left or left <= right for right in others)
    *outer, columns = memory_of(op.result).shape
    user = op.result.get_user_of_unique_use()
    if columns != 1 or not isinstance(user, graph.ReshapeOp):
        return False
    return list(memory_of(user.result).shape) in (outer, outer[:-1])


def _slides_with_overlap(op: Operation) -> bool:
    if not isinstance(op, graph.SlidingOp):
        return False
    shape = memory_of(op.result).shape
    return _overlap(shape[op.axis.data], shape[-1], op.step.data)


def _overlap(count: Expr, taps: Expr, step: int) -> bool:
    """Whether windows hold more elements than the part of the axis that they step over."""
    return count != 1 and (taps.constant is None or taps.constant > step)


def _matrix_product(builder: Builder, op: Op, at: Indices) -> SSAValue:
    (*batch, row, column), (lhs, rhs, *_) = at, op.operands

    def subscripts(k: Expr) -> list[Indices]:
        return [
            broadcast_indices(lhs, [*batch, row, k]),
            broadcast_indices(rhs, [*batch, k, column]),
        ]

    return _contraction(builder, op, memory_of(lhs).shape[-1], subscripts)


def _contraction(
    builder: Builder, op: Op, k_size: Expr, subscripts: Callable[[Expr], Sequence[Indices]]
) -> SSAValue:
    if k_size == 0:
        return builder.literal(0, SCALARS[dtype_of(op.results[0])])

    def operand(tensor: SSAValue, at: Indices) -> SSAValue:
        value = kernels.read(builder, tensor, at)
        value = builder.cast(value, I8) if dtype_of(value) in NARROW_INTEGERS else value
        return builder.apply("hf32", value) if "hf32" in op.properties else value

    def operands(k: Expr) -> list[SSAValue]:
        return list(map(operand, op.operands, subscripts(k)))

    return kernels.make_contraction(builder, k_size, operands)
