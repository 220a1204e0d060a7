"""Loop-carried tensors. Each gets one buffer, which every iteration overwrites."""

from collections.abc import Iterator
from typing import cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import module
from qcc.dialects.base import ancestor_in
from qcc.dialects.kernel import MapOp, ReadOp
from qcc.dialects.types import TensorType
from qcc.passes.analysis import kernels


def carries(loop: scf.ForOp) -> Iterator[tuple[SSAValue, SSAValue, SSAValue, SSAValue]]:
    """Yields each loop-carried tensor's initial value, block argument, yielded value and result."""
    block = loop.body.block
    following = cast(Operation, block.last_op).operands
    for values in zip(loop.iter_args, block.args[1:], following, loop.results, strict=True):
        if isinstance(values[0].type, TensorType):
            yield values


def separate_carries(program: ModuleOp) -> None:
    """Inserts a copy at the end of a loop's body wherever writing a carried tensor in place would
    overwrite an old value that is still needed."""
    for loop in [op for op in module.entry(program).walk() if isinstance(op, scf.ForOp)]:
        end = cast(Operation, loop.body.block.last_op)
        for number, (_, old, new, _) in enumerate(list(carries(loop))):
            if not _can_overwrite(old, new):
                end.operands[number] = kernels.copy(end, new)


def _can_overwrite(old: SSAValue, new: SSAValue) -> bool:
    writer = cast(MapOp, new.owner)
    write = next(write for write in writer.writes if write.tensor is new)

    def is_harmless(user: Operation) -> bool:
        if (reader := cast(Operation, ancestor_in(writer.parent, user))) is not writer:
            return reader.is_before_in_block(writer)
        return user.parent is writer.block and cast(ReadOp, user).exprs("at") == write.exprs("at")

    return all(is_harmless(use.operation) for use in old.uses)
