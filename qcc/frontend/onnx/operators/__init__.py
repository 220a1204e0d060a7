"""One function for each operator. Importing the modules fills `OPERATORS`, and docs/onnx.md has a
row for each module, headed by the first words of its docstring."""

from qcc.frontend.onnx.operation import OPERATORS
from qcc.frontend.onnx.operators import (
    attention,
    blocks,
    contractions,
    fused,
    fused_attention,
    layout,
    norms,
    pointwise,
    positions,
    quantized,
    random,
    recurrent,
    reductions,
    resizing,
    selection,
    sequences,
    signals,
    windows,
)

__all__ = [
    "OPERATORS", "attention", "blocks", "contractions", "fused", "fused_attention", "layout",
    "norms", "pointwise", "positions", "quantized", "random", "recurrent", "reductions", "resizing",
    "selection", "sequences", "signals", "windows",
]  # fmt: skip
