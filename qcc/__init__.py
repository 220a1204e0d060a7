"""qcc compiles NumPy-style functions on quantized tensors into fused native kernels.

What this module exports is public. So are `qcc.formats`, `qcc.ops`, `qcc.tile`, `qcc.simulator`,
`qcc.llm`, `qcc.onnx` and `qcc.torch`, and no more.
"""

from importlib import import_module as _import_module

from qcc import formats, ops, tile
from qcc.api.driver import compile, evaluate, load
from qcc.api.just_in_time import jit
from qcc.api.program import Program
from qcc.api.tuning import tune
from qcc.frontend.trace.control import as_size, cond, fori_loop, scan, while_loop
from qcc.frontend.trace.creation import arange, asarray, full, ones, zeros
from qcc.frontend.trace.functions import (
    abs,
    all,
    any,
    arctan2,
    argmax,
    argmin,
    argsort,
    attention,
    clip,
    concat,
    cos,
    cumprod,
    cumsum,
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
    paged_attention,
    prod,
    quantize,
    quantize_blocks,
    quantize_rows,
    ragged_matmul,
    relu,
    rms_norm,
    round,
    sigmoid,
    silu,
    sin,
    softmax,
    sort,
    sqrt,
    std,
    sum,
    take,
    tan,
    tanh,
    top_k,
    unpack_int4,
    var,
    where,
)
from qcc.frontend.trace.layering import layer
from qcc.frontend.trace.scalars import Size
from qcc.frontend.trace.tensor import Tensor
from qcc.frontend.trace.windows import avg_pool, conv, conv_transpose, max_pool, resize
from qcc.library.linear import linear
from qcc.runtime.signature import Spec
from qcc.support.errors import Error, InternalError
from qcc.support.migrations import alias_moved_modules as _alias_moved_modules
from qcc.symbolic.schedule import Schedule

__version__ = "0.1.0"
__all__ = [
    "Error",
    "InternalError",
    "Program",
    "Schedule",
    "Size",
    "Spec",
    "Tensor",
    "abs",
    "all",
    "any",
    "arange",
    "arctan2",
    "argmax",
    "argmin",
    "argsort",
    "as_size",
    "asarray",
    "attention",
    "avg_pool",
    "clip",
    "compile",
    "concat",
    "cond",
    "conv",
    "conv_transpose",
    "cos",
    "cumprod",
    "cumsum",
    "dequantize",
    "einsum",
    "erf",
    "evaluate",
    "exp",
    "expm1",
    "fori_loop",
    "formats",
    "full",
    "gelu",
    "jit",
    "layer",
    "layer_norm",
    "linear",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "matmul",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "ones",
    "ops",
    "pack_int4",
    "paged_attention",
    "prod",
    "quantize",
    "quantize_blocks",
    "quantize_rows",
    "ragged_matmul",
    "relu",
    "resize",
    "rms_norm",
    "round",
    "scan",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "sort",
    "sqrt",
    "std",
    "sum",
    "take",
    "tan",
    "tanh",
    "tile",
    "top_k",
    "tune",
    "unpack_int4",
    "var",
    "where",
    "while_loop",
    "zeros",
]  # fmt: skip

_alias_moved_modules()


def __getattr__(name: str) -> object:
    """Imports the modules that need extras when they are first used."""
    if name not in ("llm", "onnx", "torch"):
        raise AttributeError(f"module 'qcc' has no attribute {name!r}")
    return _import_module(f"qcc.{name}")
