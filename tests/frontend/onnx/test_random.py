"""The random operators, against their distributions."""

import numpy as np
import pytest

import qcc
from tests.frontend.onnx.test_control_flow import model
from tests.support.transformer import Builder


@pytest.fixture(scope="module")
def program():
    b = Builder(20)
    x, logits = b.input("x", "f4", ["n"]), np.float32([[np.log(3), -np.inf, 0, -np.inf]])
    made = b.RandomUniformLike(x, low=2.0, high=4.0), b.RandomUniformLike(x, dtype=10, low=0.5)
    made += b.RandomNormalLike(x, mean=1.0, scale=3.0), b.Bernoulli(x)
    return qcc.compile(b.model(*made, b.Multinomial(logits, sample_size=10_000)), threads=2)


def test_each_has_its_distribution(program):
    uniform, half, normal, flips, picks = program(np.full(100_000, 0.3, "f4"), seed=5)
    assert np.ptp(np.histogram(uniform, 10, (2, 4))[0]) < 600 and uniform.min() >= 2
    assert (
        half.dtype == np.float16 and half.max() < 1 and abs(np.corrcoef(half, uniform)[0, 1]) < 0.02
    )
    np.testing.assert_allclose(np.quantile(normal, [0.0228, 0.5, 0.8413]), [-5, 1, 4], atol=0.1)
    assert abs(np.corrcoef(normal[1:], normal[:-1])[0, 1]) < 0.02 and abs(flips.mean() - 0.3) < 0.01
    assert set(picks.flat) == {0, 2} and abs(np.mean(picks == 0) - 0.75) < 0.02


def test_only_the_seed_and_the_element_count(program, tmp_path):
    x, loaded = (
        np.zeros(50_000, "f4"),
        (program.save(tmp_path / "p.qcc"), qcc.load(tmp_path / "p.qcc", threads=1))[1],
    )
    assert np.array_equal(program(x, seed=1)[2][:9], loaded(x[:9], 1)[2])
    drawn = [
        run(x[:9], **seed)[2].tobytes()
        for run in (program, loaded)
        for seed in ({}, {}, {"seed": None})
    ]
    assert len(set(drawn)) == 6


def test_each_trip_draws_anew():
    text = """
    g (int64 count) => (float[?, 3] rows) {
      go = Constant<value = bool {1}>()
      rows = Loop(count, go) <body = b (int64 i, bool on) => (bool more, float[3] row) {
        row = RandomUniform<shape = [3]>()
        more = Identity(on)
      }>
    }"""
    assert len(np.unique(qcc.compile(model(text))(np.int64(20), seed=0))) == 60
