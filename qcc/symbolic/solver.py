"""The solver for run-time sizes: what is known about them, and what each call must check.

A front end tells it what an op needs. It proves that from earlier conditions, refuses it as a
contradiction, or makes it a condition, which is then known for the ops that follow:

    concat(past, new) * mask[total]     equate(past + new, total)   defines total = past + new
    x[-1:] squeezed                     equate(min(n, 1), 1)        learns n >= 1
    (n - 1) // 2                        floor_divide(n - 1, 2)      needs no case for n - 1 < 0

`Expr` divides only what is not negative. The signed operations here are built from that, with
`min` and `max` where a sign is unknown.
"""

import math
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial, reduce
from typing import Self

from qcc.support.errors import Contradiction
from qcc.symbolic.expr import (
    ONE,
    OPERATIONS,
    ZERO,
    Call,
    Expr,
    Factor,
    Var,
    at_most,
    exact_quotient,
    maximum,
    minimum,
)
from qcc.symbolic.indexing import envelope

_MOST_CALLS = 12


@dataclass(frozen=True)
class Requirement:
    """A condition on run-time sizes: the predicate `margin` must not be negative."""

    margin: Expr
    message: str


class Solver:
    def __init__(self) -> None:
        self.conditions: list[Requirement] = []
        """In order. Each may assume those before it."""
        self.aliases: dict[Var, Expr] = {}
        """The names that were equated with another name, or with a number."""
        self.origin: Callable[[], str] = str
        """Says where a new condition comes from, to go before its message."""
        self.bound: list[Var] = []
        """The sizes that the program itself binds, in order. Every fork shares this list."""
        self._definitions: dict[Factor, Expr] = {}
        self._equations: list[Expr] = []
        self._facts: dict[Expr, None] = {}
        self._bounds: dict[Var, tuple[int, int | None]] = {}
        self._simplified: dict[Factor, Expr] = {}
        self._shifted: dict[Factor, Expr] = {}

    # What is known

    def simplify(self, value: Expr) -> Expr:
        """Rewrites a size by what is known. Each factor is rewritten on its own, so expressions
        that were equal stay equal, and so do their sums and products."""
        return value.rebuild(self._simplify_factor) if self.conditions else value

    def _simplify_factor(self, factor: Factor) -> Expr:
        if factor not in self._simplified:
            value = Expr.of(factor)
            if isinstance(factor, Call):
                value = self._call(
                    factor.op, self.simplify(factor.left), self.simplify(factor.right)
                )
            if (found := value.factor) and found in self._definitions:
                value = self.simplify(self._definitions[found])
            self._simplified[factor] = value
        return self._simplified[factor]

    def _call(self, op: str, left: Expr, right: Expr) -> Expr:
        if op in ("min", "max"):
            for low, high in (left, right), (right, left):
                if self._follows(high - low):
                    return low if op == "min" else high
        return OPERATIONS[op](left, right)

    def proves(self, predicate: Expr) -> bool:
        """Whether `predicate >= 0` wherever the conditions so far hold."""
        return at_most(0, predicate) or self._follows(self.simplify(predicate))

    def _follows(self, predicate: Expr) -> bool:
        if at_most(0, predicate):
            return True
        if predicate in self._facts or not _is_small(predicate):
            return predicate in self._facts
        if at_most(0, bounded := self._bounded(predicate)):
            return True
        names = set(predicate.variables)
        related = (fact for fact in self._facts if names.issuperset(fact.variables))
        return any(at_most(0, bounded - self._bounded(f)) for f in related if _is_small(f))

    def _bounded(self, value: Expr) -> Expr:
        """Shifts each name by its lower bound, and gives it the extent that `Expr` proves with."""
        return value.rebuild(self._shift_factor) if self._bounds else value

    def _shift_factor(self, factor: Factor) -> Expr:
        if factor not in self._shifted:
            value = Expr.of(factor)
            if isinstance(factor, Call):
                sides = self._bounded(factor.left), self._bounded(factor.right)
                value = OPERATIONS[factor.op](*sides)
            elif factor in self._bounds:
                low, high = self._bounds[factor]
                extent = None if high is None else Expr.of(high - low + 1)
                value = Expr.of(Var("shifted", factor.key, extent)) + low
            self._shifted[factor] = value
        return self._shifted[factor]

    # Conditions

    def require(self, predicate: Expr, message: str) -> None:
        """Makes sure that `predicate >= 0`, now or at each call."""
        if self.proves(predicate):
            return
        if self.proves(-predicate - 1):
            raise Contradiction(message)
        self.conditions.append(Requirement(predicate, self.origin() + message))
        self._learn(self.simplify(predicate))

    def _fork(self) -> Self:
        fork = type(self)()
        vars(fork).update({name: copy(value) for name, value in vars(self).items()})
        fork.bound = self.bound
        return fork

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that forgets all that has been required since."""
        return partial(vars(self).update, vars(self._fork()))

    def assuming(self, guard: Expr) -> Self:
        """Returns a solver of its own for code that runs only where `guard >= 0`."""
        fork = self._fork()
        if not (fork.proves(guard) or fork.proves(-guard - 1)):
            fork.conditions.append(Requirement(guard, ""))
            fork._learn(fork.simplify(guard))
        return fork

    def _age(self, value: Expr) -> int:
        """Returns how many sizes must have been bound for a value to be known."""
        return max((self.bound.index(v) + 1 for v in value.variables if v in self.bound), default=0)

    def require_nonzero(self, value: Expr, message: str) -> None:
        self.require(self.absolute(value) - 1, message)

    def equate(self, left: Expr, right: Expr, message: str) -> None:
        """Makes sure that two sizes are equal. Where there is a choice, `left` is the one that
        `simplify` keeps."""
        left, right = self.simplify(left), self.simplify(right)
        if (difference := right - left) == 0:
            return
        if difference.offset % ((difference - difference.offset).divisor or 1):
            raise Contradiction(message)  # as 2 m + 1 and 2 n are
        self.require(difference, message)
        self.require(-difference, message)
        self._define(left, right)

    def _learn(self, fact: Expr) -> None:
        self._facts[fact] = None
        self._simplified.clear()
        for monomial, coefficient in fact.terms.items():
            call = monomial[0] if len(monomial) == 1 else None
            if isinstance(call, Call) and call.op == ("min" if coefficient > 0 else "max"):
                rest = fact - Expr.of(call) * coefficient
                for side in (call.left, call.right):  # min(a, b) >= c holds for both a and b
                    self._learn(rest + side * coefficient)
                return
        if len(fact.variables) == 1 and not any(fact.calls()):
            self._tighten(fact.variables[0], fact)

    def _tighten(self, var: Var, fact: Expr) -> None:
        slope, (low, high) = (fact.stride(var) or ZERO).constant, self._bounds.get(var, (0, None))
        if slope and slope > 0:
            low = max(low, -(fact.offset // slope))
        elif slope:
            high = min(fact.offset // -slope, math.inf if high is None else high)
        self._bounds[var] = low, None if high is None else max(low, int(high))
        self._shifted.clear()

    def _define(self, left: Expr, right: Expr) -> None:
        """Turns an equation into a rewrite of one of its factors, if it can be solved for one."""
        # A rewrite applies to earlier ops too, so it must not need a size that is bound later.
        usable = (s for s in _solutions(left, right) if self._age(s[1]) <= self._age(Expr.of(s[0])))
        if (found := next(usable, None)) is None:
            return
        factor, value = found
        self._definitions[factor] = value
        self._simplified.clear()
        if isinstance(factor, Call):
            return self._equations.append(right - left)
        # A size from data is no name of an input's: the condition on it must stay.
        if factor not in self.bound and (
            value.constant is not None or isinstance(value.factor, Var)
        ):
            self.aliases = {
                old: new.substitute({factor: value}) for old, new in self.aliases.items()
            }
            self.aliases[factor] = value
        self._restate()

    def _restate(self) -> None:
        """After a name is defined, states the facts and the other equations without it."""
        facts, equations = list(self._facts), self._equations
        self._definitions = {k: v for k, v in self._definitions.items() if isinstance(k, Var)}
        self._facts, self._bounds, self._equations, self._shifted = {}, {}, [], {}
        self._simplified.clear()
        for fact in list(map(self.simplify, facts)):
            if not at_most(0, fact):
                self._learn(fact)
        for equation in equations:
            self._define(ZERO, self.simplify(equation))

    # Signed arithmetic

    def minimum(self, left: Expr, right: Expr) -> Expr:
        return self.simplify(minimum(left, right))

    def maximum(self, left: Expr, right: Expr) -> Expr:
        return self.simplify(maximum(left, right))

    def less(self, left: Expr, right: Expr) -> Expr:
        """Returns 1 where `left < right`, and otherwise 0."""
        return self.minimum(self.maximum(right - left, ZERO), ONE)

    def absolute(self, value: Expr) -> Expr:
        return self.maximum(value, ZERO) + self.maximum(-value, ZERO)

    def sign(self, value: Expr) -> Expr:
        return self.less(ZERO, value) - self.less(value, ZERO)

    def floor_divide(self, value: Expr, divisor: Expr) -> Expr:
        """Divides as Python does, rounding down."""
        return self._divide(value, divisor, rounds_down=True)

    def truncate_divide(self, value: Expr, divisor: Expr) -> Expr:
        """Divides as C and ONNX do, rounding toward zero."""
        return self._divide(value, divisor, rounds_down=False)

    def ceil_divide(self, value: Expr, divisor: Expr) -> Expr:
        if self.proves(divisor - 1) and self.proves(value + divisor - 1):
            return self.floor_divide(value + divisor - 1, divisor)
        return -self.floor_divide(-value, divisor)

    def _divide(self, value: Expr, divisor: Expr, rounds_down: bool) -> Expr:
        value, divisor = self.simplify(value), self.simplify(divisor)
        if (quotient := exact_quotient(value, divisor)) is not None:
            return quotient
        self.require_nonzero(divisor, f"{value} cannot be divided by {divisor}, which is 0")
        value, divisor = _cancelled(value * self.sign(divisor), self.absolute(divisor))
        below = self.maximum(-value, ZERO)
        if rounds_down and below != 0:
            below += divisor - 1
        return self.simplify(self.maximum(value, ZERO) // divisor - below // divisor)


def magnitude(value: Expr) -> Expr:
    """Returns a polynomial with no negative term that bounds `value` and every part of it."""
    operands: list[Expr] = []

    def of_sum(value: Expr) -> Expr:
        return Expr({monomial: abs(c) for monomial, c in value.terms.items()}).rebuild(of_factor)

    @cache
    def of_factor(factor: Factor) -> Expr:
        if isinstance(factor, Var):
            return Expr.of(factor)
        left, right = of_sum(factor.left), of_sum(factor.right)
        operands.extend((left, right))
        step = factor.right.constant
        if factor.op == "floordiv" and step and step > 0:
            return Expr(
                {monomial: math.ceil(Fraction(c, step)) for monomial, c in left.terms.items()}
            )
        if factor.op == "min" and not factor.may_be_negative:
            return min(left, right, key=lambda bound: len(bound.variables))
        return left + right if factor.op == "xor" else envelope(left, right)

    whole = of_sum(value)
    return reduce(envelope, operands, whole)


def _is_small(value: Expr) -> bool:
    """Proofs split into cases at each `min` and `max`. Past a few, checking at each call is
    cheaper than proving."""
    return value.call_count <= _MOST_CALLS


def _solutions(left: Expr, right: Expr) -> Iterator[tuple[Factor, Expr]]:
    """Yields the ways to solve an equation for one factor, best first: for a `min` or a division,
    since that leaves a simpler size, and then for a name that makes up a whole side."""
    difference = right - left
    alone = [m[0] for m, c in difference.terms.items() if len(m) == 1 and abs(c) == 1]
    ranks = {left.factor: 2, right.factor: 1}
    for factor in sorted(alone, key=lambda f: (isinstance(f, Var), ranks.get(f, 3))):
        value = Expr.of(factor) - difference * difference.terms[(factor,)]
        inside = (*value.variables, *value.calls())
        if factor not in inside and (factor in ranks or at_most(0, value)):
            yield factor, value


def _cancelled(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Cancels the factors that all terms of a fraction have in common. None of them is 0."""
    common = math.gcd(*value.terms.values(), *divisor.terms.values())
    factors = [Expr.of(common), *map(Expr.of, next(iter(divisor.terms), ()))]
    for factor in (factor for factor in factors if at_most(0, factor)):
        top, bottom = exact_quotient(value, factor), exact_quotient(divisor, factor)
        if top is not None and bottom is not None:
            value, divisor = top, bottom
    return value, divisor
