"""AI2's OLMo 2. Its norms follow each block, and span all heads of the queries and the keys."""

from typing import ClassVar

from qcc.llm import layers
from qcc.llm.architecture import register_architecture
from qcc.llm.families.transformer import Transformer
from qcc.llm.tensors import Tensors


@register_architecture("olmo2", gguf="olmo2")
class Olmo2(Transformer):
    folder_names: ClassVar = {
        "post_attention_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    defaults: ClassVar = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}

    def project(self, w: Tensors, size: int) -> layers.Project:
        queries, keys = self.heads * size, self.kv_heads(w.number) * size
        q, k, v = self.qkv(w, queries, keys)
        q = layers.Chain(q, self.norm(w, "attn_q_norm", queries))
        return layers.Project(None, q, layers.Chain(k, self.norm(w, "attn_k_norm", keys)), v, size)

    def window(self, number: int) -> None:
        """OLMo 3 has windows, with a RoPE of their own, under the same name in GGUF."""
        self.settings.only("attention.sliding_window", 0)

    def feed_forward(self, w: Tensors) -> layers.FeedForward:
        return layers.FeedForward(None, self.mlp(w), self.residual(w, "ffw"))

    def residual(self, w: Tensors, block: str) -> layers.Residual:
        return layers.Residual(self.norm(w, f"post_{block}_norm"))
