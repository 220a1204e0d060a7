"""Launching, against a stand-in for the driver that runs kernels in the simulator."""

import gc
import json
import sys

import numpy as np
import pytest

import qcc
from qcc import targets
from qcc.cli import main
from qcc.inspection import bench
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
    assert not cuda.live


def test_freeing_waits_while_a_graph_may_be_captured(cuda, torch):
    program = qcc.compile(layer, X, SHIFT, target="cuda")
    program(X, SHIFT)
    cuda.captures[7000] = []  # PyTorch's stream
    del program
    gc.collect()
    assert len(cuda.live) == 1
    cuda.captures.clear()
    qcc.compile(lambda x: x, X, target="cuda")(X)
    assert not cuda.live


def test_cuda_is_the_gpu_that_the_tensors_are_on(cuda, torch):
    cuda.limits = {True: (114, 227 * 1024), False: (84, 163 * 1024)}
    first, second = (targets.find(name) for name in ("cuda", "cuda:1"))
    assert (first.name, first.device.processors) == ("sm_90a", 114)
    assert (second.name, second.device.shared_bytes) == ("sm_80", 163 * 1024)
    assert first.identity != targets.find("sm_90a").identity
    jitted = qcc.jit(layer, target="cuda")
    for device in 0, 1, 0:
        assert_same_bits(jitted(*tensors(torch, device=device)).get(), EXPECTED)
    assert [program.target for program in jitted.programs] == ["sm_90a", "sm_80"]
    assert qcc.compile(layer, *tensors(torch, device=1), target="cuda").target == "sm_80"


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


def test_a_call_like_an_earlier_one_is_still_checked(cuda, torch):
    program, cuda.stack = (
        qcc.compile(layer, qcc.Spec(("m", 20), "int8"), SHIFT, target="sm_80"),
        [100],
    )
    x, shift = tensors(torch)
    first, second = program(x, shift), program(x, shift)
    assert first.address != second.address
    assert_same_bits(second.get(), EXPECTED)
    for view in {"offset": 4}, {"step": 2}, {"device": 1}:
        assert_same_bits(program(*tensors(torch, **view)).get(), EXPECTED)
    assert_same_bits(
        program(torch.Tensor((2, 20), "torch.int8").set(X[:2]), shift).get(), EXPECTED[:2]
    )
    with pytest.raises(qcc.Error, match="expected dtype int8, got uint8"):
        program(torch.Tensor((5, 20), "torch.uint8"), shift)
    for out in first, second:
        assert program(x, shift, out=out.fill_(0)) is out
        assert_same_bits(out.get(), EXPECTED)
    first.address = shift.address - 16
    with pytest.raises(qcc.Error, match="out overlaps"):
        program(x, shift, out=first)
    cuda.stack = [200]
    program(x, shift)
    assert cuda.launches[-1].context == 200
    cuda.failures["cuLaunchKernel"] = "CUDA_ERROR_LAUNCH_FAILED"
    with pytest.raises(qcc.Error, match="cuLaunchKernel failed"):
        program(x, shift)


def test_tensor_maps_follow_the_tensors(cuda, torch):
    w, cuda.stack = integers(RANDOM, (128, 24)), [100]
    schedule = qcc.Schedule({"*": {"wide": {"atom": "wgmma.n128.s8"}}})
    program = qcc.compile(
        lambda x: x @ w, qcc.Spec((5, 128), "int8"), target="cuda", schedule=schedule
    )
    assert "cp.async.bulk.tensor" in program.assembly
    for x in integers(RANDOM, (2, 5, 128)):
        assert_same_bits(program(torch.Tensor(x.shape, "torch.int8").set(x)).get(), product(x, w))
    assert_same_bits(program(x), product(x, w))


def test_cuda_means_ada_where_it_fits(cuda):
    for capability, name in ((8, 6), "sm_80"), ((8, 9), "sm_89"), ((12, 0), "sm_89"):
        cuda.capabilities = [capability]
        host.gpu_capability.cache_clear()
        assert targets.find("cuda").name == name


def test_bench_times_each_kernel_by_the_gpus_clock(cuda, here, capsys, monkeypatch):
    monkeypatch.setattr(bench, "_LARGEST_READ", 10**6)
    qcc.compile(layer, X, SHIFT, target="cuda").save("layer.qcc")
    assert main(["bench", "layer.qcc", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["seconds"] for row in report["kernels"]] == [1e-3, 1e-3]
    assert (report["seconds"], report["bytes_per_second"]) == (2e-3, 2e9)
    assert main(["bench", "layer.qcc"]) == 0
    assert "The GPU copies 2.0 GB/s" in capsys.readouterr().out
