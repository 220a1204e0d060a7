"""Alias analysis of buffers, after `place-buffers` has given them offsets."""

from xdsl.ir import SSAValue

from qcc.dialects import vec
from qcc.dialects.types import memory_of
from qcc.symbolic.expr import at_most
from qcc.symbolic.memory import GLOBAL


def may_overlap(first: SSAValue, second: SSAValue) -> bool:
    """Whether two buffers may share bytes. A kernel's global buffers never do: all are live at
    once, and its function declares them `noalias`."""
    if first is second or GLOBAL in (memory_of(first).location, memory_of(second).location):
        return first is second
    if not isinstance(first.owner, vec.PlaceOp) or not isinstance(second.owner, vec.PlaceOp):
        return True
    a, b = first.owner.offset.data[0], second.owner.offset.data[0]
    return not (at_most(a + memory_of(first).bytes, b) or at_most(b + memory_of(second).bytes, a))
