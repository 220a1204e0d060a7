"""Integer expressions: sizes in shapes, indexing maps, loop bounds and addresses.

An `Expr` is a polynomial over variables and over `floordiv`, `mod`, `min`, `max` and `xor` of
other expressions. It is simplified as it is built, so `==` compares normal forms.

Two conventions keep this small. A variable is never negative, and may know its extent. The
left side of a division is never negative where the result is used. So with `c` in [0, 16):

    (16*j + c) floordiv 64  ->  j floordiv 4
    (16*j + c) mod 64       ->  16*(j mod 4) + c

The result is linear in `c`, which is how the vectorizer sees that an access is contiguous.

An expression is a DAG. Each layer that slices and joins a tensor may name its size twice, so the
written-out tree can be exponentially larger. A walk must therefore visit a call once, or go over
the expression's `definitions`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

_SHORT = 16
"""A subexpression of up to this many calls is written out wherever it occurs."""


class Var:
    """A variable. `kind` is its namespace, and `extent`, if known, its exclusive upper bound."""

    __slots__ = ("_hash", "_name", "extent", "key", "kind")
    call_count, divisor = 0, 1

    def __init__(self, kind: str, key: Hashable, extent: Expr | None = None, name: str = ""):
        self.kind, self.key, self.extent, self._name = kind, key, extent, name
        self._hash = hash((kind, key))

    def __reduce__(self) -> tuple[Any, ...]:
        """Hashes of strings differ between processes, so none is pickled."""
        return Var, (self.kind, self.key, self.extent, self._name)

    @property
    def order(self) -> str:
        key = self.key
        return f"{self.kind} {key if isinstance(key, str | int) else f'{self._name} {id(key)}'}"

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Var) and self.kind == other.kind and self.key == other.key


class Call:
    """One of the five operations that a polynomial cannot express. What proofs ask of it again and
    again is cached."""

    def __init__(self, op: str, left: Expr, right: Expr):
        self.op, self.left, self.right = op, left, right
        self.variables = tuple(dict.fromkeys(left.variables + right.variables))
        sides = hash(left) + hash(right) if op in _COMMUTATIVE else hash((left, right))
        self._hash = hash((op, sides))
        self.call_count = 1 + left.call_count + right.call_count
        self._class = object()  # calls that have been found equal share this

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.op, self.left, self.right)

    @cached_property
    def may_be_negative(self) -> bool:
        if self.op not in ("min", "max"):
            return False
        safe = (_never_negative(side, 2) for side in (self.left, self.right))
        return not (all(safe) if self.op == "min" else any(safe))

    @cached_property
    def divisor(self) -> int:
        divides = self.op in ("min", "max", "mod")
        return math.gcd(self.left.divisor, self.right.divisor) if divides else 1

    @cached_property
    def order(self) -> str:
        sides = [side.format(lambda var: var.order) for side in (self.left, self.right)]
        return f"~{self.op} {sorted(sides) if self.op in _COMMUTATIVE else sides}"

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Call) or self._hash != other._hash or self.op != other.op:
            return False
        if self._class is other._class:
            return True
        sides = self.left, self.right
        equal = sides == (other.left, other.right) or (
            self.op in _COMMUTATIVE and sides == (other.right, other.left)
        )
        if equal:
            other._class = self._class
        return equal


_COMMUTATIVE = ("min", "max", "xor")
Factor = Var | Call
Monomial = tuple[Factor, ...]


class Expr:
    __slots__ = ("_hash", "_variables", "terms")

    def __init__(self, terms: dict[Monomial, int]):
        self.terms = terms  # never holds a zero coefficient, and never changes
        self._hash: int | None = None
        self._variables: tuple[Var, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)

    @staticmethod
    def of(value: Expr | Factor | int) -> Expr:
        if isinstance(value, Expr):
            return value
        if isinstance(value, Factor):
            return Expr({(value,): 1})
        return _number(int(value))

    def __hash__(self) -> int:
        if self._hash is None:
            value = self.constant
            self._hash = hash(frozenset(self.terms.items()) if value is None else value)
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.constant == other
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Expr | int) -> Expr:
        more = Expr.of(other).terms
        return Expr(_add(dict(self.terms), more, 1)) if more else self

    __radd__ = __add__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr | int) -> Expr:
        return Expr(_add(dict(self.terms), Expr.of(other).terms, -1))

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __mul__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            if other == 1:
                return self
            return Expr({m: c * other for m, c in self.terms.items()} if other else {})
        terms: dict[Monomial, int] = {}
        for m, c in self.terms.items():
            _add(terms, {_join(m, n): d for n, d in other.terms.items()}, c)
        return Expr(terms)

    __rmul__ = __mul__

    def __floordiv__(self, other: Expr | int) -> Expr:
        return _divide(self, Expr.of(other))[0]

    def __mod__(self, other: Expr | int) -> Expr:
        return _divide(self, Expr.of(other))[1]

    def __xor__(self, other: Expr | int) -> Expr:
        other = Expr.of(other)
        if self.constant is not None and other.constant is not None:
            return Expr.of(self.constant ^ other.constant)
        return self + other if self == 0 or other == 0 else Expr.of(Call("xor", self, other))

    def __str__(self) -> str:
        return self.format(lambda var: f"d{var.key}" if var.kind == "axis" else str(var.key))

    __repr__ = __str__

    @property
    def constant(self) -> int | None:
        """The value, if the expression has no variable."""
        if not self.terms:
            return 0
        return self.terms.get(()) if len(self.terms) == 1 else None

    @property
    def offset(self) -> int:
        """The term that has no variable."""
        return self.terms.get((), 0)

    @property
    def factor(self) -> Factor | None:
        """The variable or call that the expression consists of, if it is no more than that."""
        if len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms.items()
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @property
    def variables(self) -> tuple[Var, ...]:
        if self._variables is None:
            found: dict[Var, None] = {}
            for monomial in self.terms:
                for factor in monomial:
                    for var in factor.variables if isinstance(factor, Call) else (factor,):
                        found[var] = None
            self._variables = tuple(found)
        return self._variables

    @property
    def divisor(self) -> int:
        """The largest integer known to divide every value; 0 for the constant 0."""
        return math.gcd(*(c * math.prod(f.divisor for f in m) for m, c in self.terms.items()))

    @property
    def call_count(self) -> int:
        """How many calls it has when it is written out as a tree."""
        return sum([factor.call_count for monomial in self.terms for factor in monomial])

    def calls(self, _visited: set[Call] | None = None) -> Iterator[Call]:
        """Yields each use of a call, outermost first. A long call is entered only once."""
        visited = set[Call]() if _visited is None else _visited
        for monomial in self.terms:
            for factor in monomial:
                if not isinstance(factor, Call):
                    continue
                yield factor
                if factor.call_count > _SHORT:
                    if factor in visited:
                        continue
                    visited.add(factor)
                yield from factor.left.calls(visited)
                yield from factor.right.calls(visited)

    def definitions(self) -> tuple[list[Expr], Expr]:
        """Returns the long subexpressions that repeat, and the expression in terms of them. Number
        n is the variable `defined(n)`, in the result and in the later definitions."""
        if self.call_count <= 2 * _SHORT:
            return [], self
        uses = Counter(call for call in self.calls() if call.call_count > _SHORT)
        found: list[Expr] = []

        @cache
        def named(factor: Factor) -> Factor:
            if isinstance(factor, Var) or factor not in uses:
                return factor
            call = Call(factor.op, factor.left.map_factors(named), factor.right.map_factors(named))
            if uses[factor] == 1:
                return call
            found.append(Expr.of(call))
            return defined(len(found) - 1)

        return found, self.map_factors(named)

    def stride(self, var: Var) -> Expr | None:
        """Returns how much the value grows with each step of `var`, or None if that varies."""
        terms: dict[Monomial, int] = {}
        for monomial, coefficient in self.terms.items():
            if any(isinstance(f, Call) and var in f.variables for f in monomial):
                return None
            if var in monomial:
                rest = tuple(f for f in monomial if f != var)
                if len(rest) + 1 < len(monomial):
                    return None
                terms[rest] = coefficient
        return Expr(terms)

    def substitute(self, values: Mapping[Var, Expr]) -> Expr:
        """Replace variables, all at once, and simplify."""
        if values.keys().isdisjoint(self.variables):
            return self
        done: dict[Call, Expr] = {}

        def replace(factor: Factor) -> Expr:
            if isinstance(factor, Var):
                return values[factor] if factor in values else Expr.of(factor)
            if values.keys().isdisjoint(factor.variables):
                return Expr.of(factor)
            if factor not in done:
                left, right = factor.left.rebuild(replace), factor.right.rebuild(replace)
                done[factor] = OPERATIONS[factor.op](left, right)
            return done[factor]

        return self.rebuild(replace)

    def rename(self, names: Mapping[Var, Var]) -> Expr:
        """Replace distinct variables by distinct variables, and change nothing else."""
        if names.keys().isdisjoint(self.variables):
            return self
        done: dict[Call, Call] = {}

        def replace(factor: Factor) -> Factor:
            if isinstance(factor, Var):
                return names.get(factor, factor)
            if names.keys().isdisjoint(factor.variables):
                return factor
            if factor not in done:
                left, right = factor.left.map_factors(replace), factor.right.map_factors(replace)
                done[factor] = Call(factor.op, left, right)
            return done[factor]

        return self.map_factors(replace)

    def map_factors(self, replace: Callable[[Factor], Factor]) -> Expr:
        """Replaces distinct factors by distinct factors, and simplifies nothing."""
        return Expr({_join(tuple(map(replace, m)), ()): c for m, c in self.terms.items()})

    def rebuild(self, replace: Callable[[Factor], Expr]) -> Expr:
        terms: dict[Monomial, int] = {}
        for monomial, coefficient in self.terms.items():
            _add(terms, product(map(replace, monomial)).terms, coefficient)
        return Expr(terms)

    def evaluate(
        self, value_of: Callable[[Var], Any], apply: Callable[[str, Any, Any], Any] | None = None
    ) -> Any:
        """Returns the value, for variables that are integers or integer arrays. For other numbers,
        `apply` computes a call from its name and its operands."""
        return self._evaluate(value_of, apply or _apply, {})

    def _evaluate(
        self,
        value_of: Callable[[Var], Any],
        apply: Callable[[str, Any, Any], Any],
        done: dict[Call, Any],
    ) -> Any:
        result: Any = 0
        for monomial, coefficient in self.terms.items():
            term: Any = coefficient
            for factor in monomial:
                if isinstance(factor, Var):
                    term = term * value_of(factor)
                    continue
                if factor not in done:
                    left = factor.left._evaluate(value_of, apply, done)
                    right = factor.right._evaluate(value_of, apply, done)
                    done[factor] = apply(factor.op, left, right)
                term = term * done[factor]
            result = result + term
        return result

    def at(self, sizes: Mapping[str, int]) -> int:
        """Evaluates an expression of run-time sizes."""
        return int(self.evaluate(lambda var: sizes[str(var.key)]))

    def format(self, name: Callable[[Var], str]) -> str:
        """Gives `{#0 = min(...), #1 = ..., #0 + #1}` for an expression that has `definitions`."""
        definitions, body = self.definitions()
        if not definitions:
            return self.format_tree(name)

        def any_name(var: Var) -> str:
            return f"#{var.key}" if var.kind == "defined" else name(var)

        parts = [f"#{n} = {value.format_tree(any_name)}" for n, value in enumerate(definitions)]
        return f"{{{', '.join([*parts, body.format_tree(any_name)])}}}"

    def format_tree(self, name: Callable[[Var], str]) -> str:
        text = ""
        # Subtracted terms go after added ones, and each kind's constant goes last.
        ordered = sorted(self.terms.items(), key=lambda term: (term[1] < 0, not term[0]))
        for monomial, coefficient in ordered:
            alone = len(self.terms) == 1 and len(monomial) == 1 and coefficient == 1
            parts = [_format_factor(factor, name, alone) for factor in monomial]
            if abs(coefficient) != 1 or not parts:
                parts.insert(0, str(abs(coefficient)))
            sign = ("-" if coefficient < 0 else "+") if text else "-" * (coefficient < 0)
            text += (f" {sign} " if text else sign) + "*".join(parts)
        return text or "0"


@lru_cache(maxsize=4096)
def _number(value: int) -> Expr:
    """Numbers are interned, so that each is hashed once. Other expressions cannot be: variables
    that compare equal may know different extents."""
    return Expr({(): value} if value else {})


ZERO, ONE = Expr.of(0), Expr.of(1)


def size(name: str) -> Expr:
    """Returns the run-time size of this name."""
    return Expr.of(Var("size", name))


def axis(number: int) -> Var:
    """Returns the variable for an element's index along a tile's axis. It prints as `d0`, `d1`."""
    return Var("axis", number)


def defined(number: int) -> Var:
    """Returns the variable that stands for one of an expression's `definitions`."""
    return Var("defined", number)


