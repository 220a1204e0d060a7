"""Memory that holds machine code."""

import ctypes
import mmap
import platform
import sys
from collections.abc import Callable

from qcc.support.errors import Unavailable

IS_X86_LINUX = sys.platform == "linux" and platform.machine() == "x86_64"
"""Where qcc runs code without LLVM's library."""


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
