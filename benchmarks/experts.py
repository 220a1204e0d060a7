"""Routed products in Q4_K, against the same work with weights that are fixed when compiling."""

import numpy as np

import qcc
from benchmarks.tables import label
from benchmarks.timing import race

EXPERTS, TOP = 32, 8
SHAPES = [(1024, 512), (512, 1024)]
"""Each expert's n and k."""


def _compiled(function, *inputs):
    return qcc.compile(function, *inputs, threads=1)


def _row(members, rows, run_time, random):
    """One row is raced against its own eight experts. Many are raced against one dense layer that
    has the same count of multiplications."""
    stack, (n, k) = qcc.formats.stack(members), members[0].shape
    x = random.standard_normal((rows, k), np.float32)
    ids = np.argsort(random.random((rows, EXPERTS)))[:, :TOP].astype(np.int32)
    specs = [qcc.Spec(("m" if run_time else rows, a.shape[1]), a.dtype) for a in (x, ids)]
    routed = _compiled(lambda x, e: qcc.linear(x, stack, experts=e, precision="fast"), *specs)
    if rows == 1:
        peers = [members[number] for number in ids[0]]
    else:
        peers = [qcc.formats.from_gguf(stack.tensors[0][:TOP].reshape(TOP * n, -1), "Q4_K")]
    fixed = _compiled(lambda x: [qcc.linear(x, w, precision="fast") for w in peers], specs[0])
    result, outputs = routed(x, ids), fixed(x)
    exact = x[0] @ np.stack([members[number].dequantize() for number in ids[0]]).mT
    assert np.linalg.norm(result[0] - exact) < 0.01 * np.linalg.norm(exact)
    calls = {"routed": lambda: routed(x, ids, out=result), "fixed": lambda: fixed(x, out=outputs)}
    own, peer = race(calls, rounds=6).values()
    return {
        "case": label(f"{rows}{', run-time' * run_time}", k, n), "routed_us": 1e6 * own,
        "fixed_us": 1e6 * peer, "share": peer / own,
    }  # fmt: skip


def report():
    random, rows = np.random.default_rng(0), []
    for shape in SHAPES:
        matrices = random.standard_normal((EXPERTS, *shape), np.float32)
        members = [qcc.formats.quantize(matrix, "Q4_K") for matrix in matrices]
        rows += [
            _row(members, count, run_time, random)
            for count in (1, 512)
            for run_time in (False, True)
        ]
    yield "routed", rows
