"""Spreads a long scan over many blocks, by reduce-then-scan: the totals of its parts are scanned
first, and each part is then scanned in registers, from the total before it."""

from collections.abc import Callable
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from qcc.dialects import kernel
from qcc.dialects.builder import Builder
from qcc.dialects.cloner import with_predicates
from qcc.dialects.fields import Scalar
from qcc.dialects.kernel import MapOp, ReadOp, StoreOp
from qcc.dialects.pointwise import ApplyOp
from qcc.dialects.types import dtype_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices, Name
from qcc.passes.analysis.problem import power_of_two
from qcc.passes.analysis.recurrences import recurrences
from qcc.passes.analysis.rows import LONGEST_ROW
from qcc.passes.graph.sequences import scan_in_order
from qcc.passes.kernel.collapse import collapse_kernel
from qcc.passes.settings import Settings
from qcc.symbolic.dtypes import F32, F64, INTEGERS
from qcc.symbolic.expr import Expr, at_most, ceildiv, minimum
from qcc.symbolic.functions import REDUCTIONS
from qcc.symbolic.memory import Memory

_SCAN_PART, _LONGEST_SCAN_IN_ORDER = 2048, 128
_LEVELS = 2
"""Parts of parts shorten any tensor that fits in memory enough."""

Element = Callable[[Builder, Expr, Expr], SSAValue]
"""Builds the element of some rows at a row and a position."""


def split_scans(program: ModuleOp, settings: Settings) -> None:
    for op in kernels.running(program) if settings.target.is_gpu else ():
        if op.ordered and not (op.is_stage or op.contractions or op.loaded_indices):
            _split_scan(op)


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
        kernels.located(kernels.make_map(builder, name, loops, [], body), self.op)

    def _carries(self, length: Expr, element: Element, levels: int) -> SSAValue:
        """Returns the scan's value at the end of each whole part."""
        builder, count = self.builder, length // _SCAN_PART

        def total(at: Indices) -> SSAValue:
            def member(offset: Expr) -> SSAValue:
                return element(builder, at[0], at[1] * _SCAN_PART + offset)

            return kernels.make_reduction(builder, self.kind, "lanes", Expr.of(_SCAN_PART), member)

        loops = [("row", self.rows), ("part", count)]
        totals = kernels.make_tensor(builder, self._helper_name(), loops, total)
        (totals,) = kernels.located(collapse_kernel(cast(MapOp, totals.owner)), self.op).outputs
        name = self._helper_name()
        if not levels:
            return scan_in_order(builder, name, self.kind, totals, axis=1)
        carries = kernels.allocate(builder, Memory(self.start.dtype, (self.rows, count)), "carries")

        def read_total(builder: Builder, *at: Expr) -> SSAValue:
            return kernels.read(builder, totals, at)

        self.build(name, count, read_total, carries, lambda *at: at, levels)
        return carries
