"""The graph ops from which routed and ragged products are built."""

from typing import ClassVar

from xdsl.irdl import irdl_op_definition, operand_def, result_def, traits_def
from xdsl.traits import Pure

from qcc.dialects.base import Op, expect
from qcc.dialects.types import TensorType, check_result, memory_of
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import I64


@irdl_op_definition
class PickOp(Op):
    """Views the members of a stack that the indices pick, which are clamped to its first axis.

    %matrices = qcc.pick %weights, %experts : !qcc.tensor<f32[8, 1024, 512]>

    It becomes a loaded index, so a matmul reads each member where it lies, packed or not.
    """

    name = "qcc.pick"
    stack = operand_def(TensorType)
    indices = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* :"

    def check(self) -> None:
        stack, indices = memory_of(self.stack), memory_of(self.indices)
        expect(indices.dtype == I64, "indices are i64")
        check_result(self.result, stack.dtype, shapes.take(stack.shape, indices.shape, 0))


@irdl_op_definition
class RaggedOp(Op):
    """Keeps the first rows of each member of a batch, as many as its count says. The other rows are
    unspecified, so a kernel need not compute them, or anything from them.

    %y = qcc.ragged %products, %counts : !qcc.tensor<f32[tiles, 64, 1024]>
    """

    name = "qcc.ragged"
    source = operand_def(TensorType)
    counts = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* :"

    def check(self) -> None:
        source, counts = memory_of(self.source), memory_of(self.counts)
        expect(len(source.shape) >= 2, "it takes a batch of rows")
        expect((counts.dtype, counts.shape) == (I64, source.shape[:1]), "each has an i64 count")
        check_result(self.result, source.dtype, source.shape)


@irdl_op_definition
class UnsortOp(Op):
    """Moves the first rows of each tile, as many as its count says, to the rows of the result that
    `places` names. A row of the result that is not named exactly once is unspecified.

    %y = qcc.unsort %products, %counts, %places : !qcc.tensor<f32[m, 8, 1024]>
    """

    name = "qcc.unsort"
    source = operand_def(TensorType)
    counts = operand_def(TensorType)
    places = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* :"

    def check(self) -> None:
        source, counts, places = map(memory_of, self.operands)
        expect(len(source.shape) == 3, "it takes a batch of rows")
        expect((counts.dtype, counts.shape) == (I64, source.shape[:1]), "each has an i64 count")
        expect((places.dtype, places.shape) == (I64, source.shape[:2]), "a row has an i64 place")
        rows = memory_of(self.result).shape[:-1]
        check_result(self.result, source.dtype, (*rows, source.shape[2]))


OPS: list[type[Op]] = [PickOp, RaggedOp, UnsortOp]
