"""Whole models, the quantized operators, and what is refused."""

import re
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import qcc
from qcc.api import driver
from tests.support.data import assert_same_bits, integers
from tests.support.machines import call_fenced, compiled, run
from tests.support.transformer import Builder, transformer


def reference(model, **inputs):
    return ReferenceEvaluator(onnx.version_converter.convert_version(model, 21)).run(None, inputs)[
        0
    ]


def tokens(random, batch, length):
    mask = np.ones((batch, length), np.int64)
    mask[1:, length // 2 + 1 :] = 0
    return {"ids": random.integers(50, size=(batch, length)), "mask": mask}


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def per_token():
    model = transformer(np.random.default_rng(0))
    return qcc.compile(model, activation_scales="per_token", threads=2)


@pytest.mark.slow
def test_one_compile_serves_every_size(random):
    model = transformer(random, quantized=False)
    program = qcc.compile(model, threads=3)
    for size in [(1, 1), (1, 3), (1, 17), (8, 19), (2, 97), (1, 200)]:
        inputs = tokens(random, *size)
        assert error(call_fenced(program, *inputs.values()), reference(model, **inputs)) < 1e-5
    assert program(**tokens(random, 0, 4)).shape == (0, 4, 64)
    # Attention never holds its scores, and the second layer is the first's code again.
    assert program.workspace_size(batch=1, length=200) < 2.5 * program.workspace_size(
        batch=1, length=100
    )
    assert program.ir("tile").count("tile.call") >= 10


@pytest.mark.parametrize("target", ["host", "sm_80"])
def test_a_quantized_model(target, random):
    """One flipped rounding moves a token by about a hundredth."""
    model, inputs = transformer(random, layers=1), tokens(random, 2, 9)
    program = compiled(model, target=target)
    assert error(run(program, *inputs.values()), reference(model, **inputs)) < 3e-3
    with pytest.raises(
        IndexError, match="an index in 'ids' is out of range for an axis of size 50"
    ):
        program(inputs["ids"] + 49, inputs["mask"])


@pytest.mark.slow
def test_per_token_scales_make_a_sentence_independent_of_its_neighbours(per_token, random):
    inputs = tokens(random, 4, 21)
    alone = per_token(**{name: array[2:3] for name, array in inputs.items()})
    assert_same_bits(per_token(**inputs)[2:3], alone)
    shorter = per_token(**{name: array[2:3, :11] for name, array in inputs.items()})
    assert error(shorter, alone[:, :11]) < 0.02


@pytest.mark.slow
def test_bad_inputs_are_named(per_token, random):
    with pytest.raises(qcc.Error, match=r"size 200; got length = 201"):
        per_token(**tokens(random, 1, 201))
    with pytest.raises(qcc.Error, match=r"takes \(ids, mask\); 'id' is not one"):
        per_token(id=np.ones((1, 1), int))
    for stray in (50, -51, 2**40, -(2**63)):
        with pytest.raises(qcc.Error, match="'ids' is out of range"):
            per_token(np.array([[1, stray]]), np.ones((1, 2), int))


def one(build, x, opset=21, **options):
    """A model of one input, and its program."""
    b = Builder(opset)
    model = b.model(build(b, b.input("x", x.dtype, x.shape)))
    return model, qcc.compile(model, **options)


@pytest.mark.parametrize("x", [[[-3.3, 0.2, 9.1]], [[0, 0, 0]], [[1, 2, 3]], [[-1, -2, -3]]])
def test_a_dynamically_quantized_product_is_exact(x, random):
    w, zero, x = integers(random, (3, 5)), integers(random, 5), np.array(x, np.float32)

    def build(b, x):
        codes, _, point = b.DynamicQuantizeLinear(x, outputs=3)
        return b.MatMulInteger(codes, w, point, zero)

    model, program = one(build, x)
    assert_same_bits(program(x), reference(model, x=x))


@pytest.mark.parametrize(
    ("axis", "transposed", "integer"), [(1, 0, True), (0, 1, True), (0, 0, False)]
)
def test_a_qdq_product(axis, transposed, integer, random):
    x, w = integers(random, (7, 12), "uint8"), integers(random, (12, 12))
    scale, zero = random.uniform(0.1, 1, 12).astype("f4"), integers(random, 12)

    def build(b, x):
        left = b.DequantizeLinear(x, 0.5, np.uint8(99))
        return b.Gemm(left, b.DequantizeLinear(w, scale, zero, axis=axis), transB=transposed)

    model, program = one(build, x)
    assert error(program(x), reference(model, x=x)) < 1e-6
    assert bool(re.search("qcc.matmul.*i32", program.ir())) == integer


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("with_zero", [False, True])
def test_blocked_four_bit_weights(dtype, with_zero, random):
    w, zero = (random.integers(16, size=(k, 6)).astype(dtype) for k in (40, 3))
    x, scale = (random.normal(size=shape).astype("f4") for shape in ((3, 40), (3, 6)))
    parameters = (scale, zero) if with_zero else (scale,)
    _, program = one(
        lambda b, x: b.MatMul(x, b.DequantizeLinear(w, *parameters, axis=0, block_size=16)), x
    )
    weights = w.astype("f4") - with_zero * zero.astype("f4").repeat(16, 0)[:40]
    assert error(program(x), x @ (weights * scale.repeat(16, 0)[:40])) < 1e-6


@pytest.mark.parametrize("packed", [True, False])
def test_a_short_last_group_of_matmul_n_bits(packed):
    codes = np.full((2, 96), 15, np.uint8)
    codes[:, :65] = (np.arange(65) + 5 * np.arange(2)[:, None]) % 16
    words = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(2, 3, 16)
    zero = np.array([0x21, 3, 0x54, 6], "u1") if packed else np.arange(1, 7, dtype="f4")
    scales, x = np.array([1, 0.5, 2, 0.25, 1, 4], "f4"), np.arange(65, dtype="f4")[None] % 3 + 1
    options = {"K": 65, "N": 2, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    _, program = one(lambda b, x: b.MatMulNBits(x, words, scales, zero, **options), x)
    assert program(x).tolist() == [[573.5, 198.25]]


def test_matmul_n_bits_rounds_its_activations_only_if_asked(random):
    words, zero = integers(random, (6, 4, 16), "uint8"), integers(random, 12, "uint8")
    scales, x = (random.normal(size=shape).astype("f4") for shape in (24, (9, 128)))
    options = {"K": 128, "N": 6, "block_size": 32, "domain": "com.microsoft"}
    model, exact = one(lambda b, x: b.MatMulNBits(x, words, scales, zero, **options), x)
    assert 1e-4 < error(qcc.compile(model, precision="fast")(x), exact(x)) < 0.01


@pytest.mark.parametrize(("root", "expected"), [(2**0.5, 0.8413447), (1.5, 0.82711)])
def test_only_a_true_gelu_is_recognized(root, expected):
    x = np.ones(1, np.float32)
    _, program = one(lambda b, x: b.Mul(b.Mul(0.5, x), b.Add(1.0, b.Erf(b.Div(x, root)))), x)
    assert program(x).item() == pytest.approx(expected, abs=5e-6)
    assert ("qcc.gelu" in program.ir("canonicalize")) == (root != 1.5)


@pytest.mark.parametrize(("opset", "expected"), [(11, 0.25), (13, 0.5)])
def test_softmax_follows_its_opset(opset, expected):
    x = np.zeros((1, 2, 2), np.float32)
    assert (one(lambda b, x: b.Softmax(x), x, opset)[1](x) == expected).all()


def test_arithmetic_on_run_time_shapes():
    b = Builder(18)
    x = b.input("x", "float32", ["a b", None, 6])
    shape = b.Shape(x)
    rows = b.Mul(b.Slice(shape, [0], [1]), b.Gather(shape, [1]))
    target = b.Concat(rows, [-1], axis=0)
    ones = b.ConstantOfShape(b.Shape(target), value=onnx.numpy_helper.from_array(np.array([1])))
    wide = b.Expand(b.Reshape(x, target), b.Where(b.Equal(target, np.int64(-1)), ones, target))
    model = b.model(b.Mul(b.Slice(wide, [1], [2**63 - 1]), b.Cast(rows, to=1)), shape)
    given = np.arange(36, dtype="f4").reshape(2, 3, 6)
    scaled, sizes = qcc.compile(model)(given)
    assert_same_bits(scaled, given.reshape(6, 6)[1:] * 6)
    assert sizes.tolist() == [2, 3, 6]


def test_all_unsupported_operators_come_in_one_message():
    x = np.zeros(3, np.float32)
    with pytest.raises(qcc.Error, match=r"Det: 'first'\n  my.Fancy: 'second'"):
        one(lambda b, x: b.Fancy(b.Det(x, name="first"), name="second", domain="my"), x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda b, x: b.MatMul(x, np.ones((4, 5), "f4"), name="fc"),
            r"'fc'.*\(2, 3\) and \(4, 5\)",
        ),
        (lambda b, x: b.Relu(x, leak=0.5), "attribute 'leak'"),
        (lambda b, x: b.Add(x, "nothing"), "defines 'nothing'"),
        (lambda b, x: b.Add(x, np.ones(3)), "differ in type"),
        (lambda b, x: b.Reshape(x, x), "sizes from data are up to 64 integers"),
        (lambda b, x: b.ConstantOfShape([10**6, 10**6]), "limit is 2 GiB"),
        (lambda b, x: b.Add(np.ones((10**5, 1)), np.ones(10**5)), "limit is 2 GiB"),
        (lambda b, x: b.Unsqueeze(x, np.arange(40)), "at most 32 axes"),
        (lambda b, x: b.Concat(x), "'axis' is missing"),
    ],
)
def test_a_bad_node_is_named(build, message):
    with pytest.raises(qcc.Error, match=f"node .*{message}"):
        one(build, np.zeros((2, 3), np.float32))


