"""Other processes that help with one compile.

Each is a new interpreter that talks over its own pipes. It imports none of the user's code,
inherits no lock, and ends with the compile, so it is safe in a notebook, in a server and around a
`fork`. This process takes jobs too, and repeats any that a worker fails at, so a worker can only
save time.
"""

from __future__ import annotations

import os
import pickle
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from qcc.runtime import cache
from qcc.support import progress
from qcc.support.errors import InvalidValue
from qcc.targets import host

T = TypeVar("T")

_OPS_PER_WORKER = 60
"""A worker takes half a second to start, in which a graph of this many ops is about compiled."""
_MOST_WORKERS = 7
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


def useful_count(ops: int) -> int:
    """Returns how many workers would speed up the compile of a graph of so many ops."""
    text = os.environ.get("QCC_COMPILE_PROCESSES") or str(host.usable_cores())
    if not re.fullmatch(r"[1-9][0-9]{0,3}", text):
        raise InvalidValue(f"QCC_COMPILE_PROCESSES must be a number from 1 up, got {text!r}")
    # Where Python is embedded, `sys.executable` is the host program.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return min(int(text) - 1, ops // _OPS_PER_WORKER, _MOST_WORKERS) if is_python else 0


class Workers:
    """Starts its processes at once, so that they import `preload`, the module of their jobs, while
    the first passes run."""

    def __init__(self, count: int, preload: str):
        self._processes: list[subprocess.Popen[Any]] = []
        command = [sys.executable, "-P", "-c", _START, preload, *map(str, sys.path)]
        pipes: Any = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        settings = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        with suppress(OSError):
            for _ in range(count):
                # In a session of its own, it is not interrupted from the terminal.
                started = subprocess.Popen(command, env=settings, start_new_session=True, **pipes)
                self._processes.append(started)

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            with suppress(OSError), process:  # which closes its pipes, and waits
                pass

    def run(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Returns the results of jobs that can be pickled, which are started in order."""
        waiting, results = deque(enumerate(jobs)), dict[int, T]()
        busy = [threading.Lock() for _ in self._processes]
        with suppress(RuntimeError):  # no more threads
            for process, lock in zip(self._processes, busy, strict=True):
                shared = process, lock, cache.key(), waiting, results
                threading.Thread(target=_feed, args=shared, daemon=True).start()
        with progress.bar("qcc: compiling") as show:
            for number, job in _drain(waiting):
                results[number] = job()
                show(len(results) / len(jobs), f"{len(results)} of {len(jobs)} kernels")
        for lock in busy:
            with lock:
                pass
        return [results[n] if n in results else job() for n, job in enumerate(jobs)]


def _drain(waiting: deque[T]) -> Iterator[T]:
    """Takes items until none is left, from a queue that other threads take from too."""
    with suppress(IndexError):
        while True:
            yield waiting.popleft()


def _feed(
    process: subprocess.Popen[bytes],
    busy: threading.Lock,
    version: str,
    waiting: deque[tuple[int, Callable[[], T]]],
    results: dict[int, T],
) -> None:
    requests, replies = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
    with suppress(Exception):
        # Another key means that qcc's files have changed, or that floats are rounded another way.
        if pickle.load(replies) == version:
            with busy:
                for number, job in _drain(waiting):
                    _send(job, requests)
                    results[number] = pickle.load(replies)


def _send(value: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(value))
    pipe.flush()


def serve(preload: str) -> None:
    """A worker's whole life. An error ends it, and so does the end of its input."""
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    import_module(preload)
    _send(cache.key(), replies)
    while True:
        _send(pickle.load(sys.stdin.buffer)(), replies)
