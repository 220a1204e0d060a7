"""The fast path for repeating a call on plain NumPy arrays. Its code is `shortcut.ll`."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from qcc.runtime.cpu import loader
from qcc.support import arrays
from qcc.symbolic.dtypes import DType

MAX_ARGUMENTS = 40
DENSE, WRITABLE = 0x101, 0x400  # NumPy's flags: C_CONTIGUOUS and ALIGNED, and WRITEABLE

# Offsets in CPython's objects, and in the PyArrayObject of NumPy's C API.
_HEADER = object.__basicsize__
_OFFSETS = {
    "TYPE": _HEADER - 8, "ITEMS": tuple.__basicsize__, "DATA": _HEADER, "RANK": _HEADER + 8,
    "SHAPE": _HEADER + 16, "DTYPE": _HEADER + 40, "FLAGS": _HEADER + 48,
}  # fmt: skip


def _offsets_hold() -> bool:
    def field(owner: object, name: str, kind: Any = ctypes.c_int64) -> int:
        return kind.from_address(id(owner) + _OFFSETS[name]).value

    probe = np.empty((3, 5))
    found = [field(probe, name) for name in ("TYPE", "DATA", "DTYPE")]
    found += [field(probe, name, ctypes.c_int32) for name in ("RANK", "FLAGS")]
    wanted = [id(np.ndarray), arrays.address(probe), id(probe.dtype), 2, probe.flags.num]
    held = (probe,)
    return found == wanted and field(held, "ITEMS") == id(probe)


@cache
def function() -> Callable[..., int] | None:
    """Returns the native fast path, which takes a tuple of the arrays, a `plan`, and the program's
    last three arguments as words. Returns None if the interpreter's objects are laid out
    otherwise."""
    if not _offsets_hold():
        return None
    numbers = range(MAX_ARGUMENTS)
    loads = "\n  ".join(f"%a{n} = call i64 @word(ptr %arguments, i64 {n})" for n in numbers)
    arguments = ", ".join(f"i64 %a{n}" for n in numbers)
    blanks = {"WRITABLE": WRITABLE, "COUNT": MAX_ARGUMENTS, "LOADS": loads, "ARGUMENTS": arguments}
    library = loader.link_source("shortcut.ll", _OFFSETS | blanks, "qcc_shortcut")
    library.detach()
    pointer = ctypes.c_void_p
    return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.py_object, pointer, pointer)(
        library["qcc_shortcut"]
    )


def words(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def plan(
    program: int, sizes: Sequence[int], forms: Sequence[tuple[tuple[int, ...], DType, bool]]
) -> Any:
    """Encodes what the fast path expects of a call. Each form is an array's shape and dtype, and
    whether it is written."""
    values = [program, id(np.ndarray), len(forms), len(sizes), *sizes]
    for shape, dtype, written in forms:
        values += [id(dtype), DENSE | WRITABLE * written, math.prod(shape) * dtype.itemsize]
        values += [len(shape), *shape]
    return words(values)
