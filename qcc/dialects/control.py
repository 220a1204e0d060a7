"""The `qcc` dialect's control flow on tensors: branches, loops, and sizes that come from data.

A branch's sides and a loop's body are private functions, as layers are, so every pass on tensors
works on straight lines. The op's operands are its functions' arguments, and its results theirs.

A size that one of these ops *binds* is a run-time size like any other, from there to the end of its
function, and in the functions that are called from there.
"""

from collections.abc import Iterable
from typing import ClassVar, cast

from xdsl.ir import Block, Operation
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    var_operand_def,
    var_result_def,
)

from qcc.dialects import graph
from qcc.dialects.base import Op, expect
from qcc.dialects.fields import Exprs, Names, Number, Numbers, Text
from qcc.dialects.types import MemoryType, TensorType, memory_of
from qcc.symbolic import dtypes
from qcc.symbolic.expr import Expr, Var
from qcc.symbolic.solver import Requirement


@irdl_op_definition
class AsSizeOp(Op):
    """Binds a size to the value of a scalar. One that is negative, or over 2^48, fails the call.

    qcc.as_size %count as "n" "a count cannot be negative"
    """

    name = "qcc.as_size"
    source = operand_def(MemoryType)
    size = prop_def(Text)
    message = prop_def(Text)
    SYNTAX: ClassVar = "% 'as' size message"

    def check(self) -> None:
        source = memory_of(self.source)
        is_scalar = not source.shape and source.dtype in (dtypes.I64, dtypes.BOOL)
        expect(is_scalar, "a size comes from one i64 or i1")


@irdl_op_definition
class IfOp(Op):
    """Calls the first function if the predicate is at least 0, and otherwise the second.

    %y = qcc.if %x when [n - 1] then "then0" else "else0" : !qcc.tensor<f32[m]>

    Where the two give different sizes along an axis, the result has a name there, which
    `binds ["k"]` lists. After `decompose`, `updates [0]` lists the operands that are written.
    """

    name = "qcc.if"
    arguments = var_operand_def(MemoryType)
    predicate = prop_def(Exprs)
    then = prop_def(Text)
    otherwise = prop_def(Text)
    binds = opt_prop_def(Names)
    updates = opt_prop_def(Numbers)
    outputs = var_result_def(TensorType)
    SYNTAX: ClassVar = "%* 'when' predicate 'then' then 'else' otherwise binds? updates? :?"

    def check(self) -> None:
        expect(len(self.predicate.data) == 1, "a branch has one predicate")
        expect(self.then != self.otherwise, "each side needs a function of its own")


@irdl_op_definition
class LoopOp(Op):
    """Calls a function again and again, with `index` bound to the number of the trip. The results
    of each trip replace the operands that `carried` lists, and those of the last are the op's.

    %h = qcc.loop %h0, %xs body "body0" index "i" trips [n] carried [0] : !qcc.tensor<f32[64]>

    With `flag 0` it also stops before any trip in which that operand, one i1, is false. A carried
    tensor may change its size along an axis that has a name in `binds ["k"]`. After `decompose`,
    only such tensors are results, and the rest are `updates` of the operands.
    """

    name = "qcc.loop"
    arguments = var_operand_def(MemoryType)
    callee = prop_def(Text)
    index = prop_def(Text)
    trips = opt_prop_def(Exprs)
    flag = opt_prop_def(Number)
    carried = prop_def(Numbers)
    binds = opt_prop_def(Names)
    updates = opt_prop_def(Numbers)
    outputs = var_result_def(TensorType)
    SYNTAX: ClassVar = (
        "%* 'body' callee 'index' index trips? flag? 'carried' carried binds? updates? :?"
    )

    @property
    def variable(self) -> Var:
        return Var("size", self.index.data)

    def check(self) -> None:
        carried, positions = self.carried.data, range(len(self.arguments))
        expect(len(set(carried) & set(positions)) == len(carried), "it carries distinct operands")
        expect(
            len(carried) == len(self.outputs), "it has a result for each operand that it carries"
        )
        expect(not self.trips or len(self.trips.data) == 1, "it has one count of trips")
        expect(self.trips or self.flag, "it needs a count of trips, or a flag")
        if self.flag:
            expect(self.flag.data in positions, f"there is no operand {self.flag.data}")
            flag = memory_of(self.arguments[self.flag.data])
            expect(not flag.shape and flag.dtype == dtypes.BOOL, "a flag is one i1")


Call = graph.CallOp | IfOp | LoopOp
"""The ops that call functions on tensors."""

Structured = AsSizeOp | IfOp | LoopOp
"""The ops that make a function more than a straight line."""

OPS: list[type[Op]] = [AsSizeOp, IfOp, LoopOp]


def callees(op: Operation) -> tuple[str, ...]:
    if isinstance(op, IfOp):
        return op.then.data, op.otherwise.data
    return (op.callee.data,) if isinstance(op, graph.CallOp | LoopOp) else ()


def updated_positions(op: Operation) -> tuple[int, ...]:
    """Returns the positions of the operands that an op's functions write."""
    return op.updates.data if isinstance(op, Call) and op.updates else ()


def binds(op: Operation) -> tuple[str, ...]:
    """Returns the sizes that are bound from an op on."""
    if isinstance(op, AsSizeOp):
        return (op.size.data,)
    return op.binds.data if isinstance(op, IfOp | LoopOp) and op.binds else ()


def is_barrier(op: Operation) -> bool:
    """Whether no kernel may move from after an op to before it."""
    return isinstance(op, Structured | graph.RequireOp) or bool(updated_positions(op))


def names_in(values: Iterable[Expr]) -> set[str]:
    return {str(var.key) for value in values for var in value.variables if var.kind == "size"}


def sizes_used(op: Operation) -> set[str]:
    """Returns the run-time sizes in the types and the fields of an op, and of those inside it."""
    used: list[Expr] = []
    for inner in op.walk():
        types = (*inner.operand_types, *inner.result_types)
        used += [size for t in types if isinstance(t, MemoryType) for size in t.data.shape]
        used += [e for f in inner.properties.values() if isinstance(f, Exprs) for e in f.data]
    return names_in(used)


def add_requirement(block: Block, requirement: Requirement) -> None:
    """Checks a condition as soon as its sizes are bound, after the others that are checked there,
    which it may assume."""
    names = names_in([requirement.margin])
    binders = [op for op in block.ops if not names.isdisjoint(binds(op))]
    place = binders[-1].next_op if binders else block.first_op
    while isinstance(place, graph.RequireOp):
        place = place.next_op
    op = graph.RequireOp.make(predicate=[requirement.margin], message=requirement.message)
    block.insert_op_before(op, cast(Operation, place))
