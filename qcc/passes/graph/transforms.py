"""Expands `qcc.transform` into a kernel whose point is a whole small matrix, so that each element
is read once, and the sums along one axis are shared by those along the other."""

import itertools
from collections.abc import Sequence

from xdsl.ir import SSAValue

from qcc.dialects.builder import Builder
from qcc.dialects.composites import TransformOp
from qcc.dialects.types import SCALARS, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.symbolic.dtypes import F32
from qcc.symbolic.expr import Expr
from qcc.targets import Target


def decompose(builder: Builder, op: TransformOp, target: Target) -> SSAValue:
    result, matrix = (
        kernels.allocate(builder, memory_of(op.result), "transform"),
        op.matrix.tolist(),
    )
    inputs, has_fma = list(map(Expr.of, range(len(matrix[0])))), "fma" in target.native

    def combined(row: Sequence[float], values: Sequence[SSAValue]) -> SSAValue:
        return _combination(builder, row, values, has_fma)

    def body(at: Indices) -> None:
        columns = [[kernels.read(builder, op.source, [i, j, *at]) for i in inputs] for j in inputs]
        rows = [[combined(row, column) for column in columns] for row in matrix]
        for (i, values), (j, row) in itertools.product(enumerate(rows), enumerate(matrix)):
            kernels.store(builder, combined(row, values), result, [Expr.of(i), Expr.of(j), *at])

    kernels.make_map(builder, "transform", kernels.axes(op.result)[2:], [], body)
    return result


def _combination(
    builder: Builder, factors: Sequence[float], values: Sequence[SSAValue], has_fma: bool
) -> SSAValue:
    """Returns the sum of the products. One by 1 comes first, and those by 0 are left out."""
    pairs = sorted(zip(factors, values, strict=True), key=lambda pair: pair[0] != 1)
    total: SSAValue | None = None
    for factor, value in (pair for pair in pairs if pair[0]):
        number = builder.literal(factor, SCALARS[F32])
        if total is None:
            total = value if factor == 1 else builder.apply("mul", number, value)
        elif abs(factor) == 1:
            total = builder.apply("add" if factor > 0 else "sub", total, value)
        elif has_fma:
            total = builder.apply("fma", number, value, total)
        else:
            total = builder.apply("add", total, builder.apply("mul", number, value))
    return total or builder.literal(0, SCALARS[F32])
