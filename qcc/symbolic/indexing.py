"""Converts between an element's indices and its linear index, and simplifies bounds checks."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache

from qcc.symbolic.expr import (
    OPERATIONS,
    ZERO,
    Call,
    Expr,
    Factor,
    Var,
    at_most,
    leading_term,
    maximum,
    minimum,
    product,
    total,
)


def flatten(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    position = ZERO
    for index, extent in zip(indices, shape, strict=True):
        position = position * extent + index
    return recombine(position)


def unflatten(position: Expr, shape: Sequence[Expr]) -> tuple[Expr, ...]:
    indices: list[Expr] = []
    for extent in reversed(shape[1:]):
        indices.append(position % extent)
        position = position // extent
    return (position, *reversed(indices)) if shape else ()


def broadcast_indices(shape: Sequence[Expr], at: Sequence[Expr]) -> list[Expr]:
    """Returns the indices, in a tensor of this shape, of the element that is broadcast to `at`."""
    pairs = zip(shape, at[len(at) - len(shape) :], strict=True)
    return [ZERO if size == 1 else index for size, index in pairs]


def unproven(predicates: Iterable[Expr]) -> tuple[Expr, ...]:
    """Returns the predicates that cannot be proved to be >= 0."""
    return tuple(dict.fromkeys(predicate for predicate in predicates if not at_most(0, predicate)))


def in_bounds(indices: Sequence[Expr], shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """Returns the predicates that must be >= 0 for the indices to be in bounds, leaving out those
    that can be proved."""
    pairs = zip(indices, shape, strict=True)
    return unproven(predicate for index, size in pairs for predicate in (index, size - 1 - index))


def envelope(first: Expr, second: Expr) -> Expr:
    """Returns an upper bound of both expressions. Unlike `maximum`, it does not nest deeper as more
    expressions are folded in."""
    monomials = dict.fromkeys((*first.terms, *second.terms))
    if not all(at_most(0, Expr({monomial: 1})) for monomial in monomials):
        return maximum(first, second)
    largest = {m: max(first.terms.get(m, 0), second.terms.get(m, 0)) for m in monomials}
    return Expr({monomial: c for monomial, c in largest.items() if c})


Limits = Mapping[Hashable, Expr | None]
"""Some sizes by name, each with an upper bound if it has one."""


def bound_without(value: Expr, unknown: Limits, most: int) -> Expr | None:
    """Returns an upper bound that has no `unknown` size, as for `8 * min(n - i, 32)`. Each factor
    that has one must have a constant bound of at most `most`."""
    terms: list[Expr] = []
    for monomial, coefficient in value.terms.items():
        changing = [f for f in monomial if any(v.key in unknown for v in Expr.of(f).variables)]
        fixed = tuple(factor for factor in monomial if factor not in changing)
        bounds = [_largest(Expr.of(factor), unknown) for factor in changing]
        if changing and not all(at_most(0, Expr.of(factor)) for factor in monomial):
            return None
        if coefficient > 0 and max(bounds, default=0) > most:
            return None
        if coefficient > 0 or not changing:
            terms.append(Expr({fixed: coefficient}) * int(math.prod(bounds)))
    return total(terms)


def symbolic_bound(value: Expr, unknown: Limits) -> Expr | None:
    """Returns an upper bound that has no `unknown` size, though it may have others within its
    calls: `n floordiv 8` for `(n - i) floordiv 8`."""
    terms: list[Expr] = []
    for monomial, coefficient in value.terms.items():
        term = Expr({monomial: coefficient})
        if not _has_any(term, unknown):
            terms.append(term)
        elif (len(monomial) > 1 or coefficient < 0) and not all(
            at_most(0, Expr.of(factor)) for factor in monomial
        ):
            return None
        elif coefficient > 0:
            bounds = [_factor_bound(factor, unknown) for factor in monomial]
            if any(bound is None for bound in bounds):
                return None
            terms.append(product(bound for bound in bounds if bound is not None) * coefficient)
    return total(terms)


def _has_any(value: Expr, unknown: Limits) -> bool:
    return any(var.key in unknown for var in value.variables)


def _factor_bound(factor: Factor, unknown: Limits) -> Expr | None:
    def bound(value: Expr | None) -> Expr | None:
        found = None if value is None else symbolic_bound(value, unknown)
        return None if found is None else maximum(found, 0)

    if not _has_any(Expr.of(factor), unknown):
        return Expr.of(factor)
    if isinstance(factor, Var):
        return bound(unknown[factor.key])
    left, right = bound(factor.left), bound(factor.right)
    if factor.op == "floordiv":
        return left if left is None or _has_any(factor.right, unknown) else left // factor.right
    if left is None or right is None:
        return None if factor.op == "max" else right if left is None else left
    return maximum(left, right) if factor.op == "max" else minimum(left, right)


def _largest(value: Expr, limits: Limits) -> float:
    """Returns an upper bound by interval arithmetic, which may be infinite."""
    value = _with_remainders(value)
    result: float = value.offset
    for monomial, coefficient in value.terms.items():
        is_signed = any(isinstance(f, Call) and f.may_be_negative for f in monomial)
        if is_signed and (coefficient < 0 or len(monomial) > 1):
            return math.inf
        if monomial and coefficient > 0:
            result += coefficient * math.prod(max(_largest_factor(f, limits), 1) for f in monomial)
    return result


def _with_remainders(value: Expr) -> Expr:
    """Writes `n - 8 * (n floordiv 8)` as `n mod 8`, which has a bound."""
    for monomial, coefficient in value.terms.items():
        call = monomial[0] if len(monomial) == 1 else None
        if isinstance(call, Call) and call.op == "floordiv" and call.right == -coefficient:
            value += call.left % call.right - call.left + call.right * Expr.of(call)
    return value


def _largest_factor(factor: Factor, limits: Limits) -> float:
    if isinstance(factor, Var):
        limit = limits.get(factor.key)
        return math.inf if limit is None else _largest(limit, limits)
    left, right = _largest(factor.left, limits), _largest(factor.right, limits)
    if factor.op == "floordiv":
        return left if left == math.inf else left // (factor.right.constant or 1)
    bounds = {"min": min(left, right), "max": max(left, right), "mod": right - 1}
    return bounds.get(factor.op, math.inf)


def divisions(*values: Expr) -> int:
    return sum(call.op in ("floordiv", "mod") for value in values for call in value.calls())


def recombine(value: Expr) -> Expr:
    """Undo splits such as `8*(i floordiv 8) + i mod 8`, where that leaves fewer divisions."""
    if not any(call.op == "mod" for call in value.calls()):
        return value

    def expand(factor: Factor) -> Expr:
        if isinstance(factor, Call) and factor.op == "mod":
            return factor.left - factor.right * (factor.left // factor.right)
        return Expr.of(factor)

    expanded = value.rebuild(expand)
    return expanded if divisions(expanded) < divisions(value) else value


def telescoped(value: Expr) -> Expr:
    """Cancels the lengths of slices that make up a whole, where that leaves fewer calls:

    min(n, k) + max(n - k, 0)                  ->  n
    (n + 1) floordiv 2 + n floordiv 2          ->  n     (Hermite's identity)
    """

    @cache
    def of_factor(factor: Factor) -> Expr:
        if isinstance(factor, Var):
            return Expr.of(factor)
        return OPERATIONS[factor.op](of_sum(factor.left), of_sum(factor.right))

    def of_sum(value: Expr) -> Expr:
        value = value.rebuild(of_factor)
        cancelled = _without_full_residues(value.rebuild(_as_ramp))
        return cancelled if cancelled.call_count < value.call_count else value

    return of_sum(value)


def _as_ramp(factor: Factor) -> Expr:
    """Writes a `min` or a `max` in terms of `max(difference, 0)`, with one sign for all of them."""
    if isinstance(factor, Var) or factor.op not in ("min", "max"):
        return Expr.of(factor)
    first, second = factor.left, factor.right
    if first != second and min(leading_term(first - second).terms.values()) < 0:
        first, second = second, first
    ramp = maximum(first - second, 0)
    return second + ramp if factor.op == "max" else first - ramp


def _without_full_residues(value: Expr) -> Expr:
    """Replaces the sum of `(e + r) floordiv k`, for each r below k, by e."""
    for call in [
        call for call in value.calls() if call.op == "floordiv" and (call,) in value.terms
    ]:
        step, whole = call.right.constant, call.left - call.left.offset
        if not step or step > len(value.terms) or not at_most(0, whole):
            continue
        parts = total((whole + residue) // step for residue in range(step))
        shorter = value + (whole - parts) * value.terms.get((call,), 0)
        if shorter.call_count < value.call_count:
            value = shorter
    return value
