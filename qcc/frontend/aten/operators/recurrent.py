"""Recurrent layers, as loops. PyTorch's own decompositions unroll them, at one length."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from qcc.frontend.aten.operation import Declined, Operation, converted, operator
from qcc.frontend.builders import arranging, layers, quantization, recurrent, slicing, views
from qcc.frontend.builders.arithmetic import apply
from qcc.frontend.graph import Node


def _linear(weight: Node, bias: Node | None, x: Node) -> Node:
    product = quantization.matmul(x, converted(views.transpose(weight), x.dtype), 0, 0)
    return apply("add", product, converted(bias, x.dtype)) if bias else product


def _cell(kind: str, recur: recurrent.Function, projection: Sequence[Node]) -> recurrent.Cell:
    if kind == "lstm":
        project = partial(_linear, projection[0], None) if projection else None
        return recurrent.Lstm(recur, "ifgo", projection=project)
    if kind == "gru":
        return recurrent.Gru(recur, "rzn")
    return recurrent.Plain(recur, recurrent.tanh if "tanh" in kind else recurrent.relu)


@operator("lstm.input gru.input rnn_tanh.input rnn_relu.input qcc_aten::recurrent")
def stacked_layers(op: Operation) -> tuple[Node, ...]:
    if op.get("train") and op["dropout"]:
        raise Declined("it has dropout")
    kind, ways, parameters = op.get("kind", op.name), 1 + op["bidirectional"], op["params"]
    states = op["hx"] if isinstance(op["hx"], list) else [op["hx"]]
    each, lasts = len(parameters) // (op["num_layers"] * ways), list[list[Node]]()
    x = converted(op["input"], op.math_dtype)
    x = views.swap_axes(x, 0, 1) if op["batch_first"] else x
    for layer in range(op["num_layers"]):
        outputs = list[Node]()
        for number in range(layer * ways, (layer + 1) * ways):
            w, r, *others = parameters[number * each :][:each]
            w_bias, r_bias, *projection = others if op["has_biases"] else (None, None, *others)
            cell = _cell(kind, partial(_linear, r, r_bias), projection)
            state = [converted(slicing.index(own, number), x.dtype) for own in states]
            ys, last = recurrent.over_time(cell, _linear(w, w_bias, x), state, bool(outputs))
            outputs.append(ys)
            lasts.append(last)
        x = layers.concat(outputs, -1)
    x = views.swap_axes(x, 0, 1) if op["batch_first"] else x
    return x, *map(arranging.stack, zip(*lasts, strict=True))


@operator("lstm_cell gru_cell")
def one_step(op: Operation) -> Any:
    x, given = converted(op["input"], op.math_dtype), op["hx"]
    state = [converted(own, x.dtype) for own in (given if isinstance(given, list) else [given])]
    cell = _cell(op.name.removesuffix("_cell"), partial(_linear, op["w_hh"], op["b_hh"]), ())
    following = cell(_linear(op["w_ih"], op["b_ih"], x), state)
    return following if following[1:] else following[0]
