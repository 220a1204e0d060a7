"""NumPy's own functions, methods and array subscripts give on tensors what they give on arrays."""

import warnings

import numpy as np
import pytest

import qcc
from tests.support.data import assert_same_bits, awkward
from tests.support.machines import compiled, run

SHAPES = [(0, 3), (3, 0), (1, 1), (2, 1), (1, 6), (5, 19)]
FILLED = [shape for shape in SHAPES if all(shape)]
MATRIX = qcc.Spec(("m", "n"), "float32")


def in_numpy(function, *arrays):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # of the mean of no elements
        return function(*arrays)


def assert_agree(results, expected, rtol=0):
    for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        print("result", number)
        if rtol:
            np.testing.assert_allclose(actual, wanted, rtol, strict=True)
        else:
            assert_same_bits(actual, wanted, signed_zeros=False)


def small_integers(random, shape):
    """Their sums and products are exact in any order, and many are equal."""
    return random.integers(-2, 3, shape).astype(np.float32)


def truths_and_products(x):
    return (
        x.any(1), np.all(x, 0), np.any(x > 1), (x < 2).all(keepdims=True),
        x.prod(1), np.prod(x.astype("int8") | 1, 0), np.prod(np.sign(x + 0.5)),
    )  # fmt: skip


def spreads(x):
    norm = np.linalg.norm
    return (
        x.var(1), np.std(x, 0, ddof=1), np.var(x.astype("int8")),
        norm(x), norm(x, 1, axis=1), norm(x, 0, 0), norm(x, axis=-1, keepdims=True),
    )  # fmt: skip


def orders(x):
    norm = np.linalg.norm
    return (
        norm(x, np.inf, 1),
        norm(x, -np.inf, 0),
        norm(x, 3, 1),
        norm(x, 1),
        norm(x, np.inf, (1, 0)),
    )


def products(x):
    cube = x[:, None] * np.float32([[1], [2]])
    return (
        x.dot(x.T), np.dot(cube, x.sum(0)), np.dot(x, np.float32(2)), np.outer(x, [1, 2]),
        np.tensordot(cube, x, ([2, 0], [1, 0])), np.tensordot(x, x),
    )  # fmt: skip


def joins(x):
    m, n = x.shape
    return (
        np.stack([x, -x], -1), np.hstack([x, x > 0]), np.hstack([x.sum(), x.ravel()]),
        np.vstack([x, x.sum(0)]), *np.split(x, [1, n - 1], axis=1), *np.split(np.tile(x, 2), 2, 1),
        np.pad(x, ((1, 0), (m, 2)), constant_values=((7, 8), (9, n))),
    )  # fmt: skip


def shifts(x):
    m, n = x.shape
    return (
        np.tile(x, (2, 1, m)), x.repeat(2), np.repeat(x, n, 0), np.roll(x, 4, 1), np.roll(x, -1),
        np.roll(x, (n, -7), (0, 1)), np.diff(x), np.diff(x, 2, 0), np.diff(x > 0, prepend=False),
        np.tril(x), np.triu(x[None], m - 2), np.tril(x.sum(0), -1),
    )  # fmt: skip


def borders(x):
    modes = "edge", "reflect", "symmetric", "wrap"
    return [np.pad(x, ((0, 0), (8, x.shape[0])), mode) for mode in modes]


def lookups(x):
    best, signs = x.argmax(1), -(x > 0).astype("int8")
    return (
        x[qcc.arange(x.shape[0]), best], x[:, best], x[signs], x[[0, -1]], x[x[:, 0].argmin()],
        np.take_along_axis(x, best[:, None], 1), np.take_along_axis(x, signs, 0),
    )  # fmt: skip


CASES = {
    truths_and_products: (SHAPES, 0), spreads: (SHAPES, 1e-6), orders: (FILLED, 1e-6),
    products: (SHAPES, 0), joins: (SHAPES, 0), shifts: (SHAPES, 0), borders: (FILLED, 0),
    lookups: (FILLED, 0),
}  # fmt: skip


@pytest.mark.parametrize("target", ["host", "sm_80"])
@pytest.mark.parametrize("function", CASES)
@pytest.mark.sweep("function", quick=6)
def test_run_time_sizes(function, target, random):
    (shapes, rtol), program = CASES[function], compiled(function, MATRIX, target=target)
    for shape in shapes:
        x = small_integers(random, shape)
        assert_agree(run(program, x), in_numpy(function, x), rtol)


