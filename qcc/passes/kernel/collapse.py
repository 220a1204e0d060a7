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
from qcc.dialects.types import memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.settings import Settings
from qcc.symbolic.expr import ZERO, Expr, Var, product
from qcc.symbolic.indexing import divisions, unflatten

_VECTOR = 16


def collapse(program: ModuleOp, settings: Settings) -> None:
    constant = kernels.constants(program)
    for op in kernels.maps(program):
        if op not in constant:
            collapse_kernel(op)


def collapse_kernel(op: MapOp) -> MapOp:
    groups = _groups(op)
    shapes = [[cast(Expr, var.extent) for var in group] for group in groups]

    def old(at: Indices) -> Indices:
        values: dict[Var, Expr] = {}
        for group, shape, index in zip(groups, shapes, at, strict=True):
            values.update(zip(group, unflatten(index, shape), strict=True))
        return [values.get(var, ZERO) for var in op.loops]

    loops = list(zip(kernels.MATRIX_LOOPS, map(product, shapes), strict=True))
    return kernels.rebuild(op, loops, old, _Flattening)


def _groups(op: MapOp) -> tuple[list[Var], list[Var], list[Var]]:
    loops = [var for var in op.loops if var.extent != 1]
    lhs, rhs = (
        {index for c in op.contractions for index in kernel.loops_used(c.inputs[side])}
        for side in (0, 1)
    )
    positions = [_position(access, access.exprs("at")) for access in (*op.reads, *op.writes)]
    predicates = [
        predicate for access in (*op.reads, *op.writes) for predicate in access.exprs("inside")
    ]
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
    return [var for var in loops if var not in rows + columns], rows, columns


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
