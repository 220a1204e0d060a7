"""The formats that keep codes, scales and zero points in tensors of their own."""

from typing import Any

import numpy as np

from qcc.formats.layout import Field, centred, packed
from qcc.frontend.builders.blocks.scaling import checked_block
from qcc.frontend.builders.blocks.weights import Weight
from qcc.frontend.builders.sizes import as_integer
from qcc.runtime.arguments import as_array
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import (
    E8M0,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    INTEGERS,
    NARROW_FLOATS,
    U8,
    U32,
    Array,
    DType,
)

_AWQ_ORDER = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])
"""Which nibble of a word holds each of its columns."""


def _tensor(value: Any, name: str, kinds: tuple[DType, ...], *shape: int | None) -> Array:
    array = as_array(value, name)
    if array.dtype not in kinds:
        raise InvalidType(f"{name} must be {' or '.join(map(str, kinds))}, got {array.dtype}")
    fits = array.ndim == len(shape) and all(
        a in (None, b) for a, b in zip(shape, array.shape, strict=False)
    )
    if not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InvalidValue(f"{name} must have shape ({wanted}), got {array.shape}")
    return array


def _words(value: Any, name: str, *shape: int | None) -> Array:
    return _tensor(value, name, (I32, U32), *shape)


def _width(bits: Any) -> int:
    if (width := as_integer(bits, "bits")) not in range(2, 9):
        raise InvalidValue(f"bits must be from 2 to 8, got {width}")
    return width


