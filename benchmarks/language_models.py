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
from qcc import llm
from qcc.inspection import limits

THREADS, MODELS, TYPES = 2, ["SmolLM2-135M", "Llama-1B"], ["Q4_0", "Q4_K_M", "Q8_0"]
PROMPT, ANSWER, DEPTH, ROUNDS = 512, 32, 2048, 3
TESTS = {"prefill": (PROMPT, 0, 0), "decoding": (0, ANSWER, 0), "deep": (0, ANSWER, DEPTH)}
START = """
import sys, time
from qcc import llm
answer = llm.load(sys.argv[1], threads=2).generate([{"role": "user", "content": "Hello"}])
next(answer), print(time.time()), *answer
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
PASSAGE = (
    "The harbour was built in 1871 by a company of local fishermen, who carried its stones from a "
    "quarry four miles inland. A storm took the outer wall nine years later, and the town voted to "
    "raise it by six feet. Ferries began to call in 1902, bringing coal, timber and summer guests. "
    "When the herring left, the sheds became workshops for boat builders and sail makers."
)


def _output(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True, **options
    ).stdout


def _theirs(path, prompt, answer, depth):
    """Returns llama.cpp's best rate, over its builds, flash attention and repacking on and
    off, and the rounds."""
    options = f"-t {THREADS} -p {prompt} -n {answer} -d {depth} -r {ROUNDS} -o json".split()
    options += "-fa", "0,1", "--repack", "0,1"
    programs = Path(os.environ["LLAMA_CPP"]).glob("llama-bench*")
    runs = (run for p in programs for run in json.loads(_output(p, "-m", path, *options)))
    return max(rate for run in runs for rate in run["samples_ts"])


def _ours(session, prompt, answer, depth):
    ids = np.random.default_rng(0).integers(1000, size=DEPTH).tolist()
    if session.length < depth:
        session.resume(ids[:depth])

    def rate():
        session.rewind(depth)
        started = time.perf_counter()
        for part in [ids[:prompt]] if prompt else ([token] for token in ids[:answer]):
            session.feed(part)
        return (prompt or answer) / (time.perf_counter() - started)

    return max(rate() for _ in range(ROUNDS))


def _rates(name, type_):
    path, row = model_file(name, type_), {"case": label(name, type_)}
    session = llm.load(path, threads=THREADS).session()
    for field, test in TESTS.items():
        ours, theirs = _ours(session, *test), _theirs(path, *test)
        row |= {field: ours, f"{field}_peer": theirs, f"{field}_speedup": ours / theirs}
    size = path.stat().st_size
    return row | {"share": row["decoding"] * size / _reading_rate(size)}


def _reading_rate(size):
    """Returns the bytes a second at which all threads read so much, each its own share."""
    readers = [limits.reader(size // THREADS) for _ in range(THREADS)]

    def seconds():
        started = time.perf_counter()
        list(pool.map(lambda read: [read() for _ in range(4)], readers))
        return (time.perf_counter() - started) / 4

    with ThreadPoolExecutor(THREADS) as pool:
        return size / min(seconds() for _ in range(5))


def _guessing(path):
    model = llm.load(path, threads=THREADS)
    for kind, prompt in (
        ("Quoting", f"{PASSAGE}\n\nAgain: {PASSAGE[:60]}"),
        ("Other", "My aunt once"),
    ):
        best = {}
        for guess in [True, False] * 5:
            noted, options = llm.Statistics(), {"temperature": 0.8 * (kind == "Other"), "seed": 1}
            list(model.generate(prompt, max_tokens=64, guess=guess, statistics=noted, **options))
            best[guess] = max(best.get(guess, 0), noted.tokens / noted.seconds)
        plain, guessing = best[False], best[True]
        yield {"case": kind, "plain": plain, "guessing": guessing, "speedup": guessing / plain}


def _starts(path):
    with tempfile.TemporaryDirectory() as cache:
        for kind in "Cold", "Cached":
            started, environment = (
                time.time(),
                os.environ | {"QCC_CACHE_DIR": cache, "QCC_CACHE_MB": ""},
            )
            first, peak = _output(sys.executable, "-c", START, path, env=environment).split()
            yield {"case": kind, "seconds": float(first) - started, "peak_mib": int(peak) / 1024}


def report():
    if "LLAMA_CPP" not in os.environ:
        print("Set LLAMA_CPP to the folder of llama-bench, to race language models.")
        return
    rows = [_rates(name, type_) for name in MODELS for type_ in TYPES]
    yield "rates", with_mean(rows, *(f"{field}_speedup" for field in TESTS))
    small = model_file(MODELS[0], "Q4_0")
    yield "guessing", list(_guessing(small))
    yield "start", list(_starts(small))
