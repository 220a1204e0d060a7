"""The operators' formulas in plain NumPy, and random arguments from their whole tables."""

import math

import ml_dtypes
import numpy as np

from tests.support.data import BF16, I4, assert_same_bits, codes, gelu_tanh, integers, product
from tests.support.graphs import pick

F32 = np.float32


def words_of(values):
    nibbles = (values.astype(np.int64) & 15).reshape(*values.shape[:-1], values.shape[-1] // 8, 8)
    return (nibbles << np.arange(0, 32, 4)).sum(-1).astype(np.uint32).view(np.int32)


def stored(random, shape, transposed=False):
    """A matrix, and what an operator is given for it."""
    values = codes(random, shape, pick(random, ["int8", "uint8", I4, I4]))
    given = np.ascontiguousarray(values.mT) if transposed else values
    as_words = values.dtype == I4 and given.shape[-1] % 8 == 0 and random.random() < 0.7
    return values.astype(np.int64), words_of(given) if as_words else given


def _shapes(random):
    m, k, n = (
        pick(random, [int(random.integers(1, 50)), 8 * int(random.integers(1, 6))]) for _ in "mkn"
    )
    left, right = pick(
        random, [((), ()), ((), ()), ((2,), ()), ((2,), (2,)), ((), (3,)), ((2, 1, 1, 1), (2, 1))]
    )
    return (*left, m, k), (*right, k, n)


def _scales(random, shape):
    return random.uniform(1e-3, 1e-2, shape).astype(pick(random, [F32, F32, BF16]))


def _bias(random, acc, kinds):
    shape = pick(random, [acc.shape[-1:], (acc.shape[0], 1, acc.shape[-1])][: 1 + (acc.ndim == 3)])
    kind = pick(random, kinds)
    if kind is None:
        return None, acc, F32(-0.0)
    if kind == "int32":
        bias = integers(random, shape, "int32") >> pick(random, [0, 20])
        return bias, acc + bias, F32(-0.0)
    bias = random.normal(size=shape).astype(kind)
    return bias, acc, bias.astype(F32)


def _activated(y, activation):
    if activation == "gelu_erf":
        return 0.5 * y * (1 + np.vectorize(math.erf, otypes="d")(y.astype("f8") / math.sqrt(2)))
    return gelu_tanh(y) if activation else y


def quant_matmul(random):
    """The array arguments, the other arguments, and the result."""
    flips, dtype = (
        random.random(2) < 0.4,
        np.dtype(pick(random, ["f2", BF16, "f4", "i1", "i1", "i4"])),
    )
    (a, x1), (b, x2) = (stored(random, s, f) for s, f in zip(_shapes(random), flips, strict=True))
    floats = ["float32", "float16", BF16] * (dtype.kind != "i")
    bias, acc, late = _bias(random, product(a, b), [None, "int32", *floats])
    columns = pick(random, [1, b.shape[-1]])
    scale, own = _scales(random, columns), random.integers(-256, 256, columns)
    offset = (
        random.uniform(-300, 300, columns).astype(F32)
        if dtype == "i1" and random.random() < 0.5
        else None
    )
    packed, factor = random.random() < 0.5, scale.astype(F32)
    if packed:
        scale = (factor.view("u4").astype("i8") | (own & 511) << 37 | 1 << 46).astype(
            pick(random, ["u8", "i8"])
        )
        factor = (factor.view("u4") >> 13 << 13).view(F32)
    y = acc.astype(F32) * factor
    if dtype == "i1" and packed:
        y = np.clip(np.rint(y), -256, 255) + (
            own if offset is None else np.clip(np.rint(offset), -256, 255)
        )
    elif dtype == "i1":
        y = np.rint(y if offset is None else y + offset)
    result = acc if dtype == "i4" else np.clip(y, -128, 127) if dtype == "i1" else y + late
    arrays = {"x1": x1, "x2": x2, "scale": scale, "offset": offset, "bias": bias}
    return (
        arrays,
        {"transpose_x1": bool(flips[0]), "transpose_x2": bool(flips[1]), "out_dtype": dtype},
        result,
    )


def fused_quant_matmul(random):
    (a, x1), (b, x2) = (stored(random, shape) for shape in _shapes(random))
    bias, acc, late = _bias(random, product(a, b), [None, "int32", "float32", "float16", BF16])
    rows = _scales(random, pick(random, [a.shape[-2], a.shape[:-1]]))
    columns, activation = (
        _scales(random, pick(random, [1, b.shape[-1]])),
        pick(random, [None, "gelu_tanh", "gelu_erf"]),
    )
    y = acc.astype(F32) * columns.astype(F32) * rows.astype(F32)[..., None] + late
    arrays = {"x1": x1, "x2": x2, "x1_scale": rows, "x2_scale": columns, "bias": bias}
    options = {"activation": activation, "out_dtype": np.dtype(pick(random, ["f2", BF16, "f4"]))}
    return arrays, options, _activated(y, activation)


def grouped_quant_matmul(random):
    left, right = _shapes(random)
    size = pick(random, [16, 32, 32, 64, 128, int(random.integers(16, 70))])
    k = pick(random, [size * int(random.integers(1, 9)), int(random.integers(1, 6 * size))])
    (a, x1), (b, x2) = stored(random, (*left[:-1], k)), stored(random, (*right[:-2], k, right[-1]))
    groups = -(-k // size), b.shape[-1]
    # With powers of two the sum is exact, or nearly, in whatever order it is taken.
    scale, rows = (
        (2.0 ** random.integers(-10, -8, groups)).astype(F32),
        _scales(random, a.shape[-2]),
    )
    zero = pick(random, [None, codes(random, groups, I4), random.integers(0, 9, groups, np.uint8)])
    weights = b if zero is None else b - zero.astype(np.int64).repeat(size, 0)[:k]
    exact = a @ (weights * scale.astype("f8").repeat(size, 0)[:k])
    bias, _, late = _bias(random, exact, [None, "float32", "float16"])
    arrays = {
        "x1": x1,
        "x2": x2,
        "x1_scale": rows,
        "x2_scale": scale,
        "x2_zero_point": zero,
        "bias": bias,
    }
    y = exact.astype(F32) * rows.astype(F32)[..., None] + late
    return arrays, {"group_size": size, "out_dtype": np.dtype(F32)}, y


CASES = [quant_matmul, fused_quant_matmul, grouped_quant_matmul]


def assert_matches(actual, expected, options):
    """To the bit, unless there is an activation or a sum of groups that float32 cannot hold."""
    dtype = options["out_dtype"]
    with np.errstate(over="ignore"):
        rounded = expected.astype(dtype)
    if not options.get("activation") and "group_size" not in options:
        return assert_same_bits(actual, rounded, signed_zeros=False)
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    ulp = float(ml_dtypes.finfo(dtype).eps) if dtype.itemsize == 2 else 1e-6
    close = abs(actual.astype("f8") - expected) <= 1e-6 + ulp * abs(expected)
    assert np.all(close | (actual == rounded))
