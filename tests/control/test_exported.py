"""Structured programs from C, through the CUDA header, and on a GPU's own tensors."""

import ctypes
from functools import partial
from importlib.metadata import files
from pathlib import Path

import numpy as np
import pytest

import qcc
from qcc import simulator
from tests.control import reference
from tests.control.programs import PROGRAMS, VECTOR, floats
from tests.runtime.gpu.test_cuda_calls import cuda, torch  # noqa: F401
from tests.support.gpu import parameter_sizes, read_parameters
from tests.support.tools import shell

pytestmark = pytest.mark.usefixtures("here")
STRICT = "-Wall", "-Wextra", "-Werror", "-pedantic"


def first_few(x, count):
    """Halves the positive elements until none is over 1, and gives the first of them."""
    positive = qcc.while_loop(lambda y: (y > 1).any(), lambda y: y / 2, x[x > 0])
    return np.cumsum(positive)[: qcc.as_size(count)]


CALLER = r"""
#include <assert.h>
#include <stdlib.h>
#include "k.h"
#include "plain.h"
static int live, allowed;
static void *allocate(size_t bytes, void *context) {
  assert(context == &live);
  return allowed-- > 0 ? (live++, malloc(bytes)) : NULL;
}
static void release(void *memory, void *context) { --*(int *)context; free(memory); }
int main(void) {
  const qcc_allocator heap = {allocate, release, &live};
  const float x[] = {4, -1, 2, 0, 1};
  const int32_t two = 2, negative = -2;
  float sum;
  char workspace[4096];
  qcc_result out;
  int32_t status = QCC_OUT_OF_MEMORY;
  int limit;
  assert(k_workspace_size(5, NULL) <= sizeof workspace);
  for (limit = 0; status == QCC_OUT_OF_MEMORY; limit++) {
    assert(live == 0);
    allowed = limit;
    status = k_run(x, &two, &out, 5, workspace, sizeof workspace, NULL, &heap);
  }
  assert(status == QCC_SUCCESS && limit > 1 && live == 1 && out.shape[0] == 2);
  assert(((float *)out.data)[0] == 1 && ((float *)out.data)[1] == 1.5);
  release(out.data, &live);
  allowed = 99;
  assert(k_run(x, &negative, &out, 5, workspace, 4096, NULL, &heap) == QCC_INVALID_SIZE && !live);
  assert(k_run(x, &two, &out, 5, workspace, 4096, NULL, NULL) == QCC_NULL_POINTER);
  assert(plain_run(x, &sum, 5, workspace, 4096, NULL) == QCC_SUCCESS && sum == 6);
  return 0;
}
"""


def test_c_passes_an_allocator_only_where_sizes_come_from_data():
    qcc.compile(first_few, VECTOR, np.int32(0)).export("k.o", fortran=True)
    total = qcc.compile(lambda x: qcc.scan(lambda s, a: (s + a, None), np.float32(0), x)[0], VECTOR)
    total.export("plain.o")
    assert not {"malloc", "clock_gettime"} & set(shell("nm", "-u", "k.o", "plain.o").split())
    Path("main.c").write_text(CALLER)
    shell("cc", "-std=c99", *STRICT, "main.c", "k.o", "plain.o", "-o", "main")
    shell("./main")
    shell("gfortran", "-fsyntax-only", "k.f90")


DRIVER = """
#include "k.h"
CUresult (*launch)(const char *, unsigned, unsigned, unsigned, void **);
CUresult (*fetch)(void *, CUdeviceptr, size_t);
qcc_allocator heap;
CUresult cuModuleLoadData(CUmodule *m, const void *image) { *m = (CUmodule)image; return 0; }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *name) {
  *f = (CUfunction)name;
  return 0;
}
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute a, int n) { return 0; }
CUresult cuMemAlloc(CUdeviceptr *p, size_t n) { return CUDA_ERROR_OUT_OF_MEMORY; }
CUresult cuMemcpyHtoD(CUdeviceptr p, const void *data, size_t n) { return 0; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t n) { return fetch(to, from, n); }
CUresult cuCtxSynchronize(void) { return 0; }
CUresult cuStreamSynchronize(CUstream s) { return 0; }
CUresult cuMemFree(CUdeviceptr p) { return 0; }
CUresult cuModuleUnload(CUmodule m) { return 0; }
CUresult cuLaunchKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty,
                        unsigned tz, unsigned shared, CUstream s, void **arguments, void **extra) {
  return launch((char *)f, x, tx, shared, arguments);
}
int call(void *x, void *count, qcc_result *out, int64_t n, void *workspace) {
  k_module module;
  if (k_load(&module, "", NULL, 0)) return 1;
  return k_run(x, count, out, n, workspace, 4096, &module, NULL, &heap);
}
"""


