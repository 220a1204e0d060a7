"""Software-pipelines loops: asynchronous copies start some iterations before their use.

    for i in n:                 for i in s - 1: copy(i); commit
        copy(i); commit         for i in n - (s - 1): wait s - 2; use(i); copy(i + s - 1); commit
        wait 0; use(i)          for i in the rest:    wait s - 2; use(i); commit

The buffers must be rings of s slots, indexed by `i mod s`. The last loop commits empty groups, so
that the number to wait for stays the same. A body that has two versions already is not repeated,
and tests whether to copy instead.
"""

from collections.abc import Sequence
from itertools import takewhile

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from qcc.dialects import module, tile, vec
from qcc.dialects.base import index_expr
from qcc.dialects.builder import Builder, Values
from qcc.dialects.cloner import Cloner
from qcc.dialects.types import memory_of
from qcc.passes.analysis.routines import is_constant
from qcc.passes.settings import Settings
from qcc.symbolic.expr import Expr, maximum
from qcc.targets import Target

_COPIES = tile.CopyOp | vec.BulkCopyOp


def pipeline(program: ModuleOp, settings: Settings) -> None:
    for function in module.bodies(program):
        if any(isinstance(op, _COPIES) for op in function.walk()):
            _Pipeliner(Builder(function.body.block), settings.target).rewrite(function)
            module.remove_unused(function.body.block)


def _slots(loop: scf.ForOp, copies: list[Operation], rest: list[Operation]) -> int:
    """Returns how many iterations can be in flight, which is 1 if the loop cannot be pipelined."""
    waits = len(rest) > 2 and isinstance(rest[0], vec.CommitOp) and isinstance(rest[1], vec.WaitOp)
    later = (inner for op in rest[2:] for inner in op.walk())
    if not waits or any(isinstance(op, _COPIES | tile.StoreOp | vec.CommitOp) for op in later):
        return 1
    step, counts = index_expr(loop.body.block.args[0]), set[int | None]()
    for op in copies:
        assert isinstance(op, _COPIES)
        slots = memory_of(op.buffer).shape[0]
        counts.add(slots.constant if op.exprs("to")[0] == step % slots else None)
    return (counts.pop() or 1) if len(counts) == 1 else 1


class _Pipeliner(Cloner):
    def __init__(self, builder: Builder, target: Target):
        super().__init__(builder)
        self.weights_first = "dependent_launch" in target.native
        """Whether the prologue starts with constants, which need not wait for the launch before."""

    def visit(self, op: Operation) -> None:
        ops = list(op.body.block.ops) if isinstance(op, scf.ForOp) else []
        copies = list(takewhile(lambda inner: isinstance(inner, _COPIES), ops))
        rest = ops[len(copies) :]
        if isinstance(op, scf.ForOp) and (slots := _slots(op, copies, rest)) > 1:
            self._pipeline(op, copies, rest[2:], slots - 1)
        else:
            super().visit(op)

    def _pipeline(
        self, loop: scf.ForOp, copies: list[Operation], uses: list[Operation], ahead: int
    ) -> None:
        builder, count, slots = self.builder, self.index(loop.ub), ahead + 1
        step, *carried = loop.body.block.args
        has_versions = any(isinstance(op, scf.IfOp) and _multiplies(op) for op in uses)

        def copy(index: Expr, ops: Sequence[Operation] = copies) -> None:
            self.indices[step] = index
            self.run(ops)

        def iterate(index: Expr, values: Values, copying: Sequence[Expr]) -> Values:
            def copy_ahead() -> None:
                builder.branch(copying, lambda: copy(index + ahead))

            builder.make(vec.WaitOp, pending=ahead - 1)
            # Late copies let the arithmetic start first. But with two slots they would be awaited
            # at once, and overlap nothing.
            if ahead == 1:
                copy_ahead()
            self.indices[step] = index
            self.define(carried, values)
            self.run(uses[:-1])
            results = self.flat(uses[-1].operands)
            if ahead > 1:
                copy_ahead()
            builder.make(vec.CommitOp)
            return results

        def fill(early: Expr, ops: Sequence[Operation]) -> None:
            builder.branch([count - early - 1] * bool(ops), lambda: copy(early, ops))

        weights = [op for op in copies if self.weights_first and is_constant(op.operands[0])]
        for early in map(Expr.of, range(ahead)):
            fill(early, weights)
        for early in map(Expr.of, range(ahead)):
            fill(early, [op for op in copies if op not in weights])
            builder.make(vec.CommitOp)
        name, values = step.name_hint, self.flat(loop.iter_args)
        if has_versions:
            values = builder.loop(
                name, count, lambda i, v: iterate(i, v, [count - i - slots]), values
            )
            return self.define(loop.results, values)
        steady, never = builder.let("steady", maximum(count - ahead, 0)), [Expr.of(-1)]
        values = builder.loop(name, steady, lambda i, v: iterate(i, v, ()), values)
        values = builder.loop(
            name, count - steady, lambda i, v: iterate(steady + i, v, never), values
        )
        self.define(loop.results, values)


def _multiplies(op: Operation) -> bool:
    return any(isinstance(inner, tile.ContractOp) for inner in op.walk())
