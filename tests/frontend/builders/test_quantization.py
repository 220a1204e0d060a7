"""Zero points, int4, and quantizing."""

import re

import numpy as np
import pytest

import qcc
from tests.support.data import I4, assert_same_bits, codes, integers, product
from tests.support.graphs import pick
from tests.support.lowering import dumped
from tests.support.machines import EVERYWHERE, compiled, run

A, B = np.uint8([[0, 255, 7], [200, 3, 128]]), np.int8([[-128, 5], [127, -6], [1, 9]])


@pytest.mark.parametrize(
    ("a_zero", "expected"),
    [
        (np.uint8(200), [[75318, -4081], [9072, -273]]),
        (np.uint8([200, 3]), [[75318, -4081], [-65985, 3076]]),
    ],
)
def test_zero_points_are_not_dropped(a_zero, expected, anywhere):
    def function(a, b=B, x=a_zero, y=np.int8([127, -3])):  # noqa: B008
        return qcc.matmul(a, b, a_zero_point=x, b_zero_point=y)

    everything = A, *function.__defaults__
    assert compiled(function, A, target=anywhere)(A).tolist() == expected
    assert compiled(function, *everything, target=anywhere)(*everything).tolist() == expected
    assert function(A).tolist() == expected


@pytest.mark.seeds(18)
def test_random_types_and_zero_points(seed, random):
    m, k, n = (int(random.integers(1, pick(random, [6, 90]))) for _ in range(3))
    types, batch = (
        [pick(random, ["int8", "uint8", I4]), pick(random, ["int8", "uint8", I4, I4])],
        seed % 3 == 0,
    )
    a, b = codes(random, (2,) * batch + (m, k), types[0]), codes(random, (k, n), types[1])
    x, y = (
        codes(random, pick(random, [(), m]), types[0]),
        codes(random, pick(random, [(), n]), types[1]),
    )
    given = [a, b, x, y][: pick(random, [1, 1, 2, 4])]

    def function(a, b=b, x=x, y=y):
        return qcc.matmul(a, b, a_zero_point=x, b_zero_point=y)

    spec = qcc.Spec((*a.shape[:-2], m if x.ndim else "m", k), a.dtype)
    program = compiled(function, spec, *given[1:], target=EVERYWHERE[seed % len(EVERYWHERE)])
    a, b, x, y = (v.astype(np.int64) for v in (a, b, x, y))
    assert_same_bits(run(program, *given), product(a - x[..., None], b - y))


def test_zero_points_count_towards_overflow():
    specs = qcc.Spec((1, "k"), "uint8"), qcc.Spec(("k", 1), "int8")
    program = qcc.compile(lambda a, b: qcc.matmul(a, b, b_zero_point=127), *specs)
    a, b = np.full((1, 33026), 255, np.uint8), np.full((33026, 1), -128, np.int8)
    assert program(a[:, 1:], b[1:]).item() == -33025 * 255 * 255
    with pytest.raises(qcc.Error, match="with these zero points could overflow"):
        program(a, b)


def test_constant_int4_stays_four_bits_wide(anywhere, random, tmp_path):
    w, x = codes(random, (256, 128), I4), integers(random, (40, 256))
    words = qcc.pack_int4(w)
    program = compiled(
        lambda x: x @ qcc.unpack_int4(words), qcc.Spec(("m", 256), "int8"), target=anywhere
    )
    dumps = dumped(program, tmp_path, "pack", "fold-constants", "tile", "outline")
    names = re.findall(r'"(\w+\.npy)"', dumps["outline"].read_text())
    assert (
        w.size / 2
        <= sum(np.load(tmp_path / "constants" / name).nbytes for name in names)
        < 0.55 * w.size
    )
    for rows in (x[:1], x):
        assert_same_bits(run(program, rows), product(rows, w))
    if isinstance(anywhere, str):
        for path in dumps.values():
            assert_same_bits(qcc.evaluate(path, x[:2]), product(x[:2], w))


def test_int4_words(anywhere):
    values = np.int8([[1, -2, 3, -4, 5, -6, 7, -8]])
    words = qcc.pack_int4(values)
    assert words.dtype == "int32" and words.view("uint32").tolist() == [[0x87A5C3E1]]
    assert_same_bits(qcc.unpack_int4(words), values.astype(I4))
    program = compiled(
        lambda w: (v := qcc.unpack_int4(w), v * 2.5, qcc.pack_int4(v)), words, target=anywhere
    )
    for actual, expected in zip(
        program(words), (values.astype(I4), values * 2.5, words), strict=True
    ):
        assert_same_bits(actual, expected)


def test_ties_saturation_and_true_division(anywhere):
    x = np.float32([0.5, 1.5, 2.5, -0.5, -2.5, 300, -300, 3e9, np.nan])
    y = np.float32([45.5, 87.5, 101.5])

    def function(x, y):
        return qcc.quantize(x, 1.0, 1), qcc.quantize(y, 7.0), qcc.quantize(x, 1.0, dtype="int4")

    expected = [[1, 3, 3, 1, -1, 127, -128, 127, 1], [6, 12, 14], [0, 2, 2, 0, -2, 7, -8, 7, 0]]
    for results in (compiled(function, x, y, target=anywhere)(x, y), function(x, y)):
        assert [result.tolist() for result in results] == expected


