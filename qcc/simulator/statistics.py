"""Counts what a launch did, as a profiler would."""

from collections import Counter
from dataclasses import dataclass, field, fields

import numpy as np


@dataclass
class Statistics:
    instructions: Counter[str] = field(default_factory=Counter)  # by mnemonic, once for each warp
    shared_wavefronts: int = 0
    bank_conflicts: int = 0  # the wavefronts that a conflict-free layout would save
    global_sectors: int = 0  # 32-byte sectors, counted for each warp's request
    global_bytes: int = 0

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def count_shared(self, threads: np.ndarray, addresses: np.ndarray, size: int) -> None:
        # A phase serves as many threads as fit in the 128 bytes of the banks. It takes a
        # wavefront for each distinct word in its busiest bank.
        unit = max(size, 4)
        width = 128 // unit
        words = distinct(threads // width << 32 | addresses // unit)
        phases = words >> 32
        loads = np.bincount(phases * width + words % width, minlength=(phases[-1] + 1) * width)
        wavefronts = loads.reshape(-1, width).max(axis=1)
        total = int(wavefronts.sum())
        self.shared_wavefronts += total
        self.bank_conflicts += total - int(np.count_nonzero(wavefronts))

    def count_global(self, threads: np.ndarray, addresses: np.ndarray, nbytes: int) -> None:
        self.global_sectors += len(distinct(addresses & -32 | threads >> 5))
        self.global_bytes += nbytes


def distinct(keys: np.ndarray) -> np.ndarray:
    """np.unique, with less overhead on short arrays."""
    keys = np.sort(keys)
    first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=first[1:])
    return keys[first]
