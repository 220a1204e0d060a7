"""Frees the GPU resources of dropped programs and graphs.

That must wait for the GPU, which would break a CUDA graph that is being captured. So while one may
be, it is put off until a call that waits anyway.
"""

import threading
import weakref
from contextlib import ExitStack, suppress
from typing import Any

from qcc.runtime.gpu.driver import Driver
from qcc.runtime.gpu.frameworks import current_streams
from qcc.support.errors import Error

_PENDING: list[tuple[Driver, Any, ExitStack]] = []
OWN_CAPTURES: set[int] = set()
"""The streams on which qcc itself is capturing."""


def freed_with(owner: object, cuda: Driver, context: Any) -> ExitStack:
    """Returns a stack of clean-ups that run once the owner is dropped."""
    cleanup = ExitStack()
    weakref.finalize(owner, _dropped, cuda, context, cleanup).atexit = False
    return cleanup


def _dropped(cuda: Driver, context: Any, cleanup: ExitStack) -> None:
    _PENDING.append((cuda, context, cleanup))
    with suppress(Error):
        if not _may_be_capturing(cuda, context):
            free_pending()


def _may_be_capturing(cuda: Driver, context: Any) -> bool:
    """CUDA tells only of a given stream, and another thread's is unknown."""
    own = threading.current_thread()
    if OWN_CAPTURES or any(not (t.daemon or t is own) for t in threading.enumerate()):
        return True
    with cuda.pushed(context):
        streams = 0, *current_streams(int(cuda.call("cuCtxGetDevice")))
        return any(int(cuda.call("cuStreamIsCapturing", stream)) for stream in streams)


def free_pending() -> None:
    while _PENDING:
        with suppress(Error, IndexError):  # the context may be gone, and all of this with it
            cuda, context, cleanup = _PENDING.pop()
            with cuda.pushed(context):
                cuda.call("cuCtxSynchronize")
                cleanup.close()
