"""Merges reductions along rows with the kernels that use them, so that the rows stay in registers.

    for i:    top[i] = max(abs(x[i, r]) for r)            for i, j:  top = across max abs(x[i, j])
    for i, j: codes[i, j] = x[i, j] / top[i]        ->               codes[i, j] = x[i, j] / top

The merged kernel has a point for each element, and a reduction becomes a `qcc.across` of the points
of one row, or of one group within it. What is computed once for each row is computed at all of its
points. On a GPU this makes one launch of a norm or a softmax, and of any quantizer after it. A CPU
chains long rows instead, and merges short groups, which then join the epilogue of their product.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import kernel
from qcc.dialects.base import LoopValues, Op
from qcc.dialects.builder import Builder, named
from qcc.dialects.cloner import Cloner
from qcc.dialects.kernel import Access, MapOp, ReadOp, ReduceOp, StoreOp, WriteOp
from qcc.dialects.types import memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.analysis.problem import is_vector_reduction
from qcc.passes.analysis.rows import LONGEST_ROW, has_short_groups, row_length
from qcc.passes.kernel.chaining.shared_loops import readers
from qcc.passes.settings import Settings
from qcc.symbolic.expr import ONE, Expr, Var, product
from qcc.symbolic.indexing import flatten, recombine, unflatten
from qcc.symbolic.schedule import VARIANTS, Schedule
from qcc.targets import Target


def merge_rows(program: ModuleOp, settings: Settings) -> None:
    constant = kernels.constants(program)
    for op in kernels.running(program):
        if op.parent is None or not _can_start(op, settings.target):
            continue
        for rows in _starts(op, constant, settings.target):
            _grow(rows, settings.target)
            if op in rows.members and _fits_schedule(rows, settings.schedule):
                _build(rows)
                break
    kernels.remove_unused(program)


@dataclass
class Rows:
    """The kernels that become one, whose loops have these bounds."""

    bounds: tuple[Expr, ...]
    members: dict[MapOp, int] = field(default_factory=dict[MapOp, int])
    """The kernels in order, each with the count of adjacent points that make up one of its own."""

    def loop_values(self, op: MapOp, size: int, at: Indices) -> LoopValues:
        """Returns the values of a member's loops, and of its reductions', at one point."""
        if op.contractions:
            return dict(zip(op.block.args, at, strict=True))
        *outer, column = at
        groups = (*self.bounds[:-1], self.bounds[-1] // size)
        own = unflatten(flatten([*outer, column // size], groups), op.bounds)
        steps = {reduction.block.args[0]: column % size for reduction in _reductions(op)}
        return dict(zip(op.block.args, own, strict=True)) | steps

    def offset(self, access: Access, size: int) -> Expr:
        """Returns the element that an access reaches, in terms of the merged kernel's loops."""
        at = [Expr.of(0 if n == 1 else Var("loop", a, n)) for a, n in enumerate(self.bounds)]
        values = self.loop_values(kernel.kernel_of(access), size, at)
        return recombine(memory_of(access.tensor).offset(access.exprs("at", values.__getitem__)))


def _reductions(op: MapOp) -> list[ReduceOp]:
    return [inner for inner in op.block.ops if isinstance(inner, ReduceOp)]


def _is_plain(op: MapOp) -> bool:
    """Whether a kernel's points are free to be rearranged."""
    scatters = any(write.exprs("among") for write in op.writes)
    special = op.is_stage or op.ordered or op.extremes or op.loaded_indices or op.contractions
    return not (special or scatters or op.spans or 0 in op.bounds)


def _can_start(op: MapOp, target: Target) -> bool:
    if not _is_plain(op):
        return False
    if not target.is_gpu:
        return has_short_groups(op)
    length = row_length(op)
    return 0 < length <= LONGEST_ROW and all(map(is_vector_reduction, _reductions(op)))


def _starts(op: MapOp, constant: set[Operation], target: Target) -> Iterator[Rows]:
    """Yields the first member of each merge to try: the product that a kernel reads, and then the
    kernel itself. A GPU's product shares its columns among warps, so it takes no reduction."""
    sources = {read.source.owner for read in op.reads} - constant
    host, length = sources.pop() if len(sources) == 1 else None, row_length(op)
    if isinstance(host, MapOp) and host.contractions and not (target.is_gpu or host.stores):
        if host.parent is op.parent and not (
            host.extremes or host.spans or host.bounds[-1] == length
        ):
            yield Rows(host.bounds, {host: 1})
    yield Rows((ONE, product(op.bounds), Expr.of(length)), {op: length})


