"""Splits one thread's share of a tile into runs that are contiguous in memory.

Each digit of the layout becomes a variable in the element's address. The digit of stride 1, then
the one whose stride is the length so far, and so on, make up a run. A digit of stride 0 is a
broadcast. Every setting of the remaining digits is one more run.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import cast

import numpy as np

from qcc.symbolic.dtypes import Array
from qcc.symbolic.expr import Expr, Var, at_most, axis, maximum, minimum, total
from qcc.symbolic.layout import Digit, Layout, coordinates, count, primes

_SHORTEST_COVER, _WIDEST_STRIDE = 4, 4


@dataclass(frozen=True)
class Run:
    offset: Expr

    first: Expr | None
    """How many of the run's leading elements are in bounds, or None if all of them are."""
    skip: Expr | None = None
    """How many of those are out of bounds after all, since they lie before the start."""

    def is_empty(self, length: int) -> bool:
        return at_most(length if self.first is None else self.first, self.skip or 0) or (
            self.skip is not None and at_most(length, self.skip)
        )


@dataclass(frozen=True)
class Access:
    runs: list[Run]
    length: int

    where: Array
    """The position of each [register, element] in the concatenation of the runs."""


def plan(
    offset: Expr,
    layout: Layout,
    thread: Expr,
    valid: Sequence[Expr | None],
    longest: int,
    across_registers: bool,
    stores: bool,
    predicates: Sequence[Expr] = (),
    scattered: Sequence[int] = (),
    skips: bool = False,
) -> Access:
    """Returns the runs in which a thread loads or stores its share of a tile.

    `offset` and the predicates are in terms of d0 and d1. `valid` is None for an axis that stays in
    bounds. Along a `scattered` axis, the address also has a term that `offset` does not show. With
    `skips`, a run may start out of bounds.
    """
    if not stores:
        valid = [v if axis(a) in offset.variables else None for a, v in enumerate(valid)]
    digits = primes(layout.local)
    variables = [Var("digit", n, Expr.of(digit.size)) for n, digit in enumerate(digits)]
    origin = coordinates(layout.thread, thread)
    anywhere = _at(origin, digits, list(map(Expr.of, variables)))
    strides, *slopes = (
        [symbolic.stride(var) for var in variables]
        for symbolic in (value.substitute(anywhere) for value in (offset, *predicates))
    )
    strides = [None if d.axis in scattered else s for d, s in zip(digits, strides, strict=True)]
    usable = len(digits) if across_registers else len(primes(layout.element))
    run = _longest_run(digits[:usable], strides, valid, longest)
    while any(_direction(run, strides, slope) not in (0, -1, int(skips)) for slope in slopes):
        run.pop()
    directions = [_direction(run, strides, slope) for slope in slopes]
    others = [
        n
        for n, digit in enumerate(digits)
        if n not in run
        and digit.axis is not None
        and (stores or any(s[n] != 0 for s in (strides, *slopes)))
    ]
    length, along = count([digits[n] for n in run]), digits[run[0]].axis if run else None
    where, steps = _where(layout, digits, run + others), [strides[n] for n in others]
    if not predicates and all(v is None for v in valid) and all(s is not None for s in steps):
        moves = [(digits[n].size, cast(Expr, strides[n])) for n in others]
        return Access(_evenly_spaced(offset.substitute(_at(origin, [], [])), moves), length, where)
    runs: list[Run] = []
    for setting in itertools.product(*(range(digits[n].size) for n in reversed(others))):
        start = _at(origin, [digits[n] for n in reversed(others)], list(map(Expr.of, setting)))
        limits = _limit(start, valid, along, length, stores)
        # A predicate that is constant along the run admits all of it or none.
        skipped: list[Expr] = []
        for predicate, direction in zip(predicates, directions, strict=True):
            value = predicate.substitute(start)
            if direction == 1:
                skipped += [] if at_most(0, value) else [-value]
            else:
                limits.append((value + 1) * (1 if direction else length))
        limits = [limit for limit in limits if not at_most(length, limit)]
        first, skip = (
            reduce(minimum, limits) if limits else None,
            reduce(maximum, skipped) if skipped else None,
        )
        runs.append(Run(offset.substitute(start), first, skip))
    return Access(runs, length, where)


