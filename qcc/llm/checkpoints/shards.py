"""Finds the safetensors files of a Hugging Face folder."""

from pathlib import Path
from typing import Any, NamedTuple

from qcc.llm.checkpoints import adapter
from qcc.llm.settings import FileSettings
from qcc.support import files
from qcc.support.errors import InvalidFile, MissingFile

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Shards(NamedTuple):
    paths: list[Path]
    listed: list[str]
    """The tensors that their index promises, if there is one."""


def find(folder: Path, settings: dict[str, Any]) -> Shards:
    main = _main_file(folder, settings)
    if main.suffix != ".json":
        return Shards([main], [])
    places = FileSettings(files.read_json(main)).table("weight_map")
    return Shards(sorted({_beside(main, name) for name in places.values()}), list(places))


def _main_file(folder: Path, settings: dict[str, Any]) -> Path:
    """Returns the file that has the tensors, or else their index."""
    if named := settings.get("transformers_weights"):
        return _beside(folder / "config.json", named)
    for name in _WHOLE, _INDEX:
        if (folder / name).exists():
            return folder / name
    others = [path for path in folder.glob("*.safetensors") if path.name != adapter.TENSORS]
    if len(others) != 1:
        raise MissingFile(f"{folder}: it has neither {_WHOLE} nor {_INDEX}")
    return others[0]


def _beside(path: Path, name: Any) -> Path:
    if not isinstance(name, str) or Path(name).name != name or name == ".." or "\0" in name:
        raise InvalidFile(f"{path}: a shard must be a file beside it, got {name!r:.80}")
    return path.parent / name
