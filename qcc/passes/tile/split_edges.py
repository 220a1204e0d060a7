"""Gives each `tile.guarded` two versions: an unmasked one for interior tiles, and one for edges."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import module, tile
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder, Values
from qcc.dialects.cloner import Cloner, with_predicates
from qcc.passes.settings import Settings
from qcc.symbolic import masks
from qcc.symbolic.expr import Expr

Masked = tuple[Expr, tuple[int, int]]
"""A predicate, and the shape of the tile that it masks."""


def split_edges(program: ModuleOp, settings: Settings) -> None:
    for function in module.bodies(program):
        _Splitter(Builder(function.body.block)).rewrite(function)
        module.remove_unused(function.body.block)


def in_two_versions(builder: Builder, block: Block, results: Values) -> Values:
    """Does the same for a detached block that gives values, and erases it."""
    splitter = _Splitter(builder)
    tests = dict(splitter.interior_tests(block))
    results = builder.branch(
        list(dict.fromkeys(tests.values())),
        lambda: splitter.version(block, dict.fromkeys(tests, Expr.of(0)), results),
        lambda: splitter.version(block, {}, results),
    )
    block.erase(safe_erase=False)
    return results


class _Splitter(Cloner):
    replaced: Mapping[Masked, Expr] = {}
    """The simpler predicates that hold in the version being built."""

    def visit(self, op: Operation) -> None:
        if not isinstance(op, tile.GuardedOp):
            return super().visit(op)
        tests = dict(self.interior_tests(op))
        one_test = op.nonempty and len(set(tests.values())) == 1
        edge = {masked: known for masked in tests if one_test and (known := _remainder(*masked))}
        self.builder.branch(
            list(tests.values()),
            lambda: self.version(op.block, dict.fromkeys(tests, Expr.of(0))),
            lambda: self.version(op.block, edge),
        )

    def interior_tests(self, region: tile.GuardedOp | Block) -> Iterator[tuple[Masked, Expr]]:
        """Yields the predicates that can be tested before the region, each at its worst corner."""
        for op in (op for op in region.walk() if isinstance(op, tile.MaskedOp)):
            shape = op.tile_type.data.shape
            for predicate in op.exprs("inside", self.index):
                worst = masks.least(predicate, shape)
                if worst is not None and _is_known_before(region, worst):
                    yield (predicate, shape), worst

    def version(
        self, block: Block, replaced: Mapping[Masked, Expr], results: Values = ()
    ) -> Values:
        outer = self.replaced
        self.replaced = {**outer, **replaced}
        self.run(block.ops)
        self.replaced = outer
        return self.flat(results)

    def fields(self, op: Op) -> dict[str, Any]:
        fields = super().fields(op)
        if not isinstance(op, tile.MaskedOp) or "inside" not in fields:
            return fields
        shape = op.tile_type.data.shape
        return with_predicates(fields, (self.replaced.get((p, shape), p) for p in fields["inside"]))


def _remainder(predicate: Expr, shape: tuple[int, int]) -> Expr | None:
    """Returns a limit's constant form in the one tile that it cuts, such as 41 columns for
    `1001 - 64*j` of them."""
    for number, count in enumerate(masks.limits([predicate])[0]):
        size = shape[number]
        if count is not None and (count - count.offset).divisor % size == 0 and count.offset % size:
            return masks.limit(number, Expr.of(count.offset % size))
    return None


def _is_known_before(region: tile.GuardedOp | Block, value: Expr) -> bool:
    indices = (cast(SSAValue, var.key) for var in value.variables if var.kind == "value")
    return not any(region.is_ancestor(index.owner) for index in indices)
