"""Renders the templates that come on standard input, which is a socket, until that is closed.

Jinja's sandbox keeps a template from Python's attributes, but not from using any amount of time or
memory, even in one expression. The system's limits do that.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

from .environment import compile_template
from .provenance import Traced, shadow

_KEYWORDS = {
    "role": (
        "system", "developer", "user", "assistant", "model", "tool", "function", "ipython",
        "observation",
    ),
    "type": ("text", "image", "audio", "video"),
}  # fmt: skip
"""Templates make control tokens of these, as in `"<|" + message.role + "|>"`."""

_compiled = lru_cache(maxsize=8)(compile_template)


def _tainted(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {Traced(name): _tainted(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_tainted(item) for item in value]
    is_text = isinstance(value, str) and value not in _KEYWORDS.get(key, ())
    return Traced(value) if is_text else value


def _reply(request: bytes) -> bytes:
    try:
        source, trusted, untrusted = json.loads(request)
        variables = trusted | {name: _tainted(value) for name, value in untrusted.items()}
        text = _compiled(source).render(variables)
        return json.dumps({"text": text, "shadow": shadow(text)}).encode()
    except MemoryError:
        cause = "it builds too large a value"
    except Exception as error:  # a template can raise whatever its expressions do
        cause = f"{error!s:.500}"
    return json.dumps({"error": cause}).encode()


def main() -> None:
    seconds, size = map(int, sys.argv[1:])
    with suppress(ValueError):  # it is lower already
        resource.setrlimit(resource.RLIMIT_AS, (size, size))
    # SIGPROF ends the process, even within one long operation. The parent may have turned it off.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    with suppress(EOFError, OSError, MemoryError), Connection(0) as parent:
        while True:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            parent.send_bytes(_reply(parent.recv_bytes()))


if __name__ == "__main__":
    main()
