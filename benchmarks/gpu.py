"""On a machine with an NVIDIA GPU: check every operator against NumPy, then race the peers.

python -m benchmarks.gpu              needs PyTorch with CUDA, and the `cuda` extra
python -m benchmarks.gpu --simulate   only the checks, in the simulator
"""

import argparse
import itertools
import sys
import time

import numpy as np

import qcc
from qcc import targets
from qcc.ops import sem
from tests.support import graphs, operators
from tests.support.data import DTYPES, FLOATS, assert_same_bits, awkward, integers
from tests.support.graphs import matmul

ABSOLUTE = [qcc.gelu, lambda x: qcc.gelu(x, "tanh"), qcc.silu, qcc.sigmoid]
RELATIVE = [qcc.tanh, qcc.erf, qcc.exp, lambda x: qcc.log(abs(x) + 0.001)]


def exact_cases(largest):
    """Each is a name, a function that also runs in NumPy, its specs and lists of inputs."""
    random = np.random.default_rng(0)
    for k, n in ((4096, 4096), (771, 1001), (768, 3072), (40, 3)):
        k, n = min(k, largest), min(n, largest)
        w = integers(random, (k, n))
        rows = [m for m in (1, 16, 33, 197, 1153) if m <= largest and m * k * n < 5e9]
        inputs = [[integers(random, (m, k))] for m in rows]
        yield (
            f"x @ w, k = {k}, n = {n}",
            lambda x, w=w: _product(x, w),
            [qcc.Spec(("m", k), "int8")],
            inputs,
        )
    for left, right in (("int8", "int8"), ("uint8", "int8"), ("int8", "uint8"), ("uint8", "uint8")):
        specs = [qcc.Spec(("b", "m", "k"), left), qcc.Spec(("b", "k", "n"), right)]
        shapes = [(2, 5, 67, 9), (1, min(700, largest), 130, 70), (1, 3, 0, 4)]
        inputs = [
            [integers(random, (b, m, k), left), integers(random, (b, k, n), right)]
            for b, m, k, n in shapes
        ]
        yield f"{left} @ {right}, all run-time", matmul, specs, inputs
    for number in range(6):
        w = integers(random, (100, 72))
        before = graphs.prologue(random, 100)
        after = graphs.epilogue(random, 72)
        inputs = [
            integers(random, (90, 100)),
            *(random.normal(size=(90, n)).astype("f4") for n in (1, 72)),
        ]

        def layer(x, column, full, w=w, before=before, after=after):
            return after(matmul(before(x), w), column, full)

        yield f"random prologue and epilogue {number}", layer, inputs, [inputs]
    for dtype in DTYPES[1:]:
        inputs = [awkward(dtype, seed=1), awkward(dtype, seed=2)]

        def pointwise(a, b):
            return (
                a + b,
                a - b,
                a * b,
                a / b,
                a < b,
                np.where(a == b, -a, abs(b)),
                a.astype("f4"),
                a.astype("f2"),
            )

        yield f"pointwise {dtype}", pointwise, inputs, [inputs]
    for dtype in FLOATS:  # small whole numbers, so that every order of summing is exact
        w = random.integers(-9, 9, (130, 70)).astype(dtype)
        inputs = [[random.integers(-9, 9, (m, 130)).astype(dtype)] for m in (3, min(700, largest))]
        yield (
            f"x @ w in {dtype}",
            lambda x, w=w: qcc.matmul(x, w),
            [qcc.Spec(("m", 130), dtype)],
            inputs,
        )
    x = awkward("f4")
    yield "rounding and saturation", _rounding, [x], [[x]]
    x = random.integers(-99, 99, (37, 1001)).astype("f4")
    yield "reductions", _reductions, [qcc.Spec(("m", "k"), "float32")], [[x], [x[:1, :5]]]


def _rounding(x):
    return (
        np.floor(x),
        np.ceil(x),
        np.rint(x),
        np.sqrt(x),
        qcc.quantize(x, 0.7, 3),
        qcc.quantize(x, 1.0, dtype="int4"),
    )


def _attention(q, k, v):
    return qcc.softmax(q @ k.mT) @ v


def _reductions(x):
    return x.sum(0), x.sum(1), x.max(), x.min(1), x.mean(1), *qcc.quantize_rows(x)


def _product(x, w):
    return (x.astype("f8") @ w).astype("i4") if isinstance(x, np.ndarray) else x @ w


