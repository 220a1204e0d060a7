"""Kernels for few rows: K split among blocks, and only the barriers that are needed."""

import re

import numpy as np
import pytest

import qcc
from qcc import simulator
from tests.support.data import assert_same_bits, integers, product
from tests.support.gpu import assemble, simulated
from tests.support.graphs import pick
from tests.support.lowering import dumped


def blocks(program, **sizes):
    return [launch.blocks for launch in program.launches(**sizes)]


def is_split(program):
    counted = (each.instructions for each in program._call.statistics.values())
    return any(name.startswith("atom") for names in counted for name in names)


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_one_row_by_narrow_weights_fills_the_gpu(dtype, tmp_path):
    w = np.ones((8192, 512), dtype)
    program = simulated(lambda x: x @ w + 1, qcc.Spec(("m", 8192), dtype))
    (count,) = blocks(program, m=1)
    assert 132 <= count <= 4 * 132 and len(blocks(program, m=4096)) == 1
    assert not any(report.spills for report in assemble(program, tmp_path).values())


def test_a_split_float_sum_has_the_same_bits_for_any_count_of_rows(random):
    x, w = (random.normal(size=shape).astype("f2") for shape in ((70, 2200), (2200, 24)))
    program = simulated(lambda x: x @ w, qcc.Spec(("m", 2200), "float16"))
    many = program(x)
    assert not is_split(program)
    assert_same_bits(program(x[:3]), many[:3])
    assert is_split(program)
    np.testing.assert_allclose(many, x.astype("f8") @ w, atol=1e-4)


@pytest.mark.seeds(4)
def test_random_splits(seed, random, tmp_path):
    b, m, k, n = (int(random.integers(1, most)) for most in (3, 30, 1500, 50))
    x, w, v = integers(random, (b, m, k)), integers(random, (b, k, n)), integers(random, (40, n))
    variant = ["small", "wide"][seed % 2]
    schedule = qcc.Schedule({"*": {variant: {"split": pick(random, [256, 512])}}})
    y = integers(random, (b, m, 40))
    program = simulated(lambda x, y: x @ w - y @ v, x, y, schedule=schedule)
    expected = product(x, w) - product(y, v)
    assert_same_bits(program(x, y), expected)
    for dump in dumped(program, tmp_path, "tile", "outline").values():
        assert_same_bits(qcc.evaluate(dump, x, y), expected)


def test_groups_are_split_in_layers_that_repeat(random):
    layers = [
        qcc.formats.quantize(random.normal(size=(32, 2048)).astype("f4"), "Q4_0") for _ in "abc"
    ]

    def model(x):
        for weights in layers:
            x = np.tile(qcc.linear(x, weights, precision="fast"), (1, 64)) / 45
        return x

    x = random.normal(size=(2, 2048)).astype("f4")
    program, expected = simulated(model, x), qcc.evaluate(model, x)
    assert np.linalg.norm(program(x) - expected) < 0.02 * np.linalg.norm(expected)
    assert is_split(program)


def test_a_schedule_with_no_room_for_a_split_has_none():
    w, spec = np.ones((4096, 256), "f2"), qcc.Spec(("m", 4096), "float16")
    large = {"tile": (128, 256, 32)}
    program = simulated(lambda x: x @ w, spec, schedule=qcc.Schedule({"*": {"wide": large}}))
    assert "split" not in program.ir("schedule")
    for options, cause in (large | {"split": 512}, "registers"), ({"split": 100}, "multiple of"):
        with pytest.raises(qcc.Error, match=cause):
            simulated(lambda x: x @ w, spec, schedule=qcc.Schedule({"*": {"wide": options}}))


def test_every_barrier_of_a_layer_norm_is_needed(random):
    x = random.normal(size=(2, 768)).astype("f4")
    program = simulated(lambda x: qcc.layer_norm(x, x[0], x[1]), x)
    ptx = program.assembly
    barriers = list(re.finditer(r"bar\.sync[^;]*;", ptx))
    assert barriers
    for match in barriers:
        program._call._module = simulator.Module(ptx[: match.start()] + ptx[match.end() :])
        with pytest.raises(qcc.Error, match="shared race"):
            program(x)


@pytest.mark.parametrize("queries", [1, 64])
def test_attention_has_no_bank_conflicts(queries, random):
    q, k, v = (random.normal(size=(1, 1, n, 64)).astype("f2") for n in (queries, 64, 64))
    program = simulated(lambda q, k, v: qcc.attention(q, k, v), q, k, v)
    weights = np.exp(q.astype("f8") @ k.mT / 8)
    np.testing.assert_allclose(
        program(q, k, v), weights @ v / weights.sum(-1)[..., None], atol=2e-3
    )
    assert not any(counted.bank_conflicts for counted in program._call.statistics.values())


@pytest.mark.slow
def test_three_narrow_products_of_few_rows_spill_nothing(random, tmp_path):
    weights = integers(random, (3, 384, 384))

    def layer(x, scale):
        return [(x @ w).astype("float32") * scale + 1 for w in weights]

    specs = qcc.Spec(("m", 384), "uint8"), qcc.Spec((), "float32")
    reports = assemble(qcc.compile(layer, *specs, target="sm_90a"), tmp_path)
    assert all(not report.spills for report in reports.values())
