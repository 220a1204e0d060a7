"""Reads checkpoints: GGUF files, and Hugging Face folders or names."""

import re
from pathlib import Path
from typing import Any

from qcc.llm.checkpoints import adapter
from qcc.llm.checkpoints.checkpoint import Checkpoint
from qcc.support import files
from qcc.support.errors import InvalidValue, MissingFile, Unavailable
from qcc.support.extras import require

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(\w[\w./-]*\.gguf))?", re.ASCII | re.IGNORECASE)
_TEXT_FILES = ["*.json", "*.jinja"]


def open_checkpoint(source: Any, weights: bool = True) -> Checkpoint:
    """Without `weights`, a name's tensors are not downloaded."""
    path = files.as_path(source, "source").expanduser()
    with files.accessing(path):
        if isinstance(source, str) and not path.exists() and (name := _NAME.fullmatch(source)):
            if files.suffix(name[1]) != ".gguf":
                path = _downloaded(name[1], name[2], weights)
        path.stat()
    if path.is_dir():
        from qcc.llm.checkpoints.folder import Folder

        return Folder(path)
    if files.suffix(path) in (".safetensors", ".json", ".bin"):
        raise InvalidValue(f"{path}: give the folder that holds it, with its config.json")
    from qcc.llm.checkpoints.gguf_model import GgufModel

    return GgufModel(path)


def _downloaded(name: str, file: str | None, weights: bool) -> Path:
    """Returns a model's place in the hub's cache. One that is there needs no network."""
    require("llm", "models from the hub", "huggingface_hub")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError

    patterns = [*_TEXT_FILES, *["model*.safetensors", adapter.TENSORS] * weights]
    if file:
        patterns = [re.sub(r"-\d{5}-of-", "-*-of-", file)]
    for offline in True, False:
        try:
            folder = Path(
                snapshot_download(name, allow_patterns=patterns, local_files_only=offline)
            )
        except (OSError, ValueError) as error:
            if offline:
                continue
            is_unknown = isinstance(error, HfHubHTTPError) and error.response.status_code < 500
            cause = str(error).strip().splitlines()[0]
            raise (MissingFile if is_unknown else Unavailable)(
                f"{name}: no such file or folder, and the hub did not give it: {cause}"
            ) from None
        if not offline or _is_whole(folder, file, weights):
            return folder / (file or "")
    raise AssertionError("the second attempt returns or raises")


def _is_whole(folder: Path, file: str | None, weights: bool) -> bool:
    """Whether an earlier download finished. A shard's name says how many there are."""
    is_adapted = weights and not file and (folder / adapter.SETTINGS).exists()
    if is_adapted and not (folder / adapter.TENSORS).exists():
        return False
    pattern = re.sub(r"-\d{5}-of-", "-*-of-", file) if file else "model*.safetensors"
    found = list(folder.glob(pattern if weights or file else "tokenizer.json"))
    count = re.search(r"-of-(\d+)\.", found[0].name) if found else None
    return len(found) >= (int(count[1]) if count else 1) and bool(
        file or (folder / "config.json").exists()
    )
