"""Finishes a graph with all that the solver learned while it was built."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from qcc.frontend.graph import Graph, Node
from qcc.support.errors import InvalidValue
from qcc.symbolic.expr import ZERO, Expr, Var
from qcc.symbolic.solver import Requirement, Solver


def solved(graph: Graph, solver: Solver, merge_aliases: bool = False) -> Graph:
    """Returns the graph with its conditions, and with each size in its simplest form. Its nodes are
    changed in place.

    Inputs keep their declared sizes. With `merge_aliases`, a name that must equal another name or
    a number gives way to that, as suits a model whose exporter left its dimensions unnamed.
    """
    if not solver.conditions:
        return graph
    aliases = solver.aliases if merge_aliases else {}
    nodes, replaced = graph.nodes(), dict[Node, Node]()
    inputs = {name: _split_input(node, solver, aliases) for name, node in graph.inputs.items()}
    for node in nodes:
        node.operands = tuple(replaced.get(operand, operand) for operand in node.operands)
        node.shape = tuple(map(solver.simplify, node.shape))
        node.fields = {k: _simplified(v, solver.simplify) for k, v in node.fields.items()}
        if _is_whole_window(node):
            replaced[node] = node.operands[0]
    return replace(
        graph,
        inputs=inputs,
        results=tuple(replaced.get(node, node) for node in graph.results),
        updates={name: _as_declared(node, inputs[name]) for name, node in graph.updates.items()},
        conditions=_conditions(solver, aliases),
    )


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
