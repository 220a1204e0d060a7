"""`cond`, `while_loop`, `fori_loop`, `scan` and `as_size`. Outside a trace they run in Python.

A branch or a body may write to tensors that it closes over. Those become further results of the
branch, or further state of the loop, which is then traced again.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import numpy as np

from qcc.frontend.builders import arithmetic, conform, control
from qcc.frontend.builders.control import Loop, Region
from qcc.frontend.builders.sizes import Weak, as_expr, dim
from qcc.frontend.graph import Node, at_user_line, solver
from qcc.frontend.trace import eager_control, trees
from qcc.frontend.trace.scalars import Scalar, Size, shown
from qcc.frontend.trace.state.effects import without_effects
from qcc.frontend.trace.storage import ACTIVATION, Activation, Storage, region_activation
from qcc.frontend.trace.tensor import Tensor, node, operand
from qcc.frontend.trace.weak_numbers import adopted, could_tell_spread, kind_of
from qcc.support.errors import Contradiction, Error, InvalidIndex, InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BOOL, I64, INTEGERS
from qcc.symbolic.expr import Expr

Function = Callable[..., Any]
Writes = dict[Storage, Node]
"""The last value that a region gives each storage from outside it."""


_DEFERRED = InvalidIndex, Contradiction
"""The errors in a side or a body that count only if it runs."""


def _check_functions(what: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise InvalidType(f"{what} takes functions, got {type(function).__name__}")


def _tracing(what: str, *functions: Function) -> AbstractContextManager[None]:
    """Encloses the traces of the functions of one branch or loop."""
    return without_effects(what, functions, cast(Activation, ACTIVATION.get()).function)


def _run(region: Region, function: Callable[[], Any], carried: Writes) -> tuple[Any, Writes]:
    """Traces a function in a region, and undoes its writes to what is outside."""
    with region.tracing(), region_activation(carried) as run:
        return function(), {storage: storage.value for storage in run.overwritten}


def _value(leaf: Any, what: str) -> arithmetic.Operand:
    if not isinstance(leaf, Tensor | Scalar | np.ndarray | np.generic | int | float):
        raise InvalidType(f"{what} must hold tensors and numbers, got {type(leaf).__name__}")
    if isinstance(leaf, Tensor) and leaf.node.location:
        raise InvalidType("this does not work on tiles; use tile.range and tile.when")
    return operand(leaf)


def _is_weak(value: arithmetic.Operand) -> bool:
    return not isinstance(value, Node)


def _shown(value: Node) -> str:
    return f"{value.dtype}{shapes.show(value.shape)}"


def _tensor(value: Node, is_weak: bool = False, is_scalar: bool = True) -> Tensor:
    made = Tensor(value)
    made.is_scalar, made.is_weak = is_scalar and not value.shape, is_weak
    return made


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) or (isinstance(leaf, Tensor) and not leaf.is_scalar)


def _truth(value: Any, what: str) -> Node:
    found = arithmetic.strong(_value(value, what))
    if found.shape:
        raise InvalidType(f"{what} must be one boolean, of shape (); got {_shown(found)}")
    return arithmetic.cast(found, BOOL)


@at_user_line()
def as_size(x: Any) -> Any:
    """Returns an integer scalar as a run-time size, for shapes, slices and counts of trips."""
    if isinstance(x, Size):
        solver().require(x.expr, f"a size cannot be negative, and one is {x}")
        return x
    return shown(control.as_size(node(x)))


@at_user_line()
def cond(predicate: Any, if_true: Function, if_false: Function, *operands: Any) -> Any:
    """Returns `if_true(*operands)` if the predicate holds, and otherwise `if_false(*operands)`.
    Only that one runs. The predicate is a boolean scalar, or a comparison of sizes."""
    if not isinstance(predicate, Tensor | Scalar):
        return eager_control.cond(predicate, if_true, if_false, *operands)
    _check_functions("cond", if_true, if_false)
    holds = _predicate(predicate)
    guards = holds, -holds - 1
    for guard, function in zip(guards, (if_true, if_false), strict=True):
        if solver().proves(guard):
            return eager_control.run_side(function, operands)
    sides = [_Side(*pair, operands) for pair in zip(guards, (if_true, if_false), strict=True)]
    return _joined(holds, sides)


def _joined(predicate: Expr, sides: Sequence["_Side"]) -> Any:
    """Returns what a branch gives, and carries out its writes."""
    working = [side for side in sides if side.failure is None]
    if not working:
        raise cast(Error, sides[0].failure)
    model, problem = working[0].returned, "the two sides of cond must give the same structure"
    rows = [trees.leaves_like(model, side.returned, problem) for side in working]
    columns = list(zip(*rows, strict=True))
    for column in columns:
        for side, value in zip(working, _agreed([leaf.value for leaf in column]), strict=True):
            side.region.results.append(value)
    storages = list(dict.fromkeys(storage for side in working for storage in side.writes))
    for side in working:
        side.region.results += (side.writes.get(storage, storage.value) for storage in storages)
    for side in (side for side in sides if side.failure):
        side.region.fail(str(side.failure), working[0].region.results)
    results = control.branch(predicate, *(side.region for side in sides))
    for storage, value in zip(storages, results[len(columns) :], strict=True):
        storage.write(value)
    tensors = (
        _tensor(result, all(_is_weak(leaf.value) for leaf in column), column[0].is_scalar)
        for result, column in zip(results, columns, strict=False)
    )
    return trees.rebuilt(model, tensors)


class _Leaf:
    """A value that a branch gives. It is read before the branch's writes are undone."""

    def __init__(self, given: Any):
        self.value, self.is_scalar = _value(given, "a branch's result"), not _is_array(given)


