"""Gemma 3's text model."""

from typing import ClassVar

from qcc.llm import layers, rope
from qcc.llm.architecture import register_architecture
from qcc.llm.decoder import Decoder
from qcc.llm.families.transformer import Transformer
from qcc.llm.rope import SLIDING, Rope
from qcc.llm.settings import FileSettings
from qcc.llm.tensors import Tensors

_LAYERS_OF_27B = 62
"""That model scales its scores by another width, which its GGUF files do not record."""


@register_architecture("gemma3", "gemma3_text", gguf="gemma3")
class Gemma3(Transformer):
    folder_names: ClassVar = {
        "hidden_act": "hidden_activation", "rope.freq_base_swa": "rope_local_base_freq",
        "attention.sliding_window_pattern": "sliding_window_pattern",
        "post_attention_norm": "post_attention_layernorm", "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }  # fmt: skip
    defaults: ClassVar = {
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "rope_theta": 1e6,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "max_position_embeddings": 131072, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "tie_word_embeddings": True, "head_dim": 256,
    }  # fmt: skip
    has_head_norms, folder_norm_offset, usual_activation = True, 1, "gelu_pytorch_tanh"

    def decoder(self, tensors: Tensors) -> Decoder:
        model = super().decoder(tensors)
        cap = self.settings.number("final_logit_softcapping", 0) or None
        scaled = model.embedding._replace(scale=self.hidden_size**0.5)
        return model._replace(embedding=scaled, head=model.head._replace(cap=cap))

    def residual(self, w: Tensors, block: str) -> layers.Residual:
        return layers.Residual(self.norm(w, f"post_{block}_norm"))

    def score_scale(self, head_dim: int) -> float:
        if not self.is_gguf:
            return self.settings.positive("query_pre_attn_scalar") ** -0.5
        is_27b = self.layers == _LAYERS_OF_27B
        return super().score_scale(self.hidden_size // self.heads if is_27b else head_dim)

    def slides(self, number: int, period: int | None = None) -> bool:
        return super().slides(number, 6)

    def rope(self, number: int) -> Rope | None:
        """A layer with a window has a RoPE of its own, which no scaling of the others' affects."""
        if not self.window(number):
            return super().rope(number)
        self.settings.only("rope.dimension_count_swa", self.head_dim(number))
        parameters = {"rope_theta": self.settings.get("rope.freq_base_swa", 10000)}
        parameters |= FileSettings(self.settings.table("rope_parameters")).table(SLIDING)
        return rope.rope(self.head_dim(number), {rope.TRAINED: self.declared_context} | parameters)
