"""Translates an ONNX model into a graph. Only this package imports `onnx`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from qcc.frontend.graph import Graph, Node, recording, solver, solving
from qcc.frontend.onnx import arithmetic, layout, positions, quantized, sizes
from qcc.frontend.onnx.model import MAX_NODES, Mapped, Model, dtype_of, parse
from qcc.frontend.onnx.operation import OPERATORS, Operation, check_folded
from qcc.frontend.onnx.values import Value, as_node
from qcc.frontend.solving import solved
from qcc.support.errors import Error, InvalidFile, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.expr import Expr, size

# Importing the modules fills OPERATORS.
__all__ = ["arithmetic", "layout", "parse", "positions", "quantized", "translate"]

FIRST_OPSET, LAST_OPSET = 11, 29
_MALFORMED = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError)


def translate(
    proto: onnx.ModelProto,
    mapped: Mapped,
    path: Path | None,
    per_token: bool,
    fixed: Mapping[str, int],
) -> Graph:
    """`fixed` gives some of the model's dimensions a static size."""
    model = Model(proto, mapped, path, per_token)
    _check_support(model)
    with solving() as known:
        return solved(_graph(model, fixed), known, merge_aliases=True)


def _graph(model: Model, fixed: Mapping[str, int]) -> Graph:
    graph, inputs = model.proto.graph, _inputs(model, fixed)
    model.values.update(inputs)
    for node in graph.node:
        _translate_node(model, node)
    if not graph.output:
        raise InvalidFile(f"{model.name}: the graph has no output")
    try:
        results = tuple(as_node(model.value(item.name)) for item in graph.output)
    except Error as error:
        raise type(error)(f"{model.name}: {error}") from None
    names = {
        value: re.sub(r"\W+", "_", name[-64:], flags=re.ASCII)
        for name, value in model.values.items()
        if isinstance(value, Node) and value.array is not None and value.array.size > 1
    }
    outputs = tuple(item.name for item in graph.output)
    return Graph("model", inputs, results, names, outputs=outputs, recognize_operators=True)


def _key(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _label(node: onnx.NodeProto) -> str:
    return repr(node.name or ", ".join(node.output))


def _check_support(model: Model) -> None:
    nodes = model.proto.graph.node
    if len(nodes) > MAX_NODES:
        raise InvalidValue(f"{model.name}: {len(nodes)} nodes, and the limit is {MAX_NODES}")
    unknown: dict[str, list[str]] = defaultdict(list)
    for node in (node for node in nodes if _key(node) not in OPERATORS):
        unknown[_key(node)].append(_label(node))
    if unknown:
        lines = "".join(f"\n  {key}: {', '.join(labels)}" for key, labels in unknown.items())
        raise InvalidValue(f"{model.name}: unsupported operators, with their nodes:{lines}")
    kinds = {key for key in map(_key, nodes) if "." not in key}
    if not all(_is_current(kind, model.opset) for kind in kinds):
        raise InvalidValue(
            f"{model.name}: opset {model.opset}, and qcc reads {FIRST_OPSET} to {LAST_OPSET}; "
            "onnx.version_converter can convert it"
        )


def _is_current(kind: str, opset: int) -> bool:
    """Returns whether qcc reads an operator at this opset. One before `FIRST_OPSET` will do if the
    operator has not changed since."""
    if opset >= FIRST_OPSET:
        return opset <= LAST_OPSET
    return (
        onnx.defs.has(kind, FIRST_OPSET)
        and onnx.defs.get_schema(kind, FIRST_OPSET).since_version <= opset
    )


def _inputs(model: Model, fixed: Mapping[str, int]) -> dict[str, Node]:
    """Returns the input nodes. Dimensions of one name share a size; unnamed ones each get one."""
    names: dict[object, str] = {}

    def extent(dimension: Any, owner: str, axis: int) -> Expr:
        if dimension.HasField("dim_value") and dimension.dim_value >= 0:
            return Expr.of(dimension.dim_value)
        key = dimension.dim_param if dimension.dim_param not in ("", "?") else (owner, axis)
        if key not in names:
            name = re.sub(
                r"\W+", "_", key if isinstance(key, str) else f"{owner}_{axis}", flags=re.A
            )
            name = f"n{name}" if name[0].isdigit() else name
            while name in names.values():
                name += "_"
            names[key] = name
        given = fixed.get(names[key], fixed.get(dimension.dim_param))
        return size(names[key]) if given is None else Expr.of(given)

    inputs: dict[str, Node] = {}
    for item in (item for item in model.proto.graph.input if item.name not in model.initializers):
        tensor = item.type.tensor_type
        try:
            if (
                not tensor.HasField("shape")
                or item.name in inputs
                or not isinstance(item.name, str)
            ):
                raise InvalidValue("it must be a tensor of known rank, with a name of its own")
            shape = tuple(extent(d, item.name, axis) for axis, d in enumerate(tensor.shape.dim))
            inputs[item.name] = Node("input", (), dtype_of(tensor.elem_type), shapes.check(shape))
        except (Error, TypeError) as error:
            raise InvalidValue(f"{model.name}: input {item.name!r}: {error}") from None
    for name in fixed.keys() - names.keys() - set(names.values()):
        listed = ", ".join(names.values()) or "none"
        raise InvalidValue(
            f"{model.name}: it has no size {name!r}; its run-time sizes are {listed}"
        )
    return inputs


def _translate_node(model: Model, node: onnx.NodeProto) -> None:
    place = f"{model.name}: node {_label(node)}"

    def record(made: Node) -> None:
        made.line = place, 0
        if made.op != "input" and all(operand in model.constants for operand in made.operands):
            if made.is_static and made.op != "iota":
                model.constants.add(made)
                if made.op == "broadcast":
                    check_folded(made.shape, made.dtype)

    solver().origin = lambda: f"node {_label(node)} ({node.op_type}): "
    try:
        with recording(record):
            op = Operation(model, node)
            made: Any = sizes.fold(op) if op.has_sizes else None
            if made is None:
                made = OPERATORS[_key(node)](op)
            op.check_attributes()
        results: tuple[Value, ...] = made if isinstance(made, tuple) else (made,)
        if len(results) < len(node.output):
            raise InvalidValue(f"it has {len(node.output)} outputs, and can have {len(results)}")
    except Error as error:
        error.args = (f"{place} ({node.op_type}): {error}",)
        raise
    except _MALFORMED as error:
        raise InvalidFile(f"{place} ({node.op_type}) is malformed: {error!r}") from None
    for name, value in zip(node.output, results, strict=False):
        model.values[name], model.producers[name] = value, node
