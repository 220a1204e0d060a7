"""Lets a run-time size pass for the integer that it stands for, and notes where it cannot.

`jit` traces a function with integers first and with run-time sizes later, and both must take the
same branches.
"""

import sys
from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from qcc.frontend.graph import RECORDER
from qcc.frontend.origins import user_line

Line = tuple[str, int] | None

_INSPECTIONS: ContextVar[list[Line] | None] = ContextVar("inspections", default=None)


@contextmanager
def watching_inspections() -> Generator[list[Line]]:
    """Collects the lines that ask a run-time size for what only its value could tell. They may go
    on without an error: they may catch it, or only have asked for text."""
    lines: list[Line] = []
    token = _INSPECTIONS.set(lines)
    try:
        yield lines
    finally:
        _INSPECTIONS.reset(token)


def note_inspection() -> None:
    if (lines := _INSPECTIONS.get()) is not None:
        lines.append(user_line())


def _is_asked_by_traced_code() -> bool:
    """Whether the caller's caller is outside qcc, which must see a size for what it is."""
    frame = sys._getframe(2)  # pyright: ignore[reportPrivateUsage]
    while frame.f_back and frame.f_globals.get("__name__") == "abc":
        frame = frame.f_back
    is_own = str(frame.f_globals.get("__name__")).startswith("qcc.")
    return not is_own and RECORDER.get() is not None


class Disguised:
    """A run-time number, which is an `int`, a `float` or a `bool` to `isinstance`."""

    def _stands_for(self) -> type:
        raise NotImplementedError

    def _text(self) -> str:
        raise NotImplementedError

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._stands_for() if _is_asked_by_traced_code() else type(self)

    def __repr__(self) -> str:
        if _is_asked_by_traced_code():
            note_inspection()
        return self._text()

    def __getattr__(self, name: str) -> Any:
        if _is_asked_by_traced_code() and hasattr(self._stands_for(), name):
            note_inspection()
        raise AttributeError(f"a run-time size has no attribute {name!r}")