class _Side:
    def __init__(self, guard: Expr, function: Function, operands: Sequence[Any]):
        def run() -> Any:
            returned = function(*trees.with_new_containers(operands))
            return trees.rebuilt(returned, map(_Leaf, trees.leaves(returned)))

        self.region, self.failure = Region(guard), None
        try:
            with _tracing("cond", function):
                self.returned, self.writes = _run(self.region, run, {})
        except _DEFERRED as error:
            self.failure = error


def _predicate(value: Tensor | Scalar) -> Expr:
    if isinstance(value, Size):
        return solver().absolute(value.expr) - 1
    if isinstance(value, Scalar) and value.is_bool and value.exact:
        return control.is_true(value.exact.top)
    return control.as_size(_truth(value, "cond's predicate"), "a predicate") - 1


def _agreed(values: Sequence[arithmetic.Operand]) -> list[Node]:
    """Returns the sides' values for one result, in one type. A Python number takes the other's."""
    typed = [value for value in values if isinstance(value, Node)]
    nodes = list(map(arithmetic.strong, values))
    model = typed[0] if typed else max(nodes, key=lambda value: kind_of(value.dtype))
    nodes = [adopted(value, model) for value in values]
    if not all(_may_match(model, value) for value in nodes):
        types = " and ".join(map(_shown, nodes))
        raise InvalidType(f"the two sides of cond must give one dtype and shape, got {types}")
    return nodes


def _may_match(first: Node, second: Node) -> bool:
    """Whether two values have one type, but for what their run-time sizes may be."""
    if (first.dtype, len(first.shape)) != (second.dtype, len(second.shape)):
        return False
    pairs = zip(first.shape, second.shape, strict=True)
    return all(a == b or a.variables or b.variables for a, b in pairs)


