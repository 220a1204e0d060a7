"""OpenAI's gpt-oss: experts with a clamped activation, and attention with sinks."""

from typing import Any, ClassVar, NamedTuple

import qcc
from qcc.llm.architecture import register_architecture
from qcc.llm.families.transformer import Transformer
from qcc.llm.layers import Linear
from qcc.llm.rope import TRAINED
from qcc.llm.structure import Calls, Thinking
from qcc.llm.tensors import Tensors

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, TRAINED: 4096}


class ClampedSwiglu(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear
    alpha: float
    limit: float

    def __call__(self, x: Any, experts: Any) -> Any:
        gate = qcc.minimum(self.gate(x, experts), self.limit)
        up = qcc.clip(self.up(x, experts), -self.limit, self.limit)
        return self.down(gate * qcc.sigmoid(gate * self.alpha) * (up + 1), experts)


@register_architecture("gpt_oss", gguf="gpt-oss")
class GptOss(Transformer):
    folder_names: ClassVar = {"attn_sinks": "self_attn.sinks", "ffn_gate_inp": "mlp.router"}
    gguf_names: ClassVar = {"ffn_norm": "post_attention_norm"}
    defaults: ClassVar = {
        "max_position_embeddings": 131072, "head_dim": 64, "sliding_window": 128,
        "rms_norm_eps": 1e-5, "rope_theta": 150000,
    }  # fmt: skip
    syntax: ClassVar = (
        Calls(
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
            ("<|channel|>commentary", "functions."), separator=None,
            variants=tuple(
                Calls(f"{header}<|message|>$arguments", separator=None) for header in (
                    "<|channel|>commentary to=functions.$name json",
                    "<|channel|>commentary to=functions.$name",
                    "to=functions.$name<|channel|>commentary json",
                    "to=functions.$name<|channel|>commentary <|constrain|>json",
                )
            ),
        ),
        Thinking(
            "<|channel|>analysis<|message|>", "<|end|><|start|>assistant",
            ("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
        ),
    )  # fmt: skip

    def attention(self, w: Tensors) -> Any:
        block = super().attention(w)
        return block._replace(attend=block.attend._replace(sinks=w.array("attn_sinks", self.heads)))

    def slides(self, number: int, period: int | None = None) -> bool:
        return super().slides(number, 2)

    def rope_parameters(self) -> dict[str, Any]:
        """Early GGUF files leave out that its YaRN does not truncate."""
        parameters = super().rope_parameters()
        if self.is_gguf:
            return parameters | {"truncate": bool(parameters["truncate"])}
        return parameters if parameters.keys() & {"rope_type", "type"} else parameters | _YARN

    def gated(self, w: Tensors, width: int, kind: str = "", *stack: int) -> Any:
        """In a folder the rows of the gate and of the up projection alternate. Floats are stored
        transposed, and MXFP4 is not."""
        if self.is_gguf:
            gate, up, down, _ = super().gated(w, width, kind, *stack)
        else:
            read = w.linear if len(w.shape("ffn_down_exps")) == 4 else w.transposed
            both = read("ffn_gate_up_exps", *stack, 2 * width, self.hidden_size)
            gate, up = (both.rows(slice(first, None, 2)) for first in (0, 1))
            down = read("ffn_down_exps", *stack, self.hidden_size, width)
        number = self.settings.number
        return ClampedSwiglu(
            gate, up, down, number("swiglu_alpha", 1.702), number("swiglu_limit", 7)
        )
