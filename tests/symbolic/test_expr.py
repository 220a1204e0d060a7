"""Index expressions simplify as they are built. They must still mean what was written."""

import itertools
import operator

import pytest

from qcc.symbolic.expr import Expr, Var, at_most, axis, maximum, minimum, size
from qcc.symbolic.indexing import flatten, telescoped, unflatten
from qcc.symbolic.shapes import Slice
from qcc.symbolic.solver import magnitude

M = size("m")
VARIABLES = [M, Expr.of(Var("loop", "i", M)), Expr.of(Var("loop", "c", Expr.of(4)))]
POINTS = [{"m": m, "i": i, "c": c} for m in (1, 2, 5, 12, 33) for i in range(m) for c in range(4)]


def values(expr):
    return [expr.evaluate(lambda var, point=point: point[var.key]) for point in POINTS]


def random_expr(random, depth):
    """An expression, and its values as plain integer arithmetic gives them."""
    if depth == 0:
        leaf = [*VARIABLES, *map(Expr.of, (1, 2, 3, 4, 8, 12))][random.integers(9)]
        return leaf, values(leaf)
    (a, left), (b, right) = (random_expr(random, random.integers(depth)) for _ in "ab")
    ops = [(op, op) for op in (operator.add, operator.add, operator.sub, operator.mul)]
    ops += [(minimum, min), (maximum, max)]
    if min(left) >= 0 and min(right) > 0:
        ops += [(op, op) for op in (operator.floordiv, operator.mod) * 2 + (operator.xor,)]
    symbolic, plain = ops[random.integers(len(ops))]
    return symbolic(a, b), list(map(plain, left, right))


def test_simplification_and_proofs_are_sound(seed, random):
    for _ in range(150):
        (a, left), (b, right) = random_expr(random, 5), random_expr(random, 3)
        assert values(a) == left, a
        assert not at_most(a, b) or all(map(operator.le, left, right)), (a, b)
        assert a.divisor == 0 or not any(value % a.divisor for value in left), a


def test_telescoping_and_magnitudes_are_sound(seed, random):
    for _ in range(150):
        a, expected = random_expr(random, 5)
        assert values(telescoped(a)) == expected, a
        parts = [a, *(side for call in a.calls() for side in (call.left, call.right))]
        for part in parts:
            assert all(map(operator.le, map(abs, values(part)), values(magnitude(a)))), (a, part)


def test_the_lengths_of_a_partition_add_up():
    k = size("k")
    assert telescoped((M + 2) // 3 + (M + 1) // 3 + M // 3) == M
    assert telescoped(minimum(M, k) + maximum(M - k, 0)) == M
    assert telescoped((M + 2) // 3 + M // 3) == (M + 2) // 3 + M // 3


def test_a_division_leaves_small_terms_linear():
    j, c = Expr.of(axis(0)), VARIABLES[2]
    assert (4 * j + c) // 16 == j // 4
    assert (4 * j + c) % 16 == 4 * (j % 4) + c


def test_flatten_undoes_unflatten():
    position, shape = Expr.of(axis(0)), [size("b"), M, Expr.of(3), Expr.of(8)]
    assert flatten(unflatten(position, shape), shape) == position


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_of_a_run_time_size(step):
    ends = [None, -5, -1, 0, 2, 6]
    for start, stop, m in itertools.product(ends, ends, range(8)):
        first, length = (e.at({"m": m}) for e in Slice(start, stop, step).resolve(M))
        assert [first + n * step for n in range(length)] == list(range(m))[start:stop:step]


def test_an_index_divides_by_a_sum_of_sizes():
    length = size("past") + size("new")
    head, column = Expr.of(Var("value", 0, Expr.of(8))), Expr.of(Var("value", 1, length))
    index = (size("batch") * 8 + head) * length + column
    assert (index % length, index // (8 * length)) == (column, size("batch"))
    assert index // length % 8 == head
