"""Microsoft's Phi-3 and Phi-4, whose projections are fused."""

import math
from typing import Any, ClassVar

from qcc.llm.architecture import register_architecture
from qcc.llm.families.transformer import Transformer
from qcc.llm.rope import TRAINED, Rope
from qcc.llm.settings import FileSettings

_LONG_ROPE = "longrope", "su", "yarn"


@register_architecture("phi3", gguf="phi3")
class Phi3(Transformer):
    folder_names: ClassVar = {"attn_qkv": "self_attn.qkv_proj", "ffn_gate_up": "mlp.gate_up_proj"}
    gguf_names: ClassVar = {"ffn_gate_up": "ffn_up"}
    defaults: ClassVar = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    has_partial_rope = True

    def rope_of(self, channels: int, parameters: dict[str, Any], divisors: Any) -> Rope:
        """LongRoPE has two sets of factors. As in llama.cpp, the session's context picks one, so
        that a token's keys do not depend on what follows it."""
        given, tensors = FileSettings(parameters), self.tensors
        trained = given.size(TRAINED, most=2**32)
        length = "long" if (self.context or 0) > trained else "short"
        if self.is_gguf and tensors.has(f"rope_factors_{length}"):
            divisors = tensors.array(f"rope_factors_{length}", channels // 2)
            tensors.skip("rope_factors_long")
            tensors.skip("rope_factors_short")
        elif not self.is_gguf and given.get("rope_type", given.get("type")) in _LONG_ROPE:
            stretch = math.log(max(given.number("factor", 1), 1)) / (math.log(trained) or 1)
            gain = given.positive("attention_factor", math.sqrt(1 + stretch))
            divisors = given.get(f"{length}_factor", ())
            parameters = {"rope_theta": parameters["rope_theta"], "gain": gain}
        else:
            return super().rope_of(channels, parameters, divisors)
        self.context = self.context or min(trained, self.declared_context)
        return super().rope_of(channels, parameters, divisors)
