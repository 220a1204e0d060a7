"""The CPU targets, weakest first within each architecture. A new machine is a new row."""

import platform
import sys
from dataclasses import replace

from qcc.symbolic.dtypes import BF16, I8, I16, I32, U8
from qcc.targets.atom import Atom, along_k, dot_product, matrix_product, multiply_adds
from qcc.targets.target import Caches, Target

_SYSTEM = "apple-darwin" if sys.platform == "darwin" else "unknown-linux-gnu"
X86, ARM = f"x86_64-{_SYSTEM}", f"aarch64-{_SYSTEM}"
HOST_TRIPLE = ARM if platform.machine().lower() in ("aarch64", "arm64") else X86

_YMM, _ZMM, _TMM = 0x6, 0xE6, 0x60000
CPUID = {
    "fma": (1, 0, "c", 12, _YMM), "avx": (1, 0, "c", 28, _YMM), "f16c": (1, 0, "c", 29, _YMM),
    "bmi": (7, 0, "b", 3, 0), "avx2": (7, 0, "b", 5, _YMM), "bmi2": (7, 0, "b", 8, 0),
    "avx512f": (7, 0, "b", 16, _ZMM), "avx512dq": (7, 0, "b", 17, _ZMM),
    "avx512bw": (7, 0, "b", 30, _ZMM), "avx512vl": (7, 0, "b", 31, _ZMM),
    "avx512vnni": (7, 0, "c", 11, _ZMM), "avxvnni": (7, 1, "a", 4, _YMM),
    "amx-bf16": (7, 0, "d", 22, _TMM), "amx-tile": (7, 0, "d", 24, _TMM),
    "amx-int8": (7, 0, "d", 25, _TMM), "avx512vp2intersect": (7, 0, "d", 8, _ZMM),
    "avx512bf16": (7, 1, "a", 5, _ZMM), "sse4a": (0x80000001, 0, "c", 6, 0),
}  # fmt: skip
"""Each feature's leaf, subleaf, register and bit, and the state that the system must save."""
# LLVM has no intrinsic for these, and llvmlite assembles inline code only for its own machine.
X86_ROUTINES = {
    # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid;
    # mov [r8], eax; mov [r8+4], ebx; mov [r8+8], ecx; mov [r8+12], edx; pop rbx; ret
    "cpuid": "53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 4189500c 5b c3",
    "xgetbv": "31c9 0f01d0 c3",  # xor ecx, ecx; xgetbv; ret
    "arch_prctl": "b89e000000 0f05 c3",  # mov eax, 158; syscall; ret
}
OSXSAVE = 27
"""The bit, in ecx of leaf 1, that allows `xgetbv`."""
AMX_PERMISSION = 0x1023, 18
"""Linux's `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`."""
HWCAP = {"neon": (16, 1), "dotprod": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}
"""Each feature's entry in Linux's auxiliary vector, and its bit."""

_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_NATIVE = frozenset({"fma", "round", "f16"})
_SCALING = _NATIVE | {"fraction", "scale", "lookup"}

# Without a dot-product instruction, operands are widened to 16 bits.
_PAIRS = dot_product("pairs.i16", 4, 2, I16, I16, cycles=1)
_WIDEN = dot_product("widen.i16", 4, 1, I16, I16)
_VPMADDWD_256 = dot_product("vpmaddwd.256", 8, 2, I16, I16, "llvm.x86.avx2.pmadd.wd", "lhs, rhs")
_VPMADDWD_512 = dot_product(
    "vpmaddwd.512", 16, 2, I16, I16, "llvm.x86.avx512.pmaddw.d.512", "lhs, rhs", cycles=1
)
# This takes bytes as they are, but saturates a pair's sum at 16 bits: 2 * 255 * 64 just fits.
_VPMADDUBSW_256, _VPMADDUBSW_512 = (
    replace(
        dot_product(f"vpmaddubsw.{32 * n}", n, 4, U8, I8, name, "lhs, rhs", 2 * wide.cycles),
        widening=wide.intrinsic, largest_rhs=64, scratch_registers=2,
    )
    for n, name, wide in (
        (8, "llvm.x86.avx2.pmadd.ub.sw", _VPMADDWD_256),
        (16, "llvm.x86.avx512.pmaddubs.w.512", _VPMADDWD_512),
    )
)  # fmt: skip


