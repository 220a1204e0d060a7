"""`tile.range`: a Python loop that becomes one loop in the kernel.

Its body is traced twice, and the two traces must match. Where the first used a value from before
the loop and the second used one that the first made, the loop carries that value. Any other
difference, in the traces or in the variables that they leave, means that the iterations are not
alike, and is refused.
"""

import builtins
import dis
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from inspect import CO_GENERATOR
from typing import Any

from qcc.frontend.graph import Node, at_user_line, loop_variable
from qcc.frontend.origins import user_line
from qcc.frontend.tile import checks, indices
from qcc.frontend.tile.trace import Scope, Trace
from qcc.frontend.tile.variables import Snapshot, changes, snapshot
from qcc.support.errors import InvalidTile, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BOOL
from qcc.symbolic.expr import Expr, at_most, maximum

_ADVICE = "compute it from the loop's variable, or unroll the loop with Python's own range"
_NESTED = ("body", "carried", "following")


@at_user_line()
def range(start: Any, stop: Any = None, step: Any = 1) -> Iterable[Any]:
    """Loops like Python's `range`, but takes run-time bounds. The body is compiled once."""
    trace, given = Trace.current("range"), (0, start, step) if stop is None else (start, stop, step)
    first, end, stride = (indices.checked(value, "a bound of tile.range", trace) for value in given)
    sign = 1 if at_most(0, stride) else -1
    if stride == 0 or not at_most(0, stride * sign):
        raise InvalidValue(
            f"the step of tile.range must be surely positive or negative, got {step}"
        )
    count = maximum((end - first + stride) * sign - 1, 0) // (stride * sign)
    return _Range(trace, count, first, stride, given)


@dataclass(frozen=True)
class _Range:
    trace: Trace
    count: Expr
    first: Expr
    stride: Expr
    given: tuple[Any, ...]

    def __iter__(self) -> Iterator[Any]:
        """Refuses any consumer but a `for`, which would take the two traced steps for all."""
        frame = sys._getframe(1)  # pyright: ignore[reportPrivateUsage]
        code = frame.f_code
        if dis.opname[code.co_code[frame.f_lasti]] != "GET_ITER" or code.co_flags & CO_GENERATOR:
            with at_user_line():
                raise InvalidTile(
                    "tile.range must stand directly in a `for`, outside any generator; it cannot "
                    "go through zip, list, enumerate or the like"
                )
        if self.count.constant in (0, 1):
            return iter([self.given[0]] * self.count.at({}))
        return _loop(
            self.trace, self.count, self.first, self.stride, indices.scopes_of(*self.given)
        )


def _loop(
    trace: Trace, count: Expr, first: Expr, stride: Expr, outer: frozenset[Scope]
) -> Iterator[Any]:
    frame, depth, line = sys._getframe(1), len(trace.scopes), user_line()  # pyright: ignore[reportPrivateUsage]
    scope, states, bodies = Scope(count), [snapshot(frame)], list[list[Node]]()
    index = indices.Index(first + Expr.of(loop_variable(depth, count)) * stride, outer | {scope})
    trace.scopes.append(scope)
    try:
        for _ in builtins.range(2):
            scope.nodes = []
            yield index
            bodies.append(scope.nodes)
            states.append(snapshot(frame))
    except GeneratorExit:
        trace.abandoned = line
        raise
    with at_user_line():
        trace.check_loops()
        if trace.scopes.pop() is not scope:
            raise InvalidTile("tile.range loops must nest; they cannot advance side by side")
        _emit_loop(trace, count, _IterationPair(*bodies), states)


