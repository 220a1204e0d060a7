"""What one core can do at best: the atom in a loop of its own, and a streaming read."""

import ctypes
import functools
import math
import re

import numpy as np

from qcc import targets
from qcc.backends import arithmetic, codegen, cpu, llvm, matrix_registers
from qcc.core.arrays import address, aligned_empty
from qcc.core.layout import count
from qcc.runtime import loader


def _accumulators(atom):
    return 4 if atom.registers else 12


def _native(build, target="host"):
    """Compile `void run(ptr data, i64 steps)`."""
    target = targets.find(target)
    module = cpu.new_module(target)
    f = llvm.Function(module, "run", "void")
    data, steps = f.parameter("ptr", "data"), f.parameter("i64", "steps")
    for value in build(f, target, data, steps):
        f.do(f"store volatile {value}, {data}")
    f.finish()
    library = loader.link(codegen.object_file(str(module), target), {}, ["run"])
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library["run"])
    return lambda array, steps, _keep=library: run(address(array), steps)


def _opaque(f, value):
    """The same value, which LLVM must treat as new. It costs no instruction."""
    if matrix_registers.fits(value.type):
        return value
    register = "v" if "x86" in f.module.parts["triple"] else "w"
    return f.emit(value.type, f'call {value.type} asm sideeffect "", "={register},0"({value})')


def _atom_loop(atom, f, target, data, steps):
    lhs, rhs, acc = (
        f.load(llvm.vector(count(layout.element), arithmetic.element(dtype)), data)
        for layout, dtype in zip(atom.layouts, atom.dtypes, strict=True)
    )

    def body(_, carried):
        left, *sums = carried
        for number, old in enumerate(sums):
            left = _opaque(f, left)
            sums[number] = arithmetic.mma(f, atom, left, rhs, old)
        return [left, *sums]

    return f.loop(
        "step", steps, [lhs, *(_opaque(f, acc) for _ in range(_accumulators(atom)))], body
    )


def _read_loop(f, target, data, steps):
    type_ = llvm.vector(32, "i64")

    def body(step, carried):
        return [f.binary("xor", carried[0], f.load(type_, f.advance(data, step, type_), 64))]

    return f.loop("step", steps, [llvm.Value(type_, "zeroinitializer")], body)


def atom_of(program):
    return targets.find(program.target).atom(re.search(r'atom "(.*?)"', program.ir("legalize"))[1])


def multiplier(atom, target="host"):
    """A call that only repeats the atom, and its operations. A multiply-add counts as two."""
    run, data = (
        _native(functools.partial(_atom_loop, atom), target),
        aligned_empty([1024], np.dtype("u1")),
    )
    data[:] = 3
    return lambda: run(data, 100_000), 2 * math.prod(atom.shape) * _accumulators(atom) * 100_000


def reader(size):
    """A call that reads so many bytes, from wherever that much data stays."""
    run, data = _native(_read_loop), aligned_empty([size], np.dtype("u1"))
    data[:] = 1
    return lambda: run(data, size // 256)
