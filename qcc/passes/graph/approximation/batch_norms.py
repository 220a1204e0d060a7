"""Folds a constant scale of a product's columns into its weights, as a batch norm after it has.

    (x @ w + bias) * scale + shift      ->      x @ (w * scale) + bias * scale + shift

That changes last bits, so it is done only for weights that `weights=` rounds anyway, and only in
the formats that give each column the range of float32.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import graph
from qcc.dialects.base import Op
from qcc.dialects.composites import ConvOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.graph.approximation.choosing import Choice
from qcc.passes.graph.rewriter import Rewriter
from qcc.symbolic.dtypes import F32
from qcc.symbolic.expr import ONE, product

_OF_ANY_RANGE = "int8", "int4", "bfloat16"
_STEPS = "qcc.add", "qcc.sub", "qcc.reshape", "qcc.transpose"


def fold_batch_norms(program: ModuleOp, choices: Sequence[Choice]) -> None:
    rounded = [choice.op for choice in choices if choice.format in _OF_ANY_RANGE]
    constant = kernels.constants(program) if rounded else set[Operation]()
    for op in rounded:
        if isinstance(op, graph.MatmulOp | ConvOp):
            if op.rhs.owner in constant and dtype_of(op.rhs) == F32:
                _fold(op, constant)


def _fold(op: graph.MatmulOp | ConvOp, constant: set[Operation]) -> None:
    *groups, _, columns = memory_of(op.rhs).shape
    if groups and not isinstance(op, ConvOp):
        return
    steps = _steps_to_scale(op.result, constant)
    if not steps:
        return
    *before, scaling = steps
    value, scale = scaling.operands
    width = product([*groups, columns])
    if not memory_of(scale).elements == memory_of(scale).shape[-1] == width:
        return
    if memory_of(value).shape[-1] != width:
        return
    _move_before(scale, op)
    rewriter = Rewriter(op)
    op.operands[1] = rewriter.apply("mul", op.rhs, rewriter.reshape(scale, [*groups, ONE, columns]))
    for step in (step for step in before if len(step.operands) == 2):
        by_column = Rewriter(step).reshape(scale, [width])
        step.operands[1] = Rewriter(step).apply("mul", step.operands[1], by_column)
    kernels.replace(scaling, [value])


def _steps_to_scale(value: SSAValue, constant: set[Operation]) -> list[Op]:
    """Returns the only users from a product up to a multiplication by a constant, if those before
    it leave the columns last, and only add constants."""
    steps: list[Op] = []
    while isinstance(user := value.get_user_of_unique_use(), Op) and user.operands[0] is value:
        if not all(
            other.owner in constant and memory_of(other).shape for other in user.operands[1:]
        ):
            break
        if user.name == "qcc.mul":
            sizes = {memory_of(s.operands[0]).shape[-1] for s in (*steps, user) if s.operands[1:]}
            return [*steps, user] if len(sizes) == 1 else []
        if user.name not in _STEPS or _moves_columns(user):
            break
        steps.append(user)
        value = user.results[0]
    return []


def _moves_columns(op: Op) -> bool:
    """Moving an axis of size 1, as a convolution's groups may be, changes no order."""
    if not isinstance(op, graph.TransposeOp):
        return False
    shape = memory_of(op.source).shape
    long = [axis for axis in op.order.data if shape[axis] != 1]
    return long != sorted(long)


def _move_before(value: SSAValue, user: Operation) -> None:
    """Moves the ops that compute a constant, if they come later."""
    op = value.owner
    if isinstance(op, Operation) and not op.is_before_in_block(user):
        for operand in op.operands:
            _move_before(operand, user)
        op.detach()
        kernels.before(user).add(op)
