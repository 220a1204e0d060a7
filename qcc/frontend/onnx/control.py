"""`If`, `Loop` and `Scan`, as branches and loops."""

from collections.abc import Callable, Sequence
from typing import cast as as_type

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import conform, control, layers, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast
from qcc.frontend.builders.control import Loop, Region
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node, constant, solver
from qcc.frontend.onnx.choices import chosen
from qcc.frontend.onnx.operation import Operation, Results
from qcc.frontend.onnx.values import Sizes, Value, as_node, settled, sizes_of
from qcc.runtime.signature import IF_FIXED
from qcc.support.errors import Contradiction, Error, InvalidIndex, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BOOL, I64
from qcc.symbolic.expr import ONE, ZERO, Expr, product
from qcc.symbolic.shapes import MAX_ELEMENTS

Run = Callable[[str, Sequence[Value]], list[Value]]
"""Translates the graph in one of the node's attributes, on these inputs."""

_SIDES = "then_branch", "else_branch"
_USUAL_SIZE = 2520
"""It is large, and divides by all numbers up to 10, so it passes the usual guards."""
_FIRST_CHUNK = 16


def _scalar(value: Value, what: str, dtype: np.dtype[np.generic]) -> Node:
    node = as_node(value)
    if node.dtype != dtype or product(node.shape) != 1:
        raise InvalidValue(f"{what} must be one {dtype}")
    return views.reshaped(node, [])


def _shown(node: Node) -> str:
    return f"{node.dtype}{shapes.show(node.shape)}"


def branch(op: Operation, run: Run) -> Results:
    condition = _scalar(op[0], "its condition", BOOL)
    if op.is_known(0):
        return tuple(run(_SIDES[not op.known(0).item()], []))
    if isinstance(value := op.values[0], Sizes):
        predicate = control.is_true(solver().simplify(value.items.item()))
    else:
        predicate = control.as_size(condition, "a condition") - 1
    guards = predicate, -predicate - 1
    for guard, name in zip(guards, _SIDES, strict=True):
        if solver().proves(guard):
            return tuple(run(name, []))
    sides = [_Side(guard, name, run) for guard, name in zip(guards, _SIDES, strict=True)]
    working = [side for side in sides if side.failure is None]
    if not working:
        raise as_type(Error, sides[0].failure)
    problem = _disagreement(working) or next((str(s.failure) for s in sides if s.failure), None)
    if problem and isinstance(value, Sizes) and not solver().is_late(predicate):
        return _only_one_side(working, problem, run)
    if problem and working == sides:
        raise InvalidValue(problem)
    for side in (side for side in sides if side.failure):
        side.region.fail(solver().origin() + str(side.failure), working[0].region.results)
    results: list[Value] = [*control.branch(predicate, *(side.region for side in sides))]
    if not problem:
        taken = solver().less(-ONE, predicate)
        for number, pair in enumerate(zip(sides[0].values, sides[1].values, strict=True)):
            results[number] = _as_sizes(op, taken, pair) or results[number]
    return tuple(results)


class _Side:
    def __init__(self, guard: Expr, name: str, run: Run):
        self.guard, self.name, self.region = guard, name, Region(guard)
        self.failure: Error | None = None
        try:
            with self.region.tracing():
                self.values = run(name, [])
                self.region.results = list(map(as_node, self.values))
        except Error as error:  # which counts only if it is taken
            self.failure = error


def _disagreement(sides: Sequence[_Side]) -> str | None:
    if len({len(side.values) for side in sides}) > 1:
        return "its branches have different numbers of outputs"
    for nodes in zip(*(side.region.results for side in sides), strict=True):
        if len({(node.dtype, len(node.shape)) for node in nodes}) > 1:
            return f"its result would be {' and '.join(map(_shown, nodes))}"
    return None


def _only_one_side(sides: Sequence[_Side], problem: str, run: Run) -> Results:
    """Where both branches cannot be one program, each call must take that of the usual sizes."""
    guard = sides[0].guard
    usual = {str(var.key): _USUAL_SIZE for var in guard.variables}
    is_usual = guard.at(usual | solver().examples) >= 0
    side = sides[0] if is_usual else sides[-1]
    why = f"these sizes take its other branch ({problem}), which works {IF_FIXED}"
    solver().require(side.guard, why)
    return tuple(run(side.name, []))


