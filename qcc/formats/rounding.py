"""Rounds a float matrix to a format, with no calibration. What a format has decides the rule."""

from dataclasses import replace
from typing import Any

import numpy as np

from qcc.formats import checkpoints, gguf
from qcc.formats.layout import Field, Format, centred
from qcc.frontend.builders.blocks.weights import Weight
from qcc.frontend.trace.functions import quantize_blocks
from qcc.runtime.arguments import as_array
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import E4M3, F32, FLOATS, I8, I16, U8, Array

_FP8_BLOCK = 128, 128
_LARGEST = dtypes.largest(F32)


def quantize(array: Any, type: Any) -> Weight:
    """Rounds an (n, k) matrix to one of GGUF's types, or to "FP8" in blocks of 128 x 128."""
    matrix = as_array(array, "array")
    if matrix.dtype not in FLOATS or matrix.ndim != 2:
        raise InvalidType(f"quantize takes a matrix of floats, got {matrix.dtype}{matrix.shape}")
    with np.errstate(all="ignore"):
        if not np.isfinite(matrix := matrix.astype(F32, copy=False)).all():
            raise InvalidValue("the matrix has NaN or an infinity")
        if str(type).upper() == "FP8":
            return checkpoints.from_fp8(*quantize_blocks(matrix, _FP8_BLOCK, dtype=E4M3))
        name, format_ = gguf.named(type)
        if matrix.shape[1] % format_.elements:
            raise InvalidValue(
                f"{name} takes rows of a multiple of {format_.elements}, got {matrix.shape[1]}"
            )
        weight = _rounded(matrix, format_)
    if not all(
        np.isfinite(part).all() for part in (weight.scale, weight.offset) if part is not None
    ):
        raise InvalidValue(f"the matrix is too large for the float16 scales of {name}")
    return weight


def _rounded(matrix: Array, format_: Format) -> Weight:
    (n, k), group = matrix.shape, format_.elements // format_.groups
    runs = matrix.reshape(-1, format_.groups, group)
    step, low = _steps(runs, format_)
    scale, offset = _stored(step, format_.scales), None
    if format_.offsets:
        offset = format_.sign * _stored(format_.sign * low, format_.offsets)
    if format_.scales[1:] or format_.codes.table:  # these lose too much in storage to ignore it
        step, low = scale, low if offset is None else offset
    inverse = np.where(step == 0, 0, 1 / step).clip(-_LARGEST, _LARGEST)
    units = (runs - low[..., None]) * inverse[..., None]
    codes, zero = _nearest(units, format_)
    nbytes, shape = len(runs) * format_.size, (n, k // group)
    weight = Weight(codes.reshape(n, k), group, scale.reshape(shape), nbytes, np.array(zero, I16))
    return weight if offset is None else replace(weight, offset=offset.reshape(shape))


def _steps(runs: Array, format_: Format) -> tuple[Array, Array]:
    """Returns each run's ideal scale and offset."""
    table, top = format_.codes.table, (1 << format_.codes.places.shape[1]) - 1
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


def _stored(ideal: Array, parts: Any) -> Array:
    """Returns the nearest that a float can hold, alone or times a small integer for each run."""
    outer: Field = parts[0]
    if outer.table:
        return ideal.clip(min(outer.table), max(outer.table))
    if not parts[1:]:
        return ideal.astype(outer.dtype).astype(F32)
    inner: Field = parts[1]
    top = min((1 << inner.places.shape[1]) - 1, dtypes.largest(dtypes.as_dtype(inner.dtype)))
    unit = (abs(ideal).max(-1, keepdims=True) / top).astype(outer.dtype).astype(F32)
    return unit * np.where(unit == 0, 0, np.rint(ideal / unit).clip(-top, top))


def _nearest(units: Array, format_: Format) -> tuple[Array, int]:
    """Returns the codes as a `Weight` holds them, and their zero point."""
    if format_.codes.table:
        values = np.unique(format_.codes.table)
        return values.astype(I8)[np.searchsorted((values[1:] + values[:-1]) / 2, units)], 0
    if dtypes.as_dtype(format_.codes.dtype) == I8:
        return np.trunc(units.astype(float) + np.copysign(0.5, units)).astype(I8), 0
    bits = format_.codes.places.shape[1]
    codes = (units + np.float32(format_.zero + 0.5)).clip(0, (1 << bits) - 1).astype(U8)
    return centred(codes, bits), format_.zero - (1 << bits - 1)
