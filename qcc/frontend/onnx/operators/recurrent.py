"""Recurrent layers: in either direction or in both, with a length for each sequence."""

from collections.abc import Callable, Iterator
from functools import partial

from qcc.frontend.builders import (
    arithmetic,
    arranging,
    conform,
    quantization,
    recurrent,
    slicing,
    views,
)
from qcc.frontend.builders.arithmetic import apply, cast, where
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.recurrent import Cell, Function
from qcc.frontend.graph import Node
from qcc.frontend.onnx.operation import Operation, operator
from qcc.frontend.onnx.operators.pointwise import FORMULAS
from qcc.frontend.onnx.operators.quantized import dynamic_codes
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import F32, working_dtype
from qcc.symbolic.expr import Expr

_X, _W, _R, _BIAS, _LENGTHS, _HIDDEN, _CELL, _PEEPHOLES, _W_SCALE, _W_ZERO = range(10)
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
"""Whether each goes backward."""
_ACTIVATIONS: dict[str, tuple[Callable[..., Node], dict[str, float]]] = {
    "Sigmoid": (recurrent.sigmoid, {}), "Tanh": (recurrent.tanh, {}),
    "Relu": (recurrent.relu, {}),
    "Affine": (lambda x, a, b: (Term(x) * a + b).node, {"alpha": 1, "beta": 0}),
    "ScaledTanh": (lambda x, a, b: ((Term(x) * b).apply("tanh") * a).node, {"alpha": 1, "beta": 1}),
    **{name: FORMULAS[name] for name in
       ("LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign", "Softplus")},
}  # fmt: skip


class _Layer:
    """A node's inputs, for one direction at a time."""

    def __init__(self, op: Operation, gates: int, defaults: list[str]):
        self.op, self.dtype = op, working_dtype(op[_X].dtype)
        self.directions = _DIRECTIONS[op.choice("direction", *_DIRECTIONS)]
        self.is_batch_first, self._is_quantized = op.choice("layout", 0, 1), op.has(_W_SCALE)
        self.x = cast(self._time_first(op[_X]), self.dtype)
        self.size = op[_R].shape[1 if self._is_quantized else 2]
        op.choice("hidden_size", self.size.constant)
        self._gates, self._functions = gates, list(self._activations(defaults))
        self._per_direction, self._clip = len(defaults), op.attribute("clip", None)

    def _time_first(self, x: Node) -> Node:
        if len(x.shape) != 3:
            raise InvalidValue(f"its input and its states have 3 axes, got {shapes.show(x.shape)}")
        return views.swap_axes(x, 0, 1) if self.is_batch_first else x

    def _activations(self, defaults: list[str]) -> Iterator[Function]:
        """Those that have an alpha or a beta take the next of each list."""
        op, count = self.op, len(defaults) * len(self.directions)
        names = [name.decode() for name in op.attribute("activations", [])]
        if len(names := names or defaults * len(self.directions)) < count:
            raise InvalidValue(f"it takes {count} activations, and has {len(names)}")
        given = {key: iter(op.attribute(f"activation_{key}", [])) for key in ("alpha", "beta")}
        known = {name.lower(): own for name, own in _ACTIVATIONS.items()}
        for name in names[:count]:
            if name.lower() not in known:
                raise InvalidValue(f"the activation {name!r} is not supported")
            build, usual = known[name.lower()]
            numbers = [next(given[key], value) for key, value in usual.items()]
            yield lambda x, build=build, numbers=numbers: build(x, *numbers)

    def activation(self, direction: int, number: int, is_clipped: bool = True) -> Function:
        function, limit = self._functions[direction * self._per_direction + number], self._clip
        if limit is None or not is_clipped:
            return function
        return lambda x: function(arithmetic.clip(x, -limit, limit))

    def part(self, number: int, direction: int, *shape: Expr) -> Node:
        wanted, given = (Expr.of(len(self.directions)), *shape), self.op[number]
        given = self._time_first(given) if number in (_HIDDEN, _CELL) else given
        why = f"{self.op.proto.input[number]!r} must have the shape {shapes.show(wanted)}"
        why += f", got {shapes.show(given.shape)}"
        given = conform.to_shape(given, wanted, why) if len(given.shape) == len(wanted) else given
        if given.shape != wanted:
            raise InvalidValue(why)
        return slicing.index(given, direction)

    def optional(self, number: int, direction: int, *shape: Expr) -> Node | None:
        if not self.op.has(number):
            return None
        return cast(self.part(number, direction, *shape), self.dtype)

    def product(self, number: int, direction: int, gates: slice = slice(None)) -> Function:
        """Returns the multiplication by W or by R, for some of the gates."""
        width, rows = self._gates * self.size, self.x.shape[2] if number == _W else self.size
        if self._is_quantized:
            first = _W_SCALE + 2 * (number - _W)
            scale, zero = (slicing.index(self.op[first + n], direction) for n in (0, 1))
            codes = self.part(number, direction, rows, width)
            return partial(_quantized_product, codes, scale, zero)
        start, stop = (self.size * end for end in gates.indices(self._gates)[:2])
        matrix = slicing.index(self.part(number, direction, width, rows), slice(start, stop))
        matrix = cast(views.transpose(matrix), self.dtype, lazily=True)
        return lambda x: quantization.matmul(x, matrix, 0, 0)

    def biases(self, direction: int) -> list[Node]:
        """Returns that of W and that of R, or none."""
        both = self.optional(_BIAS, direction, 2 * self._gates * self.size)
        return arranging.split(both, 2) if both else []

    def results(self, cells: list[tuple[Cell, list[Node]]], states: list[int]) -> tuple[Node, ...]:
        """Takes each direction's cell, with the biases that can be added to its input."""
        op, (steps, batch, _), lengths = self.op, self.x.shape, None
        if op.has(_LENGTHS):
            lengths = conform.to_shape(op[_LENGTHS], [batch], "it takes a length for each sequence")
            lengths = recurrent.checked_lengths(lengths, steps)
        zeros, results = views.broadcast_to(cast(0, self.dtype), [batch, self.size]), []
        for direction, (cell, biases) in enumerate(cells):
            xs = self.product(_W, direction)(self.x)
            xs = apply("add", xs, apply("add", *biases)) if biases else xs
            state = [self.optional(n, direction, batch, self.size) or zeros for n in states]
            ys, last = recurrent.over_time(cell, xs, state, self.directions[direction], lengths)
            if lengths:  # as in ONNX Runtime
                last = [where(views.expand_dims(lengths, 1), own, 0) for own in last]
            results.append([ys, *last])
        stacks = (arranging.stack(own, -3) for own in zip(*results, strict=True))
        ys, *last = (cast(stack, op[_X].dtype) for stack in stacks)
        ys = views.move_axis(ys, 2, 0) if self.is_batch_first else ys
        return ys, *map(self._time_first, last)


