"""The formats that keep codes, scales and zero points in tensors of their own."""

from dataclasses import replace
from typing import Any

import numpy as np

from qcc.frontend.builders.blocks.fields import Field, packed
from qcc.frontend.builders.blocks.scaling import checked_block
from qcc.frontend.builders.blocks.weights import Planar, Weight
from qcc.frontend.builders.sizes import as_integer
from qcc.frontend.graph import kept
from qcc.runtime.arguments import as_array
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import (
    E8M0,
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


def _stream(words: Array, bits: int) -> Array:
    """Returns each row of words as bytes, padded to a multiple of eight codes."""
    data = kept(words).view(U8)
    return np.pad(data, [(0, 0), (0, spare)]) if (spare := -data.shape[1] % bits) else data


def _unpacked(words: Array, bits: int) -> Array:
    """Reads each row of words as one stream of bits."""
    data = _stream(words, bits)
    codes = Field(packed(0, bits, 8)).read(data.reshape(-1, bits))
    return codes.reshape(len(words), 8 * data.shape[1] // bits)[:, : 32 * words.shape[1] // bits]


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
    codes: Array, k: int, bits: int, scale: Array, zero: Array, group: int, g_idx: Any, nbytes: int
) -> Weight:
    """Takes rows of k codes: a stream of them in words, or else a byte for each."""
    is_stream, order = codes.dtype in (I32, U32), _sorting(g_idx, k, group)
    encoding = Planar(group, bits if is_stream else 8)
    if order is None:
        data = _stream(codes, bits) if is_stream else kept(codes)
    else:
        data = encoding.stream(_unpacked(codes, bits)[:, order]) if is_stream else codes[:, order]
    tensors = np.ascontiguousarray(data), kept(scale)
    if zero.size and zero.min() != zero.max():
        return Weight((len(codes), k), encoding, (*tensors, kept(zero)), nbytes, order)
    shared = replace(encoding, zero=int(zero.flat[0]) if zero.size else 0)
    return Weight((len(codes), k), shared, tensors, nbytes, order)


def _size(*tensors: Any) -> int:
    return sum(as_array(tensor, "a tensor").nbytes for tensor in tensors if tensor is not None)


def _plus_one(words: Array, bits: int) -> Array:
    """Unpacks the zero points of GPTQ's first format. Its writers subtract a 1 in every field from
    whole words, so a 0 borrows from the next field. Those that straddle words do not."""
    mask = (1 << bits) - 1
    if 32 % bits:
        return (_unpacked(words, bits) + np.uint8(1)) & mask
    return _unpacked(words.view(U32) + np.uint32(0xFFFFFFFF // mask), bits)


def from_gptq(
    qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, *, bits: int = 4,
    group_size: int | None = None, checkpoint_format: str = "gptq",
) -> Weight:  # fmt: skip
    """Reads a GPTQ layer. Unlike "gptq_v2", the format "gptq" stores each zero point less 1."""
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise InvalidValue(f"the format {checkpoint_format!r} is neither 'gptq' nor 'gptq_v2'")
    words, bits = _words(qweight, "qweight", None, None).T, _width(bits)
    n, k = len(words), 32 * words.shape[1] // bits
    scale = _tensor(scales, "scales", FLOATS, None, n)
    stored = _words(qzeros, "qzeros", len(scale), -(-n * bits // 32))
    zero = (_plus_one if checkpoint_format == "gptq" else _unpacked)(stored, bits)[:, :n]
    group, nbytes = _group(k, len(scale), group_size), _size(qweight, qzeros, scales, g_idx)
    return _weight(words, k, bits, scale.T, zero.T, group, g_idx, nbytes)


def from_awq(qweight: Any, qzeros: Any, scales: Any, *, group_size: int | None = None) -> Weight:
    """Reads a 4-bit AWQ layer, in its GEMM layout."""

    def columns(words: Array) -> Array:
        nibbles = _unpacked(words, 4).reshape(*words.shape, 8)[..., _AWQ_ORDER]
        return nibbles.reshape(len(words), 8 * words.shape[1]).T

    codes = columns(_words(qweight, "qweight", None, None))
    scale = _tensor(scales, "scales", FLOATS, None, len(codes))
    zero = columns(_words(qzeros, "qzeros", len(scale), len(codes) // 8))
    encoding = Planar(_group(codes.shape[1], len(scale), group_size), 4)
    tensors = encoding.stream(codes), kept(scale.T), kept(zero)
    return Weight((len(codes), codes.shape[1]), encoding, tensors, _size(qweight, qzeros, scales))


def from_compressed_tensors(
    weight: Any, weight_scale: Any, weight_zero_point: Any = None, weight_g_idx: Any = None, *,
    weight_shape: Any = None, bits: int = 4, group_size: int | None = None,
) -> Weight:  # fmt: skip
    """Reads a compressed-tensors layer: `weight_packed`, which is int32, or an int8 or 8-bit float
    `weight`. Its scales are one, one for each row, or one for each group."""
    codes = _tensor(weight, "weight", (I32, I8, *NARROW_FLOATS), None, None)
    (n, k), bits = codes.shape, _width(bits)
    middle = 1 << bits - 1 if codes.dtype == I32 else 0  # what packing adds to a signed code
    if codes.dtype == I32:
        if weight_shape is not None and np.shape(weight_shape) != (2,):
            raise InvalidValue(f"weight_shape must be two sizes, got {weight_shape!r:.60}")
        n, k = (n, 32 * k // bits) if weight_shape is None else map(int, weight_shape)
        if (n, -(-k * bits // 32)) != codes.shape:
            raise InvalidValue(f"words of shape {codes.shape} do not hold shape {(n, k)}")
    scale = _per_row(weight_scale, "weight_scale", FLOATS, n, None)
    given = np.zeros((), I8) if weight_zero_point is None else as_array(weight_zero_point, "a zero")
    if given.dtype == I32:  # packed along the rows
        words = _words(given, "weight_zero_point", -(-n * bits // 32), scale.shape[1])
        zero = _unpacked(words.T, bits).T[:n].astype(I16) - (1 << bits - 1) + middle
    elif given.any():
        zero = _per_row(given, "weight_zero_point", (I8,), *scale.shape).astype(I16) + middle
    else:
        zero = np.array(middle)
    nbytes = _size(weight, weight_scale, weight_zero_point, weight_g_idx)
    group, zero = _group(k, scale.shape[1], group_size), zero.astype(U8 if middle else I8)
    return _weight(codes, k, bits, scale, zero, group, weight_g_idx, nbytes)


def _per_row(value: Any, name: str, kinds: tuple[DType, ...], n: int, groups: int | None) -> Array:
    array = as_array(value, name)
    if array.size == 1 or array.shape == (n,):
        array = np.broadcast_to(array.reshape(-1, 1), (n, 1))
    return _tensor(array, name, kinds, n, groups)


def from_fp8(weight: Any, scale: Any, *, block: tuple[int, int] = (128, 128)) -> Weight:
    """Reads narrow floats with a scale for each block, such as DeepSeek's `weight_scale_inv`."""
    codes, sizes = _tensor(weight, "weight", NARROW_FLOATS, None, None), checked_block(block, 2)
    counts = (-(-length // size) for length, size in zip(codes.shape, sizes, strict=True))
    scales = _tensor(scale, "scale", (*FLOATS, E8M0), *counts)[np.arange(len(codes)) // sizes[0]]
    shape = len(codes), codes.shape[1]
    return Weight(shape, Planar(sizes[1]), (kept(codes), scales), _size(weight, scale))
