"""The simulator on Hopper kernels that are known to run on hardware: Triton's, and CUTLASS's.

Their PTX is made here, by the installed packages.
"""

import ctypes
import json
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from qcc.simulator import Fault, Memory, Module, TensorMap
from tests.simulator.ptx.harness import upload

pytestmark = pytest.mark.slow
SOURCES = Path(__file__).parent / "ptx"
SWIZZLES = [0, 32, 64, 128]
M, N, K = 200, 88, 400  # no tile divides any of them


def operands(dtype, result, transposed=False):
    random, memory = np.random.default_rng(0), Memory()
    a, b = random.integers(-8, 9, (M, K)), random.integers(-8, 9, (N, K))
    expected = (a @ b.T).astype(result)
    inputs = [upload(memory, x.astype(dtype)) for x in (a, b.T.copy() if transposed else b)]
    return memory, [*inputs, memory.allocate(expected.nbytes)], expected


def assert_holds(memory, address, expected):
    actual = memory.read(address, expected.nbytes).view(expected.dtype)
    np.testing.assert_array_equal(actual.reshape(expected.shape), expected)


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("triton")
    subprocess.run([sys.executable, SOURCES / "triton_kernels.py", folder], check=True)

    def run(name, dtype="f2", result="f4", edit=str):
        facts = json.loads((folder / f"{name}.json").read_text())
        (memory, addresses, expected), arguments = operands(dtype, result, name == "transposed"), []
        shapes = (M, K), (K, N) if name == "transposed" else (N, K), (M, N)
        for at, (rows, width), own in zip(addresses, shapes, facts["maps"], strict=True):
            item, box, swizzle = own["elem_size"], own["block_size"][::-1], SWIZZLES[own["swizzle"]]
            tensor = TensorMap(at, item, (width, rows), [width * item], box, swizzle)
            arguments += [tensor.encoded(), rows, width, width, 1]
        module = Module(edit((folder / f"{name}.ptx").read_text()))
        shape = 2, facts["threads"], facts["shared"]
        counted = module.launch("matmul", *shape, [*arguments, M, N, K, 0, 0], memory)
        assert_holds(memory, addresses[2], expected)
        return " ".join(counted.instructions)

    return run


@pytest.mark.parametrize(
    "kernel",
    [("f16",), ("e4m3", float8_e4m3fn), ("int8", "i1", "i4"), ("transposed",), ("specialized",)],
)
def test_triton(kernel, triton):
    ran = triton(*kernel)
    assert "cp.async.bulk.tensor" in ran and ("setmaxnreg" in ran) == (kernel[0] == "specialized")


def without(pattern):
    def edit(ptx):
        edited, count = re.subn(rf"(@!?%\w+ )?{pattern}[^;]*;", "", ptx)
        assert count
        return edited

    return edit


@pytest.mark.parametrize(
    ("name", "deleted", "cause"),
    [
        ("f16", "wgmma.wait_group", "wgmma that may still read|undefined value"),
        ("f16", "wgmma.fence", "wgmma.fence must come"),
        ("f16", "fence.proxy", "no fence.proxy.async since"),
        ("f16", "cp.async.bulk.wait_group", "bulk store that may still read"),
        ("specialized", "mbarrier.arrive.shared", "deadlock"),
        ("specialized", r"bar.sync\s+2", "shared race"),
        ("specialized", "setmaxnreg.dec", "deadlock|registers"),
    ],
)
def test_faults_planted_in_tritons(name, deleted, cause, triton):
    with pytest.raises(Fault, match=cause):
        triton(name, edit=without(deleted))


def build_cutlass(folder):
    def located(package, path):
        return distribution(package).locate_file(path)

    cuda = located("nvidia-cuda-nvcc", "nvidia/cu13")
    cccl = located("nvidia-cuda-cccl", "nvidia/cu13/include")
    headers = located("nvidia-cutlass", "cutlass_library/source/include"), cccl, cccl / "cccl"
    flags = """-std=c++17 -gencode arch=compute_90a,code=compute_90a -shared -Xcompiler -fPIC --keep
        --expt-relaxed-constexpr -DNDEBUG -DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL -o gemm.so"""
    paths = [*(f"-I{path}" for path in headers), f"-L{cuda}/lib", SOURCES / "cutlass_gemm.cu"]
    subprocess.run([cuda / "bin/nvcc", *flags.split(), *paths], cwd=folder, check=True)


def run_cutlass(folder, edit=str):
    memory, addresses, expected = operands("f2", "f4")
    pointer, number = ctypes.c_void_p, ctypes.c_int
    wide, narrow = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)
    types = pointer, number, number, pointer, wide, wide, narrow, narrow, number, number

    @ctypes.CFUNCTYPE(number, *types)
    def encode(place, kind, rank, address, sizes, strides, box, steps, interleave, swizzle):
        lists = sizes[:rank], strides[: rank - 1], box[:rank]
        tensor = TensorMap(address, {1: 2, 2: 4, 6: 2, 7: 4}[kind], *lists, SWIZZLES[swizzle])
        ctypes.memmove(place, tensor.encoded(), 128)
        return 0

    parameter, launch = ctypes.create_string_buffer(4096), (number * 5)()
    library = ctypes.CDLL(str(folder / "gemm.so"))
    library.describe(*map(pointer, addresses), M, N, K, 2, encode, parameter, launch)
    size, blocks, other_axes, threads, shared = launch
    assert (blocks, other_axes) == (2, 1)  # so each block takes two tiles
    ptx = (folder / "cutlass_gemm.ptx").read_text()
    (name,) = re.findall(r"\.entry (\w*device_kernel\w*)", ptx)
    Module(edit(ptx)).launch(name, blocks, threads, shared, [parameter.raw[:size]], memory)
    assert_holds(memory, addresses[2], expected)


def test_cutlass(tmp_path):
    build_cutlass(tmp_path)
    run_cutlass(tmp_path)
    for deleted, cause in (
        ("wgmma.wait_group", "wgmma that may still"),
        ("bar.sync", "mbarrier|race"),
    ):
        with pytest.raises(Fault, match=cause):
            run_cutlass(tmp_path, without(deleted))
