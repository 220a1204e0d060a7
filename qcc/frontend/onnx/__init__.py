"""Translates an ONNX model into a graph. Only this package imports `onnx`."""

from pathlib import Path

import onnx

from qcc.frontend.builders import assignment, conform
from qcc.frontend.graph import Graph, Node, solving
from qcc.frontend.import_options import ImportOptions
from qcc.frontend.onnx.inputs import Inputs, NeedsSizes
from qcc.frontend.onnx.integrity import check_integrity
from qcc.frontend.onnx.model import Mapped, Model, parse
from qcc.frontend.onnx.nodes import translate_nodes
from qcc.frontend.onnx.support import check_support
from qcc.frontend.onnx.values import as_node
from qcc.frontend.solving import solved
from qcc.runtime.signature import SEED, SizeArgument
from qcc.support.errors import Error, InvalidFile, InvalidValue
from qcc.symbolic import shapes

__all__ = ["parse", "translate"]


def translate(
    proto: onnx.ModelProto,
    mapped: Mapped,
    path: Path | None,
    options: ImportOptions,
) -> Graph:
    """When an input turns out to decide a shape, this starts again, with its elements as sizes."""
    check_integrity(proto, str(path or "the model"))
    check_support(model := Model(proto, mapped, path, options))
    sized: set[str] = set()
    while True:
        try:
            with solving() as known:
                known.broadcasts_late = options.occasion.broadcasts_late
                graph = _graph(model, Inputs(model, options.fixed, sized))
                options.warn_if_unused(model.has_row_scales)
                return solved(graph, known, merge_aliases=True)
        except NeedsSizes as needed:
            model, sized = Model(proto, mapped, path, options), sized | needed.names


def _graph(model: Model, inputs: Inputs) -> Graph:
    graph = model.proto.graph
    translate_nodes(model, graph.node, model.opset)
    if not graph.output:
        raise InvalidFile(f"{model.name}: the graph has no output")
    try:
        results = tuple(as_node(model.value(item.name)) for item in graph.output)
    except Error as error:
        raise type(error)(f"{model.name}: {error}") from None
    names = {
        value: name
        for name, value in model.values.items()
        if isinstance(value, Node) and value.array is not None and value.array.size > 1
    }
    seed = model.fresh("seed").replace("#", "_") if "seed" in inputs.nodes else "seed"
    aliases = dict(model.occasion.aliases)
    kept = [number for number in range(len(results)) if number not in aliases]
    return Graph(
        "model",
        inputs.nodes,
        tuple(results[number] for number in kept),
        names,
        outputs=tuple(graph.output[number].name for number in kept),
        updates=dict(_update(inputs, number, results[own]) for own, number in aliases.items()),
        recognize_operators=True,
        precision=model.precision,
        size_arguments=(SizeArgument(len(inputs.nodes), seed, SEED),) * model.is_random,
        size_elements=tuple(inputs.elements),
    )


def _update(inputs: Inputs, number: int, result: Node) -> tuple[str, Node]:
    name, node = list(inputs.nodes.items())[number]
    shown = f"{result.dtype}{shapes.show(result.shape)}"
    why = f"out: a result of {shown} cannot be written over the input {name!r}"
    if len(result.shape) == len(node.shape):
        result = conform.to_shape(result, node.shape, why)
    if result.memory != node.memory:
        raise InvalidValue(why)
    return name, assignment.replaced(node, result)
