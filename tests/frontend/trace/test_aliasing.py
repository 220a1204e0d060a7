"""What is a scalar, a view or a copy is as in NumPy, or else the write is refused."""

import pickle

import numpy as np
import pytest

import qcc
from qcc import tile
from tests.frontend.trace.random_programs import defined, drawn_inputs, drawn_source

Y = np.array([[1, 2], [3, 4]])


def function_of(body):
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    return f"def program(x, y):\n{lines}"


def check(run, reference, inputs):
    ours, theirs = ([array.copy("K") for array in inputs] for _ in range(2))
    results, expected = run(*ours), reference(*theirs)
    is_single = isinstance(expected, tuple) and len(expected) == 1
    np.testing.assert_equal(results, expected[0] if is_single else expected)
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize(
    "body",
    [
        "x[0], x[1] = x[1], x[0]",
        "t = x[0]; t += x[1]; return t",
        "a = b = x.sum(); b += 1; return a",
        "a = b = xp.max(x); b *= 0.5; return a, b",
        "a = b = xp.where(x[0] > 0, x[1], 0); b += 1; return a",
        "t = x[0, ...]; t += 5",
        "t = x[0]; u = t[None]; u += 1; return t, u",
        "for n, v in enumerate(x[:3]): x[n + 1] += v",
        "z = y[:, 0].ravel(); z += 1; return z",
        "z = y[:, 0].reshape(-1); z += 1",
        "z = y.T.reshape(-1); y += 1; return z",
        "z = (y * 2)[:, ::-1]; z += 1; z.ravel()[0] = 0; return z",
        "z = y[::-1, ::-1].reshape(-1); z[0] = 0",
        "row = y[y[:, 0].argmax()]; row *= 0",
        "row = y[y[:, 0].argmax()]; y += 1; row[0] = 7; return row",
        "y[:, x.argmin()] += 10",
        "row = y[np.array(1)]; row *= 0; return row",
        "z = np.diff(x, 0); z += 1",
        "z = (y.T * 2).ravel(); z += 1; return z",
    ],
)
def test_as_in_numpy(body):
    source, inputs = function_of(body), [np.arange(1, 5), Y]
    check(lambda *a: qcc.evaluate(defined(source, qcc), *a), defined(source, np), inputs)


@pytest.mark.parametrize(
    "body",
    [
        "z = y[:, 0].ravel(); z += 1; return z",  # a view if there is one row
        "z = y.T * 2; z.ravel()[0] = 0; return z",
        "z = y.view('int32'); y += 1; return z",
        "z = y[x]; z += 1; return z",  # a view if x is a scalar, and not an array
    ],
)
def test_a_write_that_may_or_may_not_be_seen_is_refused(body):
    specs = qcc.Spec((), "int64"), qcc.Spec(("n", 2), "int64")
    with pytest.raises(qcc.Error, match=r"^program.py:3: .*cannot be changed in place"):
        qcc.compile(defined(function_of(body), qcc), *specs)


def test_a_scalar_has_no_items_to_assign():
    with pytest.raises(TypeError, match=r"program.py:2: a scalar does not support item"):
        qcc.compile(defined(function_of("x.sum()[...] = 1"), qcc), Y, Y)


def test_a_row_that_an_argument_picks_is_updated_in_place():
    function = defined(function_of("y[x] += 1; y[y.argmin() // 2] *= 2"), qcc)
    program = qcc.compile(function, np.array(0), qcc.Spec(("n", 2), "int64"), target="generic")
    check(program, function, [np.array(1), Y])


def test_strides_that_would_change_the_result_are_refused():
    function = defined(function_of("y.ravel()[1] = 0; return x.reshape(-1) + 1"), qcc)
    program = pickle.loads(pickle.dumps(qcc.compile(function, Y, Y, target="generic")))
    check(program, function, [Y.T, Y])
    with pytest.raises(ValueError, match="argument 'y' must be C-contiguous"):
        program(Y, Y.copy().T)


def check_random_program(random, run):
    """Returns whether the program ran. A few are refused."""
    inputs = drawn_inputs(random)
    source = drawn_source(random, inputs)
    for layer in (lambda function: function), qcc.layer:
        try:
            function = defined(source, qcc, layer)
            check(lambda *given, f=function: run(f, *given), defined(source, np), inputs)
        except qcc.Error as error:
            assert "cannot be changed in place" in str(error) or "of rank 0" in str(error), source
            return False
        except AssertionError as error:
            raise AssertionError(source) from error
    return True


@pytest.mark.seeds(4)
def test_random_programs(seed, random):
    assert sum(check_random_program(random, qcc.evaluate) for _ in range(30)) >= 25


@pytest.mark.seeds(3)
def test_random_programs_compiled(seed, random):
    def run(function, *inputs):
        return qcc.compile(function, *inputs, target="generic")(*inputs)

    assert any(check_random_program(random, run) for _ in range(4))


def test_a_view_of_an_accumulator_is_not_left_behind():
    def kernel(x, y):
        a, b = (tile.copy_in(x, [0, 0], [2, 2], location) for location in ("L0A", "L0B"))
        acc = tile.zeros_acc([2, 2], "float32")
        view = acc.T
        tile.matmul_acc(acc, a, b)
        tile.copy_out(view, y, [0, 0])

    with pytest.raises(qcc.Error, match="cannot be changed in place"):
        tile.jit(kernel).compile(*[Y.astype("f4")] * 2)
