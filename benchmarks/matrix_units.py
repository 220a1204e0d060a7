"""Plain products on one thread, against oneDNN and the matrix instruction's own limit.

Each has a bfloat16 result and no activation, so the time is the product's.
"""

import ml_dtypes
import numpy as np

import qcc
from benchmarks.tables import label, with_mean
from benchmarks.timing import atom_of, race
from qcc.inspection import limits

BF16 = np.dtype(ml_dtypes.bfloat16)
GROUP = 128
SHAPES = [
    (128, 768, 3072), (160, 896, 2304), (640, 1152, 3456), (1024, 1024, 1024), (1536, 1536, 1536),
    (384, 5632, 2048),
]  # fmt: skip


def _compiled(function, *arrays):
    specs = (qcc.Spec(("m", *array.shape[1:]), array.dtype) for array in arrays)
    program = qcc.compile(function, *specs, threads=1)
    return program, lambda: program(*arrays)


def _check(name, call, expected):
    result = call()
    result = result.float().numpy() if hasattr(result, "float") else result.astype("f4")
    assert np.abs(result - expected).max() <= np.abs(expected).max() / 128, f"{name} is wrong"


def contenders(m, k, n):
    """Returns the checked calls by name, and qcc's programs for int8 and for bfloat16."""
    import torch

    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    x, w = (random.integers(-128, 128, shape, np.int8) for shape in ((m, k), (k, n)))
    x_scale, w_scale = np.full(m, 1 / 64, "f4"), random.uniform(0.01, 0.02, n).astype("f4")
    codes, scales = w >> 4, random.uniform(0.1, 0.2, (k // GROUP, n)).astype("f4")
    x16, w16 = (random.normal(size=array.shape).astype(BF16) for array in (x, w))

    def scaled(x, x_scale):
        return ((x @ w).astype("float32") * w_scale * x_scale[:, None]).astype(BF16)

    def grouped(x, x_scale):
        options = {"group_size": GROUP, "out_dtype": BF16}
        return qcc.ops.grouped_quant_matmul(x, codes.astype("int4"), x_scale, scales, **options)

    int8, int8_call = _compiled(scaled, x, x_scale)
    floats, float_call = _compiled(lambda x: (x @ w16).astype(BF16), x16)
    packed = torch.ops.onednn.qlinear_prepack(torch.from_numpy(w.T.copy()), [m, k])
    parameters = packed, torch.from_numpy(w_scale), torch.zeros(n, dtype=torch.int64), None, 1.0, 0

    def onednn_int8(given, zero_point):
        arguments = torch.from_numpy(given), 1 / 64, zero_point, *parameters, torch.bfloat16
        return lambda: torch.ops.onednn.qlinear_pointwise(*arguments, "none", [], "")

    lhs, rhs = (torch.from_numpy(a.astype("f4")).bfloat16() for a in (x16, w16.T.copy()))
    reordered = torch.ops.mkldnn._reorder_linear_weight(rhs, m)
    exact = x.astype("f4") @ w.astype("f4") * w_scale / 64
    exact16 = x16.astype("f4") @ w16.astype("f4")
    cases = {
        "int8": (int8_call, exact),
        "oneDNN int8": (onednn_int8(x, 0), exact),
        "oneDNN uint8": (onednn_int8(x.view("u1") ^ 128, 128), exact),
        "bfloat16": (float_call, exact16),
        "oneDNN bfloat16": (
            lambda: torch.ops.mkldnn._linear_pointwise(lhs, reordered, None, "none", [], ""),
            exact16,
        ),
        "int4": (_compiled(grouped, x, x_scale)[1], x @ (codes * scales.repeat(GROUP, 0)) / 64),
    }
    for name, (call, expected) in cases.items():
        _check(name, call, expected)
    return {name: call for name, (call, _) in cases.items()}, int8, floats


def against_onednn(shapes):
    rows = []
    for m, k, n in shapes:
        calls, *programs = contenders(m, k, n)
        loops = dict(enumerate(limits.multiplier(atom_of(program)) for program in programs))
        calls |= {number: call for number, (call, _) in loops.items()}
        seconds = race(calls, rounds=60, seconds=0.002)
        rate = {name: 2e-9 * m * k * n / time for name, time in seconds.items()}
        limit = [1e-9 * operations / seconds[number] for number, (_, operations) in loops.items()]
        int8 = max(rate["oneDNN int8"], rate["oneDNN uint8"])
        peers = {"int8": int8, "bfloat16": rate["oneDNN bfloat16"], "int4": int8}
        row = {"case": label(m, k, n)}
        for (name, peer), peak in zip(peers.items(), (*limit, limit[0]), strict=True):
            row[f"{name}_gops"] = rate[name]
            row[f"{name}_share"] = rate[name] / peak
            row[f"{name}_speedup"] = rate[name] / peer
        rows.append(row)
    return with_mean(rows, *(f"{name}_speedup" for name in peers))


def report():
    if any(atom.registers for atom in qcc.targets.find("host").atoms):
        yield "products", against_onednn(SHAPES)
