"""Rounds a float matrix to a format, with no calibration. What a format has decides the rule."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from qcc.formats import checkpoints, gguf, named
from qcc.formats.layout import Format
from qcc.formats.stacks import stack
from qcc.frontend.builders.blocks.fields import Field
from qcc.frontend.builders.blocks.weights import Planar, Weight
from qcc.frontend.trace.functions import quantize_blocks
from qcc.runtime.arguments import as_array
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import E4M3, F32, FLOATS, I8, U8, Array

_CHUNK = 2**16
"""So many elements are rounded at a time, which keeps NumPy's temporaries in cache."""
_REFINEMENTS = 3
_FP8_BLOCK = 128, 128
_PLANAR = {"int8": Planar(128), "int4": Planar(32, bits=4, zero=8)}
_LARGEST = dtypes.largest(F32)


def quantize(array: Any, type: Any) -> Any:
    """Rounds an (n, k) matrix, or a stack of them, to one of GGUF's types, to "int8" or "int4"
    with a scale for each 128 or 32 of k, to "FP8" in blocks of 128 x 128, or to "bfloat16" or
    "float16"."""
    matrix = as_array(array, "array")
    if matrix.dtype not in FLOATS or matrix.ndim not in (2, 3):
        given = f"{matrix.dtype}{matrix.shape}"
        raise InvalidType(f"quantize takes a matrix of floats, or a stack of them, got {given}")
    name = named.checked_name(type)
    if name in named.HALVES:
        return _in_halves(matrix, name)
    if matrix.ndim == 3:
        return stack([quantize(member, name) for member in matrix])
    if name in _PLANAR:
        return _in_groups(_finite(matrix), _PLANAR[name])
    if name == "FP8":
        return checkpoints.from_fp8(*quantize_blocks(_finite(matrix), _FP8_BLOCK, dtype=E4M3))
    format_ = gguf.FORMATS[name]
    (n, k), size = matrix.shape, format_.elements
    if k % size:
        raise InvalidValue(f"{name} takes rows of a multiple of {size}, got {k}")
    blocks, step = np.zeros((n, k // size * format_.size), U8), max(1, _CHUNK // max(k, 1))
    with np.errstate(all="ignore"):
        for rows in (slice(start, start + step) for start in range(0, n, step)):
            _round(_finite(matrix[rows]), format_, blocks[rows].reshape(-1, format_.size), name)
    return Weight((n, k), format_, (blocks,), blocks.nbytes)


def arrays_of(rounded: Weight | Array) -> list[Array]:
    return list(map(np.asarray, rounded.tensors)) if isinstance(rounded, Weight) else [rounded]


def to_bytes(type: Any, name: str | None, shape: tuple[int, ...], elements: Array) -> Array:
    """Returns the arrays of rounded matrices, one after another. `name` is for an error."""
    try:
        matrices = elements.reshape(-1, *shape[-2:])
        rounded = quantize(matrices if len(matrices) > 1 else matrices[0], type)
    except InvalidValue as error:
        raise InvalidValue(f"weights: {name} cannot be rounded to {type}, since {error}") from None
    return np.concatenate([np.ravel(array).view(U8) for array in arrays_of(rounded)])


def _in_halves(matrix: Array, name: str) -> Array:
    """Sixteen bits need no scales, so the result is a plain array."""
    with np.errstate(all="ignore"):
        rounded = dtypes.cast(matrix, dtypes.as_dtype(name))
        if np.any(np.isinf(rounded) & np.isfinite(matrix)):
            raise InvalidValue(f"the matrix is too large for {name}")
    return rounded


def _in_groups(matrix: Array, encoding: Planar) -> Weight:
    """The last group of a row may be short. As in Q4_0, an extreme gets int4's lowest code."""
    (n, k), size, zero = matrix.shape, encoding.group, encoding.zero
    runs = np.pad(matrix, [(0, 0), (0, -k % size)]).reshape(n, -(-k // size), size)
    steps = _extremes(runs) / -zero if zero else abs(runs).max(-1, keepdims=True) / 127
    codes = np.rint(runs / np.where(steps == 0, 1, steps)).reshape(n, runs.shape[1] * size)[:, :k]
    if zero:
        stored = encoding.stream((codes + zero).clip(0, 2 * zero - 1))
    else:
        stored = codes.clip(-127, 127).astype(I8)
    return Weight((n, k), encoding, (stored, steps[..., 0]), stored.nbytes + steps.nbytes)


def _finite(matrix: Array) -> Array:
    with np.errstate(all="ignore"):
        if not np.isfinite(wide := matrix.astype(F32, copy=False)).all():
            raise InvalidValue("the matrix has NaN or an infinity")
    return wide


def _round(matrix: Array, format_: Format, blocks: Array, name: str) -> None:
    runs = matrix.reshape(-1, format_.groups, format_.elements // format_.groups)
    step, low = _steps(runs, format_)
    if format_.scales[1:]:  # the others keep the values that the `gguf` package gives
        step, low = _refined(runs, step, low, format_)
    scale, offset = _store(step, format_.scales, blocks), low
    if format_.offsets:
        offset = format_.sign * _store(format_.sign * low, format_.offsets, blocks)
    if not (np.isfinite(scale).all() and np.isfinite(offset).all()):
        raise InvalidValue(f"the matrix is too large for the float16 scales of {name}")
    if format_.scales[1:] or format_.codes.table:  # these lose too much in storage to ignore it
        step, low = scale, offset
    cast(Field, format_.codes).write(
        _codes(runs, step, low, format_).reshape(-1, format_.elements), blocks
    )


def _codes(runs: Array, step: Array, low: Array, format_: Format) -> Array:
    inverse = np.where(step == 0, 0, 1 / step).clip(-_LARGEST, _LARGEST)
    units = (runs - low[..., None] if format_.offsets else runs) * inverse[..., None]
    return _nearest(units, format_)


def _refined(runs: Array, step: Array, low: Array, format_: Format) -> tuple[Array, Array]:
    """Takes turns at rounding, and at fitting the scale and the offset to those codes by least
    squares. Large weights count for more, since they matter more to a model."""
    sizes = abs(runs)
    weights = sizes + sizes.mean(-1, keepdims=True)
    weights /= np.maximum(weights.sum(-1, keepdims=True), np.finfo(F32).tiny)
    mean, table = np.vecdot(weights, runs), np.array(format_.codes.table or (), F32)
    for _ in range(_REFINEMENTS):
        codes = _codes(runs, step, low, format_)
        levels = table[codes] if table.size else codes - np.float32(format_.zero)
        weighted = weights * levels
        cross, square = np.vecdot(weighted, runs), np.vecdot(weighted, levels)
        if format_.offsets:
            level = np.vecdot(weights, levels)
            slope = (cross - level * mean) / (square - level * level)
            low = np.where(np.isfinite(slope), np.minimum(mean - slope * level, 0), low)
            cross -= low * level
        step = np.where(square > 0, cross / square, step)
    return step, low


def _steps(runs: Array, format_: Format) -> tuple[Array, Array]:
    """Returns each run's ideal scale and offset."""
    table, top = format_.codes.table, (1 << format_.codes.bits) - 1
    if format_.offsets:
        low = runs.min(-1) if format_.sign > 0 else np.minimum(runs.min(-1), 0)
        return (runs.max(-1) - low) / top, low
    extreme, zeros = _extremes(runs)[..., 0], np.zeros(runs.shape[:-1], F32)
    if format_.scales[0].table and table:  # a power of two
        return np.exp2(np.floor(np.log2(abs(extreme))) - int(np.log2(max(table)))), zeros
    if table or format_.zero:  # the extreme gets the lowest code, which has no mirror image
        return extreme / (min(table) if table else -format_.zero), zeros
    return abs(extreme) / (top // 2), zeros


def _extremes(values: Array) -> Array:
    return np.take_along_axis(values, abs(values).argmax(-1, keepdims=True), -1)


def _store(ideal: Array, parts: Sequence[Field], blocks: Array) -> Array:
    """Writes the nearest that a float can hold, alone or times a small integer for each run, and
    returns its value."""
    outer, *rest = parts
    if outer.table:
        table = np.array(outer.table, F32)
        outer.write(codes := np.searchsorted(table[:-1], ideal).astype(U8), blocks)
        return table[codes]
    if not rest:
        outer.write(stored := ideal.astype(outer.dtype), blocks)
        return stored.astype(F32)
    (inner,), largest = rest, dtypes.largest(dtypes.as_dtype(rest[0].dtype))
    top = max(inner.table) if inner.table else min((1 << inner.bits) - 1, largest)
    unit = _store(abs(ideal).max(-1, keepdims=True) / top, [outer], blocks)
    counts = np.where(unit == 0, 0, np.rint(ideal / unit).clip(-top, top))
    inner.write((counts - min(inner.table or [0])).astype(inner.dtype), blocks)
    return unit * counts


def _nearest(units: Array, format_: Format) -> Array:
    if format_.codes.table:
        values, codes = np.unique(format_.codes.table, return_index=True)
        return codes.astype(U8)[np.searchsorted((values[1:] + values[:-1]) / 2, units)]
    if dtypes.as_dtype(cast(Field, format_.codes).dtype) == I8:
        return (units.astype(float) + np.copysign(0.5, units)).astype(I8)
    top = (1 << format_.codes.bits) - 1
    return (units + np.float32(format_.zero + 0.5)).clip(0, top).astype(U8)
