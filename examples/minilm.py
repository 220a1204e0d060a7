"""The first feed-forward layer of all-MiniLM-L6-v2, and real activations for it.

The model (Apache 2.0, by the Sentence Transformers project) is a 90 MB download from Hugging Face.
This needs the `examples` extra; `make example` installs it and runs the examples that use this.
"""

import math
import timeit

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = """A compiler turns a description of what to compute into instructions for how to compute it.
Quantized models keep their weights as small integers, which makes them lighter to store and faster
to multiply. The price is a little rounding error in every layer. The ferry left the harbour at
dawn, and by noon the passengers could see the island's white cliffs. Bread rises because yeast
turns sugar into gas. She tuned the violin twice before the concert began, then waited behind the
curtain while the hall slowly filled. Rain is expected tomorrow in the north, with clear skies
further south."""
HEADS = 12


def _activations(weights):
    """What the feed-forward layer sees for TEXT: the embeddings, after the first attention."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    ids = tokenizer.encode(TEXT).ids
    tables = {"word": ids, "position": slice(len(ids)), "token_type": 0}
    x = sum(weights[f"embeddings.{name}_embeddings.weight"][at] for name, at in tables.items())
    x, prefix = norm(x, "embeddings"), "encoder.layer.0.attention"
    q, k, v = (
        linear(x, f"{prefix}.self.{name}").reshape(len(ids), HEADS, -1).swapaxes(0, 1)
        for name in ("query", "key", "value")
    )
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    scores = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
    return norm(x + linear(mixed, f"{prefix}.output.dense"), f"{prefix}.output")


def feed_forward():
    """The activations (tokens, 384), the weights (1536, 384) and the bias."""
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    w, bias = (weights[f"encoder.layer.0.intermediate.dense.{n}"] for n in ("weight", "bias"))
    return _activations(weights), w, bias


def report(program, x, w, bias, weight_bytes):
    """Compare a program of x with `gelu(x @ w.T + bias)` in float32."""

    def in_numpy():  # NumPy has no erf, so it gets the cheaper tanh form
        y = x @ w.T + bias
        return 0.5 * y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))

    y = x.astype(np.float64) @ w.T + bias
    exact = 0.5 * y * (1 + np.vectorize(math.erf)(y / math.sqrt(2)))
    error = np.linalg.norm(program(x) - exact) / np.linalg.norm(exact)
    ours, theirs = (
        1e6 * min(timeit.repeat(f, number=20)) / 20 for f in (lambda: program(x), in_numpy)
    )
    print(f"{len(x)} tokens through a {w.shape[1]} x {w.shape[0]} layer, on {program.target}")
    print(f"error against float32: {error:.2%} (relative, in the 2-norm)")
    print(f"weights: {weight_bytes // 1024} KiB, from {w.nbytes // 1024} KiB in float32")
    print(f"qcc {ours:.0f} us, NumPy {theirs:.0f} us: {theirs / ours:.1f} times as fast")
