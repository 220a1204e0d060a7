"""A model in a GGUF file, or split over several."""

import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qcc import formats
from qcc.formats import fp4
from qcc.llm.architecture import OF_GGUF, Architecture
from qcc.llm.checkpoints import gguf_file
from qcc.llm.checkpoints.checkpoint import Checkpoint
from qcc.llm.checkpoints.gguf_file import Tensor
from qcc.llm.settings import MOST_LAYERS, FileSettings
from qcc.llm.stored import Matrix
from qcc.llm.tensors import Shape
from qcc.llm.text import vocabularies
from qcc.llm.text.tokenizer import Tokenizer
from qcc.support.errors import Error, InvalidFile, InvalidValue
from qcc.symbolic.dtypes import BF16, F16, F32, Array

_FLOATS = {"F32": F32, "F16": F16, "BF16": BF16}
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.gguf)", re.IGNORECASE | re.DOTALL)
_NEUTRAL = {
    "expert_count": (0,), "attn_logit_softcapping": (0,), "attention.temperature_scale": (0,),
    "attention.causal": (True,), "attention.clamp_kqv": (0,), "attention.max_alibi_bias": (0,),
    "embedding_scale": (0, 1), "residual_scale": (0, 1), "logit_scale": (0, 1),
    "rope.scaling.alpha": (0,), "rope.scaling.yarn_ext_factor": (1, -1),
}  # fmt: skip
_PER_LAYER = ".feed_forward_length", ".attention.head_count", ".attention.head_count_kv"


class GgufModel(Checkpoint):
    is_gguf, neutral = True, _NEUTRAL

    def __init__(self, path: Path):
        super().__init__(path)
        shard = _SHARD.fullmatch(path.name)
        numbers = range(1, int(shard[4]) + 1) if shard else ()
        paths = [path.with_name(f"{shard[1]}{n:05}{shard[3]}") for n in numbers if shard]
        parts = [self._parsed(part) for part in paths or [path]]
        self._settings = parts[0][0]
        found = {name: t for _, tensors in parts for name, t in tensors.items()}
        # These serve engines that round activations to 4 bits, and qcc's own rounding is finer.
        self._tensors = {name: t for name, t in found.items() if not name.endswith(".input_scale")}
        with self.reading():
            _check_split(parts)

    def _parsed(self, path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        data = self.map(path)
        try:
            return gguf_file.parse(data)
        except Error as error:
            raise type(error)(f"{path}: {error}") from None

    @cached_property
    def _architecture(self) -> str:
        FileSettings(self._plain).only("general.type", "model")
        FileSettings(self._plain).only("prism.hadamard.version", None)
        given = FileSettings({"general.architecture": "", **self._plain})
        return given.only("general.architecture", *OF_GGUF)

    @property
    def family(self) -> type[Architecture]:
        return OF_GGUF[self._architecture]

    @cached_property
    def _plain(self) -> dict[str, Any]:
        """The settings, with short arrays as lists."""
        return {key: _plain_value(key, value) for key, value in self._settings.items()}

    def settings(self) -> FileSettings:
        """The embedding's rows count, where a file's own setting includes padding."""
        prefix, table = f"{self._architecture}.", self._tensors.get("token_embd.weight")
        if table is None:
            raise InvalidFile("the tensor 'token_embd.weight' is missing")
        values = self._plain | {f"{prefix}vocab_size": table.shape[0]}
        return FileSettings(values, prefix, self.spellings)

    def tokenizer(self) -> Tokenizer | None:
        return vocabularies.of_gguf(self._settings, self.path)

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    @property
    def is_tied(self) -> bool:
        return "output.weight" not in self._tensors

    def stored_shape(self, name: str) -> Shape:
        return self._tensors[name].shape

    def array(self, name: str) -> Array:
        if (tensor := self._tensors[name]).type not in _FLOATS:
            raise InvalidValue(f"{name} must be floats, and is {tensor.type}")
        return tensor.data.view(_FLOATS[tensor.type]).reshape(tensor.shape)

    def parts(self, stem: str) -> list[str]:
        found = [name for name in (f"{stem}.weight", stem) if name in self._tensors][:1]
        is_fp4 = found and self._tensors[found[0]].type == "NVFP4"
        return found + [f"{stem}.scale"] * bool(is_fp4 and f"{stem}.scale" in self._tensors)

    def matrix(self, stem: str, parts: list[str], shape: Shape) -> Matrix:
        name, *scales = parts
        tensor = self._tensors[name]
        if tensor.type in _FLOATS:  # one row may be stored as a vector
            return np.atleast_2d(self.array(name))
        try:
            weight = formats.from_gguf(tensor.data.reshape(*tensor.shape[:-1], -1), tensor.type)
            return fp4.times(weight, self.array(*scales)) if scales else weight
        except Error as error:
            raise type(error)(f"{stem}: {error}") from None


def _check_split(parts: list[tuple[dict[str, Any], dict[str, Tensor]]]) -> None:
    """Checks that the files are those of one split, each in its place."""
    first = FileSettings(parts[0][0])
    count = first.size("split.count") if first.get("split.count") else 1
    if count != len(parts):
        raise InvalidFile(
            f"it is one of {count} files, whose names end in -00001-of-{count:05}.gguf"
        )
    names = [name for _, tensors in parts for name in tensors]
    if len(set(names)) < len(names):
        raise InvalidFile("damaged: two of its files hold a tensor of one name")
    for number, (settings, _) in enumerate(parts if count > 1 else ()):
        expected = {"split.no": number, "split.count": count, "split.tensors.count": len(names)}
        for key, wanted in expected.items():
            if not np.array_equal(found := settings.get(key, wanted), wanted):
                raise InvalidFile(
                    f"its file {number + 1} is damaged, or of another split: {key} is "
                    f"{found!r:.40}, and should be {wanted}"
                )


def _plain_value(key: str, value: Any) -> Any:
    """A size may be listed for each layer, and is one number if they all agree."""
    if not isinstance(value, np.ndarray):
        return value
    items = value[: MOST_LAYERS + 1].tolist()
    return items[0] if key.endswith(_PER_LAYER) and len(set(items)) == 1 else items