def _as_sizes(op: Operation, taken: Expr, pair: Sequence[Value]) -> Value | None:
    """Returns a result as sizes, if both sides give those, so that shapes can follow from it."""
    found = [sizes_of(value, op.model.constants) for value in pair]
    if any(sizes is None for sizes in found) or len({as_node(v).shape for v in pair}) > 1:
        return None
    both = as_type(list[Sizes], found)
    known = all(solver().is_in_scope(size) for sizes in both for size in sizes.items.flat)
    return chosen([taken, 1 - taken], both) if known else None


Trip = Callable[[Loop, Expr, Sequence[Node]], tuple[list[Node], list[Node]]]
"""Takes the loop, a trip's number and the state, and gives the next state and the rows to stack."""


def _traced(
    trips: Expr | None, has_flag: bool, initial: Sequence[Node], trip: Trip
) -> tuple[Loop, list[Node]]:
    """Returns a loop that lacks only its stacks, and their rows. It is traced again wherever a trip
    turns out to change a size of the state."""
    changing: list[set[int]] = [set() for _ in initial]
    while True:
        loop = Loop(trips, has_flag)
        state = list(map(loop.carried, initial, map(sorted, changing)))
        with loop.tracing():
            following, rows = trip(loop, loop.index, state)
            found = [
                axes | _changed(a, b) for axes, a, b in zip(changing, state, following, strict=True)
            ]
        if found == changing:
            loop.results = following
            return loop, rows
        changing = found


def _changed(before: Node, after: Node) -> set[int]:
    if (before.dtype, len(before.shape)) != (after.dtype, len(after.shape)):
        raise InvalidValue(
            f"a value that it carries turns from {_shown(before)} to {_shown(after)}"
        )
    pairs = enumerate(zip(before.shape, after.shape, strict=True))
    return {axis for axis, (a, b) in pairs if solver().simplify(a - b) != 0}


def _counted(trips: Expr | None, has_flag: bool, initial: Sequence[Node], trip: Trip) -> list[Node]:
    loop, rows = _traced(trips, has_flag, initial, trip)
    for row in rows:
        loop.stack(row, loop.index)
    return loop.finish()


