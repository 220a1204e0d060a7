"""Warnings about a compile's options. The cache keeps them, so that a hit gives them too."""

import warnings
from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar

_RECORD: ContextVar[list[str] | None] = ContextVar("notices", default=None)


def warn(*messages: str) -> None:
    record = _RECORD.get()
    if record is not None:
        record.extend(messages)
    for message in messages:
        warnings.warn(message, RuntimeWarning, stacklevel=1)


@contextmanager
def recording() -> Generator[list[str]]:
    record: list[str] = []
    token = _RECORD.set(record)
    try:
        yield record
    finally:
        _RECORD.reset(token)
