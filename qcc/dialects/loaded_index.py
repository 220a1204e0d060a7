"""The op by which data becomes an index. It is the same from the input down to the back ends."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import OpResult
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import MemoryReadEffect

from qcc.dialects.base import Op, expect
from qcc.dialects.fields import Exprs
from qcc.dialects.types import INDEX, MemoryType, memory_of
from qcc.symbolic.dtypes import INTEGERS
from qcc.symbolic.expr import Expr, Var, at_most
from qcc.symbolic.indexing import in_bounds


@irdl_op_definition
class LoadIndexOp(Op):
    """Loads an element of an integer tensor as an index, clamped to lie from 0 to `count` - 1.

    %expert = vec.load_index %ids[%batch] count [32] : index

    Subscripts outside the tensor give 0, so no data can make a program leave its arrays. All
    threads of a task load the same element. In a kernel, the subscripts depend only on the batch
    loop, and the index is used only in the op's own block.
    """

    name = "vec.load_index"
    source = operand_def(MemoryType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    count = prop_def(Exprs)
    result = result_def(INDEX)
    traits = traits_def(MemoryReadEffect())
    SYNTAX: ClassVar = "% at 'count' count :"

    def bounds_checks(self, at: Sequence[Expr]) -> tuple[Expr, ...]:
        """Returns the predicates that are >= 0 if these subscripts lie inside the source."""
        memory = memory_of(self.source)
        return in_bounds(at, [memory.elements] if len(at) == 1 else memory.shape)

    def check(self) -> None:
        memory, at, count = memory_of(self.source), self.exprs("at"), self.exprs("count")
        expect(memory.dtype in INTEGERS and not memory.packing, "it loads from integers")
        expect(len(at) in (len(memory.shape), 1), f"{len(at)} subscripts for {self.source.type}")
        expect(len(count) == 1 and at_most(1, count[0]), "count is one expression, of at least 1")
        for call in (call for value in (*at, *count) for call in value.calls()):
            signed = call.op in ("min", "max")
            expect(signed or at_most(0, call.left), f"the left of a {call.op} may be negative")


def loaded_variables(*values: Expr) -> list[Var]:
    """Returns the loaded indices that some expressions use."""
    variables = dict.fromkeys(var for value in values for var in value.variables)
    keys = ((var, var.key) for var in variables)
    return [
        var for var, key in keys if isinstance(key, OpResult) and isinstance(key.op, LoadIndexOp)
    ]
