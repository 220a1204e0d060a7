"""An int8 GEMM that loops over K, with a dequantize and GELU epilogue, written by hand."""

import numpy as np

import qcc
from qcc import tile

Location = tile.TensorLocation
ROWS, COLUMNS, DEPTH = 128, 256, 256


@tile.jit
def gemm(x, w, x_scale, w_scale, bias, out):
    across = tile.ceildiv(w.shape[1], COLUMNS)
    row, column = tile.block_idx() // across * ROWS, tile.block_idx() % across * COLUMNS
    acc = tile.zeros_acc([ROWS, COLUMNS], "int32")
    for k in tile.range(0, x.shape[1], DEPTH):
        a = tile.copy_in(x, [row, k], [ROWS, DEPTH], Location.L0A)
        b = tile.copy_in(w, [k, column], [DEPTH, COLUMNS], Location.L0B)
        tile.matmul_acc(acc, a, b)
    y = tile.copy(acc, location=Location.UB).to("float32")
    y = (
        y
        * tile.copy_in(w_scale, [column], [COLUMNS])
        * tile.copy_in(x_scale, [row], [ROWS])[:, None]
    )
    y = tile.gelu(y + tile.copy_in(bias, [column], [COLUMNS]), approximate="tanh")
    tile.copy_out(y, out, [row, column])


def graph(x, w, x_scale, w_scale, bias):
    """The same layer, with the schedule left to the compiler."""
    y = (x @ w).astype("float32") * w_scale * x_scale[:, None] + bias
    return qcc.gelu(y, approximate="tanh")


def blocks(m, n):
    return tile.ceildiv(m, ROWS) * tile.ceildiv(n, COLUMNS)


def inputs(m, k, n):
    random = np.random.default_rng(0)
    x, w = (random.integers(-128, 128, shape, np.int8) for shape in ((m, k), (k, n)))
    return x, w, *(random.uniform(1e-3, 4e-3, size).astype("float32") for size in (m, n, n))


def main():
    arrays, out = inputs(200, 700, 300), np.empty((200, 300), "float32")
    gemm[blocks(200, 300)](*arrays, out)
    assert np.array_equal(out, qcc.jit(graph)(*arrays))
    print(gemm.programs[0].ir())
    print("The kernel and the graph agree in every bit.")


if __name__ == "__main__":
    main()
