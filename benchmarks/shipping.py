"""What it costs to load, cache and export a program."""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.int8_layer import Layer
from benchmarks.timing import race

LOAD = """
import time; start = time.perf_counter()
import numpy as np, qcc
qcc.load("layer.qcc")(np.ones((4, 768), np.int8), np.ones(4, np.float32))
print(time.perf_counter() - start)
"""
IMPORT = "import time; start = time.perf_counter(); import qcc; print(time.perf_counter() - start)"
COMPILE = """
import time, numpy as np, qcc
w = np.random.default_rng(0).integers(-128, 128, (768, 3072), dtype=np.int8)
start = time.perf_counter()
qcc.compile(lambda x: qcc.gelu((x @ w).astype("float32")), qcc.Spec(("m", 768), "int8"))
print(time.perf_counter() - start)
"""
EXPORT = """
import re, time, numpy as np, qcc
peak = lambda: int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) / 1024
qcc.compile(lambda x: x + 1, np.ones(1)).assembly
w = np.random.default_rng(0).integers(-128, 128, (10240, 10240), dtype=np.int8)
before, start = peak(), time.perf_counter()
qcc.compile(lambda x: x @ w, qcc.Spec(("m", 10240), "int8")).export("large.o")
print(time.perf_counter() - start, peak() - before)
"""


def best_in_new_processes(code, folder, runs=5, megabytes=50):
    """They have a cache of their own."""
    settings = os.environ | {"QCC_CACHE_DIR": f"{folder}/cache", "QCC_CACHE_MB": str(megabytes)}
    # An installed package has its bytecode, and a checkout may not.
    settings |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
    command = [sys.executable, "-c", code]
    outputs = [subprocess.check_output(command, cwd=folder, env=settings) for _ in range(runs)]
    return min(tuple(map(float, output.split())) for output in outputs)


def _exported_over_in_process(program, x, folder):
    program.export(folder / "layer.so")
    library, m = ctypes.CDLL(str(folder / "layer.so")), ctypes.c_int64(len(x))
    scales = np.ones(len(x), np.float32)
    out, workspace = program(x, scales), np.empty(program.workspace_size(m=len(x)), np.uint8)
    *arrays, scratch = (ctypes.c_void_p(a.ctypes.data) for a in (x, scales, out, workspace))
    arguments = *arrays, m, scratch, ctypes.c_size_t(workspace.size), None
    assert library.layer_run(*arguments) == 0 and np.array_equal(out, program(x, scales))
    seconds = race(
        {0: lambda: program(x, scales, out=out), 1: lambda: library.layer_run(*arguments)}
    )
    return seconds[1] / seconds[0]


def report():
    layer = Layer(128, 768, 3072)
    program = layer.compile(1)
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder, "layer.qcc"))
        seconds, megabytes = best_in_new_processes(EXPORT, folder, runs=1)
        row = {
            "import_s": best_in_new_processes(IMPORT, folder)[0],
            "load_s": best_in_new_processes(LOAD, folder)[0],
            "cached_ms": 1e3 * best_in_new_processes(COMPILE, folder)[0],
            "exported_ratio": _exported_over_in_process(program, layer.x, Path(folder)),
            "export_s": seconds,
            "export_mib": megabytes,
        }
    yield "costs", [row]
