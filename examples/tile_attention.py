"""Causal attention with grouped heads as a tile kernel, by FlashAttention's online softmax.

`qcc/library/attention.py` is the same algorithm with every option of `qcc.attention`.
"""

import numpy as np

import qcc
from qcc import tile

QUERIES, KEYS = 32, 64


@tile.jit
def attention(q, k, v, out):
    """The shapes are (heads, length, head_dim). The last query is aligned with the last key."""
    row, head = tile.block_idx(0) * QUERIES, tile.block_idx(1)
    kv_head, head_dim = head // (q.shape[0] // k.shape[0]), q.shape[2]
    position = k.shape[1] - q.shape[1] + row
    queries = tile.copy_in(q, [head, row, 0], [QUERIES, head_dim]) * head_dim**-0.5
    row_max = tile.full([QUERIES, 1], np.finfo("float32").min, "float32")
    row_sum, acc = tile.zeros([QUERIES, 1], "float32"), tile.zeros([QUERIES, head_dim], "float32")
    for key in tile.range(0, tile.minimum(position + QUERIES, k.shape[1]), KEYS):
        scores = tile.dot(queries, tile.copy_in(k, [kv_head, key, 0], [KEYS, head_dim]).T)
        with tile.when(key + KEYS > position):  # only blocks on the diagonal need a mask
            is_seen = key + tile.arange(KEYS) <= position + tile.arange(QUERIES)[:, None]
            scores = tile.where(is_seen, scores, -np.inf)
        new_max = tile.maximum(row_max, scores.max(axis=1, keepdims=True))
        rescale, weights = tile.exp(row_max - new_max), tile.exp(scores - new_max)
        row_max, row_sum = new_max, row_sum * rescale + weights.sum(axis=1, keepdims=True)
        acc = tile.dot(weights, tile.copy_in(v, [kv_head, key, 0], [KEYS, head_dim]), acc * rescale)
    tile.copy_out(acc / row_sum, out, [head, row, 0])


def grid(heads, queries):
    return tile.ceildiv(queries, QUERIES), heads


def inputs(heads, kv_heads, queries, keys, head_dim):
    random = np.random.default_rng(0)
    q = random.standard_normal((heads, queries, head_dim), np.float32)
    return q, *random.standard_normal((2, kv_heads, keys, head_dim)).astype(np.float16)


def main():
    q, k, v = inputs(heads=8, kv_heads=2, queries=100, keys=300, head_dim=64)
    out = np.empty_like(q)
    attention[grid(8, 100)](q, k, v, out)
    np.testing.assert_allclose(out, qcc.attention(q, k, v, causal=True), atol=1e-5)
    print("The kernel agrees with qcc.attention.")


if __name__ == "__main__":
    main()
