"""all-MiniLM-L6-v2 against ONNX Runtime: speed, accuracy, compile time and memory."""

import tempfile
import time

import numpy as np

import qcc
from benchmarks.shipping import best_in_new_processes
from benchmarks.timing import race, table
from examples.minilm import TEXT
from examples.minilm_search import model_path, tokens
from tests.support.transformer import transformer

SIZES = [(1, 16), (1, 128), (8, 128)]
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
                rows.append([f"{name}.onnx", threads])
                for given in (inputs(*size) for size in SIZES):
                    calls = {n: lambda f=run, a=given: f(**a) for n, run in enumerate(runs)}
                    ours, theirs = race(calls, rounds=6, rest=0.06 * (threads > 1)).values()
                    rows[-1].append(f"{1e3 * ours:.1f} ms, {theirs / ours:.2f}×")
    return table(["Model", "Threads", *(f"{b} x {n}" for b, n in SIZES)], rows)


def accuracy():
    path, given = model_path(), inputs(8, 128)
    exact = session(model_path("model"), 1)(**given)
    runs = {
        "ONNX Runtime": session(path, 1),
        "qcc": qcc.compile(path),
        "qcc with per-token scales": qcc.compile(path, activation_scales="per_token"),
    }
    errors = (np.linalg.norm(run(**given) - exact) / np.linalg.norm(exact) for run in runs.values())
    listed = ", ".join(f"{name} {error:.1%}" for name, error in zip(runs, errors, strict=True))
    return f"The int8 model's error against float32, in the 2-norm: {listed}."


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
            seconds, *sizes = best_in_new_processes(code, folder, runs)
            rows.append([name, f"{seconds:.2f}", *(f"{size:.0f}" for size in sizes)])
    return table(
        [
            "From a new process to the first result",
            "Seconds",
            "Peak MiB",
            "Private MiB, at the end",
        ],
        rows,
    )


def growth():
    seconds = []
    for layers in (3, 30):
        model, start = transformer(np.random.default_rng(0), layers), time.perf_counter()
        qcc.compile(model)
        seconds.append(time.perf_counter() - start)
    return (
        "A model of the same form compiles in {:.1f} s with 3 layers, and {:.1f} s with 30.".format(
            *seconds
        )
    )


def report():
    yield from (part() for part in (speed, accuracy, starting, growth))