def _of_loop(op: Operation, run: Run) -> tuple[Node, list[Node], Trip]:
    """Returns a `Loop`'s first condition, its first state, and its body."""
    initial = [op[number] for number in range(2, len(op.values))]
    first = _scalar(op[1], "its condition", BOOL) if op.has(1) else constant(np.True_)

    def trip(_: Loop, index: Expr, state: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        inputs = settled(index), constant(np.True_), *state[1:]
        goes_on, *outputs = run("body", inputs)
        if len(outputs) < len(initial):
            raise InvalidValue("its body must give a condition, and each value that it carries")
        nodes = [_scalar(goes_on, "its body's condition", BOOL), *map(as_node, outputs)]
        return nodes[: len(state)], nodes[len(state) :]

    return first, initial, trip


def rows_of(op: Operation, run: Run) -> list[Node]:
    """Returns nodes that have the types of one trip's scan outputs."""
    first, initial, trip = _of_loop(op, run)
    return _traced(trips_of(op), True, [first, *initial], trip)[1]


def loop(op: Operation, run: Run) -> Results:
    trips, (first, initial, trip) = trips_of(op), _of_loop(op, run)
    try:
        probe, rows = _traced(trips, True, [first, *initial], trip)
    except (InvalidIndex, Contradiction) as error:
        if len(op.proto.output) > len(initial):  # only the body can give a scan output its type
            raise
        starts = control.as_size(first, "a condition")
        control.require_no_trips(starts if trips is None else starts * trips, error)
        return tuple(initial)
    always = all(is_true(op, flag) for flag in (first, probe.results[0]))
    if trips is None and always:
        raise InvalidValue("it has no count of trips, and a condition that is always true")
    rows, uniform = _with_uniform_rows(trips, [first, *initial], rows, trip)
    if always or not rows:
        return tuple(_counted(trips, not always, [first, *initial], uniform)[1:])
    return tuple(_until_done(trips, [first, *initial], rows, uniform)[1:])


def _with_uniform_rows(
    trips: Expr | None, initial: Sequence[Node], rows: list[Node], trip: Trip
) -> tuple[list[Node], Trip]:
    """Returns rows whose shapes mean something outside the loop, and a trip that gives those. A
    slice from i to i + 1 might be clamped, so each trip is held to the shapes of the first."""
    if _are_in_scope(rows):
        return rows, trip
    probe = Loop(trips)
    with probe.tracing():
        _, first_rows = trip(probe, ZERO, initial)
    if not _are_in_scope(first_rows):
        raise InvalidValue("the shape of one of its scan outputs depends on data")

    def uniform(made: Loop, index: Expr, state: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        following, given = trip(made, index, state)
        why = "each trip must give a scan output the same shape"
        pairs = zip(given, first_rows, strict=True)
        return following, [conform.to_shape(row, like.shape, why) for row, like in pairs]

    return first_rows, uniform


def _are_in_scope(rows: Sequence[Node]) -> bool:
    return all(solver().is_in_scope(size) for row in rows for size in row.shape)


def is_true(op: Operation, flag: Node) -> bool:
    is_known = flag.array is not None or flag in op.model.constants
    return is_known and bool(eager.compute(flag))


def trips_of(op: Operation) -> Expr | None:
    """Exporters write the largest int64 for a loop that only its condition ends."""
    if not op.has(0):
        return None
    count = _scalar(op[0], "its count of trips", I64)
    if op.is_known(0):
        number = max(int(op.known(0).item()), 0)
        return None if number > MAX_ELEMENTS else Expr.of(number)
    if isinstance(value := op.values[0], Sizes):
        return solver().simplify(value.items.item())
    count = call(np.maximum, count, 0)
    count = call(np.minimum, count, MAX_ELEMENTS) if op.has(1) else count
    return control.as_size(count, "its count of trips")


def _until_done(
    trips: Expr | None, initial: Sequence[Node], rows: Sequence[Node], trip: Trip
) -> list[Node]:
    """Stacks the rows of a loop that may stop at any trip. It runs in chunks, each as long as all
    before it, so that the time and the memory are linear in the trips that do run."""
    count = len(initial)

    def chunk(_: Loop, __: Expr, state: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        done = state[count].shape[0]
        length = solver().maximum(done, Expr.of(_FIRST_CHUNK))
        length = length if trips is None else solver().minimum(length, trips - done)

        def counting(made: Loop, index: Expr, own: Sequence[Node]) -> tuple[list[Node], list[Node]]:
            following, given = trip(made, done + index, own[:-1])
            return [*following, dim(index + 1)], given

        results = _counted(length, True, [*state[:count], cast(0, I64)], counting)
        ran = control.as_size(results[count], "a count of trips")
        parts = (slicing.window(stack, 0, ZERO, ran) for stack in results[count + 1 :])
        stacks = [layers.concat(pair, 0) for pair in zip(state[count:], parts, strict=True)]
        is_left = (
            constant(np.True_) if trips is None else call(np.less, dim(done + ran), dim(trips))
        )
        return [apply("and", results[0], is_left), *results[1:count], *stacks], []

    empty = [views.broadcast_to(cast(0, row.dtype), [ZERO, *row.shape]) for row in rows]
    return _counted(None, True, [*initial, *empty], chunk)


def scan(op: Operation, run: Run) -> Results:
    if op.opset < 9:
        raise InvalidValue("qcc reads it from opset 9 on; onnx.version_converter can convert it")
    scanned = op.attribute("num_scan_inputs")
    count = len(op.values) - scanned
    if not 0 <= count < len(op.values):
        raise InvalidValue(f"it cannot scan {scanned} of {len(op.values)} inputs")
    axes, backward = _axes_and_directions(op, "input", scanned)
    inputs = [views.move_axis(op[count + n], axis, 0) for n, axis in enumerate(axes)]
    trips, why = inputs[0].shape[0], "the inputs that it scans must have one length"
    if any(conform.equated(trips, value.shape[0], why) != trips for value in inputs):
        raise InvalidValue(why)

    def trip(made: Loop, index: Expr, state: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        places = (trips - 1 - index if flag else index for flag in backward)
        outputs = list(map(as_node, run("body", [*state, *map(made.row, inputs, places)])))
        return outputs[:count], outputs[count:]

    made, rows = _traced(trips, False, [op[number] for number in range(count)], trip)
    axes, reversed_ = _axes_and_directions(op, "output", len(rows))
    for row, flag in zip(rows, reversed_, strict=True):
        made.stack(row, trips - 1 - made.index if flag else made.index)
    results = made.finish()
    stacks = zip(results[count:], axes, strict=True)
    return *results[:count], *(views.move_axis(stack, 0, axis) for stack, axis in stacks)


def _axes_and_directions(op: Operation, role: str, count: int) -> tuple[list[int], list[int]]:
    names = f"scan_{role}_axes", f"scan_{role}_directions"
    axes, directions = (list(op.attribute(name, [0] * count)) for name in names)
    if not len(axes) == len(directions) == count:
        raise InvalidValue(f"{' and '.join(names)} must each have {count} entries")
    return axes, directions
