"""Where an op comes from: a source line, and the name that its author knows it by."""

from functools import lru_cache

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, NameLoc, StringAttr
from xdsl.ir import Operation


@lru_cache(maxsize=1024)
def location(file: str, line: int, name: str = "") -> FileLineColLoc | NameLoc:
    source = FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(0))
    return NameLoc(StringAttr(name), source) if name else source


def source_of(op: Operation) -> tuple[str, int] | None:
    """The line of an ONNX node is 0. A module of PyTorch's own has no file either."""
    at = op.location.location if isinstance(op.location, NameLoc) else op.location
    return (at.filename.data, at.line.data) if isinstance(at, FileLineColLoc) else None


def name_of(op: Operation) -> str:
    return op.location.desc.data if isinstance(op.location, NameLoc) else ""
