"""A `Loop` that carries sequences, as one that carries only tensors.

With a few fixed trips it is unrolled. Otherwise each trip may append one tensor to each sequence.
That becomes a scan output, or if its size varies along an axis, a carried concatenation.
"""

from collections.abc import Sequence as Of
from copy import copy

import numpy as np

from qcc.frontend.builders import arranging, layers, views
from qcc.frontend.builders.arithmetic import cast
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node, constant, solver
from qcc.frontend.onnx import control
from qcc.frontend.onnx.control import Run
from qcc.frontend.onnx.operation import Operation, Results
from qcc.frontend.onnx.sequences import Growing, Ragged, Sequence, Stacked
from qcc.frontend.onnx.values import Value, as_node, settled
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.expr import ZERO, Expr

_MOST_UNROLLED = 64


def loop(op: Operation, run: Run) -> Results:
    if not op.has_sequences:
        return control.loop(op, run)
    return _unrolled(op, run) or _Appending(op, run).results()


def _unrolled(op: Operation, run: Run) -> Results | None:
    trips, state = control.trips_of(op), [value for value in op.values[2:] if value is not None]
    count = None if trips is None else trips.constant
    if not count or count > _MOST_UNROLLED or (op.has(1) and not control.is_true(op, op[1])):
        return None
    rows = list[list[Node]]()
    for number in range(count):
        goes_on, *outputs = run("body", [settled(Expr.of(number)), constant(np.True_), *state])
        if not control.is_true(op, as_node(goes_on)):
            return None
        state, scanned = outputs[: len(state)], outputs[len(state) :]
        rows.append(list(map(as_node, scanned)))
    return *state, *map(arranging.stack, zip(*rows, strict=True))


class _Appending:
    def __init__(self, op: Operation, run: Run):
        self._op, self._run, self._initial = op, run, op.values[2:]
        self._tensors = [op[n] for n, v in enumerate(op.values) if n > 1 and _is_tensor(v)]
        self._sequences = [value for value in self._initial if isinstance(value, Sequence)]

    def _body(self, inputs: Of[Value]) -> tuple[list[Value], list[Node], list[Value]]:
        """Returns the condition and the tensors, what was appended, and the scan outputs."""
        tensors = iter(inputs[2:])
        state = [
            Growing(v.dtype) if isinstance(v, Sequence) else next(tensors) for v in self._initial
        ]
        outputs = self._run("body", [*inputs[:2], *state])
        own, scanned = outputs[: 1 + len(state)], outputs[1 + len(state) :]
        new = [v.new for v in own if isinstance(v, Growing)]
        if list(map(len, new)) != [1] * len(self._sequences):
            raise InvalidValue("each of its trips must append one tensor to each of its sequences")
        return list(filter(_is_tensor, own)), [items[0] for items in new], scanned

    def results(self) -> Results:
        def probe(_: str, inputs: Of[Value]) -> list[Value]:
            own, items, _scanned = self._body(inputs)
            return [*own, *items]

        items = control.rows_of(self._with_state(self._tensors), probe)
        axes = dict(enumerate(map(_varying_axis, items)))
        ragged = {number: axis for number, axis in axes.items() if axis is not None}

        def run(_: str, inputs: Of[Value]) -> list[Value]:
            own, items, scanned = self._body(inputs[: len(inputs) - len(ragged)])
            earlier = map(as_node, inputs[len(inputs) - len(ragged) :])
            joined = [layers.concat([next(earlier), items[n]], axis) for n, axis in ragged.items()]
            rows = [dim(x.shape[ragged[n]]) if n in ragged else x for n, x in enumerate(items)]
            return [*own, *joined, *rows, *scanned]

        empty = [_empty(items[number], axis) for number, axis in ragged.items()]
        results = iter(control.loop(self._with_state([*self._tensors, *empty]), run))
        tensors, joined = ([next(results) for _ in own] for own in (self._tensors, ragged))
        made = list[Sequence]()
        for first, axis in zip(self._sequences, axes.values(), strict=True):
            rows = as_node(next(results))
            made.append(_after(first, rows, axis, None if axis is None else as_node(joined.pop(0))))
        return *((tensors if _is_tensor(v) else made).pop(0) for v in self._initial), *results

    def _with_state(self, tensors: list[Node]) -> Operation:
        changed = copy(self._op)
        changed.values = [*self._op.values[:2], *tensors]
        return changed


def _is_tensor(value: Value | None) -> bool:
    return not isinstance(value, Sequence)


def _varying_axis(item: Node) -> int | None:
    axes = [axis for axis, size in enumerate(item.shape) if not solver().is_in_scope(size)]
    return axes[0] if len(axes) == 1 else None


def _empty(like: Node, axis: int) -> Node:
    return views.broadcast_to(cast(0, like.dtype), shapes.take(like.shape, (ZERO,), axis))


def _after(first: Sequence, rows: Node, axis: int | None, data: Node | None) -> Sequence:
    """Returns a sequence, followed by what a loop has appended."""
    if axis is None or data is None:
        parts = [first.stacked(), rows] if first.length != 0 else [rows]
        return Stacked(rows.dtype, layers.concat(parts, 0))
    items = first.items()
    sizes = [views.reshape(dim(item.shape[axis]), 1) for item in items]
    joined = layers.concat([*items, data], axis)
    return Ragged(data.dtype, joined, axis, layers.concat([*sizes, rows], 0))
