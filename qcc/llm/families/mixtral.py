"""Mixtral. In GGUF it is a Llama with experts."""

from typing import ClassVar

from qcc.llm.architecture import register_architecture
from qcc.llm.families.transformer import Transformer

_EXPERT = "block_sparse_moe.experts.{}"


@register_architecture("mixtral")
class Mixtral(Transformer):
    folder_names: ClassVar = {
        "ffn_gate_inp": ("block_sparse_moe.gate", "mlp.gate"), "ffn_gate_exps": f"{_EXPERT}.w1",
        "ffn_up_exps": f"{_EXPERT}.w3", "ffn_down_exps": (f"{_EXPERT}.w2", "mlp.experts.down_proj"),
    }  # fmt: skip
    defaults: ClassVar = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8}