def _grow(rows: Rows, target: Target) -> None:
    """Adds the earliest reader of the results so far, until one needs more than its own points. A
    kernel that stores is the last, since it cannot move later."""
    (first,) = rows.members
    waiting = {reader for tensor in first.outputs for reader in readers(tensor)}
    op: Operation | None = first
    while waiting and not next(reversed(rows.members)).stores:
        op = cast(Operation, op).next_op
        if op is None or any(inner in waiting for inner in kernels.maps_in(op)):
            return
        if op not in waiting:
            continue
        size = _size_as_member(rows, op, target) if isinstance(op, MapOp) else None
        if size is None:
            return
        rows.members[cast(MapOp, op)] = size
        waiting.remove(op)
        waiting.update(reader for tensor in op.results for reader in readers(tensor))


def _size_as_member(rows: Rows, op: MapOp, target: Target) -> int | None:
    """Returns how many points make up one of a kernel's, if it reads only what those compute."""
    if not _is_plain(op) or (op.role and not _needs_no_packing(op, target)):
        return None
    sizes = {1, *rows.members.values()}
    if _reductions(op):
        length = row_length(op)
        is_whole_row = target.is_gpu and rows.bounds[-1] == length
        fits = has_short_groups(op) and rows.bounds[-1].divisor % length == 0
        sizes = {length} if is_whole_row or fits else set[int]()
    size = next((n for n in sizes if product(op.bounds) * n == product(rows.bounds)), None)
    if size is None:
        return None
    shared = (read for read in op.reads if read.source.owner in rows.members)
    return size if all(_reads_own_point(rows, read, size) for read in shared) else None


def _needs_no_packing(op: MapOp, target: Target) -> bool:
    """Whether a helper's result serves its product even if `pack` cannot lay it out."""
    is_aligned = op.bounds[-1].divisor % 16 == 0
    in_fragments = any(atom.registers for atom in target.atoms)
    return op.fields()["role"] == "lhs" and is_aligned and not in_fragments


def _reads_own_point(rows: Rows, read: ReadOp, size: int) -> bool:
    producer = cast(MapOp, read.source.owner)
    write = next(write for write in producer.writes if write.tensor is read.source)
    return read.is_plain and rows.offset(read, size) == rows.offset(write, rows.members[producer])


def _fits_schedule(rows: Rows, schedule: Schedule) -> bool:
    """Whether the user's options, which may be for the kernels apart, suit the merged one."""
    first, *others = rows.members
    if any(op.label.data in schedule.kernels for op in others):
        return False
    span = max(rows.members.values())
    for variant in VARIANTS:
        given = schedule.options(first.label.data, variant, first.has_user_contraction)
        if not first.contractions:
            if any(given[key][-1] < span for key in ("tile", "block") if key in given):
                return False
        elif given.get("epilogue", True) is None or given.get("block", (0, 0))[1] % span:
            return False
    return True


def _build(rows: Rows) -> None:
    first, last = next(iter(rows.members)), next(reversed(rows.members))
    results = [tensor for op in rows.members for tensor in op.outputs]
    kept = [t for t in results if any(reader not in rows.members for reader in readers(t))]
    builder, computed = kernels.before(last), dict[SSAValue, SSAValue]()

    def body(at: Indices) -> None:
        for op, size in rows.members.items():
            indices = rows.loop_values(op, size, at)
            _MemberCloner(builder, indices, computed, kept).run(op.block.ops)

    loops = list(zip(kernels.MATRIX_LOOPS, rows.bounds, strict=True))
    merged = kernels.make_map(builder, kernels.name_of(first), loops, [t.type for t in kept], body)
    merged.attributes.update(last.attributes)
    for old, new in zip(kept, merged.outputs, strict=True):
        old.replace_all_uses_with(named(new, old.name_hint))
    for op in reversed(rows.members):
        kernels.erase(op)


class _MemberCloner(Cloner):
    def __init__(
        self,
        builder: Builder,
        indices: LoopValues,
        computed: dict[SSAValue, SSAValue],
        kept: Sequence[SSAValue],
    ):
        """`computed` holds the point's element of each result so far, and `kept` lists the results
        that are needed outside."""
        super().__init__(builder, indices)
        self.computed, self.kept = computed, kept

    def visit(self, op: Operation) -> None:
        if isinstance(op, ReadOp) and op.source in self.computed:
            self.define(op.results, [self.computed[op.source]])
        elif isinstance(op, ReduceOp) and op.block.args[0] in self.indices:
            (element,) = self.body(op.block)
            fields = {"kind": op.kind.data, "size": op.bounds[0].at({})}
            across = self.builder.make(kernel.AcrossOp, [element], [element.type], **fields)
            across.location = op.location
            self.define(op.results, across.results)
        else:
            super().visit(op)

    def copy(self, op: Op, fields: dict[str, Any]) -> None:
        if isinstance(op, WriteOp | StoreOp):
            fields["at"] = tuple(map(recombine, fields["at"]))
        if isinstance(op, WriteOp):
            self.computed[op.tensor] = self.value(op.value)
            if op.tensor not in self.kept:
                return
            fields["output"] = self.kept.index(op.tensor)
        super().copy(op, fields)
