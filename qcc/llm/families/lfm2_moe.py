"""LFM2 with experts."""

from typing import Any, ClassVar

from qcc.llm import layers
from qcc.llm.architecture import register_architecture
from qcc.llm.families.lfm2 import Lfm2
from qcc.llm.tensors import Tensors

_EXPERTS = "feed_forward.experts"


@register_architecture("lfm2_moe", gguf="lfm2moe")
class Lfm2Moe(Lfm2):
    folder_names: ClassVar = {
        "leading_dense_block_count": "num_dense_layers", "expert_weights_norm": "norm_topk_prob",
        "expert_weights_scale": "routed_scaling_factor", "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
        "ffn_gate_exps": _EXPERTS + ".{}.w1", "ffn_up_exps": _EXPERTS + ".{}.w3",
        "ffn_gate_up_exps": f"{_EXPERTS}.gate_up_proj",
        "ffn_down_exps": (_EXPERTS + ".{}.w2", f"{_EXPERTS}.down_proj"),
    }  # fmt: skip
    defaults: ClassVar = {"block_auto_adjust_ff_dim": False, "num_dense_layers": 2}

    def mlp(self, w: Tensors) -> Any:
        is_dense = w.number < self.settings.count("leading_dense_block_count")
        return self.gated(w, self.width(w.number)) if is_dense else self.experts(w)

    def router(self, w: Tensors) -> layers.Router:
        has_bias = w.has("exp_probs_b.bias")
        return super().router(w)._replace(
            is_sigmoid=True, is_normalized=bool(self.settings.get("expert_weights_norm", True)),
            scale=self.settings.number("expert_weights_scale", 0) or None, eps=1e-6,
            bias=w.array("exp_probs_b.bias", self.expert_count) if has_bias else None,
        )  # fmt: skip
