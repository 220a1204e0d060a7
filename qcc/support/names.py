"""Names that are valid in IR, in LLVM and in C."""

import re
from pathlib import PureWindowsPath


def identifier(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return name if name[:1].isalpha() else f"graph{name}"


def without_folder(place: str) -> str:
    """Shortens a source file's path, or an ONNX node's `PATH: node NAME`, to start at the file."""
    path, separator, node = place.partition(": node ")
    return PureWindowsPath(path).name + separator + node  # it splits at either kind of slash
