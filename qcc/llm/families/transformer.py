"""The usual transformer, with a method for each part that a family may change.

Such a method takes `w`, the tensors of one layer, whose `number` says which it is.
"""

from typing import Any, ClassVar

import numpy as np

from qcc.llm import layers, rope
from qcc.llm.architecture import Architecture
from qcc.llm.decoder import Decoder
from qcc.llm.layers import Linear
from qcc.llm.rope import FULL, SLIDING, Rope
from qcc.llm.settings import FileSettings
from qcc.llm.tensors import Tensors
from qcc.support.errors import InvalidFile


class Transformer(Architecture):
    folder_names: ClassVar = {
        "feed_forward_length": "intermediate_size", "attention.key_length": "head_dim",
        "attention.head_count": "num_attention_heads", "attention.sliding_window": "sliding_window",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "expert_count": ("num_local_experts", "num_experts"),
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "attn_norm": "input_layernorm", "attn_output": "self_attn.o_proj",
        **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
        **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
        "ffn_norm": "post_attention_layernorm", "ffn_gate_inp": "mlp.gate",
        **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
        **{f"ffn_{x}_exps": f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up")},
        "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
        "ffn_down_exps": ("mlp.experts.{}.down_proj", "mlp.experts.down_proj"),
    }  # fmt: skip
    defaults: ClassVar = {"rope_theta": 10000, "rms_norm_eps": 1e-6}
    usual_activation: ClassVar[str] = "silu"
    has_head_norms: ClassVar[bool] = False
    has_partial_rope: ClassVar[bool] = False
    interleaves_in_gguf: ClassVar[bool] = False
    """Whether the converter puts the two channels of each of RoPE's pairs side by side."""
    folder_norm_offset: ClassVar[int] = 0
    """What a folder's norms add to their weights."""

    def __init__(self, settings: FileSettings, is_gguf: bool):
        super().__init__(settings, is_gguf)
        self.heads = settings.size("attention.head_count")
        self.eps = settings.number("attention.layer_norm_rms_epsilon")
        known = dict.fromkeys([self.usual_activation, *layers.ACTIVATIONS])
        self.activation = layers.ACTIVATIONS[settings.only("hidden_act", *known)]
        self.expert_count = settings.count("expert_count")

    def decoder(self, tensors: Tensors) -> Decoder:
        self.tensors = tensors
        table = tensors.linear("token_embd", self.vocabulary, self.hidden_size)
        blocks = [block for n in range(self.layers) for block in self.blocks(tensors.layer(n))]
        head = layers.Head(self.norm(tensors, "output_norm"), tensors.head(table))
        return Decoder(layers.Embedding(table), blocks, head)

    def with_draft_head(self, model: Decoder, own: Tensors, w: Tensors) -> Decoder:
        """Adds DeepSeek's multi-token head, if the file has one. `w` has its layer's tensors, and
        `own` the others. Its embedding and its last matrix are copies of the model's."""
        if not own.has("nextn.eh_proj"):
            return model
        size, head = self.hidden_size, model.head
        norms = (self.norm(own, f"nextn.{name}") for name in ("enorm", "hnorm"))
        join = layers.Join(next(norms), next(norms), own.linear("nextn.eh_proj", size, 2 * size))
        if own.has("nextn.shared_head_norm"):
            head = head._replace(norm=self.norm(own, "nextn.shared_head_norm"))
        blocks = [self.attention(w), self.feed_forward(w)]
        return model._replace(draft=Decoder(model.embedding, blocks, head, join=join))

    def blocks(self, w: Tensors) -> list[Any]:
        return [self.attention(w), self.feed_forward(w)]

    def norm(self, w: Tensors, name: str, size: int | None = None) -> Any:
        weight = w.array(name, size or self.hidden_size)
        return layers.RmsNorm(weight + (0 if self.is_gguf else self.folder_norm_offset), self.eps)

    def residual(self, w: Tensors, block: str) -> layers.Residual:
        """`block` is "attention" or "ffw"."""
        return layers.Residual()

    def layer_type(self, number: int, *known: str) -> str | None:
        """Returns a layer's entry in a folder's `layer_types`, if it has that list."""
        if self.settings.get("layer_types") is None:
            return None
        return self.settings.of_layer("layer_types", number).only("layer_types", *known)

    # Attention

    def attention(self, w: Tensors) -> Any:
        n, size = w.number, self.head_dim(w.number)
        if self.heads % self.kv_heads(n):
            raise InvalidFile(f"{self.kv_heads(n)} key heads cannot serve {self.heads} heads")
        out = w.linear("attn_output", self.hidden_size, self.heads * size)
        attend = layers.Attend(out, self.score_scale(size), self.residual(w, "attention"))
        cache = layers.KvCache(n, self.kv_heads(n), size, self.window(n))
        return layers.Attention(self.project(w, size), attend, cache, self.rope(n))

    def project(self, w: Tensors, size: int) -> layers.Project:
        q, k, v = self.qkv(w, self.heads * size, self.kv_heads(w.number) * size)
        if self.is_gguf and self.interleaves_in_gguf:
            q, k = (_in_halves(layer, size) for layer in (q, k))
        norms = (self.norm(w, f"attn_{x}_norm", size) for x in "qk" * self.has_head_norms)
        return layers.Project(self.norm(w, "attn_norm"), q, k, v, size, *norms)

    def qkv(self, w: Tensors, queries: int, keys: int) -> list[Linear]:
        sizes = queries, keys, keys
        if w.has("attn_qkv"):
            return w.linear("attn_qkv", sum(sizes), self.hidden_size).split(*sizes)
        return [
            w.linear(f"attn_{x}", n, self.hidden_size) for x, n in zip("qkv", sizes, strict=True)
        ]

    def head_dim(self, number: int) -> int:
        size = self.settings.head_dim("attention.key_length", self.hidden_size // self.heads)
        for key in "value_length", "key_length_swa", "value_length_swa":
            self.settings.only(f"attention.{key}", size)
        return size

    def kv_heads(self, number: int) -> int:
        key = "attention.head_count_kv"
        return self.settings.of_layer(key, number).size(key, self.heads)

    def score_scale(self, head_dim: int) -> float:
        return self.settings.number("attention.scale", 0) or head_dim**-0.5

    def window(self, number: int) -> int | None:
        key = "attention.sliding_window"
        return self.settings.window(key) if self.settings.get(key) and self.slides(number) else None

    def slides(self, number: int, period: int | None = None) -> bool:
        """A file has an entry for each layer, or else says how often one sees the whole context."""
        key = "attention.sliding_window_pattern"
        if flags := self.settings.per_layer(key, self.layers):
            return bool(flags[number])
        if kind := self.layer_type(number, FULL, SLIDING):
            return kind == SLIDING
        return bool((number + 1) % self.settings.size(key, period or self.layers + 1))

    def rope(self, number: int) -> Rope | None:
        parameters, size = self.rope_parameters(), self.head_dim(number)
        if self.has_partial_rope:
            share = FileSettings(parameters).positive("partial_rotary_factor", 1)
            size = min(self.settings.head_dim("rope.dimension_count", int(size * share)), size)
            parameters["partial_rotary_factor"] = 1
        self.settings.only("rope.dimension_count", size)
        has_divisors = self.tensors.has("rope_freqs")
        divisors = self.tensors.array("rope_freqs", size // 2) if has_divisors else None
        return self.rope_of(size, parameters, divisors)

    def rope_of(self, channels: int, parameters: dict[str, Any], divisors: Any) -> Rope:
        return rope.rope(channels, parameters, divisors)

    def rope_parameters(self) -> dict[str, Any]:
        return (rope.gguf_parameters if self.is_gguf else rope.folder_parameters)(self.settings)

    # Feed-forward blocks

    def feed_forward(self, w: Tensors) -> layers.FeedForward:
        return layers.FeedForward(self.norm(w, "ffn_norm"), self.mlp(w), self.residual(w, "ffw"))

    def mlp(self, w: Tensors) -> Any:
        return self.experts(w) if self.expert_count else self.gated(w, self.width(w.number))

    def width(self, number: int) -> int:
        return self.settings.of_layer("feed_forward_length", number).size("feed_forward_length")

    def gated(self, w: Tensors, width: int, kind: str = "", *stack: int) -> Any:
        """`kind` ends its tensors' names: "_exps" for a stack, or "_shexp" for a shared expert."""
        size, fused = self.hidden_size, f"ffn_gate_up{kind}"
        if w.has(fused):
            gate, up = w.linear(fused, *stack, 2 * width, size).split(width, width)
        else:
            gate, up = (w.linear(f"ffn_{x}{kind}", *stack, width, size) for x in ("gate", "up"))
        down = w.linear(f"ffn_down{kind}", *stack, size, width)
        return layers.Mlp(gate, up, down, self.activation)

    def experts(self, w: Tensors) -> layers.Experts:
        key = "expert_feed_forward_length"
        width = self.settings.size(key if self.settings.get(key) else "feed_forward_length")
        return layers.Experts(self.router(w), self.gated(w, width, "_exps", self.expert_count))

    def router(self, w: Tensors) -> layers.Router:
        linear = w.linear("ffn_gate_inp", self.expert_count, self.hidden_size, is_rounded=False)
        return layers.Router(
            linear, self.settings.size("expert_used_count", most=self.expert_count)
        )


def _in_halves(layer: Linear, head_dim: int) -> Linear:
    rows = np.arange(layer.weight.shape[0]).reshape(-1, head_dim // 2, 2)
    return layer.rows(rows.swapaxes(1, 2).ravel())
