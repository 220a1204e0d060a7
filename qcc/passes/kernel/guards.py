"""How `fuse` treats the predicated reads of a concatenation or a padding.

Cheap work is inlined under the predicates, which its own reads take over. For anything else the
consumer is split, so that the reads become plain.
"""

from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from qcc.dialects import kernel
from qcc.dialects.base import LoopValues, Op
from qcc.dialects.cloner import Cloner, with_predicates
from qcc.dialects.fields import Scalar
from qcc.dialects.kernel import FoldOp, MapOp, ReadOp, kernel_of
from qcc.dialects.loaded_index import loaded_variables
from qcc.dialects.pointwise import ApplyOp, CastOp
from qcc.dialects.types import dtype_of, is_scalar
from qcc.passes.analysis import kernels
from qcc.passes.kernel import splitting
from qcc.symbolic.dtypes import NARROW
from qcc.symbolic.expr import Expr
from qcc.targets import Target


def is_choice(op: MapOp) -> bool:
    """Whether a kernel of the graph has predicates. A stage's are the bounds of its tile."""
    return not op.is_stage and any("inside" in inner.properties for inner in op.walk())


def are_cheap(op: MapOp, target: Target) -> bool:
    """Whether a kernel's predicated reads can be vector loads."""
    types = (dtype_of(read.result) for read in op.reads if read.inside)
    return target.is_gpu or all(map(target.masks, types))


def _guarded_reads(producer: MapOp) -> list[ReadOp]:
    return [read for read in cast(list[ReadOp], kernels.users(producer)) if read.inside]


def prepare(producer: MapOp, follows_contraction: bool) -> bool:
    """Splits a kernel's consumers where it needs that, and returns whether it can be inlined into
    all of its reads."""
    ops = list(producer.block.ops)
    is_view = not any(isinstance(op, ApplyOp | CastOp) for op in ops)
    costly = any(isinstance(op, ApplyOp) and op.FUNCTION.costly for op in ops)
    takes_predicates = not any(
        isinstance(op, FoldOp)
        or "among" in op.properties
        or any(is_scalar(r) and dtype_of(r) in NARROW for r in op.results)
        for op in ops
    )
    if takes_predicates and (is_view or not (follows_contraction or costly)):
        return True
    while reads := _guarded_reads(producer):
        if not splitting.split_at(kernel_of(reads[0]), reads[0].exprs("inside")):
            return takes_predicates and not follows_contraction
    return True


class _Guarding(Cloner):
    predicates: tuple[Expr, ...] = ()

    def fields(self, op: Op) -> dict[str, Any]:
        fields = super().fields(op)
        if not isinstance(op, ReadOp):
            return fields
        guarded = {"fill": Scalar.of(0, dtype_of(op.result))} | fields
        return with_predicates(guarded, (*fields.get("inside", ()), *self.predicates))


def inlined(read: ReadOp, value: SSAValue, indices: LoopValues) -> SSAValue:
    """Computes what a read would give, from the value that its tensor's kernel writes."""
    builder = kernels.before(read)
    if not read.fill:
        return kernels.recompute(builder, value, indices)
    cloner = _Guarding(builder, indices)
    cloner.predicates = read.exprs("inside")
    cloner.run(kernel.computing([value]))
    inside = cloner.value(value)
    if isinstance(inside.owner, ReadOp) and inside.owner.fill == read.fill:
        return inside
    fill = builder.literal(read.fill.data, inside.type)
    return builder.select(builder.holds(cloner.predicates), inside, fill)


def split_slow_kernels(program: ModuleOp, target: Target) -> None:
    pending = [op for op in kernels.maps(program) if is_choice(op)]
    while pending:
        op = pending.pop()
        pending += splitting.split_at(op, _slow_predicates(op, target))


def _slow_predicates(op: MapOp, target: Target) -> list[Expr]:
    """A kernel that only moves data gains nothing from predicates. In another, those on the
    innermost loop stay if they are cheap, and if the pieces would be several kernels."""
    found = [predicate for predicate in splitting.predicates(op) if not loaded_variables(predicate)]
    loops = [loop for loop in op.loops if loop.extent != 1]
    if all(inner.name == "qcc.select" for inner in op.walk() if isinstance(inner, ApplyOp)):
        return found
    if not loops or (are_cheap(op, target) and not splitting.has_equal_pieces(op, loops[-1])):
        return []
    return [predicate for predicate in found if loops[-1] in predicate.variables]
