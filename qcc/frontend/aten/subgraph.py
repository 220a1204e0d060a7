"""Translates a part of a graph of `torch.compile`, whose tensors keep their own order in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import fx

from qcc.frontend.aten import tensors
from qcc.frontend.aten.importer import Importer, fake_of, is_scalar
from qcc.frontend.aten.symbols import expression
from qcc.frontend.builders import assignment, conform, views
from qcc.frontend.graph import Graph, Node, solving
from qcc.frontend.solving import solved
from qcc.runtime.signature import SizeArgument
from qcc.support.errors import InvalidValue
from qcc.symbolic.expr import Expr, Var, size

COPY = torch.ops.aten.copy_.default
POSITION = "qcc_position"
"""The key of a node's place in the whole graph. Layers are recognized by their order of ops."""
ORIGINAL = "qcc_original"
"""The key of the name of the first node with this one's operator, on arguments of the same kind."""

Order = tuple[int, ...]


@dataclass(frozen=True)
class Result:
    dtype: torch.dtype
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    order: Order | None
    """None if it has gaps, and is then computed in C order."""


@dataclass(frozen=True)
class Interface:
    """How a call's tensors and symbols become the arguments of the graph."""

    inputs: list[tuple[int, Order | None]]
    """A position among the arguments, and the order of its axes unless that is C's."""
    sizes: list[tuple[int, int]]
    """A position among the symbols, and a sign: one that may be negative is two sizes."""
    results: list[Result]


def refusals(nodes: Sequence[fx.Node], symbols: Sequence[Any], fast: bool) -> dict[fx.Node, str]:
    """Returns why qcc cannot lower some nodes of a graph. A repeated call is tried once."""
    with solving():
        _declare(importer := Importer(fast), symbols)
        for node in (node for node in nodes if node.op in ("placeholder", "get_attr")):
            importer.values[node] = importer.stand_in(fake_of(node))
        by_name = {node.name: node for node in nodes}
        for node in (n for n in nodes if n.op == "call_function" and not is_scalar(n)):
            original = by_name.get(node.meta.get(ORIGINAL, ""), node)
            # Of several results, a repeat may use one that the original did not need.
            if isinstance(importer.values.get(original), Node) and original not in importer.refused:
                importer.values[node] = importer.values[original]
            else:
                importer.run([node])
    return importer.refused


def translate(
    part: fx.Graph,
    symbols: Sequence[Any],
    constants: Mapping[int, torch.Tensor],
    names: Mapping[int, str],
    fast: bool,
) -> tuple[Graph, Interface]:
    """`constants` and `names` describe some arguments, by their positions. The graph reads those
    tensors' own memory, so they must not change until it has been compiled."""
    with solving() as known:
        signs = _declare(importer := Importer(fast), symbols)
        inputs, passed = _inputs(importer, part.find_nodes(op="placeholder"), constants, names)
        calls = sorted(
            (n for n in part.nodes if POSITION in n.meta and n.op == "call_function"),
            key=lambda n: n.meta[POSITION],
        )
        importer.run(node for node in calls if node.target is not COPY and not is_scalar(node))
        for node, why in importer.refused.items():
            raise InvalidValue(f"{node.target}: {why}")
        updates = dict(_update(importer, inputs, node) for node in calls if node.target is COPY)
        outputs: Any = part.output_node().args[0]
        results = [_result(importer, fake_of(node)) for node in outputs]
        stored = (
            _stored(importer.values[n], r.order) for n, r in zip(outputs, results, strict=True)
        )
        sizes = tuple(SizeArgument(n, name, name) for n, name in enumerate(signs, len(inputs)))
        graph = Graph(
            "model", inputs, tuple(stored), importer.names, recognize_operators=True,
            size_arguments=sizes, updates=updates,
        )  # fmt: skip
        return solved(graph, known), Interface(passed, list(signs.values()), results)


def _declare(importer: Importer, symbols: Sequence[Any]) -> dict[str, tuple[int, int]]:
    """Makes sizes of the symbols, with the bounds that PyTorch guards. Returns their names."""
    signs: dict[str, tuple[int, int]] = {}
    for number, value in enumerate(symbols):
        bounds, name = value.node.shape_env.bound_sympy(symbol := expression(value)), f"s{number}"
        signs[name], made = (number, 1), size(name)
        if bounds.lower < 0:
            signs[f"minus_{name}"], made = (number, -1), made - size(f"minus_{name}")
        importer.symbols.known[symbol] = made
        importer.symbols.bound(made, bounds, name)
    return signs


def _stored(value: Node, order: Order | None) -> Node:
    return value if order is None else views.transpose(value, order)


def _inputs(
    importer: Importer,
    nodes: Sequence[fx.Node],
    constants: Mapping[int, torch.Tensor],
    names: Mapping[int, str],
) -> tuple[dict[str, Node], list[tuple[int, Order | None]]]:
    inputs, passed = dict[str, Node](), list[tuple[int, Order | None]]()
    for number, node in enumerate(nodes):
        if number in constants:
            importer.define_constant(node, tensors.borrowed(constants[number]), names.get(number))
        elif isinstance(fake := fake_of(node), torch.Tensor):
            order = tensors.memory_order(fake) or tuple(range(fake.ndim))
            for axis, own in enumerate(fake.shape):
                if importer.symbols.is_new(own):  # from the data of an earlier part
                    importer.symbols.known[expression(own)] = size(f"{node.name}_late{axis}")
            shape = [importer.symbols.size(fake.shape[axis]) for axis in order]
            # An input's size is a number or a name, so any other gets a name of its own.
            named = tuple(
                s if not s.variables or isinstance(s.factor, Var) else size(f"{node.name}_{axis}")
                for axis, s in enumerate(shape)
            )
            inputs[node.name] = declared = Node("input", (), tensors.dtype_of(fake.dtype), named)
            value = conform.to_shape(declared, shape, f"{node.name} is not of the expected shape")
            importer.values[node] = views.transpose(value, list(np.argsort(order)))
            passed.append((number, None if list(order) == sorted(order) else order))
    return inputs, passed


def _update(importer: Importer, inputs: Mapping[str, Node], copy: fx.Node) -> tuple[str, Node]:
    target, source = cast(Any, copy.args)[:2]
    value = _stored(importer.values[source], tensors.memory_order(fake_of(target)))
    return target.name, assignment.replaced(inputs[target.name], value)


def _result(importer: Importer, fake: Any) -> Result:
    strides = tuple(map(importer.symbols.size, fake.stride()))
    return Result(fake.dtype, importer.symbols.shape(fake), strides, tensors.memory_order(fake))
