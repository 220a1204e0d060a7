import numpy as np
import pytest

import qcc
from tests.support.data import BF16, assert_same_bits, integers, product
from tests.support.graphs import pick
from tests.support.machines import EVERYWHERE, compiled, run


@pytest.mark.seeds(18)
def test_random_reductions(seed, random):
    shape = tuple(int(random.integers(1, pick(random, [4, 30, 300]))) for _ in range(2))
    shape = (2, *shape)[random.integers(3) :]
    axis = pick(random, [None, -1, 0, tuple(range(0, len(shape), 2))])
    dtype, keep = (
        pick(random, ["int8", "uint16", "float32", "float64", "float16", BF16, bool]),
        seed % 2 == 0,
    )
    # Small whole numbers, so that every order of summing gives the same bits.
    x = random.integers(-4 * (dtype not in ("uint16", bool)), 3, shape).astype(dtype)
    spec = qcc.Spec([pick(random, [size, f"n{a}"]) for a, size in enumerate(shape)], dtype)

    def function(x):
        return [f(x, axis, keepdims=keep) for f in (qcc.sum, qcc.mean, qcc.max, qcc.min)]

    wide = x.astype("float32") if dtype in ("float16", BF16) else x
    expected = [f(wide, axis, keepdims=keep) for f in (np.sum, np.mean, np.max, np.min)]
    program = compiled(function, spec, target=EVERYWHERE[seed % len(EVERYWHERE)])
    for results in (run(program, x), qcc.evaluate(function, x), function(x)):
        for actual, wanted in zip(results, expected, strict=True):
            assert_same_bits(
                actual, wanted if wide is x else wanted.astype(dtype), signed_zeros=False
            )


def test_pointwise_work_fuses_on_both_sides(anywhere, random):
    def norm(x, y):
        return np.sqrt(((x - y) ** 2).sum(axis=1) + 1)

    x, y = (random.integers(-9, 9, (5, 333)).astype(np.float32) for _ in "xy")
    program = compiled(norm, x, y, target=anywhere)
    assert program.ir("fuse").count("qcc.map") == 1
    assert_same_bits(run(program, x, y), norm(x, y))


def test_a_rows_sum_does_not_depend_on_its_neighbours(anywhere, random):
    x = random.normal(size=(9, 1001)).astype(np.float32)
    program = compiled(lambda x: x.sum(-1), qcc.Spec(("m", 1001), "float32"), target=anywhere)
    alone = compiled(lambda x: x.sum(-1), x[4:5], target=anywhere)
    assert_same_bits(program(x)[4:5], alone(x[4:5]))
    np.testing.assert_allclose(program(x), x.astype("f8").sum(-1), atol=2e-5)


def test_nan_infinity_and_empty_axes(anywhere):
    x = np.full((3, 70), -np.inf, np.float32)
    x[1, 69], x[2, 3] = np.nan, -5
    spec = qcc.Spec(("m", "k"), "float32")
    largest = compiled(lambda x: x.max(1), spec, target=anywhere)
    assert_same_bits(largest(x), np.float32([-np.inf, np.nan, -5]))
    assert compiled(lambda x: x.sum(1), spec, target=anywhere)(x[:, :0]).tolist() == [0, 0, 0]
    with pytest.raises(qcc.Error, match="max of no elements"):
        largest(x[:, :0])


@pytest.mark.parametrize("axis", [0, 1, 2, None])
@pytest.mark.sweep("axis")
def test_reductions_of_a_product(axis, anywhere, random):
    a, b = integers(random, (3, 9, 20)), integers(random, (3, 20, 18))
    program = compiled(
        lambda a: ((y := a @ b).max(axis), y.sum(axis) - y[0, 0, 0]), a, target=anywhere
    )
    y = product(a, b)
    for actual, expected in zip(
        run(program, a), (y.max(axis), y.sum(axis) - y[0, 0, 0]), strict=True
    ):
        assert_same_bits(actual, expected)
    assert_same_bits(run(compiled(lambda a: (a @ b).min(axis), a, target=anywhere), a), y.min(axis))


def test_a_columns_sum_does_not_depend_on_how_many_there_are(random):
    x, total = random.normal(size=(300, 5)).astype(np.float32), qcc.jit(lambda x: x.sum(0))
    assert_same_bits(total(x[:, :1]), total(x)[:1])


def test_a_long_mean_keeps_its_digits():
    x = np.full(10**6, 0.1, np.float32)
    assert qcc.compile(qcc.mean, x)(x) == np.float32(0.1)