class _IterationPair:
    """Pairs the nodes of two iterations, and makes the second the loop's body."""

    def __init__(self, first: list[Node], second: list[Node]):
        self.body, self.of = second, dict[Node, Node]()
        self.carried: dict[tuple[Node, Node], Node] = {}
        """The loop-carried values, keyed by initial value and value after the first iteration."""
        self._pair(first, second)

    def _pair(self, first: Sequence[Node], second: Sequence[Node]) -> None:
        for a, b in zip(first, second, strict=False):
            if not _are_alike(a, b):
                raise _differs(b)
            self.of[a] = b
            for name in _NESTED[:2]:
                self._pair(a.fields.get(name, ()), b.fields.get(name, ()))
        if len(first) != len(second):
            raise _differs(max(first, second, key=len)[-1])

    def carry(self) -> None:
        for a, b in self.of.items():
            pairs = zip(a.operands, b.operands, strict=True)
            b.operands = tuple(self._operand(first, second, b) for first, second in pairs)

    def _operand(self, first: Node, second: Node, user: Node) -> Node:
        if self.of.get(first, first) is second or _is_same_constant(first, second):
            return second
        fits = first.dtype == second.dtype and first.shape in (second.shape, ())
        if first in self.of or second not in self.of or not fits:
            raise _differs(user)
        if (first, second) not in self.carried:
            node = Node("carried", (), second.dtype, second.shape, location=second.location)
            self.carried[first, second] = node
        return self.carried[first, second]


def _are_alike(a: Node, b: Node) -> bool:
    def form(node: Node) -> tuple[Any, ...]:
        fields = {k: v for k, v in node.fields.items() if k not in (*_NESTED, "array")}
        return node.op, node.dtype, node.shape, len(node.operands), fields

    return form(a) == form(b)


def _is_same_constant(a: Node, b: Node) -> bool:
    if a.location or b.location or a.op == "input" or not _are_alike(a, b):
        return a is b
    if a.array is not None and b.array is not None:
        return a.array.tobytes() == b.array.tobytes()
    return all(map(_is_same_constant, a.operands, b.operands))


def _differs(node: Node) -> InvalidTile:
    where = "at {}:{} ".format(*node.line) if node.line else ""
    return InvalidTile(
        "the iterations of this tile.range loop differ: "
        f"the {node.op.removeprefix('tile.')} {where}"
        f"({node.dtype}{shapes.show(node.shape)}) is not the same in the first two. A tile that "
        f"is carried must keep its shape and dtype. For a Python value that changes, {_ADVICE}"
    )


def _emit_loop(
    trace: Trace, count: Expr, iterations: _IterationPair, states: list[Snapshot]
) -> None:
    _check_variables(iterations, states[1], states[2])
    iterations.carry()
    starts = [start for start, _ in iterations.carried]
    following = [iterations.of[made] for _, made in iterations.carried]
    live_out = set(following) & trace.usable
    made = {*iterations.of, *iterations.of.values()}
    if not at_most(1, count):
        ending = made - live_out
        changed = {
            name: (old, new)
            for name, (old, new) in changes(states[0], states[2], trace).items()
            if not isinstance(new, Node) or (new.location and new not in ending)
        }
        live_out -= _wrong_without_iterations(starts, following, changed)
    if indices.is_from_data(count):
        count = checks.checked_trip_count(count, iterations.body, trace)
    fields = {"count": count, "depth": len(trace.scopes), "body": iterations.body}
    fields |= {"carried": list(iterations.carried.values()), "following": following}
    Node("loop", tuple(starts), BOOL, (), fields, location="UB")
    trace.usable -= made - live_out


def _check_variables(iterations: _IterationPair, first: Snapshot, second: Snapshot) -> None:
    for name in dict.fromkeys([*first, *second]):
        a, b = first.get(name), second.get(name)
        # What the first iteration made is refused if it is ever used again.
        made = isinstance(b, Node) and (
            b in iterations.of or (a in iterations.of and iterations.of[a] is b)
        )
        if not made and a != b:
            raise InvalidTile(
                f"`{name}` changes from one iteration of this tile.range loop to the next, in a "
                f"way that the loop cannot carry; {_ADVICE}"
            )


def _wrong_without_iterations(
    starts: list[Node], following: list[Node], changed: dict[str, tuple[Any, Any]]
) -> set[Node]:
    """Returns the carried values that would be wrong if the loop ran zero times, when every
    variable must keep the value that it had before."""
    wrong = {node for node in following if following.count(node) > 1}
    for name, (old, new) in changed.items():
        if new not in following:
            raise InvalidTile(
                f"`{name}` is set inside this tile.range loop, which may not run at all; give the "
                "new value a name of its own"
            )
        start = starts[following.index(new)]
        if start is not old and (start.location or isinstance(old, Node)):
            wrong.add(new)
    return wrong