def total(parts: Iterable[Expr]) -> Expr:
    terms: dict[Monomial, int] = {}
    for part in parts:
        _add(terms, part.terms, 1)
    return Expr(terms)


def product(parts: Iterable[Expr]) -> Expr:
    result = ONE
    for part in parts:
        result = part if result is ONE else result * part
    return result


def ceildiv(value: Expr | int, step: Expr | int) -> Expr:
    """Divides, rounding up. A run-time step of 0, from an empty tensor, counts as 1."""
    step = maximum(step, 1) if isinstance(step, Expr) else step
    return (Expr.of(value) + (step - 1)) // step


def round_up(value: Expr | int, step: int) -> Expr:
    return ceildiv(value, step) * step


def minimum(left: Expr | int, right: Expr | int) -> Expr:
    left, right = Expr.of(left), Expr.of(right)
    if at_most(left, right):
        return left
    return right if at_most(right, left) else Expr.of(Call("min", left, right))


def maximum(left: Expr | int, right: Expr | int) -> Expr:
    left, right = Expr.of(left), Expr.of(right)
    if at_most(left, right):
        return right
    return left if at_most(right, left) else Expr.of(Call("max", left, right))


def exceeds(value: Expr, limit: int) -> Expr:
    """Returns 1 if a value that is not negative is above the limit, and else 0."""
    return minimum(value // (limit + 1), 1)


def at_most(left: Expr | int, right: Expr | int) -> bool:
    """Whether `left <= right` can be proved."""
    difference = Expr.of(right) - left
    known = difference.constant
    return _never_negative(difference, depth=6) if known is None else known >= 0


def exact_quotient(value: Expr, divisor: Expr) -> Expr | None:
    """Returns `value / divisor` if that is known to leave no remainder, and otherwise None."""
    if divisor == 0:
        return None
    if len(divisor.terms) == 1:
        quotient, rest = _split(value, divisor)
        return quotient if rest == 0 else None
    # Long division, by the leading terms in an order that multiplication preserves.
    quotient, leading = ZERO, leading_term(divisor)
    while value != 0:
        part, rest = _split(leading_term(value), leading)
        if rest != 0:
            return None
        quotient, value = quotient + part, value - part * divisor
    return quotient


def leading_term(value: Expr) -> Expr:
    monomial = max(value.terms, key=lambda m: (len(m), [factor.order for factor in m[::-1]]))
    return Expr({monomial: value.terms[monomial]})


OPERATIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "floordiv": Expr.__floordiv__,
    "mod": Expr.__mod__,
    "xor": Expr.__xor__,
    "min": minimum,
    "max": maximum,
}


