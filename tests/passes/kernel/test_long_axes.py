"""Long reductions, products by a vector, and loads at a stride, on a CPU."""

import numpy as np
import pytest
from ml_dtypes import int4

import qcc
from tests.support.data import assert_same_bits
from tests.support.machines import CPUS, call_fenced, compiled, name_of, run


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_long_row_has_the_same_bits_shared_among_threads_or_not(dtype, random):
    def function(x, v):
        return x.sum(-1), x @ v, qcc.softmax(x)

    vector = qcc.Spec(("n",), dtype)
    one = qcc.compile(function, qcc.Spec((1, "n"), dtype), vector, threads=2)
    many = qcc.compile(function, qcc.Spec(("m", "n"), dtype), vector, threads=1)
    assert 'role "parts"' in one.ir("schedule") and 'role "parts"' not in many.ir("schedule")
    for n in 1, 300, 16_639, 16_640, 32_768, 100_003:
        x, v = (random.standard_normal(shape).astype(dtype) for shape in ((3, n), n))
        together, wide = call_fenced(many, x, v), x.astype("float64")
        for alone, rows in zip(call_fenced(one, x[:1], v), together, strict=True):
            assert_same_bits(alone, rows[:1])
        bound = 16 * np.finfo(dtype).eps * n**0.5
        np.testing.assert_allclose(together[:2], [wide.sum(-1), wide @ v], rtol=0, atol=bound)


@pytest.mark.parametrize("columns", [1, 3, 300])
def test_a_long_column(columns, random):
    def function(x):
        return x.sum(0), x.max(0), x.argmin(0)

    program = qcc.compile(function, qcc.Spec(("n", columns), "float32"))
    for n in 1, 511, 512, 1537:
        x = random.integers(-999, 999, (n, columns)).astype("float32")
        for actual, expected in zip(call_fenced(program, x), function(x), strict=True):
            assert_same_bits(actual, expected)


def test_a_columns_bits_do_not_depend_on_its_neighbours(random):
    x = random.standard_normal((5000, 40))
    every, first = (qcc.compile(lambda x: x.sum(0), own)(own) for own in (x, x[:, :1].copy()))
    assert_same_bits(first, every[:1])


@pytest.mark.parametrize(
    "product", [np.matmul, lambda x, v: x[0] @ v, lambda x, v: np.einsum("ij,j->i", x, v)]
)
def test_a_product_by_a_vector_takes_no_atom_unless_it_is_scheduled(product, random):
    x, v = (random.integers(-16, 16, shape).astype("float32") for shape in ((37, 203), (203,)))
    schedule = qcc.Schedule({"*": {"wide": {"lookahead": 0}}})
    for given in None, schedule:
        program = qcc.compile(product, x, v, schedule=given)
        assert ("qcc.contract" in program.ir("schedule")) == bool(given)
        assert_same_bits(call_fenced(program, x, v), product(x, v))


@pytest.mark.sweep("target")
@pytest.mark.parametrize("target", CPUS, ids=name_of)
def test_small_strides_read_only_between_their_elements(target):
    def function(x, y):
        return x[::2] + 1, x[::-3] + 1, y[1::4] + 1, y[::-1] + 1

    specs = qcc.Spec(("n",), "float32"), qcc.Spec((514,), "uint8")
    program = qcc.compile(function, *specs, target=target)
    for n, at_end in (255, True), (256, False), (7, True):
        x, y = np.arange(n, dtype="float32"), np.arange(514).astype("uint8")
        results = call_fenced(program, x, y, at_end=at_end)
        for actual, expected in zip(results, function(x, y), strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_indices_along_an_axis_are_checked(axis, random):
    x = random.standard_normal((40, 50))
    specs = (qcc.Spec(("m", "n"), dtype) for dtype in ("float64", "int64"))
    program = qcc.compile(lambda x, at: np.take_along_axis(x, at, axis), *specs)
    at = random.integers(-x.shape[axis], x.shape[axis], x.shape)
    assert_same_bits(call_fenced(program, x, at), np.take_along_axis(x, at, axis))
    at[17, 49] = x.shape[axis]
    with pytest.raises(qcc.Error, match="out of range"):
        program(x, at)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_the_first_extreme_of_a_long_vector(dtype, anywhere, random):
    def function(x):
        return x.argmax(), x.argmin()

    program = compiled(function, qcc.Spec(("n",), dtype), target=anywhere)
    for n in 1, 2047, 2048, 4500:
        x = random.integers(-400, 400, n).astype(dtype)
        cases = [x, np.zeros_like(x), np.arange(n).astype(dtype)]
        if dtype == "float32":
            cases += [np.where(x > 390, np.nan, x), np.full_like(x, -np.inf)]
        for case in cases:
            assert run(program, case) == function(case)


def test_parts_and_sorts_of_what_shrinks_in_a_loop(random):
    def step(i, total, x):
        rest = x[i:]
        return total + rest.sum(0) + np.sort(rest[:, 0])[0] + rest[:, 1].sum()

    def function(x):
        return qcc.fori_loop(0, x.shape[0], lambda i, total: step(i, total, x), np.zeros(2))

    program = qcc.compile(function, qcc.Spec(("n", 2), "float64"))
    for n in 0, 3, 600:
        x, expected = random.integers(-99, 99, (n, 2)).astype("float64"), np.zeros(2)
        for i in range(n):
            expected = step(i, expected, x)
        assert_same_bits(call_fenced(program, x), expected)


def test_rows_are_picked_by_narrow_indices():
    table, at = np.arange(320, dtype="float32").reshape(8, 40), np.array([1, 7, 3, 0]).astype(int4)
    program = qcc.compile(lambda table, at: table[at.astype("int64")], table, at)
    assert_same_bits(program(table, at), table[[1, 7, 3, 0]])
