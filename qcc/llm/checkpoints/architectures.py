"""Reads the `config.json` of each architecture, as transformers 4 and 5 write it."""

from typing import Any

from qcc.llm.checkpoints.checkpoint import Names
from qcc.llm.config import (
    LONGEST_CONTEXT,
    MOST_LAYERS,
    Config,
    FileSettings,
    Rope,
    context_limit,
    rope,
)
from qcc.support.errors import InvalidFile

_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma3_text": {
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "rope_theta": 1e6,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "max_position_embeddings": 131072, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "head_dim": 256,
    },
}  # fmt: skip
"""What transformers assumes for a setting that a file leaves out."""
_ACTIVATIONS = {
    "silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}  # fmt: skip
_FULL, _SLIDING = "full_attention", "sliding_attention"
_TRAINED = "original_max_position_embeddings"


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the text model's settings, with its architecture's defaults."""
    kind = FileSettings({"model_type": "", **settings}).only("model_type", *_DEFAULTS, "gemma3")
    if kind == "gemma3":
        kind, settings = "gemma3_text", FileSettings(settings).table("text_config")
    return {
        "rope_theta": 10000,
        "rms_norm_eps": 1e-6,
        **_DEFAULTS[kind],
        **settings,
        "model_type": kind,
    }


def config(settings: dict[str, Any]) -> Config:
    given, is_gemma = FileSettings(settings), settings["model_type"] == "gemma3_text"
    hidden_size, heads = given.size("hidden_size"), given.size("num_attention_heads")
    head_dim, kinds = given.head_dim("head_dim", hidden_size // heads), _layer_kinds(given)
    given.only("attn_logit_softcapping", None)
    given.only("use_bidirectional_attention", False)
    given.only("is_causal", True)
    given.only("per_layer_config", {})
    declared = given.size("max_position_embeddings", most=LONGEST_CONTEXT)
    ropes = {kind: _rope(given, head_dim, kind, declared) for kind in set(kinds)}
    return Config(
        vocabulary=given.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=given.size("intermediate_size"),
        heads=heads,
        kv_heads=given.size("num_key_value_heads", heads),
        head_dim=head_dim,
        context=context_limit(declared, ropes.values()),
        eps=given.number("rms_norm_eps"),
        score_scale=(given.positive("query_pre_attn_scalar") if is_gemma else head_dim) ** -0.5,
        ropes=tuple(ropes[kind] for kind in kinds),
        windows=tuple(given.window("sliding_window") if k == _SLIDING else None for k in kinds),
        activation=_ACTIVATIONS[
            given.only("hidden_activation" if is_gemma else "hidden_act", *_ACTIVATIONS)
        ],
        embedding_scale=hidden_size**0.5 if is_gemma else 1.0,
        logit_cap=given.number("final_logit_softcapping", 0) or None if is_gemma else None,
    )


def _layer_kinds(given: FileSettings) -> list[str]:
    kind, layers = given.get("model_type"), range(given.size("num_hidden_layers", most=MOST_LAYERS))
    has_window = given.get("sliding_window") and (
        not kind.startswith("qwen") or given.get("use_sliding_window")
    )
    if kind == "llama" or not has_window:
        return [_FULL for _ in layers]
    if (listed := given.get("layer_types")) is not None:
        if not isinstance(listed, list) or len(listed) != len(layers):
            raise InvalidFile(f"layer_types must list {len(layers)} layers")
        return [
            FileSettings({"layer_types": item}).only("layer_types", _FULL, _SLIDING)
            for item in listed
        ]
    if kind == "gemma3_text":
        period = given.size("sliding_window_pattern", 6)
        return [_SLIDING if (n + 1) % period else _FULL for n in layers]
    first = 0 if kind == "mistral" else given.number("max_window_layers")
    return [_SLIDING if n >= first else _FULL for n in layers]


def _rope(given: FileSettings, head_dim: int, kind: str, declared: int) -> Rope:
    is_local = kind == _SLIDING and given.get("model_type") == "gemma3_text"
    modern = given.table("rope_parameters")
    parameters = {
        "rope_theta": given.get("rope_local_base_freq", 10000)
        if is_local
        else given.get("rope_theta"),
        "partial_rotary_factor": given.get("partial_rotary_factor"),
        **(FileSettings(modern).table(kind) if modern.keys() & {_FULL, _SLIDING} else modern),
    }
    if not is_local and (scaling := given.table("rope_scaling")):
        parameters |= {"rope_type": scaling.get("type"), **scaling}
    # As in transformers, a length outside the parameters comes first, and implies a missing factor.
    trained = given.size(_TRAINED, parameters.get(_TRAINED) or declared, LONGEST_CONTEXT)
    if parameters.get("factor") is None and trained != declared:
        parameters["factor"] = declared / trained
    return rope(head_dim, parameters | {_TRAINED: trained})


def layer_names(kind: str) -> Names:
    project = {"norm": "input_layernorm", **{role: f"self_attn.{role}_proj" for role in "qkv"}}
    attend = {"out": "self_attn.o_proj"}
    feed_forward = {"norm": "post_attention_layernorm"}
    feed_forward |= {role: f"mlp.{role}_proj" for role in ("gate", "up", "down")}
    if kind in ("qwen3", "gemma3_text"):
        project |= {role: f"self_attn.{role}" for role in ("q_norm", "k_norm")}
    if kind == "gemma3_text":
        attend["post_norm"] = "post_attention_layernorm"
        feed_forward |= {
            "norm": "pre_feedforward_layernorm",
            "post_norm": "post_feedforward_layernorm",
        }
    return {"project": project, "attend": attend, "feed_forward": feed_forward}
