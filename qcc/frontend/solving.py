"""Finishes a graph with all that the solver learned while it was built."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from qcc.frontend.graph import Graph, Node, Scope
from qcc.support.errors import InvalidValue
from qcc.symbolic.expr import ZERO, Expr, Var
from qcc.symbolic.solver import Requirement, Solver


def solved(graph: Graph, solver: Scope, merge_aliases: bool = False) -> Graph:
    """Returns the graph with its conditions, and with each size in its simplest form. Its nodes are
    changed in place.

    Inputs keep their declared sizes. With `merge_aliases`, a name that must equal another name or
    a number gives way to that, as suits a model whose exporter left its dimensions unnamed.
    """
    graph = replace(graph, binders=tuple(solver.binders))
    if not solver.conditions:
        return graph
    aliases = solver.aliases if merge_aliases else {}
    nodes = graph.nodes()
    inputs = {name: _split_input(node, solver, aliases) for name, node in graph.inputs.items()}
    replaced = simplify_nodes(nodes, solver)
    return replace(
        graph,
        inputs=inputs,
        results=tuple(replaced.get(node, node) for node in graph.results),
        updates={name: _as_declared(node, inputs[name]) for name, node in graph.updates.items()},
        conditions=_conditions(solver, aliases),
    )


def simplify_nodes(
    nodes: Sequence[Node], solver: Solver, kept: Container[Node] = ()
) -> dict[Node, Node]:
    """Rewrites nodes in place, in order. Returns what stands for each that has become a no-op."""
    replaced: dict[Node, Node] = {}
    for node in (node for node in nodes if node not in kept):
        node.operands = tuple(replaced.get(operand, operand) for operand in node.operands)
        node.shape = tuple(map(solver.simplify, node.shape))
        for owner in (node, node.call) if node.call else (node,):
            owner.fields = {k: _simplified(v, solver.simplify) for k, v in owner.fields.items()}
        if _is_whole_window(node):
            replaced[node] = node.operands[0]
    return replaced


def _split_input(node: Node, solver: Solver, aliases: Mapping[Var, Expr]) -> Node:
    """Returns a new input, and makes the old node a window over all of it."""
    declared = Node("input", (), node.dtype, tuple(s.substitute(aliases) for s in node.shape))
    node.op, node.operands, node.fields = "window", (declared,), {"at": [ZERO] * len(node.shape)}
    return declared


def _as_declared(value: Node, declared: Node) -> Node:
    """Returns an input's final value with the input's own spelling of its sizes."""
    if value.shape == declared.shape:
        return value
    at = [ZERO] * len(value.shape)
    return Node("update_slice", (declared, value), value.dtype, declared.shape, {"at": at})


def _simplified(field: Any, simplify: Callable[[Expr], Expr]) -> Any:
    if isinstance(field, list):
        return [simplify(item) if isinstance(item, Expr) else item for item in field]
    return field


def _is_whole_window(node: Node) -> bool:
    if node.op != "window" or node.shape != node.operands[0].shape:
        return False
    return set(node.fields["at"]) <= {0} and set(node.fields.get("steps") or ()) <= {1}


def _conditions(solver: Solver, aliases: Mapping[Var, Expr]) -> tuple[Requirement, ...]:
    kept: dict[Expr, Requirement] = {}
    for condition in solver.conditions:
        predicate = condition.margin.substitute(aliases)
        if predicate.constant is None:
            kept.setdefault(predicate, Requirement(predicate, condition.message))
        elif predicate.constant < 0:
            raise InvalidValue(condition.message)
    return tuple(kept.values())
