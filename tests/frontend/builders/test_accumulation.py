"""Reductions by index, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import qcc
from tests.support.data import BF16, DTYPES, assert_same_bits, awkward
from tests.support.machines import compiled, fenced, run

UFUNCS = [np.add, np.maximum, np.minimum, np.multiply]


def check(function, *arrays, target="host", **options):
    """Compares the results, and what the arguments hold afterwards."""
    expected, actual = [array.copy() for array in arrays], list(map(fenced, arrays))
    with np.errstate(all="ignore"):
        wanted = function(*expected)
    results = compiled(function, *arrays, target=target)(*actual)
    for got, want in zip([*results, *actual], [*wanted, *expected], strict=True):
        assert_same_bits(got, want, **options)


def reduced(table, indices, values, ufuncs=UFUNCS):
    results = [table.copy() for _ in ufuncs]
    for ufunc, result in zip(ufuncs, results, strict=True):
        ufunc.at(result, indices, values)
    return tuple(results)


@pytest.mark.sweep("dtype")
@pytest.mark.parametrize("dtype", [d for d in DTYPES if d not in (np.float16, BF16)], ids=str)
def test_every_dtype_has_numpys_bits(dtype, anywhere, random):
    table, values = (random.choice(awkward(dtype), (rows, 3)) for rows in (9, 20))
    check(reduced, table, random.integers(-9, 9, 20), values, target=anywhere, signed_zeros=False)


@pytest.mark.parametrize(
    ("own", "other"),
    [("f4", "f8"), ("i1", "i8"), ("i4", "f4"), ("?", "?"), ("?", "i4"), (ml_dtypes.int4,) * 2],
)
def test_each_step_is_taken_in_the_promoted_dtype(own, other, random):
    table = random.integers(-3, 3, 40).astype(own)
    values = (random.standard_normal(60) * (200 if own == "i1" else 1.5)).astype(other)
    check(reduced, table, random.integers(0, 40, 60, "u1"), values, signed_zeros=False)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_16_bit_floats_are_rounded_once(dtype, anywhere, random):
    table, values = (random.random(size).astype(dtype) for size in (3, 300))
    indices, expected = random.integers(0, 3, 300), table.astype("f4")
    np.add.at(expected, indices, values.astype("f4"))
    program = compiled(lambda *a: reduced(*a, [np.add])[0], table, indices, values, target=anywhere)
    assert_same_bits(run(program, table, indices, values), expected.astype(dtype))


def test_floats_saturate_into_integers_as_in_a_cast():
    def total(*arrays):
        return reduced(*arrays, [np.add])[0]

    arrays = np.array([1, 250], "u1"), np.array([0, 1, 0]), np.array([-3, 9, 2.5])
    for result in qcc.evaluate(total, *arrays), qcc.compile(total, *arrays)(*arrays):
        assert result.tolist() == [2, 255]


def test_one_row_of_16_bit_floats_is_updated_in_place(random):
    table, row = random.random((50, 8)).astype("f2"), random.random(8, "f4")

    def update(table, index, row):
        np.add.at(table, index, row)
        return index, row

    check(update, table, np.array([-2]), row)
    assert "f32[50, 8]" not in qcc.compile(update, table, np.array([0]), row).ir()


def test_subscripts_views_and_broadcast_values(anywhere, random):
    def update(x, i, j, v):
        np.add.at(x, (i, j), v[:, :1])
        np.add.at(x, (slice(None), j[:, None], i), 0.1)
        np.subtract.at(x, (i, slice(1, 3), j), v[:, :2])
        np.maximum.at(x.T[::-2], (..., i), v[:, 0])
        np.add.at(x.reshape(-1), [3, 3, -1], 1)
        np.add.at(x[1], np.array([True, False, True, True]), v[0])
        np.minimum.at(x, (0, slice(2)), v[1])
        np.add.at(x, i[0], v[2])
        return x * 2, i

    x, v = random.standard_normal((3, 4, 5), "f4"), random.standard_normal((7, 5), "f4")
    check(update, x, random.integers(-3, 3, 7), random.integers(-4, 4, 7, "i2"), v, target=anywhere)


@pytest.mark.parametrize("threads", [1, 2])
def test_run_time_sizes_add_in_order(threads, random):
    specs = qcc.Spec(("t", "w"), "f4"), qcc.Spec(("n",), "i4"), qcc.Spec(("n", "w"), "f4")
    program = qcc.compile(lambda *a: np.add.at(*a), *specs, threads=threads)
    for rows, count, width in (0, 0, 2), (4, 0, 3), (1, 9, 0), (5, 99, 1), (7, 300, 1501):
        table, values = (random.standard_normal((n, width), "f4") for n in (rows, count))
        indices, expected = random.integers(-rows, max(rows, 1), count, "i4"), table.copy()
        np.add.at(expected, indices, values)
        table = fenced(table)
        program(table, fenced(indices), fenced(values))
        assert_same_bits(table, expected)


def test_a_bad_index_changes_nothing(anywhere):
    table = fenced(np.ones(5, "f4"))
    program = compiled(lambda x, i: np.add.at(x, i, 1), table, np.zeros(3, "i8"), target=anywhere)
    for stray in 5, -6, 2**62, -(2**63):
        with pytest.raises(qcc.Error, match="out of range"):
            program(table, np.array([0, stray, 1]))
        assert (table == 1).all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: np.add.at(np.zeros(4), i, x), "start from qcc.zeros"),
        (lambda x, i: np.add.at(x, x, 1), "must be integers"),
        (lambda x, i: np.add.at(x, i, np.ones(3)), "broadcast"),
        (lambda x, i: np.add.at(np.broadcast_to(x, (2, 4)), i, 1), "read-only"),
        (lambda x, i: np.bincount(x), "vector of integers"),
        (lambda x, i: np.bincount(i, x[:1]), "weights must have shape"),
        (lambda x, i: np.bincount(i, minlength=-1), "must not be negative"),
        (lambda x, i: np.divide.at(x, i, 2), "divide.at is not supported"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(qcc.Error, match=message):
        qcc.compile(function, np.zeros(4), np.zeros(4, int))


@pytest.mark.sweep("dtype")
@pytest.mark.parametrize("dtype", ["i8", "u1", "?"])
def test_bincount(dtype, anywhere, random):
    def counts(x, w, least):
        return np.bincount(x), np.bincount(x, w, least), np.bincount([2, 0, 2], weights=w[:3])

    specs = qcc.Spec(("n",), dtype), qcc.Spec(("n",), "f4"), qcc.Size("least")
    program = compiled(counts, *specs, target=anywhere)
    for count, high, least in (3, 1, 0), (5, 9, 20), (300, 256, 2):
        given = random.integers(high, size=count).astype(dtype), random.random(count, "f4"), least
        for actual, expected in zip(program(*given), counts(*given), strict=True):
            assert_same_bits(actual, expected)


def test_bincount_refuses_what_is_no_bin(anywhere):
    program = compiled(lambda x: np.bincount(x), qcc.Spec(("n",), "i8"), target=anywhere)
    for stray in -1, -(2**63), 2**60, 2**63 - 1:
        with pytest.raises(qcc.Error, match="elements of bincount"):
            program(np.array([3, stray, 0]))
    assert_same_bits(program(np.zeros(0, "i8")), np.zeros(0, "i8"))


def test_bins_with_a_minlength_meet_tensors_of_that_size():
    ids, scale = np.array([3, 0, 3]), np.arange(5)
    program = qcc.compile(lambda x: np.bincount(x, minlength=5) * scale, ids)
    assert program(ids).tolist() == [0, 0, 0, 6, 0]
    with pytest.raises(qcc.Error):
        program(ids + 2)
