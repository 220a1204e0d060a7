"""Block-scaled weights that are widened in registers, and launches that are shared or overlap."""

from collections import Counter

import numpy as np
import pytest

import qcc
from qcc import simulator
from qcc.formats.gguf import FORMATS
from tests.support.data import assert_same_bits
from tests.support.gpu import assemble, loops, simulated
from tests.support.lowering import dumped


def quantized(random, shape, name="Q4_0"):
    return qcc.formats.quantize(random.standard_normal(shape, np.float32), name)


def fast(weights):
    return lambda x: qcc.linear(x, weights, precision="fast")


def assert_near(actual, expected):
    assert np.linalg.norm(actual - expected) < 0.008 * np.linalg.norm(expected)


@pytest.mark.sweep("name", quick=3)
@pytest.mark.parametrize("name", FORMATS)
def test_one_arithmetic_for_any_count_of_rows(name, random):
    k = 512 if FORMATS[name].elements == 256 else 352
    weights, x = quantized(random, (70, k), name), random.standard_normal((70, k), np.float32) + 1
    program = simulated(fast(weights), qcc.Spec(("m", k), "float32"))
    many = program(x)
    assert_near(many, x.astype(float) @ weights.dequantize().T)
    assert_same_bits(program(x[:3]), many[:3])
    assert len(program.launches(m=1)) == len(program.launches(m=70)) == 1
    assert "mma.sync.aligned.m16n8k16.row.col.f32.bf16" in program.assembly


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q6_K"])
def test_codes_are_packed(name, random):
    weights = quantized(random, (64, 1024), name)
    program = simulated(fast(weights), qcc.Spec((1, 1024), "float32"))
    assert sum(c.nbytes for c in program._content.executable.constants) <= 1.07 * weights.nbytes


@pytest.mark.slow
def test_the_sass_of_one_row(random, tmp_path):
    program = simulated(fast(quantized(random, (4096, 14336))), qcc.Spec((1, 14336), "bfloat16"))
    (report,) = assemble(program, tmp_path).values()
    loop = max((ops for ops in loops(report.sass) if "HMMA.16816.F32.BF16" in ops), key=len)
    counts = Counter(op.partition(".")[0] for op in loop)
    assert len(loop) <= 14 * counts["HMMA"] and counts["BAR"] == 1 and not counts["LDG"]
    assert all(op.endswith(".128") for op in loop if "LDGSTS" in op) and not report.spills


def projections(random, k):
    formats = (192, "Q4_0"), (64, "Q4_0"), (64, "Q6_K"), (32, "Q8_0")
    matrices, gain = [quantized(random, (n, k), name) for n, name in formats], np.ones(k, "f4")

    def layer(x):
        y = qcc.rms_norm(x, gain)
        return [fast(weights)(y) for weights in matrices]

    return layer, matrices, gain


@pytest.mark.parametrize("rows", [2, "m"])
def test_a_norm_and_its_projections_are_two_launches(rows, random, tmp_path):
    layer, matrices, gain = projections(random, 2048)
    program, x = simulated(layer, qcc.Spec((rows, 2048), "f4")), random.random((2, 2048), "f4")
    assert len(program.launches()) == 2
    for results in program(x), qcc.evaluate(dumped(program, tmp_path, "outline")["outline"], x):
        for actual, weights in zip(results, matrices, strict=True):
            assert_near(actual, qcc.rms_norm(x, gain) @ weights.dequantize().T)


def test_weights_are_fetched_before_the_wait_and_nothing_else_is(random):
    x = random.random((1, 512), "f4")
    program = simulated(projections(random, 512)[0], x)
    ptx, expected = program.assembly, program(x)
    second = ptx[ptx.rindex(".entry") :]
    assert second.index("cp.async.cg") < second.index("griddepcontrol.wait")
    program._call._module = simulator.Module(ptx.replace("griddepcontrol.wait;", ""))
    with pytest.raises(qcc.Error, match=r"griddepcontrol|before it"):
        program(x)
    older = simulated(projections(np.random.default_rng(0), 512)[0], x, target="sm_80")
    assert "griddepcontrol" not in older.assembly and len(older(x)) == len(expected)


def test_counters_are_cleared_where_their_size_comes_from_data(random):
    x, w = (random.integers(-3, 4, (3, n, 2048)).astype("f2") for n in (2, 8))

    def first_few(x, w, count):
        n = qcc.as_size(count)
        return x[:n] @ w[:n].mT

    program = simulated(first_few, x, w, qcc.Spec((), "int64"))
    assert "atom." in program.assembly
    assert_same_bits(program(x, w, 2), x[:2].astype("f4") @ w[:2].astype("f4").mT)
