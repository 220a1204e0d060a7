"""What a block knows of the step that it is in, and what it keeps from one step to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

import qcc
from qcc.frontend.trace.unchecked import take
from qcc.library.recurrences import Rows
from qcc.llm.layers.kv_cache import PAGE, CacheFormat, KvCache, Pages
from qcc.llm.rope import Rope


@dataclass(frozen=True)
class State:
    """A recurrent layer's float32 arrays, which keep the rules of `qcc.library.recurrences`."""

    layer: int
    shapes: tuple[tuple[int, ...], ...]
    """Those of one sequence."""

    def specs(self, format: CacheFormat) -> list[qcc.Spec]:
        return [qcc.Spec(("slots", *shape), "float32") for shape in self.shapes]


Cache = KvCache | State


@dataclass(frozen=True)
class Step:
    """A block's rows are the new tokens of one sequence after another."""

    tokens: Any
    sequences: Any
    """For each: its first row, its count of rows, its length with those, its state's slot, and its
    length with the rest of its prompt."""
    tables: Mapping[int | None, Any]
    """The sequences' pages, for the caches of each window."""
    caches: Mapping[Cache, Any]
    formats: Mapping[Cache, CacheFormat]
    for_gpu: bool
    """There a launch costs more than its arithmetic, and the host should not wait for anything."""
    shared: dict[Any, Any] = field(default_factory=dict[Any, Any])
    """What one block computes for later ones, with a row for each token."""
    _derived: dict[Any, Any] = field(default_factory=dict[Any, Any])

    @cached_property
    def rows(self) -> Rows:
        return Rows.of(self.sequences, self.tokens.shape[0])

    @property
    def positions(self) -> Any:
        return self.rows.positions

    def only(self, wanted: Any) -> "Step":
        """Returns the step of some of the rows: the last few of each sequence, in order."""
        first, count, *others = (self.sequences[:, n] for n in range(5))
        before, through = ((wanted < end[:, None]).sum(1) for end in (first, first + count))
        sequences = np.stack([before, through - before, *others], 1).astype("int32")
        shared = {name: take(value, wanted) for name, value in self.shared.items()}
        tokens = take(self.tokens, wanted)
        return replace(self, tokens=tokens, sequences=sequences, shared=shared, _derived={})

    def rope_tables(self, rope: Rope) -> tuple[Any, Any]:
        """Returns the cosines and sines, with a row for each token."""
        if rope not in self._derived:
            frequencies = np.array(rope.frequencies, "f4")
            if rope.switch:
                lengths = take(self.sequences, self.rows.sequence)[:, 4:]
                is_long = lengths > min(rope.switch, 2**31 - 1)
                frequencies = qcc.where(is_long, np.array(rope.long_frequencies, "f4"), frequencies)
            angles = self.positions.astype("float32")[:, None] * frequencies
            self._derived[rope] = qcc.cos(angles) * rope.gain, qcc.sin(angles) * rope.gain
        return self._derived[rope]

    def pages(self, cache: KvCache) -> Pages:
        if cache.window not in self._derived:
            table, positions = self.tables[cache.window], self.positions
            entries = self.rows.sequence * table.shape[1] + positions // PAGE
            page = take(table.reshape(-1), entries)
            slots = page.astype("int64") * PAGE + positions % PAGE
            self._derived[cache.window] = table, self._spans, slots
        format, places = self.formats[cache], self._derived[cache.window]
        return Pages(format, tuple(cache.layouts(format)), tuple(self.caches[cache]), *places)

    @cached_property
    def _spans(self) -> Any:
        return self.sequences[:, :3].copy()
