"""Builds recurrent layers: a loop over time, around the cell of an RNN, a GRU or an LSTM.

A cell gets its input already multiplied, since that is one large product for all steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from qcc.frontend.builders import arranging, checks, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.control import Loop
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node
from qcc.symbolic.dtypes import I64
from qcc.symbolic.expr import ZERO, Expr

Function = Callable[[Node], Node]
Cell = Callable[[Node, Sequence[Node]], list[Node]]
"""Takes a step's input and the state, and gives the next state, whose first part is the output."""

sigmoid, tanh = partial(apply, "sigmoid"), partial(apply, "tanh")
_add, _times = partial(apply, "add"), partial(apply, "mul")


def relu(x: Node) -> Node:
    return call(np.maximum, x, 0)


@dataclass(frozen=True)
class Plain:
    recur: Function
    activation: Function = tanh

    def __call__(self, x: Node, state: Sequence[Node]) -> list[Node]:
        return [self.activation(_add(x, self.recur(state[0])))]


@dataclass(frozen=True)
class Gru:
    recur: Function
    order: str
    """That of the update gate z, the reset gate r and the candidate n, which is the last."""
    candidate_bias: Node | None = None
    recur_after_reset: Function | None = None
    """If the reset comes before the candidate's product, that product. `recur` then lacks it."""
    gate: Function = sigmoid
    activation: Function = tanh

    def __call__(self, x: Node, state: Sequence[Node]) -> list[Node]:
        (hidden,), given = state, _named(x, self.order)
        own = _named(self.recur(hidden), self.order[: 2 if self.recur_after_reset else 3])
        update, reset = (self.gate(_add(given[name], own[name])) for name in "zr")

        def biased(product: Node) -> Node:
            return _add(product, self.candidate_bias) if self.candidate_bias else product

        if self.recur_after_reset:
            recalled = biased(self.recur_after_reset(_times(reset, hidden)))
        else:
            recalled = _times(reset, biased(own["n"]))
        candidate = self.activation(_add(given["n"], recalled))
        return [_add(_times(call(np.subtract, 1, update), candidate), _times(update, hidden))]


@dataclass(frozen=True)
class Lstm:
    recur: Function
    order: str
    """That of the gates i, f and o, and of the candidate g."""
    gate: Function = sigmoid
    activation: Function = tanh
    output_activation: Function = tanh
    peepholes: Node | None = None
    """Those of i, o and f."""
    couples_gates: bool = False
    projection: Function | None = None

    def __call__(self, x: Node, state: Sequence[Node]) -> list[Node]:
        hidden, cell = state
        sums = _named(_add(x, self.recur(hidden)), self.order)

        def gate(name: str, seen: Node) -> Node:
            if self.peepholes is None:
                return self.gate(sums[name])
            return self.gate(_add(sums[name], _times(_named(self.peepholes, "iof")[name], seen)))

        admitted = gate("i", cell)
        kept = call(np.subtract, 1, admitted) if self.couples_gates else gate("f", cell)
        cell = _add(_times(kept, cell), _times(admitted, self.activation(sums["g"])))
        hidden = _times(gate("o", cell), self.output_activation(cell))
        return [self.projection(hidden) if self.projection else hidden, cell]


def _named(x: Node, names: str) -> dict[str, Node]:
    return dict(zip(names, arranging.split(x, len(names), -1), strict=True))


def checked_lengths(lengths: Node, steps: Expr) -> Node:
    why = "a sequence's length must be from 0 to the count of steps"
    return checks.checked(wide := cast(lengths, I64), checks.within(wide, 0, steps), why)


def over_time(
    cell: Cell, xs: Node, state: Sequence[Node], backward: bool, lengths: Node | None = None
) -> tuple[Node, list[Node]]:
    """Returns the outputs and the last state, for inputs of (time, batch, width). Past a sequence's
    length its state stays, and its outputs are zeros."""

    def step(x: Node, before: Sequence[Node], time: Expr) -> tuple[Node, list[Node]]:
        after = cell(x, before)
        if lengths is None:
            return after[0], after
        is_inside = views.expand_dims(apply("lt", dim(time), lengths), 1)
        pairs = zip(after, before, strict=True)
        return where(is_inside, after[0], 0), [where(is_inside, *pair) for pair in pairs]

    if (steps := xs.shape[0]) == 1:  # as a model that streams has
        output, last = step(slicing.index(xs, 0), state, ZERO)
        return views.expand_dims(output, 0), last
    loop = Loop(steps)
    time, carried = steps - 1 - loop.index if backward else loop.index, [*map(loop.carried, state)]
    with loop.tracing():
        output, loop.results = step(loop.row(xs, time), carried, time)
    loop.stack(output, time)
    *last, outputs = loop.finish()
    return outputs, last