def check(checks):
    failures = 0
    for name, test in checks:
        try:
            with np.errstate(all="ignore"):
                test()
            print(f"ok      {name}", flush=True)
        except (AssertionError, qcc.Error) as error:
            failures += 1
            print(f"FAILED  {name}: {error}", flush=True)
    return failures


def _checks(options, largest):
    def exact(function, specs, calls):
        program = qcc.compile(function, *specs, **options)
        for inputs in calls:
            results = [
                r if isinstance(r, tuple) else (r,) for r in (program(*inputs), function(*inputs))
            ]
            for actual, expected in zip(*results, strict=True):
                assert_same_bits(actual, expected, signed_zeros=False)

    def bounded(dtype, tolerance):
        x = np.linspace(-20, 20, 100 * largest + 1, dtype=dtype)
        results = qcc.compile(lambda x: [f(x) for f in ABSOLUTE + RELATIVE], x, **options)(x)
        for function, actual in zip(ABSOLUTE + RELATIVE, results, strict=True):
            expected = function(x.astype("f8") if function in ABSOLUTE else x)
            absolute = tolerance * np.maximum(1, abs(expected))
            relative = 4 * np.spacing(abs(expected))
            assert np.all(
                abs(actual - expected) <= (absolute if function in ABSOLUTE else relative)
            )

    def operator(case, seed):
        arrays, others, expected = case(np.random.default_rng(seed))
        function, x1 = getattr(qcc.ops, case.__name__), arrays.pop("x1")
        program = qcc.compile(lambda x1: function(x1, **arrays, **others), x1, **options)
        operators.assert_matches(program(x1), expected, others)

    def chain(function, shapes, dtype, tolerance):
        random = np.random.default_rng(0)
        arrays = [random.normal(size=shape).astype(dtype) for shape in shapes]
        actual = qcc.compile(function, *arrays, **options)(*arrays)
        expected = function(*(array.astype("f8") for array in arrays))
        assert abs(actual - expected).max() <= tolerance * abs(expected).max()

    count = min(largest, 700) - 7
    for dtype, tolerance in (("f4", 2e-5), ("f2", 3e-3)):
        case = _attention, [(2, count, 32)] * 3, dtype, tolerance
        yield f"attention in {dtype}", lambda case=case: chain(*case)
    for lx in (8, 5):
        case = sem.cdtp, [(count // 16, *[lx] * 3)] * 4 + [(lx, lx)] * 3 + [(lx,) * 3], "f8", 1e-13
        yield f"cdtp, lx = {lx}", lambda case=case: chain(*case)
    for case, seed in itertools.product(operators.CASES, range(4)):
        yield f"{case.__name__} {seed}", lambda case=case, seed=seed: operator(case, seed)
    for name, *case in exact_cases(largest):
        yield name, lambda case=case: exact(*case)
    yield "functions in float32", lambda: bounded("f4", 1e-6)
    yield "functions in float64", lambda: bounded("f8", 2e-15)


def _wgmma_checks(options, largest):
    def exact(dtype, atom):
        random, size = np.random.default_rng(0), min(largest, 1001)
        x, w = (random.integers(-9, 9, shape) for shape in ((size, 777), (777, size)))
        schedule, a = qcc.Schedule({"*": {"wide": {"atom": atom}}}), x.astype(dtype)
        program = qcc.compile(lambda a: a @ w.astype(dtype), a, schedule=schedule, **options)
        assert np.array_equal(program(a), x.astype("f8") @ w)

    for dtype, kind in (("int8", "s8"), ("float16", "f16"), ("bfloat16", "bf16")):
        for atom in (f"wgmma.n{n}.{kind}" for n in (128, 256)):
            yield atom, lambda dtype=dtype, atom=atom: exact(dtype, atom)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--simulate", action="store_true")
    simulate, start = parser.parse_args().simulate, time.monotonic()
    options, largest = {"target": "cuda", "simulate": simulate}, 100 if simulate else 4096
    failures = check(_checks(options, largest))
    if not simulate and not failures:
        from benchmarks import gpu_race

        gpu_race.check_tensors()
        for line in gpu_race.report(deadline=start + 240):
            print(line, flush=True)
    # Last, since a fault in a barrier would hang.
    if not failures and (simulate or targets.find("cuda").name == "sm_90a"):
        failures = check(_wgmma_checks(options | {"target": "sm_90a"}, largest))
        if not simulate and not failures:
            for line in gpu_race.report_wgmma(["wgmma.n128.s8", "wgmma.n256.s8"]):
                print(line, flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
