"""Gemma 4's text models. The small ones share caches among layers, and give each layer an embedding
of its own. A large one has experts beside each dense block."""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

import qcc
from qcc.llm import layers
from qcc.llm.architecture import register_architecture
from qcc.llm.decoder import Decoder
from qcc.llm.families.gemma3 import Gemma3
from qcc.llm.layers import Chain, Linear, RmsNorm, Step
from qcc.llm.rope import Rope
from qcc.llm.settings import FileSettings
from qcc.llm.structure import Calls, Literals, Thinking
from qcc.llm.tensors import Tensors
from qcc.support.errors import InvalidFile


class LayerEmbeddings(NamedTuple):
    """Leaves each layer's own input in the step, indexed [token, layer, channel]."""

    table: layers.Embedding
    projection: Linear
    norm: RmsNorm

    def __call__(self, x: Any, step: Step) -> Any:
        shape = x.shape[0], -1, len(self.norm.weight)
        projected = self.norm((self.projection(x) * x.shape[1] ** -0.5).reshape(shape))
        step.shared["inputs"] = (projected + self.table(step.tokens).reshape(shape)) * 2**-0.5
        return x


class LayerEnd(NamedTuple):
    """Adds the layer's own input, if it has one, and scales the stream."""

    number: int
    mlp: tuple[Any, ...] | None
    scale: Any

    def __call__(self, x: Any, step: Step) -> Any:
        if self.mlp is None:
            return x * self.scale
        own = step.shared["inputs"][:, self.number]
        gate, out = self.mlp
        return _add_input(gate, out, self.scale, x, own)


@qcc.layer
def _add_input(gate: Any, out: Any, scale: Any, x: Any, own: Any) -> Any:
    return (x + out(gate(x) * own)) * scale


