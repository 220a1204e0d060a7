"""Control flow as JAX's manual defines it, in plain Python. A test's function takes this module or
`qcc` as its first argument."""

from copy import deepcopy

import numpy as np
from numpy import arange, asarray, zeros  # noqa: F401


def _copied(value):
    """Unlike `deepcopy`, it parts the arrays that a tuple holds twice."""
    return tuple(map(_copied, value)) if type(value) is tuple else deepcopy(value)


def as_size(x):
    assert x >= 0
    return int(x)


def cond(predicate, if_true, if_false, *operands):
    return _copied(if_true(*operands) if predicate else if_false(*operands))


def while_loop(condition, body, state):
    state = _copied(state)
    while condition(state):
        state = _copied(body(state))
    return state


def fori_loop(lower, upper, body, state):
    state = _copied(state)
    for index in range(lower, upper):
        state = _copied(body(index, state))
    return state


def scan(body, state, xs=None, *, length=None, reverse=False):
    """For one array of xs, and one of ys, or none."""
    order = range(len(xs) if length is None else length)[:: -1 if reverse else 1]
    ys = {}
    for index in order:
        state, ys[index] = _copied(body(_copied(state), None if xs is None else xs[index].copy()))
    if not ys:
        y = body(_copied(state), None if xs is None else np.ones(xs.shape[1:], xs.dtype))[1]
        return state, None if y is None else np.zeros((0, *np.shape(y)), np.asarray(y).dtype)
    return state, None if ys[0] is None else np.stack([ys[index] for index in sorted(ys)])


def layer(function):
    return function


def assert_same(actual, expected, tolerance=1e-5):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, tuple | list):
        actual = [actual] if len(expected) == 1 and isinstance(actual, np.ndarray) else actual
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    elif expected is None:
        assert actual is None
    else:
        expected = np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        bound = tolerance if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual, expected, bound, bound)
