"""Hashes a graph. Source lines are left out, and so are names that its code does not depend on."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from qcc.frontend import graph as graphs
from qcc.frontend.graph import Graph, Node
from qcc.runtime.signature import SizeArgument, SizeElement
from qcc.support import pages
from qcc.support.arrays import is_mapped, is_transposed
from qcc.support.errors import InvalidFile
from qcc.symbolic.constants import Constant, content_digest
from qcc.symbolic.expr import Call, Expr, Var
from qcc.symbolic.shapes import Slice
from qcc.symbolic.solver import Requirement
from qcc.targets import host

_PARALLEL_BYTES = 2**25


def digest(graph: Graph) -> str:
    """Hashes a graph's structure, which is all but the values of its weights."""
    nodes = [*graph.inputs.values(), *(node for node in graph.nodes() if node.op != "input")]
    numbers: dict[object, int] = {node: number for number, node in enumerate(nodes)}
    parts: list[Any] = [(n.op, n.operands, n.dtype, n.shape, _fields(n), n.location) for n in nodes]
    interface = graph.inputs, graph.results, graph.outputs, graph.size_arguments
    interface += graph.updates, graph.nesting and graph.nesting.text, graph.size_elements
    interface += graph.contiguous, graph.binders
    calls = list(dict.fromkeys(node.call for node in nodes if node.call))
    numbers |= {call: number for number, call in enumerate(calls)}
    parts += [(c.op, c.fields, c.types, [vars(f) for f in c.functions]) for c in calls]
    if allowed := graph.precision:
        names = [graph.names.get(node) for node in nodes if allowed.uses_names]
        parts.append((allowed.level, allowed.rules, names))
    whole = interface, graph.conditions, graph.task, graph.recognize_operators, parts
    return hashlib.sha256(repr(_plain(whole, numbers)).encode()).hexdigest()


def _fields(node: Node) -> Any:
    return is_transposed(node.array) if node.array is not None and node.is_weight else node.fields


def _plain(value: Any, numbers: Mapping[object, int]) -> Any:
    def each(*items: Any) -> list[Any]:
        return [_plain(item, numbers) for item in items]

    match value:
        case None | int() | str() | Slice():
            return value
        case Node() | graphs.Call():
            return "node", numbers.get(value)  # a loop may carry a tile that nothing reads
        case tuple() | list():
            return each(*value)
        case Expr():
            definitions, body = value.definitions()
            return value.constant or ("sum", each(*definitions, *body.terms.items()))
        case np.dtype():
            return value.type.__name__
        case dict():
            return each(*value.items())
        case Requirement() | SizeArgument() | SizeElement():
            return each(*vars(value).values())
        case Var():
            return value.kind, each(value.key, value.extent)
        case Call():
            return value.op, each(value.left, value.right)
        case np.ndarray():
            return value.tobytes()
        case _:
            raise TypeError(f"a node cannot hold a {type(value).__name__}")


def _in_parallel(function: Any, weights: Sequence[Constant]) -> list[str]:
    if sum(weight.array.nbytes for weight in weights) < _PARALLEL_BYTES:
        return list(map(function, weights))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(host.usable_cores()) as pool:
        return list(pool.map(function, weights))


class GraphSource:
    """A graph, as the source of a program. It notes what its mapped weights are now, since their
    files could be written to later."""

    def __init__(self, graph: Graph):
        self.graph = graph
        self._mapped = [weight for weight in graph.weights if is_mapped(weight.array)]
        self._digests = _in_parallel(Constant.digest, self._mapped)

    @cached_property
    def structure(self) -> str:
        return digest(self.graph)

    def digest(self) -> str:
        parts = (
            self.graph.name,
            self.structure,
            _in_parallel(Constant.digest, self.graph.weights),
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def check_unchanged(self) -> None:
        def read_again(weight: Constant) -> str:
            return content_digest(weight.array) if pages.is_readable(weight.array) else ""

        if _in_parallel(read_again, self._mapped) != self._digests:
            raise InvalidFile(
                "a file that the weights are mapped from has changed since they were compiled, or "
                "meanwhile. A finished program still runs; to save, export or inspect it, compile "
                "it again"
            )
