"""Plans what each stage of a task prefetches for later tasks, as `tile.prefetch_ahead` hints.

A task reads and writes its share of the buffers in bursts, between which memory would be idle.
`tile` spreads each hint over the steps of the stage that follows it.
"""

import math
from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, chain, zip_longest
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from qcc.dialects.base import expect, index_expr
from qcc.dialects.kernel import Access, LoopsOp, MapOp, kernel_of
from qcc.dialects.loaded_index import loaded_variables
from qcc.dialects.tile import ParallelOp, PrefetchAheadOp
from qcc.dialects.types import memory_of
from qcc.dialects.vec import LetOp
from qcc.passes.analysis import kernels
from qcc.passes.analysis.problem import Problem, estimate
from qcc.passes.kernel.scheduling import cpu_model
from qcc.passes.settings import Settings
from qcc.symbolic.expr import ONE, ZERO, Expr, Var, exact_quotient, product
from qcc.symbolic.memory import GLOBAL
from qcc.targets.target import Caches

_NEAR, _FAR = (1, 1024), (2, 4096)
"""The least prefetch distance, in slices and in bytes, since a task on a small slice ends sooner
than memory answers. The second is for hardware whose stream prefetcher covers what is near."""
_STREAM_DISTANCE = 512
"""The prefetch distance within a slice, in bytes. L1 has room for this much of every tensor, where
whole slices would evict each other."""
_CHUNK = 4096
"""A stage prefetches a few chunks of this many bytes, since a little of every tensor would take
more pointers than there are registers."""
_LONGEST_ROW = 2048
"""The hardware prefetches rows of more than this many bytes by itself."""


@dataclass(frozen=True)
class Region:
    """Consecutive elements of a tensor, or several rows of them."""

    tensor: SSAValue
    start: Expr
    count: int
    rows: Expr = ONE
    pitch: Expr = ZERO
    level: int = 2
    """The cache level that the region is prefetched into."""

    @property
    def bytes(self) -> int:
        return self.count * memory_of(self.tensor).dtype.itemsize

    def hint_before(self, stage: MapOp) -> None:
        rows = None if self.pitch == 0 else (self.rows, self.pitch)
        fields = {"at": [self.start], "count": self.count, "rows": rows, "level": self.level}
        kernels.before(stage).make(PrefetchAheadOp, [self.tensor], [], None, **fields)

    def chunks(self, most: int, line: int) -> list["Region"]:
        """Splits the region into the fewest chunks of up to about `most` bytes, in whole cache
        lines."""
        step = line // memory_of(self.tensor).dtype.itemsize
        size = step * math.ceil(self.count / math.ceil(self.bytes / most) / step)
        return [
            replace(self, start=self.start + first, count=min(size, self.count - first))
            for first in range(0, self.count, size)
        ]


Shares = dict[MapOp, list[Region]]


def prefetch(program: ModuleOp, settings: Settings) -> None:
    target, constant = settings.target, kernels.constants(program)
    if target.is_gpu:
        return
    for task in [op for op in program.walk() if isinstance(op, ParallelOp)]:
        ops = [op for op in task.block.ops if isinstance(op, MapOp)]
        expect(all(op.schedule for op in ops), f"{task.label.data} needs its stages' schedules")
        stages = {op: Problem.of(op, target, constant) for op in ops}
        for op, regions in _shares(task, stages).items():
            for region in regions:
                region.hint_before(op)


def _shares(task: ParallelOp, stages: Mapping[MapOp, Problem]) -> Shares:
    """Returns what each stage fetches. A schedule turns that off by a `lookahead` of 0."""
    asked = [op.fields()["schedule"][0][1].lookahead for op in stages if op.contractions]
    if asked and not any(asked):
        return {}
    return (_slice_prefetches(task, stages) if asked else {}) or _row_prefetches(task, stages)


def _accesses(stages: Mapping[MapOp, Problem]) -> list[Access]:
    every = (access for op in stages for access in (*op.reads, *op.writes))
    return [access for access in every if memory_of(access.tensor).location == GLOBAL]


def _slice_prefetches(task: ParallelOp, stages: Mapping[MapOp, Problem]) -> Shares:
    """Plans prefetches where tensors have one slice for each task. The stages share the chunks of a
    later task's slices, in proportion to their work. Sequential streams are left out of that."""
    caches = next(iter(stages.values())).target.caches
    shares = {} if caches.follows_streams else _sequential_streams(task, stages)
    served = {region.tensor for share in shares.values() for region in share}
    slices = _later_slices(task, [a for a in _accesses(stages) if a.tensor not in served], caches)
    total, done = sum(s.bytes for s in slices), 0
    most = min(_CHUNK, math.ceil(total / (2 * len(stages))))
    ends = list(accumulate(estimate(cpu_model.work(problem)) for problem in stages.values()))
    for chunk in filter(None, chain(*zip_longest(*(s.chunks(most, caches.line) for s in slices)))):
        number = bisect(ends, ends[-1] * (done + chunk.bytes / 2) / total)
        shares.setdefault(list(stages)[number], []).append(chunk)
        done += chunk.bytes
    return shares


