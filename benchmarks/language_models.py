"""Language models against llama.cpp, on the same GGUF files.

    LLAMA_CPP=FOLDER python -m benchmarks --only llm

The folder holds `llama-bench` and `llama-quantize`, built for this CPU: docs/benchmarks.md says
how. Every `llama-bench*` there is raced.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.model_files import model_file
from benchmarks.tables import label, with_mean
from benchmarks.timing import race
from qcc import llm, targets
from qcc.inspection import limits

THREADS = 2
FILES = [
    *(("SmolLM2-135M", type_) for type_ in ("Q4_0", "Q8_0")),
    *(("Llama-1B", type_) for type_ in ("Q4_0", "Q4_K_M", "Q3_K_M", "IQ4_XS", "Q2_K")),
    *((name, "Q4_K_M") for name in ("Granite-1B-A400M", "Qwen3.5-0.8B", "LFM2-1.2B")),
]
PROMPT, ANSWER, ROUNDS = 512, 32, 3
TESTS = {"prefill": (PROMPT, 0), "decoding": (0, ANSWER)}
START = """
import sys, time
from qcc import llm
session = llm.load(sys.argv[1], threads=2).session()
session.feed(list(range(30))), print(time.time())
[session.feed([token]) for token in range(30)]
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def has_peer():
    if "LLAMA_CPP" not in os.environ:
        print("Set LLAMA_CPP to the folder of llama-bench, to race language models.")
    return "LLAMA_CPP" in os.environ


def output(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True, **options
    ).stdout


def random_tokens(*shape):
    return np.random.default_rng(0).integers(1000, size=shape).tolist()


def _theirs(path, prompt, answer):
    """Returns llama.cpp's best rate, over its builds, flash attention and repacking on and
    off, and the rounds."""
    options = f"-t {THREADS} -p {prompt} -n {answer} -r {ROUNDS} -o json --no-warmup".split()
    options += "-fa", "0,1", "--repack", "0,1"
    programs = Path(os.environ["LLAMA_CPP"]).glob("llama-bench*")
    runs = (run for p in programs for run in json.loads(output(p, "-m", path, *options)))
    return max(rate for run in runs for rate in run["samples_ts"])


def _ours(model, prompt, answer):
    ids = random_tokens(prompt or answer)

    def rate():
        session, started = model.session(), time.perf_counter()
        for part in [ids] if prompt else ([token] for token in ids):
            session.feed(part)
        return len(ids) / (time.perf_counter() - started)

    return max(rate() for _ in range(ROUNDS))


def _rates(name, type_):
    path, row = model_file(name, type_), {"case": label(name, type_)}
    model = llm.load(path, threads=THREADS)
    for field, test in TESTS.items():
        before, theirs = _ours(model, *test), _theirs(path, *test)
        ours = max(before, _ours(model, *test))
        row |= {field: ours, f"{field}_peer": theirs, f"{field}_speedup": ours / theirs}
    row["prefill_share"] = row["prefill"] * model.config.work / _multiplying_rate()
    if not model.config.has_experts:
        size = path.stat().st_size
        row["decoding_share"] = row["decoding"] * size / reading_rate(size)
    return row


def _multiplying_rate():
    """Returns the int8 multiplications a second of so many cores as threads, in a bare loop."""
    atoms = targets.find("host").atoms
    loop, operations = limits.multiplier(next(a for a in atoms if a.dtypes[1].itemsize == 1))
    return THREADS * operations / 2 / race({"loop": loop})["loop"]


def reading_rate(size):
    """Returns the bytes a second at which all threads read so much, each its own share."""
    readers = [limits.reader(size // THREADS) for _ in range(THREADS)]

    def seconds():
        started = time.perf_counter()
        list(pool.map(lambda read: [read() for _ in range(4)], readers))
        return (time.perf_counter() - started) / 4

    with ThreadPoolExecutor(THREADS) as pool:
        return size / min(seconds() for _ in range(5))


def _starts(name, type_):
    row, path = {"case": label(name, type_)}, model_file(name, type_)
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"QCC_CACHE_DIR": cache, "QCC_CACHE_MB": ""}
        for kind in "cold", "cached":
            started = time.time()
            first, peak = output(sys.executable, "-c", START, path, env=environment).split()
            row |= {f"{kind}_s": float(first) - started, f"{kind}_mib": int(peak) / 1024}
    return row | {"file_mib": path.stat().st_size / 2**20}


def report():
    if has_peer():
        rows = [_rates(*file) for file in FILES]
        yield "rates", with_mean(rows, *(f"{field}_speedup" for field in TESTS))
        yield "start", [_starts(*file) for file in FILES if file[1] == "Q4_K_M" or file == FILES[0]]
