"""Makes garbage collection rarer while compiling. IR is a great many small objects, which Python's
collector would walk again and again."""

import gc
import os
import threading
from collections.abc import Generator
from contextlib import contextmanager

_COLLECT_AFTER = 100_001
"""This threshold counts allocations. It is an unlikely number, so that a change which the user's
program makes meanwhile can be detected."""

_LOCK = threading.RLock()
_usual: list[int] = []
"""The threshold to go back to, once for each compile that is running."""
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


@contextmanager
def seldom_collected() -> Generator[None]:
    with _LOCK:
        now = gc.get_threshold()[0]
        _usual.append(_usual[-1] if _usual and now == _COLLECT_AFTER else now)
        if 0 < now < _COLLECT_AFTER:
            gc.set_threshold(_COLLECT_AFTER)
    try:
        yield
    finally:
        with _LOCK:
            usual = _usual.pop(0)
            if not _usual and gc.get_threshold()[0] == _COLLECT_AFTER:
                gc.set_threshold(usual)
