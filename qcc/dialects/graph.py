"""The `qcc` dialect's ops on whole tensors: what a traced function becomes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from xdsl.ir import Attribute
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def, traits_def
from xdsl.parser import Parser
from xdsl.traits import Pure

from qcc.core import dtypes, shapes
from qcc.core.constants import Constant
from qcc.core.dtypes import Array
from qcc.core.memory import Memory
from qcc.core.shapes import Shape
from qcc.dialects.base import Op, expect
from qcc.dialects.fields import Elements, Exprs, Numbers, Scalar, Subscripts, Text
from qcc.dialects.types import TensorType, dtype_of, memory_of


@irdl_op_definition
class ConstantOp(Op):
    """Data known when compiling. It stays this op at every level.

    %bias = qcc.constant [0.5, 1.0] : !qcc.tensor<f32[2]>
    %w = qcc.constant "9f2c41d07a5be3c8.npy" : !qcc.tensor<i8[768, 3072]>
    """

    name = "qcc.constant"
    elements = prop_def(Elements)
    result = result_def()
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "elements :"

    @classmethod
    def interpret(cls, fields: dict[str, Any], types: Sequence[Attribute], parser: Parser) -> None:
        memory, text = memory_of(types[0]), fields["elements"]
        expect(all(s.constant is not None for s in memory.padded), "a constant's shape is static")
        count = memory.elements.at({})
        if isinstance(text, str):
            folder = Path(parser.lexer.input.name).absolute().parent
            fields["elements"] = Constant.beside(folder, text, memory.dtype, count)
            return
        expect(len(text) == count, f"the type has {count} elements, but {len(text)} are given")
        bits = [Scalar.parse(item, memory.dtype).bits for item in text]
        array = np.array(bits, dtypes.unsigned_like(memory.dtype)).view(memory.dtype)
        fields["elements"] = Constant.of(array)

    @property
    def array(self) -> Array:
        """The tensor, without its packing."""
        memory, stored = memory_of(self.result), self.elements.data.array
        shape = [size.at({}) for size in memory.shape]
        return memory.storage.unpack(stored, shape) if memory.storage else stored.reshape(shape)


@irdl_op_definition
class RequireOp(Op):
    """Refuses a call whose run-time sizes make the margin negative.

    qcc.require [131071 - k] "the sum could overflow int32"
    """

    name = "qcc.require"
    margin = prop_def(Exprs)
    message = prop_def(Text)
    SYNTAX: ClassVar = "margin message"

    def check(self) -> None:
        expect(len(self.margin.data) == 1, "a requirement has one margin")


@irdl_op_definition
class MatmulOp(Op):
    """Multiplies the last two axes; the others broadcast.

    %acc = qcc.matmul %x, %w : !qcc.tensor<i32[m, 3072]>
    """

    name = "qcc.matmul"
    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* :"

    def check(self) -> None:
        dtype = shapes.matmul_dtype(dtype_of(self.lhs), dtype_of(self.rhs))
        shape = shapes.matmul(memory_of(self.lhs).shape, memory_of(self.rhs).shape)
        wanted = TensorType(Memory(dtype, shape))
        expect(self.result.type == wanted, f"the result must be {wanted}, not {self.result.type}")


class ViewOp(Op):
    """The same elements, in another arrangement."""

    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% :"

    def shape(self, source: Shape, declared: Shape) -> Shape:
        raise NotImplementedError

    def check(self) -> None:
        source = memory_of(self.source)
        shape = self.shape(source.shape, memory_of(self.result).shape)
        wanted = TensorType(Memory(source.dtype, shape))
        expect(self.result.type == wanted, f"the result must be {wanted}, not {self.result.type}")


@irdl_op_definition
class TransposeOp(ViewOp):
    """`%t = qcc.transpose %x [1, 0] : !qcc.tensor<i8[768, m]>`"""

    name = "qcc.transpose"
    order = prop_def(Numbers)
    SYNTAX: ClassVar = "% order :"

    def shape(self, source: Shape, declared: Shape) -> Shape:
        return shapes.transpose(source, self.order.data)


@irdl_op_definition
class ReshapeOp(ViewOp):
    """`%column = qcc.reshape %scale : !qcc.tensor<f32[m, 1]>`"""

    name = "qcc.reshape"

    def shape(self, source: Shape, declared: Shape) -> Shape:
        return shapes.reshape(source, declared)


@irdl_op_definition
class BroadcastOp(ViewOp):
    """`%rows = qcc.broadcast %bias : !qcc.tensor<f32[m, 64]>`"""

    name = "qcc.broadcast"

    def shape(self, source: Shape, declared: Shape) -> Shape:
        return shapes.broadcast_to(source, declared)


@irdl_op_definition
class SliceOp(ViewOp):
    """`%gate = qcc.slice %y[:, 0:64] : !qcc.tensor<f32[m, 64]>`"""

    name = "qcc.slice"
    subscripts = prop_def(Subscripts)
    SYNTAX: ClassVar = "% subscripts :"

    def shape(self, source: Shape, declared: Shape) -> Shape:
        return shapes.subscript(source, self.subscripts.data)


OPS: list[type[Op]] = [
    ConstantOp, RequireOp, MatmulOp, TransposeOp, ReshapeOp, BroadcastOp, SliceOp,
]  # fmt: skip
