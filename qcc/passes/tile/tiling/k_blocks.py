"""Cuts a contraction's K into the blocks that are staged at once, and the parts that are summed
apart. No block crosses the end of a part, so with parts of 8 and blocks of 3, the blocks start at
0, 3, 6, 8, 11, 14, 16, ..."""

from dataclasses import dataclass
from functools import cached_property

from qcc.dialects.kernel import ContractOp
from qcc.passes.analysis.problem import Problem
from qcc.symbolic import summation
from qcc.symbolic.expr import ONE, Expr, at_most, ceildiv, maximum, minimum
from qcc.symbolic.schedule import Options


@dataclass(frozen=True)
class KBlocks:
    k_size: Expr
    size: int
    part: int | None = None
    """The K of each part, if the sum has parts."""
    is_long: tuple[Expr, ...] = ()
    """The predicates under which a run-time K is summed in parts."""

    @staticmethod
    def of(contraction: ContractOp, problem: Problem, options: Options) -> "KBlocks":
        k_size, size = contraction.k_size, options.block[2]
        if problem.target.is_gpu:
            return KBlocks(k_size, size, options.split or None)
        if not contraction.has_long_sum:
            return KBlocks(k_size, size)
        is_long = contraction.terms - summation.LONGEST_WHOLE_SUM - 1
        return KBlocks(k_size, size, contraction.part_length, (is_long,))

    @cached_property
    def per_part(self) -> int:
        assert self.part
        return ceildiv(self.part, self.size).offset

    @cached_property
    def _cut_every(self) -> int | None:
        """The part's length, if that leaves each part's last block short."""
        return self.part if self.part and self.part % self.size else None

    @cached_property
    def count(self) -> Expr:
        """It is at least 1, so that an empty K gives zeros."""
        if part := self._cut_every:
            whole_parts, rest = self.k_size // part, self.k_size % part
            return maximum(whole_parts * self.per_part + ceildiv(rest, self.size), 1)
        if at_most(self.k_size, self.size):
            return ONE
        return maximum(ceildiv(self.k_size, self.size), 1)

    def start(self, block: Expr) -> Expr:
        if part := self._cut_every:
            return block // self.per_part * part + block % self.per_part * self.size
        return block * self.size

    def length(self, block: Expr) -> Expr:
        """Returns how much of a block exists."""
        rest = self.k_size - self.start(block)
        if part := self._cut_every:
            return minimum(rest, minimum(part - block % self.per_part * self.size, self.size))
        if self.k_size.constant and self.k_size.constant % self.size == 0:
            return Expr.of(self.size)
        return minimum(rest, self.size)

    def is_last(self, block: Expr) -> Expr:
        """Returns a predicate, as does `ends_part`."""
        return block + 1 - self.count

    def ends_part(self, block: Expr) -> Expr:
        return block % self.per_part + 1 - self.per_part
