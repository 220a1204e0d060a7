"""What a program with loops, or with sizes from data, takes besides its arrays: an allocator, room
for the results that it allocates, and a way to notice Ctrl-C."""

import ctypes
import math
import threading
import weakref
from collections.abc import Generator
from functools import cache

import numpy as np

from qcc.runtime import abi
from qcc.runtime.signature import Parameter, Signature
from qcc.symbolic.dtypes import U8, Array

_LIBC = ctypes.CDLL(None)
_LIBC.free.argtypes = [ctypes.c_void_p]

_ALLOCATOR = (ctypes.c_void_p * 3)(
    ctypes.cast(_LIBC.malloc, ctypes.c_void_p), ctypes.cast(_LIBC.free, ctypes.c_void_p), None
)
"""A `qcc_allocator`. Its context comes last, so these two functions can ignore it."""


class _Signals:
    """Lets native code run Python's signal handlers, and keeps what they raise.

    ctypes drops an exception that leaves a callback, and a function runs pending handlers before
    its first statement. So the callback resumes a generator, which waits inside a `try`.
    """

    def __init__(self) -> None:
        self.raised: list[BaseException] = []
        next(polls := self._polls())
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(polls.send)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0

    def _polls(self) -> Generator[int, object]:
        while True:
            try:
                while True:
                    yield len(self.raised)
            except GeneratorExit:
                return
            except BaseException as error:
                self.raised.append(error)


_signals = cache(_Signals)


class StructuredCall:
    """One call's extra arguments."""

    def __init__(self, signature: Signature):
        self._signature = signature
        self._monitor = (ctypes.c_int64 * (abi.MONITOR_SIZES + len(signature.bound)))()
        if threading.current_thread() is threading.main_thread():  # the only one that gets signals
            self._monitor[0] = _signals().address
        extras = {abi.ALLOCATOR: _ALLOCATOR, abi.MONITOR: self._monitor}
        self.arguments = [extras[name] for name in signature.extras(is_exported=False)]

    @property
    def sizes(self) -> dict[str, int]:
        """After a failure, the sizes that the program had bound."""
        return dict(zip(self._signature.bound, self._monitor[abi.MONITOR_SIZES :], strict=True))


def interruption() -> BaseException:
    """Returns what a signal's handler raised, once a call has stopped for that."""
    raised = _signals().raised
    error, raised[:] = raised[0], []
    return error


def result_record(result: Parameter) -> Array:
    """Returns a `qcc_result`, with room for this result's shape."""
    return np.zeros(1 + len(result.shape), np.uint64)


def adopted(record: Array, result: Parameter) -> Array:
    """Returns the array that a call has allocated, which from now on owns its memory."""
    address, *shape = record.tolist()
    memory = (ctypes.c_uint8 * (math.prod(shape) * result.dtype.itemsize)).from_address(address)
    weakref.finalize(memory, _LIBC.free, address).atexit = False
    return np.frombuffer(memoryview(memory), U8).view(result.dtype).reshape(shape)
