"""A session's caches, in the CPU's memory or in a GPU's, and the steps that fill them."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from qcc.api.program import Program
from qcc.llm.decoder import Config
from qcc.llm.layers.step import Cache, KvCache, State
from qcc.llm.rewinding import Span
from qcc.llm.sampling import Likeliest, Logits
from qcc.support.arrays import aligned_empty, discard, sparse_empty
from qcc.support.errors import OutOfMemory
from qcc.symbolic.dtypes import F32, I32, I64, Array

_CHUNK_WORK = 2**37
"""The multiplies in one step of a CPU's prefill. A step cannot be interrupted, so this is about a
second."""
_CHUNK_ROWS, _ROUTED_CHUNK_ROWS = range(48, 289, 48), range(48, 577, 48)
"""Each expert meets only some of a step's rows, so those steps may be longer."""
_GPU_CHUNK, _MOST_IN_GRAPH = 1024, 16


def _owners(config: Config, for_gpu: bool) -> Iterator[Cache]:
    """Yields the cache that each of the step's arrays belongs to."""
    for cache in config.caches:
        count = len(cache.shapes) if isinstance(cache, State) else cache.parts if for_gpu else 1
        yield from [cache] * count


class CpuCache(list[Array]):
    """The step's arrays."""

    def __init__(self, program: Program, config: Config, context: int):
        self._program, self._vocabulary = program, config.vocabulary
        inputs, sizes = program.signature.inputs[1:], {"capacity": context}
        try:
            super().__init__(sparse_empty(own.shape_at(sizes), own.dtype) for own in inputs)
        except MemoryError:
            raise OutOfMemory(f"no memory for the cache of a context of {context}") from None
        owned = list(zip(self, _owners(config, for_gpu=False), strict=True))
        self._states = [array for array, cache in owned if isinstance(cache, State)]
        self._keys = [(array, c.window) for array, c in owned if isinstance(c, KvCache)]
        self.has_states = bool(self._states)
        self.shortest_window = min((window for _, window in self._keys if window), default=None)
        choices = _ROUTED_CHUNK_ROWS if config.has_experts else _CHUNK_ROWS
        self.chunk = max((n for n in choices if n * config.work <= _CHUNK_WORK), default=choices[0])
        """The most tokens of one step."""

    def copy_from(self, other: "CpuCache", length: int, spans: list[Span]) -> None:
        self.restore(other._states)
        for (new, window), (old, _) in zip(self._keys, other._keys, strict=True):
            for start, end in _seen(spans, window) if window else [(0, length)]:
                new[:, :, start:end] = old[:, :, start:end]

    def states(self) -> list[Array]:
        return [array.copy() for array in self._states]

    def restore(self, states: list[Array]) -> None:
        for array, saved in zip(self._states, states, strict=True):
            array[...] = saved

    def keep_windows(self, spans: list[Span]) -> None:
        """Gives up the memory of the keys and values that no step from these spans would see."""
        for array, window in self._keys:
            held = 0
            for start, end in sorted(_seen(spans, window)) if window else ():
                for head in array.reshape(-1, *array.shape[2:]):
                    discard(head[held:start])
                held = max(held, end)

    def step(self, tokens: Sequence[int], past: int, out: Array) -> None:
        """Writes the logits of the last few tokens to `out`."""
        self._program.call_flat((np.array(tokens, I32), *self, past, len(out)), out)

    def step_to_sample(self, tokens: Sequence[int], past: int, last: int) -> Sequence[Logits]:
        self.step(tokens, past, out := aligned_empty((last, self._vocabulary), F32))
        return list(out)


def _seen(spans: list[Span], window: int) -> list[Span]:
    return [(max(first - window, 0), last) for first, last in spans]


class GpuCache:
    """It holds every position of a window, and saves states in the host's memory."""

    chunk, shortest_window = _GPU_CHUNK, None

    def __init__(self, program: Program, config: Config, context: int):
        self._vocabulary, self._inputs = config.vocabulary, program.signature.inputs
        self._likeliest = program.signature.results[1].shape[1].at({})
        owners = dict(enumerate(_owners(config, for_gpu=True), 1))
        shapes = {number: self._inputs[number].shape_at({"capacity": context}) for number in owners}
        self._states = {n: shapes[n] for n, cache in owners.items() if isinstance(cache, State)}
        self._state, self.has_states = program.with_state(shapes), bool(self._states)

    def copy_from(self, other: "GpuCache", length: int, spans: list[Span]) -> None:
        self._state.copy_from(other._state)

    def states(self) -> list[Array]:
        arrays = {number: np.empty(shape, F32) for number, shape in self._states.items()}
        return [self._state.read_input(number, array) for number, array in arrays.items()]

    def restore(self, states: list[Array]) -> None:
        for number, saved in zip(self._states, states, strict=True):
            self._state.write_input(number, saved)

    def keep_windows(self, spans: list[Span]) -> None:
        """A GPU's memory is not paged."""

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
