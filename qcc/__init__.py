"""qcc compiles NumPy-style functions on quantized tensors into fused native kernels.

What this module exports is public. So are `qcc.ops` and `qcc.tile`; the rest is internal.
"""

from qcc import ops, tile
from qcc.core.errors import Error
from qcc.core.schedule import Schedule
from qcc.core.signature import Spec
from qcc.driver import compile, evaluate, load
from qcc.frontend.functions import (
    abs,
    clip,
    concat,
    dequantize,
    einsum,
    erf,
    exp,
    gelu,
    layer_norm,
    log,
    matmul,
    max,
    maximum,
    mean,
    min,
    minimum,
    pack_int4,
    quantize,
    quantize_rows,
    relu,
    rms_norm,
    round,
    sigmoid,
    silu,
    softmax,
    sqrt,
    sum,
    take,
    tanh,
    unpack_int4,
    where,
)
from qcc.frontend.tensor import Tensor
from qcc.just_in_time import jit
from qcc.program import Program
from qcc.tuning import tune

__version__ = "0.1.0"
__all__ = [
    "Error", "Program", "Schedule", "Spec", "Tensor", "abs", "clip", "compile", "concat",
    "dequantize", "einsum", "erf", "evaluate", "exp", "gelu", "jit", "layer_norm", "load", "log",
    "matmul", "max", "maximum", "mean", "min", "minimum", "ops", "pack_int4", "quantize",
    "quantize_rows", "relu", "rms_norm", "round", "sigmoid", "silu", "softmax", "sqrt", "sum",
    "take", "tanh", "tile", "tune", "unpack_int4", "where",
]  # fmt: skip