def _add(terms: dict[Monomial, int], more: dict[Monomial, int], scale: int) -> dict[Monomial, int]:
    """Adds `scale * more` to `terms` in place, and returns them. `scale` must not be 0."""
    for monomial, coefficient in more.items():
        if summed := terms.get(monomial, 0) + coefficient * scale:
            terms[monomial] = summed
        else:
            del terms[monomial]
    return terms


def _join(left: Monomial, right: Monomial) -> Monomial:
    joined = left + right
    return joined if len(joined) < 2 else tuple(sorted(joined, key=lambda factor: factor.order))


def _apply(op: str, left: Any, right: Any) -> Any:
    scalars = isinstance(left, int) and isinstance(right, int)
    if op == "min":
        return min(left, right) if scalars else np.minimum(left, right)
    if op == "max":
        return max(left, right) if scalars else np.maximum(left, right)
    if op == "xor":
        return left ^ right
    right = _apply("max", right, 1)  # a divisor of 0 is the size of something empty
    return left // right if op == "floordiv" else left % right


def _format_factor(factor: Factor, name: Callable[[Var], str], alone: bool) -> str:
    if isinstance(factor, Var):
        return name(factor)
    sides = (factor.left, factor.right)
    if factor.op in ("min", "max"):
        return f"{factor.op}({', '.join(side.format_tree(name) for side in sides)})"
    text = f" {factor.op} ".join(
        side.format_tree(name) if _is_atomic(side) else f"({side.format_tree(name)})"
        for side in sides
    )
    return text if alone else f"({text})"


