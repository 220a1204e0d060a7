"""A model's inputs, and the run-time sizes that their dimensions and their elements give."""

import re
from collections.abc import Mapping, Set
from itertools import chain, repeat
from typing import Any

import numpy as np
import onnx

from qcc.frontend.graph import Node, ancestry, solver
from qcc.frontend.onnx.model import Model, dtype_of
from qcc.frontend.onnx.values import Sizes
from qcc.runtime.signature import SEED, SizeElement
from qcc.support.errors import Error, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import I32, I64
from qcc.symbolic.expr import Expr, size

MOST_ELEMENTS = 16
"""An integer input with more elements than this cannot serve as sizes."""


class NeedsSizes(Exception):
    def __init__(self, names: set[str]):
        self.names = names


def request_sizes(model: Model, value: Node) -> None:
    """Raises `NeedsSizes` if a value comes only from inputs that could serve as sizes."""
    sources = [node for node in ancestry([value]) if node.op == "input"]
    if sources and all(map(_could_be_sizes, sources)):
        own = (item.name for item in model.proto.graph.input)
        if names := {name for name in own if model.values.get(name) in sources}:
            raise NeedsSizes(names)


def _could_be_sizes(node: Node) -> bool:
    return node.dtype in (I32, I64) and node.memory.elements.constant in range(MOST_ELEMENTS + 1)


class Inputs:
    """Dimensions of one name share a size, and unnamed ones each get one."""

    def __init__(self, model: Model, fixed: Mapping[str, int], sized: Set[str]):
        self._fixed, self._names = fixed, dict[object, str]()
        self._examples = iter(model.occasion.shapes)
        self.nodes: dict[str, Node] = {}
        self.elements: list[SizeElement] = []
        for item in model.proto.graph.input:
            try:
                if item.name not in model.initializers:
                    self.nodes[item.name] = self._node(item)
            except (Error, TypeError) as error:
                raise InvalidValue(f"{model.name}: input {item.name!r}: {error}") from None
        for name in fixed.keys() - self._names.keys() - set(self._names.values()):
            listed = ", ".join(self._names.values()) or "none"
            raise InvalidValue(
                f"{model.name}: it has no size {name!r}; its run-time sizes are {listed}"
            )
        for number, (name, node) in enumerate(self.nodes.items()):
            model.values[name] = self._as_sizes(number, name, node) if name in sized else node
        model.element_sizes.update(element.size for element in self.elements)

    def _node(self, item: onnx.ValueInfoProto) -> Node:
        tensor, is_new = item.type.tensor_type, item.name not in self.nodes
        if not (tensor.HasField("shape") and is_new):
            raise InvalidValue("it must be a tensor of known rank, with a name of its own")
        axes = zip(tensor.shape.dim, chain(next(self._examples, ()), repeat(None)), strict=False)
        shape = tuple(self._extent(d, item.name, axis, n) for axis, (d, n) in enumerate(axes))
        return Node("input", (), dtype_of(tensor.elem_type), shapes.check(shape))

    def _name(self, key: object, text: str) -> str:
        if key not in self._names:
            name = re.sub(r"\W+", "_", text, flags=re.ASCII)
            name = f"n{name}" if name[0].isdigit() else name
            while name == SEED or name in self._names.values():
                name += "_"
            self._names[key] = name
        return self._names[key]

    def _extent(self, dimension: Any, owner: str, axis: int, example: int | None) -> Expr:
        if dimension.HasField("dim_value") and dimension.dim_value >= 0:
            return Expr.of(dimension.dim_value)
        text = dimension.dim_param
        is_named = text not in ("", "?")
        name = self._name(text, text) if is_named else self._name((owner, axis), f"{owner}_{axis}")
        given = self._fixed.get(name, self._fixed.get(text))
        if given is not None:
            return Expr.of(given)
        if example is not None and solver().examples.setdefault(name, example) != example:
            name = self._name((text, example), f"{owner}_{axis}")  # a name binds nothing in ONNX
            solver().examples[name] = example
        return size(name)

    def _as_sizes(self, number: int, name: str, node: Node) -> Sizes:
        items = np.empty([extent.at({}) for extent in node.shape], object)
        for index in range(items.size):
            parts = [
                SizeElement(number, index, sign, self._name((name, index, sign), text))
                for sign, text in ((1, f"{name}_{index}"), (-1, f"minus_{name}_{index}"))
            ]
            items.flat[index] = size(parts[0].size) - size(parts[1].size)
            self.elements += parts
        return Sizes(items, node.dtype, node)
