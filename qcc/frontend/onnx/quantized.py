"""Translates the operators that quantize, dequantize and multiply integers."""

from dataclasses import dataclass

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import arithmetic, conform, quantization, reductions, slicing, views
from qcc.frontend.builders.arithmetic import Operand, apply, call, cast
from qcc.frontend.graph import SMALLEST_MAPPED, Node, constant
from qcc.frontend.onnx.model import dtype_of, nibbles
from qcc.frontend.onnx.operation import Operation, operator
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import F32, FLOATS, I4, I8, U8
from qcc.symbolic.expr import ONE, product

_LARGEST_EXACT_K = 2**31 // (383 * 383)
"""Up to this K, no zero points can make an int32 accumulator overflow."""


def _parameter(op: Operation, number: int) -> Node | None:
    """Returns a scale or a zero point, in a shape that broadcasts against the first input."""
    axis, block, shape = op.attribute("axis", 1), op.attribute("block_size", 0), op[0].shape
    if (node := op.optional(number)) is None or (product(node.shape) == 1 and len(node.shape) < 2):
        return node and views.reshape(node, ())
    axis = views.axis_number(axis, len(shape))
    if block:
        return quantization.repeated(node, repr(op.proto.input[number]), shape, axis, block)
    if node.shape != (shape[axis],):
        raise InvalidValue(f"{op.proto.input[number]!r} must have shape (), or ({shape[axis]},)")
    return views.reshaped(node, (*node.shape, *[ONE] * (len(shape) - 1 - axis)))


def _zero_point(op: Operation) -> Operand:
    unsigned = [op.model.is_unsigned_int4(name) for name in op.proto.input if name]
    if op.has(2) and unsigned[0] != unsigned[2]:
        raise InvalidValue("the codes and the zero point differ in type")
    return _parameter(op, 2) or (-8 if unsigned[0] else 0)


@operator("QuantizeLinear")
def quantize(op: Operation) -> Node:
    op.ignore("saturate")  # it is for 8-bit floats
    scale, wanted, precision = _parameter(op, 1) or op[1], *(op.attribute(n, 0) for n in _TYPES)
    dtype = op[2].dtype if op.has(2) else dtype_of(wanted) if wanted else U8
    working = dtype_of(precision) if precision else scale.dtype if scale.dtype in FLOATS else F32
    quotient = apply("div", cast(op[0], working), cast(scale, working))
    return quantization.to_codes(quotient, _parameter(op, 2) or 0, dtype)


_TYPES = "output_dtype", "precision"


@operator("DequantizeLinear")
def dequantize(op: Operation) -> Node:
    scale, wanted = _parameter(op, 1) or op[1], op.attribute("output_dtype", 0)
    scale = cast(scale, dtype_of(wanted)) if wanted else scale
    return quantization.dequantize(op[0], scale, _zero_point(op), None, None)


def _can_scale_rows(op: Operation) -> bool:
    """Returns whether the codes are a matmul's left operand, since only that has tokens. Refuses
    the model if a column of scales would then not line up with the rows of the matmul's result."""
    model, (codes, scale, zero) = op.model, [*op.proto.output, "", ""][:3]
    matmuls = model.users[codes]
    if not any(node.op_type == "MatMulInteger" and node.input[0] == codes for node in matmuls):
        return False
    plain = all(
        node.op_type == "MatMulInteger" and node.input[0] == codes and zero not in node.input[1::2]
        for node in (*matmuls, *(model.users[zero] if zero else ()))
    )
    accumulators = [node.output[0] for node in matmuls] if plain else []
    for name in accumulators:  # the list grows during the loop
        accumulators += [
            node.output[0] for node in model.users[name] if node.op_type in ("Cast", "Mul")
        ]

    def scales_accumulator(name: str) -> bool:
        return all(
            node.op_type == "Mul"
            and (any(n in accumulators for n in node.input) or scales_accumulator(node.output[0]))
            for node in model.users[name]
        )

    if not plain or (scale and not scales_accumulator(scale)):
        raise InvalidValue(
            "per-token scales need codes that go only into products, and a scale "
            "that multiplies those before anything else is done to them"
        )
    return True


@operator("DynamicQuantizeLinear")
def quantize_dynamically(op: Operation) -> tuple[Node, ...]:
    """Quantizes to uint8. The range is reduced by rows first, so that a GPU's blocks share that."""
    x = op[0]
    per_token = op.model.per_token and len(x.shape) > 1 and _can_scale_rows(op)
    ends = [x, x]
    for axis in ([-1] if x.shape[1:] else []) + ([] if per_token else [None]):
        pairs = zip(("min", "max"), ends, strict=True)
        ends = [reductions.reduce(kind, end, axis, axis == -1, empty=1) for kind, end in pairs]
    low, high = call(np.minimum, ends[0], 0), call(np.maximum, ends[1], 0)
    scale = arithmetic.where(
        apply("eq", low, high), 1.0, call(np.divide, apply("sub", high, low), 255)
    )
    zero = cast(apply("round", apply("div", apply("neg", low), scale)), U8)
    return quantization.to_codes(apply("div", x, scale), zero, U8), scale, zero


def _optional_parameter(op: Operation, number: int) -> Operand:
    node = op.optional(number)
    return 0 if node is None else views.reshape(node, ()) if node.shape == (ONE,) else node


