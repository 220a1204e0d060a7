"""Compile time and memory, from new processes."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.shipping import best_in_new_processes
from examples.minilm_search import model_path

ROUNDS, MATRICES = 3, 16

MINILM = """
import time; start = time.perf_counter()
import numpy as np, qcc
qcc.compile({path!r})(*[np.ones((1, 128), np.int64)] * 3)
print(time.perf_counter() - start)
"""
LAYERS = """
import time, numpy as np, qcc
random, d = np.random.default_rng({seed}), 256
shapes = [(d, d)] * 4 + [(d, 4 * d), (4 * d, d), (d,), (4 * d,)]
layers = [[random.standard_normal(s, np.float32) / 20 for s in shapes] for _ in range({count})]
def model(x):
    for *qkv, out, up, down, gain, bias in layers:
        y = qcc.rms_norm(x, gain)
        q, k, v = ((y @ w).reshape(-1, 4, d // 4).transpose(1, 0, 2) for w in qkv)
        x = x + (qcc.softmax(q @ k.mT / 8) @ v).transpose(1, 0, 2).reshape(-1, d) @ out
        x = x + qcc.gelu(qcc.rms_norm(x) @ up + bias) @ down
    return x
start = time.perf_counter()
qcc.compile(model, qcc.Spec(("m", d), "float32"))(np.ones((8, d), np.float32))
print(time.perf_counter() - start)
"""
ONE_LAYER = """
import time, numpy as np, qcc
qcc.compile(lambda x: x + 1, np.ones(1))  # imports the compiler
w, s = np.random.default_rng(0).integers(-128, 128, (768, 3072), np.int8), np.ones(3072, "f4")
layer = lambda x, scale: qcc.gelu((x @ w).astype("float32") * s * scale[:, None] + s)
start = time.perf_counter()
qcc.compile(layer, qcc.Spec(("m", 768), "int8"), qcc.Spec(("m",), "float32"))
print(time.perf_counter() - start)
"""
MEMORY = """
import re, threading, time, numpy as np, qcc
private = lambda: int(re.search("RssAnon:(.*)kB", open("/proc/self/status").read())[1]) / 2**20
seen = []
def watch():
    while True:
        seen.append(private()), time.sleep(0.002)
threading.Thread(target=watch, daemon=True).start()
weights = np.load("weights.npy", mmap_mode="r")
def model(x):
    for w in weights:
        x = ((x @ w) >> 12).astype("int8")
    return x
program = qcc.compile(model, qcc.Spec(("m", 8192), "int8"))
program(np.ones((1, 8192), np.int8))
print(max(*seen, private()))
"""


def _measure(code, folder, cold=True):
    if cold:
        shutil.rmtree(folder / "cache", ignore_errors=True)
    return best_in_new_processes(code, folder, runs=1, megabytes=2048)[0]


def _times(folder):
    return {
        "minilm_s": _measure(MINILM.format(path=str(model_path())), folder),
        "int8_layer_s": _measure(ONE_LAYER, folder),
        "few_layers_s": _measure(LAYERS.format(count=3, seed=0), folder),
        "many_layers_s": _measure(LAYERS.format(count=48, seed=0), folder),
        "new_weights_s": _measure(LAYERS.format(count=48, seed=1), folder, cold=False),
    }


def _memory(folder):
    weights = np.lib.format.open_memmap(folder / "weights.npy", "w+", "i1", (MATRICES, 8192, 8192))
    for number, part in enumerate(weights):
        part[...] = np.random.default_rng(number).integers(-128, 128, part.shape, np.int8)
    weights.flush()
    return {
        "cold_gib": _measure(MEMORY, folder),
        "cached_gib": _measure(MEMORY, folder, cold=False),
    }


def report():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _measure(ONE_LAYER + "import onnx", folder)  # to make the bytecode
        rounds = [_times(folder) for _ in range(ROUNDS)]
        best = {field: min(times[field] for times in rounds) for field in rounds[0]}
        yield "costs", [best | _memory(folder)]
