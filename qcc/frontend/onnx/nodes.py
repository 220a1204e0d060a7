"""Translates nodes in order: by an operator's function, or by the nested graph that defines it."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import onnx

from qcc.frontend.graph import Node, recording, solver
from qcc.frontend.onnx import bodies, choices, codes, sizes
from qcc.frontend.onnx.bodies import Body
from qcc.frontend.onnx.model import Model
from qcc.frontend.onnx.operation import Operation, Results, check_folded, key_of, label_of, listed
from qcc.frontend.onnx.operators import OPERATORS
from qcc.frontend.onnx.support import NESTING
from qcc.frontend.onnx.values import Value
from qcc.frontend.origins import Origin
from qcc.support.errors import Error, InvalidFile, InvalidValue

_VARIABLE = ("input", "parameter", "result", "as_size", "iota")
_MALFORMED = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError)


def translate_nodes(
    model: Model, nodes: Iterable[onnx.NodeProto], opset: int, depth: int = 0
) -> None:
    for node in nodes:
        place = f"node {label_of(node)}"
        where = f"{'' if depth else f'{model.name}: '}{place} ({node.op_type})"
        outer, solver().origin = solver().origin, partial("{} ({}): ".format, place, node.op_type)
        origin = Origin(f"{model.name}: {place}", 0, name=node.name)
        try:
            with recording(partial(_record, model, origin)):
                _define(model, node, _results(Operation(model, node, opset), depth))
        except Error as error:
            error.args = (f"{where}: {error}",)
            raise
        except _MALFORMED as error:
            raise InvalidFile(f"{where} is malformed: {error!r}") from None
        finally:
            solver().origin = outer


def _record(model: Model, origin: Origin, made: Node) -> None:
    made.line = origin
    if made.op not in _VARIABLE and all(operand in model.constants for operand in made.operands):
        if made.is_static:
            model.constants.add(made)
            if made.op == "broadcast":
                check_folded(made.shape, made.dtype)


def _define(model: Model, node: onnx.NodeProto, results: Results) -> None:
    if any(node.output[len(results) :]):
        raise InvalidValue(f"it has {len(node.output)} outputs, and can have {len(results)}")
    for number, (name, value) in enumerate(zip(node.output, results, strict=False)):
        if value is not None:
            model.values[name], model.producers[name] = value, node
        elif name and model.users[name]:
            raise InvalidValue(f"its output {number} is not supported")


def _results(op: Operation, depth: int) -> Results:
    def translate(body: Body) -> None:
        if depth >= bodies.MAX_DEPTH:
            raise InvalidValue(bodies.TOO_DEEP)
        translate_nodes(op.model, body.nodes, body.opset, depth + 1)

    def run(body: Body) -> Results:
        translate(body)
        wanted = zip(body.outputs, op.proto.output, strict=False)
        return tuple(op.model.value(inner) if outer else None for inner, outer in wanted)

    def run_attribute(name: str, inputs: Sequence[Value]) -> list[Value]:
        translate(body := bodies.of_attribute(op, name, inputs))
        return list(map(op.model.value, body.outputs))

    if function := op.model.function_of(op.proto):
        return run(bodies.of_function(op, function))
    if (key := key_of(op.proto)) in NESTING:
        return NESTING[key](op, run_attribute)
    if key in OPERATORS and (made := _by_operator(op)) is not None:
        op.check_attributes()
        return listed(made)
    if body := bodies.of_schema(op):
        return run(body)
    raise InvalidValue(f"the operator {key} is not supported")


def _by_operator(op: Operation) -> Any:
    """Returns None for a case that an operator leaves to its function body."""
    if op.has_sequences:
        return OPERATORS[key_of(op.proto)](op)
    if made := choices.over_axes(op) or codes.moved(op):
        return made
    return (sizes.fold(op) if op.has_sizes else None) or OPERATORS[key_of(op.proto)](op)
