"""qcc compiles NumPy-style functions on quantized tensors into fused native kernels.

What this module exports is public. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qcc.core.errors import Error
from qcc.core.schedule import Schedule
from qcc.core.signature import Spec
from qcc.frontend.functions import (
    abs,
    clip,
    erf,
    exp,
    gelu,
    log,
    matmul,
    maximum,
    minimum,
    relu,
    round,
    sigmoid,
    silu,
    sqrt,
    tanh,
    where,
)
from qcc.frontend.tensor import Tensor

if TYPE_CHECKING:
    from qcc.driver import compile, evaluate
    from qcc.just_in_time import jit
    from qcc.program import Program

__version__ = "0.1.0"
__all__ = [
    "Error", "Program", "Schedule", "Spec", "Tensor", "abs", "clip", "compile", "erf", "evaluate",
    "exp", "gelu", "jit", "log", "matmul", "maximum", "minimum", "relu", "round", "sigmoid", "silu",
    "sqrt", "tanh", "where",
]  # fmt: skip

# xDSL and LLVM take half a second to import, so that waits until something needs them.
_LAZY = {"compile": "driver", "evaluate": "driver", "jit": "just_in_time", "Program": "program"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'qcc' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"qcc.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
