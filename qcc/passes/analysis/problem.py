"""Summarizes a kernel for the cost models and the legality checks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdsl.ir import Operation, SSAValue

from qcc.dialects import kernel, tile
from qcc.dialects.base import expect
from qcc.dialects.kernel import ContractOp, MapOp, ReduceOp, kernel_of
from qcc.dialects.loaded_index import LoadIndexOp
from qcc.dialects.pointwise import ApplyOp, LiteralOp
from qcc.dialects.types import dtype_of, is_scalar, memory_of
from qcc.passes.analysis import ranges
from qcc.passes.analysis.agreement import TINY
from qcc.passes.analysis.operands import (
    is_fixed,
    is_gathered,
    is_in_fragments,
    main_read,
    narrow_weights,
    packable,
    run_length,
    runs_along,
)
from qcc.passes.analysis.positions import is_narrowed_iota
from qcc.passes.analysis.rows import matrices
from qcc.passes.analysis.scales import scale_reads
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import width
from qcc.symbolic.expr import Expr, upper_bound
from qcc.symbolic.memory import GLOBAL
from qcc.symbolic.packing import Packing
from qcc.targets import Atom, Target

Given = dict[str, Any]
"""A variant's options, while a cost model completes them."""

FEW_ROWS = 4
"""Up to this many rows, an atom of one row can beat a matrix atom."""

PACED_TILES = 4
"""Up to this many tiles of rows, reading the weights takes about as long as multiplying them."""

_WORD = 4
_COSTLY_OPS, _ACROSS_OPS, _PLAIN_OPS = 16, 6, 5
_SHORTEST_VECTOR_REDUCTION = 16


