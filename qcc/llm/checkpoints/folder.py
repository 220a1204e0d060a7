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

from qcc.llm.architecture import OF_FOLDERS, Architecture
from qcc.llm.checkpoints import adapter, quantization, safetensors_file, shards
from qcc.llm.checkpoints.adapter import Adapter
from qcc.llm.checkpoints.checkpoint import Checkpoint
from qcc.llm.layers.basic import Lora
from qcc.llm.settings import FileSettings, alternatives
from qcc.llm.stored import Matrix, Stored
from qcc.llm.tensors import Shape
from qcc.llm.text import vocabularies
from qcc.llm.text.tokenizer import Tokenizer
from qcc.support import files
from qcc.support.arrays import as_bytes
from qcc.support.errors import Error, InvalidFile, InvalidValue, MissingFile
from qcc.symbolic.dtypes import BF16, F16, F32, Array

_PREFIXES = "base_model.", "model.", "language_model.", "transformer."
_NOT_TEXT = (
    "vision_tower.", "multi_modal_projector.", "visual.", "audio_tower.", "embed_vision.",
    "embed_audio.",
)  # fmt: skip
_TIED = "tie_word_embeddings"
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attn_logit_softcapping": (None,), "use_bidirectional_attention": (False,),
    "is_causal": (True,), "per_layer_config": ({},),
}  # fmt: skip
_MATRIX_PART = re.compile(r"weight\w*|qweight|qzeros|scales|g_idx")
_NOT_WEIGHTS = re.compile(
    r"\.(inv_freq|(input|input_global|output|activation|q|k|v|kv|prob)_(scale|zero_point))$"
)
"""RoPE's frequencies follow from the settings. The fixed scales serve engines that round
activations, keys and values to 8 bits, and qcc's own rounding is finer."""


class Folder(Checkpoint):
    is_gguf, neutral = False, _NEUTRAL

    @cached_property
    def _settings(self) -> dict[str, Any]:
        if not (self.path / "config.json").exists():
            advice = "".join(f"; give {file}" for file in sorted(self.path.glob("*.gguf"))[:1])
            if (self.path / adapter.SETTINGS).exists():
                advice = "; put this adapter's files in the folder of its base model, and give that"
            raise MissingFile(f"{self.path}: it has no config.json{advice}")
        return files.read_json(self.path / "config.json")

    @property
    def family(self) -> type[Architecture]:
        given = FileSettings({"model_type": "", **self._settings})
        return OF_FOLDERS[given.only("model_type", *OF_FOLDERS)]

    @cached_property
    def _text_settings(self) -> dict[str, Any]:
        """A multimodal model may say outside its text model whether the head is tied."""
        inner = FileSettings(self._settings).table("text_config")
        outer = {key: self._settings[key] for key in self._settings.keys() & {_TIED}}
        own = inner | outer if inner else self._settings
        return self.family.table("defaults") | own

    def settings(self) -> FileSettings:
        quantization.check(self._scheme)
        return FileSettings(self._text_settings, names=self.spellings)

    @property
    def is_tied(self) -> bool:
        if not self.settings().get(_TIED):
            return False
        parts = self.parts("lm_head")
        return not parts or (parts == ["lm_head.weight"] and self._head_is_embedding())

    def _head_is_embedding(self) -> bool:
        """Files that are marked as tied may hold a head all the same, which then counts."""
        names = "lm_head", *alternatives(self.spellings, "token_embd")
        head, embedding = (self._tensors.get(f"{name}.weight") for name in names)
        return head is not None and embedding is not None and _are_equal(head, embedding)

    @cached_property
    def identity(self) -> str:
        adapting = self._adapter and self._adapter.settings
        return repr((super().identity, self._settings, self._scheme, adapting))

    @cached_property
    def _scheme(self) -> dict[str, Any]:
        """GPTQ's tools and NVIDIA's write files of their own, which may say more."""
        beside, scheme = self.path / "quantize_config.json", dict[str, Any]()
        if beside.exists():
            scheme = {"quant_method": "gptq", **files.read_json(beside)}
        if (self.path / "hf_quant_config.json").exists():
            scheme = {"quant_method": "modelopt"}
        for settings in self._text_settings, self._settings:
            for key in "compression_config", "quantization_config":
                scheme |= FileSettings(settings).table(key)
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
        if is_replaced and self.settings().get(_TIED):
            # PEFT trains a copy of the embedding, and the head keeps the original.
            base = {"lm_head.weight": base["embed_tokens.weight"], **base}
        return base | {name.replace(".base_layer.", "."): tensor for name, tensor in own.items()}

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def _read(self, path: Path) -> list[tuple[str, Array]]:
        """Returns the text model's tensors in a file, with their plain names."""
        tensors = safetensors_file.parse(path, self.map(path))
        named = ((_plain_name(name), tensor) for name, tensor in tensors.items())
        return [(name, tensor) for name, tensor in named if _is_text_weight(name)]

    def tokenizer(self) -> Tokenizer | None:
        return vocabularies.of_folder(self.path)

    def stored_shape(self, name: str) -> Shape:
        return self._tensors[name].shape

    def array(self, name: str) -> Array:
        return self._tensors[name]

    def parts(self, stem: str) -> list[str]:
        """Stacks of experts are parameters with no module, and gpt-oss's are two of those."""
        if own := list(filter(_MATRIX_PART.fullmatch, self._parts.get(stem, ()))):
            return [f"{stem}.{part}" for part in sorted(own, key="weight".__ne__)]
        endings = "", "_blocks", "_scales", "_scale", "_scale_inv"
        return [stem + ending for ending in endings if stem + ending in self._tensors]

    def matrix(self, stem: str, parts: list[str], shape: Shape) -> Matrix:
        named = {_part_name(stem, name): self._tensors[name] for name in parts}
        if named.keys() != {"weight"}:
            with _naming(stem):
                return quantization.read(self._scheme, named, shape, self._module(stem))
        if (dtype := named["weight"].dtype) not in (F32, F16, BF16):
            raise InvalidValue(f"{stem} is {dtype}, and no setting says how it is quantized")
        return named["weight"]

    def lora(self, stem: str, matrix: Stored, is_embedding: bool) -> tuple[Lora | None, list[str]]:
        names = [f"{stem}.{part}" for part in self._parts.get(stem, ()) if part.startswith("lora_")]
        if not (self._adapter and names):
            return None, []
        parts = {_part_name(stem, name): self._tensors[name] for name in names}
        with _naming(stem):
            return self._adapter.factors(self._module(stem), parts, matrix, is_embedding), names

    def _module(self, stem: str) -> str:
        """Returns transformers' name for a module, which the patterns in settings match."""
        prefix = "model.language_model." if "text_config" in self._settings else "model."
        return stem if stem == "lm_head" else prefix + stem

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


def _part_name(stem: str, name: str) -> str:
    """`a.weight_scale`, and `a_scale` beside a parameter `a`, are both the part `weight_scale`."""
    rest = name.removeprefix(stem)
    return rest[1:] if rest.startswith(".") else f"weight{rest}"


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
