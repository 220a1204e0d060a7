"""all-MiniLM-L6-v2 against ONNX Runtime: speed, accuracy, compile time and memory."""

import tempfile
import time

import numpy as np

import qcc
from benchmarks.shipping import best_in_new_processes
from benchmarks.timing import race
from examples.minilm import TEXT
from examples.minilm_search import model_path, tokens
from tests.support.transformer import transformer

SIZES = {"short": (1, 16), "long": (1, 128), "batch": (8, 128)}
ONE_CALL = """
import time, numpy as np
start, ids = time.perf_counter(), np.ones((1, 128), np.int64)
inputs = dict(input_ids=ids, attention_mask=ids, token_type_ids=ids)
{}
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
print(time.perf_counter() - start, *(int(status[key][:-3]) / 1024 for key in ("VmHWM", "RssAnon")))
"""


def session(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    loaded = onnxruntime.InferenceSession(path, options)
    return lambda **inputs: loaded.run(None, inputs)[0]


def inputs(batch, length):
    words = TEXT.split()
    texts = [" ".join((words * 3)[9 * number :]) for number in range(batch)]
    return {name: array[:, :length].copy() for name, array in tokens(texts).items()}


def speed():
    rows = []
    for name in ("model_quantized", "model"):
        with tempfile.TemporaryDirectory() as folder:
            qcc.compile(model_path(name)).save(file := f"{folder}/model.qcc")
            for threads in (1, 2):
                runs = qcc.load(file, threads=threads), session(model_path(name), threads)
                row = {"case": f"{name}.onnx", "threads": threads}
                for field, size in SIZES.items():
                    given = inputs(*size)
                    calls = {n: lambda f=run, a=given: f(**a) for n, run in enumerate(runs)}
                    ours, theirs = race(calls, rounds=6, rest=0.06 * (threads > 1)).values()
                    row |= {f"{field}_ms": 1e3 * ours, f"{field}_speedup": theirs / ours}
                rows.append(row)
    return rows


def accuracy():
    path, given = model_path(), inputs(8, 128)
    exact = session(model_path("model"), 1)(**given)
    runs = {
        "ONNX Runtime": session(path, 1),
        "qcc": qcc.compile(path),
        "qcc with per-token scales": qcc.compile(path, activation_scales="per_token"),
    }
    errors = (np.linalg.norm(run(**given) - exact) / np.linalg.norm(exact) for run in runs.values())
    return [{"case": name, "error": float(error)} for name, error in zip(runs, errors, strict=True)]


def starting():
    path, rows = model_path(), []
    ours = ONE_CALL.format(f"import qcc; qcc.compile({path!r})(**inputs)")
    theirs = f"import onnxruntime; onnxruntime.InferenceSession({path!r}).run(None, inputs)"
    with tempfile.TemporaryDirectory() as folder:
        best_in_new_processes(ours, folder, runs=1, megabytes=0)  # which writes the bytecode
        cases = {
            "qcc, cold": (ours, 1),
            "qcc, cached": (ours, 3),
            "ONNX Runtime": (ONE_CALL.format(theirs), 3),
        }
        for name, (code, runs) in cases.items():
            seconds, peak, own = best_in_new_processes(code, folder, runs)
            rows.append({"case": name, "seconds": seconds, "peak_mib": peak, "private_mib": own})
    return rows


def growth():
    rows = []
    for layers in (3, 30):
        model, start = transformer(np.random.default_rng(0), layers), time.perf_counter()
        qcc.compile(model)
        rows.append({"layers": layers, "seconds": time.perf_counter() - start})
    return rows


def report():
    yield "minilm", speed()
    yield "accuracy", accuracy()
    yield "start", starting()
    yield "growth", growth()
