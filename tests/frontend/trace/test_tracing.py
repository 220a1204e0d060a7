"""What the tracer and `qcc.compile` accept, and how they refuse."""

import numpy as np
import pytest

import qcc
from tests.support.data import assert_same_bits, integers

SPEC = qcc.Spec(("m", 6), "float32")
ROW = np.arange(6, dtype=np.float32)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: x if x[0, 0] > 0 else -x, TypeError, "control flow.*qcc.where"),
        (lambda x: max(x, 0), TypeError, "control flow"),
        (lambda x: float(x), TypeError, "no value"),
        (lambda x: np.asarray(x), TypeError, "no value"),
        (lambda x: x * int(x.shape[0]), TypeError, "size m is only known at run time"),
        (
            lambda x: x if x.shape[0] == 1 else -x,
            TypeError,
            "comparison of run-time sizes.* only known at run time",
        ),
        (lambda x: x if x.shape[0] in {1, 2} else -x, TypeError, "size m"),
        (lambda x: x.reshape(-1, order="F"), TypeError, "reshape.*order"),
        (lambda x: list(x), TypeError, "size m"),
        (lambda x: x + ROW[:5], ValueError, r"\(m, 6\) and \(5,\) do not broadcast"),
        (lambda x: x[:, :2] + x[:, :3], ValueError, "do not broadcast"),
        (lambda x: x[0].reshape(-1, 4), ValueError, r"cannot reshape \(6,\)"),
        (lambda x: x[:, 6], IndexError, "index 6 is out of range"),
        (lambda x: x[:, :, 0], IndexError, "too many subscripts"),
        (lambda x: x[::0], ValueError, "step cannot be zero"),
        (lambda x: x[x.any()], TypeError, "mask as a subscript must have an axis"),
        (lambda x: x.transpose(0, 0), ValueError, "no permutation"),
        (lambda x: x.astype("complex64"), TypeError, "unsupported dtype complex64"),
        (lambda x: x << 1, TypeError, "left_shift does not take float32"),
        (lambda x: x.astype("int8") + 300, ValueError, "300 does not fit in int8"),
        (lambda x: x.astype("int8") @ ROW, TypeError, "int8 and float32.*dequantize"),
        (lambda x: x + None, TypeError, "got NoneType"),
        (lambda x: np.spacing(x), TypeError, "numpy.spacing is not supported"),
        (lambda x: np.nanmedian(x), TypeError, "numpy.nanmedian is not supported"),
        (lambda x: x.conj(), AttributeError, "no attribute 'conj'"),
        (lambda x: qcc.gelu(x, approximate=True), ValueError, "'none' or 'tanh'"),
        (lambda x: None, TypeError, "must return a tensor"),
        (lambda x, y: x, TypeError, "cannot take 1 inputs"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(function, kind, message):
    with pytest.raises(qcc.Error, match=rf"test_tracing.py:\d+: .*{message}") as caught:
        qcc.compile(function, SPEC)
    assert isinstance(caught.value, kind)


def test_a_tensor_cannot_outlive_its_trace():
    kept = []
    qcc.compile(lambda x: kept.append(x) or x, SPEC)
    with pytest.raises(qcc.Error, match="another trace"):
        qcc.compile(lambda x: x + kept[0], SPEC)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "avx-512"}, "did you mean 'avx512'"),
        ({"target": None}, "target must be a name"),
        ({"threads": 0}, "threads must be from 1"),
        ({"threads": 1.5}, "threads must be an integer"),
        ({"schedule": {}}, "schedule must be"),
        ({"schedule": "missing.json"}, "missing.json: no such file"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(qcc.Error, match=message):
        qcc.compile(lambda x: x, SPEC, **options)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((-1,), "int8"), ((2.0,), "int8"), (("a b",), "int8"), ((2,), "str"), (None, "int8")],
)
def test_bad_specs(shape, dtype):
    with pytest.raises(qcc.Error):
        qcc.Spec(shape, dtype)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(x.shape[0] * 2, 3)[1:],
        lambda x: x.reshape(6, -1).T[::-2, None, 1:5],
        lambda x: x[-3:] + ROW,
        lambda x: x[2:-1:3, ::-1].ravel(),
        lambda x: ROW - np.maximum(x, 1) ** 2,
        lambda x: np.broadcast_to(x[:, :1], x.shape),
        lambda x: np.where(x > 0, 1, 0.5),
        lambda x: np.moveaxis(np.flip(x, 1)[None], 0, -1) + np.ones_like(x)[..., None],
        lambda x: np.expand_dims(x, (0, 2)).swapaxes(0, 1).squeeze(1),
        lambda x: qcc.clip(qcc.relu(x), None, 20) + qcc.round(ROW / 4),
    ],
)
def test_views_of_run_time_sizes(function, random):
    program = qcc.compile(function, SPEC)
    for m in (1, 2, 3, 8, 33):
        x = integers(random, (m, 6)).astype(np.float32)
        assert_same_bits(program(x), function(x))


def test_an_index_into_a_run_time_axis_is_checked_when_called():
    program = qcc.compile(lambda x: x[2] - x[-1], SPEC)
    assert not program(np.ones((3, 6), np.float32)).any()
    with pytest.raises(qcc.Error, match=r"index 2 needs.*m = 2"):
        program(np.ones((2, 6), np.float32))


def test_a_long_chain():
    def function(x):
        for _ in range(300):
            x = x * 0.5 + 1
        return x

    assert_same_bits(qcc.compile(function, ROW)(ROW), function(ROW))


def test_in_place_operators_keep_the_dtype_and_reach_every_name():
    def function(x):
        y = z = (x * 1).reshape(2, 3)
        y += np.float64([0.1, 0.2, 0.3])
        codes = x.astype("int8")
        codes *= np.int32([100] * 6)
        return z, codes

    for actual, expected in zip(qcc.compile(function, ROW)(ROW), function(ROW), strict=True):
        assert_same_bits(actual, expected)


def test_powers_of_float16_are_rounded_once():
    x = np.float16([8.5, 1.7, -3.3])
    for actual, n in zip(qcc.compile(lambda x: (x**-2, x**5), x)(x), (-2, 5), strict=True):
        assert_same_bits(actual, (x.astype("f8") ** n).astype("f2"))


def test_a_tangle_of_reshapes_is_cut_into_kernels():
    def function(x):
        for _ in range(8):
            x = x.reshape(6, 35).T.reshape(10, 21).T
        return x

    x = np.arange(210, dtype=np.float32)
    program = qcc.compile(function, x)
    assert_same_bits(program(x), function(x))
    assert max(map(len, program.ir("fuse").splitlines())) < 4000


def test_axes_and_shapes_may_be_arrays():
    def rearranged(x):
        return np.flip(x.transpose(np.argsort([2, 0, 1])), range(2)).reshape(np.array([6, -1]))

    x = np.arange(24.0).reshape(2, 3, 4)
    np.testing.assert_array_equal(qcc.evaluate(rearranged, x), rearranged(x))