def test_a_zero_row_and_a_nan_row(anywhere):
    def linear(x):
        q, scale = qcc.quantize_rows(x)
        return (q @ np.ones((4, 1), np.int8)).astype("float32") * scale[:, None] + 0.5

    x = np.float32([[0, 0, 0, 0], [1, -2, 3, 127], [1, np.nan, 0, 0]])
    assert_same_bits(
        compiled(linear, x, target=anywhere)(x), np.float32([[0.5], [129.5], [np.nan]])
    )


def test_quantize_rows(anywhere, random):
    x = random.normal(size=(2, 3, 517)).astype(np.float16)
    scale = abs(x.astype("f4")).max(-1) / np.float32(127)
    expected = np.rint(x.astype("f4") / scale[..., None]).astype("int8"), scale
    for results in (run(compiled(qcc.quantize_rows, x, target=anywhere), x), qcc.quantize_rows(x)):
        for actual, wanted in zip(results, expected, strict=True):
            assert_same_bits(actual, wanted)


def test_dequantize_along_an_axis_and_in_groups(anywhere, random):
    q, scale, zero = (
        codes(random, (37, 5), I4),
        random.random((3, 5), np.float32),
        codes(random, (3, 5), I4),
    )

    def function(q):
        return qcc.dequantize(q, scale, zero, group_size=16), qcc.dequantize(
            q.T, scale[0], 3, axis=0
        )

    wide = q.astype("f4")
    grouped = (wide - zero.astype("f4").repeat(16, 0)[:37]) * scale.repeat(16, 0)[:37]
    for results in (compiled(function, q, target=anywhere)(q), function(q)):
        assert_same_bits(results[0], grouped)
        assert_same_bits(results[1], ((wide - 3) * scale[0]).T)


def test_two_layers_chain_through_int8(anywhere, random):
    first, second, x = (
        integers(random, (48, 64)),
        integers(random, (64, 8)),
        integers(random, (7, 48)),
    )
    program = compiled(
        lambda x: qcc.quantize((x @ first).astype("float32"), 700.0, 3) @ second, x, target=anywhere
    )
    assert re.findall(r"qcc.map.*<(\w+)\[", program.ir("fuse")) == ["i8", "i32"]
    hidden = np.clip(np.rint(product(x, first).astype("f4") / np.float32(700)) + 3, -128, 127)
    assert_same_bits(run(program, x), product(hidden, second))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qcc.pack_int4(np.arange(1, 9)), "-8 to 7, got 8"),
        (lambda: qcc.pack_int4(np.zeros(7, np.int8)), "multiple of 8"),
        (lambda: qcc.unpack_int4(B), "array of int32"),
        (lambda: qcc.matmul(A, B, a_zero_point=np.uint8([1, 2, 3])), "a_zero_point: shape"),
        (lambda: qcc.matmul(A, B, b_zero_point=0.5), "b_zero_point must be an integer"),
        (lambda: qcc.matmul(A, B, b_zero_point=999), "from -128 to 255"),
        (lambda: qcc.quantize(A * 1.0, 1.0, 300), "zero_point must be from -128 to 127"),
        (lambda: qcc.quantize(A * 1.0, 1.0, axis=7), "axis 7 is out of range"),
        (lambda: qcc.quantize(A, 1.0), "takes a float x"),
        (lambda: qcc.quantize(A * 1.0, np.ones(2)), "scale: shape"),
        (
            lambda: qcc.dequantize(A, np.ones((2, 3)), group_size=2, axis=1),
            r"scale: expected shape \(2, 2\)",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(qcc.Error, match=message):
        call()


def test_plain_arrays_count_zero_points_towards_overflow():
    full = np.full((1, 70000), 255, np.uint8)
    assert qcc.matmul(full, full.T, b_zero_point=255).item() == 0
    with pytest.raises(qcc.Error, match="overflow"):
        qcc.matmul(full * 0, full.T * 0, a_zero_point=255, b_zero_point=255)


def test_constant_zero_points_may_be_of_any_integer_type():
    program = qcc.compile(
        lambda a: qcc.matmul(a, B, a_zero_point=[200, 3], b_zero_point=[127, -3]), A
    )
    assert program(A).tolist() == [[75318, -4081], [-65985, 3076]]


def test_nothing_is_narrowed_on_the_way():
    assert qcc.quantize(np.array([0.75, 0.95, 1.35]), 0.1).tolist() == [8, 9, 14]
    assert qcc.dequantize(np.int8([1]), 1.0, np.array([2**32])).tolist() == [-(2**32)]
    assert qcc.dequantize(np.uint64([2**63 + 5]), 1.0, 1).tolist() == [2**63]
    assert qcc.quantize_rows(np.float32([[1e-44, -1e-44]]))[0].tolist() == [[0, 0]]
