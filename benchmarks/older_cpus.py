"""The targets without an int8 dot product, with the peers held to the same instructions."""

import json
import os
import subprocess
import sys

import numpy as np

import qcc
from benchmarks.int8_layer import Layer
from benchmarks.tables import label
from benchmarks.timing import atom_of, race
from qcc import targets
from qcc.inspection import limits
from qcc.targets import host

SHAPES = [(128, 768, 3072), (1024, 1024, 1024)]
HELD = {"avx2": ("AVX2", "Haswell"), "avx512": ("AVX512_CORE", "SkylakeX")}


def _row(target, m, k, n):
    layer = Layer(m, k, n, largest=127)
    loop, operations = limits.multiplier(atom_of(layer.compile(1, target=target)), target)
    x, w = layer.x.astype("f4"), layer.w.astype("f4")
    floats = qcc.compile(lambda x: x @ w, qcc.Spec(("m", k), "f4"), target=target, threads=1)
    calls = {"qcc": layer.qcc(1, target=target), "oneDNN": layer.onednn(1, True)}
    errors = [np.abs(np.asarray(call()) - layer.expected()).max() for call in calls.values()]
    assert errors[0] < 1e-3 and np.array_equal(floats(x), x @ w)
    calls |= {"atom": loop, "floats": lambda: floats(x), "OpenBLAS": lambda: x @ w}
    ours, theirs, bare, own_floats, blas = race(calls, rounds=6).values()
    limit = 2 * m * k * n / operations * bare
    return {
        "case": target, "shape": label(m, k, n), "qcc_us": 1e6 * ours, "share": limit / ours,
        "peer_us": 1e6 * theirs, "peer_error": errors[1], "float32_speedup": blas / own_floats,
    }  # fmt: skip


def _trained(name, axis):
    """Returns a matrix of MiniLM's third layer in int8, with a scale along these axes."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    tensors = load_file(
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    )
    w = tensors[f"encoder.layer.2.{name}.weight"].T
    return np.rint(w / abs(w).max(axis) * 127).astype("i1", order="C")


def _trained_rows(target):
    for kind, axis in ("Random", None), ("One scale", None), ("A scale for each column", 0):
        for name in "attention.self.query", "intermediate.dense", "output.dense":
            w = _trained(name, axis)
            layer = Layer(128, *w.shape, largest=127)
            layer.w = layer.w if kind == "Random" else w
            calls = {"qcc": layer.qcc(1, target=target), "oneDNN": layer.onednn(1, True)}
            errors = [
                np.abs(np.asarray(call()) - layer.expected()).max() for call in calls.values()
            ]
            assert errors[0] < 1e-3
            ours, theirs = race(calls, rounds=6).values()
            yield {
                "case": kind, "shape": label(128, *w.shape), "speedup": theirs / ours,
                "atom": atom_of(layer.compile(1, target=target)).name, "peer_error": errors[1],
            }  # fmt: skip


def report():
    """The libraries read their settings once, so each target gets a process."""
    tables = {}
    for target, (instructions, core) in HELD.items():
        if not host.missing(targets.find(target)):
            held = {"ONEDNN_MAX_CPU_ISA": instructions, "OPENBLAS_CORETYPE": core}
            settings = os.environ | held | {"OPENBLAS_NUM_THREADS": "1"}
            output = subprocess.check_output([sys.executable, "-m", __name__, target], env=settings)
            for name, rows in json.loads(output).items():
                tables.setdefault(name, []).extend(rows)
    yield from tables.items()


if __name__ == "__main__":
    trained = {"trained": list(_trained_rows("avx2"))} if sys.argv[1] == "avx2" else {}
    print(json.dumps({"layer": [_row(sys.argv[1], *shape) for shape in SHAPES]} | trained))
