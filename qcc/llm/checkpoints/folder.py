"""A model in a Hugging Face folder: `config.json`, and safetensors in one file or in shards, and
perhaps an adapter."""

import os
import re
from collections.abc import Collection, Generator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qcc.formats import Weight
from qcc.llm.checkpoints import adapter, architectures, quantization, safetensors_file, shards
from qcc.llm.checkpoints.adapter import Adapter
from qcc.llm.checkpoints.checkpoint import Checkpoint, Names
from qcc.llm.config import Config, FileSettings
from qcc.llm.text import vocabularies
from qcc.llm.text.tokenizer import Tokenizer
from qcc.support import files
from qcc.support.arrays import as_bytes
from qcc.support.errors import Error, InvalidFile, InvalidValue, MissingFile
from qcc.symbolic.dtypes import F32, FLOATS, Array

_PREFIXES = "base_model.", "model.", "language_model."
_NOT_TEXT = "vision_tower.", "multi_modal_projector."
_NOT_WEIGHTS = re.compile(
    r"\.(inv_freq|(input|output|activation|q|k|v|kv|prob)_(scale|zero_point))$"
)
"""RoPE's frequencies follow from the settings. The fixed scales serve engines that round
activations, keys and values to 8 bits, and qcc's own rounding is finer."""