def _sequential_streams(task: ParallelOp, stages: Mapping[MapOp, Problem]) -> Shares:
    """Returns the prefetches for slices that their first stage accesses in order. That stage
    prefetches a short distance ahead of itself."""
    shares, seen = Shares(), set[SSAValue]()
    for op, problem in stages.items():
        for access in _accesses({op: problem}):
            own = None if access.tensor in seen else _slice(task, access)
            seen.add(access.tensor)
            if own and _is_in_order(op, access, own):
                start = own.start + _STREAM_DISTANCE // memory_of(own.tensor).dtype.itemsize
                shares.setdefault(op, []).append(replace(own, start=start, level=1))
    return shares


def _is_in_order(op: MapOp, access: Access, own: Region) -> bool:
    """Whether each step of the stage's outermost loop takes the next part of the slice."""
    batch = op.loops[0]
    step = memory_of(access.tensor).offset(access.exprs("at")).stride(batch)
    return step is not None and step * cast(Expr, batch.extent) == own.count


def _later_slices(task: ParallelOp, accesses: list[Access], caches: Caches) -> list[Region]:
    """Returns the slices of a later task. They go to L1 if it has room for them, for the task's own
    slices and for as much scratch."""
    slices, bytes_ = _FAR if caches.follows_streams else _NEAR
    own = filter(None, dict.fromkeys(_slice(task, access) for access in accesses))
    kept = [s for s in own if 2 * s.bytes <= caches.l2]  # else it is evicted
    ahead = {s: max(slices, math.ceil(bytes_ / s.bytes)) for s in kept}
    level = 1 if sum((n + 2) * s.bytes for s, n in ahead.items()) <= caches.l1 else 2
    return [replace(s, start=s.start + n * s.count, level=level) for s, n in ahead.items()]


def _slice(task: ParallelOp, access: Access) -> Region | None:
    """Returns the task's slice of a tensor, if the access touches at least half of it."""
    (number,), memory = task.loops, memory_of(access.tensor)
    offset = memory.offset(access.exprs("at"))
    if (step := offset.stride(number)) is None or not (count := step.constant):
        return None
    loops, whole = _indexing_loops(access, offset), cast(Expr, number.extent) * count
    if 2 * estimate(product(cast(Expr, var.extent) for var in loops)) < count:
        return None
    if memory.elements == whole:
        return Region(access.tensor, Expr.of(number) * count, count)
    # It may be one of several fields that are stacked in a tensor.
    field = offset.substitute(dict.fromkeys((number, *loops), ZERO))
    is_stacked = (
        set(field.variables) <= set(whole.variables) and exact_quotient(field, whole) is not None
    )
    if not is_stacked or not (exact_quotient(memory.elements, whole) or ZERO).constant:
        return None
    return Region(access.tensor, field + Expr.of(number) * count, count)


def _indexing_loops(access: Access, offset: Expr) -> list[Var]:
    """Returns the loops of an access's stage that its offset depends on."""
    around = dict.fromkeys((*kernel_of(access).loops, *cast(LoopsOp, access.parent_op()).loops))
    return [var for var in around if var in offset.variables]


def _row_prefetches(task: ParallelOp, stages: Mapping[MapOp, Problem]) -> Shares:
    """Plans prefetches where a task takes some rows: its busiest pointwise stage fetches the next
    task's."""
    (number,), rows = task.loops, dict[Region, None]()
    lets = {
        cast(Var, index_expr(op.result).factor): op.exprs("named")[0]
        for op in task.block.ops
        if isinstance(op, LetOp)
    }
    others = {op: problem for op, problem in stages.items() if not problem.streams_rhs}
    for own in filter(None, map(_rows, _accesses(others))):
        start = own.start.substitute(lets)
        is_loaded = bool(loaded_variables(start))
        if number in start.variables and not is_loaded:
            rows[replace(own, start=start.substitute({number: Expr.of(number) + 1}))] = None
    able = [op for op, problem in stages.items() if not problem.atom and problem.rows != 1]
    return {max(able, key=lambda op: stages[op].work): list(rows)} if able else {}


def _rows(access: Access) -> Region | None:
    """Returns the region that a stage accesses, if that is short rows at a constant pitch."""
    offset = memory_of(access.tensor).offset(access.exprs("at"))
    loops = sorted(_indexing_loops(access, offset), key=lambda var: offset.stride(var) != 1)
    if len(loops) != 2 or offset.stride(loops[0]) != 1:
        return None
    (count, rows), pitch = (cast(Expr, v.extent) for v in loops), offset.stride(loops[1])
    if pitch is None or count.constant is None:
        return None
    start = offset.substitute(dict.fromkeys(loops, ZERO))
    found = Region(access.tensor, start, count.constant, rows, pitch)
    return found if found.bytes <= _LONGEST_ROW else None
