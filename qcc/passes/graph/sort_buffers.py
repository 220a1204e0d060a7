"""The double buffer through which the passes of a sort move each row."""

from xdsl.ir import SSAValue

from qcc.dialects import kernel
from qcc.dialects.builder import Builder
from qcc.dialects.types import SCALARS, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.symbolic.dtypes import I32, I64
from qcc.symbolic.expr import Expr, product
from qcc.symbolic.indexing import flatten
from qcc.symbolic.memory import Memory


class BufferedSort:
    """`keys` and their original positions, `places`, are indexed [half, row, position]."""

    def __init__(self, builder: Builder, source: SSAValue):
        self.builder, self.source, self.shape = builder, source, memory_of(source).shape
        self.rows, self.length = product(self.shape[:-1]), self.shape[-1]
        halves = Expr.of(2), self.rows, self.length
        self.keys = kernels.allocate(builder, Memory(dtype_of(source), halves), "keys")
        self.places = kernels.allocate(builder, Memory(I32, halves), "places")

    def _order(self, half: Expr) -> SSAValue:
        """Returns the sort's result, from the half that its last pass wrote."""

        def element(at: Indices) -> SSAValue:
            place = kernels.read(self.builder, self.places, (half, self._row(at), at[-1]))
            return self.builder.cast(place, I64)

        return kernels.make_tensor(self.builder, "sort", kernels.axes(self.source), element)

    def _row(self, at: Indices) -> Expr:
        return flatten(at[:-1], self.shape[:-1])

    def _number(self, value: Expr | int) -> SSAValue:
        return self.builder.value(kernel.IndexOp, [], SCALARS[I64], at=(Expr.of(value),))
