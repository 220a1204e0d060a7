"""Keeps a compiled piece for each set of weights that it meets, and notices when they change.

`torch.compile` gives instances of one class the same graph, and passes their parameters as its
arguments. A set of weights is known by its addresses. An update in place changes a tensor's
version, unless it goes through `.data` or NumPy, so a sample of each tensor is compared as well.
"""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from qcc.symbolic.dtypes import Array
from qcc.torch import reports

T = TypeVar("T")

_SAMPLES, _FEWEST_SAMPLES = 1024, 4
"""Elements compared at each call, in all and of each tensor. Each may miss the caches."""
_CHANGES_TO_UNFREEZE = 4
"""A tensor that changes before this many calls in a row is state, and is read at each call."""


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


@cache
def _watch_optimizers() -> None:
    """A fused step leaves its parameters' versions as they were, unlike any other."""

    def stepped(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        groups = (group["params"] for group in optimizer.param_groups if group.get("fused"))
        torch.autograd.graph.increment_version([p for g in groups for p in g if p.grad is not None])

    register_optimizer_step_post_hook(stepped)


def _sampled_bytes(tensor: torch.Tensor, most: int) -> Array:
    """Returns the addresses of some elements' bytes, from the first element to the last."""
    count = min(most, tensor.numel()) * tensor.is_cpu
    numbers, offsets = np.linspace(0, tensor.numel() - 1, count).astype(int), np.zeros(count, int)
    for size, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        numbers, places = np.divmod(numbers, max(size, 1))
        offsets += places * stride * tensor.itemsize
    return (tensor.data_ptr() + offsets[:, None] + np.arange(tensor.itemsize)).ravel()


class _Snapshot:
    """What some tensors were like. It may be used only with tensors at the same addresses."""

    def __init__(self, tensors: Sequence[torch.Tensor]):
        most = max(_SAMPLES // max(len(tensors), 1), _FEWEST_SAMPLES)
        parts = [_sampled_bytes(tensor, most) for tensor in tensors]
        addresses = np.concatenate([np.zeros(0, int), *parts])
        self._owners = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        low, high = (int(addresses.min()), int(addresses.max())) if addresses.size else (1, 0)
        span = {"data": (low, True), "shape": (high + 1 - low,), "typestr": "|u1", "version": 3}
        self._memory, self._places = (
            np.asarray(SimpleNamespace(__array_interface__=span)),
            addresses - low,
        )
        self._versions, self._sample = _versions(tensors), self._memory[self._places].tobytes()

    def changed_tensors(self, tensors: Sequence[torch.Tensor]) -> set[int]:
        versions, sample = _versions(tensors), self._memory[self._places]
        if versions == self._versions and sample.tobytes() == self._sample:
            return set()
        written = self._owners[sample != np.frombuffer(self._sample, np.uint8)]
        return {*written.tolist(), *np.flatnonzero(np.not_equal(versions, self._versions)).tolist()}


@dataclass
class _Entry(Generic[T]):
    made: T
    snapshot: _Snapshot
    storages: list[Any]
    """Weak references, which drop the entry with any of its tensors."""
    streaks: dict[int, int] = field(default_factory=dict[int, int])


class Frozen(Generic[T]):
    def __init__(self, positions: Sequence[int], make: Callable[[Mapping[int, torch.Tensor]], T]):
        self._positions, self._make, self._lock = tuple(positions), make, threading.Lock()
        self._entries: dict[tuple[Any, ...], _Entry[T]] = {}
        if positions:
            _watch_optimizers()

    def current(self, arguments: Sequence[Any]) -> T:
        """Returns what was made of the weights among these arguments, as they are now."""
        if entry := self._entries.get(()):  # nothing is frozen
            return entry.made
        tensors = [arguments[number] for number in self._positions]
        entry = self._entries.get(tuple(map(torch.Tensor.data_ptr, tensors)))
        if entry is not None and not entry.snapshot.changed_tensors(tensors):
            entry.streaks.clear()
            return entry.made
        with self._lock:
            return self._renewed(arguments)

    def _renewed(self, arguments: Sequence[Any]) -> T:
        weights, entries = {number: arguments[number] for number in self._positions}, self._entries
        tensors, streaks = list(weights.values()), dict[int, int]()
        key = tuple(map(torch.Tensor.data_ptr, tensors))
        if old := entries.get(key):
            changed = old.snapshot.changed_tensors(tensors)
            if not changed:  # another thread was first
                return old.made
            streaks = {n: old.streaks.get(n, 0) + 1 for n in changed}
            del old, entries[key]
        thawed = {
            self._positions[n] for n, count in streaks.items() if count == _CHANGES_TO_UNFREEZE
        }
        if unversioned := {number for number, tensor in weights.items() if tensor.is_inference()}:
            reports.warn_once(
                "weights made under inference_mode have no versions, so are not frozen"
            )
        if thawed := thawed | unversioned:
            entries.clear()
            self._positions = tuple(n for n in self._positions if n not in thawed)
            return self._renewed(arguments)
        storages = [
            weakref.ref(t.untyped_storage(), lambda _: entries.pop(key, None)) for t in tensors
        ]
        snapshot = _Snapshot(tensors)
        entries[key] = entry = _Entry(self._make(weights), snapshot, storages, streaks)
        return entry.made
