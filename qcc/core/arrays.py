"""Addresses and alignment of NumPy arrays."""

import ctypes
import math
from collections.abc import Callable, Sequence

import numpy as np

from qcc.core.dtypes import Array, DType

ALIGNMENT = 64
"""Bytes. Constants and scratch buffers start at a multiple of this."""


def _pointer_reader() -> Callable[[Array], ctypes.c_void_p]:
    """`array.ctypes.data` takes microseconds. In NumPy's C API the data pointer is the first
    field after the object's header, so read it from there, once that is seen to work."""
    at, header = ctypes.c_void_p.from_address, object.__basicsize__
    probe = np.empty(4)[1:]
    if at(id(probe) + header).value == probe.ctypes.data:
        return lambda array: at(id(array) + header)
    return lambda array: ctypes.c_void_p(array.ctypes.data)


pointer = _pointer_reader()
"""An array's data pointer. It is valid only while the array object itself is alive."""


def address(array: Array) -> int:
    return pointer(array).value or 0


def aligned_empty(shape: Sequence[int], dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % ALIGNMENT)


def aligned(array: Array) -> Array:
    if array.flags.c_contiguous and address(array) % ALIGNMENT == 0:
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
