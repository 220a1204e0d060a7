"""Reads checkpoints: GGUF files, and Hugging Face folders or names."""

from pathlib import Path
from typing import Any

from qcc.llm.checkpoints import hub
from qcc.llm.checkpoints.checkpoint import Checkpoint
from qcc.llm.checkpoints.folder import Folder
from qcc.support import files
from qcc.support.errors import InvalidValue


def open_checkpoint(source: Any, weights: bool = True) -> Checkpoint:
    """Without `weights`, a name's tensors are not downloaded."""
    path = files.as_path(source, "source").expanduser()
    with files.accessing(path):
        name = hub.Name.parsed(source) if isinstance(source, str) and not path.exists() else None
        path = hub.fetched(name, weights, _check_settings) if name else path
        path.stat()
    if path.is_dir():
        return Folder(path)
    if files.suffix(path) in (".safetensors", ".json", ".bin"):
        raise InvalidValue(f"{path}: give the folder that holds it, with its config.json")
    from qcc.llm.checkpoints.gguf_model import GgufModel

    return GgufModel(path)


def _check_settings(path: Path) -> None:
    folder = Folder(path)
    with folder.reading():
        folder.architecture()
