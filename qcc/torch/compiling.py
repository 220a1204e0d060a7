"""The back end. `inference` or AOTAutograd makes the graph functional, and what qcc can lower
becomes pieces."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from qcc.frontend.aten.importer import described, fake_of, note_bodies
from qcc.frontend.aten.storage import uses_storage_offset
from qcc.support import garbage
from qcc.support.errors import Error, InternalError, InvalidValue, reporting_bugs
from qcc.torch import aliasing, graph_breaks, inference, partitioning, reports
from qcc.torch.options import BackendOptions
from qcc.torch.piece import Piece

_MEMBER = re.compile(r"_(?:modules|parameters|buffers)\['(.*?)'\]")


@garbage.seldom_collected()
def backend(
    graph: fx.GraphModule, examples: Sequence[Any], *,
    options: Mapping[str, Any] | None = None, mode: str | None = None,
) -> Callable[..., Any]:  # fmt: skip
    """What `torch.compile(model, backend="qcc", options={...})` calls for each graph."""
    settings = BackendOptions.of(options, mode)
    graph_break = graph_breaks.around(graph)
    if graph_break and not settings.fallback:
        reports.note(graph_break)
    into_pieces = partial(_into_pieces, settings, graph_break is None)
    try:
        functional = inference.functional_graph(graph, examples)
        if functional is None:
            return _through_autograd(graph, examples, into_pieces, settings)
        written = aliasing.copied_into(functional.graph)
        compiled = into_pieces(functional, _static_inputs(graph.graph))
        return aliasing.guarded(aliasing.counting_writes(compiled, written), graph, written)
    except InternalError as error:
        return _left_to_pytorch(graph, error, settings)


def _through_autograd(
    graph: fx.GraphModule, examples: Sequence[Any],
    into_pieces: Callable[[fx.GraphModule, Mapping[int, str]], Callable[..., Any]],
    settings: BackendOptions,
) -> Callable[..., Any]:  # fmt: skip
    names = list(map(_input_name, graph.graph.find_nodes(op="placeholder")))

    def forward(module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return _boxed(into_pieces(module, _static_inputs_after_autograd(module.graph, names)))

    compile = aot_autograd(
        fw_compiler=forward, bw_compiler=_backward, keep_inference_input_mutations=True
    )
    written = aliasing.written_inputs(graph.graph)
    compiled = compile(graph, examples)
    if any(map(uses_storage_offset, graph.graph.nodes)):
        aliasing.guard_storage_offsets(graph.graph)
        # AOTAutograd gives a written input a new storage, in which its offset is lost.
        if _writes_an_input() and any(examples[number].storage_offset() for number in written):
            why = "it writes an input that starts inside its storage, and uses a storage offset"
            return _left_to_pytorch(graph, InvalidValue(why), settings)
    return aliasing.guarded(compiled, graph, written)


def _writes_an_input() -> bool:
    """`written_inputs` cannot tell under `inference_mode`, and then lists every tensor."""
    facts = TracingContext.get().fw_metadata
    return facts is None or any(info.mutates_data for info in facts.input_info)


def _left_to_pytorch(
    graph: fx.GraphModule, error: Error, options: BackendOptions
) -> fx.GraphModule:
    if not options.fallback:
        raise error
    reports.note(reports.Fallback("a graph", str(error), None))
    return graph


vars(backend)["reset"] = reports.forget_pieces  # `torch.compiler.reset` calls this


def _boxed(function: Callable[..., Any]) -> Callable[[list[Any]], Any]:
    def call(arguments: list[Any]) -> Any:
        return function(*arguments)

    vars(call)["_boxed_call"] = True
    return call


def _backward(module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    reports.note(reports.Fallback("a backward pass", "qcc compiles only forward passes", None))
    return _boxed(module.forward)


@reporting_bugs("the back end of torch.compile")
def _into_pieces(
    options: BackendOptions, is_whole: bool, module: fx.GraphModule, static: Mapping[int, str]
) -> Callable[..., Any]:
    """`is_whole` says that the graph is all of a function, with no break before or after it.
    `static` names the parameters and buffers, by their positions among the inputs."""
    graph = module.graph
    graph.eliminate_dead_code()
    note_bodies(module)
    partitioning.specialize(graph)
    symbols, device = partitioning.symbol_nodes(graph), partitioning.device_of(graph)
    weights = _weights(graph, static) if options.freezes else dict[str, str]()
    if is_whole and options.freeze and not weights:
        reports.warn_once(
            '"freeze" changes nothing in a graph that has no constant parameter or buffer'
        )
    refused, chosen = partitioning.choose(graph, symbols, device, options.fast)
    if refused and not options.fallback:
        raise InvalidValue(f'with "fallback": False, qcc cannot compile:{described(refused)}')
    for node, why in refused.items():
        reports.note(reports.Fallback.of(node, why))
    calls = partitioning.fused(module, chosen)  # which copies the graph
    copies = {node.name: node for node in module.graph.nodes}
    symbols = [copies[node.name] for node in symbols]
    for call in calls:
        given: Any = call.args
        stored = {n: getattr(module, a.target) for n, a in enumerate(given) if a.op == "get_attr"}
        literals = {n: value for n, value in stored.items() if isinstance(value, torch.Tensor)}
        frozen = {n: weights[a.name] for n, a in enumerate(given) if a.name in weights}
        part = module.get_submodule(str(call.target))
        piece = Piece(part, list(map(fake_of, symbols)), literals, frozen, device, options)
        call.op, call.target, call.args = "call_function", piece.run, (*given, *symbols)
        reports.track(piece)
    module.recompile()
    return module.forward


def _input_name(node: fx.Node) -> str:
    """Returns the name that an input of Dynamo's graph has in its module's `state_dict`."""
    source = getattr(node.meta.get("grapharg"), "source", None)
    return ".".join(_MEMBER.findall(getattr(source, "name", ""))) or node.name


def _static_inputs(graph: fx.Graph) -> dict[int, str]:
    """Returns the names of the parameters and buffers of Dynamo's graph, by their positions."""
    return {
        number: _input_name(node)
        for number, node in enumerate(graph.find_nodes(op="placeholder"))
        if node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    }


def _static_inputs_after_autograd(graph: fx.Graph, names: Sequence[str]) -> dict[int, str]:
    """AOTAutograd has other inputs than Dynamo, whose `names` these are: it unpacks subclasses."""

    def users_name(node: fx.Node) -> str:
        number: int | None = getattr(node.meta.get("desc"), "idx", None)
        return node.name if number is None else names[number]

    inputs, facts = graph.find_nodes(op="placeholder"), TracingContext.get().fw_metadata
    assert facts is not None
    return {number: users_name(inputs[number]) for number in facts.static_input_indices}


def _weights(graph: fx.Graph, static: Mapping[int, str]) -> dict[str, str]:
    """Returns the nodes of the parameters and buffers that the graph does not change, by name, and
    what the user calls each."""
    inputs = graph.find_nodes(op="placeholder")
    written = aliasing.copied_into(graph)
    unchanged = {inputs[number]: name for number, name in static.items() if number not in written}
    return {node.name: name for node, name in unchanged.items() if _is_static(fake_of(node))}


def _is_static(fake: Any) -> bool:
    return isinstance(fake, torch.Tensor) and all(type(size) is int for size in fake.shape)
