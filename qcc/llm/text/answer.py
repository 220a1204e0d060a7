"""The text that is made of an answer's tokens, up to a stop string."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any

from qcc.llm.text.tokenizer import Stream, Unspoken, checked_tokens
from qcc.support.errors import InvalidType, InvalidValue


def checked_stops(stop: Any, vocabulary: int) -> tuple[list[str], set[int]]:
    """Returns the strings and the tokens that end an answer."""
    given = [stop] if isinstance(stop, str | Integral) else [] if stop is None else stop
    if not isinstance(given, Collection) or not all(isinstance(s, str | Integral) for s in given):
        raise InvalidType(f"stop is a string, a token or a list of those, got {stop!r:.60}")
    if "" in given:
        raise InvalidValue("a stop string cannot be empty")
    return [s for s in given if isinstance(s, str)], set(
        checked_tokens([n for n in given if not isinstance(n, str)], vocabulary)
    )


class Answer:
    """Gives the text before the first stop string. What may be the start of one is held back."""

    def __init__(self, stream: Stream, stops: Sequence[str], tags: Collection[str] = ()):
        """It leaves out special tokens, but for the `tags`."""
        self._tags = tags
        self._stream, self._stops, self.is_stopped = stream, stops, False
        self._pending: list[str] = []
        """Characters, and the texts of special tokens."""

    def push(self, token: int) -> str:
        return self._ready(self._stream.push(token))

    def finish(self) -> str:
        return (
            ""
            if self.is_stopped
            else self._ready(self._stream.flush()) + self._spoken(self._pending)
        )

    def _ready(self, piece: str) -> str:
        pending = self._pending + ([piece] if isinstance(piece, Unspoken) else list(piece))
        matches = [_match(pending, stop) for stop in self._stops]
        found = [at for at, is_whole in matches if is_whole]
        end = min(found or (at for at, _ in matches), default=len(pending))
        self.is_stopped, self._pending = bool(found), [] if found else pending[end:]
        return self._spoken(pending[:end])

    def _spoken(self, pending: Sequence[str]) -> str:
        return "".join(own for own in pending if not isinstance(own, Unspoken) or own in self._tags)


def _match(pending: Sequence[str], stop: str) -> tuple[int, bool]:
    """Returns where a stop string starts, or may yet, and whether all of it is there. It sees only
    those special tokens that it spells out."""
    seen = ["" if isinstance(item, Unspoken) and item not in stop else item for item in pending]
    for at in (at for at, item in enumerate(seen) if item):
        rest = "".join(seen[at:])
        if rest.startswith(stop) or stop.startswith(rest):
            return at, len(rest) >= len(stop)
    return len(pending), False
