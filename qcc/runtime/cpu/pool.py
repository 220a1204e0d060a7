"""The native thread pool, which every program in the process shares. Its code is `pool.ll`."""

import ctypes
import os
import threading

import numpy as np

from qcc.runtime.cpu import loader
from qcc.support import arrays
from qcc.targets import host
from qcc.targets.cpu import ARM, HOST_TRIPLE, X86

_STATE_BYTES, _PLACE, _MUTEX, _CONDITION, _UPCOMING = 512, 144, 192, 320, 448
_SPINS = 4096
"""A helper spins this often before it sleeps. That takes about 100 microseconds, which is longer
than the gap between a model's layers, even in Python."""
_AHEAD = 2**18
"""An idle helper prefetches up to so many bytes of the next weights, which any L2 holds."""

_INSTRUCTIONS = {
    X86: {
        "PAUSE": "call void @llvm.x86.sse2.pause()",
        "SAVE_MODE": "call void @llvm.x86.sse.stmxcsr(ptr %mode)",
        "ADOPT_MODE": "call void @llvm.x86.sse.ldmxcsr(ptr %mode)",
    },
    ARM: {
        "PAUSE": "call void @llvm.aarch64.isb(i32 15)",
        "SAVE_MODE": "%fpcr = call i64 @llvm.aarch64.get.fpcr()\nstore i64 %fpcr, ptr %mode",
        "ADOPT_MODE": "%fpcr = load i64, ptr %mode\ncall void @llvm.aarch64.set.fpcr(i64 %fpcr)",
    },
}


class Pool(ctypes.Structure):
    """Mirrors the C struct `qcc_pool`. Only programs in this process know of the last field."""

    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("threads", ctypes.c_int32),
        ("context", ctypes.c_void_p),
        ("parallel_for", ctypes.c_void_p),
        ("upcoming", ctypes.c_void_p),
    )


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _place(helper: int) -> None:
    """Lets a new helper run on all of the process's cores, if OpenMP has bound its creator."""
    if cores := host.openmp_cores():
        size = 8 * (max(cores) // 64 + 1)
        mask = sum(1 << core for core in cores).to_bytes(size, "little")
        system = ctypes.CDLL(None)
        system.pthread_setaffinity_np(ctypes.c_void_p(helper), ctypes.c_size_t(size), mask)


class _Shared:
    def __init__(self) -> None:
        blanks = {**_INSTRUCTIONS[HOST_TRIPLE], "SPINS": _SPINS, "AHEAD": _AHEAD}
        self.library = loader.link_source("pool.ll", blanks, "qcc_parallel_for")
        self.state = arrays.aligned_empty([_STATE_BYTES], np.dtype(np.uint8))
        self.place = _place
        self.reset()
        os.register_at_fork(after_in_child=self.reset)
        # Helpers run this code and read this state until the process ends, so neither is freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self.library.detach()

    def reset(self) -> None:
        """Clears the pool's state. A forked child has no helpers, and starts its own on demand."""
        self.state[:] = 0
        self.state[_PLACE : _PLACE + 8] = np.frombuffer(bytes(self.place), np.uint8)
        system = ctypes.CDLL(None)
        system.pthread_mutex_init(ctypes.c_void_p(arrays.address(self.state) + _MUTEX), None)
        system.pthread_cond_init(ctypes.c_void_p(arrays.address(self.state) + _CONDITION), None)


_LOCK = threading.Lock()
_shared: _Shared | None = None


def pool(threads: int) -> Pool | None:
    """Returns the struct for a compiled function's `pool` argument, or None for one thread."""
    global _shared
    if threads == 1:
        return None
    with _LOCK:
        _shared = _shared or _Shared()
    context, function = arrays.address(_shared.state), _shared.library["qcc_parallel_for"]
    return Pool(ctypes.sizeof(Pool), threads, context, function, context + _UPCOMING)
