"""GPU programs that cannot run are refused with the cause."""

import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import numpy as np
import pytest

import qcc
from qcc.runtime.gpu import driver, freeing, loaded
from tests.runtime.gpu import stand_in
from tests.support.gpu import FakeBindings, fake_torch, tool
from tests.support.tools import shell

pytestmark = pytest.mark.usefixtures("here")

TABLE, IDS = np.arange(8, dtype=np.float32) * 2, np.array([3, 0, 7], np.int32)


def lookup():
    return qcc.compile(lambda ids: qcc.take(TABLE, ids, axis=0), IDS, target="sm_80")


def summing(count):
    return qcc.compile(lambda *xs: sum(xs), *[qcc.Spec(1, "int32")] * count, target="sm_80")


@pytest.mark.slow
def test_a_kernel_has_as_many_parameters_as_cuda_allows():
    summing(511).export("most.cubin")
    assert Path("most.cubin").read_bytes().startswith(b"\x7fELF")
    with pytest.raises(qcc.Error, match=r"takes 513 arrays.*hold 512; stack"):
        summing(512)


@pytest.mark.parametrize(
    ("target", "suffix", "expected"),
    [
        ("sm_80", "ptx", "8.0 and later"),
        ("sm_80", "cubin", "8.x only"),
        ("sm_89", "cubin", "8.9 only"),
        ("sm_90a", "ptx", "9.0 only"),
    ],
)
def test_the_header_says_which_gpus_run_the_file(target, suffix, expected):
    qcc.compile(lambda x: x + 1, IDS, target=target).export(f"k.{suffix}")
    assert expected in Path("k.h").read_text().splitlines()[0]


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", bindings := FakeBindings())
    monkeypatch.setitem(sys.modules, "torch", fake_torch(bindings.memory))
    driver.driver.cache_clear()
    yield bindings
    driver.driver.cache_clear()


def indices(values):
    return sys.modules["torch"].Tensor((3,), "torch.int32").set(np.array(values, np.int32))


def test_a_lookup_waits_to_report_an_index_unless_it_is_told_not_to(cuda):
    program, cuda.stack = lookup(), [100]
    for _ in range(2):  # the second call takes the short way
        with pytest.raises(IndexError):
            program(indices([3, 8, 0]))
    program.check_indices()
    program.enqueue(indices([3, 8, 0]))
    assert program.enqueue(indices(IDS)).get().tolist() == [6, 0, 14]
    with pytest.raises(IndexError):  # a later call has not cleared it
        program.check_indices()
    program.check_indices()


def test_a_lookup_can_be_part_of_the_callers_graph(cuda):
    program, ids = lookup(), indices(IDS)
    program(ids)
    cuda.captures[7000] = graph = []
    result = program(ids)
    del cuda.captures[7000]
    ids.set(np.array([1, 2, -9], np.int32))
    cuda.cuGraphLaunch(graph, 7000)
    assert result.get()[:2].tolist() == [2, 4]
    with pytest.raises(IndexError):
        program.check_indices()


def test_a_call_is_captured_and_replayed(cuda):
    program, ids = lookup(), indices([0, 0, 99])
    graph = program.capture(ids)
    program.check_indices()  # nothing has run
    for values in [1, 2, 3], [7, 0, 4]:
        ids.set(np.array(values, np.int32))
        assert graph.replay() is graph.results
        assert graph.results.get().tolist() == TABLE[values].tolist()
    program.check_indices()
    ids.set(np.array([0, 8, 0], np.int32))
    graph.replay()
    with pytest.raises(IndexError):
        program.check_indices()


def test_graphs_keep_the_results_nesting_and_do_not_pile_up(cuda):
    program = qcc.compile(lambda x: {"a": x + 1, "b": x * 2}, IDS, target="sm_80")
    for _ in range(5):
        assert program.capture(x=indices(IDS)).replay()["b"].get().tolist() == [6, 0, 14]
    assert len(freeing._PENDING) <= 1
    assert program.enqueue(indices(IDS))["a"].get().tolist() == [4, 1, 8]


def test_what_cannot_be_captured_is_refused(cuda):
    strided = sys.modules["torch"].Tensor((3,), "torch.int32", step=2).set(IDS)
    for ids in IDS, strided:
        with pytest.raises(qcc.Error, match="works on its tensors in place"):
            lookup().capture(ids)
    with pytest.raises(qcc.Error, match="enqueue takes GPU tensors"):
        lookup().enqueue(IDS)
    with pytest.raises(qcc.Error, match="runs on a GPU; this one is for generic"):
        qcc.compile(lambda x: x + 1, IDS, target="generic").capture(IDS)


def test_ptxas_takes_the_kernel_that_keeps_a_flag():
    Path("keep.ptx").write_bytes(loaded._KEEP_FLAG[:-1])
    shell(tool("nvidia-cuda-nvcc", "ptxas"), "-arch=sm_80", "keep.ptx", "-o", "keep.cubin")
    assert Path("keep.cubin").read_bytes().startswith(b"\x7fELF")


def test_a_first_call_during_a_capture_says_to_call_earlier(cuda):
    cuda.failures["cuCtxSynchronize"] = "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"
    with pytest.raises(qcc.Error, match="once before the capture"):
        qcc.compile(lambda x: x + 1, IDS, target="sm_80")(IDS)


MAIN = r"""
#include <stdio.h>
#include "k.h"
static int capturing, launches;
CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *status) {
  *status = capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream s) { return capturing ? CUDA_ERROR_UNKNOWN : 0; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t n) { *(char *)to = 1; return 0; }
CUresult cuLaunchKernel(CUfunction f, unsigned a, unsigned b, unsigned c, unsigned d, unsigned e,
                        unsigned g, unsigned shared, CUstream s, void **arguments, void **extra) {
  launches = 1;
  return CUDA_SUCCESS;
}
int main(void) {
  k_module module = {(CUmodule)16};
  for (capturing = 1; capturing >= 0; capturing--) {
    int status = k_run((void *)16, (void *)32, (void *)256, k_workspace_size(), &module, NULL);
    printf("%d %d\n", status, launches);
  }
  capturing = 0;
  printf("%d\n", k_enqueue((void *)16, (void *)32, (void *)256, k_workspace_size(), &module, NULL));
  printf("%d\n", k_check((void *)256, NULL));
}
"""


def test_an_exported_lookup_leaves_its_flag_during_a_capture():
    lookup().export("k.ptx")
    Path("main.c").write_text(MAIN)
    include = next(f.locate().parent for f in files("nvidia-cuda-runtime") if f.name == "cuda.h")
    shell("cc", "-std=c99", f"-I{include}", "main.c")
    assert shell("./a.out").splitlines() == ["0 1", "161004 1", "0", "161004"]


@pytest.mark.slow
def test_the_real_bindings_over_a_stand_in_for_the_driver():
    Path("cuda.c").write_text(stand_in.SOURCE)
    shell("cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "cuda.c", "-o", "libcuda.so.1")
    command = sys.executable, "-m", stand_in.__name__, Path("libcuda.so.1").resolve()
    root = Path(__file__).parents[3]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.stdout == "passed 0\n", done.stderr