def _for_small_codes(atom: Atom) -> tuple[Atom, ...]:
    """With weights of a few bits as the unsigned operand, 16 bits hold the sums of several
    steps."""
    swapped = replace(atom, dtypes=(I8, U8, I32), form="rhs, lhs")
    return tuple(
        replace(
            swapped, name=f"{atom.name}.u{bits}", largest_rhs=2**bits - 1, chain=2 ** (7 - bits),
            cycles=atom.cycles * (2 + 2 ** (bits - 7)) / 3,
        )
        for bits in (4, 5, 6)
    )  # fmt: skip


_VPDPBUSD_256 = dot_product("vpdpbusd.256", 8, 4, U8, I8, "llvm.x86.avx512.vpdpbusd.256")
_VPDPBUSD_512 = dot_product("vpdpbusd.512", 16, 4, U8, I8, "llvm.x86.avx512.vpdpbusd.512")
_SWAPPED_256, _SWAPPED_512 = (
    replace(atom, name=f"{atom.name}.swapped", dtypes=(I8, U8, I32), form="acc, rhs, lhs")
    for atom in (_VPDPBUSD_256, _VPDPBUSD_512)
)
_VPDPWSSD_256 = dot_product("vpdpwssd.256", 8, 2, I16, I16, "llvm.x86.avx512.vpdpwssd.256")
_VPDPWSSD_512 = dot_product("vpdpwssd.512", 16, 2, I16, I16, "llvm.x86.avx512.vpdpwssd.512")
_VNNI_256 = _VPDPBUSD_256, _SWAPPED_256, _VPDPWSSD_256
_VNNI_512 = _VPDPBUSD_512, _SWAPPED_512, _VPDPWSSD_512
_SDOT = dot_product("sdot", 4, 4, I8, I8, "llvm.aarch64.neon.sdot.v4i32.v16i8")

_MMLA = tuple(
    matrix_product(name, (2, 2, 8), 8, lhs, rhs, f"llvm.aarch64.neon.{name}.v4i32.v16i8")
    for name, lhs, rhs in (("smmla", I8, I8), ("usmmla", U8, I8), ("ummla", U8, U8))
)
_VDPBF16PS = replace(
    dot_product("vdpbf16ps.512", 16, 2, BF16, BF16, "llvm.x86.avx512bf16.dpbf16ps.512"),
    word="bfloat",
)
_BFMMLA = replace(
    matrix_product("bfmmla", (2, 2, 4), 4, BF16, BF16, "llvm.aarch64.neon.bfmmla"), word="bfloat"
)
_AMX = tuple(
    replace(
        matrix_product(name, (16, 16, 16 * word), word, lhs, rhs, f"llvm.x86.{name}.internal"),
        form="tiles", cycles=16, registers=8,
    )
    for name, word, lhs, rhs in (
        ("tdpbusd", 4, U8, I8), ("tdpbsud", 4, I8, U8), ("tdpbssd", 4, I8, I8),
        ("tdpbf16ps", 2, BF16, BF16),
    )
)  # fmt: skip

# Half as deep, for groups of 32.
_AMX += tuple(
    replace(atom, name=f"{atom.name}.32", shape=half.shape, layouts=half.layouts)
    for atom in _AMX[1:3]
    for half in [matrix_product("", (16, 16, 32), 4, I8, I8, "")]
)

_PORTABLE = "portable 128-bit vectors, for any CPU of this architecture"
_GENERIC_X86 = Target("generic", _PORTABLE, X86, "x86-64", (), 16, 16, (_PAIRS,))
_GENERIC_ARM = Target("generic", _PORTABLE, ARM, "generic", (), 16, 32, (_WIDEN,), _NATIVE)

