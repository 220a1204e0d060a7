"""Finds the scales and offsets that a GPU stages along with a product's codes.

`hoist-operands` gives each a tensor of its own, indexed [batch, group, column].
"""

from qcc.dialects.kernel import ContractOp, ReadOp, kernel_of, reads_of
from qcc.dialects.types import memory_of
from qcc.passes.analysis.operands import main_read
from qcc.symbolic.expr import Expr, ceildiv

GROUPS = (256, 128, 64, 32, 16)
"""A longer group is stored as several, so that a block of K holds whole groups or lies in one."""


def scale_reads(contraction: ContractOp) -> dict[ReadOp, int]:
    """Returns the right operand's reads beside its codes, each with the length of its groups. It is
    empty unless all of them have the hoisted form."""
    codes = main_read(contraction, 1)
    others = [read for read in reads_of(contraction.inputs[1]) if read is not codes]
    found = {read: size for read in others if (size := _group_of(read, contraction))}
    return found if codes and len(found) == len(others) else {}


def _group_of(read: ReadOp, contraction: ContractOp) -> int | None:
    at, shape, op = read.exprs("at"), memory_of(read.source).shape, kernel_of(read)
    if len(at) != 3 or not read.is_plain or contraction.group:
        return None
    if (at[2], shape[2]) != (Expr.of(op.loops[2]), op.bounds[2]):
        return None
    k, k_size = contraction.position, contraction.k_size
    return next((n for n in GROUPS if (at[1], shape[1]) == (k // n, ceildiv(k_size, n))), None)
