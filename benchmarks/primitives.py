"""Times each function on shapes that nothing was tuned for, against the faster of NumPy and
PyTorch, and lists the worst first.

    python -m benchmarks.primitives [--seed N] [--draws N] [--threads N] [PATTERN]

A draw picks the size, the aspect, the axis, the dtype, the interface, the threads, and whether the
sizes are known. The limit is the time of one thread that only copies as many bytes.
"""

import argparse
import re
import zlib
from functools import partial
from statistics import geometric_mean

import numpy as np
import torch
from onnx import helper, numpy_helper
from threadpoolctl import threadpool_limits

import qcc
from benchmarks.primitive_cases import CASES, Draw
from benchmarks.timing import race

ELEMENTS = 2**14, 2**22
"""From 64 KiB of float32."""
SEED, WORST = 2027, 12


def _draw(random, case):
    """A third are thin, in either direction, and the rest have any aspect."""
    count = np.exp(random.uniform(*np.log(ELEMENTS)))
    is_thin = random.random() < 1 / 3
    short = int(random.integers(1, 9) if is_thin else count ** random.uniform(0.2, 0.5))
    rows, columns = random.permutation([short, int(count / short) + 1]).tolist()
    axis = int(random.integers(2)) if short > 1 else int(rows == 1)
    return Draw(random, rows, columns, axis, str(random.choice(case.dtypes)))


def _shapes(inputs, is_static):
    """At run time, sizes that are equal have one name. Small ones stay known, as they would."""
    return [
        tuple(n if is_static or n <= 8 or x.ndim > 2 else f"n{n}" for n in x.shape) for x in inputs
    ]


def _traced(case, axis, inputs, shapes, threads):
    specs = [qcc.Spec(shape, x.dtype) for shape, x in zip(shapes, inputs, strict=True)]
    function = case.ours or case.numpy
    return partial(qcc.compile(lambda *x: function(axis, *x), *specs, threads=threads), *inputs)


def _onnx(case, axis, inputs, shapes, threads):
    operator, constants, attributes = case.onnx(axis)
    given = [
        helper.make_tensor_value_info(f"x{n}", helper.np_dtype_to_tensor_dtype(x.dtype), shape)
        for n, (x, shape) in enumerate(zip(inputs, shapes, strict=True))
    ]
    fixed = [numpy_helper.from_array(array, f"c{n}") for n, array in enumerate(constants)]
    node = helper.make_node(operator, [own.name for own in (*given, *fixed)], ["y"], **attributes)
    graph = helper.make_graph(
        [node], "one", given, [helper.make_empty_tensor_value_info("y")], fixed
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    return partial(qcc.compile(model, threads=threads), *inputs)


def _torch(case, axis, inputs, shapes, threads):
    torch.compiler.reset()
    is_dynamic = any(isinstance(size, str) for shape in shapes for size in shape)
    function = torch.compile(
        lambda *x: case.torch(axis, *x),
        backend="qcc",
        dynamic=is_dynamic,
        options={"threads": threads},
    )
    return partial(function, *map(torch.from_numpy, inputs))


INTERFACES = {"traced": _traced, "ONNX": _onnx, "torch.compile": _torch}


def _copying(size):
    source = np.ones(size // 2, np.uint8)
    return partial(np.copyto, source.copy(), source)


def measure(name, random, threads=None):
    case = CASES[name]
    draw, is_static, usual = _draw(random, case), random.random() < 0.5, int(random.integers(1, 3))
    interface = str(
        random.choice(["traced"] * 3 + ["ONNX" if case.onnx else "traced", "torch.compile"])
    )
    inputs, threads = case.inputs(draw), threads or usual
    torch.set_num_threads(threads)
    calls = {"torch": partial(case.torch, draw.axis, *map(torch.from_numpy, inputs))}
    calls |= {"numpy": partial(case.numpy, draw.axis, *inputs)} if case.numpy else {}
    ours = INTERFACES[interface](case, draw.axis, inputs, _shapes(inputs, is_static), threads)
    result, expected = np.asarray(ours()), np.asarray(calls["torch"]())
    np.testing.assert_allclose(result, expected, 1e-3, 1e-3 * np.abs(expected * 1.0).max(initial=0))
    limit = _copying(result.nbytes + sum(x.nbytes for x in inputs))
    with threadpool_limits(threads):
        seconds = race(calls | {"qcc": ours, "limit": limit}, rounds=4, rest=0.02 * (threads > 1))
    shapes = " ".join("×".join(map(str, x.shape)) for x in inputs)
    known = "static" if is_static else "run-time"
    return {
        "case": name, "draw": f"{shapes}, {draw.dtype}, axis {draw.axis}, {known}, {interface}",
        "threads": threads, "us": 1e6 * seconds["qcc"], "share": seconds["limit"] / seconds["qcc"],
        "speedup": min(seconds[peer] for peer in calls) / seconds["qcc"],
    }  # fmt: skip


def sweep(seed, draws, pattern="", threads=None):
    names = [name for name in CASES if re.search(pattern, name)]
    with torch.no_grad():
        rows = [
            measure(name, np.random.default_rng([seed, number, zlib.crc32(name.encode())]), threads)
            for name in names
            for number in range(draws)
        ]
    return sorted(rows, key=lambda row: row["speedup"])


def _summary(case, rows):
    ratios = [row["speedup"] for row in rows]
    return {
        "case": case, "count": len(ratios), "mean": geometric_mean(ratios), "lowest": min(ratios),
        "slow": sum(ratio < 0.9 for ratio in ratios),
    }  # fmt: skip


def _summaries(rows):
    groups = {"All": rows} | {
        name: [row for row in rows if row["draw"].endswith(name)] for name in INTERFACES
    }
    return [_summary(name, own) for name, own in groups.items() if own]


def report():
    rows = sweep(SEED, draws=4)
    yield "summary", _summaries(rows)
    yield "worst", rows[:WORST]


if __name__ == "__main__":
    from benchmarks.tables import show

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    for option, default in ("--seed", SEED), ("--draws", 4), ("--threads", None):
        parser.add_argument(option, type=int, default=default)
    found = sweep(**vars(parser.parse_args()))
    show("primitives", "worst", found)
    show("primitives", "summary", _summaries(found))
