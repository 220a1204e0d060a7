"""The tile language, for authors who choose tiles and buffers themselves. Its names follow
Ascend's asc2. docs/tile.md is its manual."""

from qcc.frontend.functions import (
    abs,
    clip,
    dequantize,
    erf,
    exp,
    gelu,
    log,
    max,
    mean,
    min,
    quantize,
    relu,
    round,
    sigmoid,
    silu,
    sqrt,
    sum,
    tanh,
    where,
)
from qcc.tile.indices import block_idx, block_num, ceildiv, maximum, minimum
from qcc.tile.kernel import Kernel, jit
from qcc.tile.loops import range
from qcc.tile.operations import (
    GlobalTensor,
    LocalTensor,
    TensorLocation,
    copy,
    copy_in,
    copy_out,
    full,
    matmul,
    matmul_acc,
    zeros,
    zeros_acc,
)

__all__ = [
    "GlobalTensor", "Kernel", "LocalTensor", "TensorLocation", "abs", "block_idx", "block_num",
    "ceildiv", "clip", "copy", "copy_in", "copy_out", "dequantize", "erf", "exp", "full", "gelu",
    "jit", "log", "matmul", "matmul_acc", "max", "maximum", "mean", "min", "minimum", "quantize",
    "range", "relu", "round", "sigmoid", "silu", "sqrt", "sum", "tanh", "where", "zeros",
    "zeros_acc",
]  # fmt: skip
