"""Block-scaled weights, from checkpoints or from floats, for `qcc.linear` and `qcc.take`."""

from qcc.formats.checkpoints import from_awq, from_compressed_tensors, from_fp8, from_gptq
from qcc.formats.fp4 import from_mxfp4, from_nvfp4
from qcc.formats.gguf import from_gguf
from qcc.formats.layout import Format
from qcc.formats.rounding import quantize
from qcc.formats.stacks import stack
from qcc.frontend.builders.blocks.fields import Field, packed
from qcc.frontend.builders.blocks.weights import Weight

__all__ = [
    "Field", "Format", "Weight", "from_awq", "from_compressed_tensors", "from_fp8", "from_gguf",
    "from_gptq", "from_mxfp4", "from_nvfp4", "packed", "quantize", "stack",
]  # fmt: skip
