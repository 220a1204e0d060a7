"""`Resize` against ONNX Runtime, whose rounding decides its sizes and its nearest elements."""

from functools import partial

import numpy as np
import onnx
import pytest

import qcc
from tests.support.data import integers
from tests.support.graphs import pick
from tests.support.peer import results_of
from tests.support.transformer import Builder

FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
COORDINATES = [
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
]  # fmt: skip
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def resizing(dtype, shape, scales=None, sizes=None, **attributes):
    b = Builder(19)
    given = [np.float32(scales)] if sizes is None else ["", np.int64(sizes)]
    return b.model(b.Resize(b.input("x", dtype, shape), "", *given, **attributes))


def check(model, program=None, atol=0, **inputs):
    actual = (program or partial(qcc.evaluate, model))(*inputs.values())
    _, (expected,) = results_of(model, inputs)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, strict=True)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype="f4").reshape(shape)


def test_lengths_and_ties_round_as_in_float32():
    def resized(n, **options):
        return qcc.compile(resizing("f4", [n], **options))(ramp(n)).tolist()

    assert len(resized(10, scales=[0.7])) == 7
    assert resized(22, sizes=[13])[6] == 10
    assert resized(28, sizes=[2], nearest_mode="round_prefer_ceil") == [7, 21]


@pytest.mark.seeds(10)
def test_the_nearest_elements_at_run_time_sizes(random):
    options = {
        "coordinate_transformation_mode": pick(random, COORDINATES),
        "nearest_mode": pick(random, ROUNDINGS),
    }
    size, scale = random.integers(1, 30), random.integers(10, 300) / 100
    for target in {"sizes": [size]}, {"scales": [scale]}:
        program = qcc.compile(model := resizing("f4", ["n"], **target, **options))
        for n in (*range(1, 61), 100, 700):
            check(model, program, x=ramp(n))


@pytest.mark.sweep("scale")
@pytest.mark.parametrize("scale", [1.2, 0.7, 1.3, 2**0.5])
def test_an_image_of_run_time_sizes_by_any_scale(scale, random):
    model = resizing("f4", [1, 2, "h", "w"], [1, 1, scale, scale], mode="linear")
    program = qcc.compile(model)
    for sizes in (2, 3), (10, 30), (90, 7), (700, 1000):
        check(model, program, 1e-5, x=random.random((1, 2, *sizes), "f4"))


def test_scales_that_are_computed_from_shapes():
    """Such a scale times the length may fall just short of the size that it was made from."""
    b = Builder(19)
    x, like = b.input("x", "f4", ["h", "w"]), b.input("like", "f4", ["a", "b"])
    new, old = (b.Cast(b.Shape(tensor), to=FLOAT) for tensor in (like, x))
    program = qcc.compile(model := b.model(b.Resize(x, "", b.Div(new, old))))
    shapes = {program(ramp(n, 3), ramp(31, 7)).shape for n in range(1, 100)}
    assert shapes == {(31, 7), (30, 7)}
    for n in range(1, 100, 3):
        check(model, program, x=ramp(n, 3), like=ramp(31, n + 2))
    check(model, program, x=ramp(1000, 700), like=ramp(1999, 1500))


def test_sizes_that_are_computed_by_an_inexact_scale():
    b = Builder(19)
    x = b.input("x", "f4", ["n"])
    sizes = b.Cast(b.Floor(b.Mul(b.Cast(b.Shape(x), to=FLOAT), 1.3)), to=INT64)
    program = qcc.compile(model := b.model(b.Resize(x, "", "", sizes)))
    for n in range(10, 200, 10):
        check(model, program, x=ramp(n))


@pytest.mark.sweep("policy")
@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeping_the_aspect_ratio(policy, random):
    build = partial(resizing, "f4", sizes=[9, 14], keep_aspect_ratio_policy=policy)
    program = qcc.compile(model := build(["h", "w"]))
    for shape in random.integers(4, 30, (30, 2)).tolist():
        check(model, program, x=ramp(*shape))
    check(build([6, 7]), x=ramp(6, 7))


def test_integers_with_aligned_corners():
    options = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    program = qcc.compile(resizing("u1", [1, 2], sizes=[1, 3], **options))
    assert program(np.uint8([[0, 100]])).tolist() == [[0, 50, 100]]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_linear_integers_are_truncated(dtype, channels_last, random):
    order = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
    x = integers(random, (1, 3, 9, 11), dtype).transpose(order).copy()
    model = resizing(dtype, x.shape, sizes=np.take([1, 3, 14, 7], order), mode="linear")
    check(model, qcc.compile(model), x=x)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiased_bytes_are_rounded_and_saturate(mode, random):
    """ONNX Runtime's weights have 22 bits, so a tie may go the other way."""
    x = integers(random, (1, 3, 20, 11), "uint8")
    options = {"mode": mode, "antialias": 1, "exclude_outside": 1}
    model = resizing("u1", x.shape, sizes=[1, 3, 7, 17], **options)
    difference = qcc.evaluate(model, x).astype(int) - results_of(model, {"x": x})[1][0]
    assert abs(difference).max() <= 1 and np.mean(difference != 0) < 0.02
