"""Attention against PyTorch's, and one query over a long cache against the reading limit."""

import numpy as np

import qcc
from benchmarks.timing import race, table
from qcc.inspection import limits

# Query heads, key heads, tokens, head size, causal
PREFILL = [
    (8, 8, 2048, 64, True), (32, 8, 512, 128, True), (6, 6, 1500, 64, False),
    (12, 12, 197, 64, False), (12, 12, 32, 32, False),
]  # fmt: skip
# Query heads, key heads, keys, head size
DECODE = [(8, 8, 4096, 64), (32, 32, 4096, 128), (32, 8, 4096, 128), (9, 3, 4096, 64)]


def _inputs(heads, shared, queries, keys, depth, dtype):
    random = np.random.default_rng(0)
    q = random.standard_normal((heads, queries, depth), np.float32)
    return q, *(random.standard_normal((shared, keys, depth)).astype(dtype) for _ in "kv")


def _compiled(arrays, causal, threads):
    specs = (qcc.Spec((len(a), n, a.shape[2]), a.dtype) for a, n in zip(arrays, "nss", strict=True))
    program = qcc.compile(lambda *a: qcc.attention(*a, causal=causal), *specs, threads=threads)
    return lambda: program(*arrays)


def _pytorch(arrays, causal):
    import torch

    q, k, v = (torch.from_numpy(a.astype("f4"))[None] for a in arrays)
    attention = torch.nn.functional.scaled_dot_product_attention
    return lambda: attention(q, k, v, is_causal=causal, enable_gqa=True)[0]


def prefill(shapes=PREFILL):
    import torch

    rows = []
    for heads, shared, tokens, depth, causal in shapes:
        arrays = _inputs(heads, shared, tokens, tokens, depth, "float32")
        rows.append([f"{heads}, {shared}, {tokens}, {depth}" + ", causal" * causal])
        for threads in 1, 2:
            torch.set_num_threads(threads)
            calls = {"qcc": _compiled(arrays, causal, threads), "peer": _pytorch(arrays, causal)}
            np.testing.assert_allclose(calls["qcc"](), calls["peer"](), atol=1e-5)
            ours, theirs = race(calls, rounds=6, rest=0.06 * (threads > 1)).values()
            rows[-1] += [f"{1e3 * ours:.2f}", f"{theirs / ours:.2f}"]
    headings = ["1 thread, ms", "Over PyTorch", "2 threads, ms", "Over PyTorch"]
    return table(["Heads, key heads, tokens, d", *headings], rows)


def decode(shapes=DECODE):
    rows = []
    for heads, shared, keys, depth in shapes:
        arrays = _inputs(heads, shared, 1, keys, depth, "float16")
        calls = {threads: _compiled(arrays, True, threads) for threads in (1, 2)}
        np.testing.assert_allclose(calls[1](), _pytorch(arrays, False)(), atol=1e-5)
        read = limits.reader(size := 2 * arrays[1].nbytes)
        one, two, limit = race(calls | {"limit": read}, rounds=8, rest=0.01).values()
        rows.append(
            [f"{heads}, {shared}, {keys}, {depth}", f"{1e6 * one:.0f}", f"{1e-9 * size / one:.1f}"]
        )
        rows[-1] += [f"{limit / one:.0%}", f"{one / two:.2f}"]
    return table(
        ["Heads, key heads, keys, d", "µs", "GB/s", "Of the reading limit", "2 threads over 1"],
        rows,
    )


def report():
    yield prefill()
    yield decode()
