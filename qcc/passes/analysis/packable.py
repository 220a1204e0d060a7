"""Finds the operands whose memory layout `pack` is free to choose."""

from xdsl.ir import SSAValue

from qcc.dialects.kernel import ContractOp, MapOp, ReadOp, kernel_of, reads_of
from qcc.dialects.types import memory_of
from qcc.passes.analysis import kernels
from qcc.symbolic.expr import Expr
from qcc.targets import Target


def packable(op: MapOp, contraction: ContractOp, side: int, target: Target) -> SSAValue | None:
    """Returns an operand's tensor, if it has the form that `hoist-operands` gives it: indexed
    [batch, row or column, K], written by a kernel of its own, and read by nothing else."""
    read = kernels.main_read(contraction, side)
    producer = read.source.owner if read else None
    if not read or not isinstance(producer, MapOp) or producer.contractions:
        return None
    shape = memory_of(read.source).shape
    if len(producer.outputs) != 1 or len(shape) != 3 or not producer.is_direct(producer.writes[0]):
        return None
    if producer.stores or (producer.is_stage and (side or target.device)):
        return None
    users = kernels.users(producer)
    in_operands = all(isinstance(u, ReadOp) and _reads_operand(u, op, side, shape) for u in users)
    return read.source if in_operands else None


def _reads_operand(read: ReadOp, op: MapOp, side: int, shape: tuple[Expr, ...]) -> bool:
    contraction = read.parent_op()
    if not isinstance(contraction, ContractOp) or kernel_of(contraction) is not op:
        return False
    loops = Expr.of(op.loops[0]), Expr.of(op.loops[1 + side]), contraction.position
    extents = op.extents.data[0], op.extents.data[1 + side], contraction.k_size
    at = read.exprs("at")
    whole = len(at) == 3 and all(
        (size == 1 and index == 0) or (index == loop and size == extent)
        for index, loop, size, extent in zip(at, loops, shape, extents, strict=True)
    )
    only = read not in reads_of(contraction.inputs[1 - side])
    return whole and only and kernels.main_read(contraction, side) is read and at[2] != 0
