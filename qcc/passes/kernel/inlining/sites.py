"""The places where a kernel's result is read, and so where its body would be inlined."""

from dataclasses import dataclass
from typing import cast

from xdsl.ir import SSAValue

from qcc.dialects import kernel
from qcc.dialects.kernel import ContractOp, FoldOp, MapOp, ReadOp, ReduceOp, kernel_of
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.symbolic.dtypes import I32
from qcc.symbolic.expr import Expr, at_most, product, total


@dataclass(frozen=True)
class Site:
    """The reads of one element within one block, in block order."""

    reads: list[ReadOp]
    at: tuple[Expr, ...]

    @property
    def kernel(self) -> MapOp:
        return kernel_of(self.reads[0])

    @property
    def folds(self) -> list[FoldOp]:
        """The reductions and contractions that enclose the reads, innermost first."""
        found, op = list[FoldOp](), self.reads[0].parent_op()
        while isinstance(op, FoldOp):
            found.append(op)
            op = op.parent_op()
        return found

    @property
    def in_operand(self) -> bool:
        return isinstance(self.reads[0].parent_op(), ContractOp)

    @property
    def in_windows(self) -> bool:
        """Whether it reads the overlapping windows of a convolution."""
        contraction = self.reads[0].parent_op()
        if not (isinstance(contraction, ContractOp) and contraction.windows):
            return False
        k, loops = contraction.loops[0], set(self.kernel.loops)
        return any(k in index.variables and loops & set(index.variables) for index in self.at)

    @property
    def scales_groups(self) -> bool:
        """Whether it is read for each group of a block-scaled product of integers."""
        group = self.reads[0].parent_op()
        inside = group.block.ops if isinstance(group, ReduceOp) else ()
        return any(isinstance(op, ContractOp) and dtype_of(op.result) == I32 for op in inside)

    @property
    def evaluations(self) -> Expr:
        """How many times an inlined producer would be computed here."""
        used = {var for index in self.at for var in index.variables}
        # `hoist-operands` will hoist an operand out of the loops that it does not depend on.
        loops = [var for var in self.kernel.loops if var in used or not self.in_operand]
        loops += [fold.loops[0] for fold in self.folds]
        one_to_one = not self.folds and all(var in used or var.extent == 1 for var in loops)
        if self.reads[0].inside and one_to_one:  # nothing is read at the points that padding adds
            return memory_of(self.reads[0].source).elements
        return product(cast(Expr, var.extent) for var in loops)


def sites_of(producer: MapOp) -> list[Site]:
    """Returns the places where a kernel's result is read. No read may be a gather."""
    by_block: dict[object, list[SSAValue]] = {}
    for user in kernels.users(producer):
        by_block.setdefault(user.parent, []).append(user.results[0])
    found: dict[object, Site] = {}
    for block, values in by_block.items():
        # None of them is in another's backward slice, so this only puts them in block order.
        for read in (op for op in kernel.computing(values) if isinstance(op, ReadOp)):
            at = read.exprs("at")
            key = block, at, read.exprs("inside"), read.fill
            found.setdefault(key, Site([], at)).reads.append(read)
    return list(found.values())


def would_recompute(producer: MapOp, sites: list[Site]) -> bool:
    evaluations = total(site.evaluations for site in sites)
    return not at_most(evaluations, memory_of(producer.outputs[0]).elements)
