"""Language models: loading checkpoints, and generating text. A step is an ordinary `Program`."""

from qcc.support.extras import require

require("llm", "language models", "gguf", "safetensors", "tokenizers", "jinja2")

from qcc.llm import families, layers, structure  # noqa: E402
from qcc.llm.architecture import Architecture, register_architecture  # noqa: E402
from qcc.llm.decoder import Decoder  # noqa: E402
from qcc.llm.generation import Statistics  # noqa: E402
from qcc.llm.loading import load, load_tokenizer  # noqa: E402
from qcc.llm.model import Model  # noqa: E402
from qcc.llm.sampling import Logprobs  # noqa: E402
from qcc.llm.session import Session  # noqa: E402
from qcc.llm.tensors import Tensors  # noqa: E402
from qcc.llm.text.tokenizer import Tokenizer  # noqa: E402

__all__ = [
    "Architecture", "Decoder", "Logprobs", "Model", "Session", "Statistics", "Tensors", "Tokenizer",
    "families", "layers", "load", "load_tokenizer", "register_architecture", "structure",
]  # fmt: skip
