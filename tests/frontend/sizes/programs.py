"""Random programs over run-time sizes, as data, so that each can be run by several front ends.

An integer expression is a number, ("size", tensor, axis), or an operator and its operands. A step
makes one more tensor from earlier ones. The first two tensors are the inputs.
"""

import operator

import numpy as np

from tests.support.graphs import pick

SHAPES = ("n",), ("m", "n")
SIZES = [(0, 0), (0, 3), (1, 0), (1, 1), (2, 1), (3, 2), (4, 4), (6, 3), (7, 1), (20, 5)]
"""Pairs of n and m."""
TABLE = np.arange(100, 109)


def inputs(n, m):
    return np.arange(1, n + 1) * 3, np.arange(m * n).reshape(m, n) * 7 - 5


def expression(random, ranks, depth=2):
    if depth == 0 or random.random() < 0.25:
        tensor = int(random.integers(len(ranks)))
        is_size = random.random() < 0.7
        return (
            ("size", tensor, int(random.integers(ranks[tensor])))
            if is_size
            else int(random.integers(-4, 6))
        )
    kind = pick(random, ["+", "-", "-", "*", "//", "%", "min", "max", "neg", "abs"])
    left, right = (expression(random, ranks, depth - 1) for _ in range(2))
    if kind in ("//", "%") and random.random() < 0.7:
        right = pick(random, [2, 3, -2])
    return (kind, left) if kind in ("neg", "abs") else (kind, left, right)


def program(random, length):
    steps, ranks = [], [1, 2]
    for _ in range(length):
        source = int(random.integers(len(ranks)))
        rank, axis = ranks[source], int(random.integers(ranks[source]))

        def integer(depth=1):
            return expression(random, ranks, depth)

        def bounds():
            ends = (None if random.random() < 0.3 else integer() for _ in range(2))
            return *ends, pick(random, [1, 1, 2, -1, -2, 3, integer(0)])

        kind = pick(
            random,
            ["slice"] * 3
            + ["table", "range", "value", "pairs", "halves", "join", "add", "index", "full"],
        )
        if kind in ("slice", "table"):
            step, rank = (kind, source, axis, *bounds()), rank if kind == "slice" else 1
        elif kind == "range":
            step, rank = (kind, integer(), integer(), pick(random, [1, 2, -1, -3, integer(0)])), 1
        elif kind in ("join", "add"):
            step = kind, source, pick(random, [n for n, r in enumerate(ranks) if r == rank]), axis
        elif kind in ("pairs", "full"):
            step, rank = (kind, source, integer(), integer(2)), 2 if kind == "pairs" else 1
        else:
            step = kind, source, axis, integer(2 if kind == "value" else 1)
        steps.append(step)
        ranks.append(rank)
    return steps


_OPERATORS = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv,
    "%": operator.mod, "neg": operator.neg, "abs": abs,
}  # fmt: skip


def run(steps, xp, *given):
    """In NumPy, where a size of 1 is not allowed to broadcast, or traced, where `xp` is qcc."""
    tensors, traced = list(given), xp is not np
    extremes = {"min": xp.minimum, "max": xp.maximum} if traced else {"min": min, "max": max}

    def value(item):
        if item is None or isinstance(item, int):
            return item
        if item[0] == "size":
            return tensors[item[1]].shape[item[2]]
        operands = list(map(value, item[1:]))
        result = (_OPERATORS | extremes)[item[0]](*operands)
        return int(result) if all(type(v) is int for v in operands) else result

    def along(axis, item):
        return *[slice(None)] * axis, item

    def added(a, b):
        if not traced and a.shape != b.shape:
            raise Broadcast() if np.broadcast_shapes(a.shape, b.shape) else ValueError()
        return a + b

    for kind, first, *rest in steps:
        if kind == "range":
            range(*map(value, (first, *rest))) if not traced else None  # it refuses a step of 0
            tensors.append(xp.arange(*map(value, (first, *rest))))
            continue
        x = tensors[first]
        if kind == "slice":
            result = x[along(rest[0], slice(*map(value, rest[1:])))]
        elif kind == "table":
            result = xp.asarray(TABLE)[slice(*map(value, rest[1:]))]
        elif kind == "value":
            result = x + value(rest[1])
        elif kind == "index":
            result = np.expand_dims(x[along(rest[0], value(rest[1]))], rest[0])
        elif kind == "pairs":
            result = x.reshape(-1, 2)
        elif kind == "halves":
            result = added(
                x[along(rest[0], slice(0, None, 2))], x[along(rest[0], slice(1, None, 2))]
            )
        elif kind == "full":
            result = xp.full(value(rest[0]), value(rest[1]), "int64")
        elif kind == "join":
            result = np.concatenate([x, tensors[rest[0]]], rest[1])
        else:
            result = added(x, tensors[rest[0]])
        tensors.append(result)
    return tuple(tensors[len(given) :])


class Broadcast(Exception):
    """NumPy would broadcast a size of 1, which a program may do or refuse."""
