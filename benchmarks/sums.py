"""`np.add.at` and `np.cumsum` on a million rows and one thread, against plain C loops."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import qcc
from benchmarks.tables import label, with_mean
from benchmarks.timing import race

ROWS = 10**6
WIDTHS = [1, 2, 3, 8, 20, 64]
TABLE_ROWS = [10**3, 10**6]


@functools.cache
def loops(width):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/sums.so"
        flags = ["-O3", "-march=native", "-shared", "-fPIC", f"-DWIDTH={width}"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def in_c(function, *arrays):
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
    return functools.partial(function, *pointers, ctypes.c_long(ROWS))


def add_at(table, indices, values):
    np.add.at(table, indices, values)


def _row(case, calls):
    seconds = race(calls, rounds=12)
    times = {f"{name}_ms": 1e3 * value for name, value in seconds.items()}
    return {"case": case, "speedup": seconds["c"] / seconds["qcc"]} | times


def _add_at_row(table_rows, width):
    random, row = np.random.default_rng(0), (width,) * (width > 1)
    indices, values = random.integers(table_rows, size=ROWS), random.random((ROWS, *row), "f4")
    table, expected = np.zeros((2, table_rows, *row), "f4")
    specs = qcc.Spec(("t", *row), "f4"), qcc.Spec(("n",), "i8"), qcc.Spec(("n", *row), "f4")
    program = qcc.compile(add_at, *specs, threads=1)
    program(table, indices, values)
    in_c(loops(width).add_at, expected, indices, values)()
    assert np.array_equal(table, expected)
    arrays = table, indices, values
    calls = {"qcc": lambda: program(*arrays), "c": in_c(loops(width).add_at, *arrays)}
    return _row(label(table_rows, width), calls)


def _cumsum_row():
    values, sums = np.random.default_rng(0).integers(100, size=(2, ROWS))
    program = qcc.compile(lambda x: np.cumsum(x), qcc.Spec(("n",), "i8"), threads=1)
    calls = {"qcc": lambda: program(values, out=sums), "c": in_c(loops(1).cumsum, sums, values)}
    calls["c"]()
    assert np.array_equal(program(values), sums)
    return _row("int64", calls)


def report():
    rows = [_add_at_row(table_rows, width) for table_rows in TABLE_ROWS for width in WIDTHS]
    yield "add_at", with_mean(rows, "speedup")
    yield "cumsum", [_cumsum_row()]
