"""Objects, archives and libraries, used from C, C++ and Fortran."""

import ctypes
import re
import sys
from importlib.metadata import files
from pathlib import Path

import numpy as np
import pytest

import qcc
from qcc import simulator
from tests.support.data import assert_same_bits, integers, product
from tests.support.tools import need, shell

pytestmark = pytest.mark.usefixtures("here")

ROOT = Path(__file__).parent.parent
W = (np.arange(800) % 251 - 125).astype(np.int8).reshape(40, 20)
X, SHIFT = (np.arange(120) - 60).astype(np.int8).reshape(3, 40), np.arange(3, dtype=np.int32)
SPECS = qcc.Spec(("m", 40), "int8"), qcc.Spec(("m",), "int32")
STRICT = "-Wall", "-Wextra", "-Werror", "-pedantic"

CALLER = r"""
#include <stdio.h>
#include <stdlib.h>
#include "one.h"
#include "two.h"
static void backwards(void *context, void (*task)(void *, int32_t), void *args, int32_t workers) {
  ++*(int *)context;
  while (workers--) task(args, workers);
}
int main(void) {
  enum { M = 30000 };
  static int8_t x[M * 40];
  static int32_t shift[M], first[M * 20], second[M * 20];
  int calls = 0, i;
  qcc_pool pool = {sizeof(qcc_pool), 3, &calls, backwards};
  size_t size = one_workspace_size(M, &pool);
  char *memory = (char *)malloc(size + two_workspace_size(M, NULL)) + 1;
  for (i = 0; i < M * 40; i++) x[i] = (int8_t)(i % 120 - 60);
  for (i = 0; i < M; i++) shift[i] = i % 3;
  if (one_run(x, shift, first, M, memory, size, &pool) != QCC_SUCCESS || !calls) return 1;
  if (two_run(x, shift, second, M, memory, two_workspace_size(M, NULL), NULL)) return 2;
  if (one_run(NULL, shift, first, M, memory, size, NULL) != 161001) return 3;
  if (one_run(x, shift, first, M, NULL, size, NULL) != 161001) return 4;
  if (one_run(x, shift, first, M, memory, size - 1, &pool) != 161002) return 5;
  if (one_run(x, shift, first, -1, memory, size, NULL) != 161002) return 6;
  if (one_run(x, shift, first, INT64_C(1) << 47, memory, SIZE_MAX, NULL) != 161002) return 7;
  pool.parallel_for = NULL;
  if (one_run(x, shift, first, M, memory, size, &pool) != 161001) return 9;
  pool.struct_size = 8;
  if (one_run(x, shift, first, M, memory, size, &pool) != 161002) return 10;
  for (i = 0; i < M * 20; i++) if (first[i] != second[i % 60]) return 8;
  for (i = 0; i < 60; i++) printf("%d ", (int)first[i]);
  return 0;
}
"""


def layer(x, int):
    return x @ W + int[:, None]


@pytest.fixture(scope="module")
def program():
    return qcc.compile(layer, *SPECS)


@pytest.mark.parametrize(
    ("compiler", "flag", "ending"),
    [("cc", "-std=c99", "o"), ("c++", "-xc++", "a"), ("cc", "-fopenmp", "so")],
)
def test_two_objects_link_into_one_program(compiler, flag, ending, program):
    need(compiler)
    program.export(f"one.{ending}")
    program.export(f"two.{ending}", targets=["generic"])
    Path("main.c").write_text(CALLER)
    shell(compiler, flag, *STRICT, "-c", "main.c")
    shell(compiler, "main.o", f"./one.{ending}", f"./two.{ending}")
    printed = shell("./a.out").split()
    assert list(map(int, printed)) == (product(X, W) + SHIFT[:, None]).ravel().tolist()


def test_an_object_exports_only_its_own_names_and_has_no_state():
    qcc.compile(lambda x: qcc.gelu(x).astype("float16"), qcc.Spec(("m", 33), "f8")).export("act.o")
    symbols = [line.split()[-2:] for line in shell("nm", "act.o").splitlines()]
    assert all(name.startswith("act_") for kind, name in symbols if kind in "TRDBWV")
    assert {name for kind, name in symbols if kind == "U"} <= {"getauxval"}
    assert not [name for kind, name in symbols if kind in "dDbB"]


@pytest.mark.parametrize("example", ["c", "fortran"])
def test_the_examples(example, here):
    need("make", "cc", "gfortran")
    folder = ROOT / "examples" / example
    printed = shell("make", "-C", folder, f"BUILD={here}", f"QCC={sys.executable} -m qcc")
    assert "agrees" in printed


def test_any_names_make_valid_interfaces():
    def function(M, m, c_int, _, pool, stream, qcc_min, float, x_run, é):
        return M + m + c_int + _ + pool + stream + qcc_min + float + x_run + é

    qcc.compile(function, *[qcc.Spec(("m", "M"), "f4")] * 10).export("x.o", fortran=True)
    shell("cc", *STRICT, "-fsyntax-only", "x.h")
    shell("gfortran", "-std=f2008", "-Wall", "-Werror", "-fsyntax-only", "x.f90")


