"""The arrays of all sequences' caches, on the CPU or on a GPU, and the call of a step."""

import math
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qcc import targets
from qcc.api.program import Program
from qcc.llm.decoder import Config
from qcc.llm.layers.kv_cache import FEW, CacheFormat, KvCache
from qcc.llm.layers.step import Cache
from qcc.llm.sampling import Likeliest, Logits
from qcc.runtime.gpu.stateful import Stateful
from qcc.support.arrays import address, aligned_empty, discard, sparse_empty
from qcc.support.errors import OutOfMemory
from qcc.symbolic.dtypes import F32, I64, Array

PAGES, SLOTS = "capacity", "slots"
"""The step's names for the first axes of its caches."""

_CHUNK_WORK = 2**37
"""The multiplies in one step of a CPU's prefill. A step cannot be interrupted, so this is about a
second."""
_CHUNK_ROWS, _ROUTED_CHUNK_ROWS = range(48, 289, 48), range(48, 577, 48)
"""Each expert meets only some of a step's rows, so those steps may be longer."""
_MOST_IN_GRAPH = 64


class Batch(NamedTuple):
    """The step's inputs, but for the caches."""

    tokens: Array
    sequences: Array
    pages: Array
    wanted: Array
    hidden: Array | None


class Results(NamedTuple):
    logits: Sequence[Logits] | Array
    hidden: Array | None


def _owners(program: Program, config: Config) -> Iterator[tuple[int, Cache]]:
    number, inputs = Batch._fields.index("hidden"), program.signature.inputs
    for cache in config.caches:
        count = len(cache.specs(CacheFormat(inputs[number].dtype.name)))
        yield from ((own, cache) for own in range(number, number + count))
        number += count


class Device(ABC):
    chunk: int
    """The most tokens of one step."""
    growth: int
    sizes: dict[str, int]

    def __init__(self, program: Program, config: Config):
        self._program, self._config = program, config
        self.caches = dict(_owners(program, config))
        """The cache that each of those inputs belongs to."""

    @staticmethod
    def of(program: Program, config: Config) -> "Device":
        return (Gpu if targets.find(program.target).is_gpu else Cpu)(program, config)

    def table_width(self, pages: int) -> int:
        return pages

    def _shapes(self, sizes: dict[str, int]) -> dict[int, tuple[int, ...]]:
        return {n: self._program.signature.inputs[n].shape_at(sizes) for n in self.caches}

    @cached_property
    def row_bytes(self) -> dict[str, int]:
        """Of a page in all layers, and of a state."""
        sizes = {PAGES: 0, SLOTS: 0}
        for number, shape in self._shapes({PAGES: 1, SLOTS: 1}).items():
            axis = PAGES if isinstance(self.caches[number], KvCache) else SLOTS
            sizes[axis] += math.prod(shape) * self._program.signature.inputs[number].dtype.itemsize
        return sizes

    @abstractmethod
    def resize(self, sizes: dict[str, int], live: dict[int, list[int]]) -> None:
        """Makes the caches longer, and keeps at least these rows of each."""

    @abstractmethod
    def copy(self, inputs: Sequence[int], target: int, source: int) -> None: ...

    @abstractmethod
    def discard(self, inputs: Sequence[int], row: int) -> None: ...

    @abstractmethod
    def run(self, batch: Batch, out: Array | None, only_samples: bool) -> Results:
        """The logits go to `out`, if that is given."""


