"""Windows: convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any

from qcc.frontend.builders import (
    arithmetic,
    conform,
    indexing,
    quantization,
    reductions,
    slicing,
    views,
)
from qcc.frontend.builders.accumulation import accumulate
from qcc.frontend.builders.arithmetic import Operand, apply, cast, strong
from qcc.frontend.builders.channels import per_channel
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.sizes import as_expr, checked_shape, iota
from qcc.frontend.builders.windows import convolution, geometry, pooling, transposed
from qcc.frontend.builders.windows.convolution import Operands
from qcc.frontend.builders.windows.geometry import FIRST_SPATIAL, Axis
from qcc.frontend.graph import Node
from qcc.frontend.onnx import codes
from qcc.frontend.onnx.codes import Codes
from qcc.frontend.onnx.operation import Operation, operator
from qcc.frontend.onnx.operators.contractions import LARGEST_EXACT_K, parameter
from qcc.frontend.onnx.operators.pointwise import same_dtype
from qcc.frontend.onnx.operators.reductions import widened
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import F32, F64, I8, U8
from qcc.symbolic.expr import product


def _auto_pad(op: Operation) -> str:
    return op.choice("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


def _pads(op: Operation, rank: int) -> list[tuple[int, int]]:
    pads = op.attribute("pads", None) or [0] * 2 * rank
    if _auto_pad(op) not in ("NOTSET", ""):
        return [(0, 0)] * rank
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _axes(op: Operation, taps: Sequence[int]) -> list[Axis]:
    strides, gaps, mode = op.attribute("strides", 1), op.attribute("dilations", 1), _auto_pad(op)
    taps = geometry.each(taps, geometry.spatial_rank(op[0], op.proto.op_type), "kernel_shape")
    axes = geometry.axes_of(op[0], taps, strides, _pads(op, len(taps)), gaps)
    return [geometry.same(axis, mode == "SAME_LOWER") if "SAME" in mode else axis for axis in axes]


def _taps(op: Operation, given: Operands) -> list[int]:
    taps = convolution.taps_of(given, op.proto.op_type)
    op.choice("kernel_shape", taps)
    return taps


def _convolved(op: Operation, given: Operands) -> Node:
    return convolution.along(given, _axes(op, _taps(op, given)), op.attribute("group", 1))


def _per_output(value: Operand, rank: int) -> Any:
    """Reshapes one number for each output channel, so that it broadcasts against a result."""
    if not isinstance(value, Node) or product(value.shape) == 1:
        return views.reshape(value, ()) if isinstance(value, Node) else value
    return views.reshape(value, [-1, *[1] * (rank - FIRST_SPATIAL)])


def _of_codes(op: Operation) -> Node | None:
    """Convolves in integers, if the input has one scale, and the weights one for each output."""
    x, w, bias = (codes.of(op.model, op.optional(number)) for number in range(3))
    if not (x and w and x.is_uniform) or {x.values.dtype, w.values.dtype} - {I8, U8}:
        return None
    rank, k_size = len(w.values.shape), product(w.values.shape[1:]).constant
    parts = w.scale, strong(w.zero)
    if any(len(p.shape) not in (0, rank) for p in parts) or (k_size or 0) > LARGEST_EXACT_K:
        return None
    zero = views.reshape(w.zero, -1) if isinstance(w.zero, Node) else w.zero
    acc = _convolved(op, Operands(x.values, w.values, x.zero, zero, None))
    scale = apply("mul", cast(x.scale, F32), cast(_per_output(w.scale, rank), F32))
    if bias:
        bias = Codes(*(_per_output(part, rank) for part in (bias.values, bias.scale, bias.zero)))
    result = codes.scaled(op.model, acc, scale, bias)
    return (
        apply("add", result, cast(per_channel(op[2], acc), F32))
        if op.has(2) and not bias
        else result
    )


@operator("Conv")
def conv(op: Operation) -> Node:
    x, w = same_dtype([op[0], op[1]])
    return cast(_of_codes(op) or _convolved(op, Operands(x, w, 0, 0, op.optional(2))), x.dtype)


@operator("ConvInteger")
def conv_integer(op: Operation) -> Node:
    return _convolved(op, Operands(op[0], op[1], parameter(op, 2), parameter(op, 3), None))


@operator("QLinearConv")
def conv_requantized(op: Operation) -> Node:
    acc = _convolved(op, Operands(op[0], op[3], parameter(op, 2), parameter(op, 5), op.optional(8)))
    left, right, result = (_per_output(op[number], len(acc.shape)) for number in (1, 4, 6))
    quotient = apply("mul", cast(acc, F32), apply("div", apply("mul", left, right), result))
    return quantization.to_codes(quotient, parameter(op, 7), op[7].dtype, finite=True)


@operator("ConvTranspose")
def conv_transpose(op: Operation) -> Node:
    x, w = same_dtype([op[0], op[1]])
    given, mode = Operands(x, w, 0, 0, op.optional(2)), _auto_pad(op)
    axes, wanted = _axes(op, _taps(op, given)), op.attribute("output_shape", None)
    extra = geometry.each(op.attribute("output_padding", 0), len(axes), "output_padding", least=0)
    pads = _pads(op, len(axes))
    for n, axis in enumerate(axes if wanted or "SAME" in mode else ()):
        size = wanted[n - len(axes)] if wanted else axis.length * axis.stride
        if (
            cut := ((axis.length - 1) * axis.stride + extra[n] + axis.span - size).constant
        ) is None:
            raise InvalidValue("with output_shape, its input's spatial sizes must be fixed")
        extra[n], cut = extra[n] + max(-cut, 0), max(cut, 0)
        pads[n] = (first := (cut + (mode != "SAME_UPPER")) // 2), cut - first
    strides, gaps = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    result = transposed.conv_transpose(given, strides, pads, extra, gaps, op.attribute("group", 1))
    return cast(result, x.dtype)


@operator("Col2Im")
def fold_columns(op: Operation) -> Node:
    """Adds each tap's plane to a padded image, at that tap's offset."""
    x, image, taps = op[0], checked_shape(tuple(map(as_expr, op.sizes(1)))), op.known(2).tolist()
    taps, rank = geometry.each(taps, len(image), "block_shape"), len(image)
    like = views.broadcast_to(cast(0, x.dtype), [1, 1, *image])
    strides, gaps = op.attribute("strides", 1), op.attribute("dilations", 1)
    axes = geometry.axes_of(like, taps, strides, _pads(op, rank), gaps)
    counts, padded = [a.count() for a in axes], [a.before + a.length + a.after for a in axes]
    why = f"its input must have a column for each of {product(counts)} blocks"
    x = conform.to_shape(x, [product(counts)], why)
    values = views.reshape(x, [x.shape[0], x.shape[1] // math.prod(taps), *taps, *counts])
    places = (
        Term(indexing.positions(values.shape[FIRST_SPATIAL:], n)) * axis.dilation
        + Term(indexing.positions(counts, n)) * axis.stride
        for n, axis in enumerate(axes)
    )
    zeros = views.broadcast_to(cast(0, x.dtype), [*values.shape[:FIRST_SPATIAL], *padded])
    result = accumulate(zeros, [own.node for own in places], values, FIRST_SPATIAL, "sum")
    for number, axis in enumerate(axes, FIRST_SPATIAL):
        result = slicing.window(result, number, axis.before, axis.length)
    return result


def _pool(op: Operation) -> tuple[list[Axis], bool]:
    """With automatic padding, there are as many windows whatever `ceil_mode` is."""
    is_explicit = _auto_pad(op) in ("NOTSET", "")
    return _axes(op, op.attribute("kernel_shape")), bool(
        op.attribute("ceil_mode", 0)
    ) and is_explicit


@operator("MaxPool")
def max_pool(op: Operation) -> tuple[Node, Node | None]:
    x, by_columns, places = op[0], op.attribute("storage_order", 0), None
    if op.wants(1):
        spatial = list(range(FIRST_SPATIAL, len(x.shape)))
        order = [0, 1, *(spatial[::-1] if by_columns else spatial)]
        numbers = views.reshaped(iota(product(x.shape)), [x.shape[axis] for axis in order])
        places = pooling.max_pool_places(x, views.transpose(numbers, order), *_pool(op))
    return pooling.max_pool(x, *_pool(op)), places


@operator("MaxUnpool")
def max_unpool(op: Operation) -> Node:
    axes = _axes(op, op.attribute("kernel_shape"))
    sizes = ((a.length - 1) * a.stride + a.span - a.before - a.after for a in axes)
    shape = checked_shape((*op[0].shape[:FIRST_SPATIAL], *sizes))
    if op.has(2):
        shape = checked_shape(tuple(map(as_expr, op.sizes(2))))
    zeros = views.broadcast_to(cast(0, op[0].dtype), [product(shape)])
    return views.reshaped(indexing.put(zeros, [op[1]], op[0]), shape)


@operator("AveragePool")
def average_pool(op: Operation) -> Node:
    (axes, ceil_mode), with_padding = _pool(op), bool(op.attribute("count_include_pad", 0))
    if ceil_mode and with_padding and any(axis.dilation > 1 for axis in axes):
        raise InvalidValue(
            "ONNX's tests and ONNX Runtime disagree on dilations with ceil_mode and counted padding"
        )
    return pooling.avg_pool(op[0], axes, ceil_mode, with_padding)


@operator("LpPool", "GlobalLpPool")
def norm_pool(op: Operation) -> Node:
    order, spatial = op.attribute("p", 2), list(range(FIRST_SPATIAL, len(op[0].shape)))
    terms = arithmetic.power(apply("abs", widened(op[0])), cast(order, F64))
    if op.proto.op_type == "LpPool":
        total = pooling.sum_pool(terms, *_pool(op))
    else:
        total = reductions.total(terms, spatial, keepdims=True)
    return cast(arithmetic.power(total, cast(1 / order, F64)), op[0].dtype)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(op: Operation) -> Node:
    x, spatial = op[0], list(range(FIRST_SPATIAL, len(op[0].shape)))
    if op.proto.op_type == "GlobalMaxPool":
        return reductions.extreme("max", x, spatial, keepdims=True)
    return reductions.mean(x, spatial, keepdims=True)
