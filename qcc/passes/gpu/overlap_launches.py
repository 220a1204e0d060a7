"""Lets a kernel start while the one before it ends, by CUDA's programmatic dependent launch.

Until its `vec.await_launch` it touches only constants, so its first copies of weights hide the
other's tail and its own start. What the other writes cannot then be loaded as read-only, and ptxas
moves only such loads above a store. So a kernel that needs that is launched in the plain way.
"""

from collections.abc import Iterator
from typing import cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import roles, tile, vec
from qcc.dialects.types import BufferType, memory_of
from qcc.passes.analysis import kernels, routines
from qcc.passes.settings import Settings
from qcc.symbolic.memory import GLOBAL

_MOST_LATE_LOADS = 8
"""In an epilogue, so many loads that wait their turn cost less than the overlap gains."""


def overlap_launches(program: ModuleOp, settings: Settings) -> None:
    if "dependent_launch" not in settings.target.native:
        return
    for task in [op for op in program.walk() if isinstance(op, tile.ParallelOp)]:
        multiplies = any(isinstance(op, vec.MmaOp) for op in task.walk())
        late = max(map(_late_loads, task.block.walk_blocks()))
        if late <= _MOST_LATE_LOADS * multiplies and not roles.roles_of(task):
            _await(task.block)


def _mutable_buffers(op: Operation) -> Iterator[SSAValue]:
    """Yields the global buffers that an op uses and that a launch may write."""
    used = (v for inner in op.walk() for v in inner.operands if isinstance(v.type, BufferType))
    return (v for v in used if memory_of(v).location == GLOBAL and not routines.is_constant(v))


def _late_loads(block: Block) -> int:
    """Counts the loads that follow a store."""
    accesses = [op for op in block.ops if isinstance(op, vec.LoadOp | vec.StoreOp)]
    are_stores = [isinstance(op, vec.StoreOp) for op in accesses if any(_mutable_buffers(op))]
    return are_stores[are_stores.index(True) :].count(False) if any(are_stores) else 0


def _await(block: Block) -> None:
    """Every thread must wait, or a later launch could overtake an earlier one."""
    first = next(
        (op for op in block.ops if any(_mutable_buffers(op))), cast(Operation, block.last_op)
    )
    if isinstance(first, scf.IfOp) and first.false_region.blocks:
        for region in first.regions:
            _await(region.block)
    elif first:
        kernels.before(first).make(vec.AwaitLaunchOp)
