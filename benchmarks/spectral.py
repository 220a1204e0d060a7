"""cdtp and ax_helm on one thread, against the same formulas as plain C loops, and in libxsmm,
which is Debian's libxsmm-dev."""

import ctypes
import functools
import inspect
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import qcc
from benchmarks.timing import race
from examples import poisson
from qcc import targets
from qcc.inspection import limits
from qcc.ops import sem

SIZES = [8, 5, 6, 7, 10, 12]
MESHES = [(8, 3), (8, 8), (5, 8), (12, 4)]
POINTS = {"cache": 40 * 8**3, "memory": 6000 * 8**3}


@functools.cache
def loops(lx):
    """Two ways to write the loops, and libxsmm."""
    libraries, source = [], Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as folder:
        for form in ("weak", "weak_apart", "weak_xsmm"):
            flags = ["-O3", "-march=native", "-fopenmp-simd", "-shared", "-fPIC"]
            flags += [f"-DLX={lx}", f"-DWEAK={form}"]
            linked = ["-DXSMM", "-lxsmm", "-lxsmmnoblas", "-lm"] * ("xsmm" in form)
            subprocess.run(["cc", *flags, source, *linked, "-o", f"{folder}/{form}.so"], check=True)
            libraries.append(ctypes.CDLL(f"{folder}/{form}.so"))
    return libraries


def arguments(operator, lx, count):
    random, ranks = np.random.default_rng(0), dict.fromkeys("dx dy dz dxt dyt dzt".split(), 2)
    shapes = (
        (count, lx, lx, lx)[-(ranks | {"w3": 3}).get(name, 4) :]
        for name in inspect.signature(operator).parameters
    )
    return [random.random(shape) for shape in shapes]


def compiled(operator, lx, schedule=None):
    arrays = arguments(operator, lx, 1)
    specs = [qcc.Spec(("e", *a.shape[1:]), "f8") if a.ndim == 4 else a for a in arrays]
    return qcc.compile(operator, *specs, threads=1, schedule=schedule)


def contenders(operator, program, lx, count):
    """The calls, and the bytes that each moves."""
    arrays, out = arguments(operator, lx, count), np.empty((count, lx, lx, lx))
    pointers = [*(ctypes.c_void_p(a.ctypes.data) for a in (*arrays, out)), ctypes.c_long(count)]
    calls, expected = {"qcc": lambda: program(*arrays, out=out)}, program(*arrays)
    for number, library in enumerate(loops(lx)):
        calls[number] = functools.partial(getattr(library, operator.__name__), *pointers)
        calls[number]()
        assert np.allclose(out, expected, rtol=1e-12, atol=0)
    return calls, out.nbytes + sum(a.nbytes for a in arrays if a.ndim == 4)


def at_multiply_limit(operator, lx, points):
    """A call that only multiplies, and the factor that takes its time to the operator's count."""
    atoms = (a for a in targets.find("host").atoms if a.dtypes[2] == np.float64)
    call, operations = limits.multiplier(next(atoms))
    for_each_point = 3 * lx + 4 if operator is sem.cdtp else 6 * lx + 12
    return call, for_each_point * points / (operations / 2)


def _row(operator, lx):
    program, row = compiled(operator, lx), {"case": operator.__name__, "lx": lx}
    for place, points in POINTS.items():
        count = points // lx**3
        calls, moved = contenders(operator, program, lx, count)
        if place == "cache":
            limit, factor = at_multiply_limit(operator, lx, count * lx**3)
        else:
            limit, factor = limits.reader(moved), 1
        seconds = race(calls | {"limit": limit}, rounds=8)
        row[f"{place}_c"] = min(seconds[0], seconds[1]) / seconds["qcc"]
        row[f"{place}_xsmm"] = seconds[2] / seconds["qcc"]
        row[f"{place}_share"] = seconds["limit"] * factor / seconds["qcc"]
    return row


def _solve(lx, per_edge):
    mesh, program = poisson.Mesh(lx, per_edge), poisson.compiled(lx, threads=1)
    f = 3 * np.pi**2 * poisson.solution(*mesh.points)
    calls = {"qcc": lambda: program(f, mesh.mass, mesh.metrics, mesh.d, mesh.numbers, mesh.inside)}
    (expected, steps), out, work = calls["qcc"](), np.empty_like(f), np.tile(mesh.inside, 4)
    given = f, mesh.mass, mesh.metrics, mesh.d, mesh.d.T, mesh.numbers, mesh.inside, work, out
    arrays = list(map(np.ascontiguousarray, given))
    pointers = [ctypes.c_void_p(a.ctypes.data) for a in arrays]
    sizes = map(ctypes.c_long, (len(f), mesh.inside.size))
    pointers += sizes
    for number, library in enumerate(loops(lx)):
        calls[number] = functools.partial(library.poisson, *pointers)
        assert abs(calls[number]() - steps) <= steps // 50 and np.allclose(arrays[-1], expected)
    seconds = race(calls, rounds=2)
    return {
        "case": f"{len(f)} elements", "lx": lx, "steps": int(steps), "ms": 1e3 * seconds["qcc"],
        "c": min(seconds[0], seconds[1]) / seconds["qcc"], "xsmm": seconds[2] / seconds["qcc"],
    }  # fmt: skip


def report():
    rows = [_row(operator, lx) for operator in (sem.cdtp, sem.ax_helm) for lx in SIZES]
    yield "operators", rows
    ends = {}
    for place in POINTS:
        speedups = [row[f"{place}_c"] for row in rows]
        ends |= {f"{place}_lowest": min(speedups), f"{place}_highest": max(speedups)}
    yield "range", [ends]
    yield "poisson", [_solve(lx, per_edge) for lx, per_edge in MESHES]