def test_files_and_external_data(here, random):
    x, w = np.ones((1, 8), np.float32), random.normal(size=(8, 300)).astype(np.float32)
    model, program = one(lambda b, x: b.MatMul(x, w), x)
    whole = model.SerializeToString()
    Path("in a folder").mkdir()
    onnx.save(model, "in a folder/m.onnx", save_as_external_data=True, location="data")
    assert_same_bits(qcc.compile("in a folder/m.onnx")(x), program(x))

    Path("in a folder/data").rename("data")
    Path("in a folder/link").symlink_to(here / "data")
    cases = {
        "../data": "outside",
        str(here / "data"): "outside",
        "link": "outside",
        "gone": "no such",
    }
    for location, message in cases.items():
        model.graph.initializer[0].external_data[0].value = location
        Path("in a folder/m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(qcc.Error, match=message):
            qcc.compile("in a folder/m.onnx")
    for content in (b"", b"text", whole[:5000], whole[:-9]):
        Path("bad.onnx").write_bytes(content)
        with pytest.raises(qcc.Error, match=r"bad\.onnx: not a"):
            qcc.compile("bad.onnx")


@pytest.mark.seeds(2)
def test_a_damaged_model_is_translated_or_refused(seed, random, here):
    good = transformer(random, layers=1, width=2).SerializeToString()
    for _ in range(150):
        content = bytearray(good)
        for at in random.integers(2500, size=2):
            content[at] = random.integers(128)
        Path("m.onnx").write_bytes(content)
        try:
            driver.recipe("m.onnx", ()).pipeline  # noqa: B018
        except qcc.Error as refusal:
            assert "m.onnx" in str(refusal)


@pytest.mark.parametrize(
    "build",
    [
        lambda b, x, y: b.Add(x, y),
        lambda b, x, y: b.Concat(x, y, axis=1),
        lambda b, x, y: b.Einsum(x, y, equation="ki,kj->ij"),
        lambda b, x, y: b.MatMul(b.Transpose(x), np.ones((5, 2), np.float32)),
        lambda b, x, y: b.Add(b.Cast(b.Shape(x), to=onnx.TensorProto.INT32), np.int32(1)),
        lambda b, x, y: b.Equal(b.Shape(x), np.array([5, 3])),
        lambda b, x, y: b.Range(np.int64(1), b.Mul(b.Size(x), np.int64(999)), np.int64(3)),
    ],
)
def test_sizes_that_the_model_leaves_open(build, random):
    b, x = Builder(21), random.integers(9, size=(5, 4)).astype(np.float32)
    model = b.model(build(b, *(b.input(name, "float32", [None, 4]) for name in "xy")))
    program = qcc.compile(model)
    assert_same_bits(program(x, x), ReferenceEvaluator(model).run(None, {"x": x, "y": x})[0])
    assert program.signature.results[0].name == model.graph.output[0].name


def test_a_backward_slice_starts_inside_its_axis():
    b = Builder()
    model = b.model(b.Slice(b.input("x", "int32", ["m"]), [-3], [-(2**62)], [0], [-2]))
    program = qcc.compile(model)
    assert [program(list(range(m))).tolist() for m in (0, 2, 7)] == [[], [0], [4, 2, 0]]


def test_per_token_scales_must_meet_the_rows_of_their_product(random):
    def build(b, x):
        codes, scale, point = b.DynamicQuantizeLinear(x, outputs=3)
        acc = b.Cast(b.MatMulInteger(codes, integers(random, (4, 4)), point), to=1)
        return b.Mul(b.Transpose(acc), scale)

    with pytest.raises(qcc.Error, match=r"DynamicQuantizeLinear.: per-token scales need"):
        one(build, np.ones((4, 4), np.float32), activation_scales="per_token")


def test_positions_are_counted_and_picked_at_any_size(anywhere, random):
    b = Builder(opset=17)
    x, picks = b.input("x", "int64", ["m", "n"]), b.input("picks", "int64", ["m", 2])
    back = b.Neg(b.Shape(x, start=0, end=1))
    results = (
        b.CumSum(x, np.int64(1)),
        b.GatherND(x, picks),
        b.GatherElements(x, picks, axis=1),
        b.Trilu(x, np.int64(1), upper=0),
        b.Slice(x, back, np.array([2**62]), np.array([1])),
    )
    program = compiled(b.model(*results), target=anywhere)
    for m, n in [(1, 1), (3, 37), (6, 6), (0, 4)]:
        x, picks = random.integers(-9, 9, (m, n)), random.integers(-m, m or 1, (m, 2))
        expected = (
            np.cumsum(x, 1), x[picks[:, 0], picks[:, 1]], np.take_along_axis(x, picks, 1),
            np.tril(x, 1), x[:, -m:],
        )  # fmt: skip
        for actual, wanted in zip(program(x, picks), expected, strict=True):
            assert_same_bits(actual, wanted)
    with pytest.raises(IndexError, match="out of range"):  # though position 3 exists
        program(np.ones((2, 3), "i8"), np.array([[0, 3], [0, 0]]))


@pytest.mark.slow
def test_folding_frees_its_steps_as_it_goes(random):
    """The column sums are taken in int32, which has four times the weights' bytes."""
    b, size, count = Builder(), 1024, 12
    x = b.input("x", "float32", ["m", size])
    for _ in range(count):
        codes, _, zero = b.DynamicQuantizeLinear(x, outputs=3)
        x = b.Cast(b.MatMulInteger(codes, integers(random, (size, size)), zero), to=1)
    pipeline = driver.recipe(b.model(x), (), "avx512-vnni").pipeline
    tracemalloc.start()
    try:
        pipeline.after("fold-constants")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * count * size**2
