"""Index-set splitting: cuts a kernel's loop where a predicate changes, so that no piece has it.

    for j in 64: y[j] = f(j < 32 ? a[j] : b[j - 32])    ->    for j in 32: y[j] = f(a[j])
                                                                           y[32 + j] = f(b[j])

A concatenation is such a choice between predicated reads. Once they are plain, their producers can
be inlined, contractions too. Pieces of equal length stay in one kernel, as the halves of RoPE do.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, cast

from xdsl.ir import SSAValue

from qcc.dialects import module
from qcc.dialects.base import Op
from qcc.dialects.cloner import Cloner
from qcc.dialects.kernel import MapOp, StoreOp, WriteOp
from qcc.dialects.types import memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.symbolic.expr import ZERO, Expr, Var, at_most, exact_quotient


def split_divided_loop(op: MapOp, subscripts: Indices) -> MapOp | None:
    """Splits a loop in two if that removes an `i floordiv 64` or `i mod 64` that a reshape left.
    Returns the new kernel, or None."""
    for call in (call for index in subscripts for call in index.calls() if not op.ordered):
        var, divisor = call.left.factor, call.right
        plain = all(other.kind == "size" for other in divisor.variables)
        if call.op in ("floordiv", "mod") and plain and isinstance(var, Var) and var in op.loops:
            axis, loops = op.loops.index(var), kernels.loops_of(op)
            name, extent = loops[axis]
            if (outer := exact_quotient(extent, divisor)) is not None and outer != 1:

                def old(at: Indices, axis: int = axis, divisor: Expr = divisor) -> Indices:
                    return [*at[:axis], at[axis] * divisor + at[axis + 1], *at[axis + 2 :]]

                loops[axis : axis + 1] = (name, outer), (name, divisor)
                return kernels.rebuild(op, loops, old)
    return None


def predicates(op: MapOp) -> list[Expr]:
    return [predicate for inner in op.walk() for predicate in cast(Op, inner).exprs("inside")]


def split_at(op: MapOp, wanted: Iterable[Expr]) -> list[MapOp]:
    """Takes one step toward removing one of these predicates, and returns the new kernels. They are
    none if no predicate is a bound on one loop."""
    if op.is_stage or op.ordered or op.extremes:
        return []
    for predicate in wanted:
        if divided := split_divided_loop(op, [predicate]):
            return [divided]
        for axis, loop in enumerate(op.loops):
            if _cut(predicate, loop) in (cuts := _cuts(op, loop))[1:-1]:
                return _split(op, axis, cuts)
    return []


def unroll(op: MapOp, axis: int) -> list[MapOp]:
    """Makes each step of a static loop a piece."""
    return _split(op, axis, [Expr.of(n) for n in range(op.bounds[axis].at({}) + 1)])


def has_equal_pieces(op: MapOp, loop: Var) -> bool:
    return len({end - start for start, end in pairwise(_cuts(op, loop))}) == 1


def _cut(predicate: Expr, loop: Var) -> Expr | None:
    """Returns the first step of a loop at which a predicate has changed."""
    slope = predicate.stride(loop)
    if slope not in (1, -1):
        return None
    rest = predicate - Expr.of(loop) * cast(Expr, slope)
    if any(var.kind != "size" for var in rest.variables):
        return None
    return -rest if slope == 1 else rest + 1


def _cuts(op: MapOp, loop: Var) -> list[Expr]:
    """Returns a loop's ends, and between them the cuts whose order can be proved."""
    cuts = [ZERO, cast(Expr, loop.extent)]
    for cut in (_cut(predicate, loop) for predicate in predicates(op)):
        for place, (before, after) in enumerate(list(pairwise(cuts)), 1):
            if cut is not None and cut not in cuts and at_most(before, cut) and at_most(cut, after):
                cuts.insert(place, cut)
    return cuts


class _Storing(Cloner):
    """Turns a kernel's writes into stores to these buffers."""

    buffers: Sequence[SSAValue] = ()

    def copy(self, op: Op, fields: dict[str, Any]) -> None:
        if not isinstance(op, WriteOp):
            return super().copy(op, fields)
        values = self.value(op.value), self.buffers[op.output.data]
        self.builder.make(StoreOp, values, at=fields["at"]).location = op.location


def _split(op: MapOp, axis: int, cuts: Sequence[Expr]) -> list[MapOp]:
    builder, starts = kernels.before(op), dict[Expr, list[Expr]]()
    buffers = [kernels.allocate(builder, memory_of(value), value.name_hint) for value in op.outputs]
    for start, end in pairwise(cuts):
        starts.setdefault(end - start, []).append(start)

    def piece(length: Expr) -> MapOp:
        def body(at: Indices) -> None:
            for start in starts[length]:
                moved = [*at[:axis], at[axis] + start, *at[axis + 1 :]]
                cloner = _Storing(builder, dict(zip(op.block.args, moved, strict=True)))
                cloner.buffers = buffers
                cloner.run(op.block.ops)

        loops = kernels.loops_of(op)
        loops[axis] = loops[axis][0], length
        made = kernels.make_map(builder, kernels.name_of(op), loops, [], body)
        module.remove_unused(made.block)
        made.attributes.update(op.attributes)
        made.location = op.location
        return made

    pieces = list(map(piece, starts))
    kernels.replace(op, buffers)
    return pieces
