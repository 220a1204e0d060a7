"""Attention against PyTorch's, and one query over a long cache against the reading limit."""

import numpy as np

import qcc
from benchmarks.tables import label
from benchmarks.timing import race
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


def prefill(shapes):
    import torch

    rows = []
    for heads, shared, tokens, depth, causal in shapes:
        arrays = _inputs(heads, shared, tokens, tokens, depth, "float32")
        row = {"case": label(heads, shared, tokens, depth) + ", causal" * causal}
        for name, threads in ("one", 1), ("two", 2):
            torch.set_num_threads(threads)
            calls = {"qcc": _compiled(arrays, causal, threads), "peer": _pytorch(arrays, causal)}
            np.testing.assert_allclose(calls["qcc"](), calls["peer"](), atol=1e-5)
            ours, theirs = race(calls, rounds=6, rest=0.06 * (threads > 1)).values()
            row |= {f"{name}_ms": 1e3 * ours, f"{name}_speedup": theirs / ours}
        rows.append(row)
    return rows


def decode(shapes):
    rows = []
    for heads, shared, keys, depth in shapes:
        arrays = _inputs(heads, shared, 1, keys, depth, "float16")
        calls = {threads: _compiled(arrays, True, threads) for threads in (1, 2)}
        np.testing.assert_allclose(calls[1](), _pytorch(arrays, False)(), atol=1e-5)
        read = limits.reader(size := 2 * arrays[1].nbytes)
        one, two, limit = race(calls | {"limit": read}, rounds=8, rest=0.01).values()
        rows.append({
            "case": label(heads, shared, keys, depth), "qcc_us": 1e6 * one,
            "gb_per_s": 1e-9 * size / one, "share": limit / one, "two_threads": one / two,
        })  # fmt: skip
    return rows


def report():
    yield "prefill", prefill(PREFILL)
    yield "decode", decode(DECODE)