def _unpacked(words: Array, bits: int) -> Array:
    """Reads each row of words as one stream of bits. Eight codes fill `bits` bytes."""
    data = np.ascontiguousarray(words).view(U8)
    whole = np.pad(data, [(0, 0), (0, -data.shape[1] % bits)])
    codes = Field(packed(0, bits, 8)).read(whole.reshape(-1, bits))
    return codes.reshape(len(words), 8 * whole.shape[1] // bits)[:, : 32 * words.shape[1] // bits]


def _group(k: int, count: int, given: Any) -> int:
    """Returns the length of `count` groups along k. A short last one needs that to be given."""
    size = k // max(count, 1) if given in (None, -1) else as_integer(given, "group_size")
    if size < 1 or -(-k // size) != count:
        raise InvalidValue(f"{count} scales for each row do not fit k = {k} in groups of {size}")
    return size


def _sorting(g_idx: Any, k: int, group: int) -> Array | None:
    """Returns the order that makes each group a run, unless the columns have it."""
    if g_idx is None:
        return None
    groups = _tensor(g_idx, "g_idx", INTEGERS, k)
    order = np.argsort(groups, kind="stable")
    if not np.array_equal(groups[order], np.arange(k) // group):
        raise InvalidValue(f"g_idx must give each group {group} columns")
    return None if np.array_equal(order, np.arange(k)) else order


def _weight(
    codes: Array, scale: Array, zero: Array, group_size: Any, g_idx: Any, nbytes: int
) -> Weight:
    group = _group(codes.shape[1], scale.shape[1], group_size)
    order = _sorting(g_idx, codes.shape[1], group)
    codes = np.ascontiguousarray(codes if order is None else codes[:, order])
    zero = zero if zero.any() else np.zeros((), I8)
    return Weight(codes, group, scale.astype(F32), nbytes, zero, order=order)


def _size(*tensors: Any) -> int:
    return sum(as_array(tensor, "a tensor").nbytes for tensor in tensors if tensor is not None)


def from_gptq(
    qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, *, bits: int = 4,
    group_size: int | None = None, checkpoint_format: str = "gptq",
) -> Weight:  # fmt: skip
    """Reads a GPTQ layer. Unlike "gptq_v2", the format "gptq" stores each zero point less 1."""
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise InvalidValue(f"the format {checkpoint_format!r} is neither 'gptq' nor 'gptq_v2'")
    codes = _unpacked(_words(qweight, "qweight", None, None).T, bits := _width(bits))
    scale = _tensor(scales, "scales", FLOATS, None, n := len(codes))
    stored = _unpacked(_words(qzeros, "qzeros", len(scale), -(-n * bits // 32)), bits)[:, :n]
    zero = (stored.astype(I16) + (checkpoint_format == "gptq")) % (1 << bits) - (1 << bits - 1)
    nbytes = _size(qweight, qzeros, scales, g_idx)
    return _weight(centred(codes, bits), scale.T, zero.T.astype(I8), group_size, g_idx, nbytes)


def from_awq(qweight: Any, qzeros: Any, scales: Any, *, group_size: int | None = None) -> Weight:
    """Reads a 4-bit AWQ layer, in its GEMM layout."""

    def columns(words: Array) -> Array:
        nibbles = _unpacked(words, 4).reshape(*words.shape, 8)[..., _AWQ_ORDER]
        return centred(nibbles.reshape(len(words), 8 * words.shape[1]), 4).T

    codes = columns(_words(qweight, "qweight", None, None))
    scale = _tensor(scales, "scales", FLOATS, None, len(codes))
    zero = columns(_words(qzeros, "qzeros", len(scale), len(codes) // 8)).astype(I8)
    return _weight(codes, scale.T, zero, group_size, None, _size(qweight, qzeros, scales))


def from_compressed_tensors(
    weight: Any, weight_scale: Any, weight_zero_point: Any = None, weight_g_idx: Any = None, *,
    weight_shape: Any = None, bits: int = 4, group_size: int | None = None,
) -> Weight:  # fmt: skip
    """Reads a compressed-tensors layer: `weight_packed`, which is int32, or an int8 or 8-bit float
    `weight`. Its scales are one, one for each row, or one for each group."""
    codes = _tensor(weight, "weight", (I32, I8, *NARROW_FLOATS), None, None)
    if codes.dtype == I32:
        words, codes = codes.shape[1], centred(_unpacked(codes, bits := _width(bits)), bits)
        n, k = codes.shape if weight_shape is None else map(int, weight_shape)
        if n != len(codes) or -(-k * bits // 32) != words:
            raise InvalidValue(f"{len(codes)} rows of {words} words do not hold shape {(n, k)}")
        codes = codes[:, :k]
    scale = _per_row(weight_scale, "weight_scale", FLOATS, len(codes), None)
    zero = np.zeros((), I8) if weight_zero_point is None else as_array(weight_zero_point, "a zero")
    if zero.dtype == I32:  # packed along the rows
        words = _words(zero, "weight_zero_point", -(-len(codes) * bits // 32), scale.shape[1])
        zero = centred(_unpacked(words.T, bits), bits).T[: len(codes)].astype(I8)
    elif zero.any():
        zero = _per_row(zero, "weight_zero_point", (I8,), *scale.shape)
    nbytes = _size(weight, weight_scale, weight_zero_point, weight_g_idx)
    return _weight(codes, scale, zero, group_size, weight_g_idx, nbytes)


def _per_row(value: Any, name: str, kinds: tuple[DType, ...], n: int, groups: int | None) -> Array:
    array = as_array(value, name)
    return _tensor(
        np.broadcast_to(array.flat[0], (n, 1)) if array.size == 1 else array, name, kinds, n, groups
    )


def from_fp8(weight: Any, scale: Any, *, block: tuple[int, int] = (128, 128)) -> Weight:
    """Reads narrow floats with a scale for each block, such as DeepSeek's `weight_scale_inv`."""
    codes, sizes = _tensor(weight, "weight", NARROW_FLOATS, None, None), checked_block(block, 2)
    counts = (-(-length // size) for length, size in zip(codes.shape, sizes, strict=True))
    scales = _tensor(scale, "scale", (*FLOATS, E8M0), *counts).astype(F32)
    return Weight(
        codes.copy(), sizes[1], scales[np.arange(len(codes)) // sizes[0]], _size(weight, scale)
    )
