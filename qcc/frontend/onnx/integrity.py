"""Finds damage that leaves a model readable by protobuf."""

from collections import Counter
from functools import cache
from typing import Any

import onnx
from google.protobuf.message import Message

from qcc.support.errors import InvalidFile

_PROSE = "doc_string", "metadata_props", "producer_name", "producer_version", "denotation"
"""These say nothing of what a model computes, and some exporters write them in other encodings."""


def check_integrity(proto: onnx.ModelProto, name: str) -> None:
    try:
        _check_names(proto)
        _check_single_assignment(proto.graph)
    except InvalidFile as error:
        raise InvalidFile(f"{name}: {error}") from None


def _check_single_assignment(graph: onnx.GraphProto) -> None:
    """An initializer may also be listed as an input."""
    made = [name for node in graph.node for name in node.output if name]
    constants = {tensor.name for tensor in graph.initializer}
    inputs = {item.name for item in graph.input} - constants
    for name, count in Counter([*inputs, *constants, *made]).items():
        if count > 1:
            raise InvalidFile(f"{name!r} is defined {count} times")


def _check_names(message: Any) -> None:
    """Protobuf gives bytes for a string that is not UTF-8."""
    for name, is_message in _fields_with_names(message.DESCRIPTOR):
        value = getattr(message, name)
        if isinstance(value, Message):
            items = [value] if message.HasField(name) else []
        else:
            items = [value] if isinstance(value, str | bytes) else value
        for item in items:
            if is_message:
                _check_names(item)
            elif isinstance(item, bytes):
                raise InvalidFile(
                    f"the {name} {item!r:.60} of a {message.DESCRIPTOR.name} is not UTF-8"
                )


@cache
def _fields_with_names(descriptor: Any) -> list[tuple[str, bool]]:
    """Returns the fields that are strings or messages, and whether each is a message."""
    return [
        (field.name, field.type == field.TYPE_MESSAGE)
        for field in descriptor.fields
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name not in _PROSE
    ]
