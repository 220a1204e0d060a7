"""Checks of GPU code against NumPy. Each generator yields names, and functions that assert."""

import itertools
from functools import partial

import numpy as np

import qcc
from qcc.ops import sem
from tests.support import graphs, operators
from tests.support.data import DTYPES, FLOATS, assert_same_bits, awkward, integers
from tests.support.graphs import matmul

E4M3 = "float8_e4m3fn"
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


def operator_checks(options, largest):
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


def _exact_product(dtype, shape, options):
    """The numbers are small and whole, so even FP8's short sums are exact."""
    random, (m, k, n) = np.random.default_rng(0), shape
    x, w = (random.integers(-4, 5, size) for size in ((m, k), (k, n)))
    a, b = x.astype(dtype), w.astype(dtype)
    assert np.array_equal(qcc.compile(lambda a: a @ b, a, **options)(a), x.astype("f8") @ w)


def _scaled_blocks(size, options):
    random = np.random.default_rng(0)
    x, w = (random.normal(size=shape).astype(E4M3) for shape in ((size, 512), (512, 256)))
    scales = [random.uniform(0.5, 2, shape).astype("f4") for shape in ((size, 4), (4, 2))]

    def layer(x):
        return qcc.ops.block_quant_matmul(x, w, *scales, block=(1, 128, 128))

    # The tensor cores keep about 14 bits of each block's sum.
    assert_near(qcc.compile(layer, x, **options)(x), qcc.evaluate(layer, x), 1e-3)


def assert_near(actual, expected, tolerance):
    error = np.linalg.norm(actual.astype("f8") - expected) / np.linalg.norm(expected.astype("f8"))
    assert error <= tolerance, f"the error is {error:.2g}"


def with_atom(atom):
    return {"schedule": qcc.Schedule({"*": {"wide": {"atom": atom}}})}


def fp8_checks(options, largest):
    options, size = options | {"target": "sm_89"}, min(largest, 1001)
    for dtype in E4M3, "float8_e5m2":
        yield f"mma.sync on {dtype}", partial(_exact_product, dtype, (size, 777, size), options)
    yield "mma.sync on scaled blocks", partial(_scaled_blocks, size, options)


def wgmma_checks(options, largest):
    """At the largest size, each processor takes several tasks."""
    options, shape = options | {"target": "sm_90a"}, (largest - 5, 777, largest - 9)
    kinds = {"s8": "int8", "f16": "float16", "bf16": "bfloat16", "e4m3": E4M3}
    for columns, kind in [*itertools.product((128, 256), ("s8", "f16", "bf16")), (128, "e4m3")]:
        atom = f"wgmma.n{columns}.{kind}"
        yield atom, partial(_exact_product, kinds[kind], shape, options | with_atom(atom))
    yield "wgmma on scaled blocks", partial(_scaled_blocks, shape[0], options | with_atom(atom))


def _compare(function, inputs, tolerance, options):
    program, expected = qcc.compile(function, *inputs, **options), qcc.evaluate(function, *inputs)
    for _ in range(1 if options["simulate"] else 20):  # a race between blocks may be rare
        assert_near(program(*inputs), expected, tolerance)


def decoding_checks(options, largest):
    random, n = np.random.default_rng(0), min(largest, 512)
    for dtype, rows in itertools.product(("int8", "float16"), (1, 70)):
        name = f"split K, {dtype}, m = {rows}"
        yield name, partial(_exact_product, dtype, (rows, 2100, n), options)
    x = random.normal(size=(1, 2048)).astype("f4")
    for type_ in "Q4_0", "Q5_K", "Q6_K", "Q8_0", "MXFP4":
        first, second = (
            qcc.formats.quantize(random.normal(size=(size, 2048)).astype("f4"), type_)
            for size in (n, 64)
        )

        def siblings(x, precision, weights=(first, second)):
            y = qcc.rms_norm(x, np.ones(2048, "f4"))
            return qcc.concat([qcc.linear(y, w, precision=precision) for w in weights], 1)

        for precision, tolerance in [("fast", 2e-2)] + [("exact", 1e-5)] * (type_ == "Q4_0"):
            function = partial(siblings, precision=precision)
            yield f"{type_}, {precision}", partial(_compare, function, [x], tolerance, options)


def row_checks(options, largest):
    x = np.random.default_rng(0).random((9, 25 * largest + 3), "f4")
    functions = {
        "sum": lambda x: x.sum(), "sum of columns": lambda x: x.reshape(-1, 9).sum(0),
        "cumsum": lambda x: x.cumsum(1), "argmax": lambda x: x.argmax(1),
        "top_k": lambda x: qcc.top_k(x, 40)[1], "softmax": lambda x: qcc.softmax(x[:, :2000]),
    }  # fmt: skip
    for name, function in functions.items():
        yield name, partial(_compare, function, [x], 1e-5, options)


def attention_checks(options, largest, dtypes=("float16", "bfloat16")):
    random, length = np.random.default_rng(0), min(largest, 1500)
    sinks = random.normal(size=4).astype("f4")

    def attend(q, k, v):
        return qcc.attention(q, k, v, causal=True, sinks=sinks)

    for dtype, depth, queries in itertools.product(dtypes, (64, 128), (1, length // 4)):
        shapes = (1, 4, queries, depth), *[(1, 2, length, depth)] * 2
        inputs = [random.normal(size=shape).astype(dtype) for shape in shapes]
        name = f"attention in {dtype}, {queries} queries by {depth}"
        yield name, partial(_compare, attend, inputs, 2e-3 if dtype == "float16" else 1e-2, options)


def wgmma_attention_checks(options, largest):
    options = options | {"target": "sm_90a"} | with_atom("wgmma.n128.bf16")
    return attention_checks(options, largest, ["bfloat16"])
