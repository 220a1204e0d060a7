"""Warnings about a compile's options. The cache keeps them, so that a hit gives them too."""

import warnings
from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar

_RECORD: ContextVar[list[str] | None] = ContextVar("notices", default=None)
_OUTLET: ContextVar[Callable[[str], None]] = ContextVar(
    "outlet", default=lambda message: warnings.warn(message, RuntimeWarning, stacklevel=1)
)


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
