"""One node, as an operator's function sees it. Adding an operator is writing one such function."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, TypeVar

import onnx
from onnx import helper

from qcc.frontend import eager
from qcc.frontend.graph import Node, solver
from qcc.frontend.onnx import data_sizes
from qcc.frontend.onnx.inputs import request_sizes
from qcc.frontend.onnx.model import Model
from qcc.frontend.onnx.sequences import Sequence
from qcc.frontend.onnx.values import Sizes, Value, as_node
from qcc.support.errors import InvalidFile, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import I32, I64, Array, DType
from qcc.symbolic.expr import Expr, product

F = TypeVar("F", bound=Callable[["Operation"], Any])
OPERATORS: dict[str, Callable[["Operation"], Any]] = {}
Results = tuple[Value | None, ...]
"""None stands for an output that is refused if the model uses it."""
MAX_FOLDED_BYTES = 2**31
_MAX_LIST = 2**16


def operator(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def key_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def label_of(node: onnx.NodeProto) -> str:
    return repr(node.name or ", ".join(node.output))


def listed(made: Any) -> Results:
    return made if isinstance(made, tuple) else (made,)


def check_folded(shape: shapes.Shape, dtype: DType) -> None:
    if (product(shape).constant or 0) * dtype.itemsize > MAX_FOLDED_BYTES:
        raise InvalidValue(
            f"it makes a constant of shape {shapes.show(shape)}, and the limit is "
            f"{MAX_FOLDED_BYTES // 2**30} GiB"
        )


class Operation:
    def __init__(self, model: Model, proto: onnx.NodeProto, opset: int):
        self.model, self.proto, self.opset = model, proto, opset
        self.values: list[Value | None] = [model.value(n) if n else None for n in proto.input]
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self._unread = set(self._attributes)

    def with_values(self, values: Mapping[int, Value | None]) -> "Operation":
        """Returns the node with some inputs replaced. The two share which attributes are unread."""
        changed = copy(self)
        changed.values = [values.get(number, old) for number, old in enumerate(self.values)]
        return changed

    def run_as(self, kind: str, *values: Value | None) -> Any:
        """Runs a standard operator on these inputs, with this node's attributes."""
        changed = copy(self)
        changed.values = list(values)
        changed.proto = onnx.NodeProto(
            op_type=kind, input=self.proto.input, output=self.proto.output[:1]
        )
        return OPERATORS[kind](changed)

    def wants(self, number: int) -> bool:
        """Whether the model uses an output."""
        return any(name and self.model.users[name] for name in self.proto.output[number:][:1])

    def refuse_inputs(self, first: int, end: int | None = None) -> None:
        for number in filter(self.has, range(len(self.values))[first:end]):
            raise InvalidValue(
                f"its input {number}, {self.proto.input[number]!r}, is not supported"
            )

    def is_known(self, number: int) -> bool:
        return isinstance(value := self._value(number), Node) and value in self.model.constants

    @property
    def has_sizes(self) -> bool:
        return any(isinstance(value, Sizes) for value in self.values)

    @property
    def has_sequences(self) -> bool:
        return any(isinstance(value, Sequence) for value in self.values)

    def has(self, number: int) -> bool:
        return number < len(self.values) and self.values[number] is not None

    def _value(self, number: int) -> Value:
        value = self.values[number] if self.has(number) else None
        if value is None:
            raise InvalidFile(f"input {number} is missing")
        return value

    def __getitem__(self, number: int) -> Node:
        return as_node(self._value(number))

    def optional(self, number: int) -> Node | None:
        return self[number] if self.has(number) else None

    @property
    def nodes(self) -> list[Node]:
        """All inputs. If they are constants they will be folded, so their size is checked."""
        nodes = [self[number] for number in range(len(self.values))]
        if all(node in self.model.constants for node in nodes):
            check_folded(shapes.broadcast(*(node.shape for node in nodes)), nodes[-1].dtype)
        return nodes

    def known(self, number: int) -> Array:
        """Returns an input that must be a constant."""
        if not isinstance(value := self._value(number), Node) or value not in self.model.constants:
            raise InvalidValue(f"{self.proto.input[number]!r} must be a constant")
        return eager.compute(value)

    def sizes(self, number: int) -> list[Any]:
        """Returns an input as a list of integers, and of expressions in run-time sizes."""
        value = self._value(number)
        if isinstance(value, Sizes) and value.dtype in (I32, I64):
            values = value.unwrapped()
        elif self.is_known(number):
            values = self.known(number)
        else:
            request_sizes(self.model, self[number])
            values = data_sizes.sizes_of(self.model, self[number], self.proto.op_type)
        if values.size > _MAX_LIST:
            raise InvalidValue(f"input {number} is too long for a list of sizes: {values.size}")
        sizes = (solver().simplify(Expr.of(item)) for item in values.flat)
        return [size if size.constant is None else size.constant for size in sizes]

    def axes(self, number: int, name: str = "axes") -> list[Any] | None:
        """Returns a list that is an attribute in early opsets, and an input in later ones."""
        return self.sizes(number) if self.has(number) else self.attribute(name, None)

    def attribute(self, name: str, *default: Any) -> Any:
        self._unread.discard(name)
        if name in self._attributes:
            value = helper.get_attribute_value(self._attributes[name])
            return value.decode() if isinstance(value, bytes) else value
        if not default:
            raise InvalidFile(f"the attribute {name!r} is missing")
        return default[0]

    def choice(self, name: str, default: Any, *others: Any) -> Any:
        """Returns an attribute that must have one of these values."""
        if (value := self.attribute(name, default)) not in (default, *others):
            raise InvalidValue(f"{name} = {value!r} is not supported")
        return value

    def ignore(self, *names: str) -> None:
        self._unread -= set(names)

    def check_attributes(self) -> None:
        """Refuses an attribute that nothing has read, since it might have changed the result."""
        if self._unread:
            raise InvalidValue(f"the attribute {min(self._unread)!r} is not supported")
