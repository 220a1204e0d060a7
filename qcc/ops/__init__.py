"""Ready-made operators, each a few lines of the graph language.

They work inside a traced function, and directly on arrays. A direct call compiles once and reuses
the code as m changes, but it has no constants, so it packs its weights again on every call.
"""

from qcc.ops import sem
from qcc.ops.formats import from_nz, pack_scale, to_nz
from qcc.ops.matmul import (
    block_quant_matmul,
    fused_quant_matmul,
    grouped_quant_matmul,
    quant_matmul,
)

__all__ = [
    "block_quant_matmul",
    "from_nz",
    "fused_quant_matmul",
    "grouped_quant_matmul",
    "pack_scale",
    "quant_matmul",
    "sem",
    "to_nz",
]  # fmt: skip
