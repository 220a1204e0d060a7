"""Faults that users have reported against other tools, each with the right answer."""

import numpy as np
import pytest

import qcc
from tests.support.machines import CPUS, name_of


def both_ways(a, b, target):
    """With constant weights, and with run-time ones."""
    yield qcc.compile(lambda x: x @ b, a, target=target)(a)
    yield qcc.compile(qcc.matmul, a, b, target=target)(a, b)


def test_unsigned_partial_sums_do_not_saturate(cpu):
    b = np.tile(np.array([127, -128], np.int8), (64, 1))
    for result in both_ways(np.full((1, 64), 255, np.uint8), b, cpu):
        assert result.tolist() == [[2072640, -2088960]]


def test_shifted_partial_sums_do_not_saturate(cpu):
    for result in both_ways(np.full((32, 64), 127, np.int8), np.full((64, 32), 127, np.int8), cpu):
        assert np.all(result == 1032256)


def test_gelu_does_not_overflow_to_nan(cpu):
    x = np.tile(np.float32([-100, -14, -3, 1, 12, 100, 1e13]), 5)
    result = qcc.compile(lambda x: qcc.gelu(x, approximate="tanh"), x, target=cpu)(x)
    expected = np.tile([0, 0, -0.0036374, 0.8411920, 12, 100, 1e13], 5)
    assert np.all(abs(result - expected) <= 1e-6 * np.maximum(1, abs(expected)))
    assert np.all(result[expected == 0] == 0)


def test_accumulators_are_not_held_in_floats(cpu):
    for result in both_ways(
        np.full((2, 1041), 127, np.int8), np.full((1041, 3), 127, np.int8), cpu
    ):
        assert np.all(result == 16790289)


def test_strides_are_honoured():
    a = np.arange(12, dtype=np.int8).reshape(3, 4)[::-1, ::2]
    for result in both_ways(a, np.int8([[1, 2], [3, 4]]).T, "host"):
        assert result.tolist() == [[28, 64], [16, 36], [4, 8]]


@pytest.mark.parametrize("target", CPUS, ids=name_of)
def test_one_row_and_an_awkward_k(target):
    k, n = np.ogrid[:67, :3]
    for result in both_ways(
        (k.T - 33).astype(np.int8), ((7 * k + 13 * n) % 255 - 127).astype(np.int8), target
    ):
        assert result.tolist() == [[33881, 32606, 32351]]


def test_a_shape_error_names_the_line_and_both_shapes():
    def layer(a, b):
        return a @ b

    line = layer.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"test_known_faults.py:{line}: .*\(2, 3\) and \(4, 5\)"):
        qcc.compile(layer, qcc.Spec((2, 3), "int8"), qcc.Spec((4, 5), "int8"))


def test_a_gelu_that_is_spelled_differently_is_computed_as_written():
    x = np.ones(3, np.float32)
    result = qcc.compile(lambda x: 0.5 * x * (1 + qcc.erf(x / 1.5)), x)(x)
    assert result == pytest.approx(0.82711, abs=1e-5)


@pytest.mark.parametrize("weight", [64, -64, 65, -65])
def test_partial_sums_at_the_edge_of_saturation(cpu, weight):
    w = np.full((64, 3), weight, np.int8)
    for x in (np.full((2, 64), 255, np.uint8), np.full((2, 64), 127, np.int8)):
        assert np.all(qcc.compile(lambda x: x @ w, x, target=cpu)(x) == 64 * weight * int(x[0, 0]))
