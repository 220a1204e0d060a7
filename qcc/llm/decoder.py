"""The decoder, in the graph language. Every architecture is a `Config` and some weights."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import qcc
from qcc.frontend.builders import rotary
from qcc.frontend.trace.functions import traced
from qcc.llm.config import Config, Rope

Weights = Mapping[str, Any]
_ACTIVATIONS = {
    "silu": qcc.silu,
    "gelu": qcc.gelu,
    "gelu_tanh": partial(qcc.gelu, approximate="tanh"),
}


def step(
    config: Config, precision: str, weights: Weights,
    tokens: Any, cache: Sequence[Any], past: Any, last: Any,
) -> Any:  # fmt: skip
    """Appends tokens to the `past` ones in the cache, and returns logits for the `last` few."""
    end = past + tokens.shape[0]
    x = _embedded(tokens, weights) * config.embedding_scale
    rope_tables = {
        rope: _rope_tables(rope, qcc.arange(past, end)) for rope in dict.fromkeys(config.ropes)
    }
    for w, kv_cache, rope, window in zip(
        weights["layers"], cache, config.ropes, config.windows, strict=True
    ):
        cos, sin = rope_tables[rope]
        q, new_kv = _project(x, w["project"], cos, sin, config, precision, kv_cache.dtype)
        kv_cache[:, :, past:end] = new_kv
        x = _attend(x, q, kv_cache, end, window, w["attend"], config, precision)
        x = _feed_forward(x, w["feed_forward"], config, precision)
    x = x[x.shape[0] - last :]
    logits = _linear(_norm(x, weights, "norm", config), weights, "head", precision)
    return qcc.tanh(logits / config.logit_cap) * config.logit_cap if config.logit_cap else logits


@qcc.layer
def _project(
    x: Any, w: Weights, cos: Any, sin: Any, config: Config, precision: str, dtype: Any
) -> Any:
    """Returns the queries, and the keys and values as the cache holds them."""
    x = _norm(x, w, "norm", config)
    q, k, v = (
        _linear(x, w, name, precision).reshape(x.shape[0], -1, config.head_dim) for name in "qkv"
    )
    q = traced(rotary.rope, _norm(q, w, "q_norm", config), cos[:, None], sin[:, None])
    k = traced(rotary.rope, _norm(k, w, "k_norm", config), cos[:, None], sin[:, None])
    q, k, v = _scaled(q, w, "q_scale"), _scaled(k, w, "k_scale"), _scaled(v, w, "v_scale")
    return q.swapaxes(0, 1), qcc.concat([k[None], v[None]]).swapaxes(1, 2).astype(dtype)


@qcc.layer
def _attend(
    x: Any,
    q: Any,
    kv_cache: Any,
    end: Any,
    window: int | None,
    w: Weights,
    config: Config,
    precision: str,
) -> Any:
    keys, values = kv_cache[:, :, :end]
    mixed = qcc.attention(q, keys, values, causal=True, window=window, scale=config.score_scale)
    mixed = _scaled(mixed.swapaxes(0, 1), w, "result_scale")
    y = _linear(mixed.reshape(x.shape[0], -1), w, "out", precision)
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