class Cpu(Device):
    """Its arrays take memory only where they are written."""

    growth = 4
    _places: tuple[tuple[tuple[int, ...], ...], list[int]]
    """The arrays' shapes and addresses. Checking each array would take a tenth of a small step."""

    def __init__(self, program: Program, config: Config):
        super().__init__(program, config)
        choices = _ROUTED_CHUNK_ROWS if config.has_experts else _CHUNK_ROWS
        self.chunk = max((n for n in choices if n * config.work <= _CHUNK_WORK), default=choices[0])
        self.arrays: dict[int, Array] = {}
        self.resize({PAGES: 32, SLOTS: 4}, {})

    def resize(self, sizes: dict[str, int], live: dict[int, list[int]]) -> None:
        try:
            grown = {
                n: sparse_empty(shape, self._program.signature.inputs[n].dtype)
                for n, shape in self._shapes(sizes).items()
                if n not in self.arrays or self.arrays[n].shape != shape
            }
        except MemoryError:
            raise OutOfMemory("no memory for a larger cache") from None
        for number, array in grown.items():
            for row in live.get(number, ()):
                array[row] = self.arrays[number][row]
        arrays = self.arrays | grown
        places = tuple(a.shape for a in arrays.values()), list(map(address, arrays.values()))
        vars(self).update(arrays=arrays, sizes=sizes, _places=places)  # at once, in case of Ctrl-C

    def copy(self, inputs: Sequence[int], target: int, source: int) -> None:
        for number in inputs:
            self.arrays[number][target] = self.arrays[number][source]

    def discard(self, inputs: Sequence[int], row: int) -> None:
        for number in inputs:
            discard(self.arrays[number][row])

    def run(self, batch: Batch, out: Array | None, only_samples: bool) -> Results:
        count, config = len(batch.wanted), self._config
        logits = aligned_empty((count, config.vocabulary), F32) if out is None else out
        has_hidden = len(self._program.signature.results) > 1
        hidden = np.empty((count, config.hidden_size), F32) if has_hidden else None
        (shapes, addresses), first = self._places, batch[:4]
        last = [array for array in (batch.hidden,) if array is not None]
        results = [logits] if hidden is None else [logits, hidden]
        self._program.at_addresses(
            (*(array.shape for array in first), *shapes, *(array.shape for array in last)),
            (self.sizes[PAGES], self.sizes[SLOTS]),
            [*map(address, first), *addresses, *map(address, (*last, *results))],
        )
        return Results(logits, hidden)


class Gpu(Device):
    chunk, growth = 1024, 2

    def __init__(self, program: Program, config: Config):
        super().__init__(program, config)
        self.sizes = {PAGES: 4, SLOTS: 1}
        self._lock, self._unread = threading.RLock(), weakref.WeakSet["_Row"]()

    @cached_property
    def _state(self) -> Stateful:
        """It is made at the first step, so that a model loads and exports with no GPU."""
        return self._program.with_state(self._shapes(self.sizes))

    def table_width(self, pages: int) -> int:
        """Each width needs a CUDA graph of its own."""
        return max(64, 1 << (pages - 1).bit_length())

    def resize(self, sizes: dict[str, int], live: dict[int, list[int]]) -> None:
        self._read_rows()
        state = self._program.with_state(self._shapes(sizes))
        state.copy_from(self._state)
        vars(self).update(_state=state, sizes=sizes)

    def copy(self, inputs: Sequence[int], target: int, source: int) -> None:
        self._state.copy_row(inputs, target, source)

    def discard(self, inputs: Sequence[int], row: int) -> None:
        """A GPU's memory is not paged."""

    def run(self, batch: Batch, out: Array | None, only_samples: bool) -> Results:
        """For sampling, it brings back only the likeliest logits."""
        self._read_rows()
        inputs = [array for array in batch if array is not None]
        recurs = len(batch.tokens) <= _MOST_IN_GRAPH and batch.sequences[:, 1].max() <= FEW
        self._state.call(inputs, self.sizes, as_graph=bool(recurs))
        sizes = {"last": len(batch.wanted)}
        shapes = [result.shape_at(sizes) for result in self._program.signature.results]
        hidden = self._state.read(3, np.empty(shapes[3], F32)) if len(shapes) > 3 else None
        if not only_samples:
            logits = np.empty(shapes[0], F32) if out is None else out
            return Results(self._state.read(0, logits), hidden)
        values, ids = (self._state.read(n, np.empty(shapes[n], t)) for n, t in ((1, F32), (2, I64)))
        rows = [_Row(self, number) for number in range(len(values))]
        with self._lock:
            self._unread.update(rows)
        return Results(list(map(Likeliest, values, ids, rows)), hidden)

    def read_row(self, row: "_Row") -> None:
        with self._lock:
            if row in self._unread:
                size = self._config.vocabulary
                row.values = self._state.read(0, np.empty(size, F32), row.number * size)
                self._unread.discard(row)

    def _read_rows(self) -> None:
        """A step overwrites the last one's logits, of which another thread may yet need all."""
        with self._lock:
            for row in list(self._unread):
                self.read_row(row)


class _Row:
    """Fetches a whole row of logits, on demand."""

    values: Array

    def __init__(self, gpu: Gpu, number: int):
        self._gpu, self.number = gpu, number

    def __call__(self) -> Array:
        self._gpu.read_row(self)
        return self.values
