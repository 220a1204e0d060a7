"""Four uses of matmul in the tile language: the operator, a bias, hf32, and storing the result."""

import numpy as np

from qcc import tile as asc2

Location = asc2.TensorLocation


def operands(a_gm, b_gm):
    a = asc2.copy_in(a_gm, [0, 0], [64, 128], Location.L0A)
    return a, asc2.copy_in(b_gm, [0, 0], [128, 256], Location.L0B)


@asc2.jit
def with_operator(a_gm, b_gm, c_gm):
    a, b = operands(a_gm, b_gm)
    asc2.copy_out(a @ b, c_gm, [0, 0])


@asc2.jit
def with_bias(a_gm, b_gm, bias_gm, c_gm):
    bias = asc2.copy_in(bias_gm, [0], [256], Location.BT)
    asc2.copy_out(asc2.matmul(*operands(a_gm, b_gm), bias), c_gm, [0, 0])


@asc2.jit
def with_hf32(a_gm, b_gm, c_gm):
    asc2.copy_out(asc2.matmul(*operands(a_gm, b_gm), hf32=True), c_gm, [0, 0])


@asc2.jit
def stored_as_half(a_gm, b_gm, c_gm):
    a, b = operands(a_gm, b_gm)
    c = asc2.copy(a @ b, location=Location.UB)
    asc2.copy_out(c.to("float16"), c_gm, [0, 0])


def main():
    random = np.random.default_rng(0)
    a, b, bias = (random.normal(size=s).astype("float32") for s in ((64, 128), (128, 256), 256))
    exact = a.astype("float64") @ b
    for kernel, inputs, dtype, expected, bound in (
        (with_operator, (a, b), "float32", exact, 1e-4),
        (with_bias, (a, b, bias), "float32", exact + bias, 1e-4),
        (with_hf32, (a, b), "float32", exact, 0.03),
        (stored_as_half, (a, b), "float16", exact, 0.03),
    ):
        c = np.empty((64, 256), dtype)
        kernel[1](*inputs, c)
        error = abs(c - expected).max()
        print(f"{kernel.__name__:15} largest error {error:.1e}")
        assert error < bound


if __name__ == "__main__":
    main()
