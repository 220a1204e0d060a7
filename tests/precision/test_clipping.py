"""Without a dot product, int8 weights that could saturate are clipped, and the result is exact."""

import numpy as np
import pytest

import qcc
from qcc import Spec
from tests.support.machines import RUNNABLE, call_fenced

pytestmark = pytest.mark.skipif("avx2" not in RUNNABLE, reason="it needs vpmaddubsw itself")


def trained(random, k, n, outliers):
    w = random.integers(-64, 65, (k, n), np.int8)
    for pair in [(127, 127), (-128, -128), (2, 127), (-128, -1), (127, -128), (1, 127)][:outliers]:
        row, column = 2 * random.integers(k // 2), random.integers(n)
        w[row : row + 2, column] = pair
    return w


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_few_pairs_are_clipped(dtype, seed, random):
    k, n = 2 * int(random.integers(64, 200)), int(random.integers(128, 200))
    w, x = trained(random, k, n, 6), random.integers(0, 256, (2, 9, k)).astype(dtype)
    x[0, 0] = np.iinfo(dtype).max
    program = qcc.compile(lambda x: x @ w, Spec(("b", "m", k), dtype), target="avx2")
    assert "vpmaddubsw" in program.explain()
    np.testing.assert_array_equal(call_fenced(program, x), x.astype("i4") @ w)


def test_random_weights_are_left_whole(random):
    w, x = random.integers(-128, 128, (256, 128), np.int8), np.full((3, 256), 255, np.uint8)
    program = qcc.compile(lambda x: x @ w, x, target="avx2")
    assert "vpmaddubsw" not in program.explain()
    np.testing.assert_array_equal(program(x), x.astype("i4") @ w)


def test_each_call_of_a_layer_has_its_own_remainder(random):
    weights = [trained(random, 128, 128, outliers) for outliers in (0, 6, 2)]
    step = qcc.layer(lambda x, w: (x @ w).astype("u1"))

    def model(x):
        return step(step(step(x, weights[0]), weights[1]), weights[2])

    exact = x = np.full((4, 128), 255, np.uint8)
    for w in weights:
        exact = (exact.astype("i4") @ w).astype("u1")
    program = qcc.compile(model, x, target="avx2")
    assert "vpmaddubsw" in program.explain()
    np.testing.assert_array_equal(program(x), exact)
