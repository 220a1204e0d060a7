"""Runs a user's function on tensors that record what is done to them."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qcc.frontend.graph import Graph, Node, Scope, recording, solving
from qcc.frontend.origins import traced_origin
from qcc.frontend.solving import solved
from qcc.frontend.trace.scalars import Scalar, Size
from qcc.frontend.trace.storage import ESCAPED, Activation, Storage, activation
from qcc.frontend.trace.tensor import Tensor, node
from qcc.runtime import arguments, nesting
from qcc.runtime.gpu.frameworks import framework_of
from qcc.runtime.nesting import Nesting, Tree
from qcc.runtime.signature import SizeArgument, Spec
from qcc.support.errors import Error, InvalidType, InvalidValue
from qcc.symbolic.expr import Expr, Var

_NAMED_DEPTH, _MOST_NAMED = 5, 4096


def trace(
    function: Callable[..., Any], specs: Sequence[Spec | Size], trees: Sequence[Tree] | None = None
) -> Graph:
    """`trees` say how the specs nest, for each argument."""
    trees = [None] * len(specs) if trees is None else trees
    nested = dict(zip(input_names(function, len(trees)), trees, strict=True))
    declared = dict(zip(_leaf_names(nested), specs, strict=True))
    inputs = {n: _input_node(spec) for n, spec in declared.items() if isinstance(spec, Spec)}
    tensors = {name: Tensor(item, Storage(item, is_input=True)) for name, item in inputs.items()}
    given = iter((declared | tensors).values())
    with recording(lambda _: None), solving() as solver, activation(Activation(function)) as run:
        solver.origin = _line_prefix
        returned = function(*[nesting.built(tree, given) for tree in trees])
        updates = {name: t.node for name, t in tensors.items() if t.node is not inputs[name]}
        if returned is None and not updates and run.stride_dependent:
            raise InvalidType(
                f"{describe(function)} returns nothing, and changes no argument: it writes to a "
                "reshape that NumPy might have copied, and does copy at these strides"
            )
        results, tree = ((), None) if returned is None and updates else _results(function, returned)
    sizes = tuple(
        SizeArgument(position, name, str(spec.expr))
        for position, (name, spec) in enumerate(declared.items())
        if isinstance(spec, Size)
    )
    graph = Graph(name_of(function), inputs, results, {}, size_arguments=sizes, updates=updates)
    outputs = _distinct(nesting.names(tree, "out"), inputs) if tree else ()
    graph = replace(graph, outputs=tuple(outputs), nesting=Nesting.of(nested, tree))
    graph = replace(graph, contiguous=_must_be_contiguous(graph, run.stride_dependent))
    graph = replace(graph, binders=tuple(solver.binders))
    _check_nothing_escapes(function, graph, solver)
    return solved(finished(function, graph), solver)


def _check_nothing_escapes(function: Callable[..., Any], graph: Graph, scope: Scope) -> None:
    """What a branch or a loop's body makes is gone at its end, but for its results."""
    nodes = graph.nodes(callees=False) if scope.bound else []
    calls = {item.call for item in nodes if item.call}
    bound_by_calls = {name for call in calls for name in call.fields.get("binds") or ()}
    for item in nodes:
        used = (var for size in item.sizes for var in size.variables)
        strays = {var.key for var in used if not scope.is_in_scope(Expr.of(var))}
        if item.op == "parameter" or strays - bound_by_calls:
            raise InvalidType(f"{describe(function)}: {ESCAPED}")


def _must_be_contiguous(graph: Graph, written: Sequence[Node]) -> tuple[str, ...]:
    """Returns the inputs whose strides NumPy could pass on to these values."""
    found, pending = set[Node](), list(written)
    while pending:
        value = pending.pop()
        if value not in found and not (value.op == "matmul" and len(value.shape) <= 2):
            found.add(value)
            pending += value.operands
    return tuple(
        name
        for name, value in graph.inputs.items()
        if value in found and (len(value.shape) > 1 or name in graph.updates)
    )


def _leaf_names(nested: Mapping[str, Tree]) -> list[str]:
    plain = [name for name, tree in nested.items() if tree is None]
    inner = (leaf for name, tree in nested.items() if tree for leaf in nesting.names(tree, name))
    made = iter(_distinct(list(inner), plain))
    return [
        next(made) if tree else name
        for name, tree in nested.items()
        for _ in nesting.names(tree, "")
    ]


def _distinct(names: Sequence[str], taken: Iterable[str]) -> list[str]:
    """Makes identifiers of names that hold a dict's keys."""
    used, found = set(taken), list[str]()
    for name in (re.sub(r"\W", "_", name, flags=re.ASCII) for name in names):
        while name in used:
            name += "_"
        used.add(name)
        found.append(name)
    return found


