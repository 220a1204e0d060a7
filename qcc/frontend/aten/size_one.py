"""Finds the run-time sizes at whose value of 1 an exported graph is not its model.

`torch.export` reasons as if each such size were 2 or more. So `squeeze()` keeps its axis, and
`if n > 1` is true and leaves no guard. Refusing every 1 would refuse a batch of one, and many
branches are only shortcuts, such as the causal mask that one query does not need. So the graph and
the model are both run at those sizes, on random inputs, and compared.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from qcc.frontend.aten.importer import fake_of
from qcc.frontend.aten.symbols import expression

_SCALES = 1, -1, 300, -300
"""Floats are tried with both signs, and large, so that a `relu` or a `clamp` shows."""
_MOST_COMBINED = 3
"""So many sizes are tried in every combination, and more only one at a time and all at once."""

Run = Callable[[list[Any]], list[Any]]


def diverging(program: ExportedProgram, module: torch.nn.Module | None) -> list[tuple[Any, ...]]:
    """Returns the groups of symbols that must not all be 1. `program` must be functional. With no
    module, the model is the graph itself, as eager mode runs it."""
    squeezes = any(map(_squeezes_run_time_size, program.graph.nodes))
    if module is None and not squeezes:
        return []
    fakes = [fake_of(node) for node in user_inputs(program)]
    examples = _example_sizes(fakes)
    exported = partial(_run_graph, _WithExportedRanks, program)
    if module is None:
        model = partial(_run_graph, fx.Interpreter, program)
    else:
        model = partial(_run_module, module, program)
    found: list[tuple[Any, ...]] = []
    for group in _groups(list(examples)):
        if any(set(smaller) <= set(group) for smaller in found):
            continue
        for inputs in _samples(fakes, examples | dict.fromkeys(group, 1)):
            actual, expected = _outcome(exported, inputs), _outcome(model, inputs)
            # If both refuse these inputs nothing is learned, and a squeeze stays suspect.
            if squeezes if actual is expected is None else not _agree(actual, expected):
                found.append(group)
                break
    return found


def _is_squeeze(node: fx.Node) -> bool:
    return getattr(node.target, "_opname", None) in ("squeeze", "squeeze_copy")


def _squeezes_run_time_size(node: fx.Node) -> bool:
    if not _is_squeeze(node):
        return False
    given: Any = node.args
    shape = fake_of(given[0]).shape
    axes = pytree.tree_leaves(given[1]) if given[1:] and shape else range(len(shape))
    return any(isinstance(shape[axis], torch.SymInt) for axis in axes)


class _WithExportedRanks(fx.Interpreter):
    """Runs a graph as qcc reads it: a squeeze drops only the axes that it dropped in the export."""

    def run_node(self, n: fx.Node) -> Any:
        if not _is_squeeze(n):
            return super().run_node(n)
        source: Any = n.args[0]
        x, fake, result = self.env[source], fake_of(source), fake_of(n)
        sizes = dict(zip(map(expression, fake.shape), x.shape, strict=True))
        return x.reshape([sizes[expression(size)] for size in result.shape])


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def _example_sizes(fakes: Sequence[Any]) -> dict[Any, int]:
    """Returns the value at which each symbol was exported."""
    numbers = (n for fake in fakes for n in getattr(fake, "shape", [fake]))
    return {
        symbol: int(number.node.shape_env.backed_var_to_val.get(symbol, 2))
        for number in numbers
        if isinstance(number, torch.SymInt)
        for symbol in sorted(expression(number).free_symbols, key=str)
    }


def _groups(symbols: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    counts = range(1, len(symbols) + 1) if len(symbols) <= _MOST_COMBINED else (1, len(symbols))
    for count in counts:
        yield from combinations(symbols, count)


def _samples(fakes: Sequence[Any], sizes: Mapping[Any, int]) -> Iterator[list[Any]]:
    def value(number: Any) -> Any:
        return int(expression(number).subs(sizes)) if isinstance(number, torch.SymInt) else number

    def sample(fake: Any, scale: float, generator: torch.Generator) -> Any:
        if not isinstance(fake, torch.Tensor):
            return value(fake)
        normal = torch.randn([max(value(size), 0) for size in fake.shape], generator=generator)
        # 0 and 1 are valid as indices and as flags. Most are 1, so that a mask hides little.
        drawn = normal * scale if fake.is_floating_point() else normal > -1
        return drawn.to(fake.device, fake.dtype)

    has_floats = any(isinstance(fake, torch.Tensor) and fake.is_floating_point() for fake in fakes)
    for scale in _SCALES if has_floats else _SCALES[:1]:
        generator = torch.Generator().manual_seed(0)
        yield [sample(fake, scale, generator) for fake in fakes]


def _outcome(run: Run, inputs: list[Any]) -> list[Any] | None:
    """Returns the results and then the inputs as they were left, or None after an error."""
    own = pytree.tree_map_only(torch.Tensor, torch.clone, inputs)
    try:
        with torch.no_grad():
            return [leaf for leaf in (*run(own), *own) if leaf is not None]
    except Exception:  # it runs the user's code
        return None


def _run_module(module: torch.nn.Module, program: ExportedProgram, inputs: list[Any]) -> list[Any]:
    tree: Any = program.call_spec.in_spec
    given, named = pytree.tree_unflatten(inputs, tree)
    return pytree.tree_leaves(module(*given, **named))


def _run_graph(
    interpreter: type[fx.Interpreter], program: ExportedProgram, inputs: list[Any]
) -> list[Any]:
    signature, state = program.graph_signature, {**program.state_dict, **program.constants}
    users = dict(zip((node.name for node in user_inputs(program)), inputs, strict=True))
    arguments = [
        users[spec.arg.name] if spec.kind == InputKind.USER_INPUT else state[spec.target or ""]
        for spec in signature.input_specs
    ]
    outputs = interpreter(program.graph_module).run(*arguments, enable_io_processing=False)
    results: list[Any] = []
    for output, spec in zip(outputs, signature.output_specs, strict=True):
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            users[spec.target or ""].copy_(output)
        else:
            results.append(output)
    return results


def _agree(actual: list[Any] | None, expected: list[Any] | None) -> bool:
    if actual is None or expected is None or len(actual) != len(expected):
        return False
    return all(map(_is_close, actual, expected))


def _is_close(actual: Any, expected: Any) -> bool:
    """A shortcut may round otherwise, so floats need agree only in half of their digits."""
    if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
        return type(actual) is type(expected) and actual == expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    precision = math.sqrt(torch.finfo(expected.dtype).eps)
    actual, expected = actual.double(), expected.double()
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=precision * largest, equal_nan=True)