_INTEGER_TARGETS = (
    _GENERIC_ARM if HOST_TRIPLE == ARM else _GENERIC_X86,
    Target(
        "avx2", "x86-64 with AVX2; int8 is widened to 16 bits",
        X86, "x86-64", _AVX2, 32, 16, (_VPMADDWD_256, _VPMADDUBSW_256), _NATIVE,
        Caches(l2=512 * 1024), smallest_masked=4,
    ),
    Target(
        "avx512", "x86-64 with AVX-512; int8 is widened to 16 bits",
        X86, "x86-64", _AVX512, 64, 32, (_VPMADDWD_512, _VPMADDUBSW_512), _SCALING,
        smallest_masked=1,
    ),
    Target(
        "avx-vnni", "x86-64 with the 256-bit int8 dot product",
        X86, "x86-64", (*_AVX2, "avxvnni"), 32, 16, _VNNI_256, _NATIVE,
        smallest_masked=4,
    ),
    Target(
        "avx512-vnni", "x86-64 with the 512-bit int8 dot product",
        X86, "x86-64", (*_AVX512, "avx512vnni"), 64, 32, _VNNI_512, _SCALING,
        smallest_masked=1,
    ),
    Target(
        "avx512-bf16", "x86-64 with the 512-bit int8 and bfloat16 dot products",
        X86, "x86-64", (*_AVX512, "avx512vnni", "avx512bf16"), 64, 32,
        (*_VNNI_512, _VDPBF16PS), _SCALING,
        smallest_masked=1,
    ),
    Target(
        "amx", "x86-64 with tile registers, for int8 and bfloat16",
        X86, "x86-64", (*_AVX512, "avx512vnni", "amx-tile", "amx-int8", "amx-bf16"), 64, 32,
        (*_VNNI_512, *_AMX), _SCALING,
        Caches(48 * 1024, 2048 * 1024), smallest_masked=1,
    ),
    Target(
        "neon", "AArch64; int8 is widened to 16 bits",
        ARM, "generic", ("neon",), 16, 32, (_WIDEN,), _NATIVE, proven=False,
    ),
    Target(
        "neon-dot", "AArch64 with the int8 dot product",
        ARM, "generic", ("neon", "dotprod"), 16, 32, (_SDOT,), _NATIVE, proven=False,
    ),
    Target(
        "neon-i8mm", "AArch64 with the int8 matrix product",
        ARM, "generic", ("neon", "dotprod", "i8mm"), 16, 32, (_SDOT, *_MMLA), _NATIVE, proven=False,
    ),
    Target(
        "neon-bf16", "AArch64 with the int8 and bfloat16 matrix products; only by name",
        ARM, "generic", ("neon", "dotprod", "i8mm", "bf16"), 16, 32, (_SDOT, *_MMLA, _BFMMLA),
        _NATIVE, proven=False, default=False,
    ),
)  # fmt: skip


_BYTE_SHUFFLES = {
    (X86, 32): "llvm.x86.avx2.pshuf.b",
    (X86, 64): "llvm.x86.avx512.pshuf.b.512",
    (ARM, 16): "llvm.aarch64.neon.tbl1.v16i8",
}


def _with_derived_atoms(target: Target) -> Target:
    dots = (
        along_k(a)
        for a in target.atoms
        if a.shape[0] == 1 and a.dtypes[2] == I32 and not a.largest_rhs
    )
    floats = multiply_adds(target.vector_bytes, "fma" in target.native)
    if target.vector_bytes == 64:  # for short rows
        floats += tuple(replace(atom, name=f"{atom.name}.256") for atom in multiply_adds(32))
    codes = (a for atom in target.atoms if atom.widening for a in _for_small_codes(atom))
    shuffle = _BYTE_SHUFFLES.get((target.triple, target.vector_bytes))
    return replace(target, atoms=(*target.atoms, *floats, *dots, *codes), byte_shuffle=shuffle)


CPU_TARGETS = tuple(map(_with_derived_atoms, _INTEGER_TARGETS))
