"""The int8 layer on a GPU, with a float16 result, against PyTorch and Triton."""

import itertools
import statistics
import sys
import time

import numpy as np
import torch
import triton
import triton.language as tl

import qcc
from benchmarks.int8_layer import Layer
from benchmarks.timing import table

SHAPES = [
    (4096, 4096, 4096), (1, 4096, 4096), (16, 4096, 4096), (16, 8192, 16384), (128, 768, 3072),
    (512, 1024, 4096), (1024, 1024, 1024), (197, 771, 1001),
]  # fmt: skip
_COLD_BYTES = 128 * 2**20
"""Weights rotate through this much memory, so that few rows measure memory and not the L2 cache."""

_TRITON_TILES = [(128, 256, 128, 8), (128, 128, 128, 4), (64, 64, 128, 4), (16, 32, 256, 4)]


@triton.jit
def _triton_layer(
    x, w, x_scale, w_scale, bias, out, m, k: tl.constexpr, n: tl.constexpr,
    rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(0) * rows + tl.arange(0, rows)[:, None]
    j = tl.program_id(1) * columns + tl.arange(0, columns)[None, :]
    sums = tl.zeros((rows, columns), tl.int32)
    for start in range(0, k, depth):
        d = start + tl.arange(0, depth)
        a = tl.load(x + i * k + d[None, :], (i < m) & (d[None, :] < k), other=0)
        b = tl.load(w + j * k + d[:, None], (j < n) & (d[:, None] < k), other=0)
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    y = sums.to(tl.float32) * tl.load(w_scale + j, j < n) * tl.load(x_scale + i, i < m)
    y += tl.load(bias + j, j < n)
    y *= tl.sigmoid(1.5957691216 * (y + 0.044715 * y * y * y))
    tl.store(out + i * n + j, y.to(tl.float16), (i < m) & (j < n))


@torch.compile(dynamic=False)
def _torch_layer(x, w, x_scale, w_scale, bias):
    y = torch._int_mm(x, w.T).float() * w_scale * x_scale[:, None] + bias
    return torch.nn.functional.gelu(y, approximate="tanh").half()


def seconds(calls):
    """For one call, from replays of a CUDA graph, which leaves out Python's launch time."""
    for call in calls:
        call()
    graph, count = torch.cuda.CUDAGraph(), len(calls) * -(-16 // len(calls))
    with torch.cuda.graph(graph):
        for call in itertools.islice(itertools.cycle(calls), count):
            call()
    times = []
    for _ in range(15):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / count)
    return statistics.median(times)


def check_tensors():
    """A side stream, a misaligned view and a strided `out`."""
    w = np.arange(-120, 120, dtype=np.int8).reshape(48, 5)
    program = qcc.compile(lambda x: x @ w, qcc.Spec(("m", 48), "int8"), target="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randint(-128, 128, (1 + 40 * 48,), dtype=torch.int8, device="cuda")[1:].view(
            40, 48
        )
        out = program(x, out=torch.zeros((5, 40), dtype=torch.int32, device="cuda").T)
        assert np.array_equal(out.cpu().numpy(), x.cpu().numpy().astype(np.int32) @ w)
    print("ok      PyTorch tensors")


def _contenders(layer, copies, atom):
    (m, k), n = layer.x.shape, len(layer.bias)
    arrays = layer.x, np.full(m, layer.x_scale), layer.w_scale, layer.bias
    x, x_scale, w_scale, bias = (torch.from_numpy(array).cuda() for array in arrays)
    weights = [torch.from_numpy(layer.w.T.copy()).cuda() for _ in range(copies)]

    def function(x, x_scale):
        y = (x @ layer.w).astype("float32") * layer.w_scale * x_scale[:, None] + layer.bias
        return qcc.gelu(y, approximate="tanh").astype("float16")

    def with_triton(w, rows, columns, depth, warps):
        out = torch.empty((m, n), dtype=torch.float16, device="cuda")
        launch = _triton_layer[triton.cdiv(m, rows), triton.cdiv(n, columns)]
        launch(
            x,
            w,
            x_scale,
            w_scale,
            bias,
            out,
            m,
            k,
            n,
            rows,
            columns,
            depth,
            num_warps=warps,
            num_stages=3,
        )
        return out

    specs = qcc.Spec(("m", k), "int8"), qcc.Spec(("m",), "float32")
    schedule = atom and qcc.Schedule({"*": {"wide": {"atom": atom}}})
    specs = (layer.x, arrays[1]) if atom else specs  # so that `wide` is the only variant
    programs = [qcc.compile(function, *specs, target="cuda", schedule=schedule) for _ in weights]
    yield "qcc", [lambda p=p: p(x, x_scale) for p in programs]
    if atom:
        return
    for tile in _TRITON_TILES[-1:] if m <= 16 else _TRITON_TILES[:-1]:
        yield "Triton", [lambda w=w, tile=tile: with_triton(w, *tile) for w in weights]
    if m > 16 and k % 8 == n % 8 == 0:  # what torch._int_mm takes
        yield "PyTorch", [lambda w=w: _torch_layer(x, w, x_scale, w_scale, bias) for w in weights]


def _best_times(layer, atom=None):
    (m, k), n = layer.x.shape, len(layer.bias)
    expected, best = layer.expected(), {}
    for name, calls in _contenders(layer, -(-_COLD_BYTES // (k * n)) if m <= 16 else 1, atom):
        try:
            np.testing.assert_allclose(calls[0]().cpu().numpy(), expected, 2e-3, 1e-3)
            best[name] = min(best.get(name, np.inf), seconds(calls))
        except Exception as error:  # one contender's failure must not cost the other figures
            print(f"{name} failed at {m}, {k}, {n}: {str(error)[:300]}", file=sys.stderr)
    return best


def report(deadline):
    source = torch.randint(0, 255, (2**29,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / seconds([lambda: target.copy_(source)])
    yield f"\n{torch.cuda.get_device_name()}; a copy moves {bandwidth / 1e9:.0f} GB/s.\n"
    yield table(["m, k, n", "qcc µs", "Triton µs", "PyTorch µs", "TOPS", "Of copy bandwidth"], [])
    for m, k, n in SHAPES:
        best = _best_times(Layer(m, k, n)) if time.monotonic() < deadline else {}
        times = [best.get(name, np.nan) for name in ("qcc", "Triton", "PyTorch")]
        speed, moved = 2e-12 * m * k * n / times[0], (m * k + k * n + 2 * m * n) / times[0]
        cells = [f"{m}, {k}, {n}", *(f"{1e6 * t:.1f}" for t in times), f"{speed:.0f}"]
        yield f"| {' | '.join(cells)} | {moved / bandwidth:.0%} |"


def report_wgmma(atoms):
    yield "\n" + table(["m, k, n", *(f"{atom}: µs, TOPS" for atom in atoms)], [])
    for m, k, n in (shape for shape in SHAPES if shape[0] > 16):
        times = (_best_times(Layer(m, k, n), atom).get("qcc", np.nan) for atom in atoms)
        cells = (f"{1e6 * t:.1f}, {2e-12 * m * k * n / t:.0f}" for t in times)
        yield f"| {m}, {k}, {n} | {' | '.join(cells)} |"
