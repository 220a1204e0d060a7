"""Control flow on plain arrays, as Python runs it, so that a function also works untraced."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np

from qcc.frontend.builders.sizes import as_integer
from qcc.frontend.trace import trees
from qcc.support.errors import InvalidType, InvalidValue

Function = Callable[..., Any]


def _is_true(value: Any, what: str) -> bool:
    if np.ndim(value) or np.asarray(value).dtype.kind in "OSU":
        raise InvalidType(f"{what} must be one boolean, of shape (); got {value!r:.60}")
    return bool(value)


def copied(value: Any) -> Any:
    """States and results are values, as they are in a program: a write to one reaches no other."""
    return trees.rebuilt(value, map(copy, trees.leaves(value)))


def pair(returned: Any) -> tuple[Any, Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise InvalidType("scan's body must return a pair: the state, and what to stack, or None")
    return returned[0], returned[1]


def run_side(function: Function, operands: Sequence[Any]) -> Any:
    """As in JAX, a side may change its operands' containers, and nothing else sees that."""
    return copied(function(*trees.with_new_containers(operands)))


def cond(predicate: Any, if_true: Function, if_false: Function, *operands: Any) -> Any:
    return run_side(if_true if _is_true(predicate, "cond's predicate") else if_false, operands)


def while_loop(condition: Function, body: Function, state: Any) -> Any:
    state = copied(state)
    while _is_true(condition(state), "while_loop's condition"):
        state = copied(body(state))
    return state


def fori_loop(lower: Any, upper: Any, body: Function, state: Any) -> Any:
    state = copied(state)
    for index in range(*(as_integer(b, "each of fori_loop's bounds") for b in (lower, upper))):
        state = copied(body(index, state))
    return state


def scan(body: Function, state: Any, xs: Any, length: Any, reverse: bool) -> tuple[Any, Any]:
    inputs = [np.array(x) for x in trees.leaves(xs)]  # copies, since the body may write to xs
    lengths = {array.shape[:1] for array in inputs}
    lengths |= set() if length is None else {(as_integer(length, "scan's length"),)}
    if len(lengths) != 1 or not min(lengths) >= (0,):
        raise InvalidValue("scan needs xs, or a length, and they must agree along the first axis")
    (count,), state, rows = lengths.pop(), copied(state), list[Any]()
    for position in reversed(range(count)) if reverse else range(count):
        state, y = pair(body(state, trees.rebuilt(xs, (x[position] for x in inputs))))
        state = copied(state)
        rows.append(copied(y))
    if not count:  # only the body can say what it would have given
        zeros = (np.zeros(x.shape[1:], x.dtype) for x in inputs)
        with np.errstate(all="ignore"):
            rows.append(pair(body(copied(state), trees.rebuilt(xs, zeros)))[1])
    columns = zip(*map(trees.leaves, reversed(rows) if reverse else rows), strict=True)
    return state, trees.rebuilt(rows[0], (np.stack(column)[:count] for column in columns))