def _quantized_product(matrix: Node, scale: Node, zero: Node, x: Node) -> Node:
    codes, own_scale, own_zero = dynamic_codes(x, per_token=False)
    sums = quantization.matmul(codes, matrix, own_zero, zero)
    return apply("mul", cast(sums, F32), apply("mul", own_scale, scale))


@operator("RNN")
def plain(op: Operation) -> tuple[Node, ...]:
    layer = _Layer(op, 1, ["Tanh"])
    cells = [
        (recurrent.Plain(layer.product(_R, n), layer.activation(n, 0)), layer.biases(n))
        for n in range(len(layer.directions))
    ]
    return layer.results(cells, [_HIDDEN])


@operator("GRU")
def gated(op: Operation) -> tuple[Node, ...]:
    layer, resets_last = _Layer(op, 3, ["Sigmoid", "Tanh"]), op.attribute("linear_before_reset", 0)

    def cell(n: int) -> tuple[Cell, list[Node]]:
        biases, own_bias = layer.biases(n), None
        if biases:
            gates, own_bias = arranging.split(biases[1], [2 * layer.size.at({})])
            biases[1] = arranging.pad(gates, (0, layer.size))
        recur = layer.product(_R, n, slice(None if resets_last else 2))
        later = None if resets_last else layer.product(_R, n, slice(2, None))
        functions = layer.activation(n, 0), layer.activation(n, 1)
        return recurrent.Gru(recur, "zrn", own_bias, later, *functions), biases

    return layer.results(list(map(cell, range(len(layer.directions)))), [_HIDDEN])


@operator("LSTM", "com.microsoft.DynamicQuantizeLSTM")
def long_short_term(op: Operation) -> tuple[Node, ...]:
    layer = _Layer(op, 4, ["Sigmoid", "Tanh", "Tanh"])

    def cell(n: int) -> tuple[Cell, list[Node]]:
        functions = layer.activation(n, 0), layer.activation(n, 1), layer.activation(n, 2, False)
        peepholes = layer.optional(_PEEPHOLES, n, 3 * layer.size)
        couples = bool(op.attribute("input_forget", 0))
        own = recurrent.Lstm(layer.product(_R, n), "iofg", *functions, peepholes, couples)
        return own, layer.biases(n)

    return layer.results(list(map(cell, range(len(layer.directions)))), [_HIDDEN, _CELL])