@operator("MatMulInteger")
def matmul_integer(op: Operation) -> Node:
    source = op.model.producers.get(op.proto.input[0])
    by_rows = op.model.per_token and source and source.op_type == "DynamicQuantizeLinear"
    if by_rows and len(op[1].shape) < 2 <= len(op[0].shape):
        raise InvalidValue("per-token scales need a matrix here, not a vector")
    return quantization.matmul(op[0], op[1], _optional_parameter(op, 2), _optional_parameter(op, 3))


@operator("QLinearMatMul")
def matmul_requantized(op: Operation) -> Node:
    accumulator = quantization.matmul(
        op[0], op[3], _optional_parameter(op, 2), _optional_parameter(op, 5)
    )
    left, right, result = (
        arithmetic.strong(_optional_parameter(op, number)) for number in (1, 4, 6)
    )
    left = views.expand_dims(left, 1) if len(left.shape) == 1 else left  # one for each row
    if product(result.shape) != 1:
        raise InvalidValue("its result must have one scale")
    scale = cast(apply("div", apply("mul", left, right), result), F32)
    scale = conform.broadcastable(scale, accumulator.shape)
    return quantization.to_codes(
        apply("mul", cast(accumulator, F32), scale), _optional_parameter(op, 7), op[7].dtype
    )


@dataclass(frozen=True)
class _Codes:
    values: Node
    scale: Node
    zero: Operand


def _codes(op: Operation, side: int, transposed: bool) -> _Codes | None:
    """Returns an operand's codes, if it is dequantized with parameters constant along K."""
    producer = op.model.producers.get(op.proto.input[side])
    if producer is None or producer.op_type != "DequantizeLinear":
        return None
    source = Operation(op.model, producer)
    if source.attribute("block_size", 0) or source[0].dtype not in (I4, I8, U8):
        return None
    rank, parts = len(source[0].shape), [source[0], _parameter(source, 1), _zero_point(source)]
    for number, part in enumerate(parts):
        if isinstance(part, Node) and part.shape:
            part = views.expand_dims(part, list(range(rank - len(part.shape))))
            parts[number] = part = (
                views.swap_axes(part, -2, -1) if transposed and rank > 1 else part
            )
            if rank < 2 or (number and part.shape[-1 - side] != 1):
                return None
    values, scale, zero = parts
    return _Codes(arithmetic.strong(values or 0), arithmetic.strong(scale or 0), zero or 0)


def integer_matmul(op: Operation, transposed: tuple[bool, bool]) -> Node | None:
    """Returns the matmul of two dequantized tensors as a scaled matmul of their codes, or None."""
    a, b = (_codes(op, side, flag) for side, flag in enumerate(transposed))
    if (
        not a
        or not b
        or not a.values.shape
        or (a.values.shape[-1].constant or 0) > _LARGEST_EXACT_K
    ):
        return None
    accumulator = quantization.matmul(a.values, b.values, a.zero, b.zero)
    return apply(
        "mul", cast(accumulator, F32), apply("mul", cast(a.scale, F32), cast(b.scale, F32))
    )


def _unpacked(op: Operation, number: int, rows: int, columns: int) -> Node:
    """Unpacks an input's unsigned codes, makes them signed by subtracting half of their range, and
    transposes them. A large input is left to the passes, which need no unpacked copy of it."""
    words, is_large = (
        views.reshape(op[number], (rows, -1)),
        op.known(number).size >= SMALLEST_MAPPED,
    )
    if op.attribute("bits", 4) == 8:
        codes = cast(apply("xor", words, cast(128, U8)), I8)
    else:
        codes = views.reshape(nibbles(words, unsigned=True), (rows, -1))
    codes = views.transpose(slicing.index(codes, (slice(None), slice(columns))))
    return codes if is_large else constant(eager.compute(codes))


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(op: Operation) -> Node:
    op.ignore("accuracy_level")  # it permits quantizing the activations, and never demands it
    (k, n, block), bits = map(op.attribute, ("K", "N", "block_size")), op.attribute("bits", 4)
    if bits not in (4, 8) or op.has(4) or op.known(1).dtype != U8:
        raise InvalidValue("it must have 4 or 8 bits in bytes, and no g_idx")
    groups, wide = -(-k // block), F32

    def per_group(node: Node) -> Node:
        return views.transpose(views.reshape(node, (n, groups)))

    codes = _unpacked(op, 1, n, k)
    scale, zero = cast(per_group(op[2]), wide), op.optional(3)
    if zero is None or zero.dtype == U8:
        points = zero and _unpacked(op, 3, n, groups)
        weights = quantization.dequantize(codes, scale, points or 0, 0, block)
    else:
        offsets = call(np.subtract, cast(per_group(zero), wide), 2 ** (bits - 1))
        offsets, scale = (
            quantization.repeated(p, "a scale", codes.shape, 0, block) for p in (offsets, scale)
        )
        weights = apply("mul", apply("sub", cast(codes, wide, lazily=True), offsets), scale)
    result = quantization.matmul(op[0], weights, 0, 0)
    return cast(apply("add", result, cast(op[5], wide)) if op.has(5) else result, op[0].dtype)
