"""Software pipelining of an epilogue: it runs between the K steps of the next tile."""

from collections.abc import Callable
from dataclasses import dataclass

from qcc.dialects.builder import Builder, Values
from qcc.symbolic.expr import Expr

Steps = Callable[[Expr, Expr, Values], Values]
"""Builds some K steps, given the first one's number, their count and the accumulators."""


@dataclass(frozen=True)
class OverlappedEpilogue:
    """A grid of subtiles to finish. Each is so short that an out-of-order core works on it and on
    the K steps around it at once, in different execution units."""

    rows: int
    columns: int
    finish_subtile: Callable[[Expr, Expr], None]

    def interleave(self, builder: Builder, count: Expr, steps: Steps, acc: Values) -> Values:
        """Builds `count` K steps, with the subtiles spread evenly among them."""
        subtiles = self.rows * self.columns

        def steps_before(subtile: Expr) -> Expr:
            return (subtile * count + subtiles - 1) // subtiles

        def row(r: Expr, acc: Values) -> Values:
            def subtile(c: Expr, acc: Values) -> Values:
                self.finish_subtile(r, c)
                number = r * self.columns + c
                first = builder.let("first", steps_before(number))
                return steps(first, steps_before(number + 1) - first, acc)

            return builder.loop("c", Expr.of(self.columns), subtile, acc)

        return builder.loop("r", Expr.of(self.rows), row, acc)
