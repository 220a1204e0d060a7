"""The processes that run `sandbox`. Each serves one call at a time, and is kept for the next."""

import atexit
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path

from qcc.support.errors import InvalidValue, Unavailable

_MOST_SECONDS, _MOST_BYTES = 5, 2**28
_MOST_IDLE = 4


class _Renderer:
    def __init__(self):
        folders = [str(Path(__file__).parent), *filter(None, sys.path)]
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-S", "-m", "sandbox", str(_MOST_SECONDS), str(_MOST_BYTES)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)},
                start_new_session=True,  # so that Ctrl-C at a terminal does not reach it
            )
        _running.add(self)

    def end(self) -> None:
        _running.discard(self)
        self.process.kill()
        self.process.wait()
        self.connection.close()


_running: set[_Renderer] = set()
_idle: list[_Renderer] = []
"""A thread owns the renderer that it pops, so there is no lock for a fork to copy while held."""


def _take() -> _Renderer:
    with suppress(IndexError):
        while (renderer := _idle.pop()).process.poll() is not None:
            renderer.end()
        return renderer
    try:
        return _Renderer()
    except OSError as error:
        raise Unavailable(f"a chat template needs a Python process of its own: {error}") from None


def render(request: bytes) -> tuple[str, str]:
    """Returns the text and its shadow. A renderer that is interrupted is not used again."""
    renderer, reply = _take(), {}
    try:
        renderer.connection.send_bytes(request)
        reply = json.loads(renderer.connection.recv_bytes())
    except (EOFError, ConnectionError):
        status = renderer.process.wait()
        is_late = status == -signal.SIGPROF
        cause = f"it takes over {_MOST_SECONDS} s" if is_late else f"its process ended ({status})"
        raise InvalidValue(f"the chat template failed: {cause}") from None
    finally:
        if reply and len(_idle) < _MOST_IDLE:
            _idle.append(renderer)
        else:
            renderer.end()
    if "error" in reply:
        raise InvalidValue(f"the chat template failed: {reply['error']}")
    return reply["text"], reply["shadow"]


@atexit.register
def _end_idle() -> None:
    with suppress(IndexError):
        while True:
            _idle.pop().end()


def _disown() -> None:
    """A forked child must not talk to its parent's renderers, nor keep them alive."""
    for renderer in _running:
        renderer.connection.close()
        renderer.process.returncode = 0  # or Python warns that it is still running
    _running.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_disown)
