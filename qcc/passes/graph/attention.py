"""Chooses the kernels and the blocks of `qcc.attention` and `qcc.paged_attention`.

- For many queries, a task has a block of them, from all the heads that share a key head. Its tiles
  are column-major: queries lie along the vectors, so keys and values are read in place, and the
  softmax needs no reduction across lanes.
- For a few queries, each block of keys is a task, and a second kernel merges their results.
- On a GPU, a few queries take one launch. With 16-bit operands the tiles are row-major, and `tile`
  keeps them in the tensor cores' registers.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from xdsl.ir import SSAValue

from qcc.dialects import graph
from qcc.dialects.builder import Builder
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.graph.attention_tasks import DenseTasks, Plan
from qcc.passes.graph.paged_tasks import PagedTasks
from qcc.passes.settings import Settings
from qcc.support.errors import InvalidSchedule
from qcc.symbolic.schedule import ATTENTION, EVERY_KERNEL, Options
from qcc.targets import Target

_FEW = 4
"""Up to this many queries of one key head would leave the lanes of a vector mostly empty."""
_MOST_FEW = 8

Op = graph.AttentionOp | graph.PagedAttentionOp


def decompose(builder: Builder, op: Op, label: str, settings: Settings) -> SSAValue:
    memory, order = memory_of(op.result), _order_in_memory(op, settings.target)
    shape = tuple(memory.shape[axis] for axis in order)
    result = kernels.allocate(builder, replace(memory, shape=shape), "attention")
    if memory.elements != 0:
        target = settings.target
        plan = Plan(
            target, _options(op, settings), _is_for_tensor_cores(op, target), _few(op, target)
        )
        kind = PagedTasks if isinstance(op, graph.PagedAttentionOp) else DenseTasks
        kind(builder, cast(Any, op), result, order, plan).build(label)
    if order == sorted(order):
        return result

    def element(at: Indices) -> SSAValue:
        return kernels.read(builder, result, [at[axis] for axis in order])

    return kernels.make_tensor(builder, "attention", kernels.axes(op.result), element)


def _order_in_memory(op: Op, target: Target) -> list[int]:
    """Where the heads are joined next, a GPU stores them so, and its product then copies whole
    rows."""
    user, axes = op.result.get_user_of_unique_use(), list(range(len(memory_of(op.q).shape)))
    is_moved = isinstance(user, graph.TransposeOp) and user.order.data[-1] == axes[-1]
    return list(cast(graph.TransposeOp, user).order.data) if target.is_gpu and is_moved else axes


def _few(op: Op, target: Target) -> int:
    is_paged = isinstance(op, graph.PagedAttentionOp)  # whose few queries are drafts, of long texts
    return _MOST_FEW if target.is_gpu or is_paged else max(1, _FEW // op.group)


def _is_for_tensor_cores(op: Op, target: Target) -> bool:
    (dtype, *others), depths = set(map(dtype_of, (op.q, op.k, op.v))), _depths(op)
    return target.is_gpu and dtype.itemsize == 2 and not others and min(depths) > 1


def _depths(op: Op) -> list[int]:
    return [memory_of(value).shape[-1].at({}) for value in (op.k, op.v)]


def _options(op: Op, settings: Settings) -> Options:
    """The block is how many rows a task takes, and how many keys a step does."""
    given, depths = dict[str, Any](), _depths(op)
    with suppress(InvalidSchedule):  # `schedule` refuses it, with every other illegal entry
        given = settings.schedule.attention_options()
    atom = _wgmma(op, given.get("atom"), settings)
    if settings.target.local_memory.cached:
        block = 64, 128
    elif not _is_for_tensor_cores(op, settings.target):
        block = 32 if sum(depths) <= 256 else 16, 32
    elif atom:
        block = 128, 128 if max(depths) <= 128 else 64
    else:
        block = 128 if max(depths) <= 128 else 64, 64 if max(depths) <= 64 else 32
    block = given.get("block", block)
    if isinstance(op, graph.PagedAttentionOp):
        block = block[0], math.gcd(block[1], op.page_size)
    return Options(block, block, atom)


def _wgmma(op: Op, asked: str | None, settings: Settings) -> str | None:
    """Returns the wgmma that a schedule names for attention, or for every product if it fits."""
    name = asked or settings.schedule.options(EVERY_KERNEL, "wide", starred=False).get("atom")
    atoms = (atom for atom in settings.target.atoms if atom.reads_in_place)
    fitting = [atom.name for atom in atoms if atom.dtypes[0] == dtype_of(op.q)]
    fitting *= _is_for_tensor_cores(op, settings.target)
    if asked and asked not in fitting:
        options = (
            f"one of {', '.join(fitting)}" if fitting else "a wgmma, for 16-bit operands on sm_90a"
        )
        raise InvalidSchedule.of(ATTENTION, f"schedule of {ATTENTION}: its atom is {options}")
    return name if name in fitting else None