class _State:
    """What a loop carries: its user's state, and the tensors outside that its body writes."""

    def __init__(self, what: str, state: Any):
        self._what, self._model, self._leaves = what, state, trees.leaves(state)
        self._initial = [_value(leaf, f"{what}'s state") for leaf in self._leaves]
        self._storages: list[Storage] = []
        self._spread: list[int] = []
        """The positions of the numbers that have become tensors with axes."""

    def _as_user_sees(self, values: Sequence[Node]) -> Any:
        kinds = zip(values, self._initial, self._leaves, strict=False)
        tensors = (_tensor(v, _is_weak(first), not _is_array(leaf)) for v, first, leaf in kinds)
        return trees.rebuilt(self._model, tensors)

    def before(self) -> Any:
        return self._as_user_sees(list(map(arithmetic.strong, self._initial)))

    def trace(self, new_loop: Callable[[], Loop], body: Function) -> tuple[Loop, Any]:
        """Traces `body(loop, state) -> (state, extra)`, until that changes nothing about what is
        carried. Returns the loop, and the extra."""
        while True:
            loop = new_loop()
            own = [loop.carried(arithmetic.strong(value)) for value in self._initial]
            outer = {storage: loop.carried(storage.value) for storage in self._storages}
            (following, extra), writes = _run(loop, partial(self._trip, body, loop, own), outer)
            unforeseen = [storage for storage in writes if storage not in outer]
            self._storages += unforeseen
            if not (self._promote(following) or unforeseen):
                break
        with loop.tracing():
            loop.results += map(self._conformed, own, following)
        loop.results += (writes[storage] for storage in outer)
        given = [*loop.results, *(leaf for leaf in trees.leaves(extra) if isinstance(leaf, Node))]
        for number in self._spread:
            if could_tell_spread(own[number], given, loop.results[number]):
                raise InvalidType(
                    f"{self._what}'s body turns a number in its state into {_shown(own[number])}, "
                    "and does more with it than arithmetic; start from a tensor of that type"
                )
        return loop, extra

    def _trip(
        self, body: Function, loop: Loop, carried: Sequence[Node]
    ) -> tuple[list[arithmetic.Operand], Any]:
        state, extra = body(loop, self._as_user_sees(carried))
        return [_value(leaf, f"{self._what}'s state") for leaf in self.leaves_of(state)], extra

    def leaves_of(self, state: Any) -> list[Any]:
        problem = f"{self._what}'s body must give the state's structure"
        return trees.leaves_like(self._model, state, problem)

    def _promote(self, following: Sequence[arithmetic.Operand]) -> bool:
        """Gives each Python number in the state the type that a trip gives it."""
        before = list(self._initial)
        for number, (first, later) in enumerate(zip(before, following, strict=True)):
            start, model = arithmetic.strong(first), arithmetic.strong(later)
            if not _is_weak(first) or not all(map(solver().is_in_scope, model.shape)):
                continue
            converted = adopted(first, model)
            if not _is_weak(later) and converted.dtype == model.dtype:
                self._initial[number] = converted
                if model.shape:
                    self._spread.append(number)
            elif converted.dtype != start.dtype:
                self._initial[number] = Weak(converted)
        return any(old is not new for old, new in zip(before, self._initial, strict=True))

    def _conformed(self, carried: Node, value: arithmetic.Operand) -> Node:
        found = adopted(value, carried)
        why = (
            f"{self._what}'s body must keep the state's dtypes and shapes, and turns "
            f"{_shown(carried)} into {_shown(found)}"
        )
        if not _may_match(carried, found):
            raise InvalidType(why)
        return conform.to_shape(found, carried.shape, why)

    def after(self, results: Sequence[Node]) -> Any:
        for storage, value in zip(self._storages, results[len(self._initial) :], strict=False):
            storage.write(value)
        return self._as_user_sees(results)

    @property
    def count(self) -> int:
        return len(self._initial) + len(self._storages)


@at_user_line()
def while_loop(condition: Function, body: Function, state: Any) -> Any:
    """Sets `state = body(state)` for as long as `condition(state)` is true, and returns it."""
    _check_functions("while_loop", condition, body)
    if ACTIVATION.get() is None:
        return eager_control.while_loop(condition, body, state)
    carried = _State("while_loop", state)

    def test(state: Any) -> Node:
        return _truth(condition(state), "while_loop's condition")

    with _tracing("while_loop", condition):
        first = test(carried.before())  # only once, since a condition may write

    def new_loop() -> Loop:
        loop = Loop(None, has_flag=True)
        loop.carried(first)
        return loop

    def trip(_: Loop, state: Any) -> tuple[Any, Node]:
        state = body(state)
        carried.leaves_of(state)  # refuses another structure, before the condition trips over it
        return state, test(state)

    try:
        with _tracing("while_loop", condition, body):
            loop, goes_on = carried.trace(new_loop, trip)
    except _DEFERRED as error:
        control.require_no_trips(control.as_size(first, "a condition"), error)
        return carried.before()
    loop.results.insert(0, goes_on)
    return carried.after(loop.finish()[1:])


