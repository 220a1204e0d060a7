"""Spreads long reductions and scans over many blocks, in an order that only their length decides.

A reduction's whole parts are reduced by a kernel of their own. The original then takes those
results, and the elements that are left over:

    parts[p] = sum(x[8192 p + r] for r in 8192)
    y = sum(parts[p] for p in n // 8192) + sum(x[n // 8192 * 8192 + r] for r in n % 8192)

A scan is reduce-then-scan: the totals of its parts are scanned first, and each part is then
scanned in registers, from the total before it. A launch of no blocks is skipped, so a run-time
length that turns out short costs nothing.
"""

from collections.abc import Callable
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from qcc.dialects import kernel
from qcc.dialects.builder import Builder
from qcc.dialects.cloner import with_predicates
from qcc.dialects.fields import Scalar
from qcc.dialects.kernel import FoldOp, MapOp, ReadOp, ReduceOp, StoreOp
from qcc.dialects.pointwise import ApplyOp
from qcc.dialects.types import dtype_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices, Name
from qcc.passes.analysis.problem import is_vector_reduction, power_of_two
from qcc.passes.analysis.recurrences import recurrences
from qcc.passes.analysis.rows import LONGEST_ROW
from qcc.passes.graph.sequences import scan_in_order
from qcc.passes.kernel.collapse import collapse_kernel
from qcc.passes.settings import Settings
from qcc.symbolic.dtypes import F32, F64, INTEGERS
from qcc.symbolic.expr import Expr, at_most, ceildiv, minimum
from qcc.symbolic.functions import REDUCTIONS
from qcc.symbolic.memory import Memory

_ROW_PART = 8192
_COLUMN_PART, _LONGEST_COLUMN = 128, 512
"""One thread reduces a column, so its parts are short."""
_SCAN_PART, _LONGEST_SCAN_IN_ORDER = 2048, 128
_LEVELS = 2
"""Parts of parts shorten any tensor that fits in memory enough."""

Element = Callable[[Builder, Expr, Expr], SSAValue]
"""Builds the element of some rows at a row and a position."""


def split_reductions(program: ModuleOp, settings: Settings) -> None:
    if not settings.target.is_gpu:
        return
    for op in kernels.running(program):
        if op.is_stage or op.contractions or op.loaded_indices:
            continue
        if op.ordered:
            _split_scan(op)
        else:
            for reduction in [inner for inner in op.block.ops if isinstance(inner, ReduceOp)]:
                _split(op, reduction, _LEVELS)


def _split(op: MapOp, reduction: ReduceOp, levels: int) -> None:
    along_row, (count,) = is_vector_reduction(reduction), reduction.bounds
    part, longest = (_ROW_PART, LONGEST_ROW) if along_row else (_COLUMN_PART, _LONGEST_COLUMN)
    is_nested = any(isinstance(inner, FoldOp) for inner in reduction.block.ops)
    if not levels or is_nested or at_most(count, longest):
        return
    kind, order = reduction.kind.data, reduction.fields().get("order")
    step, whole, own = reduction.block.args[0], count // part, kernels.loops_of(op)

    def reduced(builder: Builder, at: Indices, first: Expr, length: Expr) -> SSAValue:
        def element(offset: Expr) -> SSAValue:
            indices = dict(zip(op.block.args, at, strict=True)) | {step: first + offset}
            return kernels.recompute(builder, reduction.yielded[0], indices)

        return kernels.make_reduction(builder, kind, order, length, element)

    # The parts lie as the elements did: side by side for a row, and apart for a column.
    place, outside = len(own) if along_row else 0, kernels.before(op)

    def of_part(at: Indices) -> SSAValue:
        return reduced(outside, [*at[:place], *at[place + 1 :]], at[place] * part, Expr.of(part))

    loops = [*own[:place], ("part", whole), *own[place:]]
    parts = kernels.make_tensor(outside, kernels.helper_name(op, "parts"), loops, of_part)
    (parts,) = _located(collapse_kernel(cast(MapOp, parts.owner)), reduction).outputs
    builder, at = kernels.before(reduction), kernels.subscripts(op, own)

    def part_result(number: Expr) -> SSAValue:
        return kernels.read(builder, parts, [*at[:place], number, *at[place:]])

    result = of_parts = kernels.make_reduction(builder, kind, order, whole, part_result)
    if count % part != 0:
        rest = reduced(builder, at, whole * part, count % part)
        result = builder.apply(REDUCTIONS[kind], of_parts, rest)
    kernels.replace(reduction, [result])
    if not along_row:
        _split(op, cast(ReduceOp, of_parts.owner), levels - 1)


