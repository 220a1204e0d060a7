"""A quantized layer, fused into one kernel: int8 matmul, dequantize, bias and GELU."""

import timeit

import numpy as np

import qcc

random = np.random.default_rng(0)
w = random.integers(-128, 128, (768, 3072), dtype=np.int8)
w_scale = random.uniform(2e-4, 4e-4, 3072).astype(np.float32)
bias = random.normal(size=3072).astype(np.float32)


def layer(x, x_scale):  # w, w_scale and bias are constants: copied and packed once
    y = (x @ w).astype("float32") * w_scale * x_scale[:, None] + bias
    return qcc.gelu(y, approximate="tanh").astype("float16")


def main():
    program = qcc.compile(layer, qcc.Spec(("m", 768), "int8"), qcc.Spec(("m",), "float32"))
    print(f"The graph, after fusion:\n\n{program.ir('fuse')}")
    print(f"Compiled once for {program.target}, on {program.threads} threads:")
    for m in (1, 16, 128):
        x = random.integers(-128, 128, (m, 768), dtype=np.int8)
        x_scale = np.full(m, 0.02, np.float32)
        expected = qcc.evaluate(layer, x, x_scale)
        np.testing.assert_allclose(program(x, x_scale), expected, rtol=1e-3, atol=1e-6)
        seconds = min(timeit.repeat(lambda a=(x, x_scale): program(*a), number=10, repeat=5)) / 10
        speed = 2e-9 * m * w.size / seconds
        print(f"  m = {m:3}: {1e6 * seconds:6.0f} us, {speed:4.0f} GOPS; agrees with NumPy")


if __name__ == "__main__":
    main()