def test_the_cuda_header_follows_the_plan():
    qcc.compile(first_few, VECTOR, np.int32(0), target="sm_80").export("k.ptx")
    include = next(f.locate().parent for f in files("nvidia-cuda-runtime") if f.name == "cuda.h")
    Path("driver.c").write_text(DRIVER)
    Path("use.c").write_text('#include "k.h"\n')
    for language in ("-std=c99", "-xc++"):
        shell("cc", language, *STRICT, "-isystem", include, "-fsyntax-only", "use.c")
    shell("cc", "-isystem", include, "-shared", "-fPIC", "driver.c", "-o", "driver.so")
    assert "k_enqueue" not in Path("k.h").read_text()
    ptx, word, live = Path("k.ptx").read_text(), ctypes.c_uint64, set()
    memory, module = simulator.Memory(), simulator.Module(ptx)

    def allocate(size, _=None):
        live.add(address := memory.allocate(size))
        return address

    def upload(array):
        memory.write(address := memory.allocate(array.nbytes), array.view(np.uint8))
        return word(address)

    def launch(name, blocks, threads, shared, arguments):
        values = read_parameters(arguments, parameter_sizes(ptx, name.decode()))
        module.launch(name.decode(), blocks, threads, shared, values, memory)
        return 0

    def fetch(target, address, size):
        ctypes.memmove(target, memory.read(address, size).tobytes(), size)
        return 0

    library, function = ctypes.CDLL(str(Path("driver.so").absolute())), ctypes.CFUNCTYPE
    callbacks = [
        function(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_uint] * 3, word)(launch),
        function(ctypes.c_int, word, word, word)(fetch),
        function(word, word, word)(allocate),
        function(None, word, word)(lambda address, _: live.remove(address)),
    ]
    addresses = [ctypes.cast(callback, ctypes.c_void_p).value for callback in callbacks]
    word.in_dll(library, "launch").value, word.in_dll(library, "fetch").value = addresses[:2]
    (word * 2).in_dll(library, "heap")[:] = addresses[2:]
    x, out, workspace = upload(np.float32([4, -1, 2, 0, 1])), (word * 33)(), memory.allocate(4096)
    assert library.call(x, upload(np.int32([-2])), out, word(5), word(workspace)) == 161002
    assert not live
    assert library.call(x, upload(np.int32([2])), out, word(5), word(workspace)) == 0
    assert live == {out[0]} and out[1] == 2
    assert memory.read(out[0], 8).view(np.float32).tolist() == [1, 1.5]


def on_gpu(library, *arrays):
    return [library.Tensor(a.shape, f"torch.{a.dtype}").set(a) for a in map(np.asarray, arrays)]


def test_a_loop_on_the_callers_sizes_is_captured(torch):  # noqa: F811
    case, xs = PROGRAMS["recurrence"], floats(3, 8)
    program = qcc.compile(partial(case.function, qcc), *case.specs, target="cuda")
    for results in (
        program.enqueue(*on_gpu(torch, xs)),
        program.capture(*on_gpu(torch, xs)).replay(),
    ):
        reference.assert_same([item.get() for item in results], case.function(reference, xs))


def test_a_program_that_waits_runs_on_tensors_and_says_why_it_is_not_captured(torch):  # noqa: F811
    program = qcc.compile(first_few, VECTOR, np.int32(0), target="cuda")
    inputs = np.float32([4, -1, 2, 0, 1]), np.int32(2)
    assert program(*on_gpu(torch, *inputs)).get().tolist() == program(*inputs).tolist() == [1, 1.5]
    for method in program.capture, program.enqueue:
        with pytest.raises(ValueError, match=r"^test_exported.py:\d+: .* waits for the GPU"):
            method(*on_gpu(torch, *inputs))


def test_a_lookup_in_a_counted_loop_is_checked_after_the_call(torch):  # noqa: F811
    def walk(following, at):
        return qcc.fori_loop(
            0, 3, lambda i, at: qcc.cond(i > 0, lambda: following[at], lambda: at), at
        )

    start = np.int32([1])
    program = qcc.compile(walk, np.int32([0, 0, 0]), start, target="cuda")
    assert program.enqueue(*on_gpu(torch, np.int32([1, 2, 0]), start)).get() == [0]
    program.check_indices()
    program.enqueue(*on_gpu(torch, np.int32([1, 2, 0]), start + 6))  # only one trip is out of range
    with pytest.raises(IndexError, match="out of range"):
        program.check_indices()
