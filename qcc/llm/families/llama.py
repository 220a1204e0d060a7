"""Llama, with SmolLM2, and Mistral. Their GGUF files are alike."""

from typing import ClassVar

from qcc.llm.architecture import register_architecture
from qcc.llm.families.transformer import Transformer


@register_architecture("mistral", gguf=("llama", "mistral"))
class Mistral(Transformer):
    defaults: ClassVar = {
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096,
    }  # fmt: skip
    interleaves_in_gguf = True


@register_architecture("llama")
class Llama(Transformer):
    defaults: ClassVar = {"max_position_embeddings": 2048}

    def window(self, number: int) -> None:
        """transformers ignores a folder's `sliding_window`."""
