"""Spreads other work between the steps of a product."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from qcc.dialects.builder import Builder, Values
from qcc.symbolic.expr import Expr, ceildiv, maximum, minimum


@dataclass(frozen=True)
class Interludes:
    """The pieces of an epilogue, to be run between the steps of a product. Each is so short that
    the CPU works on it and on the steps around it at once, in different units."""

    down: int
    across: int
    run: Callable[[Expr, Expr], None]

    def spread(
        self,
        builder: Builder,
        count: Expr,
        steps: Callable[[Expr, Expr, Values], Values],
        sums: Values,
    ) -> Values:
        """Of `count` steps, `steps(first, number, sums)` builds a stretch."""
        pieces = self.down * self.across
        share = builder.let("share", ceildiv(count, pieces))

        def piece(r: Expr, c: Expr, sums: Values) -> Values:
            self.run(r, c)
            done = (r * self.across + c) * share
            even = count.divisor % pieces == 0
            return steps(done, share if even else maximum(minimum(count - done, share), 0), sums)

        def row(r: Expr, sums: Values) -> Values:
            return builder.loop("c", Expr.of(self.across), partial(piece, r), sums)

        return builder.loop("r", Expr.of(self.down), row, sums)
