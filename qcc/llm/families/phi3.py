"""Microsoft's Phi-3 and Phi-4, whose projections are fused."""

import math
from dataclasses import replace
from typing import Any, ClassVar

from qcc.llm.architecture import register_architecture
from qcc.llm.families.transformer import Transformer
from qcc.llm.rope import TRAINED, Rope, rope
from qcc.llm.settings import FileSettings

_LONG_ROPE = "longrope", "su", "yarn"


@register_architecture("phi3", gguf="phi3")
class Phi3(Transformer):
    folder_names: ClassVar = {"attn_qkv": "self_attn.qkv_proj", "ffn_gate_up": "mlp.gate_up_proj"}
    gguf_names: ClassVar = {"ffn_gate_up": "ffn_up"}
    defaults: ClassVar = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    has_partial_rope = True

    def rope_of(self, channels: int, parameters: dict[str, Any], divisors: Any) -> Rope:
        """LongRoPE has two sets of factors, of which a sequence's length picks one."""
        given, tensors, lengths = FileSettings(parameters), self.tensors, ("short", "long")
        trained = given.size(TRAINED, most=2**32)
        if self.is_gguf and tensors.has("rope_factors_long"):
            factors = [tensors.array(f"rope_factors_{length}", channels // 2) for length in lengths]
        elif not self.is_gguf and given.get("rope_type", given.get("type")) in _LONG_ROPE:
            stretch = math.log(max(given.number("factor", 1), 1)) / (math.log(trained) or 1)
            gain = given.positive("attention_factor", math.sqrt(1 + stretch))
            factors = [given.get(f"{length}_factor", ()) for length in lengths]
            parameters = {"rope_theta": parameters["rope_theta"], "gain": gain}
        else:
            return rope(channels, parameters, divisors)
        short, long = (rope(channels, parameters, own) for own in factors)
        return replace(short, switch=trained, long_frequencies=long.frequencies)
