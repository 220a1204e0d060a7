"""Copies IR through the builder, which folds what a substitution has made constant.

Most passes are a subclass that overrides `visit` for the ops that it changes.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, cast

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import kernel, tile, vec
from qcc.dialects.base import LoopValues, Op, expect, index_expr
from qcc.dialects.builder import Builder, Values, loop_block, named
from qcc.dialects.pointwise import LiteralOp, PointwiseOp
from qcc.symbolic import masks
from qcc.symbolic.expr import Expr, at_most
from qcc.symbolic.indexing import recombine, unproven

_VALUE_NUMBERED = (PointwiseOp, kernel.ReadOp, kernel.IndexOp, kernel.LiveOp)


def with_predicates(fields: dict[str, Any], predicates: Iterable[Expr]) -> dict[str, Any]:
    """Returns an access's fields, guarded by those predicates that are not provably >= 0."""
    if inside := unproven(predicates):
        return fields | {"inside": inside}
    return {name: value for name, value in fields.items() if name not in ("inside", "fill")}


class Cloner:
    def __init__(self, builder: Builder, indices: LoopValues | None = None):
        self.builder = builder
        self.values: dict[SSAValue, SSAValue] = {}
        self.indices: dict[SSAValue, Expr] = dict(indices or {})

    def value(self, old: SSAValue) -> SSAValue:
        """Returns a value's copy. A value from outside the copied code maps to itself."""
        return self.values.get(old, old)

    def index(self, old: SSAValue) -> Expr:
        if old not in self.indices:
            self.indices[old] = index_expr(old)
        return self.indices[old]

    def define(self, old: Iterable[SSAValue], new: Iterable[SSAValue]) -> None:
        for source, copy in zip(old, new, strict=True):
            self.values[source] = named(copy, source.name_hint)

    def fields(self, op: Op) -> dict[str, Any]:
        fields = op.fields(self.index)
        if isinstance(
            op, kernel.ReadOp | kernel.IndexOp
        ):  # a substitution may have split what it now rejoins
            fields["at"] = tuple(map(recombine, fields["at"]))
        mask = fields.get("inside", ())
        if mask and isinstance(op, tile.MaskedOp):
            mask = masks.unproven(mask, op.tile_type.data.shape)
        return with_predicates(fields, mask)

    def rewrite(self, function: func.FuncOp | tile.ParallelOp) -> None:
        """Replace a function's or a task's body by its copy."""
        block = function.body.block
        old = list(block.ops)
        self.run(old)
        for op in reversed(old):
            block.erase_op(op, safe_erase=False)

    def run(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            self.visit(op)

    def body(self, block: Block) -> Values:
        """Copy the body of an `scf` op, and return what it yields."""
        *ops, last = block.ops
        self.run(ops)
        return self.flat(last.operands)

    def flat(self, old: Iterable[SSAValue]) -> Values:
        return [self.value(value) for value in old]

    def visit(self, op: Operation) -> None:
        if isinstance(op, vec.IndexOp):
            self.indices[op.result] = op.exprs("value", self.index)[0]
        elif isinstance(op, vec.LetOp):
            (value,) = op.exprs("named", self.index)
            self.indices[op.result] = self.builder.let(op.result.name_hint, value)
        elif isinstance(op, vec.LoadIndexOp):
            self.indices[op.result] = self._load_index(op)
        elif isinstance(op, vec.ArriveOp):
            at, tasks = (op.exprs(name, self.index)[0] for name in ("at", "tasks"))
            self.indices[op.result] = self.builder.arrive(self.value(op.counters), at, tasks)
        elif isinstance(op, vec.ThreadOp):
            self.indices[op.result] = self.builder.thread(op.count.data)
        elif isinstance(op, scf.ForOp):
            self._loop(op)
        elif isinstance(op, scf.IfOp):
            self._branch(op)
        elif isinstance(op, func.ReturnOp):
            self.builder.add(func.ReturnOp(*self.flat(op.operands)))
        elif not isinstance(op, vec.TestOp):
            self.copy(cast(Op, op), self.fields(cast(Op, op)))

    def copy(self, op: Op, fields: dict[str, Any]) -> None:
        values = self.flat(op.values)
        if isinstance(op, kernel.HoldsOp):
            return self.define(op.results, [self.builder.holds(fields.get("inside", ()))])
        if op.name in ("qcc.select", "tile.select") and isinstance(values[0].owner, LiteralOp):
            return self.define(op.results, [self.builder.select(*values)])
        if isinstance(op, kernel.ReadOp) and any(at_most(p, -1) for p in fields.get("inside", ())):
            return self.define(op.results, [self.builder.literal(fields["fill"], op.result.type)])
        if isinstance(op, _VALUE_NUMBERED):
            result = self.builder.value(type(op), values, op.result.type, **fields)
            cast(Operation, result.owner).location = op.location
            return self.define(op.results, [result])
        if isinstance(op, tile.MaskOp) and "inside" not in fields:
            return self.define(op.results, values)
        body = self._region(op, fields.get("extents", ())) if op.regions else None
        copy = self.builder.make(type(op), values, op.result_types, body, **fields)
        copy.location = op.location
        self.define(op.results, copy.results)

    def _load_index(self, op: vec.LoadIndexOp) -> Expr:
        at, (count,) = op.exprs("at", self.index), op.exprs("count", self.index)
        at = tuple(map(recombine, at))
        source, in_kernel = self.value(op.source), isinstance(op.parent_op(), kernel.ScalarBodyOp)
        return self.builder.load_index(source, at, count, op.result.name_hint, shared=in_kernel)

    def _region(self, op: Op, extents: tuple[Expr, ...]) -> Block:
        block, variables = loop_block(extents, [arg.name_hint for arg in op.block.args])
        self.indices.update(zip(op.block.args, variables, strict=True))
        with self.builder.inside(block, isolated=isinstance(op, kernel.LoopsOp)):
            self.enter(op)
            self.run(op.block.ops)
        return block

    def enter(self, op: Op) -> None:
        """Subclasses override this hook to add ops at the start of a copied region."""

    def _loop(self, op: scf.ForOp) -> None:
        step, *carried = op.body.block.args
        expect(self.index(op.lb) == 0 and self.index(op.step) == 1, "a loop counts up from 0")

        def body(index: Expr, values: Values) -> Values:
            self.indices[step] = index
            self.define(carried, values)
            return self.body(op.body.block)

        start = self.flat(op.iter_args)
        self.define(op.results, self.builder.loop(step.name_hint, self.index(op.ub), body, start))

    def _branch(self, op: scf.IfOp) -> None:
        then = partial(self.body, op.true_region.block)
        otherwise = partial(self.body, op.false_region.block) if op.false_region.blocks else None
        if isinstance(test := op.cond.owner, vec.TestOp):
            results = self.builder.branch(test.exprs("predicates", self.index), then, otherwise)
        else:
            results = self.builder.branch_on(self.value(op.cond), then, otherwise)
        self.define(op.results, results)
