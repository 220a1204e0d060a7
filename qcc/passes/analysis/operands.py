"""Analyses how a contraction's operands are computed, and which of them `pack` may lay out."""

from typing import cast

from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import kernel
from qcc.dialects.kernel import ContractOp, MapOp, ReadOp, kernel_of, reads_of
from qcc.dialects.loaded_index import loaded_variables
from qcc.dialects.pointwise import CastOp, LookupOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.symbolic.dtypes import FLOATS, width
from qcc.symbolic.expr import Expr, Var
from qcc.targets import Target

_TYPICAL_SIZE = 2048


def plain_read(operand: SSAValue) -> ReadOp | None:
    """Returns the read that an operand consists of, apart from a cast."""
    op = operand.owner
    op = op.inputs[0].owner if isinstance(op, CastOp) else op
    return op if isinstance(op, ReadOp) and op.is_plain else None


def main_read(contraction: ContractOp, side: int) -> ReadOp | None:
    """Returns the read that streams an operand in. If the operand is computed, that is the one
    indexed [batch, column, K], as `hoist-operands` leaves weights that are converted on arrival."""
    operand, column = contraction.inputs[side], kernel_of(contraction).loops[2]
    if not side and cast(Operation, operand.owner).name == "qcc.hf32":
        operand = cast(Operation, operand.owner).operands[0]
    if (read := plain_read(operand)) or not side:
        return read
    wanted = Expr.of(0 if column.extent == 1 else column), contraction.position
    reads = (read for read in reads_of(operand) if read.is_plain)
    return next((read for read in reads if read.exprs("at")[1:] == wanted), None)


def is_fixed(read: ReadOp, constant: set[Operation]) -> bool:
    """Whether a read is of a constant or a loop's invariant, and the same in every task and at
    every run-time size."""
    op = kernel_of(read)
    own = all(op.is_ancestor(cast(Block, index.owner)) for index in read.index_operands)
    known = kernels.is_packed_once(read.source, constant)
    return own and known and read.is_plain and kernels.is_static(read.at.data)


def runs_along(operand: SSAValue, loop: Var) -> bool:
    """Whether one of an operand's reads is contiguous along a loop."""
    offsets = (memory_of(read.source).offset(read.exprs("at")) for read in reads_of(operand))
    # A stride of None is a division, as when several columns share a word.
    return any(offset.stride(loop) in (1, None) for offset in offsets)


def is_in_fragments(contraction: ContractOp, step: int) -> bool:
    """Whether a right operand lies as an atom of one row takes it: a step of K for one column, then
    for the next column."""
    read, column = plain_read(contraction.inputs[1]), kernel_of(contraction).loops[2]
    if read is None or step == 1 or not is_readable(contraction, read.result, step):
        return False
    return memory_of(read.source).offset(read.exprs("at")).stride(column) == step


def typical(size: Expr) -> int:
    """Returns a size's value when every run-time size, or loop, has a typical one."""
    return size.evaluate(lambda var: _TYPICAL_SIZE)


def has_windows(contraction: ContractOp) -> bool:
    """Whether the rows of the left operand overlap in memory, as a convolution's do. Hoisting it
    would make a tensor several times the size of its source."""
    return bool(contraction.windows) and not (kernel_of(contraction).is_stage or contraction.group)


def is_readable(contraction: ContractOp, operand: SSAValue, step: int, alignment: int = 1) -> bool:
    """Whether an operand is already in memory, in whole and contiguous steps of K."""
    read, k = operand.owner, contraction.loops[0]
    if not isinstance(read, ReadOp) or not read.is_plain or contraction.length.divisor % step:
        return False
    offset, within = memory_of(read.source).offset(read.exprs("at")), Var("digit", 0, Expr.of(step))
    stepped = offset.substitute({k: Expr.of(Var("digit", 1)) * step + Expr.of(within)})
    contiguous = step == 1 or stepped.stride(within) == 1
    return contiguous and (stepped - Expr.of(within)).divisor % alignment == 0


