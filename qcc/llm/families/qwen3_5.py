"""Qwen3.5, with and without experts. Most of its layers have the gated delta rule."""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

import qcc
from qcc.llm import layers
from qcc.llm.architecture import register_architecture
from qcc.llm.decoder import Decoder
from qcc.llm.families.transformer import Transformer
from qcc.llm.layers import Linear
from qcc.llm.rope import FULL
from qcc.llm.structure import Calls, Tags
from qcc.llm.tensors import Tensors
from qcc.support.errors import InvalidFile


@register_architecture("qwen3_5", "qwen3_5_text", gguf="qwen35")
class Qwen35(Transformer):
    folder_names: ClassVar = {
        "ssm.conv_kernel": "linear_conv_kernel_dim", "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads", "ssm.time_step_rank": "linear_num_value_heads",
        "ssm_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a", "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d", "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias", "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj", "nextn.eh_proj": "fc", "nextn.shared_head_norm": "norm",
        "nextn.enorm": "pre_fc_norm_embedding", "nextn.hnorm": "pre_fc_norm_hidden",
    }  # fmt: skip
    gguf_names: ClassVar = {"ffn_norm": "post_attention_norm", "ssm_qkv": "attn_qkv"}
    defaults: ClassVar = {"head_dim": 256, "partial_rotary_factor": 0.25}
    has_head_norms, has_partial_rope, folder_norm_offset = True, True, 1
    syntax: ClassVar = (
        Calls(
            "<tool_call>\n<function=$name>\n$arguments\n</function>\n</tool_call>",
            ("<tool_call>", "<function=", "<parameter="),
            notation=Tags("<parameter=$key>", "</parameter>"),
        ),
    )

    def decoder(self, tensors: Tensors) -> Decoder:
        own = w = tensors.layer(self.layers)
        if not self.is_gguf:
            own, w = replace(w, prefix="mtp."), replace(w, prefix="mtp.layers.0.")
        return self.with_draft_head(super().decoder(tensors), own, w)

    def blocks(self, w: Tensors) -> list[Any]:
        mixer = self.delta_net(w) if self.is_recurrent(w.number) else self.attention(w)
        return [mixer, self.feed_forward(w)]

    def is_recurrent(self, number: int) -> bool:
        if flags := self.settings.per_layer("attention.recurrent_layers", self.layers):
            return bool(flags[number])
        if kind := self.layer_type(number, FULL, "linear_attention"):
            return kind != FULL
        return bool((number + 1) % self.settings.size("full_attention_interval", 4))

    def window(self, number: int) -> None:
        """No layer has one."""

    def qkv(self, w: Tensors, queries: int, keys: int) -> list[Linear]:
        return super().qkv(w, 2 * queries, keys)

    def project(self, w: Tensors, size: int) -> layers.Project:
        """Each head of the queries' projection is followed by its gate."""
        both, rows = super().project(w, size), np.arange(2 * self.heads * size).reshape(-1, 2, size)
        return both._replace(
            q=both.q.rows(rows[:, 0].ravel()), gate=both.q.rows(rows[:, 1].ravel())
        )

    def delta_net(self, w: Tensors) -> layers.GatedDeltaNet:
        size, hidden = self.settings.size, self.hidden_size
        groups, heads, key_dim = map(
            size, ("ssm.group_count", "ssm.time_step_rank", "ssm.state_size")
        )
        value_dim = (
            size("ssm.inner_size") // heads if self.is_gguf else size("linear_value_head_dim")
        )
        if heads % groups:
            raise InvalidFile(f"{groups} key heads cannot serve {heads} heads")
        channels, values = 2 * groups * key_dim + heads * value_dim, heads * value_dim
        qkv, gate = self._pair(w, "attn_qkv_gate", ssm_qkv=channels, attn_gate=values)
        beta, alpha = self._pair(w, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
        rate = w.array("ssm_a", heads)
        # A folder has the heads that share a key side by side, and GGUF has them far apart.
        order = slice(None, None, -1 if self.is_gguf else 1)
        mixing = layers.Mixing(
            self.norm(w, "attn_norm"), qkv,
            layers.Convolution(w.array("ssm_conv1d", channels, size("ssm.conv_kernel")).T.copy()),
            gate, alpha._replace(bias=w.array("ssm_dt.bias", heads)),
            rate if self.is_gguf else -np.exp(rate),
            (groups, 1)[order], (groups, heads // groups)[order], key_dim, value_dim,
        )  # fmt: skip
        norm = layers.RmsNorm(w.array("ssm_norm", value_dim), self.eps)
        state = layers.State(w.number, mixing.shapes)
        return layers.GatedDeltaNet(mixing, beta, norm, w.linear("ssm_out", hidden, values), state)

    def _pair(self, w: Tensors, fused: str, **rows: int) -> list[Linear]:
        if w.has(fused):
            return w.linear(fused, sum(rows.values()), self.hidden_size).split(*rows.values())
        return [w.linear(name, count, self.hidden_size) for name, count in rows.items()]


class Gated(NamedTuple):
    mlp: layers.Mlp
    gate: Linear

    def __call__(self, x: Any) -> Any:
        return qcc.sigmoid(self.gate(x)) * self.mlp(x)


@register_architecture("qwen3_5_moe", "qwen3_5_moe_text", gguf="qwen35moe")
class Qwen35Moe(Qwen35):
    folder_names: ClassVar = {
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
    }

    def mlp(self, w: Tensors) -> Any:
        shared = self.gated(w, self.settings.size("expert_shared_feed_forward_length"), "_shexp")
        gate = w.linear("ffn_gate_inp_shexp", 1, self.hidden_size, is_rounded=False)
        return layers.Sum(self.experts(w), Gated(shared, gate))
