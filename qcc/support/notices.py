"""Warnings about a compile's options. The cache keeps them, so that a hit gives them too."""

import inspect
import os
import traceback
import warnings
from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_RECORD: ContextVar[list[str] | None] = ContextVar("notices", default=None)
_PACKAGE = str(Path(__file__).parent.parent) + os.sep


def _warn_at_users_line(message: str) -> None:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
    ours = [depth for depth, file in enumerate(files) if file.startswith(_PACKAGE)]
    warnings.warn(message, RuntimeWarning, stacklevel=ours[-1] + 2)


_OUTLET: ContextVar[Callable[[str], None]] = ContextVar("outlet", default=_warn_at_users_line)


def warn(*messages: str) -> None:
    record = _RECORD.get()
    if record is not None:
        record.extend(messages)
    for message in messages:
        _OUTLET.get()(message)


def warn_if_compiling(*messages: str) -> None:
    """For a pass, which also runs to show the IR of a program that has given its warnings."""
    if _RECORD.get() is not None:
        warn(*messages)


@contextmanager
def recording() -> Generator[list[str]]:
    record: list[str] = []
    token = _RECORD.set(record)
    try:
        yield record
    finally:
        _RECORD.reset(token)


@contextmanager
def redirected(outlet: Callable[[str], None]) -> Generator[None]:
    token = _OUTLET.set(outlet)
    try:
        yield
    finally:
        _OUTLET.reset(token)
