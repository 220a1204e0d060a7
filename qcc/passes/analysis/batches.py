"""Finds the index along which part of a kernel varies over the batch.

That is the batch loop, except for constants that a loaded index picks, such as an expert's weights.
What is prepared from those is indexed by expert, so it is still a constant, and is folded.
"""

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from qcc.dialects import kernel
from qcc.dialects.base import LoopValues
from qcc.dialects.builder import Builder
from qcc.dialects.kernel import MapOp
from qcc.dialects.loaded_index import LoadIndexOp
from qcc.passes.analysis import kernels
from qcc.symbolic.expr import ONE, ZERO, Expr


@dataclass(frozen=True)
class BatchAxis:
    """The first axis of a tensor that is hoisted out of a kernel."""

    op: MapOp
    extent: Expr
    load: LoadIndexOp | None = None

    @staticmethod
    def of(op: MapOp, value: SSAValue, constant: set[Operation]) -> "BatchAxis":
        ops, batch = kernel.computing([value]), op.block.args[0]
        loads = [inner for inner in ops if isinstance(inner, LoadIndexOp)]
        if len(loads) == 1 and _varies_only_by(loads[0], ops, batch, constant):
            return BatchAxis(op, loads[0].exprs("count")[0], loads[0])
        return BatchAxis(op, op.bounds[0] if batch in kernel.loops_used(value) else ONE)

    @property
    def loop(self) -> tuple[str | None, Expr]:
        return self._index.name_hint, self.extent

    @property
    def _index(self) -> SSAValue:
        return self.load.result if self.load else self.op.block.args[0]

    def at(self, position: Expr) -> LoopValues:
        """Returns the substitution that computes the value at one position of the axis."""
        return {self._index: position}

    def subscript(self, builder: Builder) -> Expr:
        """Returns the kernel's current position on the axis, for use where `builder` builds."""
        if self.load is None:
            return ZERO if self.extent == 1 else Expr.of(self.op.loops[0])
        source, name = self.load.source, self.load.result.name_hint
        return builder.load_index(source, self.load.exprs("at"), self.extent, name, shared=True)


def _varies_only_by(
    load: LoadIndexOp, ops: list[kernel.Op], batch: SSAValue, constant: set[Operation]
) -> bool:
    others = [op for op in ops if op is not load]
    reads = [op for op in others if isinstance(op, kernel.ReadOp)]
    uses_batch = any(batch in op.operands for op in others)
    return not uses_batch and all(kernels.is_constant(read.source, constant) for read in reads)
