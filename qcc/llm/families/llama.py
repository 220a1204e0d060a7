"""Llama, with SmolLM2, and Mistral. Their GGUF files are alike."""

from typing import ClassVar

from qcc.llm.architecture import register_architecture
from qcc.llm.families.transformer import Transformer
from qcc.llm.structure import Calls, Thinking


@register_architecture("mistral", gguf=("llama", "mistral"))
class Mistral(Transformer):
    defaults: ClassVar = {
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096,
    }  # fmt: skip
    interleaves_in_gguf = True
    syntax: ClassVar = (
        Calls("$object", ("[TOOL_CALLS]",), "[TOOL_CALLS][", ", ", "]", has_short_ids=True),
        Calls("[TOOL_CALLS]$name[ARGS]$arguments", ("[TOOL_CALLS]", "[ARGS]"), separator=""),
        Calls(
            "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments",
            ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"), separator="", has_short_ids=True,
        ),
        Thinking("[THINK]", "[/THINK]"),
    )  # fmt: skip


@register_architecture("llama")
class Llama(Transformer):
    defaults: ClassVar = {"max_position_embeddings": 2048}
    syntax: ClassVar = (
        Calls("$object", ("<|start_header_id|>", "ipython"), separator=None, key="parameters"),
    )

    def window(self, number: int) -> None:
        """transformers ignores a folder's `sliding_window`."""
