"""Parses the header of a GGUF file, and checks every length in it against the file's.

The `gguf` package supplies the tables of types. Its own reader makes an array of each string, which
for a vocabulary takes seconds and hundreds of megabytes, and it trusts the file's counts.
"""

import math
import struct
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np

from qcc.support.errors import InvalidFile, InvalidValue
from qcc.symbolic.dtypes import Array

_KIND = gguf.GGUFValueType
_SCALARS = {
    _KIND.UINT8: "B", _KIND.INT8: "b", _KIND.UINT16: "H", _KIND.INT16: "h", _KIND.UINT32: "I",
    _KIND.INT32: "i", _KIND.UINT64: "Q", _KIND.INT64: "q", _KIND.FLOAT32: "f", _KIND.FLOAT64: "d",
    _KIND.BOOL: "?",
}  # fmt: skip
_LENGTH = struct.Struct("<Q")
_MOST_ENTRIES, _MOST_STRINGS, _LONGEST_STRING, _MOST_AXES = 2**16, 2**22, 2**26, 4


@dataclass(frozen=True)
class Tensor:
    type: str
    shape: tuple[int, ...]
    data: Array
    """Its bytes, in rows."""


@dataclass(frozen=True)
class Strings:
    """An array of strings, which is decoded only if it is needed."""

    data: Array
    count: int

    def decoded(self) -> list[str]:
        reader = _Reader(self.data)
        return [reader.string() for _ in range(self.count)]


class _Reader:
    def __init__(self, data: Array):
        self.data, self.view, self.at = data, data.data, 0

    def skip(self, size: int) -> int:
        start, self.at = self.at, self.at + size
        if self.at > len(self.view):
            raise InvalidFile(
                f"truncated or damaged: it needs {self.at} bytes, and has {len(self.view)}"
            )
        return start

    def scalar(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.view, self.skip(struct.calcsize(code)))[0]

    def count(self, code: str, most: int, what: str) -> int:
        if (number := self.scalar(code)) > most:
            raise InvalidFile(f"damaged: it claims {number} {what}, and at most {most} are read")
        return number

    def string(self) -> str:
        size = _LENGTH.unpack_from(self.view, self.skip(8))[0]
        start = self.skip(size)
        if size > _LONGEST_STRING:
            raise InvalidFile(f"damaged: it has a string of {size} bytes")
        return str(self.view[start : self.at], "utf-8", "replace")

    def value(self) -> Any:
        if (kind := self.scalar("I")) == _KIND.ARRAY:
            return self._array(self.scalar("I"))
        return self.string() if kind == _KIND.STRING else self.scalar(self._code(kind))

    def _code(self, kind: Any) -> str:
        if kind not in _SCALARS:
            raise InvalidFile(f"damaged: a setting has the type {kind}")
        return _SCALARS[kind]

    def _array(self, kind: int) -> Array | Strings:
        if kind != _KIND.STRING:
            dtype = np.dtype(f"<{self._code(kind)}")
            return self.data[self.skip(self.scalar("Q") * dtype.itemsize) : self.at].view(dtype)
        count, start = self.count("Q", _MOST_STRINGS, "strings"), self.at
        at, end, view, length = start, len(self.view) - 8, self.view, _LENGTH.unpack_from
        for _ in range(count):
            at += 8 + (length(view, at)[0] if at <= end else 0)
        self.skip(at - start)
        return Strings(self.data[start:at], count)


def parse(data: Array) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns a file's settings, and its tensors, which are views of the data."""
    reader = _Reader(data)
    if bytes(data[:4]) != b"GGUF":
        is_pointer = bytes(data[:12]) == b"version http"
        raise InvalidFile("a Git LFS pointer, not the model" if is_pointer else "not a GGUF file")
    reader.skip(4)
    if (version := reader.scalar("I")) not in (2, 3):
        raise InvalidValue(
            f"GGUF version {version} is not supported; qcc reads little-endian 2 and 3"
        )
    tensors, entries = (reader.count("Q", _MOST_ENTRIES, what) for what in ("tensors", "settings"))
    settings = {reader.string(): reader.value() for _ in range(entries)}
    places = {reader.string(): _place(reader) for _ in range(tensors)}
    alignment = settings.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise InvalidFile(f"damaged: its alignment is {alignment!r:.40}, which is no power of two")
    if len(places) < tensors or len(settings) < entries:
        raise InvalidFile("damaged: two of its tensors, or of its settings, have one name")
    content = data[reader.at + -reader.at % alignment :]
    found = {name: _tensor(name, content, *place) for name, place in places.items()}
    extents = [(start, found[name].data.size, name) for name, (_, _, start) in places.items()]
    _check_layout(sorted(extents), content, alignment)
    return settings, found


def _check_layout(extents: list[tuple[int, int, str]], content: Array, alignment: int) -> None:
    """The format has no checksum, but a damaged offset, shape or type shows in the layout: tensors
    are aligned, and no more than padding lies between them."""
    end, previous = 0, None
    for start, size, name in extents:
        if start % alignment:
            problem = f"starts at {start}, which is no multiple of its alignment, {alignment}"
        elif start < end:
            problem = f"overlaps {previous!r}"
        elif start - end >= alignment and content[end:start].any():
            problem = f"follows {start - end} bytes of data that belong to no tensor"
        else:
            end, previous = start + size, name
            continue
        raise InvalidFile(f"damaged: the tensor {name!r} {problem}")


def _place(reader: _Reader) -> tuple[tuple[int, ...], int, int]:
    shape = [reader.scalar("Q") for _ in range(reader.count("I", _MOST_AXES, "axes"))]
    return tuple(shape[::-1]) or (1,), reader.scalar("I"), reader.scalar("Q")


def _tensor(name: str, content: Array, shape: tuple[int, ...], number: Any, start: int) -> Tensor:
    if number not in gguf.GGML_QUANT_SIZES:
        raise InvalidValue(f"the tensor {name!r} has the type {number}, which is not supported")
    (elements, size), rows = gguf.GGML_QUANT_SIZES[number], math.prod(shape[:-1])
    length = shape[-1] // elements * size
    if shape[-1] % elements or not all(shape):
        raise InvalidFile(f"damaged: the tensor {name!r} cannot have shape {shape}")
    if start + rows * length > len(content):
        raise InvalidFile(
            f"truncated or damaged: the tensor {name!r} lies past the end of the file"
        )
    data = content[start : start + rows * length].reshape(rows, length)
    return Tensor(gguf.GGMLQuantizationType(number).name, shape, data)
