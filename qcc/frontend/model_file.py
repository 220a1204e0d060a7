"""An ONNX model, as the source of a program. Cached code needs only its digest, and no `onnx`."""

import hashlib
import tempfile
from abc import ABC, abstractmethod
from contextlib import suppress
from copy import copy
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from qcc.frontend.digest import GraphSource
from qcc.frontend.graph import Graph
from qcc.frontend.import_options import ImportOptions
from qcc.support import files, pages
from qcc.support.errors import InvalidFile, Unavailable

OLDEST_ONNX = 1, 19
"""An extra's floor binds only those who install the extra, so it is checked here too."""

_SMALLEST_MAPPED_MODEL = 2**26
"""In bytes. A smaller model's weights are copied, so that its file may then be overwritten."""
_LARGEST_COPY = 2**30
_CHUNK = 2**18
_EXTERNAL = b"\x0a\x08location"
"""The key that every tensor with external data has, as protobuf writes it."""


def is_model(source: Any) -> bool:
    """Whether it is ONNX's own object, or what `torch.onnx.export` returns."""
    return type(source).__name__ in ("ModelProto", "ONNXProgram")


class Importable(ABC):
    """A source that can be imported again, with other options."""

    options: ImportOptions

    @abstractmethod
    def with_options(self, options: ImportOptions) -> Any: ...


class _ModelObject(GraphSource, Importable):
    def __init__(self, graph: Graph, content: bytes, options: ImportOptions):
        super().__init__(graph)
        self._content, self.options = content, options

    def with_options(self, options: ImportOptions) -> "_ModelObject":
        graph = _importer().translate(*_importer().parse(self._content, ""), None, options)
        return _ModelObject(graph, self._content, options)


def of_object(source: Any, options: ImportOptions) -> GraphSource:
    """The model is copied, if a later call may need a second program."""
    proto = getattr(source, "model_proto", source)
    graph = _importer().translate(proto, {}, None, options)
    is_static = not graph.binders and all(node.is_static for node in graph.inputs.values())
    types = {node.memory for node in graph.inputs.values()}
    may_stay_in_place = any(node.memory in types for node in graph.results)
    size = sum(weight.array.nbytes for weight in graph.weights)
    if (is_static and not may_stay_in_place) or size > _LARGEST_COPY:
        return GraphSource(graph)
    return _ModelObject(graph, proto.SerializeToString(), options)


def _importer() -> ModuleType:
    try:
        from onnx import __version__ as installed

        from qcc.frontend import onnx
    except ImportError as error:
        raise Unavailable(
            f"ONNX models need the `onnx` extra: pip install '.[onnx]' in qcc's checkout ({error})"
        ) from None
    if tuple(map(int, installed.split(".")[:2])) < OLDEST_ONNX:
        oldest = ".".join(map(str, OLDEST_ONNX))
        raise Unavailable(
            f"onnx {installed} reads int4 and bfloat16 tensors as other types; "
            f"pip install 'onnx>={oldest}'"
        )
    return onnx


class ModelFile(Importable):
    """Keeps a model's file mapped, so that the program can show its IR after the file is gone."""

    def __init__(self, path: Path, options: ImportOptions):
        self.path, self.options = path, options
        self._imported: GraphSource | None = None
        hashed, tail, self._has_external_data = hashlib.sha256(), b"", False
        with files.accessing(path), path.open("rb") as file:
            self._mapping, self._absolute = pages.mapped(file), path.absolute()
            while chunk := file.read(_CHUNK):
                hashed.update(chunk)
                self._has_external_data |= _EXTERNAL in tail + chunk
                tail = chunk[-len(_EXTERNAL) :]
        self._digest = hashed.digest()

    def with_options(self, options: ImportOptions) -> "ModelFile":
        """The weights that lie in other files are read again, and must be as they were."""
        if self._has_external_data and self._anew(self.options).digest() != self.digest():
            raise InvalidFile(f"{self.path}: its weights have changed since it was compiled")
        return self._anew(options)

    def _anew(self, options: ImportOptions) -> "ModelFile":
        other = copy(self)
        other.path, other.options, other._imported = self._absolute, options, None
        vars(other).pop("structure", None)
        return other

    @property
    def _source(self) -> GraphSource:
        if self._imported is None:
            graph = _importer().translate(*self._parsed(), self.path, self.options)
            self._imported = GraphSource(graph)
        return self._imported

    @property
    def graph(self) -> Graph:
        return self._source.graph

    @cached_property
    def structure(self) -> str:
        return self._source.structure

    def check_unchanged(self) -> None:
        if self._imported is not None:
            self._imported.check_unchanged()

    def _parsed(self) -> Any:
        """Parses the file in a call of its own, to free its bytes before the tensors are copied."""
        if len(mapping := self._mapping) >= _SMALLEST_MAPPED_MODEL:
            is_whole = pages.is_readable(np.frombuffer(mapping, np.uint8))
            if is_whole and hashlib.sha256(mapping).digest() == self._digest:
                return _importer().parse(mapping, self.path)
        for read in (self._absolute.read_bytes, self._read_mapping):
            with suppress(OSError):
                if hashlib.sha256(content := read()).digest() == self._digest:
                    return _importer().parse(content, self.path)
        raise InvalidFile(f"{self.path}: it has changed since it was compiled")

    def _read_mapping(self) -> bytes:
        """Has the system copy the mapping. If the file has shrunk, that fails with an error, where
        a copy in this process would end it with SIGBUS."""
        with tempfile.TemporaryFile(buffering=0) as spool:
            for start in range(0, len(self._mapping), _CHUNK):
                spool.write(self._mapping[start : start + _CHUNK])
            spool.seek(0)
            return spool.read()

    def digest(self) -> str:
        if self._has_external_data:  # which only the importer can find
            return self._source.digest()
        return repr((self._digest, self.path.stem, self.options))
