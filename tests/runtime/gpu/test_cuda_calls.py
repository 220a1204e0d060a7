"""Launching, against a stand-in for the driver that runs kernels in the simulator."""

import gc
import sys

import numpy as np
import pytest

import qcc
from qcc.runtime.gpu import driver
from qcc.targets import host
from tests.support.data import assert_same_bits, integers, product
from tests.support.gpu import FakeBindings, fake_torch

RANDOM = np.random.default_rng(0)
W, X, SHIFT = integers(RANDOM, (20, 24)), integers(RANDOM, (5, 20)), np.arange(24, dtype=np.int32)
EXPECTED = product(X, W) + SHIFT


def layer(x, shift):
    return x @ W + shift


@pytest.fixture
def cuda(monkeypatch):
    bindings = FakeBindings([(9, 0), (8, 6)])
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", bindings)
    for cached in (driver.driver, host.gpu_capability):
        cached.cache_clear()
    yield bindings
    for cached in (driver.driver, host.gpu_capability):
        cached.cache_clear()


@pytest.fixture
def torch(cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", module := fake_torch(cuda.memory))
    return module


def tensors(torch, **options):
    return [torch.Tensor(a.shape, f"torch.{a.dtype}", **options).set(a) for a in (X, SHIFT)]


def test_numpy_arrays_go_over_and_back_and_nothing_leaks(cuda):
    program, out = qcc.compile(layer, X, SHIFT, target="cuda"), np.zeros((24, 5), np.int32).T
    assert program.target == "sm_90a"
    assert_same_bits(program(X, SHIFT), EXPECTED)
    assert program(X, SHIFT, out=out) is out
    assert_same_bits(out, EXPECTED)
    assert len(cuda.live) == 1 and not cuda.stack  # the packed weights
    del program
    gc.collect()
    assert len(cuda.live) == 1  # a collection may come in the middle of a graph's capture
    qcc.compile(lambda x: x, X, target="cuda")(X)
    assert not cuda.live


def test_tensors_are_used_in_place_on_the_callers_stream_and_context(cuda, torch):
    x, shift = tensors(torch, device=1)
    program = qcc.jit(layer, target="sm_80")
    for current, used in (([], 101), ([100], 101), ([201], 201)):
        cuda.stack[:] = current
        result = program(x, shift)
        assert_same_bits(result.get(), EXPECTED)
        last = cuda.launches[-1]
        assert (last.context, last.stream, result.device, cuda.stack) == (used, 7001, 1, current)
        assert {shift.address, result.address} <= set(last.values)


@pytest.mark.parametrize("view", [{"offset": 4}, {"step": 2}])
def test_misaligned_and_strided_views(torch, view):
    program, out = (
        qcc.compile(layer, X, SHIFT, target="cuda"),
        torch.Tensor((5, 24), "torch.int32", **view),
    )
    assert program(*tensors(torch, **view), out=out) is out
    assert_same_bits(out.get(), EXPECTED)


def test_cpu_scalars_and_gpu_constants(torch):
    x, shift = tensors(torch)
    program = qcc.compile(lambda x, a: x @ W * a + shift, x, qcc.Spec((), "int32"), target="cuda")
    assert_same_bits(program(x, 3).get(), product(X, W) * 3 + SHIFT)


def test_bad_tensors(torch):
    program, (x, shift) = qcc.compile(layer, X, SHIFT, target="cuda"), tensors(torch)
    overlapping = torch.Tensor((5, 24), "torch.int32")
    overlapping.address = shift.address - 16
    for arguments, out, message in [
        ((x, SHIFT), None, "'shift' is in CPU memory, but argument 'x' is a Torch GPU tensor"),
        (
            (x, tensors(torch, device=1)[1]),
            None,
            "'shift' is on GPU 1, but argument 'x' is on GPU 0",
        ),
        (tensors(torch, device=1), None, "for sm_90a, and the GPU has compute capability 8.6"),
        ((x, x), None, "'shift': expected dtype int32, got int8"),
        ((x, shift), shift, r"out: expected shape \(5, 24\)"),
        ((x, shift), torch.Tensor((5, 24), "torch.int32", step=0), "overlaps itself"),
        ((x, shift), overlapping, "out overlaps argument"),
    ]:
        with pytest.raises(qcc.Error, match=message):
            program(*arguments, out=out)


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        ("cuInit", "CUDA_ERROR_NO_DEVICE", "no GPU.*simulate=True"),
        ("cuModuleLoadData", "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "too old.*simulate=True"),
        ("cuMemAlloc", "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"),
        ("cuLaunchKernel", "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "cuLaunchKernel failed with"),
        ("cuMemcpyDtoH", "CUDA_ERROR_ILLEGAL_ADDRESS", "ILLEGAL_ADDRESS"),
    ],
)
def test_a_failing_driver_call_is_reported(cuda, call, status, message):
    cuda.failures[call] = status
    program = qcc.compile(layer, X, SHIFT, target="cuda")
    with pytest.raises(qcc.Error, match=message):
        program(X, SHIFT)
    assert not cuda.stack and len(cuda.live) <= 1


@pytest.mark.skipif(host.gpu_capability() is not None, reason="there is a GPU")
def test_without_a_gpu_the_error_mentions_the_simulator():
    with pytest.raises(qcc.Error, match=r"no GPU.*simulate=True"):
        qcc.compile(layer, X, SHIFT, target="cuda")(X, SHIFT)
