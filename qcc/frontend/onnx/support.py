"""Finds, before anything is translated, all that a model has and qcc lacks."""

from collections import defaultdict
from collections.abc import Iterable

import onnx

from qcc.frontend.onnx import bodies, carried_sequences, control
from qcc.frontend.onnx.model import MAX_NODES, Model
from qcc.frontend.onnx.operation import key_of, label_of
from qcc.frontend.onnx.operators import OPERATORS
from qcc.support.errors import InvalidValue

FIRST_OPSET, LAST_OPSET = 7, 29
NESTING = {"If": control.branch, "Loop": carried_sequences.loop, "Scan": control.scan}
"""The operators that have graphs of their own."""


def check_support(model: Model) -> None:
    """A branch of an `If` is left until it is known to be needed."""
    used: dict[tuple[str, str, str], int] = {}
    if (count := _count(model, model.proto.graph.node, used, 0)) > MAX_NODES:
        raise InvalidValue(f"{model.name}: {count} nodes, and the limit is {MAX_NODES}")
    nodes = [*model.proto.graph.node, *(node for key in used for node in model.functions[key].node)]
    nodes = [node for node in nodes if not model.function_of(node)]
    standard = {node.op_type for node in nodes if key_of(node) == node.op_type}
    unknown: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        is_own = key_of(node) in OPERATORS or key_of(node) in NESTING
        if not (is_own or bodies.schema_with_body(node, LAST_OPSET)):
            unknown[key_of(node)].append(label_of(node))
    if unknown:
        lines = "".join(f"\n  {key}: {', '.join(labels)}" for key, labels in unknown.items())
        raise InvalidValue(f"{model.name}: unsupported operators, with their nodes:{lines}")
    if not all(_is_current(kind, model.opset) for kind in standard):
        raise InvalidValue(
            f"{model.name}: opset {model.opset}, and qcc reads {FIRST_OPSET} to {LAST_OPSET}; "
            "onnx.version_converter can convert it"
        )


def _count(
    model: Model,
    nodes: Iterable[onnx.NodeProto],
    known: dict[tuple[str, str, str], int],
    depth: int,
) -> int:
    """Counts nodes as they will be once the local functions are inlined."""
    if depth > bodies.MAX_DEPTH:
        raise InvalidValue(f"{model.name}: {bodies.TOO_DEEP}")
    count = 0
    for node in nodes:
        key = node.domain, node.op_type, node.overload
        if (function := model.function_of(node)) and key not in known:
            known[key] = _count(model, function.node, known, depth + 1)
        graphs = (item.g for item in node.attribute if item.HasField("g"))
        count += known.get(key, 1) + sum(_count(model, g.node, known, depth + 1) for g in graphs)
    return count


def _is_current(kind: str, opset: int) -> bool:
    """Returns whether qcc reads an operator at this opset. One before `FIRST_OPSET` will do if the
    operator has not changed since."""
    if opset >= FIRST_OPSET:
        return opset <= LAST_OPSET
    first = next((n for n in (FIRST_OPSET, 11) if onnx.defs.has(kind, n)), None)
    return first is not None and onnx.defs.get_schema(kind, first).since_version <= opset
