"""Reads the turns that a person types or pastes at a terminal."""

import re
import select
import sys
import termios
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress

_PASTE_SECONDS = 0.05
"""Input that follows a line as closely as this was pasted with it."""
_PASTE_BRACKETS = re.compile(r"\x1b\[20[01]~")


def turns() -> Iterator[str]:
    """Yields each line that is typed, and each paste as a whole, until Ctrl-D."""
    is_edited = False
    with suppress(ImportError):
        import readline  # which gives `input` editing and a history, if the output is a terminal

        readline.parse_and_bind("set enable-bracketed-paste on")
        is_edited = sys.stdout.isatty()
    has_ended = False
    while not has_ended:
        lines = list[str]()
        try:
            # Between calls of `input`, the terminal would cut the long lines of a paste.
            with _unbuffered() if is_edited else nullcontext():
                lines.append(_first_line())
                while _is_pending():
                    lines.append(input())
        except KeyboardInterrupt:
            print(file=sys.stderr, flush=True)
            continue
        except EOFError:
            print(file=sys.stderr, flush=True)
            has_ended = True
        text = _PASTE_BRACKETS.sub("", "\n".join(lines)).rstrip("\n")
        if text.strip():
            yield text


def _first_line() -> str:
    if sys.stdout.isatty():
        return input("> ")
    print("> ", end="", file=sys.stderr, flush=True)
    return input()


def _is_pending() -> bool:
    if select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
        return True
    with _unbuffered():  # a line that has no end yet shows only this way
        return bool(select.select([sys.stdin], [], [], 0)[0])


@contextmanager
def _unbuffered() -> Generator[None]:
    """Makes the terminal pass on each character, without waiting for the end of its line."""
    before = termios.tcgetattr(sys.stdin)
    try:
        changed = [*before[:3], before[3] & ~termios.ICANON, *before[4:]]
        termios.tcsetattr(sys.stdin, termios.TCSANOW, changed)
        yield
    finally:
        with suppress(termios.error):  # the terminal has hung up
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
