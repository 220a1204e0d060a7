"""Linking compiled code into the process, and asking the CPU what it has."""

import ctypes
import gc
import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

import qcc
from qcc.runtime.cpu import elf, loader, orc
from qcc.support import pages
from qcc.targets import host
from qcc.targets.cpu import CPUID

on_x86_linux = pytest.mark.skipif(not pages.IS_X86_LINUX, reason="LLVM does this elsewhere")

CALLS = """
@given = external global i64
@table = private constant [2 x i64] [i64 300, i64 4000], align 256
declare i64 @labs(i64)
define i64 @twice(i64 %x) noinline { %y = add i64 %x, %x  ret i64 %y }
define i64 @run(i64 %n) {
  %a = load i64, ptr @given
  %b = call i64 @labs(i64 %a) nobuiltin
  %c = call i64 @twice(i64 %b)
  %p = getelementptr i64, ptr @table, i64 %n
  %d = load i64, ptr %p
  %e = add i64 %c, %d
  ret i64 %e
}
"""
COUNTS = """
@count = internal global i64 0
define i64 @run(i64 %n) { %old = atomicrmw add ptr @count, i64 %n monotonic  ret i64 %old }
"""


def function(library):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library["run"])


@pytest.mark.parametrize("link", [pytest.param(elf.Library, marks=on_x86_linux), orc.link])
def test_imports_calls_and_constants(link):
    given = np.array([-21])
    library = link(orc.compile_text(CALLS), {"given": given.ctypes.data}, ["run"])
    assert list(map(function(library), (0, 1))) == [342, 4042]


def test_variables_go_to_the_full_linker():
    library = loader.link(orc.compile_text(COUNTS), {}, ["run"])
    assert list(map(function(library), (5, 2, 0))) == [0, 5, 7]


@pytest.mark.parametrize("kept", [None, 40, 700])
def test_a_missing_symbol_or_a_broken_object_is_refused(kept):
    with pytest.raises(qcc.Error, match="the compiled code cannot be loaded"):
        loader.link(orc.compile_text(CALLS)[:kept], {}, ["run"])


@on_x86_linux
def test_code_is_not_writable_and_goes_with_its_library():
    def permissions(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if start <= address < end:
                return line.split()[1]

    library = loader.link(orc.compile_text(CALLS), {"given": 8}, ["run"])
    assert permissions(address := library["run"]) == "r-xp"
    del library
    gc.collect()
    assert permissions(address) != "r-xp"


@on_x86_linux
def test_the_features_are_those_that_llvm_finds():
    found = {name for name, on in llvm.get_host_cpu_features().items() if on}
    assert host._from_cpuid() == found & CPUID.keys()


@on_x86_linux
def test_cached_code_runs_without_llvm(tmp_path):
    script = """if True:
        import sys, numpy as np, qcc
        x = np.arange(6.0)
        program = qcc.compile(lambda x: np.exp(x - x) * 3, x, threads=2)
        print(program(x).sum() + program(x).sum(), "llvmlite.binding" in sys.modules)
    """
    environment = os.environ | {"QCC_CACHE_DIR": str(tmp_path), "QCC_CACHE_MB": "10"}
    command = [sys.executable, "-c", script]
    runs = [subprocess.check_output(command, env=environment, text=True) for _ in range(2)]
    assert runs == ["36.0 True\n", "36.0 False\n"]
