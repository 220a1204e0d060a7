"""Ascend's formats: packed scales, and the FRACTAL_NZ layout."""

from typing import Any

import numpy as np

from qcc.frontend.graph import at_user_line
from qcc.frontend.trace import functions
from qcc.frontend.trace.tensor import Tensor
from qcc.ops.operator import expect_dtype
from qcc.runtime import arguments
from qcc.runtime.signature import Spec
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BF16, F16, F32, F64, I4, I8, I16, I64, U8, U16, U64, Array, DType

_SCALE_BITS = 0xFFFFE000
_SHIFT_MODE, _OFFSET_START, _MARKER = 36, 37, 46
_NZ_ROWS = 16


def _numbers(value: Any, name: str) -> Array:
    if isinstance(value, Tensor):
        raise InvalidType(f"{name} must be an array, not a traced tensor")
    try:
        plain = isinstance(value, int | float | list | tuple)
        array = np.asarray(value) if plain else arguments.as_array(value, name)
    except ValueError as error:
        raise InvalidValue(f"{name}: {error}") from None
    if array.dtype.kind not in "iu" or array.dtype == U64:  # uint64 would be packed already
        expect_dtype(name, array.dtype, (F32, BF16, F16, F64))
    return array.astype(F32)


@at_user_line()
def pack_scale(scale: Any, offset: Any = None) -> Array:
    """Packs the uint64 words that `quant_matmul` takes: a scale's top 19 bits, a 9-bit offset."""
    scales, offsets = _numbers(scale, "scale"), _numbers(0 if offset is None else offset, "offset")
    if 1 not in (scales.size, offsets.size) and scales.shape != offsets.shape:
        raise InvalidValue(f"offset: the shape must be (1,) or {scales.shape}, got {offsets.shape}")
    if np.isnan(offsets).any():
        raise InvalidValue("offset: NaN cannot be packed")
    field = (nine_bits(offsets).astype(I64) & 0x1FF).astype(U64) << _OFFSET_START
    return np.asarray(scales.view(np.uint32).astype(U64) & _SCALE_BITS | field | 1 << _MARKER)


def nine_bits(x: Any) -> Any:
    return functions.clip(functions.round(x), -256, 255)


def refuse_shift_mode(words: Any) -> None:
    if (
        isinstance(words, np.ndarray | np.generic)
        and words.dtype.kind in "iu"
        and words.itemsize == 8
    ):
        if np.any(np.asarray(words).astype(U64) & 1 << _SHIFT_MODE):
            raise InvalidValue("scale: bit 36 asks for a shift mode, which qcc does not have")


def unpack_scale(words: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the scale and the offset, in float32. A word in shift mode that only arrives at run
    time cannot be refused, so its scale is NaN."""
    bits = words.view(I64)
    scale = (bits & _SCALE_BITS).astype("uint32").view(F32)
    offset = (bits << (64 - _MARKER) >> (64 - _MARKER + _OFFSET_START)).astype("int32").astype(F32)
    return functions.where((bits >> _SHIFT_MODE & 1) == 0, scale, np.nan), offset


def _nz_shape(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    expect_dtype("a FRACTAL_NZ matrix", dtype, (I4, I8, U8, F16, BF16, I16, U16))
    if len(shape) < 2:
        raise InvalidValue(
            f"a FRACTAL_NZ matrix has two axes or more, got shape {shapes.show(shape)}"
        )
    width = 64 if dtype == I4 else 32 // dtype.itemsize
    return *shape[:-2], -(-shape[-1] // width), -(-shape[-2] // _NZ_ROWS), _NZ_ROWS, width


@at_user_line()
def to_nz(matrix: Any) -> Array:
    """Returns an (R, C) array as zero-padded blocks: (ceil(C / C0), ceil(R / 16), 16, C0)."""
    if isinstance(matrix, Tensor):
        raise InvalidType("to_nz prepares an array; it cannot take a traced tensor")
    matrix = arguments.as_array(matrix, "matrix")
    *batch, across, down, rows, width = shape = _nz_shape(matrix.shape, matrix.dtype)
    padded = np.zeros((*batch, down * rows, across * width), matrix.dtype)
    padded[..., : matrix.shape[-2], : matrix.shape[-1]] = matrix
    return np.ascontiguousarray(
        padded.reshape(*batch, down * rows, across, width).swapaxes(-3, -2)
    ).reshape(shape)


@at_user_line()
def from_nz(blocks: Any, shape: Any) -> Any:
    """Returns the matrix of this shape that the blocks hold. In a graph it is a view."""
    blocks = blocks if isinstance(blocks, Tensor) else arguments.as_array(blocks, "blocks")
    sizes: list[Any] = list(Spec(shape, blocks.dtype).shape)
    if not all(isinstance(size, int) for size in sizes):
        raise InvalidValue(f"shape must be static, got {sizes}")
    *_, across, down, rows, width = wanted = _nz_shape(tuple(map(int, sizes)), blocks.dtype)
    if (wanted if len(sizes) > 2 else wanted[-4:]) != (
        blocks.shape if len(sizes) > 2 else blocks.shape[-4:]
    ):
        raise InvalidValue(
            f"blocks: a matrix of shape {sizes} needs shape {wanted}, got {blocks.shape}"
        )
    batch = blocks.shape[:-4]
    strips = blocks.reshape(*batch, across, down * rows, width).swapaxes(-3, -2)
    return strips.reshape(*batch, down * rows, across * width)[..., : sizes[-2], : sizes[-1]]
