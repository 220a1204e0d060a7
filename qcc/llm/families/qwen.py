"""Qwen2, Qwen3 with and without experts, and the text models of Qwen3-VL."""

from typing import Any, ClassVar

from qcc.llm import layers
from qcc.llm.architecture import register_architecture
from qcc.llm.families.transformer import Transformer
from qcc.llm.tensors import Tensors


@register_architecture("qwen2", gguf="qwen2")
class Qwen2(Transformer):
    defaults: ClassVar = {
        "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
    }  # fmt: skip

    def slides(self, number: int, period: int | None = None) -> bool:
        if self.is_gguf:
            return super().slides(number)
        is_listed = self.settings.get("layer_types") is not None
        is_late = is_listed or number >= self.settings.number("max_window_layers")
        return bool(self.settings.get("use_sliding_window")) and is_late and super().slides(number)


@register_architecture("qwen3", gguf=("qwen3", "qwen3vl"))
class Qwen3(Qwen2):
    defaults: ClassVar = {"head_dim": 128}
    has_head_norms = True


@register_architecture("qwen3_vl", "qwen3_vl_text")
class Qwen3Vl(Qwen3):
    """Its RoPE has three positions for each token, which in text are the same."""

    defaults: ClassVar = {"max_position_embeddings": 128000, "rope_theta": 5e5}


@register_architecture("qwen3_moe", gguf=("qwen3moe", "qwen3vlmoe"))
class Qwen3Moe(Qwen3):
    defaults: ClassVar = {"head_dim": None, "max_window_layers": 0, "norm_topk_prob": False}

    def mlp(self, w: Tensors) -> Any:
        is_sparse = (w.number + 1) % self.settings.size("decoder_sparse_step", 1) == 0
        if is_sparse and w.number not in self.settings.get("mlp_only_layers", ()):
            return super().mlp(w)
        return self.gated(w, self.width(w.number))

    def router(self, w: Tensors) -> layers.Router:
        is_normalized = bool(self.settings.get("norm_topk_prob", self.is_gguf))
        return super().router(w)._replace(is_normalized=is_normalized)


@register_architecture("qwen3_vl_moe", "qwen3_vl_moe_text")
class Qwen3VlMoe(Qwen3Moe):
    defaults: ClassVar = {
        "max_position_embeddings": 128000, "rope_theta": 5e5, "norm_topk_prob": True,
    }  # fmt: skip

    def gated(self, w: Tensors, width: int, kind: str = "", *stack: int) -> Any:
        """The published stacks are transposed."""
        size = self.hidden_size
        if not stack or w.shape("ffn_down_exps") == (*stack, size, width) != (*stack, size, size):
            return super().gated(w, width, kind, *stack)
        gate, up = w.transposed("ffn_gate_up_exps", *stack, 2 * width, size).split(width, width)
        down = w.transposed("ffn_down_exps", *stack, size, width)
        return layers.Mlp(gate, up, down, self.activation)
