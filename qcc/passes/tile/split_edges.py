"""Gives each `tile.guarded` two versions: one without masks, and one for tiles that overhang."""

from collections.abc import Mapping
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import module, tile
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder
from qcc.dialects.cloner import Cloner, with_predicates
from qcc.passes.settings import Settings
from qcc.symbolic.expr import ZERO, Expr, axis

Limit = tuple[Expr, int]
"""How much of a tile is valid along an axis, and the tile's size there."""


def split_edges(program: ModuleOp, settings: Settings) -> None:
    for function in module.bodies(program):
        _Splitter(Builder(function.body.block)).rewrite(function)
        module.remove_unused(function.body.block)


class _Splitter(Cloner):
    known: Mapping[Limit, Expr] = {}
    met: tuple[Expr, ...] = ()

    def visit(self, op: Operation) -> None:
        if not isinstance(op, tile.GuardedOp):
            return super().visit(op)
        limits, predicates = self._limits(op), self._predicates(op)
        # Past a lone limit, the valid part is whatever whole tiles leave over.
        edge = {
            (valid, size): Expr.of(valid.offset % size)
            for valid, size in limits
            if len(limits) == 1
            and not predicates
            and (valid - valid.offset).divisor % size == 0
            and valid.offset % size
        }
        self.builder.branch(
            [*(valid - size for valid, size in limits), *predicates],
            lambda: self._version(op, {limit: Expr.of(limit[1]) for limit in limits}, predicates),
            lambda: self._version(op, edge, []),
        )

    def _limits(self, region: tile.GuardedOp) -> list[Limit]:
        """The limits that can be tested before the region starts."""
        found: dict[Limit, None] = {}
        for op in (op for op in region.walk() if isinstance(op, tile.BoundedOp)):
            shape = op.tile_type.data.shape
            for valid, size in zip(op.exprs("valid", self.index), shape, strict=False):
                if valid != size and _is_known_before(region, valid):
                    found[valid, size] = None
        return list(found)

    def _predicates(self, region: tile.GuardedOp) -> list[Expr]:
        """The same for `inside`: each margin at its least."""
        ops = (op for op in region.walk() if isinstance(op, tile.BoundedOp))
        least = (
            _least(predicate, op) for op in ops for predicate in op.exprs("inside", self.index)
        )
        return [m for m in dict.fromkeys(least) if m is not None and _is_known_before(region, m)]

    def _version(self, op: tile.GuardedOp, known: Mapping[Limit, Expr], met: list[Expr]) -> None:
        outer = self.known, self.met
        self.known, self.met = {**self.known, **known}, (*self.met, *met)
        self.run(op.block.ops)
        self.known, self.met = outer

    def fields(self, op: Op) -> dict[str, Any]:
        fields = super().fields(op)
        if isinstance(op, tile.BoundedOp) and op.valid:
            limits = zip(fields["valid"], op.tile_type.data.shape, strict=True)
            fields["valid"] = tuple(self.known.get(limit, limit[0]) for limit in limits)
        if isinstance(op, tile.BoundedOp) and "inside" in fields:
            return with_predicates(
                fields, (m for m in fields["inside"] if _least(m, op) not in self.met)
            )
        return fields


def _is_known_before(region: tile.GuardedOp, value: Expr) -> bool:
    indices = (cast(SSAValue, var.key) for var in value.variables if var.kind == "value")
    return not any(region.is_ancestor(index.owner) for index in indices)


def _least(predicate: Expr, op: tile.BoundedOp) -> Expr | None:
    """A margin's value at the tile's worst corner, if it is linear across the tile."""
    for number, size in enumerate(op.tile_type.data.shape):
        stride = ZERO if size == 1 else predicate.stride(axis(number))
        if stride is None or stride.constant is None:
            return None
        predicate = predicate.substitute(
            {axis(number): Expr.of(size - 1 if stride.constant < 0 else 0)}
        )
    return predicate
