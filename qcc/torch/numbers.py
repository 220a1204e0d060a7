"""The numbers of a graph: nodes that compute its symbolic ones, and the floats that are fixed."""

import math
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import fx
from torch._dynamo import pgo
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._sympy.printers import PythonPrinter

from qcc.frontend.aten.importer import fake_of
from qcc.frontend.aten.symbols import Symbolic, expression

_PLAIN = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def are_numbers(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(are_numbers, cast(Any, value)))
    return isinstance(value, Symbolic | int | float)


def simplified(value: Any) -> Any:
    """Returns a symbolic number that guards have fixed as a plain one, and all else as it is."""
    if isinstance(value, Symbolic) and not (found := expression(value)).free_symbols:
        return _PLAIN[type(value)](found)
    return value


def computed(graph: fx.Graph, formula: Any, symbols: Mapping[Any, fx.Node]) -> fx.Node:
    """Adds a node that evaluates a SymPy expression in Python, from the nodes of its symbols."""
    used = sorted(formula.free_symbols, key=str)
    code = f"def size({', '.join(map(str, used))}): return {PythonPrinter().doprint(formula)}"
    exec(code, names := {"math": math, "torch": torch, "__name__": __name__})
    return graph.call_function(cast(Any, names["size"]), tuple(symbols[s] for s in used))


class NumberNodes:
    """Gives each symbolic number of a new graph one node."""

    def __init__(self, graph: fx.Graph):
        self._graph, self._nodes = graph, dict[Any, fx.Node]()

    def add_input(self, node: fx.Node) -> None:
        self._nodes.setdefault(expression(fake_of(node)), node)

    def argument(self, number: Any) -> Any:
        """Raises a `KeyError` if it depends on more than the integer inputs."""
        if not isinstance(number := simplified(number), Symbolic):
            return number
        if (formula := expression(number)) not in self._nodes:
            self._nodes[formula] = computed(self._graph, formula, self._nodes)
            self._nodes[formula].meta["val"] = number
        return self._nodes[formula]


def specialize_settled_float(node: fx.Node) -> None:
    """With `dynamic=True`, Dynamo makes an input of every float, even of a norm's epsilon and of
    `math.pi`. This guards the value of a module's attribute or a global, until it has changed."""
    argument, number = node.meta["grapharg"], node.meta["example_value"].item_memo
    if not (argument.pass_arg_as_tensor and isinstance(number, torch.SymFloat)):
        return
    owner = argument.source.guard_source
    if (owner.is_unspecialized_nn_module() or not owner.is_local()) and not _has_changed(argument):
        guard_scalar(number)


def _has_changed(argument: Any) -> bool:
    """Whether Dynamo has compiled this function for another value of a number."""
    frame: Any = InstructionTranslator.current_tx()
    seen = pgo.get_code_state()[pgo.CodeId.make(frame.f_code, frame.closure)].automatic_dynamic
    return seen[argument.source.name].scalar is pgo.auto_dynamic
