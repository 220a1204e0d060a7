"""The `tile` dialect's ops on whole local tensors, which the tile language is traced to.

    tile.parallel "gemm" (%block in 4) {
      %a = tile.copy_in %x[64*%block, 0] fill 0.0 : !qcc.tensor<f16[64, 128], L0A>
      %b = tile.copy_in %w[0, 0] fill 0.0 : !qcc.tensor<f16[128, 256], L0B>
      %c = tile.matmul %a, %b : !qcc.tensor<f32[64, 256], L0C>
      tile.copy_out %c to %y[64*%block, 0]
    }

The graph's pointwise ops, views and reductions work on these tensors too, and `scf.for` carries
them. They may be far larger than the registers, so the passes tile them again.
"""

from typing import ClassVar

from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect, Pure

from qcc.dialects.base import Op, expect
from qcc.dialects.fields import Exprs, Flag, Literal, Text
from qcc.dialects.types import INDEX, BufferType, MemoryType, TensorType, check_result, memory_of
from qcc.symbolic import locations
from qcc.symbolic.dtypes import I64
from qcc.symbolic.expr import at_most
from qcc.symbolic.memory import GLOBAL


def _check_window(op: Op, whole: SSAValue, part: SSAValue) -> None:
    outer, inner, at = memory_of(whole), memory_of(part), op.exprs("at")
    expect(len(inner.shape) <= len(outer.shape) == len(at), "each axis needs one offset")
    expect(outer.dtype == inner.dtype, "wrong element type")
    for call in (call for offset in at for call in offset.calls()):
        signed = call.op in ("min", "max")
        expect(signed or at_most(0, call.left), f"the left of a {call.op} may be negative")


@irdl_op_definition
class CopyInOp(Op):
    """Copies the part of a buffer or a tile that starts at these offsets, with `fill` where that is
    out of bounds. A result of lower rank lacks the leading axes."""

    name = "tile.copy_in"
    source = operand_def(MemoryType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    fill = prop_def(Literal)
    result = result_def(TensorType)
    traits = traits_def(MemoryReadEffect())
    SYNTAX: ClassVar = "% at 'fill' fill :"

    def check(self) -> None:
        _check_window(self, self.source, self.result)
        source, target = memory_of(self.source).location, memory_of(self.result).location
        if source != target:
            locations.check_move(source, target)


@irdl_op_definition
class CopyOutOp(Op):
    """Writes a tile at these offsets, except for the part that is out of bounds."""

    name = "tile.copy_out"
    value = operand_def(TensorType)
    buffer = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    traits = traits_def(MemoryWriteEffect())
    SYNTAX: ClassVar = "% 'to' % at"

    def check(self) -> None:
        _check_window(self, self.buffer, self.value)
        locations.check_move(memory_of(self.value).location, GLOBAL)


@irdl_op_definition
class MatmulOp(Op):
    """Multiplies L0A by L0B. A third operand is added: a bias in BT, or an accumulator in L0C."""

    name = "tile.matmul"
    inputs = var_operand_def(TensorType)
    hf32 = opt_prop_def(Flag)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* hf32? :"

    def check(self) -> None:
        expect(len(self.inputs) in (2, 3), "it has two or three operands")
        lhs, rhs, *added = map(memory_of, self.inputs)
        wanted = locations.product(lhs, rhs, self.hf32 is not None)
        for tile in added:
            (locations.check_bias if len(tile.shape) == 1 else locations.check_accumulator)(
                tile, wanted
            )
        expect(memory_of(self.result) == wanted, f"the result must be {TensorType(wanted)}")


@irdl_op_definition
class ArangeOp(Op):
    """Counts up from an index. A result with no axis is that index.

    %rows = tile.arange [64*%block] : !qcc.tensor<i64[64], UB>
    """

    name = "tile.arange"
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "at :"

    def check(self) -> None:
        expect(len(self.at.data) == 1, "it takes one expression")
        check_result(self.result, I64, memory_of(self.result).shape[:1])


@irdl_op_definition
class TakeOp(Op):
    """Gathers rows of a buffer. Its indices are clamped as a gather's are, and an empty buffer
    gives zeros.

    %rows = tile.take %table, %ids : !qcc.tensor<f32[16, 384], UB>
    """

    name = "tile.take"
    table = operand_def(MemoryType)
    indices = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(MemoryReadEffect())
    SYNTAX: ClassVar = "%* :"

    def check(self) -> None:
        table, indices = memory_of(self.table), memory_of(self.indices)
        expect(table.location == GLOBAL and table.shape, "it takes rows of a global tensor")
        expect(indices.dtype == I64, "indices are i64")
        check_result(self.result, table.dtype, (*indices.shape, *table.shape[1:]))


@irdl_op_definition
class CheckOp(Op):
    """Fails the call, once the kernel has ended, if an index expression is negative.

    tile.check [7 - %expert] "a loaded index is out of range"
    """

    name = "tile.check"
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    message = prop_def(Text)
    traits = traits_def(MemoryWriteEffect())
    SYNTAX: ClassVar = "at message"

    def check(self) -> None:
        expect(len(self.at.data) == 1, "it takes one expression")


OPS: list[type[Op]] = [CopyInOp, CopyOutOp, MatmulOp, ArangeOp, TakeOp, CheckOp]
