"""Small programs with control flow, each with its inputs' specs and some calls."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np

from qcc import Size, Spec

RANDOM = np.random.default_rng(0)
W = RANDOM.normal(size=(8, 8)).astype(np.float32) / 3
Pair = namedtuple("Pair", "first second")
PROGRAMS = {}


@dataclass
class Program:
    function: object
    specs: tuple
    calls: list


def program(*specs, calls):
    def register(function):
        PROGRAMS[function.__name__] = Program(function, specs, calls)
        return function

    return register


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


ROWS, VECTOR, COUNT = Spec(("n", 8), "float32"), Spec("n", "float32"), Spec((), "int32")
SOME_ROWS = [(floats(n, 8),) for n in (5, 0, 1)]
SOME_VECTORS = [(floats(n),) for n in (37, 0, 1)]
MATRIX = floats(6, 6) + 20 * np.eye(6, dtype=np.float32)


@program(
    Spec((6, 6), "float32"),
    Spec(6, "float32"),
    calls=[(MATRIX, floats(6)), (MATRIX, np.zeros(6, "f"))],
)
def solve(q, a, b):
    def step(x):
        return x + (b - a @ x) / a.sum(1)

    return q.while_loop(lambda x: abs(b - a @ x).max() > 1e-6, step, b * 0)


@program(ROWS, calls=SOME_ROWS)
def recurrence(q, xs):
    def step(h, x):
        h = np.tanh(x @ W + h @ W.T)
        return h, h * 2

    return q.scan(step, np.zeros(8, np.float32), xs)


@program(ROWS, calls=SOME_ROWS)
def backward_sums(q, xs):
    return q.scan(lambda total, x: (total + x.sum(), total * x), np.float32(1), xs, reverse=True)


@program(Size("n"), calls=[(10,), (0,)])
def fibonacci(q, n):
    return q.scan(lambda s, _: ((s[1], s[0] + s[1]), s[0]), (np.int64(0), np.int64(1)), length=n)


@program(
    Spec(8, "float32"),
    Spec(8, "float32"),
    COUNT,
    calls=[(floats(8), floats(8), np.int32(n)) for n in (3, 0, -2)],
)
def swaps(q, a, b, count):
    def body(i, state):
        return {"pair": Pair(state["pair"].second, state["pair"].first[::-1] + i), "same": a}

    state = q.fori_loop(0, count, body, {"pair": Pair(a, b), "same": b})
    return state["pair"].first, state["pair"].second, state["same"]


@program(VECTOR, calls=SOME_VECTORS)
def two_states_from_one_value(q, x):
    y = x * 2
    return q.fori_loop(0, 3, lambda i, s: (s[0] + y, s[1] * s[0]), (y, y))


@program(
    VECTOR,
    COUNT,
    COUNT,
    calls=[(floats(9), np.int32(a), np.int32(b)) for a, b in ((2, 7), (-3, 1), (5, 2))],
)
def bounds_from_data(q, x, lower, upper):
    return q.fori_loop(lower, upper, lambda i, total: total + x[i] * i, np.float32(0))


@program(VECTOR, calls=SOME_VECTORS[:1])
def python_numbers_as_state(q, x):
    def body(state):
        count, total = state
        return count + 1, total + x[count] * count

    return q.while_loop(lambda state: state[0] < 5, body, (0, 0.0))


@program(ROWS, calls=SOME_ROWS)
def triangle(q, xs):
    def row(i, state):
        state[i] = q.fori_loop(0, i + 1, lambda j, total: total + xs[j], np.zeros(8, np.float32))
        return state

    return q.fori_loop(0, xs.shape[0], row, xs * 0)


@program(ROWS, calls=SOME_ROWS)
def prefixes(q, xs):
    return q.fori_loop(
        0, xs.shape[0], lambda i, s: s + np.tanh(xs[:i] @ W).sum(0), np.zeros(8, "f")
    )


@program(ROWS, calls=SOME_ROWS)
def writes_what_it_closes_over(q, xs):
    before, totals = xs.copy(), xs * 0

    def body(i, count):
        xs[i] += xs[i - 1]
        totals[i] = before[i] + count
        return count + np.float32(1)

    return q.fori_loop(1, xs.shape[0], body, np.float32(0)), totals


@program(COUNT, calls=[(np.int32(n),) for n in (6, 1)])
def collatz(q, n):
    def step(state):
        value = q.cond(state[0] % 2 == 0, lambda v: v // 2, lambda v: 3 * v + 1, state[0])
        return value, state[1] + 1

    return q.while_loop(lambda state: state[0] != 1, step, (n, np.int32(0)))[1]


@program(ROWS, Spec((), "bool"), calls=[(floats(3, 8), np.True_), (floats(3, 8), np.False_)])
def branches(q, xs, flag):
    def bump():
        xs[1:] += 1
        return xs @ W, 1

    y, number = q.cond(flag, bump, lambda: (xs, np.float32(2.5)))
    return y, number * np.float32(2)


@program(VECTOR, calls=[*SOME_VECTORS, (floats(4),)])
def branch_on_sizes(q, x):
    n = x.shape[0]
    return q.cond(n > 4, lambda: x[:4] * x[4], lambda: x + 1), q.cond(n == 0, x.sum, x.max)


@program(
    Spec(4, "float32"), Spec(2, "int32"), calls=[(floats(4), ints(1, 3)), (floats(4), ints(9, 0))]
)
def untaken_lookup(q, x, ids):
    return q.cond(ids[0] < 4, lambda: x[ids], lambda: x[:2]), q.cond(
        ids[1] > 5, lambda: x[7], x.sum
    )


@program(VECTOR, COUNT, calls=[(floats(9), np.int32(n)) for n in (4, 0, 20)])
def size_from_data(q, x, count):
    n = q.as_size(count)
    return x[:n] * 2, q.arange(n), x[n:].sum()


@program(ROWS, calls=SOME_ROWS)
def masks(q, xs):
    keep = xs[:, 0] > 0
    return xs[xs > 0.5], xs[keep] @ W + xs[keep], xs[:, xs.sum(0) > 0], *np.nonzero(xs < -1)


@program(VECTOR, calls=SOME_VECTORS)
def assigns_through_a_mask(q, x):
    x[x > 0] *= x[x > 0]
    return np.flatnonzero(x > 1)


@program(VECTOR, calls=[(floats(9),), (-abs(floats(9)),)])
def sides_of_different_sizes(q, x):
    return q.cond(x.sum() > -3, lambda: x[x > 0], lambda: x * 2) + 1


@program(ROWS, calls=SOME_ROWS)
def mask_in_a_loop(q, xs):
    return q.scan(lambda s, x: (s + np.exp(x[x > 0]).sum(), s), np.float32(0), xs)


@program(VECTOR, calls=[(np.array([2, np.nan, -0.0, 2, 0, np.nan, -7], "f"),), (floats(0),)])
def unique(q, x):
    return np.unique(x, return_index=True, return_inverse=True, return_counts=True)


@program(
    Spec((4, 2), "float32"),
    Spec(4, "int32"),
    calls=[(floats(4, 2), c) for c in (ints(0, 3, 0, 2), ints(0, 0, 0, 0))],
)
def repeats(q, x, counts):
    return np.repeat(x, counts, axis=0), np.repeat(x, counts[1])


@program(
    Spec((2, 8), "float32"),
    Spec((6, 8), "float32"),
    Size("past"),
    calls=[(floats(2, 8), floats(6, 8), 3)],
)
def layer_that_writes(q, x, cache, past):
    @q.layer
    def step(x, cache, w):
        cache[past : past + 2] = x @ w
        return x + cache[: past + 2].sum(0)

    return step(step(x, cache, W), cache, W * 2)


@program(
    Spec(("n", 8), "float32"),
    Spec((4, 8), "float32"),
    calls=[(floats(7, 8), floats(4, 8)), (floats(1, 8), floats(4, 8))],
)
def layer_that_loops_and_branches(q, x, state):
    @q.layer
    def step(x, state, w):
        y, n = x @ w, x.shape[0]

        def add_chunk(i, total):
            rows = y[3 * i : np.minimum(3 * i + 3, n)]
            state[i % 4] += np.tanh(rows).sum(0)
            return q.cond(i % 2 == 0, lambda: total + state[0], lambda: total * 0.5)

        return y + q.fori_loop(0, (n + 2) // 3, add_chunk, y[0])

    return step(step(x, state, W), state, W * 2)


@program(Spec((3, 8), "float32"), Spec(3, "int32"), calls=[(floats(3, 8), ints(2, -1, 0))])
def layer_that_loops_and_looks_up(q, x, ids):
    step = q.layer(lambda x, ids: q.fori_loop(0, 2, lambda i, x: np.tanh(x[ids]), x))
    return step(step(x, ids), ids)


@program(Spec((3, 8), "float32"), Spec(3, "int32"), calls=[(floats(3, 8), ints(2, -1, 0))])
def layer_that_looks_up_in_a_loop(q, x, ids):
    step = q.layer(lambda x, ids, w: np.tanh(x[ids] @ w))
    return q.fori_loop(0, 2, lambda i, x: step(x, ids, W), step(x, ids, W.T.copy()))


@program(Spec(4, "float32"), calls=[(floats(4),)])
def condition_that_writes(q, x):
    def goes_on(count):
        x[0] += 1
        return count < 3

    return q.while_loop(goes_on, lambda count: count + 1, np.int32(0))


@program(Spec(4, "float32"), calls=[(floats(4),)])
def results_of_known_branches_are_copies(q, x):
    y = q.cond(x.shape[0] > 2, lambda: x, lambda: -x)
    y += 1
    return y
