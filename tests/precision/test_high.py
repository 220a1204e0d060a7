"""`precision="high"` keeps its bound by every method, and on awkward data."""

from dataclasses import replace

import numpy as np
import pytest

import qcc
from qcc import Spec
from qcc.cli import main
from tests.precision import reference
from tests.precision.reference import VNNI, high, methods, row_errors
from tests.support.machines import RUNNABLE, call_fenced, imitating

BOUND = 1e-3
METHODS = {
    "scaled int16": VNNI, "three bfloat16 products": imitating("neon-bf16"), "TF32": "sm_80",
}  # fmt: skip


@pytest.mark.seeds(6)
@pytest.mark.parametrize("method", METHODS)
def test_a_product_is_within_its_bound(method, seed, random):
    k, n = map(int, random.integers(200, 300 if method == "TF32" else 5000, 2) // [1, 2])
    n = min(max(n, 100), 300)
    x, w = random.standard_normal((9, k), "f4") + seed % 2, random.standard_normal((k, n), "f4")
    given = [w] * (seed % 3 == 1)
    program = high(
        lambda x, v=w: x @ v, Spec(("m", k), "f4"), *given, target=METHODS[method]
    )  # fmt: skip
    assert methods(program) == [method]
    y = program(x, *given) if method == "TF32" else call_fenced(program, x, *given)
    assert 1e-6 < row_errors(y, x.astype("f8") @ w).max() < BOUND
    np.testing.assert_array_equal(program(x[3:4], *given), y[3:4])


@pytest.mark.filterwarnings("ignore:.*changes nothing")
def test_each_real_target_and_thread_count(cpu, random):
    x, w = random.standard_normal((70, 2100), "f4"), random.standard_normal((2100, 130), "f4")
    one, two = (high(lambda x: x @ w, x, target=cpu, threads=n)(x) for n in (1, 2))
    assert row_errors(one, x.astype("f8") @ w).max() < BOUND
    np.testing.assert_array_equal(one, two)
    np.testing.assert_array_equal(high(lambda x: x @ w, x[:1], target=cpu)(x[:1]), one[:1])


def test_where_no_method_is_faster_it_is_exact_and_says_so(random):
    x, w = random.standard_normal((5, 256), "f4"), random.standard_normal((256, 256), "f4")
    with pytest.warns(RuntimeWarning, match="changes nothing: generic has no faster method"):
        program = high(lambda x: x @ w, x, target="generic")
    np.testing.assert_array_equal(program(x), qcc.compile(lambda x: x @ w, x, target="generic")(x))
    assert methods(program) == ["exact, since generic has no faster method for it"]


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_odd_rows_stay_apart(method, is_constant, random):
    x, w = random.standard_normal((8, 128), "f4"), random.standard_normal((128, 256), "f4")
    x[:3] *= np.float32([[0], [1e30], [1e-30]])
    x[3, 5], x[4, 7], x[5, 0] = np.nan, np.inf, 1e7
    given = [] if is_constant else [w]
    y = high(lambda x, v=w: x @ v, Spec(("m", 128), "f4"), *given, target=METHODS[method])(
        x, *given
    )
    assert not y[0].any() and not np.isfinite(y[3:5]).any()
    rows = [1, 2, 5, 6, 7]
    assert row_errors(y[rows], x[rows].astype("f8") @ w).max() < BOUND


@pytest.mark.seeds(4)
@pytest.mark.parametrize("kind", ["one", "few", "all", "mild", "halves", "columns", "both", "dead"])
def test_badly_scaled_features_and_columns(kind, seed, random):
    k, n = 512, 200
    x, w = random.standard_normal((16, k), "f4"), random.standard_normal((k, n), "f4")
    share = {"one": 0, "few": 0.02, "all": 1, "both": 1}.get(kind, 0)
    features = np.where(random.random(k) < share, 10 ** random.uniform(-6, 6, k), 1).astype("f4")
    if kind in ("mild", "halves"):
        spread = random.uniform(0, 1, k) if kind == "mild" else np.arange(k) % 2
        features = np.float32(4 ** (seed + 1)) ** spread.astype("f4")
    features[7] = 1e6 ** (-1) ** seed if kind == "one" else 1
    columns = 10 ** random.uniform(-9, 9, n) if kind in ("columns", "both") else np.ones(n)
    x, w = x * features, (w / features[:, None] * columns).astype("f4")
    if kind == "dead":
        w[::3], x[:, ::3] = 0, 1e9
    given = [w] * (seed % 2)
    y = high(lambda x, v=w: x @ v, Spec(("m", k), "f4"), *given)(x, *given)
    assert row_errors(y / columns, x.astype("f8") @ w / columns).max() < BOUND


def test_a_column_that_is_not_finite_spoils_no_other(random):
    x, w = random.standard_normal((4, 128), "f4"), random.standard_normal((128, 128), "f4")
    w[3, 0], w[9, 1] = np.nan, np.inf
    y = high(lambda x: x @ w, x)(x)
    assert not np.isfinite(y[:, :2]).any()
    assert row_errors(y[:, 2:], x.astype("f8") @ w[:, 2:]).max() < BOUND


@pytest.mark.parametrize("k", [2048, 4096])
def test_aligned_rows_and_columns_do_not_overflow(k):
    x, w = np.ones((2, k), "f4"), np.ones((k, 64), "f4")
    x[1, 1:], w[2:, 1], w[:, 2] = 0, 0, -1
    np.testing.assert_allclose(high(lambda x: x @ w, x)(x), x @ w, rtol=2e-3)


FORMS = {
    "weights first": lambda x, w, stack: w @ x.T,
    "transposed": lambda x, w, stack: x.T[:, :128].T @ w.T,
    "a vector": lambda x, w, stack: x[0] @ w,
    "a stack": lambda x, w, stack: x @ stack,
    "a batch": lambda x, w, stack: x.reshape(2, -1, 128) @ stack,
    "einsum": lambda x, w, stack: np.einsum("mk,bkn->nbm", x, stack),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_forms_of_a_product(form, random):
    x, w, stack = (random.standard_normal(s, "f4") for s in ((6, 128), (128, 128), (2, 128, 96)))
    program = high(lambda x: FORMS[form](x, w, stack), x)
    exact = FORMS[form](x.astype("f8"), w, stack)
    assert methods(program) == ["scaled int16"]
    assert np.linalg.norm(program(x) - exact) < BOUND * np.linalg.norm(exact)


def test_a_routed_row_has_the_bits_of_its_own_matrix(random):
    x, w = random.standard_normal((9, 128), "f4"), random.standard_normal((3, 96, 128), "f4")
    ids = random.integers(0, 3, (9, 2))
    y = qcc.compile(lambda x, e: qcc.linear(x, w, experts=e, precision="high"), x, ids, target=VNNI)
    alone = qcc.compile(lambda x: [qcc.linear(x, m, precision="high") for m in w], x, target=VNNI)
    assert set(methods(y)) == set(methods(alone)) == {"scaled int16"}
    np.testing.assert_array_equal(y(x, ids), np.stack(alone(x))[ids, np.arange(9)[:, None]])


def test_in_layers_and_loops(random):
    x, ws = random.standard_normal((5, 128), "f4"), random.normal(0, 0.09, (3, 128, 128))
    ws, step = ws.astype("f4"), qcc.layer(lambda x, w: np.tanh(x @ w))

    def model(x):
        for w in ws:
            x = step(x, w)
        return qcc.fori_loop(0, 2, lambda _, h: h @ ws[0], x)

    program = high(model, x)
    assert set(methods(program)) == {"scaled int16"}
    assert row_errors(program(x), model(x.astype("f8"))).max() < BOUND


CONVOLUTIONS = [
    ("Winograd F(4x4, 3x3)", (32, 30, 27), (32, 3, 3), {"padding": 1}),
    ("Winograd F(4x4, 3x3)", (32, 25, 26), (48, 3, 3), {}),
    ("Winograd F(2x2, 3x3) in scaled int16", (256, 7, 10), (256, 3, 3), {"padding": 1}),
    ("scaled int16", (64, 9, 9), (64, 3, 3), {"padding": 1, "stride": 2}),
    ("scaled int16", (128, 9, 8), (128, 3, 2), {"padding": 2, "dilation": 2, "groups": 2}),
    ("scaled int16", (65, 6, 6), (96, 1, 1), {"stride": 2}),
    ("scaled int16", (80, 31), (64, 5), {"padding": 2}),
    ("scaled int16", (64, 4, 3, 5), (64, 2, 3, 3), {"padding": 1}),
]


@pytest.mark.parametrize(("method", "image", "filters", "options"), CONVOLUTIONS)
def test_a_convolution(method, image, filters, options, random):
    outputs, *taps = filters
    x = random.standard_normal((3, *image), "f4")
    w = random.standard_normal((outputs, image[0] // options.get("groups", 1), *taps), "f4")
    x[0, 0].flat[0], x[2] = np.inf, x[2] * 1e-30
    program = high(lambda x: qcc.conv(x, w, **options), Spec(("n", *image), "f4"))
    assert methods(program) == [method]
    y = call_fenced(program, x)
    assert row_errors(y[1:], reference.conv(x[1:], w, **options), axis=1).max() < BOUND
    np.testing.assert_array_equal(program(x[1:2]), y[1:2])


@pytest.mark.parametrize("target", [VNNI, imitating("neon-bf16"), "sm_80"], ids=["int", "bf", "tf"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_of_run_time_sizes(stride, target, random):
    w = random.standard_normal((64, 64, 3, 3), "f4")
    spec = Spec(("n", 64, "h", "w"), "f4")
    program = high(lambda x: qcc.conv(x, w, stride=stride, padding=1), spec, target=target)
    for shape in (1, 64, 1, 1), (2, 64, 5, 7), (0, 64, 4, 4):
        x = random.standard_normal(shape, "f4")
        errors = row_errors(program(x), reference.conv(x, w, stride, 1), axis=1)
        assert errors.max(initial=0) < BOUND


@pytest.mark.parametrize("length", [300, "n"])
def test_attention(length, random):
    specs = [Spec((2, heads, length, 64), "f4") for heads in (4, 2, 2)]
    schedule = qcc.Schedule({"attention": {"wide": {"block": (32, 48)}}}) if length == 300 else None
    program = high(lambda q, k, v: qcc.attention(q, k, v), *specs, schedule=schedule)
    assert methods(program) == ["scaled int16"]
    for count in (1, 128, 131) if length == "n" else (length,):
        q, k, v = (random.standard_normal((2, heads, count, 64), "f4") for heads in (4, 2, 2))
        features = np.float32(10) ** random.integers(-5, 5, 64).astype("f4") * (count > 1) + 1
        q, k, v[1] = q * features, k / features, v[1] * 1e-30
        y = call_fenced(program, q, k, v)
        assert 0 < row_errors(y, reference.attention(q, k, v)).max() < BOUND


@pytest.mark.filterwarnings("ignore:.*changes nothing")
@pytest.mark.parametrize("causal", [False, True])
def test_hidden_keys_cost_attention_nothing(causal, random):
    q, k, v = random.standard_normal((3, 2, 400, 64), "f4")
    mask = np.tri(400, dtype=bool) if causal else np.arange(400) < 300
    k[:, 300:, :8] = 1e6
    options = {"causal": True} if causal else {"mask": mask}
    y = high(lambda q, k, v: qcc.attention(q, k, v, **options), q, k, v)(q, k, v)
    assert row_errors(y, reference.attention(q, k, v, mask))[:, :300].max() < BOUND


def test_a_stage_whose_sizes_change_in_its_loop_rounds_its_operands_in_place(random):
    fma = next(atom for atom in VNNI.atoms if atom.name.endswith(".f32"))
    target = replace(VNNI, atoms=(*VNNI.atoms, replace(fma, name="tf32", hf32=True)))
    q, k, v = (random.standard_normal((1, 150, 32), "f4") for _ in range(3))
    program = high(lambda *a: qcc.attention(*a), q, k, v, target=target)
    assert methods(program) == ["TF32"]
    assert 1e-5 < row_errors(program(q, k, v), reference.attention(q, k, v)).max() < BOUND


@pytest.mark.parametrize("queries", [2, 40])
def test_attention_on_a_gpu(queries, random):
    q, k, v = (random.standard_normal((1, n, 32), "f4") for n in (queries, 70, 70))
    program = high(lambda *a: qcc.attention(*a), q, k, v, target="sm_80")
    assert methods(program) == ["TF32"] and "tf32" in program.assembly
    assert 1e-5 < row_errors(program(q, k, v), reference.attention(q, k, v)).max() < BOUND


def test_fast_rounds_products_of_floats_and_high_leaves_sixteen_bits(random):
    x, w = (random.standard_normal(shape).astype("f2") for shape in ((3, 256), (256, 256)))
    with pytest.warns(RuntimeWarning, match="16 bits already"):
        high(lambda x: x @ w, x)
    program = high(lambda x: x @ w, x, precision="fast")
    assert methods(program) == ["scaled int16"]
    assert row_errors(program(x), x.astype("f8") @ w).max() < BOUND
    wide, halves = x.astype("f4"), w.astype("bfloat16")
    program = high(lambda x: qcc.linear(x, halves), wide, precision="fast", target="sm_80")
    assert methods(program) == ["bfloat16 activations"]
    assert row_errors(program(wide), wide @ halves.T.astype("f8")).max() < 0.01


def test_every_source_takes_it(here, random):
    x, w = random.standard_normal((4, 256), "f4"), random.standard_normal((256, 256), "f4")
    options = {"target": RUNNABLE[0], "precision": "high"}
    if "exact" in methods(qcc.compile(lambda x: qcc.linear(x, w, precision="high"), x))[0]:
        pytest.skip("this machine has no faster method")
    exact, y = qcc.compile(lambda x: x @ w, x), qcc.jit(lambda x: x @ w, **options)(x)
    assert not np.array_equal(y, exact(x))
    exact.save("exact.qcc")
    assert main(["ir", "exact.qcc", "-o", "exact.mlir"]) == 0
    for path in "exact.qcc", "exact.mlir":
        (program := qcc.compile(path, **options)).save("high.qcc")
        for same in program, qcc.load("high.qcc"), qcc.compile("high.qcc"):
            np.testing.assert_array_equal(same(x), y)
    assert main(["ir", "high.qcc", "--after", "approximate", "-o", "high.mlir"]) == 0
    np.testing.assert_array_equal(qcc.compile("high.mlir")(x), y)
    assert main(["ir", "exact.qcc", "--after", "fuse", "-o", "fused.mlir"]) == 0
    with pytest.raises(qcc.Error, match='precision="high" needs a graph'):
        qcc.compile("fused.mlir", **options)