@dataclass(frozen=True)
class Problem:
    name: str
    starred: bool
    """Whether a schedule's "*" entry applies to the kernel."""

    target: Target
    batch: Expr
    rows: Expr
    columns: Expr

    atom: Atom | None
    k_sizes: tuple[Expr, ...]
    """The K of each contraction."""

    group: int | None
    """A block's K must be a multiple of this, so that it holds whole groups."""

    part: int | None
    """The K of each part, if a float32 sum may be too long to be taken whole."""

    packed: bool
    """Whether every right operand is a constant, which `pack` will lay out for the atom."""

    lhs_packed: bool
    """Whether `pack` will lay every left operand out in the fragments of a matrix register."""

    widened: bool
    """Whether a right operand is stored narrower than the atom takes it."""

    row_major: bool
    """Whether a right operand that is not packed is contiguous along its columns."""

    in_fragments: bool
    """Whether every right operand, though not packed, has each column's step of K side by side."""

    weight_bytes: float
    """The stored size of one element of the right operand, in bytes."""

    rhs_bits: tuple[int, ...]
    """For each right operand that will be packed, how many bits hold an element."""

    lhs_bytes: int
    """The size of an element of the left operand, as it is staged."""

    scales: tuple[tuple[int, int], ...]
    """The bytes and the length of a group, of each scale that is staged with a product's codes."""

    widest: int
    """The size in bytes of the widest scalar outside the contractions."""

    narrowest: int
    """The size in bytes of an element of the narrowest result."""

    transposes: bool
    """Whether some read is contiguous along the row loop, and not along the column loop."""

    reduces_in_vectors: bool
    """Whether a reduction is best vectorized along its own axis, one result at a time."""

    reduces_columns: bool
    """Whether the kernel has a long, cheap reduction down columns, with a result in each lane."""

    only_extremes: bool
    """Whether every write of the kernel is a whole-tensor minimum or maximum."""

    span: int
    """The size of the largest `qcc.across`, whose points one step must take together, or else 1."""

    ordered: bool
    """Whether the rows must be computed in order."""
    work: int
    """Roughly how many instructions a vector of the epilogue takes."""
    threads: int | None
    """The task's count of threads, if the kernel is a stage of a task."""
    prologue: tuple[int, int]
    """The counts of loads and of other instructions that make one vector of the right operand."""
    local: tuple[bool, bool]
    """Whether the left and the right operands read only local memory."""
    run: int
    """The left operands are contiguous for this much of K at a time, or else it is 1."""
    gathered: bool
    """Whether a left operand must be staged, since it has windows that cannot be read in place."""
    converted: bool
    """Whether a right operand is computed from narrow run-time weights."""

    @property
    def lanes(self) -> int:
        """The count of elements in one vector of the epilogue."""
        return max(1, self.target.vector_bytes // self.widest)

    @property
    def streams_rhs(self) -> bool:
        """Whether it is a stage that only passes a few rows over a right operand in memory. That is
        best prefetched at the pace at which it is read."""
        few = estimate(self.rows) <= 2 * FEW_ROWS and any(estimate(k) > TINY for k in self.k_sizes)
        return bool(self.threads and few and not (self.packed or self.local[1]))

    @property
    def granule(self) -> tuple[int, int]:
        """The columns and the K that a tile must be multiples of, for its weights to be packed."""
        assert self.atom is not None
        steps = [self.atom.shape[1], self.atom.shape[2]]
        for bits in self.rhs_bits:
            k_divisor, has_scales = self.group or self.k_divisor, bool(self.scales)
            for best in packings(bits, False, self.atom, self.target, k_divisor, has_scales)[:1]:
                steps[best.axis] = math.lcm(steps[best.axis], best.span)
        return steps[0], steps[1]

    @property
    def is_splittable(self) -> bool:
        """Whether the parts of K can be tasks of their own."""
        return bool(self.atom) and not self.threads and all(k.constant for k in self.k_sizes)

    @property
    def k_divisor(self) -> int:
        return math.gcd(*(size.divisor for size in self.k_sizes))

    def using(self, name: str | None) -> Problem:
        """Returns the same problem with the atom that one variant names."""
        if self.atom is None or name is None:
            return self
        if not (atom := self.target.atom(name)).can_replace(self.atom):
            raise InvalidValue(
                f"the kernel was legalized for {self.atom.name}, which {name} is unlike"
            )
        return replace(self, atom=atom)

    @staticmethod
    def of(op: MapOp, target: Target, constant: set[Operation]) -> Problem:
        names = {contraction.fields().get("atom") for contraction in op.contractions}
        expect(len(names) <= 1 and None not in names, f"{op.label.data} needs one atom")
        atom = target.atom(names.pop() or "") if names else None
        reads = [main_read(contraction, 1) for contraction in op.contractions]
        packed = all(read and is_fixed(read, constant) for read in reads)
        inputs = [[contraction.inputs[side] for contraction in op.contractions] for side in (0, 1)]
        widened = any(
            read and read.result is not f for read, f in zip(reads, inputs[1], strict=True)
        )
        prologue = kernel.computing(inputs[1][:1])
        loads = sum(isinstance(inner, kernel.ReadOp) for inner in prologue)
        task = tile.enclosing_kernel(op)
        outside = [inner for inner in op.walk() if not isinstance(inner.parent_op(), ContractOp)]
        scalars = [value for inner in outside for value in inner.results if is_scalar(value)]
        if op.ordered:
            scalars = _in_vectors(op, scalars)
        if not target.is_gpu:
            scalars = [value for value in scalars if not is_narrowed_iota(value)]
        batch, rows, columns = op.bounds
        bits = tuple(ranges.significant_bits(read.result)[0] for read in reads if read and packed)
        stored = [_stored_bits(read, packed) for read in reads if read]
        lengths = [c.length.at({}) for c in op.contractions if c.group]
        part = min((c.part_length for c in op.contractions if c.has_long_sum), default=None)
        run = math.lcm(*(run_length(c) or 1 for c in op.contractions))
        scales = max((_staged_scales(c, target) for c in op.contractions), key=len, default=())
        return Problem(
            op.label.data,
            op.has_user_contraction,
            target,
            batch,
            rows,
            columns,
            atom=atom,
            k_sizes=tuple(contraction.k_size for contraction in op.contractions),
            group=math.lcm(*lengths) if lengths else None,
            part=part,
            packed=packed,
            lhs_packed=bool(atom and atom.registers)
            and all(packable(op, c, 0, target) for c in op.contractions),
            widened=widened,
            row_major=not packed
            and any(runs_along(c.inputs[1], op.loops[2]) for c in op.contractions),
            in_fragments=bool(atom and atom.shape[0] == 1 and not packed)
            and all(is_in_fragments(c, atom.shape[2]) for c in op.contractions if atom),
            weight_bytes=(max if scales else min)(
                (_stored_bytes(n, target, bool(scales)) for n in stored), default=1
            ),
            lhs_bytes=max((_staged_bytes(c, target) for c in op.contractions), default=0),
            scales=scales,
            rhs_bits=bits,
            widest=max(dtype_of(value).itemsize for value in scalars),
            narrowest=min(dtype_of(write.value).itemsize for write in op.writes),
            transposes=not op.ordered and any(_is_transposed(op, read) for read in op.reads),
            reduces_in_vectors=not (atom or op.ordered)
            and any(map(is_vector_reduction, op.block.ops)),
            reduces_columns=any(map(_is_plain_column_reduction, op.block.ops)),
            only_extremes=op.extremes == op.writes,
            span=max(op.spans, default=1),
            ordered=bool(op.ordered),
            work=sum(map(_instructions, op.block.ops)),
            threads=task.thread_count if task else None,
            prologue=(loads, sum(map(_instructions, prologue)) - loads),
            local=(all(map(_is_local, inputs[0])), all(map(_is_local, inputs[1]))),
            run=math.gcd(run, part or 0),
            gathered=any(is_gathered(c, target) for c in op.contractions),
            converted=not packed and any(narrow_weights(operand) for operand in inputs[1]),
        )


def packings(
    bits: int, signed: bool, atom: Atom, target: Target, k_divisor: int, has_scales: bool
) -> list[Packing]:
    """Returns the ways to pack a right operand of so many bits, densest first. The members of a run
    are in different registers of one thread, so that a shift extracts a whole register's worth."""
    if target.is_gpu and has_scales:  # zero scales pad K, so any run fits
        return [Packing(max(bits, 4), signed, 1, atom.shape[2])] if bits <= 6 else []
    if target.is_gpu:
        return [Packing(4, signed, 1, atom.shape[2] // 2)] if bits <= 4 else []
    along_k = Packing(bits, signed, 1, min(atom.shape[2], _WORD))
    dense = [along_k] if 4 != bits < 8 and k_divisor % along_k.span == 0 else []
    return dense + ([Packing(4, signed, 0, atom.shape[1])] if bits <= 4 else [])


def _in_vectors(op: MapOp, scalars: Sequence[SSAValue]) -> list[SSAValue]:
    """Leaves out those that are the same for a whole row, as a scatter's index is."""
    column, stored = op.block.args[2], [write.value for write in op.writes]
    return stored + [value for value in scalars if column in kernel.loops_used(value)]


def _stored_bits(read: kernel.ReadOp, is_constant: bool) -> int:
    """Once a constant is folded, only its packing shows how narrow it is."""
    if packing := memory_of(read.source).packing:
        return packing.bits
    return ranges.significant_bits(read.result)[0] if is_constant else width(dtype_of(read.result))


def _stored_bytes(bits: int, target: Target, has_scales: bool) -> float:
    if target.is_gpu and bits < 8:
        return max(bits, 4) / 8 if bits <= (6 if has_scales else 4) else 1
    return bits / 8


def _staged_bytes(contraction: ContractOp, target: Target) -> int:
    read = main_read(contraction, 0) if target.async_copies else None
    return dtype_of(read.result if read else contraction.inputs[0]).itemsize


def _staged_scales(contraction: ContractOp, target: Target) -> tuple[tuple[int, int], ...]:
    reads = scale_reads(contraction) if target.async_copies else {}
    return tuple((dtype_of(read.result).itemsize, length) for read, length in reads.items())


def _is_local(operand: SSAValue) -> bool:
    return all(memory_of(read.source).location != GLOBAL for read in kernel.reads_of(operand))


def is_vector_reduction(op: Operation) -> bool:
    """Whether an op is a reduction that is best vectorized along its own axis."""
    if not isinstance(op, ReduceOp) or estimate(op.bounds[0]) < _SHORTEST_VECTOR_REDUCTION:
        return False
    if op.order:
        return op.order.data == "lanes"
    reads = [inner for inner in op.block.ops if isinstance(inner, kernel.ReadOp)]
    column = kernel_of(op).loops[2]
    gathered = (memory_of(read.source).offset(read.exprs("at")) for read in reads if read.among)
    if any(offset.stride(column) == 1 for offset in gathered):  # whole rows of a table
        return False
    offsets = matrices(memory_of(read.source).offset(read.exprs("at")) for read in reads)
    along = any(offset.stride(op.loops[0]) == 1 for offset in offsets)
    return along or not any(offset.stride(column) == 1 for offset in offsets)


def _is_plain_column_reduction(op: Operation) -> bool:
    if not isinstance(op, ReduceOp) or is_vector_reduction(op):
        return False
    is_long = estimate(op.bounds[0]) >= _SHORTEST_VECTOR_REDUCTION
    return is_long and sum(map(_instructions, op.block.ops)) <= _PLAIN_OPS


def _is_transposed(op: MapOp, read: kernel.ReadOp) -> bool:
    offset = memory_of(read.source).offset(read.exprs("at"))
    return offset.stride(op.loops[1]) == 1 and offset.stride(op.loops[2]) not in (0, 1)


def estimate(size: Expr, unknown: int = 2048) -> int:
    return max(1, unknown if (known := capacity(size).constant) is None else known)


def capacity(size: Expr) -> Expr:
    """Returns a stage's extent, or its upper bound if it depends on the loops of its task."""
    if all(var.kind == "size" for var in size.variables):
        return size
    return Expr.of(upper_bound(size) or 1)


def multiple(wanted: float, step: int, limit: int | None = None) -> int:
    """Rounds `wanted` down to a positive multiple of `step`, no larger than is needed to cover
    `limit`."""
    count = int(wanted // step)
    return step * max(1, count if limit is None else min(count, -(-limit // step)))


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _instructions(op: Operation) -> int:
    if isinstance(op, LiteralOp | ContractOp | LoadIndexOp | kernel.LiveOp):
        return 0
    if isinstance(op, ReduceOp):
        return estimate(op.bounds[0]) * sum(map(_instructions, op.block.ops))
    if isinstance(op, kernel.AcrossOp):
        return _ACROSS_OPS
    return _COSTLY_OPS if isinstance(op, ApplyOp) and op.FUNCTION.costly else 1
