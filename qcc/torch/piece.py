"""A part of a graph that qcc compiles, as the function that the rest of the graph calls."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from qcc.api import driver
from qcc.api.program import Program
from qcc.compiler.recipe import Recipe
from qcc.frontend.aten import subgraph
from qcc.frontend.builders.blocks.linear import rounds_activations
from qcc.frontend.digest import GraphSource
from qcc.frontend.import_options import NOTHING_TO_ROUND
from qcc.runtime.container import Container
from qcc.support import garbage
from qcc.support.errors import Error, InvalidIndex, InvalidValue, reporting_bugs
from qcc.symbolic.schedule import Schedule
from qcc.torch import reports
from qcc.torch.calling import Compiled
from qcc.torch.freezing import Frozen
from qcc.torch.options import BackendOptions


class Piece:
    def __init__(
        self, part: Any, symbols: Sequence[Any], literals: Mapping[int, torch.Tensor],
        weights: Sequence[int], device: torch.device, options: BackendOptions,
    ):  # fmt: skip
        """`literals` and `weights` go by their positions among the part's arguments."""
        self._part: fx.GraphModule = part
        self._symbols, self._literals, self._options = symbols, literals, options
        self._device, self._count = device, len(part.graph.find_nodes(op="placeholder"))
        self._code: dict[str, Container] = {}
        """Each version that has been compiled, without its weights."""
        self._latest: dict[int, weakref.ref[torch.Tensor]] = {}
        self.is_compiled = False
        self._frozen = Frozen(weights, self._compile)
        if not weights:  # so that compiling is over when `torch.compile` says it is
            self._frozen.current(())

    @reporting_bugs("the ATen importer")
    def _recipe(self, weights: Mapping[int, torch.Tensor]) -> tuple[Recipe, subgraph.Interface]:
        options, constants = self._options, {**self._literals, **weights}
        graph, interface = subgraph.translate(
            self._part.graph, self._symbols, constants, options.fast
        )
        if options.fast and not rounds_activations(graph):
            reports.warn_once(f'"precision" changes nothing in a graph where {NOTHING_TO_ROUND}')
        target = options.target or ("cuda" if self._device.type == "cuda" else "host")
        return Recipe.of(GraphSource(graph), target, Schedule()).with_permitted_target(), interface

    @garbage.seldom_collected()
    def _compile(self, weights: Mapping[int, torch.Tensor]) -> Compiled | None:
        self._latest = {number: weakref.ref(tensor) for number, tensor in weights.items()}
        try:
            recipe, interface = self._recipe(weights)
            made = Compiled(recipe.executable(self._code), interface, self._device, self._options)
        except Error as error:
            if not isinstance(error, InvalidIndex):  # which PyTorch reports in its own way
                self._give_up(error)
            return None
        self.is_compiled = True
        return made

    def _give_up(self, error: Error) -> None:
        if not self._options.fallback:
            raise error
        count = sum(node.op == "call_function" for node in self._part.graph.nodes)
        reports.note(reports.Fallback(f"a graph of {count} operators", str(error), None))

    def program(self) -> Program:
        """Compiles it again, with the latest weights, as a program that can explain itself."""
        weights = {n: tensor for n, ref in self._latest.items() if (tensor := ref()) is not None}
        return driver.build(self._recipe(weights)[0], self._options.threads, self._options.simulate)

    def run(self, *given: Any) -> Sequence[torch.Tensor]:
        """Takes the part's arguments, and then the symbols' values."""
        arguments = given[: self._count]
        if (compiled := self._frozen.current(arguments)) is None:
            return self._part(*arguments)
        try:
            return compiled(arguments, given[self._count :])
        except InvalidIndex:
            if compiled.updates:  # it may have written some of them
                raise
        except InvalidValue as error:
            self._give_up(error)
        return self._part(*arguments)  # which raises PyTorch's own error, if the call is wrong
