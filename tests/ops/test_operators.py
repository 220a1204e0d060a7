"""`qcc.ops`, against formulas that are written apart from it."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import qcc
from qcc import ops
from tests.support import operators
from tests.support.data import BF16, I4, codes, integers
from tests.support.graphs import pick
from tests.support.machines import EVERYWHERE, compiled, run


@pytest.mark.seeds(12)
@pytest.mark.parametrize("case", operators.CASES, ids=lambda case: case.__name__)
@pytest.mark.sweep("case")
def test_the_whole_table(case, seed, random):
    arrays, options, expected = case(random)
    operator = getattr(ops, case.__name__)
    free = [
        name
        for name, value in arrays.items()
        if value is not None and (name == "x1" or seed % 5 == 4)
    ]

    def function(*tensors):
        return operator(**arrays | dict(zip(free, tensors, strict=True)), **options)

    inputs = [arrays[name] for name in free]
    program = compiled(function, *inputs, target=EVERYWHERE[seed % len(EVERYWHERE)])
    operators.assert_matches(run(program, *inputs), expected, options)
    if seed % 3 == 0:
        operators.assert_matches(operator(**arrays, **options), expected, options)


def of_one_accumulator(acc, scale, **options):
    """`quant_matmul` of operands whose product is `acc`."""
    x1, x2 = np.int8([[100, 1]]), np.int8([[acc // 100], [acc % 100]])
    return ops.quant_matmul(x1, x2, scale, **options).item()


def test_an_integer_bias_comes_before_the_scale_and_a_float_one_after():
    scale = np.float32([0.5])
    assert of_one_accumulator(10, scale, bias=np.int32([2]), out_dtype="float32") == 6
    assert of_one_accumulator(10, scale, bias=np.float32([2]), out_dtype="float32") == 7


@pytest.mark.parametrize(
    ("scale", "offset", "word"),
    [
        (1.0, None, 0x000040003F800000),
        (0.1, -3, 0x00007FA03DCCC000),
        (-0.5, 300, 0x00005FE0BF000000),
    ],
)
def test_packed_words(scale, offset, word):
    packed = ops.pack_scale(np.float32([scale]), offset)
    assert (packed.dtype, packed.tolist()) == ("uint64", [word])


@pytest.mark.parametrize(
    ("acc", "scale", "offset", "packed", "plain"),
    [(5, 0.5, 1, 3, 4), (1015, 0.1, 0, 101, 102), (600, 0.5, -200, 55, 100)],
)
def test_packed_and_float_scales_round_differently(acc, scale, offset, packed, plain):
    scale, offset = np.float32([scale]), np.float32([offset])
    assert of_one_accumulator(acc, ops.pack_scale(scale, offset), out_dtype="int8") == packed
    assert (
        of_one_accumulator(acc, ops.pack_scale(scale, 77), offset=offset, out_dtype="int8")
        == packed
    )
    assert of_one_accumulator(acc, scale, offset=offset, out_dtype="int8") == plain


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("int8", (3, 2, 16, 32)), (I4, (2, 2, 16, 64)), ("float16", (5, 2, 16, 16))],
)
def test_fractal_nz(dtype, shape, random):
    matrix = codes(random, (20, 70), I4).astype(dtype)
    blocks, width = ops.to_nz(matrix), shape[-1]
    assert blocks.shape == shape and np.count_nonzero(blocks) == np.count_nonzero(matrix)
    assert all(
        blocks[c // width, r // 16, r % 16, c % width] == v for (r, c), v in np.ndenumerate(matrix)
    )
    assert dtype != "int8" or blocks.flat[2595] == matrix[17, 67]
    assert np.array_equal(ops.from_nz(blocks, (20, 70)), matrix)


def test_nz_weights_are_a_view(anywhere, random):
    x, w = integers(random, (2, 5, 20)), integers(random, (2, 20, 70))
    blocks = ops.to_nz(w)
    program = compiled(lambda x, b: x @ ops.from_nz(b, w.shape), x, blocks, target=anywhere)
    assert program.ir("fuse").count("qcc.map") == 1
    assert np.array_equal(run(program, x, blocks), x.astype(int) @ w)


@pytest.mark.parametrize(
    ("k", "size", "x", "w", "scale", "zeros", "expected"),
    [
        (64, 32, 2, 4, 1, [[1], [-2]], 576),
        (512, 512, 1, 1, 0.5, None, 256),
        (576, 128, 1, 1, 0.5, None, 288),
    ],
)
def test_groups(k, size, x, w, scale, zeros, expected, anywhere):
    x, w, scales = (
        np.full((2, k), x, np.int8),
        np.full((k, 5), w, I4),
        np.full((-(-k // size), 5), scale, "f4"),
    )
    options = {"group_size": size, "x2_zero_point": zeros and np.tile(np.int8(zeros), 5)}
    program = compiled(
        lambda x: ops.grouped_quant_matmul(x, w, np.ones(2, "f4"), scales, **options),
        x,
        target=anywhere,
    )
    assert np.all(run(program, x) == expected)


def test_groups_are_scaled_inside_the_loop_and_rows_keep_their_bits(anywhere, random):
    w, scales = codes(random, (300, 40), I4), random.random((10, 40), np.float32)

    def layer(x):
        q, scale = qcc.quantize_rows(x)
        return ops.grouped_quant_matmul(q, w, scale, scales, group_size=32)

    program = compiled(layer, qcc.Spec(("m", 300), "float32"), target=anywhere, threads=2)
    assert (
        len(re.findall(r"qcc.map.*\[.*40\]>", program.ir("fuse"))) <= 1 + 2
    )  # and the scales' two slices
    assert (program.workspace_size(m=2000) - program.workspace_size(m=1000)) / 1000 < 4 * 300
    x = random.normal(size=(41, 300)).astype(np.float32)
    assert np.array_equal(run(program, x)[7:8], run(program, x[7:8]))


def test_direct_calls_reuse_their_code(random):
    w, scale, jitted = (
        integers(random, (24, 8)),
        np.ones(8, np.float32),
        ops.fused_quant_matmul.compiled("host"),
    )
    before = len(jitted.programs)
    for m in (1, 3, 8, 24, 0, 50):
        x = integers(random, (m, 24))
        result = ops.fused_quant_matmul(x, w, np.ones(m, np.float32), scale, out_dtype="float32")
        assert np.array_equal(result, x.astype(int) @ w)
    assert len(jitted.programs) - before <= 2


GOOD = {"x1": np.ones((2, 32), np.int8), "x2": np.ones((32, 3), np.int8)}
ROWS, COLUMNS = np.ones(2, np.float32), np.ones(3, np.float32)
DEFAULTS = {
    ops.quant_matmul: {"scale": COLUMNS, "out_dtype": "float32"},
    ops.fused_quant_matmul: {"x1_scale": ROWS, "x2_scale": COLUMNS},
    ops.grouped_quant_matmul: {
        "x1_scale": ROWS,
        "x2_scale": np.ones((2, 3), "f4"),
        "group_size": 16,
    },
}


@pytest.mark.parametrize(
    ("number", "changes", "message"),
    [
        (0, {"x1": np.ones((2, 32), "f4")}, "x1: the dtype must be int8, uint8, int4 or int32"),
        (0, {"x2": np.ones(32, np.int8)}, "x2: the rank must be from 2 to 6"),
        (0, {"x2": None}, "x2 must be an array"),
        (0, {"transpose_x2": True}, r"x2 \(\.\.\., k, n\).*32 and 3 differ"),
        (0, {"scale": ROWS}, r"scale: the shape must be \(1,\), \(3,\)"),
        (0, {"scale": np.uint64([1 << 36])}, "scale: bit 36"),
        (0, {"offset": COLUMNS}, "offset: it goes only with an int8 result"),
        (0, {"bias": COLUMNS, "out_dtype": "int8"}, "bias: with an int8 result it must be int32"),
        (0, {"bias": np.ones((2, 1, 3), "i4")}, r"bias: the shape must be \(3,\)"),
        (0, {"out_dtype": "float64"}, "out_dtype: the dtype must be"),
        (1, {"out_dtype": "int8"}, "out_dtype: the dtype must be float16, bfloat16 or float32"),
        (1, {"activation": "relu"}, "activation must be None, 'gelu_tanh' or 'gelu_erf'"),
        (1, {"x1_scale": COLUMNS.astype(BF16)}, r"x1_scale: the shape must be \(2,\)"),
        (1, {"scale": COLUMNS}, "unexpected keyword argument 'scale'"),
        (2, {"group_size": 0}, "group_size must be positive"),
        (2, {"group_size": 32}, r"x2_scale: the shape must be \(1, 3\)"),
        (2, {"x2_zero_point": np.ones((2, 3), "f4")}, "x2_zero_point: the dtype must be"),
    ],
)
def test_a_refusal_names_the_argument(number, changes, message):
    operator, defaults = list(DEFAULTS.items())[number]
    with pytest.raises(qcc.Error, match=rf"test_operators.py:\d+: .*{message}"):
        operator(**GOOD | defaults | changes)


@pytest.mark.seeds(3)
@pytest.mark.slow
def test_empty_tensors(seed, random):
    m, k, n = np.where(np.arange(3) == seed % 3, 0, 8)
    x1, x2, bias = (
        np.ones((m, k), np.int8),
        np.ones((k, n), pick(random, ["int8", I4])),
        np.ones(n, "f4"),
    )
    rows, groups = np.ones(m, "f4"), np.ones((-(-k // 16), n), "f4")
    for result in (
        ops.quant_matmul(x1, x2, bias, bias=bias, out_dtype="float32"),
        ops.grouped_quant_matmul(x1, x2, rows, groups, group_size=16, bias=bias),
    ):
        assert np.array_equal(result, np.ones((m, n)))


def test_the_w8a8_example_gives_the_same_bits_in_interior_and_edge_tiles(anywhere, random):
    row, column, scales = integers(random, 200), integers(random, 200), np.float32([0.0031, 0.0173])
    w8a8 = runpy.run_path(str(Path(__file__).parents[2] / "examples/w8a8_writer.py"))["w8a8"]
    a, b, bias = np.tile(row, (67, 1)), np.tile(column, (75, 1)), np.full(75, 0.3, BF16)
    inputs = a, b, np.full(67, scales[0]), np.full(75, scales[1]), bias
    expected = (np.float32(row.astype(int) @ column) * scales[0] * scales[1]).astype(BF16) + bias[0]
    assert np.all(run(compiled(w8a8, *inputs, target=anywhere), *inputs) == expected)


def test_numpy_scalars_as_options_and_wide_zero_points():
    arguments = GOOD | DEFAULTS[ops.grouped_quant_matmul] | {"group_size": np.int64(16)}
    assert np.all(
        ops.grouped_quant_matmul(**arguments, x2_zero_point=np.full((2, 3), 8)) == -7 * 32
    )
