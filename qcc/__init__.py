"""qcc compiles NumPy-style functions on quantized tensors into fused native kernels.

What this module exports is public. So are `qcc.ops` and `qcc.tile`; the rest is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qcc import ops, tile
from qcc.core.errors import Error
from qcc.core.schedule import Schedule
from qcc.core.signature import Spec
from qcc.frontend.functions import (
    abs,
    clip,
    dequantize,
    einsum,
    erf,
    exp,
    gelu,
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
    round,
    sigmoid,
    silu,
    sqrt,
    sum,
    tanh,
    unpack_int4,
    where,
)
from qcc.frontend.tensor import Tensor
from qcc.just_in_time import jit

if TYPE_CHECKING:
    from qcc.driver import compile, evaluate, load
    from qcc.program import Program

__version__ = "0.1.0"
__all__ = [
    "Error", "Program", "Schedule", "Spec", "Tensor", "abs", "clip", "compile", "dequantize",
    "einsum", "erf", "evaluate", "exp", "gelu", "jit", "load",
    "log", "matmul", "max", "maximum", "mean",
    "min", "minimum", "ops", "pack_int4", "quantize", "quantize_rows", "relu", "round", "sigmoid",
    "silu", "sqrt", "sum", "tanh", "tile", "unpack_int4", "where",
]  # fmt: skip

# Importing LLVM waits until something needs it.
_LAZY = {"compile": "driver", "evaluate": "driver", "load": "driver", "Program": "program"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'qcc' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"qcc.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
