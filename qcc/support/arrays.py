"""Addresses and alignment of NumPy arrays."""

import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]

ALIGNMENT = 64
"""Bytes. Constants and scratch buffers start at a multiple of this."""
_HUGE_PAGE = 2**21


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


def long_lived_empty(shape: Sequence[int], dtype: DType) -> Array:
    """Allocates packed weights or a workspace: in huge pages, if it is large and the system allows
    them, since a kernel that streams through small pages misses the TLB every 4 KiB."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_empty(shape, dtype)
    pages = _anonymous_pages(size + _HUGE_PAGE)
    start = -address(np.frombuffer(pages, np.uint8)) % _HUGE_PAGE
    with suppress(OSError):  # the kernel was built without them
        pages.madvise(mmap.MADV_HUGEPAGE, start, size)
    return np.ndarray(shape, dtype, pages, start)


def sparse_empty(shape: Sequence[int], dtype: DType) -> Array:
    """Allocates an array that takes memory only where it is written. NumPy would ask for huge
    pages, each of which is committed whole by its first write."""
    memory = _anonymous_pages(math.prod(shape) * dtype.itemsize)
    with suppress(OSError, AttributeError):  # the system has no huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray(shape, dtype, memory)


def discard(part: Array) -> None:
    """Gives up the whole pages in a dense part of a `sparse_empty` array. They then read as 0."""
    memory: Any = part
    while isinstance(memory, np.ndarray):
        memory = memory.base
    start = address(part) - address(np.frombuffer(memory, np.uint8))
    first, end = -(-start // mmap.PAGESIZE), (start + part.nbytes) // mmap.PAGESIZE
    if end > first:
        memory.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE)


def _anonymous_pages(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"{size} bytes: {error}") from None


def long_lived_zeros(shape: Sequence[int], dtype: DType) -> Array:
    array = long_lived_empty(shape, dtype)
    if not isinstance(array.base, mmap.mmap):  # fresh pages are zero already
        array.view(np.uint8).fill(0)
    return array


def _owner(array: Array) -> Any:
    """Returns what holds an array's memory, or None if that is NumPy."""
    owner: Any = array
    while isinstance(owner, memoryview) or hasattr(owner, "base"):  # `as_strided` adds a wrapper
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner


def is_mapped(array: Array) -> bool:
    """Whether an array is a view of a file that is mapped for reading only."""
    owner = _owner(array)
    is_file = isinstance(owner, mmap.mmap) and memoryview(owner).readonly
    return is_file or isinstance(owner, FileBytes)


class FileBytes:
    """Marks the arrays that `pages.mapped` makes."""


def is_transposed(array: Array) -> bool:
    return array.flags.f_contiguous and not array.flags.c_contiguous


def owned(array: Array) -> Array:
    """Returns an array that stays as it is, whatever happens to a file that it is mapped from, or
    to another library's tensor that it views through DLPack."""
    is_borrowed = type(_owner(array)).__name__ == "PyCapsule"
    return _long_lived_copy(array) if is_borrowed or is_mapped(array) else array


def aligned(array: Array) -> Array:
    if array.flags.c_contiguous and address(array) % ALIGNMENT == 0:
        return array
    return _long_lived_copy(array)


def _long_lived_copy(array: Array) -> Array:
    copy = long_lived_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def as_bytes(array: Array) -> Array:
    """Flat, and a view if the array is dense."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def laid_out(parts: Sequence[Array]) -> tuple[list[int], list[bytes | memoryview]]:
    """Aligned offsets for arrays laid end to end, and the bytes. Equal arrays share theirs."""
    offsets: list[int] = []
    pieces: list[bytes | memoryview] = []
    seen: dict[tuple[int, bytes], list[tuple[Array, int]]] = {}
    end = 0
    for data in map(as_bytes, parts):
        similar = seen.setdefault((data.size, data[:: data.size // 61 + 1].tobytes()), [])
        offset = next((at for other, at in similar if np.array_equal(other, data)), None)
        if offset is None:
            similar.append((data, offset := end))
            pieces += [data.data, bytes(-data.size % ALIGNMENT)]
            end += data.size + -data.size % ALIGNMENT
        offsets.append(offset)
    return offsets, pieces


def is_masked(value: object) -> bool:
    """Without importing `numpy.ma`, which takes 10 ms."""
    return "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)
