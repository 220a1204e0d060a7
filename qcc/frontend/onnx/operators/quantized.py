"""Quantized: to codes and back, and the operators that ONNX Runtime has on codes."""

import numpy as np

from qcc.frontend.builders import arithmetic, quantization, reductions, views
from qcc.frontend.builders.arithmetic import Operand, apply, call, cast
from qcc.frontend.graph import Node
from qcc.frontend.onnx import codes
from qcc.frontend.onnx.codes import Codes
from qcc.frontend.onnx.model import dtype_of
from qcc.frontend.onnx.operation import Operation, operator
from qcc.frontend.onnx.operators.contractions import parameter
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import F32, FLOATS, NARROW_FLOATS, U8
from qcc.symbolic.expr import ONE, product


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
    if (zero := _parameter(op, 2)) and unsigned[0] != unsigned[2]:
        return call(np.add, zero, 8 * (unsigned[2] - unsigned[0]))
    return _parameter(op, 2) or (-8 if unsigned[0] else 0)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(op: Operation) -> Node:
    saturates = op.attribute("saturate", 1)
    scale, wanted, precision = _parameter(op, 1) or op[1], *(op.attribute(n, 0) for n in _TYPES)
    dtype = op[2].dtype if op.has(2) else dtype_of(wanted) if wanted else U8
    working = dtype_of(precision) if precision else scale.dtype if scale.dtype in FLOATS else F32
    if (
        not precision
        and dtype not in NARROW_FLOATS
        and codes.is_of_codes(op.model, op.proto.input[0])
    ):
        return codes.requantized(op.model, op[0], scale, _parameter(op, 2) or 0, dtype)
    quotient = apply("div", cast(op[0], working), cast(scale, working))
    if dtype in NARROW_FLOATS and not saturates:
        return cast(call(np.add, quotient, cast(_parameter(op, 2) or 0, working)), dtype)
    return quantization.to_codes(quotient, _parameter(op, 2) or 0, dtype)


_TYPES = "output_dtype", "precision"


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(op: Operation) -> Node:
    scale, wanted = _parameter(op, 1) or op[1], op.attribute("output_dtype", 0)
    scale = cast(scale, dtype_of(wanted)) if wanted else scale
    if op.attribute("block_size", 0):
        return quantization.dequantize(op[0], scale, _zero_point(op), None, None)
    return Codes(op[0], scale, _zero_point(op)).dequantized(op.model)


def _can_scale_rows(op: Operation) -> bool:
    """Returns whether the codes are a matmul's left operand, since only that has tokens. Refuses
    the model if a column of scales would then not line up with the rows of the matmul's result."""
    model, (first, scale, zero) = op.model, [*op.proto.output, "", ""][:3]
    matmuls = model.users[first]
    if not any(node.op_type == "MatMulInteger" and node.input[0] == first for node in matmuls):
        return False
    plain = all(
        node.op_type == "MatMulInteger" and node.input[0] == first and zero not in node.input[1::2]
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
    per_token = op.model.per_token and len(op[0].shape) > 1 and _can_scale_rows(op)
    op.model.has_row_scales |= per_token
    return dynamic_codes(op[0], per_token)


def dynamic_codes(x: Node, per_token: bool) -> tuple[Node, Node, Node]:
    """Quantizes to uint8. The range is reduced by rows first, so that a GPU's blocks share that."""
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


def _dequantized(op: Operation, first: int) -> Node:
    """Dequantizes the input that its scale and zero point follow."""
    scale = arithmetic.strong(parameter(op, first + 1))
    return Codes(op[first], scale, parameter(op, first + 2)).dequantized(op.model)


def _requantized(op: Operation, result: Node, scale: int, like: Node) -> Node:
    divisor = arithmetic.strong(parameter(op, scale))
    return codes.requantized(op.model, result, divisor, parameter(op, scale + 1), like.dtype)


_UNARY = "Sigmoid", "LeakyRelu", "GlobalAveragePool", "AveragePool", "ReduceMean", "Softmax"


@operator(*(f"com.microsoft.QLinear{kind}" for kind in _UNARY))
def unary_on_codes(op: Operation) -> Node:
    x, is_last = _dequantized(op, 0), op.attribute("channels_last", 0)
    op.opset = op.attribute("opset", op.opset)
    result = op.run_as(
        op.proto.op_type.removeprefix("QLinear"), views.move_axis(x, -1, 1) if is_last else x
    )
    return _requantized(op, views.move_axis(result, 1, -1) if is_last else result, 3, op[0])


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def binary_on_codes(op: Operation) -> Node:
    result = apply(op.proto.op_type[-3:].lower(), _dequantized(op, 0), _dequantized(op, 3))
    return _requantized(op, result, 6, op[0])


@operator("com.microsoft.QLinearWhere")
def where_on_codes(op: Operation) -> Node:
    return _requantized(
        op, apply("select", op[0], _dequantized(op, 1), _dequantized(op, 4)), 7, op[1]
    )


@operator("com.microsoft.QLinearConcat")
def concat_on_codes(op: Operation) -> Node:
    firsts = range(2, len(op.values), 3)
    return op.run_as("Concat", *(_requantized(op, _dequantized(op, n), 0, op[2]) for n in firsts))


@operator("com.microsoft.QGemm")
def gemm_on_codes(op: Operation) -> Node:
    a, b = (
        views.transpose(op[n]) if op.attribute(flag, 0) else op[n]
        for n, flag in ((0, "transA"), (3, "transB"))
    )
    acc = quantization.matmul(a, b, parameter(op, 2), parameter(op, 5))
    scale = call(
        np.multiply, call(np.multiply, parameter(op, 1), op.attribute("alpha", 1.0)), op[4]
    )
    result = codes.scaled(op.model, apply("add", acc, op[6]) if op.has(6) else acc, scale)
    return _requantized(op, result, 7, op[8]) if op.has(7) else result


def _to_floats(left: Codes, op: Operation, scale: int, zero: int, bias: int) -> Node:
    """Multiplies by input 1, whose scale, zero point and float bias are these inputs."""
    acc = quantization.matmul(left.values, op[1], left.zero, parameter(op, zero))
    both = apply("mul", cast(left.scale, F32), cast(parameter(op, scale), F32))
    result = apply("mul", cast(acc, F32), both)
    return cast(
        apply("add", result, cast(op[bias], F32)) if op.has(bias) else result, op[scale].dtype
    )


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_to_floats(op: Operation) -> Node:
    return _to_floats(
        Codes(op[0], arithmetic.strong(parameter(op, 2)), parameter(op, 4)), op, 3, 5, 6
    )


@operator("com.microsoft.DynamicQuantizeMatMul")
def matmul_quantizing(op: Operation) -> Node:
    per_token = op.model.per_token and min(len(op[0].shape), len(op[1].shape)) > 1
    op.model.has_row_scales |= per_token
    return _to_floats(Codes(*dynamic_codes(op[0], per_token)), op, 2, 3, 4)
