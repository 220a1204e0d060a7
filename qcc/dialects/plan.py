"""The `plan` dialect: what the public function does between its kernels, from `bufferize` on.

Here a size that the program binds is a variable, which each kernel reads when it is launched.
"""

from typing import ClassVar

from xdsl.ir import Operation
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.traits import NoTerminator

from qcc.dialects import control
from qcc.dialects.base import Op, expect
from qcc.dialects.fields import Exprs, Names, Number, Text
from qcc.dialects.types import BufferType, dtype_of


@irdl_op_definition
class WhenOp(Op):
    """Runs its body if every predicate is at least 0: `plan.when [n - 1] { ... }`"""

    name = "plan.when"
    predicates = prop_def(Exprs)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())
    SYNTAX: ClassVar = "predicates body"

    def check(self) -> None:
        _check_body(self)


@irdl_op_definition
class LoopOp(Op):
    """Runs its body for as long as every predicate is at least 0, and counts the trips in a size.

    plan.loop "i" while [n - 1 - i] { ... }
    """

    name = "plan.loop"
    index = prop_def(Text)
    predicates = prop_def(Exprs)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())
    SYNTAX: ClassVar = "index 'while' predicates body"

    def check(self) -> None:
        _check_body(self)


@irdl_op_definition
class AssignOp(Op):
    """Gives sizes new values, all at once: `plan.assign ["k"] to [k + 1]`"""

    name = "plan.assign"
    sizes = prop_def(Names)
    to = prop_def(Exprs)
    SYNTAX: ClassVar = "sizes 'to' to"

    def check(self) -> None:
        expect(len(self.sizes.data) == len(self.to.data), "each size has one value")


@irdl_op_definition
class HeapOp(Op):
    """Declares a buffer whose memory comes from the caller's allocator, by `plan.reserve` or
    `plan.move`. Those with one `slot` have the same memory, in turn.

    %picked = plan.heap slot 0 : !tile.buffer<f32[k]>
    """

    name = "plan.heap"
    slot = opt_prop_def(Number)
    result = result_def(BufferType)
    SYNTAX: ClassVar = "slot? :"


@irdl_op_definition
class ReserveOp(Op):
    """Gives a buffer of the heap, or a result, room for its present sizes: `plan.reserve %picked`

    Its contents are then unspecified.
    """

    name = "plan.reserve"
    buffer = operand_def(BufferType)
    SYNTAX: ClassVar = "%"


@irdl_op_definition
class ClearOp(Op):
    """Fills a buffer of a GPU with zeros: `plan.clear %counters`"""

    name = "plan.clear"
    buffer = operand_def(BufferType)
    SYNTAX: ClassVar = "%"


@irdl_op_definition
class MoveOp(Op):
    """Hands one heap buffer's memory to another, with no copy: `plan.move %next to %state`"""

    name = "plan.move"
    source = operand_def(BufferType)
    target = operand_def(BufferType)
    SYNTAX: ClassVar = "% 'to' %"

    def check(self) -> None:
        expect(all(isinstance(v.owner, HeapOp) for v in self.operands), "it moves heap buffers")
        expect(dtype_of(self.source) == dtype_of(self.target), "wrong element type")


def _check_body(op: Op) -> None:
    expect(op.regions[0].blocks and not op.block.args, "its body is one block, with no arguments")


def assigned(op: Operation) -> tuple[str, ...]:
    """Returns the sizes that an op itself gives values to, at any level of the IR."""
    if isinstance(op, AssignOp):
        return op.sizes.data
    index = (op.index.data,) if isinstance(op, LoopOp | control.LoopOp) else ()
    return *index, *control.binds(op)


Nest = WhenOp | LoopOp

OPS: list[type[Op]] = [WhenOp, LoopOp, AssignOp, HeapOp, ReserveOp, ClearOp, MoveOp]