class Folder(Checkpoint):
    top_names = {"embedding": "embed_tokens", "norm": "norm", "head": "lm_head"}  # noqa: RUF012
    layer_prefix = "layers.{}."

    @cached_property
    def _settings(self) -> dict[str, Any]:
        if not (self.path / "config.json").exists():
            advice = "".join(f"; give {file}" for file in sorted(self.path.glob("*.gguf"))[:1])
            if (self.path / adapter.SETTINGS).exists():
                advice = "; put this adapter's files in the folder of its base model, and give that"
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
        if not self._text_settings.get("tie_word_embeddings"):
            return False
        parts = self._matrix_parts("lm_head")
        return not parts or (parts == ["weight"] and self._head_is_embedding())

    def _head_is_embedding(self) -> bool:
        """Files that are marked as tied may hold a head all the same, which then counts."""
        head, embedding = map(self._tensors.get, ("lm_head.weight", "embed_tokens.weight"))
        return head is not None and embedding is not None and _are_equal(head, embedding)

    @cached_property
    def identity(self) -> str:
        kind, tying = map(self._text_settings.get, ("model_type", "tie_word_embeddings"))
        adapting = self._adapter and self._adapter.settings
        return repr((super().identity, kind, tying, self._scheme, adapting))

    @cached_property
    def _scheme(self) -> dict[str, Any]:
        """GPTQ's tools write a file of their own, which may say more than `config.json`."""
        beside, scheme = self.path / "quantize_config.json", dict[str, Any]()
        if beside.exists():
            scheme = {"quant_method": "gptq", **files.read_json(beside)}
        for settings in self._text_settings, self._settings:
            for key in "compression_config", "quantization_config":
                scheme |= FileSettings(settings).table(key)
        quantization.check(scheme)
        return scheme

    @cached_property
    def _adapter(self) -> Adapter | None:
        settings, tensors = self.path / adapter.SETTINGS, self.path / adapter.TENSORS
        if not (os.path.lexists(settings) or any(self.path.glob("adapter_model.*"))):
            return None
        for path in settings, tensors:
            if not path.exists():
                raise MissingFile(f"{self.path}: it has an adapter, which lacks {path.name}")
        return Adapter(files.read_json(settings))

    @cached_property
    def _tensors(self) -> dict[str, Array]:
        found: dict[str, Array] = {}
        paths, promised = shards.find(self.path, self._settings)
        for path in paths:
            for name, tensor in self._read(path):
                first = found.setdefault(name, tensor)
                if first is not tensor and not _are_equal(first, tensor):
                    raise InvalidFile(f"damaged: it has two different tensors named {name!r}")
        # An index may list a tied head, which is not stored.
        listed = {_plain_name(name) for name in promised} - {"lm_head.weight"}
        if absent := sorted(filter(_is_text_weight, listed - found.keys())):
            raise InvalidFile(f"its index lists {absent[0]!r}, which is in none of the shards")
        return self._adapted(found) if self._adapter else found

    def _adapted(self, base: dict[str, Array]) -> dict[str, Array]:
        """Besides its factors, an adapter may hold whole tensors, which replace the base's."""
        own = dict(self._read(self.path / adapter.TENSORS))
        is_replaced = "embed_tokens.weight" in own.keys() & base.keys()
        if is_replaced and self._text_settings.get("tie_word_embeddings"):
            # PEFT trains a copy of the embedding, and the head keeps the original.
            base = {"lm_head.weight": base["embed_tokens.weight"], **base}
        return base | {name.replace(".base_layer.", "."): tensor for name, tensor in own.items()}

    @cached_property
    def tensor_names(self) -> Collection[str]:
        return self._tensors.keys()

    def _read(self, path: Path) -> list[tuple[str, Array]]:
        """Returns the text model's tensors in a file, with their plain names."""
        tensors = safetensors_file.parse(path, self.map(path))
        named = ((_plain_name(name), tensor) for name, tensor in tensors.items())
        return [(name, tensor) for name, tensor in named if _is_text_weight(name)]

    def tokenizer(self) -> Tokenizer | None:
        return vocabularies.of_folder(self.path)

    def _vector(self, name: str, role: str) -> Array:
        if (values := self._tensors[name]).dtype not in FLOATS:
            raise InvalidValue(f"{name} must be floats, and is {values.dtype}")
        is_offset = role.endswith("norm") and self._text_settings["model_type"] == "gemma3_text"
        return values.astype(F32) + 1 if is_offset else values.astype(F32)

    def _matrix(self, stem: str, role: str) -> Array | Weight:
        parts = self._taken(stem, self._matrix_parts(stem))
        if parts.keys() <= {"weight"}:
            return self._tensors[self.take(f"{stem}.weight")]
        with _naming(stem):
            return quantization.read(self._scheme, parts, self._shape(role), self._module(stem))

    def _lora(self, stem: str, role: str, matrix: Array | Weight) -> dict[str, Array] | None:
        names = [part for part in self._parts.get(stem, ()) if part.startswith("lora_")]
        if not (self._adapter and names):
            return None
        with _naming(stem):
            parts = self._taken(stem, names)
            return self._adapter.factors(self._module(stem), parts, matrix, role == "embedding")

    def _module(self, stem: str) -> str:
        """Returns transformers' name for a module, which the patterns in settings match."""
        is_multimodal = self._settings["model_type"] == "gemma3"
        prefix = "model.language_model." if is_multimodal else "model."
        return stem if stem == "lm_head" else prefix + stem

    def _taken(self, stem: str, parts: list[str]) -> dict[str, Array]:
        return {part: self._tensors[self.take(f"{stem}.{part}")] for part in parts}

    def _matrix_parts(self, stem: str) -> list[str]:
        parts = self._parts.get(stem, ())
        return [part for part in parts if part != "bias" and not part.startswith("lora_")]

    @cached_property
    def _parts(self) -> dict[str, list[str]]:
        """For each module, what follows its name in those of its tensors."""
        found: dict[str, list[str]] = {}
        for name in self._tensors:
            stem = name.partition(".lora_")[0] if ".lora_" in name else name.rpartition(".")[0]
            found.setdefault(stem, []).append(name[len(stem) + 1 :])
        return found


@contextmanager
def _naming(stem: str) -> Generator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{stem}: {error}") from None


def _are_equal(first: Array, second: Array) -> bool:
    alike = first.dtype == second.dtype and first.shape == second.shape
    return alike and np.array_equal(as_bytes(first), as_bytes(second))


def _is_text_weight(name: str) -> bool:
    return not (name.startswith(_NOT_TEXT) or _NOT_WEIGHTS.search(name))


def _plain_name(name: str) -> str:
    """Drops the names of the modules around the text model, which differ between classes."""
    while name.startswith(_PREFIXES):
        name = name.partition(".")[2]
    return name
