"""A progress bar, for a terminal, once the work has proved slow."""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar

_DELAY_SECONDS = 1.0
_WIDTH = 24
_BUSY = ContextVar("busy", default=False)


@contextmanager
def bar(title: str) -> Generator[Callable[[float, str], None]]:
    """Yields a function that shows the fraction done and a note. A nested bar stays silent."""
    start, drawn = time.monotonic(), False
    visible = not _BUSY.get() and sys.stderr is not None and sys.stderr.isatty()

    def show(done: float, note: str) -> None:
        nonlocal drawn
        if visible and time.monotonic() - start > _DELAY_SECONDS:
            filled, drawn = "#" * round(min(done, 1) * _WIDTH), True
            print(
                f"\r\x1b[K{title} [{filled:.<{_WIDTH}}] {note}", end="", file=sys.stderr, flush=True
            )

    token = _BUSY.set(True)
    try:
        yield show
    finally:
        _BUSY.reset(token)
        if drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