def run_length(contraction: ContractOp) -> int | None:
    """Returns how much of K the left operand has between jumps of its address, if it jumps."""
    k, reads = contraction.loops[0], reads_of(contraction.inputs[0])
    offsets = (memory_of(read.source).offset(read.exprs("at")) for read in reads)
    calls = (call for offset in offsets for call in offset.calls() if call.left.factor == k)
    length = min(filter(None, (call.right.constant for call in calls)), default=None)
    return length if length and contraction.length.divisor % length == 0 else None


def is_gathered(contraction: ContractOp, target: Target) -> bool:
    """Whether the left operand has windows that the atom cannot read in place, so that each task
    must compute its block of them."""
    operand, atom = contraction.inputs[0], target.atom(contraction.fields()["atom"])
    if target.async_copies:
        step = alignment = target.vector_bytes // dtype_of(operand).itemsize
    else:
        step, alignment = atom.shape[2], 1
    return has_windows(contraction) and not is_readable(contraction, operand, step, alignment)


def narrow_weights(operand: SSAValue) -> SSAValue | None:
    """Returns the narrow values that an operand is converted from, if it is: those of less than a
    byte, or under a float operand any narrower type. Weights take a new element at each step of
    each of the operand's loops, where their scales and zero points stay the same over a group or a
    column."""
    dtype, loops = dtype_of(operand), _loops(operand)
    narrow = [
        value
        for op in kernel.computing([operand])
        if isinstance(op, CastOp | LookupOp)
        for value in op.inputs
        if isinstance(op, LookupOp)
        or width(dtype_of(value)) < (width(dtype) if dtype in FLOATS else 8)
        if reads_of(value) and all(_steps_with(value, loop) for loop in loops)
    ]
    return min(narrow, key=lambda value: dtype_of(value).itemsize, default=None)


def _subscripts(value: SSAValue) -> list[Expr]:
    return [index for read in reads_of(value) for index in read.exprs("at")]


def _loops(value: SSAValue) -> set[Var]:
    variables = (var for index in _subscripts(value) for var in index.variables)
    return {var for var in variables if var.kind == "value" and var.extent is not None}


def _steps_with(value: SSAValue, loop: Var) -> bool:
    """Whether a value is read from other elements at each of a loop's first steps."""
    subscripts = _subscripts(value)

    def elements(step: int) -> tuple[int, ...]:
        def value_of(var: Var) -> int:
            return _TYPICAL_SIZE if var.kind == "size" else step * (var == loop)

        return tuple(index.evaluate(value_of) for index in subscripts)

    count = min(cast(Expr, loop.extent).constant or 3, 3)
    return len(set(map(elements, range(count)))) == count


def packable(op: MapOp, contraction: ContractOp, side: int, target: Target) -> SSAValue | None:
    """Returns an operand's tensor, if it has the form that `hoist-operands` gives it: indexed
    [batch, row or column, K], written by a kernel of its own, and read by nothing else."""
    read = main_read(contraction, side)
    producer = read.source.owner if read else None
    if not read or not isinstance(producer, MapOp) or producer.contractions:
        return None
    shape = memory_of(read.source).shape
    if len(producer.outputs) != 1 or len(shape) != 3 or not producer.is_direct(producer.writes[0]):
        return None
    if producer.stores or (producer.is_stage and (side or target.async_copies)):
        return None
    users = kernels.users(producer)
    in_operands = all(isinstance(u, ReadOp) and _reads_operand(u, op, side, shape) for u in users)
    return read.source if in_operands else None


def _reads_operand(read: ReadOp, op: MapOp, side: int, shape: tuple[Expr, ...]) -> bool:
    contraction = read.parent_op()
    if not isinstance(contraction, ContractOp) or kernel_of(contraction) is not op:
        return False
    loops = Expr.of(op.loops[0]), Expr.of(op.loops[1 + side]), contraction.position
    extents = op.bounds[0], op.bounds[1 + side], contraction.k_size
    at = read.exprs("at")
    for picked in loaded_variables(*at[:1]):  # it stands for the batch
        loops, extents = (Expr.of(picked), *loops[1:]), (picked.extent, *extents[1:])
    whole = len(at) == 3 and all(
        (size == 1 and index == 0) or (index == loop and size == extent)
        for index, loop, size, extent in zip(at, loops, shape, extents, strict=True)
    )
    only = read not in reads_of(contraction.inputs[1 - side])
    return whole and only and main_read(contraction, side) is read and at[2] != 0
