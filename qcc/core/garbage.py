"""IR is a great many small objects, which Python's collector would walk again and again."""

import gc
from collections.abc import Generator
from contextlib import contextmanager

_COLLECT_AFTER = 100_001


@contextmanager
def seldom_collected() -> Generator[None]:
    usual = gc.get_threshold()
    gc.set_threshold(max(usual[0], _COLLECT_AFTER) * bool(usual[0]), *usual[1:])
    try:
        yield
    finally:
        if usual[0] != _COLLECT_AFTER:  # or a caller, or another thread's compile, has set it
            gc.set_threshold(*usual)
