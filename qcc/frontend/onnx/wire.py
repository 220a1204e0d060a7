"""Takes the large weights out of a model's bytes, which protobuf's parser would copy twice."""

from collections.abc import Callable, Iterator

from qcc.frontend.graph import SMALLEST_MAPPED

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
"""The numbers of these fields in ModelProto, GraphProto and TensorProto."""
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def without_weights(model: memoryview) -> tuple[bytes, list[memoryview | None]]:
    """Returns a model without its large initializers' data, and for each initializer in order a
    view of what was taken from it. Damage raises a `LookupError`."""
    taken: list[memoryview | None] = []

    def of_data(data: memoryview) -> bytes:
        taken[-1] = data if len(data) >= SMALLEST_MAPPED else None
        return b"" if taken[-1] else bytes(data)

    def of_initializer(tensor: memoryview) -> bytes:
        taken.append(None)
        return _rewritten(tensor, _RAW_DATA, of_data)

    def of_graph(graph: memoryview) -> bytes:
        return _rewritten(graph, _INITIALIZER, of_initializer)

    return _rewritten(model, _GRAPH, of_graph), taken


def _rewritten(message: memoryview, number: int, change: Callable[[memoryview], bytes]) -> bytes:
    """Returns a message in which each field with this number has been changed."""
    wanted, parts = number << 3 | _DELIMITED, list[bytes | memoryview]()
    for tag, whole, payload in _fields(message):
        if tag == wanted:
            parts += [_encoded(tag), _encoded(len(changed := change(payload))), changed]
        else:
            parts.append(whole)
    return b"".join(parts)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Yields each field's tag, all of its bytes, and its payload."""
    start = 0
    while start < len(message):
        tag, at = _varint(message, start)
        if tag & 7 == _VARINT:
            end = _varint(message, at)[1]
        elif tag & 7 == _DELIMITED:
            length, at = _varint(message, at)
            end = at + length
        else:
            end = at + _FIXED_BYTES[tag & 7]
        if end > len(message):
            raise IndexError("a field runs past the end of its message")
        yield tag, message[start:end], message[at:end]
        start = end


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Returns a number, and where it ends."""
    value = 0
    for place, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    raise IndexError("a number does not end")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encoded(value >> 7)
