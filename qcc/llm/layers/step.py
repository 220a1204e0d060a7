"""What a block knows of the step that it is in, and what it keeps from one step to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import qcc
from qcc.llm.rope import Rope


@dataclass(frozen=True)
class KvCache:
    """A layer's keys and values. Blocks that name an equal one share it."""

    layer: int
    heads: int
    head_dim: int
    window: int | None = None
    parts: int = 2
    """Latent attention has one, which serves as both."""

    def specs(self, dtype: str, for_gpu: bool) -> Any:
        """As separate tensors, keys and values cannot alias, so one launch may write both."""
        shape = self.heads, "capacity", self.head_dim
        if for_gpu:
            return [qcc.Spec(shape, dtype)] * self.parts
        return qcc.Spec((self.parts, *shape), dtype)


@dataclass(frozen=True)
class State:
    """A recurrent layer's float32 arrays, which keep the rules of `qcc.library.recurrences`."""

    layer: int
    shapes: tuple[tuple[int, ...], ...]

    def specs(self, dtype: str, for_gpu: bool) -> Any:
        return [qcc.Spec(shape, "float32") for shape in self.shapes]


Cache = KvCache | State


@dataclass(frozen=True)
class Step:
    tokens: Any
    past: Any
    """The position of the first row that a block is given."""
    end: Any
    caches: Mapping[Cache, Any]
    for_gpu: bool
    """There a launch costs more than its arithmetic, and the host should not wait for anything."""
    shared: dict[Any, Any] = field(default_factory=dict[Any, Any])
    """What one block computes for later ones."""

    @property
    def positions(self) -> Any:
        return qcc.arange(self.past, self.end)

    def rope_tables(self, rope: Rope) -> tuple[Any, Any]:
        """Returns the cosines and sines, with a row for each position."""
        key = rope, str(self.past)
        if key not in self.shared:
            angles = self.positions.astype("float32")[:, None] * np.array(rope.frequencies, "f4")
            self.shared[key] = qcc.cos(angles) * rope.gain, qcc.sin(angles) * rope.gain
        return self.shared[key]
