"""Float matmul on one thread, against NumPy's OpenBLAS and PyTorch's MKL."""

import numpy as np

import qcc
from benchmarks.timing import race, table

SHAPES = [(8, 768, 3072), (128, 768, 3072), (197, 771, 1001), (1152, 1024, 1024)]


def _contenders(x, w):
    import torch

    torch.set_num_threads(1)
    spec, half, tensors = (
        qcc.Spec(("m", len(w)), "f4"),
        w.astype("f2"),
        [torch.from_numpy(a) for a in (x, w)],
    )
    packed = qcc.compile(lambda x: x @ w, spec, threads=1)
    unpacked = qcc.compile(qcc.matmul, spec, w, threads=1)
    halves, x_half = (
        qcc.compile(lambda x: x @ half, qcc.Spec(spec.shape, "f2"), threads=1),
        x.astype("f2"),
    )
    return {
        "constant": lambda: packed(x),
        "run-time": lambda: unpacked(x, w),
        "float16": lambda: halves(x_half),
        "OpenBLAS": lambda: x @ w,
        "MKL": lambda: torch.mm(*tensors),
    }


def report():
    from threadpoolctl import threadpool_limits

    random, rows = np.random.default_rng(0), []
    for m, k, n in SHAPES:
        x, w = (random.integers(-9, 9, shape).astype("f4") for shape in ((m, k), (k, n)))
        calls = _contenders(x, w)
        for name, call in calls.items():
            assert np.array_equal(call(), x.astype("f8") @ w), name
        with threadpool_limits(1):
            seconds = race(calls, rounds=8)
        peer = min(seconds["OpenBLAS"], seconds["MKL"])
        ratios = (f"{peer / seconds[name]:.2f}" for name in ("constant", "run-time", "float16"))
        rows.append([f"{m}, {k}, {n}", f"{2e-9 * m * k * n / peer:.0f}", *ratios])
    yield table(
        ["m, k, n", "Faster peer, GFLOPS", "Constant weights", "Run-time weights", "float16"], rows
    )
