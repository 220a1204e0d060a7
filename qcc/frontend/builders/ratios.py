"""Floats that are made from run-time sizes, as fractions, so that they can become sizes again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from qcc.frontend.builders.sizes import dyadic
from qcc.frontend.graph import solver
from qcc.symbolic.dtypes import DType
from qcc.symbolic.expr import ONE, Expr
from qcc.symbolic.solver import Requirement


@dataclass(frozen=True)
class Ratio:
    """A float such as `n / 2.0`. An operation gives None where its float may not be the fraction.

    While the denominator is a power of two and the numerator fits the mantissa, the float is that
    fraction exactly. Any other division is rounded, but not past an integer, so that its floor and
    its ceiling are still the fraction's.
    """

    top: Expr
    bottom: Expr = ONE
    """Positive."""
    assumed: tuple[Requirement, ...] = ()
    """What makes the float this fraction. Calls check it only if the fraction becomes a size."""

    @staticmethod
    def of(number: float) -> Ratio | None:
        if (fraction := dyadic(number)) is None:
            return None
        return Ratio(Expr.of(fraction.numerator), Expr.of(fraction.denominator))

    @property
    def exact(self) -> bool:
        return (self.bottom.constant or 0).bit_count() == 1

    def _assuming(self, *more: Requirement) -> Ratio:
        return replace(self, assumed=tuple(dict.fromkeys((*self.assumed, *more))))

    def stored_in(self, dtype: DType) -> Ratio:
        largest = 2 ** (int(np.finfo(dtype).nmant) + 1)
        why = f"the size {self.top} is computed in {dtype}, which is exact up to {largest}"
        return self._assuming(*(Requirement(largest + s * self.top, why) for s in (-1, 1)))

    def _with(self, other: Ratio, top: Expr, bottom: Expr) -> Ratio | None:
        if not (self.exact and other.exact):
            return None
        return Ratio(top, bottom, self.assumed)._assuming(*other.assumed)

    def _aligned(self, other: Ratio, combine: Callable[[Expr, Expr], Expr]) -> Ratio | None:
        """Combines the numerators over a common denominator."""
        if not (self.exact and other.exact):
            return None
        bottom = max(self.bottom.at({}), other.bottom.at({}))
        tops = (side.top * (bottom // side.bottom.at({})) for side in (self, other))
        return self._with(other, combine(*tops), Expr.of(bottom))

    def negated(self) -> Ratio:
        return replace(self, top=-self.top)

    def absolute(self) -> Ratio:
        return replace(self, top=solver().absolute(self.top))

    def plus(self, other: Ratio) -> Ratio | None:
        return self._aligned(other, Expr.__add__)

    def minus(self, other: Ratio) -> Ratio | None:
        return self.plus(other.negated())

    def minimum(self, other: Ratio) -> Ratio | None:
        return self._aligned(other, solver().minimum)

    def maximum(self, other: Ratio) -> Ratio | None:
        return self._aligned(other, solver().maximum)

    def times(self, other: Ratio) -> Ratio | None:
        return self._with(other, self.top * other.top, self.bottom * other.bottom)

    def over(self, other: Ratio) -> Ratio | None:
        """A divisor of 0 gives an infinity, which is no fraction, so it is assumed not to be."""
        sign = next((s for s in (1, -1) if solver().proves(other.top * s)), None)
        if sign is None or other.top == 0:
            return None
        divisor = other.top * sign
        nonzero = Requirement(divisor - 1, f"the divisor {other.top} cannot be 0")
        top, bottom = self.top * other.bottom * sign, self.bottom * solver().maximum(divisor, ONE)
        return self._assuming(nonzero)._with(other, top, bottom)

    def floor(self) -> Ratio:
        return Ratio(solver().floor_divide(self.top, self.bottom), ONE, self.assumed)

    def ceil(self) -> Ratio:
        return self.negated().floor().negated()

    def nearest(self) -> Ratio | None:
        """Rounds ties to even: of 0.5 and 1.5, only the second rounds up."""
        if not self.exact:
            return None
        below = self.floor().top
        odd = below - 2 * solver().floor_divide(below, Expr.of(2))
        return Ratio(2 * self.top + self.bottom - 1 + odd, 2 * self.bottom, self.assumed).floor()

    def require_assumed(self) -> None:
        for requirement in self.assumed:
            solver().require(requirement.margin, requirement.message)

    def truncated(self) -> Expr:
        """Returns the integer that a cast gives, and has each call check what was assumed."""
        self.require_assumed()
        return solver().truncate_divide(self.top, self.bottom)