def _is_atomic(value: Expr) -> bool:
    factor = value.factor
    if isinstance(factor, Call):
        return factor.op in ("min", "max")
    return factor is not None or value.constant is not None


def _split(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Splits `value` into `quotient * divisor + rest`, by the terms that `divisor` divides."""
    if len(divisor.terms) != 1:
        return _split_by_sum(value, divisor)
    ((factors, scale),) = divisor.terms.items()
    quotient: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, coefficient in value.terms.items():
        left = list(monomial)
        for factor in factors:
            if factor in left:
                left.remove(factor)
        if len(left) + len(factors) == len(monomial) and coefficient % scale == 0:
            quotient[tuple(left)] = coefficient // scale
        elif not monomial and not factors and coefficient > scale > 0:
            quotient[()], rest[()] = divmod(coefficient, scale)
        else:
            rest[monomial] = coefficient
    return Expr(quotient), Expr(rest)


def _split_by_sum(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Divides by a sum of sizes, such as `past + new`. An index is a sum of loops times strides, so
    each loop's stride is divided on its own."""
    if value == divisor:
        return ONE, ZERO
    strides: dict[Monomial, dict[Monomial, int]] = {}
    for monomial, coefficient in value.terms.items():
        loops = tuple(factor for factor in monomial if not _is_size(factor))
        strides.setdefault(loops, {})[tuple(filter(_is_size, monomial))] = coefficient
    quotient = rest = ZERO
    for loops, terms in strides.items():
        part = exact_quotient(stride := Expr(terms), divisor)
        if part is None:
            rest += Expr({loops: 1}) * stride
        else:
            quotient += Expr({loops: 1}) * part
    return quotient, rest


def _is_size(factor: Factor) -> bool:
    variables = (factor,) if isinstance(factor, Var) else factor.variables
    return all(var.kind == "size" for var in variables)


def _is_sum_of_sizes(value: Expr) -> bool:
    return all(var.kind == "size" for var in value.variables) and at_most(0, value)


def _divide(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Returns the simplified quotient and remainder."""
    step = divisor.constant
    if value == 0 or (step is not None and step <= 1):
        return value, ZERO
    if step is not None and value.constant is not None:
        return Expr.of(value.constant // step), Expr.of(value.constant % step)
    if step and value.offset < 0 and _is_sum_of_sizes(value - value.offset):
        # (n - 1) // 4 + 1 becomes (n + 3) // 4, so that equal sizes are spelled alike.
        borrowed = value.offset // step
        quotient, remainder = _divide(value - borrowed * step, divisor)
        return quotient + borrowed, remainder
    whole, rest = _split(value, divisor)
    if not at_most(0, rest):
        whole, rest = ZERO, value
    elif at_most(rest + 1, divisor):
        return whole, rest
    if step is not None:
        # Terms too small to carry into a common factor of the others pass to the remainder.
        commons = {math.gcd(step, c) for monomial, c in rest.terms.items() if monomial}
        for common in sorted(commons - {1, step}, reverse=True):
            high, low = _split(rest, Expr.of(common))
            if at_most(0, low) and at_most(low + 1, common):
                quotient, remainder = _divide(high, Expr.of(step // common))
                return whole + quotient, remainder * common + low
    inner, shifted = rest.factor, (rest - rest.offset).factor
    quotient, remainder = Call("floordiv", rest, divisor), Call("mod", rest, divisor)
    if isinstance(inner, Call) and inner.op == "floordiv":
        quotient = inner.left // (inner.right * divisor)
    elif isinstance(shifted, Call) and shifted.op == "floordiv" and _is_size(shifted):
        if step and (first := shifted.right.constant):  # as the sizes of strided layers are
            quotient = (shifted.left + rest.offset * first) // (first * step)
    if isinstance(inner, Call) and inner.op == "mod":
        if (ratio := exact_quotient(inner.right, divisor)) is not None:
            quotient, remainder = inner.left // divisor % ratio, inner.left % divisor
    return whole + Expr.of(quotient), Expr.of(remainder)


def _never_negative(value: Expr, depth: int) -> bool:
    """Prove `value >= 0`, by putting bounds in place of the factors that could lower it."""
    for monomial, coefficient in value.terms.items():
        for position, factor in enumerate(monomial):
            if coefficient > 0 and not _may_be_negative(factor):
                continue
            others = monomial[:position] + monomial[position + 1 :]
            if depth == 0 or any(map(_may_be_negative, others)):
                return False
            term = Expr({others: coefficient})
            rest = value - Expr({monomial: coefficient})
            combine, bounds = _bounds(factor, upper=coefficient < 0)
            if bounds:
                spent = 1 if isinstance(factor, Call) else 0
                return combine(_never_negative(rest + term * b, depth - spent) for b in bounds)
        if monomial and coefficient < 0:
            return False
    if value.offset >= 0:
        return True
    # A `max` among the added terms may still make up for the constant.
    for monomial, coefficient in value.terms.items():
        if depth and len(monomial) == 1 and isinstance(call := monomial[0], Call):
            if call.op in ("min", "max"):
                combine, bounds = _bounds(call, upper=False)
                rest = value - Expr.of(call) * coefficient
                return combine(_never_negative(rest + b * coefficient, depth - 1) for b in bounds)
    return False


def _may_be_negative(factor: Factor) -> bool:
    return isinstance(factor, Call) and factor.may_be_negative


def _bounds(factor: Factor, upper: bool) -> tuple[Callable[[Iterable[bool]], bool], list[Expr]]:
    """Returns whether a proof must hold for `any` or `all` of a factor's bounds, and those."""
    if isinstance(factor, Var):
        return any, [] if factor.extent is None else [factor.extent - 1]
    if factor.op in ("min", "max"):
        return any if (factor.op == "min") == upper else all, [factor.left, factor.right]
    if factor.op == "mod":
        return any, [factor.right - 1]
    largest = [upper_bound(factor.left), upper_bound(factor.right)]
    if factor.op == "xor" and largest[0] is not None and largest[1] is not None:
        return any, [Expr.of((1 << max(largest[0], largest[1]).bit_length()) - 1)]
    if factor.op == "floordiv" and isinstance(var := factor.left.factor, Var):
        ratio = None if var.extent is None else exact_quotient(var.extent, factor.right)
        if ratio is not None:
            return any, [ratio - 1]
    if factor.op == "floordiv" and largest[0] is not None and factor.right.constant:
        return any, [Expr.of(largest[0] // factor.right.constant)]
    return any, []


def upper_bound(value: Expr) -> int | None:
    """Returns a constant upper bound of a sum of bounded factors, or None."""
    result = value.offset
    for monomial, coefficient in value.terms.items():
        if monomial and (coefficient > 0 or any(map(_may_be_negative, monomial))):
            if len(monomial) > 1 or coefficient < 0:
                return None
            combine, bounds = _bounds(next(iter(monomial)), upper=True)
            known = [b for b in map(upper_bound, bounds) if b is not None]
            if not known or (combine is all and len(known) < len(bounds)):
                return None
            result += coefficient * (max(known) if combine is all else min(known))
    return result
