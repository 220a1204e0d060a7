"""GPU programs that cannot run are refused with the cause."""

import sys
from importlib.metadata import files
from pathlib import Path

import numpy as np
import pytest

import qcc
from qcc.runtime.gpu import driver
from tests.support.gpu import FakeBindings, fake_torch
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
        ("sm_90a", "ptx", "9.0 only"),
    ],
)
def test_the_header_says_which_gpus_run_the_file(target, suffix, expected):
    qcc.compile(lambda x: x + 1, IDS, target=target).export(f"k.{suffix}")
    assert expected in Path("k.h").read_text().splitlines()[0]


class Capturing(FakeBindings):
    """A driver whose streams can capture a graph, during which they cannot be waited for."""

    capturing = False

    def _StreamIsCapturing(self, stream):
        return self.real.CUstreamCaptureStatus(int(self.capturing))

    def _StreamSynchronize(self, stream):
        assert not self.capturing


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", bindings := Capturing())
    monkeypatch.setitem(sys.modules, "torch", fake_torch(bindings.memory))
    driver.driver.cache_clear()
    yield bindings
    driver.driver.cache_clear()


def test_a_lookup_is_refused_during_a_capture_before_any_launch(cuda):
    ids = sys.modules["torch"].Tensor(IDS.shape, "torch.int32").set(IDS)
    program, plain = lookup(), qcc.compile(lambda x: x + 1, IDS, target="sm_80")
    assert program(ids).get().tolist() == [6, 0, 14]
    plain(ids)
    cuda.capturing, cuda.launches = True, []
    with pytest.raises(qcc.Error, match="cannot be captured in a CUDA graph: it looks up"):
        program(ids)
    assert not cuda.launches
    assert plain(ids).get().tolist() == [4, 1, 8]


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
CUresult cuStreamSynchronize(CUstream s) { return CUDA_SUCCESS; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t n) { return *(char *)to = 0; }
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
}
"""


def test_an_exported_lookup_is_refused_during_a_capture():
    lookup().export("k.ptx")
    Path("main.c").write_text(MAIN)
    include = next(f.locate().parent for f in files("nvidia-cuda-runtime") if f.name == "cuda.h")
    shell("cc", "-std=c99", f"-I{include}", "main.c")
    assert shell("./a.out").splitlines() == ["161006 0", "0 1"]
