"""Float matmul on one thread, against NumPy's OpenBLAS and PyTorch's MKL."""

import numpy as np

import qcc
from benchmarks import quantized
from benchmarks.tables import label, with_mean
from benchmarks.timing import race
from examples import tile_gemm

SHAPES = [
    (8, 768, 3072), (32, 1024, 1024), (128, 768, 3072), (197, 771, 1001), (512, 2048, 512),
    (1152, 1024, 1024),
]  # fmt: skip


def _contenders(x, w):
    import torch

    def constant(dtype):
        weights, given = w.astype(dtype), x.astype(dtype)
        program = qcc.compile(lambda x: x @ weights, qcc.Spec(("m", len(w)), dtype), threads=1)
        return lambda: program(given)

    torch.set_num_threads(1)
    tensors = torch.from_numpy(x), torch.from_numpy(w)
    unpacked = qcc.compile(qcc.matmul, qcc.Spec(("m", len(w)), "f4"), w, threads=1)
    return {
        "constant": constant("float32"),
        "run_time": lambda: unpacked(x, w),
        "float16": constant("float16"),
        "bfloat16": constant("bfloat16"),
        "OpenBLAS": lambda: x @ w,
        "MKL": lambda: torch.mm(*tensors),
    }


def against_blas():
    from threadpoolctl import threadpool_limits

    random, rows = np.random.default_rng(0), []
    for m, k, n in SHAPES:
        x, w = (random.integers(-9, 9, shape).astype("f4") for shape in ((m, k), (k, n)))
        calls = _contenders(x, w)
        with threadpool_limits(1):
            for name, call in calls.items():
                assert np.array_equal(call(), x.astype("f8") @ w), name
            seconds = race(calls)
        peer = min(seconds.pop("OpenBLAS"), seconds.pop("MKL"))
        speedups = {name: peer / time for name, time in seconds.items()}
        rows.append({"case": label(m, k, n), "peer_gflops": 2e-9 * m * k * n / peer} | speedups)
    return with_mean(rows, *speedups)


def weight_only_layer(codes, scales, schedule=None):
    def layer(x):
        return x @ qcc.dequantize(codes.astype("int4"), scales, group_size=quantized.GROUP)

    return qcc.compile(layer, qcc.Spec(("m", len(codes)), "f4"), threads=1, schedule=schedule)


def weight_only():
    random, rows = np.random.default_rng(0), []
    for m, k, n in [(1, 4096, 4096), (16, 4096, 4096), (128, 768, 3072)]:
        codes, x = random.integers(-8, 8, (k, n), np.int8), random.normal(size=(m, k)).astype("f4")
        scales = random.uniform(0.5, 1, (k // quantized.GROUP, n)).astype("f4")
        layers = weight_only_layer(codes, scales), quantized.matmul_n_bits(codes, scales, level=0)
        for layer in layers:
            assert np.allclose(layer(x), x @ (codes * scales.repeat(quantized.GROUP, 0)), atol=0.01)
        ours, theirs = race({layer: lambda f=layer, x=x: f(x) for layer in layers}).values()
        rows.append(quantized.beside_peer((m, k, n), ours, theirs))
    return rows


def written_by_hand():
    rows = []
    for m, k, n in [(128, 768, 3072), (1024, 1024, 1024)]:
        arrays, out = tile_gemm.inputs(m, k, n), np.empty((m, n), "f4")
        graph = qcc.compile(tile_gemm.graph, *arrays, threads=1)
        kernel = tile_gemm.gemm.compile(*arrays, out, blocks=tile_gemm.blocks(m, n), threads=1)
        kernel(*arrays, out)
        assert np.array_equal(out, graph(*arrays))
        by_hand, compiled = race(
            {0: lambda k=kernel, a=arrays, o=out: k(*a, o), 1: lambda g=graph, a=arrays: g(*a)}
        ).values()
        times = {"tile_us": 1e6 * by_hand, "graph_us": 1e6 * compiled}
        rows.append({"case": label(m, k, n), **times, "speedup": compiled / by_hand})
    return rows


def report():
    yield "blas", against_blas()
    yield "weight_only", weight_only()
    yield "tile", written_by_hand()