@register_architecture("gemma4", "gemma4_text", gguf="gemma4")
class Gemma4(Gemma3):
    folder_names: ClassVar = {
        "attention.shared_kv_layers": "num_kv_shared_layers", "expert_used_count": "top_k_experts",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "attention.key_length": "global_head_dim", "attention.key_length_swa": "head_dim",
        "per_layer_token_embd": "embed_tokens_per_layer", "layer_output_scale": "layer_scalar",
        "per_layer_model_proj": "per_layer_model_projection", "proj": "per_layer_projection",
        "per_layer_proj_norm": "per_layer_projection_norm", "inp_gate": "per_layer_input_gate",
        "post_norm": "post_per_layer_input_norm", "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in "12"},
        "ffn_gate_inp": "router.proj", "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_up_exps": "experts.gate_up_proj",
        **{f"ffn_{x}_exps": f"experts.{{}}.{x}_proj" for x in ("gate", "up")},
        "ffn_down_exps": ("experts.down_proj", "experts.{}.down_proj"),
    }  # fmt: skip
    defaults: ClassVar = {
        "vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512,
        "global_head_dim": 512, "hidden_size_per_layer_input": 256,
    }  # fmt: skip
    folder_norm_offset = 0
    syntax: ClassVar = (
        Calls(
            "<|tool_call>call:$name{$arguments}<tool_call|>", ("<|tool_call>",), separator="",
            notation=Literals(":", ",", quote='<|"|>', is_sorted=True),
        ),
        Thinking("<|channel>thought", "<channel|>"),
    )  # fmt: skip

    def decoder(self, tensors: Tensors) -> Decoder:
        self.settings.only("use_bidirectional_attention", False, "vision")
        self.own_size = size = self.settings.count("embedding_length_per_layer_input")
        self.first_sharing = self.layers - self.settings.count("attention.shared_kv_layers")
        model = super().decoder(tensors)
        if not size:
            return model
        table = tensors.linear("per_layer_token_embd", self.vocabulary, self.layers * size)
        projection = tensors.linear("per_layer_model_proj", self.layers * size, self.hidden_size)
        norm = self.norm(tensors, "per_layer_proj_norm", size)
        first = LayerEmbeddings(layers.Embedding(table, size**0.5), projection, norm)
        return model._replace(blocks=[first, *model.blocks])

    def blocks(self, w: Tensors) -> list[Any]:
        mlp, hidden = None, self.hidden_size
        if size := self.own_size:
            gate = Chain(w.linear("inp_gate", size, hidden), self.activation)
            mlp = gate, Chain(w.linear("proj", hidden, size), self.norm(w, "post_norm"))
        return [*super().blocks(w), LayerEnd(w.number, mlp, w.array("layer_output_scale", 1))]

    def attention(self, w: Tensors) -> Any:
        """A sharing layer reads the cache of the last of its kind that has one."""
        block, is_sliding = super().attention(w), self.slides(w.number)
        owners = [n for n in range(self.first_sharing) if self.slides(n) == is_sliding]
        if not owners:
            raise InvalidFile(f"layer {w.number} has no earlier layer whose cache it could share")
        return block._replace(cache=replace(block.cache, layer=min(w.number, owners[-1])))

    def project(self, w: Tensors, size: int) -> layers.Project:
        def projection(x: str, heads: int) -> Linear:
            return w.linear(f"attn_{x}", heads * size, self.hidden_size)

        norm, q_norm = self.norm(w, "attn_norm"), self.norm(w, "attn_q_norm", size)
        queries = layers.Project(norm, projection("q", self.heads), None, None, size, q_norm)
        if w.number >= self.first_sharing:
            for name in "attn_k", "attn_v", "attn_k_norm":
                w.skip(name)
            return queries
        has_values = self.slides(w.number) or w.has("attn_v")
        return queries._replace(
            k=projection("k", self.kv_heads(w.number)), k_norm=self.norm(w, "attn_k_norm", size),
            v=projection("v", self.kv_heads(w.number)) if has_values else None,
            v_norm=RmsNorm(None, self.eps),
        )  # fmt: skip

    def slides(self, number: int, period: int | None = None) -> bool:
        return super().slides(number) and number < self.layers - 1

    def _own(self, number: int) -> FileSettings:
        """Returns what a folder sets for one layer. Its keys may have leading zeros."""
        table = self.settings.table("per_layer_config")
        key = next((key for key in table if key.lstrip("0") == str(number).lstrip("0")), "")
        return FileSettings(FileSettings(table).table(key))

    def head_dim(self, number: int) -> int:
        is_usual = self.slides(number) or self.settings.get("per_layer_config") is not None
        usual = self.settings.size("attention.key_length" + "_swa" * is_usual)
        return self._own(number).head_dim("head_dim", usual)

    def kv_heads(self, number: int) -> int:
        is_own = self.settings.get("attention_k_eq_v") and not self.slides(number)
        usual = self.settings.count("num_global_key_value_heads") * bool(is_own)
        return self._own(number).size("num_key_value_heads", usual or super().kv_heads(number))

    def score_scale(self, head_dim: int) -> float:
        return 1.0

    def rope_of(self, channels: int, parameters: dict[str, Any], divisors: Any) -> Rope:
        """A proportional RoPE stops all but its fastest pairs. GGUF's has huge divisors."""
        if not self.is_gguf and parameters.get("rope_type", "proportional") == "proportional":
            given = FileSettings(parameters)
            turning = int(given.number("partial_rotary_factor", 0.25) * channels // 2)
            is_turning = np.arange(channels // 2) < turning
            divisors = np.where(is_turning, given.positive("factor", 1), np.inf)
            parameters = {"rope_theta": parameters["rope_theta"]}
        return super().rope_of(channels, parameters, divisors)

    def width(self, number: int) -> int:
        is_double = self.settings.get("use_double_wide_mlp") and number >= self.first_sharing
        return super().width(number) * (2 if is_double else 1)

    def feed_forward(self, w: Tensors) -> layers.FeedForward:
        norm, dense = self.norm(w, "ffn_norm"), self.gated(w, self.width(w.number))
        if not self.settings.get("enable_moe_block", self.is_gguf and self.expert_count):
            return layers.FeedForward(norm, dense, self.residual(w, "ffw"))
        experts = self.experts(w)._replace(norm=self.norm(w, "pre_ffw_norm_2"))
        first, second = (self.norm(w, f"post_ffw_norm_{n}") for n in "12")
        both = layers.Sum(Chain(Chain(norm, dense), first), Chain(experts, second))
        return layers.FeedForward(None, both, self.residual(w, "ffw"))

    def router(self, w: Tensors) -> layers.Router:
        gains = w.array("ffn_gate_inp.scale", self.hidden_size) * self.hidden_size**-0.5
        router, scale = super().router(w), w.array("ffn_down_exps.scale", self.expert_count)
        return router._replace(linear=Chain(RmsNorm(gains, self.eps), router.linear), scale=scale)