@pytest.mark.parametrize("name", ["", "1a", "a b", "a(){}", "a\n", "é", 3])
def test_a_name_must_be_an_identifier(name, program, here):
    with pytest.raises(qcc.Error, match="C identifier"):
        program.export("a.o", name)
    assert not list(here.iterdir())


def test_a_failed_export_changes_nothing(program, here, monkeypatch):
    for name in ("a.so", "a.h", "b.o"):
        Path(name).write_text("old")
    Path("b.h").mkdir()
    with pytest.raises(qcc.Error, match=r"b\.h: is a folder"):
        program.export("b.o")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(qcc.Error, match="needs the system's linker"):
        program.export("a.so")
    with pytest.raises(qcc.Error, match="one architecture"):
        program.export("b.o", targets=["avx2", "neon"])
    assert [path.read_text() for path in here.iterdir() if path.is_file()] == ["old"] * 3


DRIVER = """
#include <string.h>
#include <stdlib.h>
#include "k.h"
CUresult (*launch)(const char *, unsigned, unsigned, unsigned, CUstream, void **);
CUdeviceptr (*upload)(size_t);
CUresult cuModuleLoadData(CUmodule *m, const void *image) { *m = (CUmodule)image; return 0; }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *name) {
  *f = (CUfunction)name;
  return strstr((char *)m, name) ? 0 : CUDA_ERROR_NOT_FOUND;
}
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute a, int n) { return 0; }
CUresult cuMemAlloc(CUdeviceptr *p, size_t n) { *p = upload(n); return 0; }
CUresult cuMemcpyHtoD(CUdeviceptr p, const void *data, size_t n) { return 0; }
CUresult cuCtxSynchronize(void) { return 0; }
CUresult cuMemFree(CUdeviceptr p) { return 0; }
CUresult cuModuleUnload(CUmodule m) { return 0; }
CUresult cuLaunchKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty,
                        unsigned tz, unsigned shared, CUstream s, void **arguments, void **extra) {
  return launch((char *)f, x, tx, shared, s, arguments);
}
size_t size(int64_t m) { return k_workspace_size(m); }
int call(char *ptx, char *weights, size_t n, void *x, void *shift, void *out, int64_t m, void *w) {
  k_module module;
  if (k_load(&module, ptx, weights, n + 1) != CUDA_ERROR_INVALID_VALUE) return 1;
  if (k_load(&module, ptx, weights, n)) return 2;
  if (k_run(x, shift, out, -1, w, size(m), &module, NULL) != QCC_INVALID_SIZE) return 3;
  if (k_run(x, NULL, out, m, w, size(m), &module, NULL) != QCC_NULL_POINTER) return 4;
  return k_run(x, shift, out, m, w, size(m), &module, (CUstream)77);
}
"""


@pytest.mark.parametrize("m", [3, 70])
def test_the_cuda_header_launches_the_kernels(m, random):
    """Against NVIDIA's header, and a driver whose GPU is the simulator."""
    program = qcc.compile(layer, *SPECS, target="sm_80")
    program.export("k.cubin")
    program.export("k.ptx")
    assert Path("k.cubin").read_bytes().startswith(b"\x7fELF")
    include = next(f.locate().parent for f in files("nvidia-cuda-runtime") if f.name == "cuda.h")
    Path("driver.c").write_text(DRIVER)
    Path("use.c").write_text('#include "k.h"\n')
    for language in ("-std=c99", "-xc++"):
        shell("cc", language, *STRICT, "-isystem", include, "-fsyntax-only", "use.c")
    shell("cc", "-isystem", include, "-shared", "-fPIC", "driver.c", "-o", "driver.so")

    ptx, weights = Path("k.ptx").read_text(), Path("k.weights").read_bytes()
    memory, module, word = simulator.Memory(), simulator.Module(ptx), ctypes.c_uint64

    def upload(data):
        memory.write(address := memory.allocate(len(data)), np.frombuffer(data, np.uint8))
        return address

    def launch(name, blocks, threads, shared, stream, arguments):
        count = re.search(rf"entry {name.decode()}\((.*?)\)", ptx, re.S)[1].count(".param")
        values = [arguments[n][0] for n in range(count)]
        module.launch(name.decode(), blocks, threads, shared, values, memory)
        return int(stream != 77)

    library = ctypes.CDLL(str(Path("driver.so").absolute()))
    types = ctypes.c_char_p, *[ctypes.c_uint] * 3, word, ctypes.POINTER(ctypes.POINTER(word))
    callbacks = {
        "launch": ctypes.CFUNCTYPE(ctypes.c_int, *types)(launch),
        "upload": ctypes.CFUNCTYPE(word, word)(lambda _: upload(weights)),
    }
    for name, callback in callbacks.items():
        ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(callback, ctypes.c_void_p).value
    x, shift = integers(random, (m, 40)), np.arange(m, dtype=np.int32)
    out, scratch = memory.allocate(m * 80), memory.allocate(library.size(word(m)), 3)
    values = len(weights), upload(x.tobytes()), upload(shift.tobytes()), out, m, scratch
    assert library.call(ptx.encode(), weights, *map(word, values)) == 0
    result = memory.read(out, m * 80).view(np.int32).reshape(m, 20)
    assert_same_bits(result, product(x, W) + shift[:, None])
