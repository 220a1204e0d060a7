"""Reductions in registers: a CPU's quantizers, and a GPU's norms, sums, scans and sorts."""

import numpy as np
import pytest

import qcc
from qcc import Spec, evaluator
from tests.support.gpu import assemble, opcodes, simulated
from tests.support.machines import CPUS, compiled


def _norm(x):
    x = x.astype("f8")
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def _softmax(x):
    weights = np.exp(x.astype("f8") - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _codes(x, size):
    groups = x.reshape(len(x), -1, size)
    scales = abs(groups).max(-1) / np.float32(127)
    return np.rint(groups / scales[..., None]).reshape(x.shape).astype("i1"), scales


def _evaluated(program, stage, *inputs):
    pipeline = program._recipe.pipeline
    results = evaluator.evaluate(pipeline.after(stage, verifying=True), pipeline.target, inputs)
    return tuple(results) if results[1:] else results[0]


def _expert_block(random, name):
    def stack(n, k):
        return qcc.formats.quantize(random.standard_normal((4, n, k), "f4"), name)

    gate, up, down = stack(256, 256), stack(256, 256), stack(32, 256)

    def hidden(x, ids):
        first, second = (qcc.linear(x, w, experts=ids, precision="fast") for w in (gate, up))
        return qcc.silu(first) * second

    return hidden, lambda h, ids: qcc.linear(h, down, experts=ids, precision="fast")


@pytest.mark.sweep("name", "rows")
@pytest.mark.parametrize(
    ("name", "rows", "cpu"),
    [("Q4_K", "m", CPUS[0]), ("Q6_K", 1, CPUS[0]), ("Q8_0", 23, CPUS[-1]), ("Q4_0", 23, CPUS[-3])],
)
def test_an_expert_quantizes_its_hidden_state_in_its_epilogue(cpu, name, rows, random):
    hidden, project = _expert_block(random, name)
    x = random.standard_normal((23 if rows == "m" else rows, 256), "f4")
    ids = np.argsort(random.random((len(x), 4)))[:, :2]
    specs = Spec((rows, 256), "f4"), Spec((rows, 2), "i8")
    whole = qcc.compile(lambda x, e: project(hidden(x, e), e), *specs, target=cpu)
    (fused,) = (part for part in whole.ir("merge-rows").split("qcc.map") if "qcc.silu" in part)
    assert fused.count("qcc.contract") == 2 and "qcc.across" in fused
    stored = qcc.compile(hidden, *specs, target=cpu)(x, ids)
    apart = qcc.compile(project, stored, ids, target=cpu)(stored, ids)
    np.testing.assert_array_equal(whole(x, ids), apart)


@pytest.mark.sweep("size")
@pytest.mark.parametrize("size", [16, 32, 128])
def test_blocks_are_quantized_after_a_product(anywhere, size, random):
    x, w = (random.integers(-9, 9, shape).astype("f4") for shape in ((19, 24), (24, 384)))
    spec = Spec(("m", 24), "f4")
    program = compiled(lambda x, w: qcc.quantize_blocks(x @ w, (1, size)), spec, w, target=anywhere)
    np.testing.assert_equal(program(x, w), _codes(x @ w, size))
    for stage in "merge-rows", "assign-layouts", "outline":
        np.testing.assert_equal(_evaluated(program, stage, x, w), _codes(x @ w, size))


def test_a_schedule_for_the_kernels_apart_keeps_them_apart(random):
    x, w = (random.integers(-9, 9, shape).astype("f4") for shape in ((5, 24), (24, 96)))
    for entry in {"*": {"wide": {"epilogue": None}}}, {"kernel1": {"wide": {"tile": (1, 1)}}}:
        program = qcc.compile(
            lambda x: qcc.quantize_blocks(x @ w, (1, 32)), x, schedule=qcc.Schedule(entry)
        )
        np.testing.assert_equal(program(x), _codes(x @ w, 32))


@pytest.mark.sweep("length", quick=2)
@pytest.mark.parametrize("length", [17, 96, 384, 1000, 4096])
@pytest.mark.parametrize(("function", "exact"), [(qcc.layer_norm, _norm), (qcc.softmax, _softmax)])
def test_a_norm_or_a_softmax_is_one_launch(function, exact, length, random):
    x = random.standard_normal((11, length), "f4")
    program = simulated(lambda x: function(x), Spec(("m", length), "f4"))
    assert len(program.launches(m=11)) == 1
    np.testing.assert_allclose(program(x), exact(x), rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(simulated(lambda x: function(x), x[:1])(x[:1]), program(x)[:1])
    evaluated = _evaluated(program, "assign-layouts", x)
    np.testing.assert_allclose(evaluated, exact(x), rtol=1e-5, atol=1e-6)


@pytest.mark.sweep("length", quick=2)
@pytest.mark.parametrize("length", [16385, "n"])
@pytest.mark.parametrize(("function", "exact"), [(qcc.layer_norm, _norm), (qcc.softmax, _softmax)])
def test_so_it_is_for_a_long_or_run_time_row(function, exact, length, random):
    program = simulated(lambda x: function(x), Spec((2, "m", length), "f4"))
    for count in (1, 45, 2100) if length == "n" else (length,):
        x = random.standard_normal((2, 2, count), "f4")
        assert len(program.launches(m=2, **({"n": count} if length == "n" else {}))) == 1
        np.testing.assert_allclose(program(x), exact(x), rtol=2e-5, atol=1e-6)
    alone = simulated(lambda x: function(x), Spec((length,), "f4"))
    np.testing.assert_array_equal(alone(x[1, 0]), program(x)[1, 0])


def test_a_row_of_millions_still_takes_many_blocks(random):
    def statistics(x):
        centred = x - x.mean(-1, keepdims=True)
        return centred, np.exp(centred) / np.exp(centred).sum(-1, keepdims=True), x.mean(-1)

    program = simulated(statistics, Spec(("m", "n"), "f4"))
    assert max(launch.blocks for launch in program.launches(m=2, n=2**25)) >= 8192
    for length in 50, 2**18, 2**18 + 1:
        x = random.standard_normal((2, length), "f4")
        found = program(x) if length == 50 else _evaluated(program, "merge-rows", x)
        for result, exact in zip(found, statistics(x.astype("f8")), strict=True):
            np.testing.assert_allclose(result, exact, rtol=1e-4, atol=1e-6)


def test_a_product_of_vectors_and_a_scan_of_columns_take_many_blocks(random):
    x = random.integers(-3, 3, (16500, 2)).astype("f4")
    for function, given in (lambda v: v @ v, x.ravel()[:32768]), (lambda x: np.cumsum(x, 0), x):
        program = simulated(function, given)
        assert program.launches()[0].blocks >= 16
        np.testing.assert_array_equal(program(given), function(given))


@pytest.mark.parametrize("size", [32, 768])
def test_a_quantizer_joins_the_norm_before_it(size, random, tmp_path):
    x = random.standard_normal((3, 768), "f4")
    program = simulated(lambda x: qcc.quantize_blocks(qcc.layer_norm(x), (1, size)), x)
    (launch,) = program.launches()
    assert (launch.blocks, launch.threads) == (3, 64)
    np.testing.assert_equal(program(x), _codes(simulated(lambda x: qcc.layer_norm(x), x)(x), size))
    (report,) = assemble(program, tmp_path).values()
    assert not report.spills and "SHFL.BFLY" in opcodes(report.sass)


def test_a_norm_is_also_the_launch_that_prepares_a_product(random):
    x, w = random.standard_normal((3, 256), "f4"), random.standard_normal((256, 16)).astype("f2")
    program = simulated(lambda x: qcc.layer_norm(x).astype("f2") @ w, x)
    assert len(program.launches()) == 2
    np.testing.assert_allclose(program(x), _norm(x) @ w, atol=0.05)


@pytest.mark.sweep("dtype")
@pytest.mark.parametrize("dtype", ["f4", "f2", "i1", "u8", "?"])
def test_a_long_reduction_takes_many_blocks(dtype, random):
    def reductions(x):
        return x.astype("f8").sum(), x.max(), x.argmin()

    program = simulated(reductions, Spec(("n",), dtype))
    assert max(launch.blocks for launch in program.launches(n=2**25)) >= 4096
    assert all(launch.blocks <= 4 for launch in program.launches(n=8191))
    for length in 1, 8192, 25001:
        x = random.integers(0, 100, length).astype(dtype)
        np.testing.assert_equal(program(x), reductions(x))


@pytest.mark.parametrize("rows", ["m", 17001])
def test_a_sum_of_columns_takes_many_blocks(rows, random):
    x = random.integers(-9, 9, (17001, 5)).astype("f4")
    program = simulated(lambda x: x.sum(0), Spec((rows, 5), "f4"))
    assert program.launches(**{"m": 17001} if rows == "m" else {})[0].blocks > 4
    np.testing.assert_array_equal(program(x), x.sum(0))


@pytest.mark.sweep("dtype", "length", quick=3)
@pytest.mark.parametrize("dtype", ["f4", "i4", "i8"])
@pytest.mark.parametrize("length", [129, 2048, 4500, "n"])
def test_a_long_scan_takes_shuffles_and_many_blocks(dtype, length, random):
    program = simulated(lambda x: np.cumsum(x * 2, 1, dtype), Spec((2, length), dtype))
    assert "shfl.sync" in program.assembly
    for count in (0, 1, 2049, 4500) if length == "n" else (length,):
        x = random.integers(-9, 9, (2, count)).astype(dtype)
        np.testing.assert_array_equal(program(x), np.cumsum(x * 2, 1, dtype))


def test_a_scan_of_parts_of_parts(random):
    x = random.integers(-9, 9, 2048 * 2049 + 5).astype("i4")
    program = qcc.compile(lambda x: np.cumsum(x, 0, "i4"), Spec(("n",), "i4"), target="sm_80")
    assert len(program.launches(n=len(x))) == 5
    np.testing.assert_array_equal(_evaluated(program, "merge-rows", x), np.cumsum(x))


@pytest.mark.sweep("length", quick=2)
@pytest.mark.parametrize("length", [1, 7, 256, 300, "n"])
def test_a_sort_gives_each_element_a_thread(length, random):
    program = simulated(lambda x: np.argsort(x), Spec((2, length), "f4"))
    for count in (0, 5, 257) if length == "n" else (length,):
        x = random.choice([*range(40), np.nan, -0.0], (2, count)).astype("f4")
        np.testing.assert_array_equal(program(x), np.argsort(x, stable=True))
    if length == "n":
        x = random.integers(0, 3000, (2, 4200)).astype("f4")
        found = _evaluated(program, "merge-rows", x)
        np.testing.assert_array_equal(found, np.argsort(x, stable=True))
        assert all(step.blocks * step.threads >= 8400 / 8 for step in program.launches(n=4200))


def test_launches_complete_the_sizes():
    def function(x, y):
        return x.reshape(-1, 64)[3] * y[99]

    program = qcc.compile(function, Spec(("n",), "f4"), Spec(("k",), "f4"), target="sm_80")
    assert program.launches() == program.launches(n=256, k=100) == [("kernel0", 1, 128, 0)]
    with pytest.raises(qcc.Error, match="'m' is not one of them"):
        program.launches(m=1)
    with pytest.raises(qcc.Error, match="k = 5"):
        program.launches(n=256, k=5)
    with pytest.raises(qcc.Error, match="needs a program for a GPU"):
        qcc.compile(lambda x: x + 1, np.ones(2)).launches()
