"""Block-quantized weights: ONNX Runtime's product and lookup."""

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import layers, quantization, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast
from qcc.frontend.builders.blocks.fields import Field, packed
from qcc.frontend.builders.blocks.linear import linear
from qcc.frontend.builders.blocks.weights import Planar, Weight
from qcc.frontend.graph import SMALLEST_MAPPED, Node, constant, kept
from qcc.frontend.onnx.model import nibbles
from qcc.frontend.onnx.operation import Operation, operator
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import F32, I4, I8, U8
from qcc.symbolic.expr import Expr
from qcc.symbolic.precision import FAST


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


def _weight(op: Operation, n: int, k: int, groups: int) -> Weight:
    bits, rows = op.attribute("bits", 4), op.known(1).reshape(n, -1)
    tensors = [kept(rows), kept(op.known(2).reshape(n, groups))]
    if op.has(3) and op[3].dtype == U8:
        signed = eager.compute(_unpacked(op, 3, n, groups)).T.astype(I8)
        tensors.append(kept(signed.view(U8) + 2 ** (bits - 1)))
    elif op.has(3):
        tensors.append(kept(op.known(3).reshape(n, groups)))
    encoding = Planar(op.attribute("block_size"), bits, 2 ** (bits - 1))
    return Weight((n, k), encoding, tuple(tensors), rows.nbytes)


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(op: Operation) -> Node:
    op.choice("weight_prepacked", 0)
    op.ignore("accuracy_level")  # it permits quantizing the activations, and never demands it
    (k, n, block), bits = map(op.attribute, ("K", "N", "block_size")), op.attribute("bits", 4)
    if bits not in (4, 8) or op.has(4) or op.known(1).dtype != U8:
        raise InvalidValue("it must have 4 or 8 bits in bytes, and no g_idx")
    groups, wide = -(-k // block), F32

    def per_group(node: Node) -> Node:
        return views.transpose(views.reshape(node, (n, groups)))

    scale, zero = cast(per_group(op[2]), wide), op.optional(3)
    if op.model.fast and all(op.is_known(number) for number in (2, 3) if op.has(number)):
        return cast(linear(op[0], _weight(op, n, k, groups), op.optional(5), FAST), op[0].dtype)
    codes = _unpacked(op, 1, n, k)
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


_FP4 = [sign * n / 12 for sign in (1, -1) for n in (0.0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)  # fmt: skip
"""These two are the values of bitsandbytes' codes."""


@operator("com.microsoft.MatMulBnb4")
def matmul_by_table(op: Operation) -> Node:
    """Blocks run on from one row to the next, and a byte's first code is its high half."""
    op.ignore("training_mode")
    k, n, block = map(op.attribute, ("K", "N", "block_size"))
    table = _NF4 if op.choice("quant_type", 1, 0) else _FP4
    halves = Field(packed(0, 4, 2)[::-1], "float32", table)
    values = views.reshape(halves.decode(views.reshape(op[1], (-1, 1))), -1)
    values = slicing.index(values, slice(n * k))
    scales = quantization.repeated(views.reshape(op[2], -1), "absmax", values.shape, 0, block)
    matrix = views.reshape(apply("mul", cast(values, op[2].dtype), scales), (n, k))
    matrix = views.transpose(matrix) if op.attribute("transB", 1) else matrix
    return cast(quantization.matmul(op[0], matrix, 0, 0), op[0].dtype)


def _signed(words: Node, bits: int, count: Expr) -> Node:
    """Unpacks the first codes of the last axis, less half of their range."""
    if bits == 8:
        return cast(apply("xor", words, cast(128, U8)), I8)
    halves = views.reshaped(nibbles(words, unsigned=True), [*words.shape[:-1], 2 * words.shape[-1]])
    return slicing.index(halves, (..., slice(count)))


@operator("com.microsoft.GatherBlockQuantized")
def gather_blocks(op: Operation) -> Node:
    """Only the rows that are looked up are dequantized. An index out of range is an error."""
    rank, bits, block = len(op[0].shape), op.choice("bits", 4, 8), op.attribute("block_size", 128)
    along = views.axis_number(op.attribute("gather_axis", 0), rank)
    axis = views.axis_number(op.attribute("quantize_axis", 1), rank)
    if op[0].dtype not in (I4, U8) or (op[0].dtype == U8 and (along, axis) != (0, rank - 1)):
        raise InvalidValue("it takes int4 or uint4, or bytes whose blocks lie along the last axis")
    is_late = along == axis  # a lookup along the blocks needs their scales spread first
    values, scale, zero = (
        part and (part if is_late else layers.take(part, op[1], along))
        for part in (op[0], op[2], op.optional(3))
    )
    assert values is not None and scale is not None
    axis += (len(op[1].shape) - 1) * (axis > along)
    if values.dtype == U8:
        values = _signed(values, bits, values.shape[-1] * 8 // bits)
        zero = zero and _signed(zero, bits, scale.shape[-1])
    unsigned = op.model.is_unsigned_int4(op.proto.input[0])
    result = quantization.dequantize(values, scale, zero or -8 * unsigned, axis, block)
    return layers.take(result, op[1], along) if is_late else result
