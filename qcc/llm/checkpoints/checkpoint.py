"""What both kinds of checkpoint have, and how their tensors become the decoder's weights."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from qcc import formats
from qcc.formats import Weight, named
from qcc.formats.gguf import FORMATS
from qcc.llm.config import Config
from qcc.llm.text.tokenizer import Tokenizer
from qcc.support import pages, progress
from qcc.support.errors import Error, InvalidFile, InvalidValue
from qcc.support.stamps import MappedFile
from qcc.symbolic.dtypes import BF16, F16, F32, Array
from qcc.targets import host

Names = Mapping[str, Mapping[str, str]]
"""For each block of a layer, the file's name for each of its tensors."""


def checked_format(name: Any) -> str | None:
    return None if name is None else named.checked_name(name)


def quantized(matrix: Array | Weight, name: str | None) -> Array | Weight:
    """Rounds a matrix to a format. One whose rows suit no format stays as it is."""
    name = name and named.for_width(named.checked_name(name), matrix.shape[1])
    if name is None:
        return matrix
    if not isinstance(matrix, Weight):
        rounded = formats.quantize(matrix, name)
        pages.release(matrix)
        return rounded
    is_done = matrix.encoding is FORMATS.get(name)
    return matrix if is_done else formats.quantize(matrix.dequantize(), name)


class Checkpoint(ABC):
    top_names: Mapping[str, str]
    layer_prefix: str

    def __init__(self, path: Path):
        self.path = path
        self._files: list[MappedFile] = []
        self._unread: set[str] = set()

    @cached_property
    @abstractmethod
    def config(self) -> Config: ...

    @cached_property
    @abstractmethod
    def layer_names(self) -> Names: ...

    @cached_property
    @abstractmethod
    def tensor_names(self) -> Collection[str]:
        """The tensors that belong to the text model."""

    @property
    @abstractmethod
    def is_tied(self) -> bool:
        """Whether the head is the embedding."""

    @abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @abstractmethod
    def _vector(self, name: str, role: str) -> Array: ...

    @abstractmethod
    def _matrix(self, stem: str, role: str) -> Array | Weight: ...

    def _lora(self, stem: str, role: str, matrix: Array | Weight) -> dict[str, Array] | None:
        """Returns an adapter's update of a matrix, if it has one."""
        return None

    @contextmanager
    def reading(self) -> Generator[None]:
        """Puts the checkpoint's path in front of a refusal."""
        try:
            yield
        except Error as error:
            if str(self.path) not in str(error):
                error.args = (f"{self.path}: {error}",)
            raise

    def map(self, path: Path) -> Array:
        self._files.append(MappedFile(path))
        return self._files[-1].data

    @cached_property
    def identity(self) -> str:
        """Identifies the tensors by their files' stamps. Hashing them would take longer than
        starting a cached model does."""
        count = len(self.tensor_names)  # which maps every file
        return repr((self.config, count, [file.stamp for file in self._files]))

    def check_unchanged(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def release_pages(self) -> None:
        for file in self._files:
            pages.release(file.data)

    def weights(self, format_: str | None) -> dict[str, Any]:
        """Returns the tensors, nested as the decoder takes them. None may be left over."""
        config, self._unread = self.config, set(self.tensor_names)
        layers = [
            {
                part: self._block(own, self.layer_prefix.format(n))
                for part, own in self.layer_names.items()
            }
            for n in range(config.layers)
        ]
        found = self._block(self.top_names, "")
        if left := sorted(self._unread):
            raise InvalidValue(f"qcc would ignore {len(left)} of its tensors, such as {left[0]!r}")
        _convert([found, *(block for layer in layers for block in layer.values())], format_)
        return found | {"layers": layers}

    def take(self, name: str) -> str:
        if name not in self.tensor_names:
            raise InvalidFile(f"the tensor {name!r} is missing")
        self._unread.discard(name)
        return name

    def _block(self, names: Mapping[str, str], prefix: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for role, name in names.items():
            stem, shape = prefix + name, self._shape(role)
            if len(shape) == 1:
                found[role] = _checked(self._vector(self.take(f"{stem}.weight"), role), shape, stem)
                continue
            if role == "head" and self.is_tied:
                found[role] = found["embedding"]
                self._unread.discard(f"{stem}.weight")
            else:
                found[role] = _checked(self._matrix(stem, role), shape, stem)
            if lora := self._lora(stem, role, found[role]):
                found[f"{role}_lora"] = lora
            if role != "embedding" and (bias := f"{stem}.bias") in self.tensor_names:
                found[f"{role}_bias"] = _checked(
                    self._vector(self.take(bias), role), shape[:1], bias
                )
        return found

    def _shape(self, role: str) -> tuple[int, ...]:
        c = self.config
        queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
        rows = {
            "q": queries,
            "k": keys,
            "v": keys,
            "gate": c.intermediate_size,
            "up": c.intermediate_size,
        }
        rows |= {"embedding": c.vocabulary, "head": c.vocabulary}
        others = {"out": (c.hidden_size, queries), "down": (c.hidden_size, c.intermediate_size)}
        others |= {"q_norm": (c.head_dim,), "k_norm": (c.head_dim,)}
        return (rows[role], c.hidden_size) if role in rows else others.get(role, (c.hidden_size,))


def _checked(tensor: Any, shape: tuple[int, ...], name: str) -> Any:
    if tensor.shape != shape:
        raise InvalidFile(f"{name} has shape {tensor.shape}, and the settings imply {shape}")
    if not isinstance(tensor, Weight) and tensor.dtype not in (F32, F16, BF16):
        raise InvalidValue(f"{name} is {tensor.dtype}, and no setting says how it is quantized")
    return tensor


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Weight) or (isinstance(value, np.ndarray) and value.ndim == 2)


def _convert(blocks: list[dict[str, Any]], format_: str | None) -> None:
    """Rounds the blocks' matrices. A tied one is rounded once, and an adapter's are not."""
    matrices = {id(t): t for block in blocks for t in block.values() if _is_matrix(t)}
    rounded: dict[int, Array | Weight] = {}
    with ThreadPoolExecutor(host.usable_cores()) as pool, progress.bar("qcc: quantizing") as show:
        made = pool.map(partial(quantized, name=format_), matrices.values())
        for identity, matrix in zip(matrices, made, strict=True):
            rounded[identity] = matrix
            show(len(rounded) / len(matrices), format_ or "")
    for block in blocks:
        block.update({role: rounded[id(t)] for role, t in block.items() if _is_matrix(t)})
