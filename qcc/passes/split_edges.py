"""Gives each `tile.guarded` two versions: one without masks, and one for tiles that overhang."""

from collections.abc import Mapping
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.core.expr import Expr
from qcc.dialects import module, tile
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder
from qcc.dialects.cloner import Cloner
from qcc.passes.settings import Settings

Limit = tuple[Expr, int]
"""How much of a tile is valid along an axis, and the tile's size there."""


def split_edges(program: ModuleOp, settings: Settings) -> None:
    function = module.entry(program)
    _Splitter(Builder(function.body.block)).rewrite(function)
    module.remove_unused(function.body.block)


class _Splitter(Cloner):
    known: Mapping[Limit, Expr] = {}

    def visit(self, op: Operation) -> None:
        if not isinstance(op, tile.GuardedOp):
            return super().visit(op)
        limits = self._limits(op)
        # Past a lone limit, the valid part is whatever whole tiles leave over.
        edge = {
            (valid, size): Expr.of(valid.offset % size)
            for valid, size in limits
            if len(limits) == 1
            and (valid - valid.offset).divisor % size == 0
            and valid.offset % size
        }
        self.builder.branch(
            [valid - size for valid, size in limits],
            lambda: self._version(op, {limit: Expr.of(limit[1]) for limit in limits}),
            lambda: self._version(op, edge),
        )

    def _limits(self, region: tile.GuardedOp) -> list[Limit]:
        """The limits that can be tested before the region starts."""
        found: dict[Limit, None] = {}
        for op in (op for op in region.walk() if isinstance(op, tile.BoundedOp)):
            shape = op.tile_type.data.shape
            for valid, size in zip(op.exprs("valid", self.index), shape, strict=False):
                values = (cast(SSAValue, v.key) for v in valid.variables if v.kind == "value")
                if valid != size and not any(region.is_ancestor(v.owner) for v in values):
                    found[valid, size] = None
        return list(found)

    def _version(self, op: tile.GuardedOp, known: Mapping[Limit, Expr]) -> None:
        outer, self.known = self.known, {**self.known, **known}
        self.run(op.block.ops)
        self.known = outer

    def fields(self, op: Op) -> dict[str, Any]:
        fields = super().fields(op)
        if isinstance(op, tile.BoundedOp) and op.valid:
            limits = zip(fields["valid"], op.tile_type.data.shape, strict=True)
            fields["valid"] = tuple(self.known.get(limit, limit[0]) for limit in limits)
        return fields
