"""Operators that exporters spell out. Whole, they have cheaper forms within the same error bounds.

A pattern is an operator and its inputs' patterns, a name that binds a value, or a number that a
scalar constant must be, to the precision of its type. A near miss is computed as it is written.
"""

import math
from collections.abc import Iterator
from itertools import permutations
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from qcc.frontend import eager
from qcc.frontend.builders import layers, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.graph import Node
from qcc.frontend.onnx.model import Model
from qcc.frontend.onnx.operation import Operation
from qcc.symbolic.dtypes import FLOATS

Bound = dict[str, str]


def _halved_products(other: Any) -> list[Any]:
    """0.5 * x * other, in each grouping."""
    factors = [(0.5, "x", other), ("x", 0.5, other), (other, 0.5, "x")]
    return [("Mul", first, ("Mul", second, third)) for first, second, third in factors]


_CUBES = [("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x"))]
_GATES = {
    "gelu": [("Erf", ("Div", "x", math.sqrt(2))), ("Erf", ("Mul", "x", math.sqrt(0.5)))],
    "gelu_tanh": [
        ("Tanh", ("Mul", math.sqrt(2 / math.pi), ("Add", "x", ("Mul", 0.044715, cube))))
        for cube in _CUBES
    ],
}
_GELUS = [
    (name, pattern)
    for name, gates in _GATES.items()
    for gate in gates
    for pattern in _halved_products(("Add", 1, gate))
]
_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_NORMS = [
    ("Div", top, ("Sqrt", ("Add", ("ReduceMean", square), "eps")))
    for top in (_CENTRED, "x")
    for square in (("Pow", top, 2), ("Mul", top, top))
]


def recognize(op: Operation) -> Node | None:
    model, node = op.model, op.proto
    if node.op_type == "Mul":
        for name, pattern in _GELUS:
            for bound in _match_node(model, node, pattern, {}):
                return _with_rank(apply(name, model.values[bound["x"]]), op)
    if node.op_type == "Div" and op[0].dtype in FLOATS and op[0].dtype.itemsize > 2:
        if _scales_scores(op) or any(
            any(True for _ in _match_node(model, node, p, {})) for p in _NORMS
        ):
            return apply("mul", op[0], layers.reciprocal(op[1]))
    return None


def _with_rank(result: Node, op: Operation) -> Node:
    """A constant of one element may still have added axes."""
    rank = max(len(op[0].shape), len(op[1].shape))
    return views.expand_dims(result, list(range(rank - len(result.shape))))


def _scales_scores(op: Operation) -> bool:
    """Attention's division by the root of the depth, between its first product and the softmax."""
    model, name = op.model, op.proto.output[0]
    product = model.producers.get(op.proto.input[0])
    divisor = _number(model, op.proto.input[1])
    if product is None or product.op_type != "MatMul" or not 1 <= abs(divisor or 0) <= 2**20:
        return False
    if model.used_by(name) == ["Add"]:
        name = model.users[name][0].output[0]
    return model.used_by(name) == ["Softmax"]


def _number(model: Model, name: str) -> float | None:
    value = model.values.get(name)
    if not isinstance(value, Node) or value not in model.constants or set(value.shape) - {1}:
        return None
    return float(eager.compute(cast(value, np.dtype("float64"))).item())


def _match(model: Model, name: str, pattern: Any, bound: Bound) -> Iterator[Bound]:
    if isinstance(pattern, str):
        if bound.get(pattern, name) == name and isinstance(model.values.get(name), Node):
            yield bound | {pattern: name}
    elif isinstance(pattern, tuple):
        if name in model.producers:
            yield from _match_node(model, model.producers[name], pattern, bound)
    elif (number := _number(model, name)) is not None:
        dtype = model.values[name].dtype
        slack = float(ml_dtypes.finfo(dtype).eps) if dtype in FLOATS else 0
        if abs(number - pattern) <= (0 if float(2 * pattern).is_integer() else slack * pattern):
            yield bound


def _match_node(model: Model, node: onnx.NodeProto, pattern: Any, bound: Bound) -> Iterator[Bound]:
    kind, *parts = pattern
    names = list(node.input[: len(parts)])
    if node.op_type != kind or len(names) != len(parts):
        return
    for order in permutations(names) if kind in ("Add", "Mul") else [names]:
        found = [bound]
        for name, part in zip(order, parts, strict=True):
            found = [more for partial in found for more in _match(model, name, part, partial)]
        yield from found
