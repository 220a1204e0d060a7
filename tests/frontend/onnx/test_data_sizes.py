"""Operators whose shapes depend on data, and sequences, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper

import qcc
from tests.frontend.onnx.test_control_flow import check
from tests.support.data import integers
from tests.support.peer import assert_agrees
from tests.support.transformer import Builder


def agrees(build, *calls, opset=18, tolerance=1e-5):
    """Every axis is a run-time size, unless all calls have it alike."""
    b, inputs = Builder(opset), []
    for n, arrays in enumerate(zip(*calls, strict=True)):
        axes = enumerate(zip(*map(np.shape, arrays), strict=True))
        shape = [own[0] if len(set(own)) == 1 else f"n{n}_{axis}" for axis, own in axes]
        inputs.append(b.input(f"x{n}", np.asarray(arrays[0]).dtype, shape))
    made = build(b, *inputs)
    program = qcc.compile(model := b.model(*([made] if isinstance(made, str) else made)))
    for arrays in calls:
        assert_agrees(
            program, model, dict(zip(inputs, map(np.asarray, arrays), strict=True)), tolerance
        )
    return program


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def test_nonzero_counts_nan_and_not_a_negative_zero():
    x = np.float32([-0.0, np.nan, 0, 2])
    program = agrees(
        lambda b, x, y: (b.NonZero(x), b.NonZero(y)),
        (x, np.zeros((2, 3), "f4")),
        (x[:1], np.eye(3, dtype="f4")),
    )
    first, second = program(x, np.zeros((2, 3), "f4"))
    assert first.tolist() == [[1, 3]] and second.shape == (2, 0)


@pytest.mark.parametrize("options", [{}, {"sorted": 0}, {"axis": 1}, {"axis": 0, "sorted": 0}])
def test_unique(options, random):
    calls = [[random.integers(2, size=shape).astype("f4")] for shape in ((9, 2), (3, 20), (1, 1))]
    agrees(lambda b, x: b.Unique(x, outputs=4, **options), *calls)


def test_compress(random):
    calls = [
        (normal(random, 3, n), random.random(flags) < 0.6) for n, flags in ((5, 5), (7, 3), (2, 4))
    ]
    agrees(lambda b, x, flags: (b.Compress(x, flags, axis=-1), b.Compress(x, flags)), *calls)


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression(centred, random):
    def call(batch, classes, count, most):
        boxes, scores = abs(normal(random, batch, count, 4)), normal(random, batch, classes, count)
        return boxes, scores.round(1), np.int64([most]), np.float32([0.3]), np.float32([-0.5])

    calls = call(1, 1, 1, 5), call(2, 3, 60, 4), call(1, 2, 200, 2**62), call(1, 1, 9, 0)
    agrees(lambda b, *given: b.NonMaxSuppression(*given, center_point_box=centred), *calls)


def test_an_overlap_at_the_threshold_stays():
    boxes, scores = np.float32([[[0, 0, 1, 2], [1, 1, 0, 0]]]), np.float32([[[0.9, 0.8]]])
    calls = [(boxes, scores, np.int64([9]), np.float32([limit])) for limit in (0.5, 0.49)]
    program = agrees(lambda b, *given: b.NonMaxSuppression(*given), *calls)
    assert [program(*own)[:, 2].tolist() for own in calls] == [[0, 1], [0]]


@pytest.mark.parametrize(
    "options",
    [{"sampling_ratio": 2}, {"mode": "max", "sampling_ratio": 1},
     {"coordinate_transformation_mode": "output_half_pixel"}],
)  # fmt: skip
def test_regions(options, random):
    def call(count, height):
        corners = np.sort(random.uniform(-6, 30, (count, 2, 2)).astype("f4"), 1).reshape(-1, 4)
        return normal(random, 2, 5, height, 11), corners, random.integers(2, size=count)

    options |= {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}
    program = agrees(lambda b, *given: b.RoiAlign(*given, **options), call(7, 9), call(1, 1))
    with pytest.raises(qcc.Error, match="batch index"):
        program(*call(1, 4)[:2], [2])


def test_shapes_and_slices_from_data(random):
    def build(b, x, durations):
        total = b.Cast(b.ReduceSum(b.Ceil(durations)), to=7)
        first, shape = b.Cast(b.ReduceMin(durations), to=7), b.Concat(np.int64([2]), total, axis=0)
        steps = b.Range(np.int64(0), b.Squeeze(total), np.int64(2))
        rest = b.Slice(x, first, b.Sub(total, np.int64([7])))
        floats = b.Range(0.0, b.Squeeze(b.ReduceMax(durations)), 0.25)
        return (
            b.ConstantOfShape(shape),
            steps,
            rest,
            floats,
            b.Pad(x, b.Concat(first, total, axis=0)),
        )

    durations = [1.5, 2], [-2, 3, 9.1], [0]
    agrees(build, *((normal(random, 6 + len(own)), np.float32(own)) for own in durations))


def test_a_reshape_by_data(random):
    shapes = [2, 3, 2, 1, 1, 2], [0, -1, 1, 2, 1, 1], [1, 0, 1, 1, 1, -1]
    calls = [(normal(random, 4, 6), np.float32(shape)) for shape in shapes]
    program = agrees(lambda b, x, shape: b.Reshape(x, b.Cast(shape, to=7)), *calls)
    for shape in [5, 1, 1, 1, 1, -1], [-1, -1, 1, 1, 1, 1], [-2, -12, 1, 1, 1, 1]:
        with pytest.raises(qcc.Error, match="reshape"):
            program(calls[0][0], shape)


def test_a_loop_slices_by_what_it_carries(random):
    text = """
    g (float[n] x, int64[m] sizes) => (float[m] sums) {
      count = Size(sizes)
      zero = Constant<value_ints = [0]>()
      end, sums = Loop(count, , zero) <body = b (int64 i, bool on, int64[1] start) =>
          (bool more, int64[1] stop, float total) {
        size = Gather(sizes, i)
        stop = Add(start, size)
        part = Slice(x, start, stop)
        total = ReduceSum<keepdims = 0>(part)
        more = Identity(on)
      }>
    }"""
    check(text, [(normal(random, 9), [2, 0, 4, 9])])


def test_sequences_of_a_fixed_length(random):
    def build(b, x, y, position):
        parts = b.SequenceInsert(b.SplitToSequence(x, np.int64([1, 2]), axis=1), y, np.int64(-1))
        rows = b.SplitToSequence(x, keepdims=0)
        joined = b.ConcatFromSequence(b.SequenceErase(parts, np.int64(0)), axis=1)
        chunk = b.SequenceAt(b.SplitToSequence(x, np.int64(2)), np.int64(-1))
        stack = b.ConcatFromSequence(rows, axis=-1, new_axis=1)
        return joined, b.SequenceLength(rows), b.SequenceAt(rows, position), chunk, stack

    agrees(
        build,
        *(
            (normal(random, n, 3), normal(random, n, 4), np.int64(at))
            for n, at in ((4, -1), (5, 2))
        ),
    )


@pytest.mark.parametrize("length", ["n", "3"])
def test_a_loop_appends_to_sequences(length, random):
    text = """
    g (float[N, 2] x, int64[N] counts) =>
        (float[?, 2] repeated, float[2, ?] stacked, float[?, 2] last) {
      count = Size(counts)
      go = Constant<value = bool {1}>()
      none = SequenceEmpty()
      runs, rows = Loop(count, go, none, none) <body = b (int64 i, bool on,
          seq(float[?, 2]) a, seq(float[2]) b) => (bool more, seq(float[?, 2]) c, seq(float[2]) d) {
        row = Gather(x, i)
        times = Gather(counts, i)
        axis = Constant<value_ints = [0]>()
        height = Unsqueeze(times, axis)
        width = Shape(row)
        shape = Concat<axis = 0>(height, width)
        run = Expand(row, shape)
        c = SequenceInsert(a, run)
        d = SequenceInsert(b, row)
        more = Identity(on)
      }>
      repeated = ConcatFromSequence<axis = 0>(runs)
      stacked = ConcatFromSequence<axis = 1, new_axis = 1>(rows)
      end = Constant<value_int = -1>()
      last = SequenceAt(runs, end)
    }"""
    check(text.replace("[N", f"[{length}"), [(normal(random, 3, 2), [2, 0, 3])])


def test_a_split_into_equal_parts_keeps_their_size(random):
    def build(b, x):
        ones = b.ConstantOfShape(b.Shape(x), value=helper.make_tensor("", 7, [1], [1]))
        count = b.SequenceAt(b.SplitToSequence(x, ones), np.int64(1))
        return b.Expand(1.0, b.Concat(count, np.int64([2]), axis=0))

    agrees(build, [np.int64([1, 3])], [np.int64([4, 0, 2])])


def test_a_sequence_is_mapped(random):
    floats = [helper.make_tensor_value_info(name, 1, None) for name in "ab"]
    body = helper.make_graph([helper.make_node("Neg", ["a"], ["b"])], "f", floats[:1], floats[1:])

    def build(b, x):
        return b.ConcatFromSequence(b.SequenceMap(b.SplitToSequence(x), body=body), axis=1)

    agrees(build, [normal(random, 2, 3)], [normal(random, 5, 3)])


def test_columns_fold_into_an_image_of_a_run_time_size(random):
    options = {"strides": [2, 1], "pads": [1, 0, 0, 1], "dilations": [1, 2]}
    calls = (
        (normal(random, 1, 12, 8), np.int64([4, 5])),
        (normal(random, 2, 12, 6), np.int64([5, 3])),
    )
    agrees(lambda b, x, image: b.Col2Im(x, image, np.int64([2, 2]), **options), *calls)


@pytest.mark.parametrize("length", [7, 8])
def test_inverse_transforms_undo_forward_ones(length, random):
    b, size, x = Builder(20), np.int64(length), normal(random, 3, length, 1)
    given = b.input("x", "f4", x.shape)
    made = (b.DFT(b.DFT(given, size, onesided=n), size, onesided=n, inverse=1) for n in (0, 1))
    whole, real = qcc.compile(b.model(*made))(x)
    np.testing.assert_allclose(whole, x * np.float32([1, 0]), atol=1e-6)
    np.testing.assert_allclose(real, x, atol=1e-6)


@pytest.mark.parametrize(("kind", "k"), [(0, 32), (1, 21)])
def test_weights_of_bitsandbytes(kind, k, random):
    words, scales = integers(random, -(-5 * k // 2), "uint8"), normal(random, -(-5 * k // 16))
    options = {"K": k, "N": 5, "block_size": 16, "quant_type": kind, "domain": "com.microsoft"}
    agrees(lambda b, x: b.MatMulBnb4(x, words, scales, **options), [normal(random, 3, k)])
