"""Gives every kernel three loops: batch, row and column. Columns will lie along vectors.

With a contraction, the left operand is independent of the column loop and the right operand of the
row loop. So a batch of inputs times one weight matrix becomes a single, taller matmul.
"""

from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp

from qcc.dialects import kernel
from qcc.dialects.base import Op
from qcc.dialects.cloner import Cloner
from qcc.dialects.kernel import Access, MapOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.analysis.operands import typical
from qcc.passes.settings import Settings
from qcc.symbolic.dtypes import FLOATS
from qcc.symbolic.expr import ZERO, Expr, Var, product
from qcc.symbolic.indexing import divisions, unflatten

_VECTOR = 16
_FEWEST_SWAPPED_ROWS = 512
"""As columns, fewer would lose more to the padding of their last tile than they gain."""


def collapse(program: ModuleOp, settings: Settings) -> None:
    constant = kernels.constants(program)
    for op in kernels.maps(program):
        if op not in constant:
            collapse_kernel(op)


def collapse_kernel(op: MapOp) -> MapOp:
    if _is_transposed(op):
        end = cast(Op, op.contractions[0].block.last_op)
        end.operands = end.operands[::-1]
        op.contractions[0].properties.pop("windows", None)
    groups = _groups(op)
    shapes = [[cast(Expr, var.extent) for var in group] for group in groups]

    def old(at: Indices) -> Indices:
        values: dict[Var, Expr] = {}
        for group, shape, index in zip(groups, shapes, at, strict=True):
            values.update(zip(group, unflatten(index, shape), strict=True))
        return [values.get(var, ZERO) for var in op.loops]

    loops = list(zip(kernels.MATRIX_LOOPS, map(product, shapes), strict=True))
    return kernels.rebuild(op, loops, old, _Flattening)


def _is_transposed(op: MapOp) -> bool:
    """Whether a float matmul's result and left operand are both contiguous along its rows, as for a
    1 x 1 convolution of channels-first tensors. Its transpose then moves whole vectors."""
    contractions, loops = op.contractions, [var for var in op.loops if var.extent != 1]
    if len(contractions) != 1 or op.is_stage or dtype_of(contractions[0].result) not in FLOATS:
        return False
    lhs, rhs = contractions[0].inputs
    accesses = [*kernel.reads_of(lhs), *op.writes]
    rows = [var for var in loops if var.key not in kernel.loops_used(rhs)]
    many = typical(product(cast(Expr, var.extent) for var in rows)) >= _FEWEST_SWAPPED_ROWS
    many = many or bool(contractions[0].dot)  # its one column would waste more
    along = any(all(_position(a, a.exprs("at")).stride(v) == 1 for a in accesses) for v in rows)
    single = not divisions(*(index for access in accesses for index in access.exprs("at")))
    return along and many and isinstance(rhs.owner, kernel.ReadOp) and single


def _groups(op: MapOp) -> tuple[list[Var], list[Var], list[Var]]:
    # A packed tensor is padded along the loops that its kernel already has.
    if op.ordered or any(memory_of(write.tensor).storage for write in op.writes):
        return [op.loops[0]], [op.loops[1]], [op.loops[2]]
    if op.is_for_registers:
        return [], list(op.loops[:-1]), list(op.loops[-1:])
    # A task loads each index once, so the loops that an index depends on join the batch.
    loading = {index for load in op.loaded_indices for index in load.index_operands}
    batch = [var for var in op.loops if var.extent != 1]
    loops = [var for var in batch if var.key not in loading]
    lhs, rhs = (
        {index for c in op.contractions for index in kernel.loops_used(c.inputs[side])}
        for side in (0, 1)
    )
    positions = [_position(access, access.exprs("at")) for access in (*op.reads, *op.writes)]
    predicates = [p for inner in op.walk() for p in cast(Op, inner).exprs("inside")]
    predicates += [p for inner in op.block.ops for p in cast(Op, inner).exprs("where")]
    if loops and typical(cast(Expr, loops[-1].extent)) >= 2 * _VECTOR:  # or each lane would divide
        counters = (inner for inner in op.block.ops if isinstance(inner, kernel.IndexOp))
        positions += [inner.exprs("at")[0] for inner in counters if not op.contractions]
    if not op.contractions and (square := _transposed_loops(op, loops)):
        return [var for var in batch if var not in square], square[:1], square[1:]
    columns: list[Var] = []
    for var in reversed([var for var in loops if var.key not in lhs]):
        if not columns or _continues(var, columns[0], positions + predicates):
            columns.insert(0, var)
            continue
        # The addresses jump between runs of the inner loop. That is cheap if the runs align with
        # vectors, and it pays if the columns would otherwise be too few to fill one, or if the left
        # operand would be read again.
        width = product(cast(Expr, column.extent) for column in columns)
        narrow = width.constant and _VECTOR % width.constant == 0
        if not predicates and (narrow or (var.key in rhs and width.divisor % _VECTOR == 0)):
            columns.insert(0, var)
    rows = [var for var in loops if var.key not in rhs and var not in columns]
    return [var for var in batch if var not in rows + columns], rows, columns


def _transposed_loops(op: MapOp, loops: list[Var]) -> list[Var] | None:
    """Returns the row and the column of a kernel that transposes, if merging other loops into them
    would hide that behind divisions."""
    positions = [_position(access, access.exprs("at")) for access in (*op.reads, *op.writes)]
    if len(loops) < 3 or typical(cast(Expr, loops[-1].extent)) < _VECTOR // 2:
        return None
    for position in positions[: len(op.reads)]:
        if position.stride(loops[-1]) not in (0, 1, None) and position.stride(loops[-2]) == 1:
            return None if _continues(loops[-3], loops[-2], positions) else loops[-2:]
    return None


def _continues(outer: Var, inner: Var, positions: list[Expr]) -> bool:
    """Whether, in every access, the stride of `outer` is that of `inner` times its extent."""
    strides = ((position.stride(outer), position.stride(inner)) for position in positions)
    extent = cast(Expr, inner.extent)
    return all(a is not None and b is not None and a == b * extent for a, b in strides)


def _position(op: Access, at: Indices) -> Expr:
    return memory_of(op.tensor).offset(at)


class _Flattening(Cloner):
    """Replaces subscripts by a linear offset, where that removes the divisions of merged loops."""

    def fields(self, op: Op) -> dict[str, Any]:
        fields = super().fields(op)
        if isinstance(op, Access):
            position = _position(op, fields["at"])
            if not fields["at"] or divisions(position) < divisions(*fields["at"]):
                fields["at"] = (position,)
        return fields
