"""BigCode's StarCoder2: layer norms, biases, and no gate."""

from typing import Any, ClassVar

from qcc.llm import layers
from qcc.llm.architecture import register_architecture
from qcc.llm.families.transformer import Transformer
from qcc.llm.tensors import Tensors

_EPS = "attention.layer_norm_rms_epsilon"


@register_architecture("starcoder2", gguf="starcoder2")
class Starcoder2(Transformer):
    folder_names: ClassVar = {_EPS: "norm_epsilon", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}
    gguf_names: ClassVar = {_EPS: "attention.layer_norm_epsilon"}
    defaults: ClassVar = {"norm_epsilon": 1e-5, "tie_word_embeddings": True}
    usual_activation = "gelu_pytorch_tanh"

    def norm(self, w: Tensors, name: str, size: int | None = None) -> Any:
        size = self.hidden_size
        return layers.LayerNorm(w.array(name, size), w.bias(name, size), self.eps)

    def mlp(self, w: Tensors) -> Any:
        size, width = self.hidden_size, self.width(w.number)
        up, down = w.linear("ffn_up", width, size), w.linear("ffn_down", size, width)
        return layers.Mlp(up, None, down, self.activation)