@at_user_line()
def fori_loop(lower: Any, upper: Any, body: Function, state: Any) -> Any:
    """Sets `state = body(i, state)` for each i in `range(lower, upper)`, and returns it."""
    _check_functions("fori_loop", body)
    if ACTIVATION.get() is None:
        return eager_control.fori_loop(lower, upper, body, state)
    start, stop = _bound(lower), _bound(upper)
    if isinstance(start, Expr) and isinstance(stop, Expr):
        trips = stop - start
    else:
        first, end = (dim(b) if isinstance(b, Expr) else b for b in (start, stop))
        count = arithmetic.call(np.subtract, arithmetic.call(np.maximum, first, end), first)
        trips = control.as_size(count, "a loop's count of trips")
    carried = _State("fori_loop", state)
    if solver().proves(-trips):
        return carried.before()

    def trip(loop: Loop, state: Any) -> tuple[Any, None]:
        if isinstance(start, Expr):
            return body(shown(start + loop.index), state), None
        index = arithmetic.apply("add", start, dim(loop.index))
        return body(_tensor(index, is_weak=True), state), None

    try:
        with _tracing("fori_loop", body):
            loop, _ = carried.trace(partial(Loop, trips), trip)
    except _DEFERRED as error:
        control.require_no_trips(trips, error)
        return carried.before()
    return carried.after(loop.finish())


def _bound(value: Any) -> Expr | Node:
    if isinstance(value, Size) or not isinstance(value, Tensor | Scalar):
        return as_expr(value, "each of fori_loop's bounds")
    found = node(value)
    if found.shape or found.dtype not in INTEGERS:
        raise InvalidType(f"each of fori_loop's bounds must be one integer, got {_shown(found)}")
    return arithmetic.cast(found, I64)


@at_user_line()
def scan(
    body: Function, state: Any, xs: Any = None, *, length: Any = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Sets `state, y = body(state, x)` for each x along the first axis of `xs`. Returns the last
    state, and the ys, stacked in the order of `xs`."""
    _check_functions("scan", body)
    if ACTIVATION.get() is None:
        return eager_control.scan(body, state, xs, length, reverse)
    inputs = [arithmetic.strong(_value(leaf, "scan's xs")) for leaf in trees.leaves(xs)]
    trips = _length(inputs, length)
    carried = _State("scan", state)

    def position(index: Expr) -> Expr:
        return trips - 1 - index if reverse else index

    def trip(loop: Loop, state: Any) -> tuple[Any, tuple[Any, list[Node]]]:
        rows = (_tensor(loop.row(stacked, position(loop.index))) for stacked in inputs)
        state, ys = eager_control.pair(body(state, trees.rebuilt(xs, rows)))
        return state, (ys, [arithmetic.strong(_value(y, "scan's ys")) for y in trees.leaves(ys)])

    with _tracing("scan", body):
        loop, (ys, rows) = carried.trace(partial(Loop, trips), trip)
    for row in rows:
        loop.stack(row, position(loop.index))
    results = loop.finish()
    stacked = map(Tensor, results[carried.count :])
    return carried.after(results[: carried.count]), trees.rebuilt(ys, stacked)


def _length(inputs: Sequence[Node], length: Any) -> Expr:
    if any(not value.shape for value in inputs):
        raise InvalidValue("each of scan's xs needs an axis to go along")
    sizes = [value.shape[0] for value in inputs]
    if length is not None:
        sizes.insert(0, as_expr(as_size(length), "scan's length"))
    if not sizes:
        raise InvalidValue("scan needs xs, or a length")
    why = f"scan's xs and its length must agree, and are {', '.join(map(str, sizes))} long"
    if any(conform.equated(sizes[0], size, why) != sizes[0] for size in sizes):
        raise InvalidValue(why)
    return solver().simplify(sizes[0])
