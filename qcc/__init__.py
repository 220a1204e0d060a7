"""qcc compiles NumPy-style functions on quantized tensors into fused native kernels.

What this module exports is public. So are `qcc.ops` and `qcc.tile`; the rest is internal.
"""

from qcc import ops, tile
from qcc.api.driver import compile, evaluate, load
from qcc.api.just_in_time import jit
from qcc.api.pickles import alias_released_modules as _alias_released_modules
from qcc.api.program import Program
from qcc.api.tuning import tune
from qcc.frontend.trace.creation import arange, asarray, full, ones, zeros
from qcc.frontend.trace.functions import (
    abs,
    all,
    any,
    arctan2,
    argmax,
    argmin,
    attention,
    clip,
    concat,
    cos,
    dequantize,
    einsum,
    erf,
    exp,
    expm1,
    gelu,
    layer_norm,
    log,
    log1p,
    log2,
    log10,
    matmul,
    max,
    maximum,
    mean,
    min,
    minimum,
    pack_int4,
    prod,
    quantize,
    quantize_rows,
    relu,
    rms_norm,
    round,
    sigmoid,
    silu,
    sin,
    softmax,
    sqrt,
    std,
    sum,
    take,
    tan,
    tanh,
    unpack_int4,
    var,
    where,
)
from qcc.frontend.trace.scalars import Size
from qcc.frontend.trace.tensor import Tensor
from qcc.frontend.trace.windows import avg_pool, conv, conv_transpose, max_pool
from qcc.runtime.signature import Spec
from qcc.support.errors import Error, InternalError
from qcc.symbolic.schedule import Schedule

__version__ = "0.1.0"
__all__ = [
    "Error", "InternalError", "Program", "Schedule", "Size", "Spec", "Tensor", "abs", "all", "any",
    "arange", "arctan2", "argmax", "argmin", "asarray", "attention", "avg_pool", "clip", "compile",
    "concat", "conv", "conv_transpose", "cos", "dequantize", "einsum", "erf", "evaluate", "exp",
    "expm1", "full", "gelu", "jit", "layer_norm", "load", "log", "log1p", "log2", "log10", "matmul",
    "max", "max_pool", "maximum", "mean", "min", "minimum", "ones", "ops", "pack_int4", "prod",
    "quantize", "quantize_rows", "relu", "rms_norm", "round", "sigmoid", "silu", "sin", "softmax",
    "sqrt", "std", "sum", "take", "tan", "tanh", "tile", "tune", "unpack_int4", "var", "where",
    "zeros",
]  # fmt: skip

_alias_released_modules()
