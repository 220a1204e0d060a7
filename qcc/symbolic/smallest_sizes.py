"""Finds small run-time sizes that meet a program's conditions."""

from collections.abc import Mapping, Sequence

from qcc.symbolic.expr import Expr, ceildiv

_MOST_STEPS = 20_000


def smallest_sizes(
    margins: Sequence[Expr], fixed: Mapping[str, int], free: Sequence[str]
) -> dict[str, int]:
    """Starts each free size at 1, and raises one for as long as a margin is negative. If that fails
    it starts at 0, and if that does too, the caller's check will say which condition is unmet."""
    for start in (1, 0):
        sizes = {**fixed, **dict.fromkeys(free, start)}
        for _ in range(_MOST_STEPS):
            unmet = next((margin for margin in margins if margin.at(sizes) < 0), None)
            if unmet is None:
                return sizes
            if not _raise_one(unmet, sizes, free):
                break
    return {**fixed, **dict.fromkeys(free, 1)}


def _raise_one(margin: Expr, sizes: dict[str, int], free: Sequence[str]) -> bool:
    """Takes a step of Newton's method. A margin that does not rise, as a remainder's may not, is
    searched one value at a time."""
    now, names = margin.at(sizes), [str(v.key) for v in margin.variables if v.key in free]
    if not names:
        return False
    slopes = {name: margin.at(sizes | {name: sizes[name] + 1}) - now for name in names}
    name = max(names, key=slopes.__getitem__)
    sizes[name] += ceildiv(Expr.of(-now), slopes[name]).offset if slopes[name] > 0 else 1
    return True
