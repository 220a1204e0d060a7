"""Lets a session go back to any position, though its cache forgets.

A recurrent state reaches back only `REWIND` tokens, and a sliding window's cache gives up the
memory of what is long past. So at some positions the states are copied, and the windows are kept.
To go further back than the cache reaches, a session restores the nearest of those, and feeds the
tokens after it again. That gives the same bits.
"""

import math
from dataclasses import dataclass, replace
from typing import Protocol

from qcc.library.recurrences import REWIND
from qcc.symbolic.dtypes import Array

_PAGE = 256
"""Windows give up memory so many tokens at a time, and reach back at least as far."""
_LONGEST_DRAFT, _PERIOD = 8, 256
_MOST_SAVED = {"prompt": 3, "periodic": 2}

Span = tuple[int, int]


class Forgetful(Protocol):
    has_states: bool
    shortest_window: int | None

    def states(self) -> list[Array]: ...
    def restore(self, states: list[Array]) -> None: ...
    def keep_windows(self, spans: list[Span]) -> None: ...


@dataclass(frozen=True)
class _Saved:
    first: int
    last: int
    """From it, a step can start at any position from the first to the last."""
    states: list[Array]
    occasion: str


class Rewinder:
    def __init__(self, cache: Forgetful):
        self._cache, self._saved = cache, list[_Saved]()
        self._first: float = 0
        self._last = 0
        """The cache itself serves the positions from the first to the last."""
        self._follows_prompt = False

    def copy_from(self, other: "Rewinder") -> None:
        vars(self).update(vars(other), _cache=self._cache, _saved=list(other._saved))

    @property
    def spans(self) -> list[Span]:
        """The positions at which a step may yet start, whose windows are therefore held."""
        own = [(int(self._first), self._last)] if self._first <= self._last else []
        return [*((saved.first, saved.last) for saved in self._saved), *own]

    def resume(self, position: int) -> int:
        """Returns the nearest position, up to this one, at which a step can start."""
        reaching = (saved for saved in self._saved if saved.first <= position)
        self._saved = [replace(saved, last=min(saved.last, position)) for saved in reaching]
        self._last = min(self._last, position)
        if self._first > self._last:
            best = max(self._saved, key=lambda saved: saved.last, default=None)
            self._first = math.inf  # in case of Ctrl-C
            if best:
                self._cache.restore(best.states)
            self._last, self._first = (best.last, best.first) if best else (0, 0)
        return self._last

    def before_feeding(self, count: int) -> None:
        """A conversation tends to go back to the end of a prompt, and Ctrl-C to its start."""
        is_prompt, since = count > _LONGEST_DRAFT, self._last - self._newest()
        if since > REWIND and (is_prompt or self._follows_prompt):
            self._save("prompt")
        elif since > _PERIOD and self._cache.has_states:
            self._save("periodic")
        self._follows_prompt = is_prompt

    def before_step(self, end: int) -> None:
        """A step that is interrupted may have overwritten as much as one that ends."""
        self._first = max(self._first, self._earliest(end))

    def after_step(self, end: int) -> None:
        is_new_page, self._last = end // _PAGE != self._last // _PAGE, end
        if is_new_page and self._first:
            self._cache.keep_windows(self.spans)

    def _earliest(self, end: int) -> int:
        if self._cache.has_states:
            return end - REWIND
        window = self._cache.shortest_window
        return end - _PAGE if window and end - _PAGE > window else 0

    def _newest(self) -> int:
        return max((saved.last for saved in self._saved), default=0)

    def _save(self, occasion: str) -> None:
        if not (self._cache.has_states or self._cache.shortest_window):
            return
        alike = [saved for saved in self._saved if saved.occasion == occasion]
        if len(alike) == _MOST_SAVED[occasion]:  # the first prompt's may serve other conversations
            dropped = alike[occasion == "prompt"]
            self._saved = [saved for saved in self._saved if saved is not dropped]
        first = max(int(self._first), self._last - _PAGE)
        self._saved.append(_Saved(first, self._last, self._cache.states(), occasion))