def _located(new: MapOp, old: kernel.Op) -> MapOp:
    for inner in new.walk():
        inner.location = old.location
    return new


def _split_scan(op: MapOp) -> None:
    """Floats that are multiplied, or have 16 bits, depend too much on the order to leave it."""
    carried, (rows, length, columns) = recurrences(op), op.bounds
    if len(carried) != 1 or len(op.writes) != 1:
        return
    if columns != 1 and not at_most(LONGEST_ROW + 1, length):  # a thread takes each column
        return
    ((earlier, store),) = carried.items()
    step, kinds = store.value.owner, {name: kind for kind, name in REDUCTIONS.items()}
    if not isinstance(step, ApplyOp) or step.inputs[0] is not earlier.result:
        return
    kind, dtype = kinds[step.FUNCTION.name], dtype_of(store.value)
    is_free = dtype in INTEGERS or (kind == "sum" and dtype in (F32, F64))
    if not is_free or at_most(length, _LONGEST_SCAN_IN_ORDER):
        return

    def loops(row: Expr, position: Expr) -> dict[SSAValue, Expr]:
        return dict(zip(op.block.args, (row // columns, position, row % columns), strict=True))

    def element(builder: Builder, row: Expr, position: Expr) -> SSAValue:
        return kernels.recompute(builder, step.inputs[1], loops(row, position))

    def place(row: Expr, position: Expr) -> Indices:
        return store.exprs("at", loops(row, position).__getitem__)

    scan = _Scan(op, kind, cast(Scalar, earlier.fields()["fill"]), rows * columns)
    scan.build(kernels.name_of(op), length, element, store.tensor, place, _LEVELS)
    kernels.erase(op)


class _Scan:
    def __init__(self, op: MapOp, kind: str, start: Scalar, rows: Expr):
        self.op, self.kind, self.start, self.rows = op, kind, start, rows
        self.builder, self.helpers = kernels.before(op), 0

    def _helper_name(self) -> Name:
        self.helpers += 1
        label = self.op.label.data
        return Name(f"{label}_parts{self.helpers - 1 or ''}", "parts", label)

    def build(
        self,
        name: Name,
        length: Expr,
        element: Element,
        result: SSAValue,
        place: Callable[[Expr, Expr], Indices],
        levels: int,
    ) -> None:
        builder, longest = self.builder, max(length.constant or _SCAN_PART, _LONGEST_SCAN_IN_ORDER)
        size = min(power_of_two(longest), _SCAN_PART)
        carries = None if at_most(length, size) else self._carries(length, element, levels - 1)

        def body(at: Indices) -> None:
            row, part, within = at
            position = part * size + within
            # What lies past the end reaches no result, so it may be any element.
            whole = length.divisor % size == 0
            value = element(builder, row, position if whole else minimum(position, length - 1))
            fields = {"kind": self.kind, "size": size, "prefix": True}
            value = builder.make(kernel.AcrossOp, [value], [value.type], **fields).result
            if carries:
                fields = with_predicates({"at": (row, part - 1), "fill": self.start}, [part - 1])
                before = builder.value(ReadOp, [carries], value.type, **fields)
                value = builder.apply(REDUCTIONS[self.kind], before, value)
            inside = [] if whole else [length - 1 - position]
            fields = with_predicates({"at": tuple(place(row, position))}, inside)
            builder.make(StoreOp, [value, result], [], None, **fields)

        extents = self.rows, ceildiv(length, size), Expr.of(size)
        loops = list(zip(kernels.MATRIX_LOOPS, extents, strict=True))
        _located(kernels.make_map(builder, name, loops, [], body), self.op)

    def _carries(self, length: Expr, element: Element, levels: int) -> SSAValue:
        """Returns the scan's value at the end of each whole part."""
        builder, count = self.builder, length // _SCAN_PART

        def total(at: Indices) -> SSAValue:
            def member(offset: Expr) -> SSAValue:
                return element(builder, at[0], at[1] * _SCAN_PART + offset)

            return kernels.make_reduction(builder, self.kind, "lanes", Expr.of(_SCAN_PART), member)

        loops = [("row", self.rows), ("part", count)]
        totals = kernels.make_tensor(builder, self._helper_name(), loops, total)
        (totals,) = _located(collapse_kernel(cast(MapOp, totals.owner)), self.op).outputs
        name = self._helper_name()
        if not levels:
            return scan_in_order(builder, name, self.kind, totals, axis=1)
        carries = kernels.allocate(builder, Memory(self.start.dtype, (self.rows, count)), "carries")

        def read_total(builder: Builder, *at: Expr) -> SSAValue:
            return kernels.read(builder, totals, at)

        self.build(name, count, read_total, carries, lambda *at: at, levels)
        return carries
