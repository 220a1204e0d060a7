"""A checkpoint's matrices before they are read. A model whose code is cached never reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from qcc import formats
from qcc.formats import Weight
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import Array

Matrix = Array | Weight


@dataclass(eq=False)
class Stored:
    """A tensor of a checkpoint, or one that is made of some."""

    shape: tuple[int, ...]
    read: Callable[[], Matrix]
    role: str | None = None
    """GGUF's name for it, by which a recipe picks its format. With none it is never rounded."""
    layer: int = 0

    @cached_property
    def shared(self) -> Matrix:
        """Its value, for the parts that it is split into."""
        return self.read()

    def rows(self, index: Any) -> "Stored":
        """Picks rows of each matrix, by a slice or an array."""
        count = len(np.arange(self.shape[-2])[index])
        shape = *self.shape[:-2], count, self.shape[-1]
        return replace(self, shape=shape, read=lambda: _rows(self.shared, index))

    def stacked(self, count: int) -> "Stored":
        """Cuts a matrix's rows into a stack of so many."""
        shape = count, self.shape[0] // count, self.shape[1]
        return replace(self, shape=shape, read=lambda: _reshaped(self.shared, shape))

    def transposed(self) -> "Stored":
        """No format's blocks survive this, so it gives floats."""
        shape = *self.shape[:-2], self.shape[-1], self.shape[-2]
        return replace(self, shape=shape, read=lambda: _floats(self.read()).swapaxes(-2, -1))


def stack(members: Sequence[Stored]) -> Stored:
    def read() -> Matrix:
        matrices: list[Any] = [member.read() for member in members]
        if len({isinstance(matrix, Weight) for matrix in matrices}) > 1:
            raise InvalidValue("some of a layer's experts are quantized, and others are not")
        return formats.stack(matrices) if isinstance(matrices[0], Weight) else np.stack(matrices)

    return replace(members[0], shape=(len(members), *members[0].shape), read=read)


def _floats(matrix: Matrix) -> Array:
    return matrix.dequantize() if isinstance(matrix, Weight) else matrix


def _rows(matrix: Matrix, index: Any) -> Matrix:
    if not isinstance(matrix, Weight):
        return matrix[..., index, :]
    tensors = [np.asarray(tensor)[..., index, :] for tensor in matrix.tensors]
    shape = *tensors[0].shape[:-1], matrix.shape[-1]
    nbytes = sum(tensor.nbytes for tensor in tensors)
    return replace(matrix, shape=shape, tensors=tuple(tensors), nbytes=nbytes)


def _reshaped(matrix: Matrix, shape: tuple[int, ...]) -> Matrix:
    if not isinstance(matrix, Weight) or matrix.order is not None:
        return _floats(matrix).reshape(shape)
    tensors = tuple(np.asarray(tensor).reshape(*shape[:-1], -1) for tensor in matrix.tensors)
    return replace(matrix, shape=shape, tensors=tensors)
