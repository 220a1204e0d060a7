"""The lowerings of ATen's operators, by kind. Importing a module registers its own."""

from qcc.frontend.aten.operation import LOWERINGS
from qcc.frontend.aten.operators import (
    attention,
    creation,
    layout,
    norms,
    pointwise,
    positions,
    products,
    recurrent,
    reductions,
    selection,
    windows,
)

__all__ = [
    "LOWERINGS", "attention", "creation", "layout", "norms", "pointwise", "positions", "products",
    "recurrent", "reductions", "selection", "windows",
]  # fmt: skip
