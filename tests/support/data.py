"""Inputs, and comparisons that see every bit."""

import math

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
I4 = np.dtype(ml_dtypes.int4)
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype("f2"), BF16, np.dtype("f4"), np.dtype("f8")]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS]


def integers(random, shape, dtype="int8"):
    """Uniform, but with a good share of the two extremes."""
    info = np.iinfo(dtype)
    values = random.integers(info.min, info.max, shape, dtype, endpoint=True)
    extremes = random.choice(np.array([info.min, info.max], dtype), shape)
    return np.where(random.random(shape) < 0.2, extremes, values)


def codes(random, shape, dtype):
    return (
        np.asarray(integers(random, shape) >> 4).astype(I4)
        if dtype == I4
        else integers(random, shape, dtype)
    )


def awkward(dtype, count=600, seed=0):
    """Special values, ties, powers of two and their neighbours, and random bits."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(count) < 0.5
    bits = random.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        near = [s * 2**p + d for p in range(65) for d in (-1, 0, 1) for s in (1, -1)]
        near += [
            s * (2**p + 2 ** (p - 8) + d) for p in range(8, 64) for d in (0, 1) for s in (1, -1)
        ]
        special = np.array([v for v in near if info.min <= v <= info.max], dtype)
    else:
        near = [0, 0.5, 1.5, 2.5, 127.5, 128, 255.5, 256, 65504, 65519.99, 65520, np.inf, np.nan]
        near += [2.0**p for p in (-149, -133, -126, -25, -24, -14, 15, 23, 31, 32, 52, 63, 64)]
        near += [1 + 2.0**-p + d for p in (8, 11, 24) for d in (0, 2**-40, -(2**-40))]
        with np.errstate(all="ignore"):
            special = np.array([*near, *random.normal(0, 100, 100)]).astype(dtype)
        special = np.concatenate([special, -special])
    return random.permutation(np.concatenate([special, bits])[:count])


def assert_same_bits(actual, expected, signed_zeros=True):
    """Any NaN matches any other."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    with np.errstate(all="ignore"):
        same = (actual.view(bits) == expected.view(bits)) | (
            (actual != actual) & (expected != expected)
        )
        same |= (actual == expected) & (not signed_zeros)
    assert same.all(), f"at {np.argwhere(~same)[:3]}: {actual[~same][:3]} != {expected[~same][:3]}"


def product(a, b):
    return (np.asarray(a, np.int64) @ np.asarray(b, np.int64)).astype(np.int32)


def gelu_tanh(x):
    x = np.asarray(x, np.float64)
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def assert_within_bound(actual, exact):
    assert np.all(np.abs(actual - exact) <= 1e-6 * np.maximum(1, np.abs(exact)))
