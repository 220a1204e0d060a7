"""Converts between an element's indices and its linear index, and simplifies bounds checks."""

from collections.abc import Iterable, Sequence

from qcc.symbolic.expr import ZERO, Call, Expr, Factor, at_most, maximum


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