def covering(access: Access, longest: int) -> Access:
    """Returns a load of single elements that lie close together, as at a small stride, as a load
    of whole vectors that cover them. Any other load is returned as it is."""
    runs, length = access.runs, min(longest, access.where.shape[1])
    if access.length > 1 or any(run.first is not None or run.skip is not None for run in runs):
        return access
    if len(np.unique(access.where[0])) < _SHORTEST_COVER:  # a broadcast takes no shuffle
        return access
    distances = [(run.offset - runs[0].offset).constant for run in runs]
    if None in distances:
        return access
    lowest = int(np.array(distances).min())
    places = np.array(distances) - lowest
    span, count = int(places.max()) + 1, len(set(distances))
    if not _SHORTEST_COVER <= length <= span <= count * min(_WIDEST_STRIDE, length // 2):
        return access
    starts = np.minimum(np.arange(0, span, length), span - length)  # the last ends with them
    number = places // length
    where = (number * length + places - starts[number])[access.where]
    return Access([Run(runs[0].offset + lowest + int(n), None) for n in starts], length, where)


def _evenly_spaced(first: Expr, moves: Sequence[tuple[int, Expr]]) -> list[Run]:
    """Returns unmasked runs at constant strides. This usual case needs no substitution for each
    run."""
    offsets = [first]
    for size, stride in moves:
        offsets += [start + stride * step for step in range(1, size) for start in offsets]
    return [Run(offset, None) for offset in offsets]


def _direction(
    run: Sequence[int], strides: Sequence[Expr | None], slope: Sequence[Expr | None]
) -> int | None:
    """Returns how a predicate changes from each element of a run to the next: by 0, or by -1 so
    that it admits a prefix, or by 1 for a suffix. Anything else gives None."""
    fitting = (d for d in (0, -1, 1) if all(slope[n] == cast(Expr, strides[n]) * d for n in run))
    return next(fitting, None)


def plan_matrices(
    offset: Expr, layout: Layout, thread: Expr, word: int, transposed: bool
) -> Access | None:
    """Returns a plan for `vec.load_matrices` (PTX's ldmatrix), if each thread holds whole words and
    every four lanes hold 16 adjacent bytes. If it is `transposed`, every fourth lane holds the next
    16 bits instead."""
    digits, lanes = primes(layout.local), primes(layout.lane)
    inner = [n for n in range(len(digits)) if count(digits[: n + 1]) <= word]
    row, naming = [*(digits[n] for n in inner), *lanes[:2]], lanes[2:]
    if count(layout.lane) != 32 or count(row) != 4 * word or any(d.axis is None for d in digits):
        return None
    if transposed and word != 2:
        return None
    row, naming = (naming, row) if transposed else (row, naming)
    first = coordinates(layout.thread, thread)
    starts = [offset.substitute(_at(first, [digit], [Expr.of(1)])) for digit in digits]
    unmoved = offset.substitute(_at(first, [], []))  # a packing's digit leaves the address here
    others = [n for n in range(len(digits)) if n not in inner and starts[n] != unmoved]
    picked = [n for n in others if digits[n].size == 2][:2]
    others = [n for n in others if n not in picked]
    # Each lane names row lane mod 8 of matrix lane / 8.
    origin = coordinates((*naming, Digit(None, 4), *layout.warp), thread)
    matrix = coordinates([digits[n] for n in picked], thread // 8)
    origin = [a + b for a, b in zip(origin, matrix, strict=True)]
    variables = [Var("digit", n, Expr.of(digit.size)) for n, digit in enumerate(row)]
    runs: list[Run] = []
    for setting in itertools.product(*(range(digits[n].size) for n in reversed(others))):
        moved = [*row, *(digits[n] for n in reversed(others))]
        address = offset.substitute(_at(origin, moved, list(map(Expr.of, (*variables, *setting)))))
        start = address - total(Expr.of(var) * count(row[:n]) for n, var in enumerate(variables))
        if any(var in start.variables for var in variables) or start.divisor % (4 * word):
            return None
        runs.append(Run(start, None))
    return Access(runs, word << len(picked), _where(layout, digits, inner + picked + others))


def _at(origin: Sequence[Expr], digits: Sequence[Digit], values: Sequence[Expr]) -> dict[Var, Expr]:
    steps = list(zip(digits, values, strict=True))
    return {
        axis(a): total([origin[a], *(value * d.stride for d, value in steps if d.axis == a)])
        for a in (0, 1)
    }


def _longest_run(
    digits: Sequence[Digit],
    strides: Sequence[Expr | None],
    valid: Sequence[Expr | None],
    limit: int,
) -> list[int]:
    run: list[int] = []
    length = 1
    while (n := next((n for n in range(len(digits)) if strides[n] == length), None)) is not None:
        axes = {digits[member].axis for member in (*run, n)}
        # Along an axis that overhangs, the valid elements must be the run's first ones.
        overhangs = any(a is not None and valid[a] is not None for a in axes)
        if length * digits[n].size > limit or (
            overhangs and (len(axes) > 1 or digits[n].stride != length)
        ):
            break
        run.append(n)
        length *= digits[n].size
    return run


def _limit(
    start: dict[Var, Expr],
    valid: Sequence[Expr | None],
    along: int | None,
    length: int,
    stores: bool,
) -> list[Expr]:
    """Returns upper bounds on a run's count of valid elements. It may also clamp `start`, in
    place."""
    limits: list[Expr] = []
    for a, limit in enumerate(valid):
        position = start[axis(a)]
        if limit is None:
            continue
        if a == along:
            limits.append(limit - position)
        elif stores:
            limits.append((limit - position) * length)  # all of the run, or none of it
        elif position != 0:
            # Loading the last valid row again needs no branch.
            start[axis(a)] = minimum(position, limit - 1)
    return limits


def _where(layout: Layout, digits: Sequence[Digit], order: Sequence[int]) -> Array:
    number = np.arange(count(digits))
    values = [number // count(digits[:n]) % digit.size for n, digit in enumerate(digits)]
    position, weight = np.zeros_like(number), 1
    for n in order:
        position, weight = position + values[n] * weight, weight * digits[n].size
    return position.reshape(count(layout.register), count(layout.element))


def interleavings(access: Access) -> list[Array] | None:
    """Returns the intermediate arrangements of a transposing load, each in the form of
    `Access.where`, or None if the load is not one.

    Picking each register straight from the runs takes a shuffle for every run. Instead, each step
    here interleaves pairs of vectors, which trades one bit of the lane for one bit of the vector.
    """
    where, (_, lanes) = access.where, access.where.shape
    bits = [1 << n for n in range(where.size.bit_length() - 1)]
    wanted = [int(where[0, bit]) for bit in bits if bit < lanes]
    held = [bit for bit in bits if bit < access.length]
    if where.size != sum(bits) + 1 or len(np.unique(where)) < where.size or len(held) > len(wanted):
        return None
    kept = next((n for n, bit in enumerate(held) if bit != wanted[n]), len(held))
    if set(wanted[kept:]) & set(held) or not set(wanted) <= set(bits):
        return None

    def arranged(low: list[int]) -> Array:
        order = [*low, *wanted[len(low) :]]
        order += [bit for bit in bits if bit not in order]
        numbers = np.arange(where.size)
        return sum((numbers >> n & 1) * bit for n, bit in enumerate(order)).reshape(-1, lanes)  # pyright: ignore

    steps = [arranged(held)]
    for bit in reversed(wanted[kept : len(held)]):
        held = [*held[:kept], bit, *held[kept:-1]]
        steps.append(arranged(held))
    return steps
