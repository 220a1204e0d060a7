"""Remembers the state that a function can reach, to tell quickly whether it is still the same."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from qcc.frontend.trace.state.freezing import Freeze, owner_of
from qcc.frontend.trace.state.reach import Reach
from qcc.frontend.trace.state.values import key_of
from qcc.frontend.trace.state.variables import MISSING
from qcc.support.arrays import Array, is_mapped

_LARGEST_COMPARED = 2**16
"""In bytes, for one array. Comparing it takes a few microseconds."""
_SAMPLES = 16

_form = operator.attrgetter("shape", "dtype")


class Snapshot:
    """Variables and the items of containers are compared by identity, and arrays by their bytes.

    With `freeze`, large arrays are made read-only instead, so that checking them takes constant
    time. A few of their elements are still compared, for memory that is written past NumPy. With
    `checksums`, large arrays are compared by a checksum, which needs no copy of them.
    """

    def __init__(self, reached: Reach, freeze: bool = False, checksums: bool = False):
        self.reached = reached
        self._getters = [variable.get for variable in reached.variables]
        self._sized = [*reached.containers, *reached.instance_dicts]
        self._live = [part for container in reached.containers for part in _parts(container)]
        self._lengths, self._values = list(map(len, self._sized)), list(self._current())
        self._contents = [list(_items(container)) for container in reached.containers]
        self._names = [set(entries) for entries in reached.instance_dicts]

        arrays = [array for array in reached.arrays if not is_mapped(array)]
        large = [array for array in arrays if freeze and array.nbytes > _LARGEST_COMPARED]
        self._freeze = Freeze(large) if large else None
        sampled = {id(array): _sample(array) for array in large}
        self._compared = [sampled.get(id(array), array) for array in arrays]
        self._content = _checksum if checksums else np.ndarray.tobytes
        self._forms, self._bytes = list(map(_form, arrays)), self._current_bytes()
        self._arrays = arrays
        self._draws: list[Any] = []
        self._is_spent = reached.has_iterator

    @contextmanager
    def running(self) -> Generator[None]:
        """Encloses a run of the function. If that draws random numbers, no later run is alike."""
        self._draws = [generator.get() for generator in self.reached.generators]
        try:
            yield
        finally:
            self._is_spent |= self._draws != [g.get() for g in self.reached.generators]

    def _current(self) -> Iterator[Any]:
        return chain(map(operator.call, self._getters), *self._live)

    def _current_bytes(self) -> list[bytes]:
        return list(map(self._content, self._compared))

    def holds(self) -> bool:
        """Whether nothing has changed. It runs on each call of `jit`, so its loops are C's."""
        if list(map(len, self._sized)) != self._lengths or self._is_spent:
            return False
        if not all(map(operator.is_, self._current(), self._values)):
            if not all(map(_are_alike, self._current(), self._values)):
                return False
        return not self._arrays or (
            list(map(_form, self._arrays)) == self._forms
            and self._current_bytes() == self._bytes
            and (self._freeze is None or self._freeze.is_intact())
        )

    def release(self) -> None:
        """Makes the frozen arrays writable again."""
        if self._freeze:
            self._freeze.release()

    def changes(self) -> set[Any]:
        """Returns the places that have changed, as `Reach.places` names them."""
        return {place for place, _ in self._undo_steps()}

    def additions(self) -> set[Any]:
        """Returns the places that have at most been filled in, as a memo is."""
        variables = zip(self.reached.variables, self._values, strict=False)
        found: set[Any] = {v.place for v, old in variables if old is MISSING}
        for container, old in zip(self.reached.containers, self._contents, strict=True):
            if isinstance(container, dict):
                if all(_are_alike(container.get(key, MISSING), value) for key, value in old):
                    found.add(id(container))
        for entries, names in zip(self.reached.instance_dicts, self._names, strict=True):
            found.update((id(entries), name) for name in entries.keys() - names)
        return found

    def restore(self) -> None:
        """Undoes the changes that have been made since."""
        for _, undo in list(self._undo_steps()):
            undo()

    def _undo_steps(self) -> Iterator[tuple[Any, Callable[[], Any]]]:
        variables = zip(self.reached.variables, self._values, strict=False)
        for variable, old in (*variables, *zip(self.reached.generators, self._draws, strict=False)):
            if not _are_alike(variable.get(), old):
                yield variable.place, partial(variable.set or id, old)
        for container, old in zip(self.reached.containers, self._contents, strict=True):
            new = list(_items(container))
            if len(new) != len(old) or not all(map(_are_alike, new, old)):
                yield id(container), partial(_refill, container, old)
        for entries, names in zip(self.reached.instance_dicts, self._names, strict=True):
            if isinstance(entries, dict):
                for name in entries.keys() - names:
                    yield (id(entries), name), partial(entries.pop, name, None)
        for array, old in zip(self._compared, self._bytes, strict=True):
            if self._content(array) != old:
                yield id(owner_of(array)), partial(_overwrite, array, old)


def _are_alike(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and key_of(new) == key_of(old))


def _checksum(array: Array) -> bytes:
    if array.nbytes <= _LARGEST_COMPARED or array.dtype.hasobject:
        return array.tobytes()
    return zlib.crc32(array.ravel("K").view(np.uint8).data).to_bytes(4)


def _parts(container: Any) -> list[Any]:
    """Returns iterables that go on showing what a container holds."""
    return [container.keys(), container.values()] if isinstance(container, Mapping) else [container]


def _items(container: Any) -> Any:
    return container.items() if isinstance(container, Mapping) else container


def _refill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict | set):
        container.clear()
        container.update(dict(items) if isinstance(container, dict) else items)
    elif not isinstance(container, Mapping):
        while container:
            container.pop()
        container.extend(items)


def _overwrite(array: Array, data: bytes) -> None:
    if array.flags.writeable and not array.dtype.hasobject:
        array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


def _sample(array: Array) -> Array:
    """Returns a view of a few elements, spread over each axis."""
    count = max(int(_SAMPLES ** (1 / array.ndim)), 1)
    return np.asarray(array)[tuple(slice(None, None, -(-size // count)) for size in array.shape)]
