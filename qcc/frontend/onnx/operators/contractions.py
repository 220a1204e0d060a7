"""Contractions: in floats, in integers, and in integers behind dequantized operands."""

import numpy as np

from qcc.frontend.builders import arithmetic, conform, contractions, quantization, views
from qcc.frontend.builders.arithmetic import Operand, apply, call, cast
from qcc.frontend.graph import Node
from qcc.frontend.onnx import codes
from qcc.frontend.onnx.codes import Codes
from qcc.frontend.onnx.operation import Operation, operator
from qcc.frontend.onnx.operators.pointwise import same_dtype
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import F32, FLOATS
from qcc.symbolic.expr import ONE, product

LARGEST_EXACT_K = 2**31 // (383 * 383)
"""Up to this K, no zero points can make an int32 accumulator overflow."""


def _operand_codes(op: Operation, side: int, transposed: bool) -> Codes | None:
    """Returns an operand's codes, if it is dequantized with parameters constant along K."""
    if not (given := codes.of(op.model, op[side])) or given.values.dtype not in codes.NARROW:
        return None
    rank, parts = len(given.values.shape), [given.values, given.scale, given.zero]
    for number, part in enumerate(parts):
        if isinstance(part, Node) and part.shape:
            part = views.expand_dims(part, list(range(rank - len(part.shape))))
            parts[number] = part = (
                views.swap_axes(part, -2, -1) if transposed and rank > 1 else part
            )
            if rank < 2 or (number and part.shape[-1 - side] != 1):
                return None
    return Codes(arithmetic.strong(parts[0]), arithmetic.strong(parts[1]), parts[2])


def _integer_product(
    op: Operation, transposed: tuple[bool, bool], bias: Codes | None
) -> Node | None:
    a, b = (_operand_codes(op, side, flag) for side, flag in enumerate(transposed))
    if not (a and b and a.values.shape) or (a.values.shape[-1].constant or 0) > LARGEST_EXACT_K:
        return None
    acc = quantization.matmul(a.values, b.values, a.zero, b.zero)
    return codes.scaled(op.model, acc, apply("mul", cast(a.scale, F32), cast(b.scale, F32)), bias)


def _accumulator(op: Operation, transposed: tuple[bool, bool] = (False, False)) -> Node:
    """Returns the matmul of the first two inputs, in the accumulator's dtype."""
    if integer := _integer_product(op, transposed, None):
        return integer
    pairs = zip(same_dtype([op[0], op[1]]), transposed, strict=True)
    a, b = (views.swap_axes(x, -2, -1) if flag and x.shape[1:] else x for x, flag in pairs)
    if a.dtype in FLOATS:
        return quantization.matmul(a, b, 0, 0)
    left, right = "...mk" if a.shape[1:] else "k", "...kn" if b.shape[1:] else "k"
    output = "..." + "m" * bool(a.shape[1:]) + "n" * bool(b.shape[1:])
    return contractions.einsum(f"{left},{right}->{output}", [a, b])


def _times(x: Node, coefficient: float) -> Node:
    return x if coefficient == 1 else call(np.multiply, x, coefficient)


def _transposed(op: Operation) -> tuple[bool, bool]:
    return op.attribute("transA", 0), op.attribute("transB", 0)


@operator("MatMul")
def matmul(op: Operation) -> Node:
    return cast(_accumulator(op), op[0].dtype)


@operator("com.microsoft.FusedMatMul")
def scaled_matmul(op: Operation) -> Node:
    flags = (op.attribute(f"transBatch{name}", 0) for name in "AB")
    op = op.with_values({n: views.move_axis(op[n], 0, -2) for n, flag in enumerate(flags) if flag})
    return cast(_times(_accumulator(op, _transposed(op)), op.attribute("alpha", 1)), op[0].dtype)


@operator("Gemm")
def gemm(op: Operation) -> Node:
    if len(op[1].shape) != 2:
        raise InvalidValue("B must be a matrix")
    alpha, beta = op.attribute("alpha", 1), op.attribute("beta", 1)
    bias = codes.of(op.model, op.optional(2)) if alpha == beta == 1 else None
    if bias and (result := _integer_product(op, _transposed(op), bias)):
        return cast(result, op[0].dtype)
    result = _times(_accumulator(op, _transposed(op)), alpha)
    if op.has(2) and beta:
        added = conform.broadcastable(op[2], result.shape)
        result = call(np.add, result, _times(cast(added, result.dtype), beta))
    return cast(result, op[0].dtype)


@operator("Einsum")
def einsum(op: Operation) -> Node:
    operands = same_dtype([conform.with_ones(op[number]) for number in range(len(op.values))])
    return cast(contractions.einsum(op.attribute("equation"), operands), op[0].dtype)


def parameter(op: Operation, number: int) -> Operand:
    """Returns an optional scale or zero point, as a scalar if it is one number."""
    node = op.optional(number)
    return 0 if node is None else views.reshape(node, ()) if node.shape == (ONE,) else node


@operator("MatMulInteger")
def matmul_integer(op: Operation) -> Node:
    source = op.model.producers.get(op.proto.input[0])
    by_rows = op.model.per_token and source and source.op_type == "DynamicQuantizeLinear"
    if by_rows and len(op[1].shape) < 2 <= len(op[0].shape):
        raise InvalidValue("per-token scales need a matrix here, not a vector")
    return quantization.matmul(op[0], op[1], parameter(op, 2), parameter(op, 3))


@operator("QLinearMatMul")
def matmul_requantized(op: Operation) -> Node:
    acc = quantization.matmul(op[0], op[3], parameter(op, 2), parameter(op, 5))
    left, right, result = (arithmetic.strong(parameter(op, number)) for number in (1, 4, 6))
    left = views.expand_dims(left, 1) if len(left.shape) == 1 else left  # one for each row
    if product(result.shape) != 1:
        raise InvalidValue("its result must have one scale")
    scale = cast(apply("div", apply("mul", left, right), result), F32)
    quotient = apply("mul", cast(acc, F32), conform.broadcastable(scale, acc.shape))
    return quantization.to_codes(quotient, parameter(op, 7), op[7].dtype)
