"""Builds the graph ops that take the place of another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from qcc.dialects import graph, tile
from qcc.dialects.base import Op
from qcc.dialects.builder import named
from qcc.dialects.pointwise import FAMILIES
from qcc.dialects.types import TensorType, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.symbolic import shapes
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import Array, DType
from qcc.symbolic.expr import ONE, Expr, product
from qcc.symbolic.functions import FUNCTIONS
from qcc.symbolic.memory import GLOBAL, Memory
from qcc.symbolic.semantics import adjacent_order

_POINTWISE = FAMILIES["qcc"]


class Rewriter:
    """Inserts ops before `op`, with its source location, and infers their types.

    In a task of the tile language, a view or a cast stays in its operand's memory location, and
    anything else is computed in UB.
    """

    def __init__(self, op: Op):
        self._op, self._task = op, tile.enclosing_kernel(op)
        self._builder = kernels.before(op)

    def make(
        self,
        cls: type[Op],
        operands: Sequence[SSAValue],
        dtype: DType,
        shape: Sequence[Expr],
        **fields: Any,
    ) -> SSAValue:
        location = "UB" if self._task else GLOBAL
        if self._task and issubclass(cls, graph.ViewOp | _POINTWISE.cast):
            location = memory_of(operands[0]).location
        type_ = TensorType(Memory(dtype, tuple(shape), None, location))
        op = self._builder.make(cls, operands, [type_], **fields)
        op.location = self._op.location
        return named(op.results[0], cls.name.removeprefix("qcc."))

    def constant(self, array: Array) -> SSAValue:
        builder = kernels.before(self._task or self._op)  # a task holds no constants
        type_ = TensorType(Memory(array.dtype, shapes.static(array.shape)))
        op = builder.make(graph.ConstantOp, [], [type_], elements=Constant.of(array))
        return named(op.result, "const")

    def one(self, dtype: DType) -> SSAValue:
        return self.constant(np.ones((), dtype))

    def apply(self, name: str, *operands: SSAValue) -> SSAValue:
        dtype = FUNCTIONS[name].result_dtype([dtype_of(value) for value in operands])
        shape = shapes.broadcast(*(memory_of(value).shape for value in operands))
        return self.make(_POINTWISE.apply[name], operands, dtype, shape)

    def reciprocal(self, value: SSAValue) -> SSAValue:
        return self.apply("div", self.one(dtype_of(value)), value)

    def cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        if dtype_of(value) == dtype:
            return value
        return self.make(_POINTWISE.cast, [value], dtype, memory_of(value).shape)

    def reshape(self, value: SSAValue, shape: Sequence[Expr]) -> SSAValue:
        if memory_of(value).shape == tuple(shape):
            return value
        return self.make(graph.ReshapeOp, [value], dtype_of(value), shape)

    def transpose(self, value: SSAValue, order: Sequence[int]) -> SSAValue:
        if list(order) == sorted(order):
            return value
        shape = shapes.transpose(memory_of(value).shape, order)
        return self.make(graph.TransposeOp, [value], dtype_of(value), shape, order=tuple(order))

    def reduce(
        self, kind: str, value: SSAValue, axes: Sequence[int], empty: int | None = None
    ) -> SSAValue:
        """Reduces sorted axes as one, and keeps each with size 1."""
        shape = memory_of(value).shape
        order, first = adjacent_order(len(shape), axes)
        moved = self.transpose(value, order)
        before, after = memory_of(moved).shape[:first], memory_of(moved).shape[first + len(axes) :]
        merged = self.reshape(moved, [*before, product(shape[axis] for axis in axes), *after])
        fields = {"kind": kind, "axis": first, "empty": empty}
        result = self.make(graph.ReduceAxisOp, [merged], dtype_of(value), before + after, **fields)
        return self.reshape(result, [ONE if a in axes else size for a, size in enumerate(shape)])

    def replace(self, value: SSAValue) -> None:
        """Gives the uses of the old op to this value, and erases that op."""
        kernels.replace(self._op, [value])
