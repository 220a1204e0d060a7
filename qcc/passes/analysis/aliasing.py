"""Which buffers may share memory, once they are placed."""

from xdsl.ir import SSAValue

from qcc.dialects import vec
from qcc.dialects.types import memory_of
from qcc.symbolic.expr import at_most
from qcc.symbolic.memory import GLOBAL


def may_overlap(first: SSAValue, second: SSAValue) -> bool:
    """The global buffers of one kernel are all alive, and so apart, which its function promises."""
    if first is second or GLOBAL in (memory_of(first).location, memory_of(second).location):
        return first is second
    if not isinstance(first.owner, vec.PlaceOp) or not isinstance(second.owner, vec.PlaceOp):
        return True
    a, b = first.owner.offset.data[0], second.owner.offset.data[0]
    return not (at_most(a + memory_of(first).bytes, b) or at_most(b + memory_of(second).bytes, a))
