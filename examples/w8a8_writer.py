"""Modular's W8A8 epilogue, as a plain graph. It needs no operator of its own."""

import numpy as np

import qcc


def w8a8(a, b, a_scale, b_scale, bias):
    """`b` is stored (n, k). The bias has the result's dtype, so the result is rounded twice."""
    scaled = (a @ b.T).astype("float32") * a_scale[:, None] * b_scale
    return scaled.astype(bias.dtype) + bias


def main():
    random = np.random.default_rng(0)
    a, b = (random.integers(-128, 128, (rows, 200), dtype=np.int8) for rows in (37, 75))
    a_scale, b_scale = (random.uniform(1e-3, 1e-2, size).astype(np.float32) for size in (37, 75))
    inputs = a, b, a_scale, b_scale, random.normal(size=75).astype("bfloat16")
    program = qcc.compile(w8a8, *inputs)
    assert np.array_equal(program(*inputs), qcc.evaluate(w8a8, *inputs))
    print(program.ir("fuse"))


if __name__ == "__main__":
    main()
