"""Instantiates nested graphs: a model's local functions, the function bodies that define standard
operators, and the graphs of an `If`, a `Loop` or a `Scan`. Their values get fresh names in the
model's one scope."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper

from qcc.frontend.onnx import sequences
from qcc.frontend.onnx.model import Model
from qcc.frontend.onnx.operation import Operation, label_of
from qcc.frontend.onnx.values import Value, as_node
from qcc.support.errors import InvalidValue

MAX_DEPTH = 40
TOO_DEEP = f"functions and branches nest at most {MAX_DEPTH} deep, and cannot be recursive"


@dataclass(frozen=True)
class Body:
    nodes: list[onnx.NodeProto]
    outputs: list[str]
    opset: int


def schema_with_body(node: onnx.NodeProto, opset: int) -> Any:
    """Returns an `OpSchema` or None. The former's stubs lack all that concerns functions."""
    domain = "" if node.domain == "ai.onnx" else node.domain
    if not onnx.defs.has(node.op_type, opset, domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset, domain)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def of_schema(op: Operation) -> Body | None:
    """Returns the body that defines a standard operator, for this node's types and attributes."""
    if (schema := schema_with_body(op.proto, op.opset)) is None:
        return None
    for name in {item.name for item in op.proto.attribute} - schema.attributes.keys():
        raise InvalidValue(f"the attribute {name!r} is not supported")
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((v for v in versions if v <= op.opset), default=min(versions))
    if schema.has_context_dependent_function:
        types = [_type_of(op, number).SerializeToString() for number in range(len(op.values))]
        data = schema.get_context_dependent_function_with_opset_version(
            version, op.proto.SerializeToString(), types
        )
    else:
        data = schema.get_function_with_opset_version(version)
    if not data:
        raise InvalidValue("ONNX has no definition of it for these types and attributes")
    defaults = (item.default_value for item in schema.attributes.values())
    return of_function(op, onnx.FunctionProto.FromString(data), defaults)


def _type_of(op: Operation, number: int) -> onnx.TypeProto:
    if (value := op.values[number]) is None:
        return onnx.TypeProto()
    code = helper.np_dtype_to_tensor_dtype(value.dtype)
    if isinstance(value, sequences.Sequence):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code, None))
    return helper.make_tensor_type_proto(code, [size.constant for size in as_node(value).shape])


def of_function(
    op: Operation, function: onnx.FunctionProto, defaults: Iterable[onnx.AttributeProto] = ()
) -> Body:
    given = list(op.proto.input)
    if len(given) > len(function.input):
        raise InvalidValue(f"it has {len(given)} inputs, and can have {len(function.input)}")
    names = dict(zip(function.input, given + [""] * len(function.input), strict=False))
    attributes = {a.name: a for a in (*defaults, *function.attribute_proto, *op.proto.attribute)}
    renamer = _Renamer(op, names, attributes)
    versions = [item.version for item in function.opset_import if item.domain in ("", "ai.onnx")]
    nodes = list(map(renamer.node, function.node))
    return _indexed(op, Body(nodes, renamer.each(function.output), max(versions, default=op.opset)))


def of_attribute(op: Operation, name: str, inputs: Sequence[Value]) -> Body:
    graph = _Renamer(op, {}, {}).graph(op.attribute(name))
    if len(graph.input) != len(inputs):
        raise InvalidValue(f"its {name} must have {len(inputs)} inputs, and has {len(graph.input)}")
    op.model.values.update(zip((item.name for item in graph.input), inputs, strict=True))
    op.model.initializers.update((tensor.name, tensor) for tensor in graph.initializer)
    return _indexed(op, Body(list(graph.node), [item.name for item in graph.output], op.opset))


def _indexed(op: Operation, body: Body) -> Body:
    op.model.index([*body.nodes, onnx.NodeProto(input=body.outputs)])
    return body


class _Renamer:
    """Copies nodes, with fresh names for what they define, and their attributes' references
    resolved."""

    def __init__(
        self, op: Operation, names: dict[str, str], attributes: Mapping[str, onnx.AttributeProto]
    ):
        self._model: Model = op.model
        self._names, self._attributes, self._label = names, attributes, label_of(op.proto)[1:-1]

    def each(self, names: Iterable[str]) -> list[str]:
        return [self._names.get(name, name) for name in names]

    def _define(self, name: str) -> str:
        self._names[name] = name and self._model.fresh(name)
        return self._names[name]

    def node(self, old: onnx.NodeProto) -> onnx.NodeProto:
        new = onnx.NodeProto(op_type=old.op_type, domain=old.domain, overload=old.overload)
        new.name = old.name or f"{self._label}/{old.op_type}"
        new.input.extend(self.each(old.input))
        for item in old.attribute:
            if item.ref_attr_name and item.ref_attr_name not in self._attributes:
                continue
            (copy := new.attribute.add()).CopyFrom(
                self._attributes.get(item.ref_attr_name, item) if item.ref_attr_name else item
            )
            copy.name = item.name
            if item.HasField("g"):
                copy.g.CopyFrom(self.graph(item.g))
        new.output.extend(map(self._define, old.output))
        return new

    def graph(self, old: onnx.GraphProto) -> onnx.GraphProto:
        outer, new = self._names, onnx.GraphProto(initializer=old.initializer)
        self._names = dict(outer)
        for tensor in new.initializer:
            tensor.name = self._define(tensor.name)
        stored = {tensor.name for tensor in old.initializer}
        for item in (item for item in old.input if item.name not in stored):
            new.input.add(name=self._define(item.name))
        new.node.extend(map(self.node, old.node))
        for name in self.each(item.name for item in old.output):
            new.output.add(name=name)
        self._names = outer
        return new
