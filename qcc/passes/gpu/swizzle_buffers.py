"""Swizzles each buffer in shared memory whose loads and stores would have bank conflicts.

`stage-shared` knows only how an atom reads its operands. By now every access has its layout, so
this pass counts their wavefronts under a few swizzles, and keeps the best.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import cast

import numpy as np
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from qcc.dialects import tile, vec
from qcc.dialects.base import index_expr
from qcc.dialects.types import BufferType, memory_of
from qcc.passes.analysis import access, kernels
from qcc.passes.settings import Settings
from qcc.symbolic import masks
from qcc.symbolic.dtypes import Array
from qcc.symbolic.expr import ONE, Expr, Var, at_most, axis
from qcc.symbolic.layout import Digit, Layout, Storage, Swizzle, merged
from qcc.symbolic.memory import Memory
from qcc.symbolic.shapes import static

Access = tile.LoadOp | tile.StoreOp
_BANK_BYTES, _WORD, _VECTOR_BYTES, _LANES = 128, 4, 16, 32
_INSTRUCTION = 1 / 2
"""In wavefronts: a narrower access needs its own issue slot, and its own address."""
_USUAL_TRIPS = 8


def swizzle_buffers(program: ModuleOp, settings: Settings) -> None:
    if not settings.target.is_gpu:
        return
    for task in [op for op in program.walk() if isinstance(op, tile.ParallelOp)]:
        for op in [op for op in task.block.ops if isinstance(op, vec.PlaceOp)]:
            users = list(kernels.users(op))
            plain = all(isinstance(user, Access) and not user.among for user in users)
            if plain and _is_free(memory_of(op.result)):
                _improve(op, cast(list[Access], users), task.thread_count)


def _is_free(memory: Memory) -> bool:
    """Narrow operands keep the swizzle that suits ldmatrix and wgmma."""
    storage, is_wide = memory.storage, memory.dtype.itemsize >= _WORD
    return not storage or (is_wide and replace(storage, swizzle=None) == Storage(memory.shape))


def _improve(op: vec.PlaceOp, accesses: Sequence[Access], threads: int) -> None:
    memory = memory_of(op.result)
    given = [_Requests.of(each, memory, threads) for each in accesses]
    lowest = sum(requests.cost(None) for requests in given)
    if lowest == sum(requests.least for requests in given):
        return
    tight = _without_skew(replace(memory, storage=None), accesses)
    dense = given if tight == memory else [_Requests.of(a, tight, threads) for a in accesses]
    costs = {c: sum(requests.cost(c) for requests in dense) for c in _candidates(tight)}
    if costs and costs[best := min(costs, key=costs.__getitem__)] < lowest:
        Rewriter.replace_value_with_new_type(op.result, BufferType(best))
        for each in accesses:
            fields = each.fields()
            fields["at"] = _subscripts(best, tight.offset(fields["at"]))
            made = kernels.before(each).make(type(each), each.values, each.result_types, **fields)
            kernels.replace(each, made.results)


def _trips(op: Operation) -> int:
    if (parent := op.parent_op()) is None or isinstance(parent, tile.ParallelOp):
        return 1
    count = index_expr(parent.ub).constant or _USUAL_TRIPS if isinstance(parent, scf.ForOp) else 1
    return count * _trips(parent)


def _without_skew(memory: Memory, accesses: Sequence[Access]) -> Memory:
    """Drops the padding after rows of whole lines, if no access reaches it."""
    line, (*outer, length) = _BANK_BYTES // memory.dtype.itemsize, memory.shape or (ONE,)
    whole = length // line * line

    def stays_within(op: Access) -> bool:
        at = op.exprs("at")
        room = masks.least(whole - 1 - at[-1], op.tile_type.data.shape)
        return len(at) == len(memory.shape) and room is not None and at_most(0, room)

    tight = outer and all(map(stays_within, accesses))
    return replace(memory, shape=(*outer, whole)) if tight else memory


def _subscripts(memory: Memory, offset: Expr) -> tuple[Expr, ...]:
    return offset // memory.shape[1], offset % memory.shape[1]


def _candidates(memory: Memory) -> Iterator[Memory]:
    """Views the buffer as lines that each cover the banks once, and permutes their chunks by the
    line's number: in order, or with its three lowest bits reversed."""
    line = _BANK_BYTES // memory.dtype.itemsize
    lines, rest = divmod(memory.elements.at({}), line)
    shape, most = static((lines, line)), min(line, _BANK_BYTES // _WORD)
    for ways, stride in product((2, 4, 8, 16, 32), (1, 2, 4, 8)):
        bits = [Digit(0, 2, stride << n) for n in range(ways.bit_length() - 1)]
        for order in dict.fromkeys((merged(bits), merged([*bits[3:], *bits[2::-1]]))):
            if ways <= most and stride < lines and not rest:
                storage = Storage(shape, swizzle=Swizzle(line // ways, order))
                yield Memory(memory.dtype, shape, storage, memory.location)


@dataclass(frozen=True)
class _Requests:
    """What the first warp asks of memory for one op, in the first iteration of each loop."""

    starts: Array
    """In elements, for each instruction and lane."""
    length: int
    item: int
    trips: int

    @staticmethod
    def of(op: Access, memory: Memory, threads: int) -> "_Requests":
        layout, item = cast(Layout, op.tile_type.data.layout), memory.dtype.itemsize
        thread, lanes = Var("digit", -1, Expr.of(threads)), np.arange(_LANES)
        ways = _VECTOR_BYTES // item, True, isinstance(op, tile.StoreOp)
        offset = memory.offset(op.exprs("at"))
        plan = access.plan(offset, layout, Expr.of(thread), [None, None], *ways)
        starts = [
            np.broadcast_to(run.offset.evaluate(lambda var: lanes if var == thread else 0), _LANES)
            for run in dict.fromkeys(plan.runs)
        ]
        length = math.gcd(plan.length, _VECTOR_BYTES)  # an instruction moves a power of two
        pieces = [start + first for start in starts for first in range(0, plan.length, length)]
        return _Requests(np.array(pieces), length, item, _trips(op))

    @property
    def least(self) -> float:
        wavefronts = max(1, self.length * self.item // _WORD)
        return self.trips * len(self.starts) * (wavefronts + _INSTRUCTION)

    def cost(self, swizzled: Memory | None) -> float:
        """Returns the wavefronts, and a little for each instruction. A wavefront serves as many
        lanes as fit in the banks, if no two want different words of one bank."""
        starts, length = self.starts, self.length
        if swizzled and swizzled.storage and swizzled.storage.swizzle:
            length = min(length, swizzled.storage.swizzle.chunk)
            pieces = starts[:, None] + np.arange(0, self.length, length)[:, None]
            starts = _moved(swizzled).evaluate(lambda _: pieces.reshape(-1, _LANES))
        unit = max(length * self.item, _WORD)
        width = _BANK_BYTES // unit
        units = np.sort((starts * self.item // unit).reshape(-1, width))
        is_new = np.diff(units, prepend=-1) != 0
        loads = (is_new[..., None] & (units[..., None] % width == np.arange(width))).sum(axis=1)
        return self.trips * (int(loads.max(axis=1).sum()) + _INSTRUCTION * len(starts))


@lru_cache(maxsize=64)
def _moved(swizzled: Memory) -> Expr:
    return swizzled.offset(_subscripts(swizzled, Expr.of(axis(0))))
