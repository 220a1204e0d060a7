"""How an architecture asks for a checkpoint's tensors. Each is checked against its shape."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial

from qcc.llm import stored
from qcc.llm.layers.basic import Linear, Lora
from qcc.llm.settings import Names, alternatives
from qcc.llm.stored import Matrix, Stored
from qcc.support.errors import InvalidFile, InvalidValue
from qcc.symbolic.dtypes import F32, FLOATS, Array

Shape = tuple[int, ...]


class TensorFile(ABC):
    """The tensors of a kind of file. A matrix may be several, which share a stem."""

    @property
    @abstractmethod
    def names(self) -> Collection[str]:
        """Those that belong to the text model."""

    @property
    @abstractmethod
    def is_tied(self) -> bool:
        """Whether the head is the embedding."""

    @abstractmethod
    def array(self, name: str) -> Array: ...

    @abstractmethod
    def stored_shape(self, name: str) -> Shape: ...

    @abstractmethod
    def parts(self, stem: str) -> list[str]:
        """Returns the names of the tensors that make a matrix, or none if it is not there."""

    @abstractmethod
    def matrix(self, stem: str, parts: list[str], shape: Shape) -> Matrix: ...

    def lora(self, stem: str, matrix: Stored, is_embedding: bool) -> tuple[Lora | None, list[str]]:
        """Returns an adapter's update of a matrix, if it has one, and the tensors that it takes."""
        return None, []


@dataclass(frozen=True)
class Tensors:
    """Those of the whole model, or of one layer. A matrix is read only when it is compiled."""

    file: TensorFile
    spellings: Names
    prefix: str = ""
    number: int = 0
    taken: set[str] = field(default_factory=set[str])

    def layer(self, number: int) -> "Tensors":
        (layers,) = alternatives(self.spellings, "blk")
        return replace(self, prefix=f"{layers}.{number}.", number=number)

    def stem(self, name: str) -> str:
        stems = [self.prefix + spelling for spelling in alternatives(self.spellings, name)]
        return next((stem for stem in stems if self.file.parts(stem.format(0))), stems[0])

    def has(self, name: str) -> bool:
        return bool(self.file.parts(self.stem(name).format(0)))

    def shape(self, name: str) -> Shape:
        """Returns the shape that a tensor is stored in."""
        return self.file.stored_shape(self._parts(self.stem(name))[0])

    def skip(self, name: str = "") -> None:
        """Lets a tensor go unused, or with no name all of these."""
        stem = self.stem(name) + "." if name else self.prefix
        self.taken.update(own for own in self.file.names if f"{own}.".startswith(stem))

    def array(self, name: str, *shape: int) -> Array:
        """Reads a small tensor in float32. Files may cut its axes in other ways."""
        return self._array(self._parts(self.stem(name))[0], shape)

    def bias(self, name: str, *shape: int) -> Array | None:
        """Reads the bias that goes with a tensor, if there is one."""
        stem = self.stem(name)
        found = (own for own in (f"{stem}.bias", f"{stem}_bias") if own in self.file.names)
        return next((self._array(own, shape) for own in found), None)

    def linear(self, name: str, *shape: int, is_rounded: bool = True) -> Linear:
        """Reads (outputs, inputs) with any bias and adapter, or a stack of such matrices."""
        stem, role = self.stem(name), name if is_rounded else None
        if "{}" in stem:
            members = [self._matrix(stem.format(n), shape[1:], role) for n in range(shape[0])]
            return Linear(stored.stack(members))
        matrix = self._matrix(stem, shape, role)
        is_embedding = name.endswith("token_embd")
        bias = None if is_embedding else self.bias(name, *shape[:-1])
        return Linear(matrix, bias, self._lora(stem, matrix, is_embedding))

    def matrix(self, name: str, *shape: int) -> Stored:
        """Reads a matrix alone, so a bias or an adapter of it would be refused."""
        return self._matrix(self.stem(name), shape, name)

    def transposed(self, name: str, *shape: int) -> Linear:
        """Reads a layer of this shape whose matrix is stored as (inputs, outputs)."""
        matrix = self.matrix(name, *shape[:-2], shape[-1], shape[-2])
        return Linear(matrix.transposed(), self.bias(name, *shape[:-1]))

    def head(self, embedding: Linear) -> Linear:
        """Reads the layer that gives the logits, whose matrix may be the embedding's."""
        if not self.file.is_tied:
            return self.linear("output", *embedding.weight.shape)
        matrix, stem = embedding.weight, self.stem("output")
        matrix.role = "output"
        self.taken.add(f"{stem}.weight")
        return Linear(matrix, self.bias("output", matrix.shape[0]), self._lora(stem, matrix, False))

    def check_all_taken(self) -> None:
        if left := sorted(set(self.file.names) - self.taken):
            raise InvalidValue(f"qcc would ignore {len(left)} of its tensors, such as {left[0]!r}")

    def _parts(self, stem: str) -> list[str]:
        if not (parts := self.file.parts(stem)):
            raise InvalidFile(f"the tensor {stem + '.weight'!r} is missing")
        return parts

    def _array(self, name: str, shape: Shape) -> Array:
        values = self.file.array(name)
        if values.dtype not in FLOATS:
            raise InvalidValue(f"{name} must be floats, and is {values.dtype}")
        is_flat = len(shape) == 1 and values.size == math.prod(shape)
        if not is_flat and [n for n in values.shape if n != 1] != [n for n in shape if n != 1]:
            raise InvalidFile(f"{name} has shape {values.shape}, and the settings imply {shape}")
        self.taken.add(name)
        return values.astype(F32).reshape(shape)

    def _matrix(self, stem: str, shape: Shape, role: str | None) -> Stored:
        """A scale that the architecture has taken for itself is no part of the matrix."""
        first, *others = self._parts(stem)
        parts = [first, *(part for part in others if part not in self.taken)]
        self.taken.update(parts)
        return Stored(shape, partial(self._read, stem, parts, shape), role, self.number)

    def _read(self, stem: str, parts: list[str], shape: Shape) -> Matrix:
        matrix = self.file.matrix(stem, parts, shape)
        if matrix.shape != shape:
            raise InvalidFile(f"{stem} has shape {matrix.shape}, and the settings imply {shape}")
        return matrix

    def _lora(self, stem: str, matrix: Stored, is_embedding: bool) -> Lora | None:
        if len(matrix.shape) > 2:
            return None
        lora, names = self.file.lora(stem, matrix, is_embedding)
        self.taken.update(names)
        return lora
