"""Liquid's LFM2. Most of its layers have a short convolution in the place of attention."""

from typing import Any, ClassVar

from qcc.llm import layers
from qcc.llm.architecture import register_architecture
from qcc.llm.families.transformer import Transformer
from qcc.llm.rope import FULL
from qcc.llm.structure import Calls, Literals
from qcc.llm.tensors import Tensors


@register_architecture("lfm2", gguf="lfm2")
class Lfm2(Transformer):
    folder_names: ClassVar = {
        "attention.layer_norm_rms_epsilon": "norm_eps", "shortconv.l_cache": "conv_L_cache",
        "feed_forward_length": ("block_ff_dim", "intermediate_size"),
        "tie_word_embeddings": ("tie_embedding", "tie_word_embeddings"),
        "output_norm": "embedding_norm", "attn_norm": "operator_norm", "ffn_norm": "ffn_norm",
        "attn_output": "self_attn.out_proj",
        **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in "qk"},
        "ffn_gate": "feed_forward.w1", "ffn_up": "feed_forward.w3", "ffn_down": "feed_forward.w2",
        **{f"shortconv.{x}": f"conv.{x}" for x in ("in_proj", "conv", "out_proj")},
    }  # fmt: skip
    gguf_names: ClassVar = {"output_norm": ("token_embd_norm", "output_norm")}
    defaults: ClassVar = {
        "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3,
        "tie_word_embeddings": True, "block_auto_adjust_ff_dim": True, "num_key_value_heads": 8,
        "block_ffn_dim_multiplier": 1,
    }  # fmt: skip
    has_head_norms = True
    syntax: ClassVar = (
        Calls(
            "$name($arguments)", ("<|tool_call_start|>",), "<|tool_call_start|>[", ", ",
            "]<|tool_call_end|>", Literals(),
        ),
    )  # fmt: skip

    def blocks(self, w: Tensors) -> list[Any]:
        self.layer_type(w.number, "conv", FULL)
        mixer = self.convolution(w) if w.has("shortconv.conv") else self.attention(w)
        return [mixer, self.feed_forward(w)]

    def convolution(self, w: Tensors) -> layers.ShortConvolution:
        size, taps = self.hidden_size, self.settings.size("shortconv.l_cache")
        filters = w.array("shortconv.conv", size, taps).T.copy()
        convolution = layers.Convolution(filters, w.bias("shortconv.conv", size))
        in_gate, out_gate, value = w.linear("shortconv.in_proj", 3 * size, size).split(*[size] * 3)
        return layers.ShortConvolution(
            self.norm(w, "attn_norm"), in_gate, out_gate, value, convolution,
            w.linear("shortconv.out_proj", size, size),
            layers.State(w.number, (convolution.ring_shape,)),
        )  # fmt: skip

    def width(self, number: int) -> int:
        """A folder gives the width of an ungated block with as many weights."""
        width, settings = super().width(number), self.settings
        if not settings.get("block_auto_adjust_ff_dim"):
            return width
        if settings.get("block_ffn_dim_multiplier") is None:
            return 2 * width // 3
        width = int(settings.positive("block_ffn_dim_multiplier") * (2 * width // 3))
        return width + -width % settings.size("block_multiple_of", 256)
