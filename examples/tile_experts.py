"""A mixture of experts as a tile kernel: each block of rows loads the number of its expert.

The tokens are sorted by expert, and each expert's are padded to whole blocks, as in MegaBlocks.
"""

import numpy as np

from qcc import tile

ROWS, COLUMNS = 16, 64


@tile.jit
def experts(x, up, down, tokens, block_experts, used_blocks, out):
    """Row r of `out` is token `tokens[r]` through its block's expert: `silu(x @ up) @ down`."""
    block, hidden_size = tile.block_idx(), x.shape[1]
    with tile.when(block < tile.load_index(used_blocks, [0])):
        expert = tile.load_index(block_experts, [block])
        rows = tile.take(x, tile.copy_in(tokens, [block * ROWS], [ROWS]))
        acc = tile.zeros([ROWS, hidden_size], "float32")
        for column in tile.range(0, up.shape[2], COLUMNS):
            hidden = tile.dot(rows, tile.copy_in(up, [expert, 0, column], [hidden_size, COLUMNS]))
            weights = tile.copy_in(down, [expert, column, 0], [COLUMNS, hidden_size])
            acc = tile.dot(tile.silu(hidden), weights, acc)
        tile.copy_out(acc, out, [block * ROWS, 0])


def mixture(kernel, x, up, down, picks, gates):
    """Returns the sum of each token's experts, `picks`, weighted by `gates`."""
    most_blocks = picks.size // ROWS + len(up)  # which does not depend on the routing
    tokens, block_experts = np.zeros(most_blocks * ROWS, np.int32), np.zeros(most_blocks, np.int32)
    places, used = np.empty_like(picks), 0
    for expert in range(len(up)):
        token, slot = np.nonzero(picks == expert)
        places[token, slot] = used * ROWS + np.arange(len(token))
        tokens[places[token, slot]] = token
        blocks = tile.ceildiv(len(token), ROWS)
        block_experts[used : used + blocks] = expert
        used += blocks
    out = np.empty((len(tokens), x.shape[1]), np.float32)
    kernel[most_blocks](x, up, down, tokens, block_experts, np.array([used]), out)
    return np.einsum("ts,tsh->th", gates, out[places])


def reference(x, up, down, picks, gates):
    hidden = np.einsum("th,tshi->tsi", x.astype(np.float64), up[picks])
    return np.einsum("ts,tsi,tsih->th", gates, hidden / (1 + np.exp(-hidden)), down[picks])


def inputs(tokens, count, top, hidden_size, intermediate_size):
    random = np.random.default_rng(0)
    x = random.standard_normal((tokens, hidden_size), np.float32)
    up = random.standard_normal((count, hidden_size, intermediate_size), np.float32) / 8
    down = random.standard_normal((count, intermediate_size, hidden_size), np.float32) / 8
    picks = random.random((tokens, count)).argsort(axis=1)[:, :top]
    return x, up, down, picks, random.dirichlet(np.ones(top), tokens)


def main():
    arrays = inputs(tokens=100, count=8, top=2, hidden_size=64, intermediate_size=160)
    np.testing.assert_allclose(mixture(experts, *arrays), reference(*arrays), atol=1e-5)
    print("The kernel agrees with NumPy.")


if __name__ == "__main__":
    main()
