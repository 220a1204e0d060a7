"""Runs a user's function on tensors that record what is done to them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qcc.frontend.graph import Graph, Node, recording
from qcc.frontend.trace.tensor import Tensor, node
from qcc.runtime import arguments
from qcc.runtime.gpu.frameworks import framework_of
from qcc.runtime.signature import Spec
from qcc.support.errors import Error, InvalidType, InvalidValue


def trace(function: Callable[..., Any], specs: Sequence[Spec]) -> Graph:
    inputs = input_nodes(function, specs)
    # These stand for the caller's arrays, and keep the function from changing them in place.
    callers = [Tensor(item) for item in inputs.values()]
    with recording(lambda _: None):
        returned = function(*(Tensor(tensor.node, viewing=tensor) for tensor in callers))
    results = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    if not results or not all(isinstance(r, Tensor | np.ndarray | np.generic) for r in results):
        got = ", ".join(type(result).__name__ for result in results) or "nothing"
        raise InvalidType(
            f"{describe(function)} must return a tensor or a tuple of them, got {got}"
        )
    return finished(function, Graph(name_of(function), inputs, tuple(map(node, results)), {}))


def input_nodes(function: Callable[..., Any], specs: Sequence[Spec]) -> dict[str, Node]:
    names = input_names(function, len(specs))
    return {n: Node("input", (), s.dtype, s.sizes) for n, s in zip(names, specs, strict=True)}


def finished(function: Callable[..., Any], graph: Graph) -> Graph:
    for item in graph.nodes():
        if item.op == "input" and item not in graph.inputs.values():
            raise InvalidValue(f"{describe(function)} uses a tensor left over from another trace")
    graph.names.update(_constant_names(function, graph))
    return graph


def specs_of(inputs: Sequence[Any]) -> list[Spec]:
    return [spec_of(value, f"input {number}") for number, value in enumerate(inputs)]


def spec_of(value: Any, what: str) -> Spec:
    if isinstance(value, Spec):
        return value
    if type(value) in (bool, int, float):
        raise InvalidType(
            f"{what}: a Python number has no dtype; pass one such as np.float32({value})"
        )
    if isinstance(value, tuple | list | str):
        raise InvalidType(
            f"{what}: expected a qcc.Spec(shape, dtype) or an array, got {value!r:.60}"
        )
    library = framework_of(value, what)
    array = library().describe(value) if library else arguments.as_array(value, what)
    try:
        return Spec(array.shape, array.dtype)
    except Error as error:
        raise type(error)(f"{what}: {error}") from None


def name_of(function: Callable[..., Any]) -> str:
    inner = getattr(function, "func", function)  # a functools.partial
    return str(getattr(inner, "__name__", type(inner).__name__))


def describe(function: Callable[..., Any]) -> str:
    code = getattr(function, "__code__", None)
    place = f"{code.co_filename}:{code.co_firstlineno}: " if code else ""
    return f"{place}{name_of(function)}"


def input_names(function: Callable[..., Any], count: int, partial: bool = False) -> list[str]:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # a built-in, such as a ufunc
        return [f"x{number}" for number in range(count)]
    try:
        bound = (signature.bind_partial if partial else signature.bind)(*range(count)).arguments
    except TypeError as error:
        problem = f"{describe(function)}{signature} cannot take {count} inputs: {error}"
        raise InvalidType(problem) from None
    names: list[str] = []
    for name, given in bound.items():
        rest = [f"{name}{n}" for n in range(len(given))] if isinstance(given, tuple) else [name]
        names += [item + "_" * (item in names) for item in rest]
    return names


def _constant_names(function: Callable[..., Any], graph: Graph) -> dict[Node, str]:
    """Matches constants with the arrays that the function names, to make dumps readable."""
    try:
        found = inspect.getclosurevars(function)
    except (TypeError, ValueError):
        return {}
    visible = {**found.globals, **found.nonlocals}
    arrays = {n: a for n, a in visible.items() if type(a) is np.ndarray and a.ndim and a.size}

    def sample(array: Any) -> tuple[Any, ...]:
        return array.size, array.dtype, array.flat[:: max(1, array.size // 16)].tobytes()

    names = {sample(view): n for n, a in arrays.items() if a.dtype != object for view in (a.T, a)}
    constants = (item for item in graph.nodes() if item.array is not None)
    return {item: name for item in constants if (name := names.get(sample(item.array)))}
