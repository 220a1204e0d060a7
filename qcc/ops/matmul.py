"""The quantized matmuls. docs/operators.md has their formulas and tables."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qcc.frontend.builders import conform
from qcc.frontend.builders.blocks import scaling
from qcc.frontend.builders.quantization import checked_group_size
from qcc.frontend.trace import functions
from qcc.frontend.trace.tensor import Tensor
from qcc.ops import formats
from qcc.ops.operator import expect_dtype, expect_shape, operator
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BF16, F16, F32, I4, I8, I32, I64, NARROW, NARROW_FLOATS, U8, U64
from qcc.symbolic.expr import ONE, Expr

_FLOATS = (F16, BF16, F32)
_SCALES = (F32, BF16)
_ACTIVATIONS = {"gelu_tanh": "tanh", "gelu_erf": "none"}


def _check_values(arrays: dict[str, Any]) -> None:
    formats.refuse_shift_mode(arrays["scale"])
    if isinstance(offset := arrays.get("offset"), np.ndarray | np.generic) and np.any(
        offset != offset
    ):
        raise InvalidValue("offset: it cannot be NaN")


def _narrow_zero_points(arrays: dict[str, Any]) -> None:
    """Narrows the zero points to 8 bits. In a direct call they become run-time values, which only
    their dtype bounds."""
    zero = arrays.get("x2_zero_point")
    if isinstance(zero, np.ndarray) and zero.dtype.kind in "iu" and zero.itemsize > 1:
        fitting = [narrow for t in (I8, U8) if np.array_equal(narrow := zero.astype(t), zero)]
        if not fitting:
            raise InvalidValue("x2_zero_point: its values must all fit in int8, or all in uint8")
        arrays["x2_zero_point"] = fitting[0]


@operator("x1", "x2", "scale", "offset", "bias", check=_check_values)
def quant_matmul(
    x1: Any, x2: Any, scale: Any, *, offset: Any = None, bias: Any = None,
    transpose_x1: bool = False, transpose_x2: bool = False, out_dtype: Any,
) -> Any:  # fmt: skip
    """`x1 @ x2`, scaled for each column and cast: Ascend's QuantMatmulV3."""
    dtype = expect_dtype("out_dtype", out_dtype, (*_FLOATS, I8, I32))
    packed = expect_dtype("scale", scale.dtype, (*_SCALES, U64, I64)) not in _SCALES
    acc, bias = _with_bias(functions.matmul(*_operands(x1, x2, transpose_x1, transpose_x2)), bias)
    _per_column("scale", scale, acc)
    if offset is not None:
        expect_dtype("offset", offset.dtype, [F32])
        _per_column("offset", offset, acc)
        if dtype != I8:
            raise InvalidValue(
                f"offset: it goes only with an int8 result, and out_dtype is {dtype}"
            )
    if bias is not None and dtype not in _FLOATS:
        raise InvalidValue(f"bias: with an {dtype} result it must be int32, not a float")
    if dtype == I32:
        return acc
    scale, own_offset = formats.unpack_scale(scale) if packed else (scale.astype(F32), None)
    y = acc.astype(F32) * scale
    if dtype != I8:
        return _finish(y, bias, None, dtype)
    if packed:
        return (
            formats.nine_bits(y) + (own_offset if offset is None else formats.nine_bits(offset))
        ).astype(I8)
    return functions.round(y if offset is None else y + offset).astype(I8)


@operator("x1", "x2", "x1_scale", "x2_scale", "bias")
def fused_quant_matmul(
    x1: Any, x2: Any, x1_scale: Any, x2_scale: Any, *, bias: Any = None,
    activation: str | None = None, out_dtype: Any = "float16",
) -> Any:  # fmt: skip
    """`activation(x1 @ x2 * x2_scale * x1_scale + bias)`: Ascend's FusedQuantMatmul."""
    x1, x2 = _operands(x1, x2)
    acc, bias = _with_bias(functions.matmul(x1, x2), bias)
    expect_dtype("x2_scale", x2_scale.dtype, _SCALES)
    _per_column("x2_scale", x2_scale, acc)
    y = acc.astype(F32) * x2_scale.astype(F32) * _per_row(x1_scale, x1)
    return _finish(y, bias, activation, out_dtype)


