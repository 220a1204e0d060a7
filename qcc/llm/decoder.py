"""The decoder, in the graph language. Every architecture is a `Config` and some weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import qcc
from qcc.frontend.builders import rotary
from qcc.frontend.builders.attention import AttentionOptions, attention
from qcc.frontend.builders.blocks.weights import Weight
from qcc.frontend.trace.functions import traced
from qcc.llm.config import Config, Rope
from qcc.symbolic.dtypes import BF16, F32

Weights = Mapping[str, Any]
_ACTIVATIONS = {
    "silu": qcc.silu,
    "gelu": qcc.gelu,
    "gelu_tanh": partial(qcc.gelu, approximate="tanh"),
}
LIKELIEST = 64


@dataclass(frozen=True)
class Options:
    precision: str
    for_gpu: bool
    """There a launch costs more than its arithmetic, and the host should not wait for anything."""


def step(
    config: Config, options: Options, weights: Weights,
    tokens: Any, cache: Sequence[Any], past: Any, last: Any,
) -> Any:  # fmt: skip
    """Appends tokens to the `past` ones in the cache, and returns logits for the `last` few. A GPU
    also returns the likeliest of those, and their tokens."""
    end, precision = past + tokens.shape[0], options.precision
    embed = _embedded_unchecked if options.for_gpu else _embedded
    x = embed(tokens, weights) * config.embedding_scale
    rope_tables = {
        rope: _rope_tables(rope, qcc.arange(past, end)) for rope in dict.fromkeys(config.ropes)
    }
    for w, kv_cache, rope, window in zip(
        weights["layers"], cache, config.ropes, config.windows, strict=True
    ):
        q = _project(x, w["project"], *rope_tables[rope], kv_cache, past, config, precision)
        x = _attend(x, q, kv_cache, end, window, w["attend"], config, options)
        x = _feed_forward(x, w["feed_forward"], config, precision)
    x = x[x.shape[0] - last :]
    logits = _linear(_norm(x, weights, "norm", config), weights, "head", precision)
    logits = qcc.tanh(logits / config.logit_cap) * config.logit_cap if config.logit_cap else logits
    if not options.for_gpu:
        return logits
    return logits, *qcc.top_k(logits, min(LIKELIEST, config.vocabulary))


@qcc.layer
def _project(
    x: Any, w: Weights, cos: Any, sin: Any, kv_cache: Any, past: Any, config: Config, precision: str
) -> Any:
    """Writes the keys and values to the cache, and returns the queries."""
    x, end, (keys, values) = _norm(x, w, "norm", config), past + x.shape[0], kv_cache
    q, k, v = (
        _linear(x, w, name, precision).reshape(x.shape[0], -1, config.head_dim).swapaxes(0, 1)
        for name in "qkv"
    )
    values[:, past:end] = _scaled(v, w, "v_scale")
    q = _scaled(traced(rotary.rope, _norm(q, w, "q_norm", config), cos, sin), w, "q_scale")
    k = _scaled(traced(rotary.rope, _norm(k, w, "k_norm", config), cos, sin), w, "k_scale")
    keys[:, past:end] = k
    return q.astype(keys.dtype) if w.get("has_narrow_queries") else q


@qcc.layer
def _attend(
    x: Any,
    q: Any,
    kv_cache: Any,
    end: Any,
    window: int | None,
    w: Weights,
    config: Config,
    options: Options,
) -> Any:
    # A GPU's product of block-scaled weights would round its rows in any case.
    is_rounded = options.for_gpu and options.precision == "fast" and isinstance(w["out"], Weight)
    how = AttentionOptions(True, window, config.score_scale, None, BF16 if is_rounded else F32)
    keys, values = (part[:, :end] for part in kv_cache)
    mixed = traced(lambda q, k, v: attention(q, k, v, None, how), q, keys, values)
    mixed = _scaled(mixed.swapaxes(0, 1), w, "result_scale")
    y = _linear(mixed.reshape(x.shape[0], -1), w, "out", options.precision)
    return x + _norm(y, w, "post_norm", config)


@qcc.layer
def _feed_forward(x: Any, w: Weights, config: Config, precision: str) -> Any:
    y = _norm(x, w, "norm", config)
    gate = _ACTIVATIONS[config.activation](_linear(y, w, "gate", precision))
    y = gate * _linear(y, w, "up", precision)
    return x + _norm(_linear(y, w, "down", precision), w, "post_norm", config)


def _embedded(tokens: Any, w: Weights) -> Any:
    x = qcc.take(w["embedding"], tokens, 0).astype("float32")
    if lora := w.get("embedding_lora"):
        return x + qcc.linear(qcc.take(lora["down"], tokens, 0), lora["up"])
    return x


def _embedded_unchecked(tokens: Any, w: Weights) -> Any:
    """Gives NaN for an id that is no token, since an error would make the host wait."""
    known = qcc.clip(tokens, 0, w["embedding"].shape[0] - 1)
    return qcc.where((known == tokens)[:, None], _embedded(known, w), np.nan)


def _linear(x: Any, w: Weights, name: str, precision: str) -> Any:
    bias, lora = w.get(f"{name}_bias"), w.get(f"{name}_lora")
    if lora is None:
        return qcc.linear(x, w[name], bias, precision=precision)
    update = qcc.linear(qcc.linear(x, lora["down"]), lora["up"], lora.get("up_bias"))
    y = _scaled(qcc.linear(x, w[name], precision=precision) + update, lora, "row_scale")
    return y if bias is None else y + bias


def _scaled(x: Any, w: Weights, name: str) -> Any:
    """Applies a scale of DoRA or of `kv_scales`, where there is one."""
    return x * w[name] if name in w else x


def _norm(x: Any, w: Weights, name: str, config: Config) -> Any:
    """Applies a norm, in the architectures that have this one."""
    return qcc.rms_norm(x, w[name], eps=config.eps) if name in w else x


def _rope_tables(rope: Rope, positions: Any) -> tuple[Any, Any]:
    angles = positions.astype("float32")[:, None] * np.array(rope.frequencies, "float32")
    return qcc.cos(angles) * rope.gain, qcc.sin(angles) * rope.gain
