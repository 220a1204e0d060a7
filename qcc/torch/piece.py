"""A part of a graph that qcc compiles, as the function that the rest of the graph calls."""

import re
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from qcc.api import driver
from qcc.api.program import MAX_THREADS, Program
from qcc.compiler.recipe import Recipe
from qcc.frontend.aten import subgraph
from qcc.frontend.digest import GraphSource
from qcc.runtime import loading
from qcc.runtime.container import Container
from qcc.runtime.executable import Executable
from qcc.runtime.tensors import TensorCall
from qcc.support import garbage, notices
from qcc.support.errors import (
    Error,
    InvalidIndex,
    InvalidType,
    InvalidValue,
    Unavailable,
    reporting_bugs,
)
from qcc.symbolic.schedule import Schedule
from qcc.torch import reports
from qcc.torch.freezing import Frozen
from qcc.torch.options import BackendOptions
from qcc.torch.strides import StrideAdapter

_IDLE_OPTION = re.compile(r"^(\w+)=.*? changes nothing:")


def _report(notice: str) -> None:
    """Words a notice for one of a function's graphs, and for options that are keys of a dict."""
    reports.warn_once(_IDLE_OPTION.sub(r'"\1" changes nothing in a graph:', notice))


class _Compiled:
    """A piece's code for one set of weights. It is loaded for each count of threads that PyTorch is
    set to."""

    def __init__(self, executable: Executable, adapter: StrideAdapter, options: BackendOptions):
        self.executable, self.adapter, self._options = executable, adapter, options
        self._calls: dict[int, TensorCall] = {}
        problem = None if options.simulate else loading.lacking(executable)
        if problem:
            raise Unavailable(problem)
        self.call()  # so that a failure to load is one to compile

    def call(self) -> TensorCall:
        threads = self._options.threads or torch.get_num_threads()
        if threads not in self._calls:
            executable, simulate = self.executable, self._options.simulate
            call = loading.callable_for(executable, min(threads, MAX_THREADS), simulate)
            self._calls[threads] = TensorCall(executable.signature, call)
        return self._calls[threads]


class Piece:
    def __init__(
        self, part: Any, symbols: Sequence[Any], literals: Mapping[int, torch.Tensor],
        weights: Mapping[int, str], device: torch.device, options: BackendOptions,
    ):  # fmt: skip
        """`literals` and the names of `weights` go by position among the part's arguments."""
        self._part: fx.GraphModule = part
        self._symbols, self._literals, self._options = symbols, literals, options
        self._device, self._count = device, len(part.graph.find_nodes(op="placeholder"))
        self._code: dict[str, Container] = {}
        """Each version that has been compiled, without its weights."""
        self._latest: dict[int, weakref.ref[torch.Tensor]] = {}
        self.is_compiled, self._names = False, weights
        self._frozen = Frozen(list(weights), self._compile)
        if not weights:  # so that compiling is over when `torch.compile` says it is
            self._frozen.current(())

    @reporting_bugs("the ATen importer")
    def _recipe(self, weights: Mapping[int, torch.Tensor]) -> tuple[Recipe, subgraph.Interface]:
        options, constants = self._options, {**self._literals, **weights}
        graph, interface = subgraph.translate(
            self._part.graph, self._symbols, constants, self._names, options.fast
        )
        graph = replace(graph, precision=options.allowed)
        target = options.target or (str(self._device) if self._device.type == "cuda" else "host")
        return Recipe.of(GraphSource(graph), target, Schedule()).with_permitted_target(), interface

    @garbage.seldom_collected()
    def _compile(self, weights: Mapping[int, torch.Tensor]) -> _Compiled | None:
        self._latest = {number: weakref.ref(tensor) for number, tensor in weights.items()}
        try:
            recipe, interface = self._recipe(weights)
            with notices.redirected(_report):
                executable = recipe.executable(self._code)
            adapter = StrideAdapter(interface, executable.signature, self._device)
            made = _Compiled(executable, adapter, self._options)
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
        alive = {n: tensor for n, ref in self._latest.items() if (tensor := ref()) is not None}
        weights = {n: tensor.detach().clone() for n, tensor in alive.items()}  # it outlives updates
        return driver.build(self._recipe(weights)[0], self._options.threads, self._options.simulate)

    def run(self, *given: Any) -> Sequence[torch.Tensor]:
        """Takes the part's arguments, and then the symbols' values."""
        arguments = given[: self._count]
        compiled = self._frozen.current(arguments)
        if compiled is None:
            return self._part(*arguments)
        try:
            return compiled.adapter.run(compiled.call(), arguments, given[self._count :])
        except InvalidIndex:
            if compiled.executable.signature.updated:  # it may have written some of them
                raise
        except (InvalidType, InvalidValue) as error:  # nothing has been written
            self._give_up(error)
        return self._part(*arguments)  # which raises PyTorch's own error, if the call is wrong
