"""Keeps arrays read-only for as long as a program depends on their values."""

import gc
import inspect
import operator
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from qcc.support.arrays import Array

_LOCK = threading.RLock()
_HOLDERS: dict[int, set[threading.Event]] = {}
"""For the id of each frozen array, what to set to tell its `Freeze`s that it has been writable."""

_is_writable = operator.attrgetter("flags.writeable")


class Freeze:
    """Makes arrays read-only until it is collected, with their bases and the views that overlap
    them. NumPy passes the flag on to later views only, so the earlier ones are looked up."""

    def __init__(self, arrays: Sequence[Array]):
        related = [*arrays, *_overlapping_views(arrays)]
        distinct = {id(base): base for array in related for base in _with_bases(array)}
        self._broken = threading.Event()
        with _LOCK:
            self._arrays = [a for key, a in distinct.items() if _is_writable(a) or key in _HOLDERS]
            for array in self._arrays:
                holders = _HOLDERS.setdefault(id(array), set())
                for broken in holders if _is_writable(array) else ():
                    broken.set()  # freezing it again would hide that from them
                holders.add(self._broken)
                array.flags.writeable = False
        self.release = weakref.finalize(self, _thaw, self._arrays, self._broken)

    def is_intact(self) -> bool:
        """Whether nobody has made one of the arrays writable again."""
        return not (self._broken.is_set() or any(map(_is_writable, self._arrays)))


def _thaw(arrays: Sequence[Array], holder: threading.Event) -> None:
    with _LOCK:
        for array in sorted(arrays, key=lambda a: len(_with_bases(a))):  # NumPy wants bases first
            _HOLDERS[id(array)].remove(holder)
            if not _HOLDERS[id(array)]:
                del _HOLDERS[id(array)]
                with suppress(ValueError):  # another program still depends on its base
                    array.flags.writeable = True


def _with_bases(array: Array) -> list[Array]:
    chain = [array]
    while isinstance(chain[-1].base, np.ndarray):
        chain.append(chain[-1].base)
    return chain


def owner_of(array: Array) -> Array:
    return _with_bases(array)[-1]


def _overlapping_views(arrays: Sequence[Array]) -> Iterator[Array]:
    by_owner: dict[int, list[Array]] = {}
    for array in arrays:
        by_owner.setdefault(id(owner_of(array)), []).append(array)
    for view in _live_arrays():
        if any(np.may_share_memory(view, a) for a in by_owner.get(id(owner_of(view)), ())):
            yield view


def _live_arrays() -> list[Array]:
    """The collector tracks no array, and no dict or tuple of nothing else, so this looks at what
    the tracked objects and the running frames refer to."""
    variables = list(_frames_variables())
    held = gc.get_referents(*(gc.get_objects() + variables))
    found: list[Array] = []
    while held:
        found += [item for item in held if issubclass(type(item), np.ndarray)]
        untracked = [i for i in held if type(i) in (dict, tuple) and not gc.is_tracked(i)]
        held = gc.get_referents(*untracked)
    return found


def _frames_variables() -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        variables = frame.f_locals
        yield from (dict(variables), frame.f_globals)
        # Before Python 3.13 that made a copy, which the frame would keep, and with it what the
        # function deletes later. If only the frame and this code hold it, it is not in use.
        is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(variables, dict)
        if is_copy and sys.getrefcount(variables) == 3:
            variables.clear()
