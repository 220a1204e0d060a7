"""Scans, sorts, `top_k` and assignment to indices, against NumPy."""

import numpy as np
import pytest

import qcc
from tests.support.data import assert_same_bits, integers
from tests.support.machines import compiled, run


def with_ties(random, shape, dtype="float32"):
    x = random.integers(-9, 9, shape).astype(dtype)
    if x.dtype.kind == "f":
        special = np.array([np.nan, -np.nan, np.inf, -np.inf, -0.0], dtype)
        x = np.where(random.random(shape) < 0.1, random.choice(special, shape), x)
    return x


def largest(x, k):
    """Python's sort is stable, in reverse too."""
    rows = x.astype(float).reshape(-1, x.shape[-1]).tolist()
    keys = ([(1, 0) if v != v else (0, v) for v in row] for row in rows)
    order = [sorted(range(len(row)), key=row.__getitem__, reverse=True)[:k] for row in keys]
    order = np.array(order, np.int64).reshape(*x.shape[:-1], k)
    return np.take_along_axis(x, order, -1), order


def test_scans_give_numpys_bits(anywhere, random):
    def scans(x, i):
        return x.cumsum(0), np.cumsum(x * 2, 1) + 1, qcc.cumsum(i), i.cumprod(1, "int32")

    specs = qcc.Spec(("m", "n"), "float32"), qcc.Spec(("m", 3), "int8")
    program = compiled(scans, *specs, target=anywhere)
    for m, n in (0, 2), (1, 1), (9, 70):
        x, i = random.standard_normal((m, n), np.float32), integers(random, (m, 3))
        if anywhere == "sm_80":  # a GPU scans in parallel, so give it sums that are exact
            x = np.round(x * 1024) / 1024
        x[:1] = -0.0
        expected = x.cumsum(0), (x * 2).cumsum(1) + 1, i.cumsum(), i.cumprod(1, "int32")
        for actual, wanted in zip(run(program, x, i), expected, strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.sweep("dtype")
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "uint64", "bool"])
def test_sorts_are_stable_with_nan_last(dtype, anywhere, random):
    spec = qcc.Spec((2, "n"), dtype)
    program = compiled(lambda x: (np.sort(x), x.T.argsort(0), np.sort(x, 0)), spec, target=anywhere)
    for n in 0, 1, 2, 5, 17:
        x = with_ties(random, (2, n), dtype)
        expected = np.sort(x, stable=True), x.T.argsort(0, stable=True), np.sort(x, 0, stable=True)
        for actual, wanted in zip(run(program, x), expected, strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.seeds(6)
def test_top_k(seed, random):
    k, n = int(random.integers(0, 9)), int(random.integers(600, 40000))
    dtype = ["float32", "int16"][seed // 2 % 2]
    spec = qcc.Spec((3, n if seed % 2 else "n"), dtype)
    program = qcc.compile(lambda x: qcc.top_k(x, k), spec)
    for length in [n] if seed % 2 else [max(k, 1), 40, 333, n]:
        x = with_ties(random, (3, length), dtype)
        x[1] = random.permutation(length) - 5000
        for function in program, lambda x: qcc.top_k(x, k):
            for actual, wanted in zip(function(x), largest(x, k), strict=True):
                assert_same_bits(actual, wanted)


def test_top_k_of_a_run_time_count_along_any_axis(anywhere, random):
    specs = qcc.Spec(("n", 2), "float32"), qcc.Size("k")
    program, x = (
        compiled(lambda x, k: qcc.top_k(x, k, 0), *specs, target=anywhere),
        with_ties(random, (70, 2)),
    )
    for actual, wanted in zip(program(x, 2), largest(x.T, 2), strict=True):
        assert_same_bits(actual, wanted.T)
    with pytest.raises(qcc.Error, match="k must be from 0 to the size of the axis"):
        program(x, 71)


def test_top_k_does_not_sort_a_long_axis():
    program = qcc.compile(lambda x: qcc.top_k(x, 10), qcc.Spec((10**6,), "float32"), threads=1)
    assert program.workspace_size() < 10**6 // 4


KEYS = [
    lambda i: i,
    lambda i: (slice(None), i),
    lambda i: (i, ..., i[::-1]),
    lambda i: (slice(1, 4), i[:, None], [0, -1]),
    lambda i: (2, i, slice(None, None, -2)),
]


@pytest.mark.sweep("key", quick=2)
@pytest.mark.parametrize("key", KEYS)
def test_assignment_to_indices(key, anywhere, random):
    def assign(x, i):
        old = x.sum(0)
        x[key(i)] = x[key(i[::-1])] + 1
        x[key(i)] *= 2
        return old

    x, i = integers(random, (5, 6, 40)).astype("float32"), np.array([3, -1, 0, 3], np.int32)
    program, expected = compiled(assign, x, qcc.Spec(("n",), "int32"), target=anywhere), x.copy()
    assert_same_bits(program(x, i), assign(expected, i))
    assert_same_bits(x, expected)
    with pytest.raises(IndexError, match="out of range"):
        program(x, np.array([0, 40], np.int32))
    assert_same_bits(x, expected)


def test_a_scatter_into_a_cache_needs_no_copy_of_it():
    def write(cache, slots, new):
        cache[:, slots] = new * 2

    specs = ((2, "capacity", 64), "float32"), (("n",), "int64"), ((2, "n", 64), "float32")
    program = qcc.compile(write, *(qcc.Spec(*spec) for spec in specs), threads=1)
    assert program.workspace_size(capacity=10**6, n=4) < 10**4


@pytest.mark.parametrize("width", [1, 3, 16])
def test_a_narrow_scan_keeps_its_total_in_a_register(width, anywhere, random):
    program = compiled(lambda x: x.cumsum(1), qcc.Spec((2, "n", width), "int16"), target=anywhere)
    assert "tile.load %out" not in program.ir("tile")
    for n in 0, 1, 37:
        x = integers(random, (2, n, width), "int16")
        assert_same_bits(run(program, x), x.cumsum(1))


SORTED_DTYPES = ["float32", "int64", "float64", "uint32", "int8", "float16", "uint16", "int32"]


@pytest.mark.seeds(8)
def test_sorts_of_any_shape(seed, random):
    """The shapes lie on both sides of each choice between a network and a radix sort."""
    dtype = np.dtype(SORTED_DTYPES[seed % len(SORTED_DTYPES)])
    shapes = [(1, 256), (1, 257), (3, 70_001), (9, 16_385), (41, 8), (33, 9), (70, 1025), (0, 300)]
    shapes.append(tuple(random.integers(1, [50, 3000]).tolist()))

    def both(x):
        return np.sort(x), np.argsort(x)

    general = qcc.compile(both, qcc.Spec(("m", "n"), dtype))
    for number, shape in enumerate(shapes):
        bits = random.integers(256, size=(*shape, dtype.itemsize), dtype=np.uint8).view(dtype)
        x = np.where(random.random(shape) < 0.5, bits[..., 0], with_ties(random, shape, dtype))
        x = np.where(x != x, dtype.type(x.dtype.kind == "f" and np.nan), x)
        for program in [general, *([qcc.compile(both, x)] if number % 4 == seed % 4 else [])]:
            values, places = run(program, x)
            assert_same_bits(values, np.sort(x, stable=True))
            assert_same_bits(places, np.argsort(x, stable=True))


def test_a_stable_sort_keeps_the_bits_of_nans():
    x = np.uint32([0xFFC00001, 0, 0x7FC00002, 0x80000000]).view("float32")
    result = qcc.compile(lambda x: np.sort(x, stable=True), x)(x)
    assert result.view("uint32").tolist() == [0, 0x80000000, 0xFFC00001, 0x7FC00002]