@operator("x1", "x2", "x1_scale", "x2_scale", "x2_zero_point", "bias", check=_narrow_zero_points)
def grouped_quant_matmul(
    x1: Any, x2: Any, x1_scale: Any, x2_scale: Any, *, group_size: int, x2_zero_point: Any = None,
    bias: Any = None, activation: str | None = None, out_dtype: Any = "float32",
) -> Any:  # fmt: skip
    """As `fused_quant_matmul`, with a scale and a zero point for each group of x2's rows."""
    (x1, x2), size = _operands(x1, x2), checked_group_size(group_size)
    groups = Expr.of(-(-int(x2.shape[-2]) // size)), x2.node.shape[-1]
    expect_dtype("x2_scale", x2_scale.dtype, (*_SCALES, F16))
    for name, tensor in (("x2_scale", x2_scale), ("x2_zero_point", x2_zero_point)):
        if tensor is not None:
            expect_shape(name, tensor, groups, (*x2.node.shape[:-2], *groups))
    if x2_zero_point is not None:
        expect_dtype("x2_zero_point", x2_zero_point.dtype, (I4, I8, U8))

    def scaled(lhs: Tensor, rhs: Tensor, chosen: slice) -> Tensor:
        zero = None if x2_zero_point is None else x2_zero_point[..., chosen, None, :]
        acc = functions.matmul(lhs, rhs, b_zero_point=zero).astype(F32)
        return acc * x2_scale[..., chosen, None, :].astype(F32)

    y = _sum_of_groups(x1, x2, size, scaled)
    if bias is not None:
        expect_dtype("bias", bias.dtype, _FLOATS)
        _check_bias_shape(bias, y)
    return _finish(y * _per_row(x1_scale, x1), bias, activation, out_dtype)


@operator("x1", "x2", "x1_scale", "x2_scale", "bias")
def block_quant_matmul(
    x1: Any, x2: Any, x1_scale: Any, x2_scale: Any, *, block: Any, bias: Any = None,
    activation: str | None = None, out_dtype: Any = "float32",
) -> Any:  # fmt: skip
    """A product of codes with a scale for each block of (m, n, k): Ascend's QuantMatmulV5,
    DeepSeek's FP8, and MX."""
    if not isinstance(block, tuple | list) or len(block) != 3:
        raise InvalidValue(f"block must be three sizes (m, n, k), got {block!r}")
    rows, columns, size = scaling.checked_block(block, 3)
    for name, x in ("x1", x1), ("x2", x2):
        expect_dtype(name, x.dtype, (I8, U8, *NARROW))
        if x.ndim < 2:
            raise InvalidValue(f"{name} must be a matrix, got shape {x.shape}")
    x1, x2 = map(Tensor, conform.for_matmul(x1.node, x2.node))
    shapes.matmul(x1.node.shape, x2.node.shape)
    left = _block_scales("x1_scale", x1_scale, x1, (rows, size), -1)
    right = _block_scales("x2_scale", x2_scale, x2, (size, columns), -2)

    def scaled(lhs: Tensor, rhs: Tensor, chosen: slice) -> Tensor:
        acc = functions.matmul(lhs, rhs).astype(F32)
        return acc * left.mT[..., chosen, :, None] * right[..., chosen, None, :]

    y = _sum_of_groups(x1, x2, size, scaled)
    if bias is not None:
        expect_dtype("bias", bias.dtype, _FLOATS)
        _check_bias_shape(bias, y)
    return _finish(y, bias, activation, out_dtype)


def _block_scales(
    name: str, scale: Tensor, x: Tensor, block: tuple[int, int], k_axis: int
) -> Tensor:
    """Returns a scale for each row or column of an operand, and each block of its K."""
    expect_dtype(name, scale.dtype, (*_FLOATS, *NARROW_FLOATS))
    shape, sizes = list(x.node.shape[-max(scale.ndim, 2) :]), list(block)
    expect_shape(name, scale, (*shape[:-2], *scaling.counts(tuple(shape[-2:]), block)))
    shape[k_axis], sizes[k_axis] = scale.node.shape[k_axis], 1
    spread = scaling.spread(scale.node, tuple(shape), [1] * (len(shape) - 2) + sizes, name)
    return Tensor(spread).astype(F32)


def _sum_of_groups(
    x1: Tensor, x2: Tensor, size: int, scaled: Callable[[Tensor, Tensor, slice], Tensor]
) -> Tensor:
    """Sums over groups along K. `scaled` takes consecutive groups of one length, as a batch."""
    k, n = int(x2.shape[-2]), x2.shape[-1]
    whole, rest = divmod(k, size := min(size, max(k, 1)))

    def part(first: int, count: int, length: int) -> Tensor:
        span = slice(first * size, first * size + count * length)
        lhs = x1[..., span].reshape(*x1.shape[:-1], count, length).swapaxes(-3, -2)
        rhs = x2[..., span, :].reshape(*x2.shape[:-2], count, length, n)
        return functions.sum(scaled(lhs, rhs, slice(first, first + count)), axis=-3)

    y = part(0, whole, size)
    return y + part(whole, 1, rest) if rest else y


def _operands(x1: Tensor, x2: Tensor, *transposed: Any) -> tuple[Tensor, Tensor]:
    matrices: list[Tensor] = []
    for name, x, swapped in zip(("x1", "x2"), (x1, x2), transposed or (False, False), strict=True):
        expect_dtype(name, x.dtype, (I8, U8, I4, I32))
        if not 2 <= x.ndim <= 6:
            raise InvalidValue(f"{name}: the rank must be from 2 to 6, got shape {x.shape}")
        if swapped not in (True, False):
            raise InvalidValue(f"transpose_{name} must be True or False, got {swapped!r}")
        x = functions.unpack_int4(x) if x.dtype == I32 else x
        matrices.append(x.mT if swapped else x)
    try:
        lhs, rhs = conform.for_matmul(matrices[0].node, matrices[1].node)
        shapes.matmul(lhs.shape, rhs.shape)
    except InvalidValue as error:
        raise InvalidValue(f"x1 must be (..., m, k) and x2 (..., k, n): {error}") from None
    return Tensor(lhs), Tensor(rhs)


def _per_column(name: str, tensor: Tensor, result: Tensor) -> None:
    expect_shape(name, tensor, (ONE,), result.node.shape[-1:], ())


def _per_row(x1_scale: Tensor, x1: Tensor) -> Tensor:
    expect_dtype("x1_scale", x1_scale.dtype, _SCALES)
    expect_shape("x1_scale", x1_scale, x1.node.shape[-2:-1], x1.node.shape[:-1])
    return x1_scale.astype(F32)[..., None]


def _check_bias_shape(bias: Tensor, result: Tensor) -> None:
    shape = result.node.shape
    expect_shape("bias", bias, shape[-1:], *[(shape[0], ONE, shape[-1])] * (len(shape) == 3))


def _with_bias(acc: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Adds an int32 bias to the accumulator. A float bias is returned, to add after scaling."""
    if bias is None:
        return acc, None
    _check_bias_shape(bias, acc)
    is_integer = expect_dtype("bias", bias.dtype, (I32, *_FLOATS)) == I32
    return (acc + bias, None) if is_integer else (acc, bias)


def _finish(y: Tensor, bias: Tensor | None, activation: Any, out_dtype: Any) -> Tensor:
    if activation is not None and (
        not isinstance(activation, str) or activation not in _ACTIVATIONS
    ):
        raise InvalidValue(
            f"activation must be None, 'gelu_tanh' or 'gelu_erf', got {activation!r}"
        )
    y = y if bias is None else y + bias.astype(F32)
    y = y if activation is None else functions.gelu(y, _ACTIVATIONS[activation])
    return y.astype(expect_dtype("out_dtype", out_dtype, _FLOATS))
