"""Hashes all that a traced graph's code depends on, which does not include source lines."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from qcc.frontend.graph import Graph, Node
from qcc.runtime.signature import SizeArgument
from qcc.support.arrays import as_bytes
from qcc.symbolic.expr import Call, Expr, Var
from qcc.symbolic.shapes import Slice
from qcc.symbolic.solver import Requirement


def digest(graph: Graph) -> str:
    nodes = [*graph.inputs.values(), *(node for node in graph.nodes() if node.op != "input")]
    numbers = {node: number for number, node in enumerate(nodes)}
    parts = [
        (n.op, n.operands, n.dtype, n.shape, n.fields, n.location, graph.names.get(n))
        for n in nodes
    ]
    interface = graph.name, graph.inputs, graph.results, graph.outputs, graph.size_arguments
    whole = interface, graph.conditions, graph.task, graph.recognize_operators, parts
    return hashlib.sha256(repr(_plain(whole, numbers)).encode()).hexdigest()


def _plain(value: Any, numbers: Mapping[Node, int]) -> Any:
    def each(*items: Any) -> list[Any]:
        return [_plain(item, numbers) for item in items]

    match value:
        case None | int() | str() | Slice() | np.dtype():
            return value
        case Node():
            return "node", numbers.get(value)  # a loop may carry a tile that nothing reads
        case tuple() | list():
            return each(*value)
        case dict():
            return each(*value.items())
        case Requirement() | SizeArgument():
            return each(*vars(value).values())
        case Expr():
            return "sum", each(*value.terms.items())
        case Var():
            return value.kind, each(value.key, value.extent)
        case Call():
            return value.op, each(value.left, value.right)
        case np.ndarray():
            transposed = value.flags.f_contiguous and not value.flags.c_contiguous
            return transposed, hashlib.sha256(
                as_bytes(value.T if transposed else value).data
            ).hexdigest()
        case _:
            raise TypeError(f"a node cannot hold a {type(value).__name__}")
