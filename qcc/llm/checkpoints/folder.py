"""A model in a Hugging Face folder: `config.json`, and safetensors in one file or in shards."""

import json
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from qcc.formats import Weight
from qcc.llm.checkpoints import architectures, quantization
from qcc.llm.checkpoints.checkpoint import Checkpoint, Names
from qcc.llm.config import Config, Options
from qcc.llm.text import vocabularies
from qcc.llm.text.tokenizer import Tokenizer
from qcc.support import files
from qcc.support.errors import Error, InvalidFile, InvalidValue, MissingFile
from qcc.symbolic.dtypes import F32, FLOATS, Array

_DTYPES = {
    "F64": "f8", "F32": "f4", "F16": "f2", "BF16": "bfloat16", "I64": "i8", "I32": "i4",
    "I16": "i2", "I8": "i1", "U32": "u4", "U8": "u1", "BOOL": "?", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
_PREFIXES = "model.", "language_model."
_NOT_TEXT = "vision_tower.", "multi_modal_projector."
_INDEX = "model.safetensors.index.json"


class Folder(Checkpoint):
    top_names = {"embedding": "embed_tokens", "norm": "norm", "head": "lm_head"}  # noqa: RUF012
    layer_prefix = "layers.{}."

    @cached_property
    def _settings(self) -> dict[str, Any]:
        if not (self.path / "config.json").exists():
            advice = "".join(f"; give {file}" for file in sorted(self.path.glob("*.gguf"))[:1])
            raise MissingFile(f"{self.path}: it has no config.json{advice}")
        return files.read_json(self.path / "config.json")

    @cached_property
    def _text_settings(self) -> dict[str, Any]:
        return architectures.text_settings(self._settings)

    @cached_property
    def config(self) -> Config:
        return architectures.config(self._text_settings)

    @cached_property
    def layer_names(self) -> Names:
        return architectures.layer_names(self._text_settings["model_type"])

    @property
    def is_tied(self) -> bool:
        has_head = any(name.startswith("lm_head.") for name in self.tensor_names)
        is_plain = (
            "lm_head.weight" in self.tensor_names
            and "lm_head.weight_scale" not in self.tensor_names
        )
        tied = self._text_settings.get("tie_word_embeddings")
        return bool(tied) and (not has_head or (is_plain and self._head_is_embedding()))

    def _head_is_embedding(self) -> bool:
        """Files that are marked as tied may hold a head all the same, which then counts."""
        head, embedding = (
            self._tensors.get(f"{name}.weight") for name in ("lm_head", "embed_tokens")
        )
        return (
            embedding is not None
            and head is not None
            and np.array_equal(head.view("u1"), embedding.view("u1"))
        )

    @cached_property
    def identity(self) -> str:
        tying = self._text_settings.get("tie_word_embeddings")
        return repr((super().identity, self._text_settings["model_type"], tying, self._scheme))

    @cached_property
    def _scheme(self) -> dict[str, Any]:
        beside, own = (
            self.path / "quantize_config.json",
            Options(self._settings).table("quantization_config"),
        )
        return own or (
            {"quant_method": "gptq", **files.read_json(beside)} if beside.exists() else {}
        )

    @cached_property
    def _tensors(self) -> dict[str, Array]:
        every = (
            (_plain_name(n), t) for shard in self._shards() for n, t in self._read(shard).items()
        )
        return {n: t for n, t in every if not (n.startswith(_NOT_TEXT) or n.endswith(".inv_freq"))}

    @cached_property
    def tensor_names(self) -> Collection[str]:
        return self._tensors.keys()

    def _shards(self) -> list[Path]:
        whole, index = self.path / "model.safetensors", self.path / _INDEX
        if whole.exists() or not index.exists():
            found = [whole] if whole.exists() else list(self.path.glob("*.safetensors"))
            if len(found) != 1:
                raise MissingFile(f"{self.path}: it has neither model.safetensors nor {_INDEX}")
            return found
        names = Options(files.read_json(index)).table("weight_map").values()
        for name in names:
            if not isinstance(name, str) or Path(name).name != name or name == ".." or "\0" in name:
                raise InvalidFile(f"{index}: a shard must be a file beside it, got {name!r:.80}")
        return [self.path / name for name in sorted(set(names))]

    def _read(self, path: Path) -> dict[str, Array]:
        """The library checks the file. Its arrays would be copies, so these are views instead."""
        data = self.map(path)
        try:
            safetensors.safe_open(path, "numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise InvalidFile(
                f"{path}: truncated or damaged, or not safetensors: {error}"
            ) from None
        start, found = 8 + int.from_bytes(data[:8], "little"), dict[str, Array]()
        for name, entry in json.loads(data[8:start].tobytes()).items():
            if name != "__metadata__":
                if entry["dtype"] not in _DTYPES:
                    raise InvalidValue(
                        f"{path}: {name} is {entry['dtype']}, which is not supported"
                    )
                content = data[start:][slice(*entry["data_offsets"])]
                found[name] = content.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        return found

    def tokenizer(self) -> Tokenizer | None:
        return vocabularies.of_folder(self.path)

    def _vector(self, name: str, role: str) -> Array:
        if (values := self._tensors[name]).dtype not in FLOATS:
            raise InvalidValue(f"{name} must be floats, and is {values.dtype}")
        is_offset = role.endswith("norm") and self._text_settings["model_type"] == "gemma3_text"
        return values.astype(F32) + 1 if is_offset else values.astype(F32)

    def _matrix(self, stem: str, role: str) -> Array | Weight:
        own = (name for name in self._by_stem.get(stem, ()) if not name.endswith(".bias"))
        parts = {name.rpartition(".")[2]: self._tensors[self.take(name)] for name in own}
        if parts.keys() <= {"weight"}:
            return self._tensors[self.take(f"{stem}.weight")]
        try:
            return quantization.read(self._scheme, parts, self._shape(role))
        except Error as error:
            raise type(error)(f"{stem}: {error}") from None

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self._tensors:
            found.setdefault(name.rpartition(".")[0], []).append(name)
        return found


def _plain_name(name: str) -> str:
    """Drops the names of the modules around the text model, which differ between classes."""
    while name.startswith(_PREFIXES):
        name = name.partition(".")[2]
    return name
