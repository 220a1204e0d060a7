"""A session's keys and values, in the CPU's memory or in a GPU's, and the steps that fill them."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from qcc.api.program import Program
from qcc.llm.config import Config
from qcc.llm.sampling import Likeliest, Logits
from qcc.support.arrays import aligned_empty, sparse_empty
from qcc.support.errors import OutOfMemory
from qcc.symbolic.dtypes import F32, I32, I64, Array

_CHUNK_WORK = 2**37
"""The multiplies in one step of a CPU's prefill. A step cannot be interrupted, so this is about a
second."""
_CHUNK_ROWS = range(48, 289, 48)
_GPU_CHUNK, _MOST_IN_GRAPH = 1024, 16


def _shape(config: Config, context: int) -> tuple[int, ...]:
    return config.kv_heads, context, config.head_dim


class CpuCache(list[Array]):
    """An array for each layer."""

    def __init__(self, program: Program, config: Config, context: int):
        self._program, self._vocabulary = program, config.vocabulary
        shape, dtype = (2, *_shape(config, context)), program.signature.inputs[1].dtype
        try:
            super().__init__(sparse_empty(shape, dtype) for _ in range(config.layers))
        except MemoryError:
            raise OutOfMemory(f"no memory for the cache of a context of {context}") from None
        heads = 2 * (config.heads + config.kv_heads) * config.head_dim
        widths = 3 * config.intermediate_size + heads
        rows = _CHUNK_WORK // (config.layers * config.hidden_size * widths)
        self.chunk = max((n for n in _CHUNK_ROWS if n <= rows), default=_CHUNK_ROWS[0])
        """The most tokens of one step."""

    def copy_from(self, other: "CpuCache", length: int) -> None:
        for new, old in zip(self, other, strict=True):
            new[:, :, :length] = old[:, :, :length]

    def step(self, tokens: Sequence[int], past: int, out: Array) -> None:
        """Writes the logits of the last few tokens to `out`."""
        self._program.call_flat((np.array(tokens, I32), *self, past, len(out)), out)

    def step_to_sample(self, tokens: Sequence[int], past: int, last: int) -> Sequence[Logits]:
        self.step(tokens, past, out := aligned_empty((last, self._vocabulary), F32))
        return list(out)


class GpuCache:
    chunk = _GPU_CHUNK

    def __init__(self, program: Program, config: Config, context: int):
        self._vocabulary = config.vocabulary
        self._likeliest = program.signature.results[1].shape[1].at({})
        shapes = dict.fromkeys(range(1, 1 + 2 * config.layers), _shape(config, context))
        self._state = program.with_state(shapes)

    def copy_from(self, other: "GpuCache", length: int) -> None:
        self._state.copy_from(other._state)

    def _start(self, tokens: Sequence[int], past: int, last: int) -> None:
        sizes = {"past": past, "last": last}
        self._state.call([np.array(tokens, I32)], sizes, as_graph=len(tokens) <= _MOST_IN_GRAPH)

    def step(self, tokens: Sequence[int], past: int, out: Array) -> None:
        self._start(tokens, past, len(out))
        self._state.read(0, out)

    def step_to_sample(self, tokens: Sequence[int], past: int, last: int) -> Sequence[Logits]:
        """Brings back only the likeliest logits. The others can be had until the next step."""
        self._start(tokens, past, last)
        values, ids = (
            self._state.read(number, np.empty((last, self._likeliest), dtype))
            for number, dtype in ((1, F32), (2, I64))
        )
        return [Likeliest(values[n], ids[n], partial(self._row, n)) for n in range(last)]

    def _row(self, number: int) -> Array:
        return self._state.read(0, np.empty(self._vocabulary, F32), number * self._vocabulary)
