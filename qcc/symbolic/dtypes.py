"""The element types of the graph language."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from qcc.support.errors import InvalidType

DType = np.dtype[Any]
Array = NDArray[Any]

BOOL: DType = np.dtype("bool")
I4: DType = np.dtype(ml_dtypes.int4)
I8: DType = np.dtype("int8")
I16: DType = np.dtype("int16")
I32: DType = np.dtype("int32")
I64: DType = np.dtype("int64")
U8: DType = np.dtype("uint8")
U16: DType = np.dtype("uint16")
U32: DType = np.dtype("uint32")
U64: DType = np.dtype("uint64")
F16: DType = np.dtype("float16")
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype("float32")
F64: DType = np.dtype("float64")

SIGNED = (I8, I16, I32, I64)
UNSIGNED = (U8, U16, U32, U64)
INTEGERS = SIGNED + UNSIGNED
FLOATS = (F16, BF16, F32, F64)
COMPUTED = (BOOL, *INTEGERS, *FLOATS)
ALL = (*COMPUTED, I4)
"""int4 is only stored and cast. It is the low half of a byte, unless a `Storage` packs it."""

_CANONICAL = {dtype: dtype for dtype in ALL}


def as_dtype(value: Any) -> DType:
    """Returns the supported dtype, in native byte order, for a name, a type or a dtype."""
    try:
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is not None and not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if dtype is None or dtype not in _CANONICAL:
        shown = repr(value) if dtype is None else str(dtype)
        raise InvalidType(f"unsupported dtype {shown}; expected one of {', '.join(map(str, ALL))}")
    return _CANONICAL[dtype]


def unsigned_like(dtype: DType) -> DType:
    """Returns the unsigned integer type of the same size as `dtype`."""
    return UNSIGNED[dtype.itemsize.bit_length() - 1]


def signed_like(dtype: DType) -> DType:
    return SIGNED[dtype.itemsize.bit_length() - 1]


def integer_range(dtype: DType) -> tuple[int, int]:
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def cast(values: Array, dtype: DType) -> Array:
    """Casts like `astype`, but always defined: floats saturate into integers, and NaN gives 0."""
    if I4 in (values.dtype, dtype) and values.dtype != dtype:
        saturates = values.dtype in FLOATS
        wide = cast(values, I8) if saturates else values.astype(I8)
        return np.asarray(np.clip(wide, -8, 7) if saturates else wide).astype(dtype)
    if values.dtype not in FLOATS or dtype not in INTEGERS:
        with np.errstate(all="ignore"):
            return values.astype(dtype, copy=False)
    low, high = integer_range(dtype)
    with np.errstate(all="ignore"):
        wide = np.trunc(np.nan_to_num(values.astype(F64), nan=0.0))
    # `high` may have no float64, but the power of two above it has.
    above = wide >= float(high + 1)
    inside = np.where(above, 0.0, np.maximum(wide, float(low))).astype(dtype)
    return np.where(above, np.array(high, dtype), inside)
