"""NumPy's searches, filters, diagonals and small solvers give on tensors what NumPy gives."""

import numpy as np
import pytest

import qcc
from tests.frontend.builders.test_numpy_functions import in_numpy
from tests.support.machines import compiled, run

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 27.0, np.inf, -np.inf, np.nan]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def check(function, *cases, sizes=None, rtol=0.0, atol=0.0):
    """`sizes` names each argument's axes. Without it, each case is compiled at its own shapes."""
    program = None
    for arrays in cases:
        if sizes is None:
            program = qcc.compile(function, *arrays)
        elif program is None:
            specs = (
                qcc.Spec(tuple(shape), x.dtype) for shape, x in zip(sizes, arrays, strict=True)
            )
            program = qcc.compile(function, *specs)
        expected, results = in_numpy(function, *arrays), program(*arrays)
        if not isinstance(expected, tuple):
            expected, results = [expected], [results]
        for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
            note = f"result {number} at {[x.shape for x in arrays]}"
            np.testing.assert_allclose(actual, wanted, rtol, atol, err_msg=note, strict=True)


def of_every_magnitude(rng, dtype, count=4000):
    limits = np.finfo(dtype)
    exponents = rng.uniform(np.log2(float(limits.smallest_subnormal)), limits.maxexp - 0.01, count)
    wide = np.exp2(exponents) * rng.choice([-1, 1], count)
    return np.concatenate([SPECIAL, [limits.max], wide, rng.uniform(-2, 2, count)]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_elementary_functions(rng, dtype):
    def function(x, y):
        return (
            np.arcsin(x), np.arccos(x), np.arctan(x), np.sinh(x), np.cosh(x), np.arcsinh(x),
            np.arccosh(x), np.arctanh(x), np.cbrt(x), np.hypot(x, y), np.hypot(x, x / 2),
            np.hypot(3, x), np.hypot(x[:9, None], x[:9]),
        )  # fmt: skip

    x, limits = of_every_magnitude(rng, dtype), np.finfo(dtype)
    check(function, (x, rng.permutation(x)), rtol=5 * limits.eps, atol=limits.smallest_subnormal)


def test_roots_of_integers_are_exact(anywhere):
    def function(n):
        small = (n % 512 - 256) ** 3
        return np.cbrt(n**3), np.cbrt(small.astype("float32")), np.hypot(3 * n, 4 * n)

    n = np.arange(-1000, 1000) * 199
    results = run(compiled(function, n, target=anywhere), n)
    for actual, wanted in zip(results, (n, n % 512 - 256, 5 * abs(n)), strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_nan_to_num_and_empty_like():
    def function(x):
        filled = np.empty_like(x, "int16", shape=(2, 3))
        filled[:] = 7
        return (
            np.nan_to_num(x), np.nan_to_num(x, nan=np.inf, posinf=x[5], neginf=-2),
            np.nan_to_num(x.astype("float16")), np.nan_to_num(filled),
        )  # fmt: skip

    check(function, [np.float32(SPECIAL)])


def test_diagonals(rng):
    def function(x):
        return (
            x.diagonal(), np.diagonal(x, 2, 2, 0), np.diagonal(x, -1, -1, 1), x.trace(),
            np.trace(x, 7, 1, 2), np.trace(x, dtype="float32"), np.linalg.trace(x, offset=1),
            np.linalg.diagonal(x), np.diag(x.sum(0), -1), np.diag(x.max((0, 1)), 2),
            np.diag(x.sum((0, 1)), -1), np.diag(x.max((0, 1)) > 0),
        )  # fmt: skip

    cases = [[rng.integers(-99, 99, s, np.int8)] for s in [(3, 4, 5), (1, 1, 1), (4, 9, 0)]]
    check(function, cases[0])
    check(function, *cases, sizes=["abc"])


def test_a_diagonal_is_a_view(rng):
    def function(x):
        x = x + 0
        seen = np.diag(x)
        x *= 2
        return seen + 1

    check(function, [rng.random((3, 4))])


def test_cross_and_vdot(rng):
    def function(a, b):
        return (
            np.cross(a, b), np.cross(a.T, b[:1], axisa=0, axisc=0), np.cross(a.T, a.T**2, axis=0),
            np.linalg.cross(a, np.array([1, 2, 3])), np.vdot(a, b.T.astype("float32")),
        )  # fmt: skip

    def case(n):
        return rng.integers(-9, 9, (n, 3)).astype("float32"), rng.integers(-9, 9, (n, 3), np.int16)

    check(function, case(1), case(37), sizes=[("n", 3)] * 2)


@pytest.mark.parametrize("sizes", [None, ["n", "ab"]])
def test_searchsorted(rng, sizes):
    def function(table, v):
        shuffled = table[::-1]
        return (
            np.searchsorted(table, v), table.searchsorted(v, "right"), np.searchsorted(table, 0.1),
            np.searchsorted(shuffled, v, sorter=np.argsort(shuffled)),
            np.searchsorted(np.array([-3, 0, 0, 9]), v),
        )  # fmt: skip

    def case(n):
        pool = np.float32([*SPECIAL, 0.1, *rng.integers(-300, 300, 40)])
        return np.sort(rng.choice(pool, n)), pool.reshape(5, 10)

    lengths = (0, 1, 2, 15, 16, 17, 255, 256, 5000) if sizes else (0, 16, 4096)
    check(function, *map(case, lengths), sizes=sizes)


def test_interp(rng):
    def function(x, xp, fp):
        return np.interp(x, xp, fp), np.interp(x, xp, fp, -1, fp[0]), np.interp(0.3, xp, fp)

    def case(n):
        xp, fp = np.sort(rng.normal(size=n)), rng.normal(size=n).astype("float32")
        fp[5:11] = [np.inf, np.inf, 0, -np.inf, 1, np.nan][: max(n - 5, 0)]
        return np.concatenate([SPECIAL, xp, rng.normal(size=300)]), xp, fp

    check(function, *map(case, (1, 2, 20, 700)), sizes="mnn", rtol=1e-15, atol=1e-15)
    check(lambda *v: np.interp(*v, period=-1.5), case(4), rtol=1e-15, atol=1e-15)


@pytest.mark.parametrize("order", [1, 2])
def test_gradient(rng, order):
    def function(f, x):
        return (
            *np.gradient(f, edge_order=order), *np.gradient(f, x, 0.5, edge_order=order),
            np.gradient(f.astype("int32"), x[1], axis=-1, edge_order=order),
            np.gradient(f.T, x, axis=1, edge_order=order),
        )  # fmt: skip

    def case(m, n):
        return rng.normal(0, 9, (m, n)), np.cumsum(rng.uniform(0.5, 2, m))

    check(function, case(order + 1, order + 1), case(7, 21), sizes=["mn", "m"], atol=1e-13)
    f = np.float32([1, 2, np.inf, 7, 11, 16, 22])
    check(lambda f: np.gradient(f, np.arange(7) * 2, edge_order=order), [f], rtol=1e-6)


def filters(a, v):
    modes = "full", "same", "valid"
    return tuple(f(a, v, mode) for f in (np.convolve, np.correlate) for mode in modes)


@pytest.mark.parametrize(
    ("sizes", "lengths"),
    [
        (None, [(40, 4), (4, 7)]),
        (["n", [4]], [(1, 4), (2, 4), (4, 4), (50, 4)]),
        ("nm", [(1, 1), (2, 5), (5, 2), (4, 4), (37, 20), (20, 37)]),
    ],
)
def test_convolve_and_correlate(rng, sizes, lengths):
    cases = [[rng.integers(1, 9, n).astype("float32") for n in pair] for pair in lengths]
    cases[-1][0][0], cases[-1][1][-1] = np.inf, np.inf
    check(filters, *cases, sizes=sizes)


def test_convolve_keeps_its_dtype(rng):
    def function(a, v):
        half = a.astype("float16")
        return np.convolve(a, v), np.correlate(a > 0, v > 0), np.convolve(half, [0.5, 2])

    check(function, [rng.integers(-99, 99, n, np.int8) for n in (30, 3)])


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_median(rng, dtype):
    def function(x):
        return np.median(x), np.median(x, 0), np.median(x, axis=-1, keepdims=True)

    shapes = (1, 1), (2, 3), (5, 4), (70, 101), (0, 3)
    cases = [[(rng.normal(size=shape) * 30).round().astype(dtype)] for shape in shapes]
    if dtype != "uint8":
        cases += [[rng.choice(SPECIAL, (9, 4)).astype(dtype)], [rng.random((6, 8)).astype(dtype)]]
    check(function, *cases, sizes=["mn"])


def test_median_along_several_axes(rng):
    def function(x):
        return np.median(x, (0, 2)), np.median(x.astype("float16"), 1), np.median(x > 0, 2)

    check(function, [rng.integers(-999, 999, (3, 4, 70))])


def test_reduceat(rng):
    def function(x, at):
        return (
            np.add.reduceat(x, at), np.add.reduceat(x.T.astype("int8"), at, axis=1),
            np.maximum.reduceat(x[:, 0], at), np.logical_and.reduceat(x[:, 1], at),
        )  # fmt: skip

    x = rng.integers(-9, 9, (100, 3)).astype("float32")
    lists = [0], [99], [], [0, 16, 17, 17, 60], [0, 40, 1, 50, 2, 2, 99, 0]
    check(function, *((x, np.int32(at)) for at in lists), sizes=[("n", 3), "k"])
    x = np.array([1.5, np.nan, 2, 3, -np.inf, 0.25])
    check(
        lambda x: (np.minimum.reduceat(x, [0, 2, 4]), np.multiply.reduceat(x, indices=[2, 1])), [x]
    )


@pytest.mark.parametrize("stray", [-1, 5, 2**62, -(2**63)])
def test_reduceat_refuses_an_index_out_of_range(stray):
    x, at = np.ones(5), np.array([0, stray])
    with pytest.raises(qcc.Error, match="reduceat: an index is out of range"):
        qcc.compile(lambda x, at: np.add.reduceat(x, at), x, at)(x, at)


def solvers(a, b):
    return np.linalg.solve(a, b), np.linalg.inv(a), np.linalg.det(a)


def test_solvers_pivot(rng):
    def case(batch, n):
        a = rng.normal(size=(batch, n, n))
        a[:, range(1, n), range(1, n)], a[:, :1, :1] = 0, 1e-30 if n > 2 else 1
        return a, rng.normal(size=(n, 2))

    cases = (case(*sizes) for sizes in [(1, 1), (3, 2), (21, 3), (2, 12), (0, 3), (2, 0)])
    check(solvers, *cases, sizes=["bnn", ("n", 2)], rtol=1e-10, atol=1e-11)


def test_solvers_have_numpys_dtypes(rng):
    a = rng.normal(size=(4, 4)).astype("float32")
    check(solvers, (a, a[0]), rtol=2e-7, atol=1e-14)
    check(solvers, (np.array([[0, 2], [3, 1]]), a[:, :2].reshape(2, 2, 2)), atol=1e-15)


def test_a_singular_matrix():
    a = np.array([[[2.0, 1], [1, 1]], [[1, 2], [2, 4]], [[0, 1], [0, 2]]])
    check(lambda a: np.linalg.det(a), [a], rtol=1e-15)
    program = qcc.compile(lambda a: np.linalg.inv(a), a)
    with pytest.raises(qcc.Error, match=r"everyday_numpy.py:\d+: inv: a matrix is singular"):
        program(a)
    assert np.isnan(program(a * np.nan)).all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.linalg.inv(x), "square matrices"),
        (lambda x: np.linalg.solve(x[:, :2], x[0]), "do not fit"),
        (lambda x: np.linalg.det(x[:, :2].astype("float16")), "does not take float16"),
        (lambda x: np.cross(x, x), "vectors of 3 elements"),
        (lambda x: np.trace(x[0]), "needs two axes"),
        (lambda x: np.diag(x[None]), "a vector or a matrix"),
        (lambda x: np.searchsorted(x, 1), "searches a vector"),
        (lambda x: np.searchsorted(x[0], 1, side="up"), "side must be"),
        (lambda x: np.interp(x, x[0], x[0, 1:]), "fp must have shape"),
        (lambda x: np.interp(x, x[0, :0], x[0, :0]), "xp is empty"),
        (lambda x: np.gradient(x, edge_order=2), "needs 3 elements along axis 0"),
        (lambda x: np.gradient(x, x[0]), "a spacing for each of 2 axes"),
        (lambda x: np.convolve(x[0], x[1], "wrap"), "mode must be"),
        (lambda x: np.convolve(x[0], x[1, :0]), "no empty vector"),
        (lambda x: np.median(x, out=x[0]), "'out'"),
        (lambda x: np.nan_to_num(x, copy=False), "copy=False"),
        (lambda x: np.empty_like(x, order="F"), "order"),
        (lambda x: np.add.reduceat(x, [0], out=x[:1]), "'out'"),
        (lambda x: np.add.reduceat(x, x[0]), "vector of integers"),
        (lambda x: np.subtract.reduceat(x, [0]), "subtract.reduceat is not supported"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(qcc.Error, match=rf"test_everyday_numpy.py:\d+: .*{message}"):
        qcc.compile(function, qcc.Spec((2, 6), "float32"))


def test_a_determinant_does_not_overflow_on_its_way():
    rows = [[1e200, 1e200, 1e-200, 1e-200], [1e-200, -1e-200, 1e200, 1e200], [1e200, 1e200, 0, 1]]
    rows += [[1e-160, 1e-160, 1e300, 3], [1e-310, 1e300, 1e10, 1], [1e300] * 4, [1e-300] * 4]
    matrices = np.array([np.diag(row) for row in rows])
    actual = qcc.compile(lambda a: np.linalg.det(a), matrices)(matrices)
    np.testing.assert_allclose(actual, [1, -1, 0, 3e-20, 1, np.inf, 0], rtol=1e-12)
