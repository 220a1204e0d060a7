"""A tile's mask is a list of predicates: expressions in `d0` and `d1` that must not be negative.

Most are limits, `n - 1 - d0` or `n - 1 - d1`, which keep the first n rows or columns. Those are
worth finding, since they become masks of a vector's first lanes, or vanish in interior tiles.
"""

from collections.abc import Iterable, Sequence

from qcc.symbolic.expr import ZERO, Expr, at_most, axis

Limits = Sequence[Expr | None]
"""For each axis, how many of its elements pass, or None if all do."""


def limit(number: int, count: Expr) -> Expr:
    """Returns the predicate that keeps the first `count` elements along an axis."""
    return count - 1 - Expr.of(axis(number))


def of_extent(
    extent: Sequence[Expr], shape: Sequence[int], may_be_empty: bool = False
) -> tuple[Expr, ...]:
    """Returns the mask of a tile of which so many rows and columns exist."""

    def is_whole(count: Expr, size: int) -> bool:
        # A positive multiple of the size is at least the size.
        return at_most(size, count) or (not may_be_empty and count.divisor % size == 0)

    pairs = enumerate(zip(extent, shape, strict=False))
    return tuple(limit(a, count) for a, (count, size) in pairs if not is_whole(count, size))


def limits(predicates: Iterable[Expr]) -> tuple[Limits, tuple[Expr, ...]]:
    """Splits a mask into a limit for each axis, and the other predicates."""
    found: list[Expr | None] = [None, None]
    others: list[Expr] = []
    for predicate in predicates:
        axes = [a for a in (0, 1) if axis(a) in predicate.variables]
        if len(axes) == 1 and found[a := axes[0]] is None and predicate.stride(axis(a)) == -1:
            found[a] = predicate + 1 + Expr.of(axis(a))
        else:
            others.append(predicate)
    return found, tuple(others)


def least(predicate: Expr, shape: Sequence[int]) -> Expr | None:
    """Returns a predicate's value at the tile's worst corner, if it is linear across the tile."""
    for number, size in enumerate(shape):
        stride = ZERO if size == 1 else predicate.stride(axis(number))
        if stride is None or stride.constant is None:
            return None
        corner = Expr.of(size - 1 if stride.constant < 0 else 0)
        predicate = predicate.substitute({axis(number): corner})
    return predicate


def unproven(predicates: Iterable[Expr], shape: Sequence[int]) -> tuple[Expr, ...]:
    """Returns the predicates that may fail somewhere in the tile."""
    worst = ((predicate, least(predicate, shape)) for predicate in predicates)
    return tuple(p for p, value in worst if value is None or not at_most(0, value))
