"""What every method of sorting reads and writes."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from qcc.dialects import graph, kernel
from qcc.dialects.builder import Builder, Values
from qcc.dialects.cloner import with_predicates
from qcc.dialects.fields import Scalar
from qcc.dialects.types import SCALARS, TensorType, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import I32, I64, Array, DType, integer_range
from qcc.symbolic.expr import Expr, product
from qcc.symbolic.indexing import unflatten
from qcc.symbolic.memory import Memory
from qcc.symbolic.shapes import static


class Rows:
    """A sort's source, as `count` rows of one `length`. A sort moves records: a key and, for
    `argsort`, its first position. The last field of each is the result."""

    def __init__(self, builder: Builder, op: graph.SortingOp):
        self.builder, self.source, self.result = builder, op.source, memory_of(op.result)
        self.count, self.length = product(self.result.shape[:-1]), self.result.shape[-1]
        self.fields: list[DType] = [dtype_of(op.source), *[I32] * isinstance(op, graph.ArgsortOp)]

    def at(self, row: Expr, position: Expr) -> Indices:
        return *unflatten(row, self.result.shape[:-1]), position

    def record(self, row: Expr, position: Expr, inside: Sequence[Expr] = ()) -> Values:
        """Reads from the source. Where a predicate fails, it gives the highest key."""
        dtype = self.fields[0]
        fields = {"at": self.at(row, position), "fill": Scalar.of(integer_range(dtype)[1], dtype)}
        fields = with_predicates(fields, inside)
        key = self.builder.value(kernel.ReadOp, [self.source], SCALARS[dtype], **fields)
        return [key, *(self.builder.cast(self.number(position), own) for own in self.fields[1:])]

    def allocate(self, *shape: Expr) -> list[SSAValue]:
        """Returns a buffer for each field."""
        fields = zip(self.fields, ("keys", "places"), strict=False)
        return [kernels.allocate(self.builder, Memory(own, shape), name) for own, name in fields]

    def table(self, array: Array) -> SSAValue:
        type_ = TensorType(Memory(array.dtype, static(array.shape)))
        return self.builder.make(graph.ConstantOp, [], [type_], elements=Constant.of(array)).result

    def allocate_result(self) -> SSAValue:
        return kernels.allocate(self.builder, self.result, "sorted")

    def store_result(
        self, value: SSAValue, result: SSAValue, at: Indices, inside: Sequence[Expr] = ()
    ) -> None:
        values = [self.builder.cast(value, self.result.dtype), result]
        self.builder.make(kernel.StoreOp, values, **with_predicates({"at": self.at(*at)}, inside))

    def number(self, value: Expr | int) -> SSAValue:
        value = Expr.of(value)
        if value.constant is not None:
            return self.builder.literal(value.constant, SCALARS[I64])
        return kernels.index_value(self.builder, value)

    def gather(self, buffer: SSAValue, at: Indices, axis: int, index: SSAValue) -> SSAValue:
        """Reads at these subscripts, plus an index along one axis."""
        fields = _indirect(buffer, at, axis)
        type_ = SCALARS[dtype_of(buffer)]
        return self.builder.value(kernel.ReadOp, [buffer, index], type_, **fields)

    def scatter(
        self, value: SSAValue, buffer: SSAValue, at: Indices, axis: int, index: SSAValue
    ) -> None:
        self.builder.make(kernel.StoreOp, [value, buffer, index], **_indirect(buffer, at, axis))

    def kernel(
        self, extents: Sequence[Expr], body: Callable[..., None], ordered: bool = False
    ) -> None:
        """Builds a kernel of stores, whose `body` takes an index for each loop."""
        loops = list(zip(("i", "step", "j"), extents, strict=False))
        kernels.make_map(self.builder, "sort", loops, [], lambda at: body(*at), ordered)


def _indirect(buffer: SSAValue, at: Indices, axis: int) -> dict[str, Any]:
    shape = memory_of(buffer).shape
    return {"at": tuple(at), "among": (shape[axis], product(shape[axis + 1 :]))}
