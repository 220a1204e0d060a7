"""SmolLM3, in which every fourth layer has no positions."""

from typing import ClassVar

from qcc.llm.architecture import register_architecture
from qcc.llm.families.transformer import Transformer
from qcc.llm.rope import Rope


@register_architecture("smollm3", gguf="smollm3")
class SmolLm3(Transformer):
    folder_names: ClassVar = {"attention.rope_pattern": "no_rope_layers"}
    defaults: ClassVar = {
        "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True,
        "num_key_value_heads": 4,
    }  # fmt: skip
    interleaves_in_gguf = True

    def has_rope(self, number: int) -> bool:
        if flags := self.settings.per_layer("attention.rope_pattern", self.layers):
            return bool(flags[number])
        return bool((number + 1) % self.settings.size("no_rope_layer_interval", 4))

    def rope(self, number: int) -> Rope | None:
        return super().rope(number) if self.has_rope(number) else None

    def slides(self, number: int, period: int | None = None) -> bool:
        if not self.settings.get("use_sliding_window"):
            return False
        is_listed = self.settings.get("layer_types") is not None
        return super().slides(number) if is_listed else not self.has_rope(number)