@pytest.mark.parametrize("function", [joins, shifts, borders, lookups])
@pytest.mark.sweep("function")
def test_static_sizes(function, random):
    x = small_integers(random, (5, 19))
    assert_agree(run(qcc.compile(function, x), x), in_numpy(function, x), CASES[function][1])


@pytest.mark.parametrize(
    ("dtype", "target"),
    [("float32", "host"), ("float16", "sm_80"), ("uint64", "generic"), ("bool", "host")],
)
@pytest.mark.sweep("dtype")
def test_argmax_gives_the_first_of_equals_and_a_nan_wins(dtype, target, random):
    def function(x):
        return x.argmax(1), np.argmin(x, 0), qcc.argmin(x, -1, True), np.argmax(x, keepdims=True)

    program = compiled(function, qcc.Spec(("m", "n"), dtype), target=target)
    ends = np.array([np.nan, np.inf, -np.inf, 0, -0.0], dtype) if "float" in dtype else []
    for shape in (*FILLED, (3, 70)):
        x = random.choice(np.append(awkward(dtype, 4), ends).astype(dtype), shape)
        assert_agree(run(program, x), function(x))
    with pytest.raises(qcc.Error, match="argmax of no elements"):
        program(np.zeros((2, 0), dtype))


def test_a_variance_does_not_cancel():
    x = np.float32([[1e6, 1e6 + 1, 1e6 + 2]])
    assert qcc.compile(lambda x: x.var(ddof=1), MATRIX)(x) == qcc.var(x, ddof=1) == 1


def test_where_the_axes_of_array_subscripts_go():
    i, j, mask = np.array([[1], [-2]]), [0, 2, 1], np.arange(12).reshape(3, 4) % 5 == 0

    def function(x):
        return (
            x[i, j], x[:, i, j], x[i, :, j], x[1, :, j], x[..., i, None, j], x[None, :, 0, j],
            x[:, i, ..., j, :], x[::-1, ..., j], x[[]], x[:, mask], x[[True, False], 1:],
            np.repeat(x, [2, 0, 1], 1), np.take_along_axis(x, np.array([7, -1]), None),
        )  # fmt: skip

    x = np.arange(120, dtype=np.int32).reshape(2, 3, 4, 5)
    assert_agree(qcc.compile(function, x)(x), function(x))


def test_an_index_past_its_own_axis_is_an_error():
    x, spec = np.ones((3, 4), np.float32), qcc.Spec((1,), "uint64")
    program = qcc.compile(lambda x, j: x[0, j], MATRIX, spec)
    for stray in (4, 2**64 - 1):
        with pytest.raises(qcc.Error, match="out of range"):
            program(x, np.uint64([stray]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.linalg.svd, "numpy.linalg.svd is not supported"),
        (np.fft.fft, "numpy.fft.fft is not supported"),
        (np.nanmedian, "numpy.nanmedian is not supported"),
        (lambda x: x.var(where=True), "numpy.var .*'where'"),
        (lambda x: np.linalg.norm(x, 2), "must be 'fro'"),
        (lambda x: np.dot(x, x[:1]), "summed sizes 6 and 1 differ"),
        (lambda x: np.tensordot(x, x, ([0, 0], [0, 1])), "distinct axes"),
        (lambda x: np.stack([x, x[0]]), "one shape"),
        (lambda x: np.split(x, 4, 1), "does not split into 4"),
        (lambda x: np.pad(x, 1, "mean"), "mode must be one of"),
        (lambda x: np.pad(x, -1), "cannot be negative"),
        (lambda x: np.pad(x, (1, 2, 3)), "pad_width must be"),
        (lambda x: x.repeat(x.max(1), 0), "repeats must be"),
        (lambda x: x.repeat([1, 2], 1), "or 6 counts"),
        (lambda x: x[[0], [6]], "index 6 is out of range for an axis of size 6"),
        (lambda x: x[:, [True, False]], "mask of size 2"),
        (lambda x: x[x[0]], "must be integers"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(qcc.Error, match=rf"test_numpy_functions.py:\d+: .*{message}"):
        qcc.compile(lambda x: function(x), qcc.Spec((2, 6), "float32"))
