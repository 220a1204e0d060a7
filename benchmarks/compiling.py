"""Compile time and memory, from new processes, beside the first release if git still has it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import table
from examples.minilm_search import model_path

RELEASE = "96951f0"
ROOT = Path(__file__).parents[1]
ROUNDS = 3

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


def _measure(code, tree, folder, cold=True):
    if cold:
        shutil.rmtree(folder / "cache", ignore_errors=True)
    settings = {"QCC_CACHE_DIR": str(folder / "cache"), "QCC_CACHE_MB": "2048"}
    # An installed package has its bytecode, and a checkout may not.
    settings |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    settings = os.environ | settings | {"PYTHONPATH": str(tree)}
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=settings))


def _times(tree, folder):
    codes = MINILM.format(path=str(model_path())), ONE_LAYER
    codes += tuple(LAYERS.format(count=count, seed=0) for count in (3, 48))
    cold = [_measure(code, tree, folder) for code in codes]
    return [*cold, _measure(LAYERS.format(count=48, seed=1), tree, folder, cold=False)]


def _trees(folder):
    archive = subprocess.run(["git", "archive", RELEASE, "qcc"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        return {"Now": ROOT}
    (released := folder / "released").mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=released, check=True)
    return {f"Release {RELEASE}": released, "Now": ROOT}


def report():
    with tempfile.TemporaryDirectory() as name:
        trees = _trees(folder := Path(name))
        for tree in trees.values():  # to make its bytecode
            _measure(ONE_LAYER + "import onnx", tree, folder)
        rounds = [[_times(tree, folder) for tree in trees.values()] for _ in range(ROUNDS)]
        weights = np.lib.format.open_memmap(folder / "weights.npy", "w+", "i1", (16, 8192, 8192))
        for number, part in enumerate(weights):
            part[...] = np.random.default_rng(number).integers(-128, 128, part.shape, np.int8)
        weights.flush()
        peaks = [
            [_measure(MEMORY, t, folder, cold) for cold in (True, False)] for t in trees.values()
        ]
    titles = [
        "Int8 MiniLM, to the first result", "One fused int8 layer, after importing the compiler",
        "3 equal layers", "48 equal layers", "The 48 layers again, with new weights",
        "Peak private memory, for 1 GiB of mapped weights", "The same, in a second process",
    ]  # fmt: skip
    columns = [
        [*(f"{seconds:.2f} s" for seconds in best), *(f"{peak:.2f} GiB" for peak in own)]
        for best, own in zip(np.min(rounds, 0), peaks, strict=True)
    ]
    yield table(["", *trees], [list(row) for row in zip(titles, *columns, strict=True)])
