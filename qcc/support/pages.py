"""Mapped memory: machine code, and files."""

import ctypes
import mmap
import os
import platform
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

from qcc.support.arrays import Array, FileBytes, address, as_bytes, is_mapped
from qcc.support.errors import Unavailable

IS_X86_LINUX = sys.platform == "linux" and platform.machine() == "x86_64"
"""Where qcc runs code without LLVM's library."""
_FEWEST_RELEASED_BYTES = 2**20


class CodePages:
    """Pages of machine code, never writable and executable at once, and freed when dropped."""

    def __init__(self, size: int, content: Callable[[int], bytes | bytearray]):
        """Fills the pages with `content(address)`, so that code can be linked for its address."""
        self._memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._memory[:size] = content(self.address)
        place = ctypes.c_void_p(self.address), ctypes.c_size_t(len(self._memory))
        if ctypes.CDLL(None).mprotect(*place, mmap.PROT_READ | mmap.PROT_EXEC):
            raise Unavailable("this system does not let a process run code that it has generated")


def mapped(file: BinaryIO) -> memoryview:
    """Maps a file for reading, until the last view of it is dropped. Python's `mmap` would hold a
    descriptor for as long, and a process often has only 1024."""
    if not (size := os.fstat(file.fileno()).st_size):
        return memoryview(b"")
    system, length = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(size)
    system.mmap.restype = ctypes.c_ssize_t
    options = mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_int64(0)
    if (start := system.mmap(None, length, *options)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    kind: Any = type("Mapped", (ctypes.c_uint8 * size, FileBytes), {})
    content = kind.from_address(start)
    weakref.finalize(content, system.munmap, ctypes.c_void_p(start), length).atexit = False
    return memoryview(content).cast("B").toreadonly()


def release(array: Array) -> None:
    """Drops the pages of a dense array that is mapped from a file. A later read maps them again."""
    if array.nbytes >= _FEWEST_RELEASED_BYTES and array.flags.forc and is_mapped(array):
        start = address(array) // mmap.PAGESIZE * mmap.PAGESIZE
        size = ctypes.c_size_t(address(array) + array.nbytes - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)


def release_heap() -> None:
    """Returns freed memory to the system. glibc keeps what lies between live blocks until asked."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def is_readable(array: Array) -> bool:
    """Whether a dense array's mapped file is still long enough. The system tries the last byte, and
    reports an error where a read in this process would end it with SIGBUS."""
    ends = os.pipe()
    try:
        os.write(ends[1], as_bytes(array)[-1:].data)
    except OSError:
        return False
    finally:
        for end in ends:
            os.close(end)
    return True