def _line_prefix() -> str:
    """The folder is left out, since conditions are saved and exported with the program."""
    origin = traced_origin()
    return f"{Path(origin.file).name}:{origin.line}: " if origin else ""


def _results(function: Callable[..., Any], returned: Any) -> tuple[tuple[Node, ...], Tree]:
    """Returns the results, and their tree unless they are one tensor or a flat sequence."""
    tree = nesting.tree_of(returned, allows_none=True)
    results = nesting.leaves(tree, returned, "")
    if not results or not all(
        isinstance(r, Tensor | Scalar | np.ndarray | np.generic) for r in results
    ):
        got = ", ".join(type(result).__name__ for result in results) or "nothing"
        raise InvalidType(
            f"{describe(function)} must return a tensor, or a tuple or dict of them, got {got}"
        )
    is_flat = tree is None or (tree[0] != "dict" and not any(tree[2]))
    return tuple(map(node, results)), None if is_flat else tree


def _input_node(spec: Spec) -> Node:
    return Node("input", (), spec.dtype, spec.sizes)


def input_nodes(function: Callable[..., Any], specs: Sequence[Spec]) -> dict[str, Node]:
    names = input_names(function, len(specs))
    return {n: _input_node(s) for n, s in zip(names, specs, strict=True)}


def finished(function: Callable[..., Any], graph: Graph) -> Graph:
    for item in graph.nodes():
        if item.op == "input" and item not in graph.inputs.values():
            raise InvalidValue(f"{describe(function)} uses a tensor left over from another trace")
    graph.names.update(_constant_names(function, graph))
    return graph


def specs_of(inputs: Sequence[Any]) -> list[Spec | Size]:
    for value in inputs:
        if isinstance(value, Size) and not isinstance(value.expr.factor, Var):
            raise InvalidValue(f"an argument's qcc.Size is one name, got {value}")
    return [v if isinstance(v, Size) else spec_of(v, f"input {n}") for n, v in enumerate(inputs)]


def with_fixed_sizes(specs: Sequence[Spec | Size], fixed: Mapping[str, int]) -> list[Spec | Size]:
    """Replaces these run-time sizes by numbers."""
    passed = [str(spec.expr) for spec in specs if isinstance(spec, Size)]
    axes = (size for spec in specs if isinstance(spec, Spec) for size in spec.shape)
    names = dict.fromkeys([*(size for size in axes if isinstance(size, str)), *passed])
    for name in fixed:
        if name in passed:
            raise InvalidValue(f"{name!r} is an argument; to fix it, bind it as a plain integer")
        if name not in names:
            listed = ", ".join(names) or "none"
            raise InvalidValue(
                f"the inputs have no size {name!r}; their run-time sizes are {listed}"
            )

    def with_numbers(spec: Spec) -> Spec:
        return Spec([fixed.get(s, s) if isinstance(s, str) else s for s in spec.shape], spec.dtype)

    return [with_numbers(spec) if isinstance(spec, Spec) else spec for spec in specs]


def spec_of(value: Any, what: str) -> Spec:
    if isinstance(value, Spec):
        return value
    if type(value) in (bool, int, float):
        raise InvalidType(
            f"{what}: a Python number has no dtype; pass one such as np.float32({value}), or "
            "for a run-time size qcc.Size(name)"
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
    """Matches constants with the arrays that the function names, for dumps and `weights=`."""
    try:
        found = inspect.getclosurevars(inspect.unwrap(function))
    except (TypeError, ValueError):
        return {}
    arrays = _named_arrays({**found.globals, **found.nonlocals}, "", _NAMED_DEPTH)
    return names_by_content(graph, dict(arrays).items())


def names_by_content(graph: Graph, arrays: Iterable[tuple[str, Any]]) -> dict[Node, str]:
    """A constant is a copy of its array, so it is known by a sample of its elements."""

    def sample(array: Any) -> tuple[Any, ...]:
        return array.size, array.dtype, array.flat[:: max(1, array.size // 16)].tobytes()

    names = {sample(view): n for n, a in arrays if a.dtype != object for view in (a.T, a)}
    constants = (item for item in graph.nodes() if item.array is not None)
    return {item: name for item in constants if (name := names.get(sample(item.array)))}


def _named_arrays(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yields the arrays in nested dicts, lists and tuples, with names such as `layers.0.w`."""
    if type(value) is np.ndarray and value.ndim and value.size:
        yield name, value
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= _MOST_NAMED:
        given: Any = value
        for key, item in given.items() if isinstance(value, dict) else enumerate(given):
            yield from _named_arrays(item, f"{name}.{key}" if name else str(key), depth - 1)
