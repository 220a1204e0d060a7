"""IBM's Granite: dense, with experts, and with Mamba-2 in most layers."""

import math
from typing import Any, ClassVar

import numpy as np

from qcc.llm import layers
from qcc.llm.architecture import register_architecture
from qcc.llm.decoder import Decoder
from qcc.llm.families.transformer import Transformer
from qcc.llm.rope import FULL, Rope
from qcc.llm.settings import FileSettings
from qcc.llm.structure import Calls
from qcc.llm.tensors import Tensors
from qcc.support.errors import InvalidFile

_EXPERTS, _SHARED = "block_sparse_moe", "expert_shared_feed_forward_length"


@register_architecture("granite", "granitemoe", "granitemoeshared", gguf=("granite", "granitemoe"))
class Granite(Transformer):
    folder_names: ClassVar = {
        "embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier",
        "attention.scale": "attention_multiplier", "logit_scale": "logits_scaling",
        _SHARED: "shared_intermediate_size",
        "ffn_gate_inp": (f"{_EXPERTS}.router.layer", f"{_EXPERTS}.router"),
        "ffn_gate_up_exps": (f"{_EXPERTS}.input_linear", f"{_EXPERTS}.experts.gate_up_proj"),
        "ffn_down_exps": (f"{_EXPERTS}.output_linear", f"{_EXPERTS}.experts.down_proj"),
        "ffn_gate_up_shexp": "shared_mlp.input_linear",
        "ffn_down_shexp": "shared_mlp.output_linear",
    }  # fmt: skip
    defaults: ClassVar = {"max_position_embeddings": 2048, "attention_multiplier": 1.0}
    interleaves_in_gguf = True
    syntax: ClassVar = (
        Calls(
            "$object", ("<|tool_call|>",), "<|tool_call|>[", ", ", "]",
            variants=(Calls("$object", (), "<tool_call>[", ", ", "]"),),
        ),
    )  # fmt: skip

    def decoder(self, tensors: Tensors) -> Decoder:
        model = super().decoder(tensors)
        embedding = model.embedding._replace(scale=self.settings.number("embedding_scale", 0) or 1)
        scale = 1 / (self.settings.number("logit_scale", 0) or 1)
        return model._replace(embedding=embedding, head=model.head._replace(scale=scale))

    def residual(self, w: Tensors, block: str) -> layers.Residual:
        return layers.Residual(scale=self.settings.number("residual_scale", 0) or None)

    def window(self, number: int) -> None:
        """No layer has one."""

    def rope(self, number: int) -> Rope | None:
        """In GGUF, this is how a file says that it has no positions."""
        return super().rope(number) if self.settings.get("rope.scaling.finetuned", True) else None

    def mlp(self, w: Tensors) -> Any:
        if not (width := self.settings.count(_SHARED)):
            return super().mlp(w)
        if not self.expert_count:
            return self.gated(w, width, "" if self.is_gguf else "_shexp")
        return layers.Sum(self.experts(w), self.gated(w, width, "_shexp"))


@register_architecture("granitemoehybrid", gguf="granitehybrid")
class GraniteHybrid(Granite):
    folder_names: ClassVar = {
        "ssm.conv_kernel": "mamba_d_conv", "ssm.state_size": "mamba_d_state",
        "ssm.group_count": "mamba_n_groups", "ssm.time_step_rank": "mamba_n_heads",
        "ssm_in": "mamba.in_proj", "ssm_conv1d": "mamba.conv1d", "ssm_dt.bias": "mamba.dt_bias",
        "ssm_a": "mamba.A_log", "ssm_d": "mamba.D", "ssm_norm": "mamba.norm",
        "ssm_out": "mamba.out_proj",
    }  # fmt: skip

    def blocks(self, w: Tensors) -> list[Any]:
        self.layer_type(w.number, "mamba", "linear_attention", "attention", FULL)
        return [self.mamba(w) if w.has("ssm_in") else self.attention(w), self.feed_forward(w)]

    def kv_heads(self, number: int) -> int:
        """The converter writes zeros for layer types by transformers' newer names."""
        if not self.is_gguf:
            return super().kv_heads(number)
        return max(self.tensors.layer(number).shape("attn_k")[0] // self.head_dim(number), 1)

    def rope(self, number: int) -> Rope | None:
        kind = self.settings.only("position_embedding_type", "nope", "rope")
        return super().rope(number) if self.is_gguf or kind == "rope" else None

    def mamba(self, w: Tensors) -> layers.Mamba2:
        size, hidden = self.settings.size, self.hidden_size
        groups, heads, key_dim = map(
            size, ("ssm.group_count", "ssm.time_step_rank", "ssm.state_size")
        )
        inner = size("ssm.inner_size") if self.is_gguf else size("mamba_expand", 2) * hidden
        if heads % groups or inner % heads:
            raise InvalidFile(f"{inner} channels are not {heads} heads in {groups} groups")
        self.settings.only("hidden_act", "silu", "swish")
        channels = inner + 2 * groups * key_dim
        whole = w.linear("ssm_in", inner + channels + heads, hidden)
        gate, convolved, time_step = whole.split(inner, channels, heads)
        bias = w.array("ssm_dt.bias", heads) + (0 if time_step.bias is None else time_step.bias)
        filters = w.array("ssm_conv1d", channels, size("ssm.conv_kernel")).T.copy()
        rate = w.array("ssm_a", heads)
        mixing = layers.Mixing(
            self.norm(w, "attn_norm"), convolved,
            layers.Convolution(filters, w.bias("ssm_conv1d", channels)), gate,
            time_step._replace(bias=bias), rate if self.is_gguf else -np.exp(rate),
            (groups, 1), (groups, heads // groups), key_dim, inner // heads,
        )  # fmt: skip
        return layers.Mamba2(
            mixing, self._time_limits(), w.array("ssm_d", heads), self.norm(w, "ssm_norm", inner),
            w.linear("ssm_out", hidden, inner), self.residual(w, "attention"),
            layers.State(w.number, mixing.shapes),
        )  # fmt: skip

    def _time_limits(self) -> tuple[float, float]:
        """JSON has no infinity, so transformers writes an object in its place."""
        low, high = self.settings.per_layer("time_step_limit", 2) or (0, math.inf)
        is_endless = high in (math.inf, {"__float__": "Infinity"})
        ends = FileSettings({"low": low, "high": high})
        return ends.number("low"), math.inf if is_endless else ends.number("high")
