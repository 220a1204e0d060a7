"""A float32 sum keeps its accuracy at any length, and its bits under any schedule."""

import numpy as np
import pytest

import qcc
from tests.support.data import BF16, assert_same_bits
from tests.support.graphs import pick
from tests.support.machines import CPUS, compiled, run

TENTH = np.float32(0.1)


def test_a_dot_product_counts_past_2_to_the_24():
    ones = np.ones(2**25, "f4")
    assert qcc.compile(qcc.matmul, *[qcc.Spec(("k",), "f4")] * 2)(ones, ones) == 2**25


PRODUCTS = {
    "dot": lambda x: x[:, 0] @ np.ones_like(x[:, 0]),
    "gram": lambda x: x.T @ (x * 0 + 1),
    "einsum": lambda x: qcc.einsum("ki,kj->ij", x, qcc.ones(x.shape, x.dtype)),
    "softmax": lambda x: x[0] / qcc.softmax(qcc.arange(x.shape[0])[:, None] % 2 * x * 0, 0)[0],
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("k", [2**20 + 3, "k"])
@pytest.mark.parametrize("dtype", ["float32", "float16", BF16])
@pytest.mark.sweep("k", "dtype")
def test_equal_terms(name, k, dtype):
    """Their rounding errors all have one sign, which is the worst case."""
    x = np.full((2**20 + 3, 3), 0.1, "f4" if name == "softmax" else dtype)
    actual = qcc.compile(PRODUCTS[name], qcc.Spec((k, 3), x.dtype))(x)
    np.testing.assert_allclose(actual, len(x) * float(x[0, 0]), rtol=4e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_softmax_adds_up_to_one(axis):
    x = np.zeros((2**23, 2) if axis == 0 else (2, 2**23), "f4")
    x[0, 0] = x[-1, -1] = 2.3
    weights = qcc.compile(lambda x: qcc.softmax(x, axis), qcc.Spec(("m", "n"), "f4"))(x)
    np.testing.assert_allclose(weights.sum(axis, dtype="f8"), 1, rtol=1e-4)


def test_a_large_pooling_window():
    x = np.full((1, 1, 1500, 1500), TENTH)
    actual = qcc.compile(lambda x: qcc.avg_pool(x, 1500), x)(x)
    np.testing.assert_allclose(actual, TENTH, rtol=4e-5)


def in_parts(x, w):
    """The stated order, for operands whose products are exact."""
    terms = x[:, :, None] * w
    cuts = range(2048, len(w), 2048) if len(w) > 8192 else ()
    parts = [np.cumsum(part, 1, dtype="f4")[:, -1] for part in np.split(terms, cuts, 1)]
    return np.cumsum(parts, 0, dtype="f8")[-1].astype("f4")


@pytest.mark.seeds(10)
def test_parts_lie_where_they_do_under_any_schedule(seed, random):
    k, n = pick(random, [8193, 10240, 13001]), pick(random, [1, 5, 40])
    x = random.normal(size=(19, k)).astype("f4")
    w = (2.0 ** random.integers(-3, 3, (k, n))).astype("f4")
    block = {"block": (8, 64, pick(random, [6, 384, 1024, 5000]))}
    in_registers = {"tile": (2, 16, 2), "block": (2, 16, 770), "epilogue": None}
    schedule = qcc.Schedule({"*": {"wide": [block, {}, in_registers][seed % 3]}})
    is_static, is_constant = seed % 2, seed % 4 == 1
    specs = (
        qcc.Spec(("m", k if is_static else "k"), "f4"),
        qcc.Spec((k if is_static else "k", n), "f4"),
    )
    program = compiled(
        lambda x, y: x @ (w if is_constant else y),
        *specs,
        target=CPUS[seed % len(CPUS)],
        schedule=schedule,
    )
    for rows, length in [(19, k), (1, k), *[(19, 8192), (3, 2049)] * (not is_static)]:
        operands = np.ascontiguousarray(x[:rows, :length]), w[:length]
        assert_same_bits(run(program, *operands), in_parts(*operands))


def test_a_run_time_k_on_a_gpu():
    x = np.ones((1, 3 * 2048 + 5), "f2")
    x[0, 0] = 4096  # its square absorbs the other ones of its own part, and only those
    program = compiled(lambda x: x @ x.T, qcc.Spec((1, "k"), "f2"), target="sm_80")
    assert abs(program(x).item() - (2**24 + x.size - 1)) <= 2050
    assert "split = 2048" in program.ir("schedule")
