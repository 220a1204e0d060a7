"""DeepSeek-V3, and those that share its form: latent attention, and experts in groups."""

from typing import Any, ClassVar

import numpy as np

from qcc.llm import layers, rope
from qcc.llm.architecture import register_architecture
from qcc.llm.decoder import Decoder
from qcc.llm.families.transformer import Transformer
from qcc.llm.layers import Chain, Linear, RmsNorm
from qcc.llm.settings import FileSettings
from qcc.llm.structure import Calls
from qcc.llm.tensors import Tensors
from qcc.support.errors import InvalidFile

_SOFTMAX, _SIGMOID = 1, 2
"""GGUF's numbers for the routers' functions."""
_LATENT_EPS = 1e-6

_CALLS, _CALL, _SEP, _END, _CALLS_END = (
    f"<\uff5ctool▁{name}\uff5c>"
    for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)


@register_architecture("deepseek_v3", gguf="deepseek2")
class DeepseekV3(Transformer):
    folder_names: ClassVar = {
        "attention.q_lora_rank": "q_lora_rank", "attention.kv_lora_rank": "kv_lora_rank",
        "attention.value_length_mla": "v_head_dim", "rope.dimension_count": "qk_rope_head_dim",
        "expert_count": "n_routed_experts", "expert_shared_count": "n_shared_experts",
        "expert_group_count": "n_group", "expert_group_used_count": "topk_group",
        "expert_weights_scale": "routed_scaling_factor", "expert_weights_norm": "norm_topk_prob",
        "leading_dense_block_count": "first_k_dense_replace",
        **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q_a", "q_b", "kv_b")},
        **{f"attn_{x}_a_norm": f"self_attn.{x}_a_layernorm" for x in ("q", "kv")},
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        **{f"nextn.{x}": x for x in ("eh_proj", "enorm", "hnorm")},
        "nextn.shared_head_norm": "shared_head.norm",
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in ("gate", "up", "down")},
    }  # fmt: skip
    gguf_names: ClassVar = {
        f"attention.{x}_length_mla": (f"attention.{x}_length_mla", f"attention.{x}_length")
        for x in ("key", "value")
    }
    defaults: ClassVar = {
        "max_position_embeddings": 4096, "norm_topk_prob": True, "routed_scaling_factor": 2.5,
        "n_shared_experts": 1, "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4,
    }  # fmt: skip
    syntax: ClassVar = (
        Calls(f"{_CALL}$name{_SEP}$arguments{_END}", (_CALL,), _CALLS, "", _CALLS_END),
        Calls(
            f"{_CALL}function{_SEP}$name\n```json\n$arguments\n```{_END}", (_CALL, "```json"),
            _CALLS, "\n", _CALLS_END,
        ),
    )  # fmt: skip

    def decoder(self, tensors: Tensors) -> Decoder:
        w = tensors.layer(self.layers)
        return self.with_draft_head(super().decoder(tensors), w, w)

    def attention(self, w: Tensors) -> layers.LatentAttention:
        size, hidden, heads = self.settings.size, self.hidden_size, self.heads
        rank, width = size("attention.kv_lora_rank"), size("attention.value_length_mla")
        rotated = self.settings.head_dim("rope.dimension_count", 64)
        plain = (
            size("attention.key_length_mla") - rotated if self.is_gguf else size("qk_nope_head_dim")
        )
        latent, key = w.linear("attn_kv_a_mqa", rank + rotated, hidden).split(rank, rotated)
        absorb, expand = self._by_head(w, rank, plain, width)
        project = layers.LatentProject(
            self.norm(w, "attn_norm"), self._queries(w, heads * (plain + rotated)),
            Chain(latent, RmsNorm(w.array("attn_kv_a_norm", rank), _LATENT_EPS)), key, absorb,
            bool(self.settings.get("rope_interleave", True)),
        )  # fmt: skip
        parameters = self.rope_parameters()
        scale = (plain + rotated) ** -0.5 * _yarn_gain(FileSettings(parameters)) ** 2
        attend = layers.LatentAttend(expand, w.linear("attn_output", hidden, heads * width), scale)
        cache = layers.KvCache(w.number, 1, rank + rotated, parts=1)
        return layers.LatentAttention(project, attend, cache, rope.rope(rotated, parameters))

    def _queries(self, w: Tensors, count: int) -> Any:
        if not (rank := self.settings.count("attention.q_lora_rank")):
            return w.linear("attn_q", count, self.hidden_size)
        norm = RmsNorm(w.array("attn_q_a_norm", rank), _LATENT_EPS)
        narrow = Chain(w.linear("attn_q_a", rank, self.hidden_size), norm)
        return Chain(narrow, w.linear("attn_q_b", count, rank))

    def _by_head(self, w: Tensors, rank: int, plain: int, width: int) -> tuple[Linear, Linear]:
        """Returns each head's matrix into the latent, and out of it."""
        if not w.has("attn_kv_b"):
            absorb = w.linear("attn_k_b", self.heads, rank, plain)
            return absorb, w.linear("attn_v_b", self.heads, width, rank)
        both = w.matrix("attn_kv_b", self.heads * (plain + width), rank)
        rows = np.arange(both.shape[0]).reshape(self.heads, -1)
        keys, values = (
            both.rows(own.ravel()).stacked(self.heads) for own in np.hsplit(rows, [plain])
        )
        return Linear(keys.transposed()), Linear(values)

    def rope_parameters(self) -> dict[str, Any]:
        """GGUF has a tenth of `mscale_all_dim`, and takes `mscale` to be the same."""
        parameters = super().rope_parameters()
        if self.is_gguf:
            strength = 10 * FileSettings(parameters).number("mscale_all_dim", 0)
            parameters |= dict.fromkeys(("mscale", "mscale_all_dim"), strength)
        return parameters

    def mlp(self, w: Tensors) -> Any:
        if w.number < self.settings.count("leading_dense_block_count") or not self.expert_count:
            return self.gated(w, self.width(w.number))
        experts, width = self.experts(w), self.settings.size("expert_feed_forward_length")
        shared = self.settings.count("expert_shared_count")
        return layers.Sum(experts, self.gated(w, shared * width, "_shexp")) if shared else experts

    def router(self, w: Tensors) -> layers.Router:
        settings, has_bias = self.settings, w.has("exp_probs_b.bias")
        usual = _SIGMOID if has_bias else _SOFTMAX
        is_sigmoid = settings.only("expert_gating_func", usual, _SOFTMAX, _SIGMOID) == _SIGMOID
        groups = settings.count("expert_group_count") or 1
        if self.expert_count % groups or (groups > 1 and not is_sigmoid):
            raise InvalidFile(f"its router cannot pick from {groups} groups of experts")
        kept = settings.size("expert_group_used_count", groups, groups) if groups > 1 else 1
        return super().router(w)._replace(
            is_normalized=bool(settings.get("expert_weights_norm")), is_sigmoid=is_sigmoid,
            scale=settings.number("expert_weights_scale", 0) or None, groups=(groups, kept),
            bias=w.array("exp_probs_b.bias", self.expert_count) if has_bias else None,
        )  # fmt: skip


def _yarn_gain(given: FileSettings) -> float:
    is_scaled = given.get("rope_type", given.get("type", "default")) != "default"
    strength = given.number("mscale_all_dim", 0) if is_scaled else 0
    return rope.yarn_gain(given.number("factor", 1), strength)
