"""Targets for tests, which assume no instruction set, and calls that catch stray accesses."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np

import qcc
from qcc import targets
from qcc.runtime.cpu.native import Workspace
from qcc.targets import host
from qcc.targets.cpu import CPU_TARGETS

RUNNABLE = [
    target.name for target in reversed(CPU_TARGETS) if target.default and not host.missing(target)
]
"""The best first, so that the first seed of a property test runs on it."""


def imitating(name):
    """Another CPU's vectors, registers and atoms, spelled out in this machine's instructions. Those
    of a matrix unit stay as they are, for a model of it to run."""
    other, own = targets.find(name), targets.find("host")
    atoms = (a if a.registers else replace(a, intrinsic=None, widening=None) for a in other.atoms)
    shape = {"vector_bytes": other.vector_bytes, "registers": other.registers}
    return replace(
        own, name=f"like-{name}", spare_units=True, atoms=tuple(atoms), **shape,
        features=(*own.features, *(f for f in other.features if f.startswith("amx"))),
        byte_shuffle=own.byte_shuffle if own.vector_bytes == other.vector_bytes else None,
    )  # fmt: skip


CPUS = [*RUNNABLE, imitating("avx512-vnni"), imitating("neon-dot")]
ANYWHERE = [RUNNABLE[0], "sm_80", imitating("avx-vnni")]
EVERYWHERE = [*ANYWHERE, *RUNNABLE[1:]]


def compiled(function, *inputs, target, **options):
    simulate = str(target).startswith("sm_")
    return qcc.compile(function, *inputs, target=target, simulate=simulate, **options)


def run(program, *inputs):
    """The simulator checks every access by itself."""
    return program(*inputs) if program.target.startswith("sm_") else call_fenced(program, *inputs)


def name_of(target):
    return getattr(target, "name", target)


def fenced(array, at_end=True):
    """A copy that lies right against a page which may not be touched."""
    array, page = np.asarray(array), mmap.PAGESIZE
    inside = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for start in (0, page + inside):
        guard = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(page), 0) == 0
    start = page + (inside - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def call_fenced(program, *inputs, at_end=True):
    """Call with guard pages around every array, and with poison in the results and the scratch."""
    first = program(*inputs)
    results = first if isinstance(first, tuple) else (first,)
    native = program._call
    arrays, sizes = program.signature.split(inputs)
    size = native._bindings[*(array.shape for array in arrays), *sizes].workspace
    scratch = fenced(np.full(size, 0xA5, np.uint8), at_end)
    native._idle[:] = [Workspace(scratch, native._pool)]
    out = tuple(fenced(np.full_like(result, 7), at_end) for result in results)
    return program(*(fenced(array, at_end) for array in inputs), out=out)
