"""The loop that generates tokens, and the text that is made of them."""

import time
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from qcc.llm.guessing import Guesser
from qcc.llm.sampling import Sampler
from qcc.llm.session import Session
from qcc.llm.text.tokenizer import Stream, Unspoken, checked_tokens
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import Array


@dataclass
class Statistics:
    prompt_tokens: int = 0
    reused_tokens: int = 0
    """Those of the prompt that the session already held."""
    prompt_seconds: float = 0
    tokens: int = 0
    seconds: float = 0
    steps: int = 0
    """After the prompt. There are fewer than tokens where guesses were right."""
    end: str | None = None
    """Why it ended: "stop", "max_tokens" or "context"."""


def tokens(
    session: Session, prompt: Sequence[int], sample: Sampler, limit: int | None,
    ends: Collection[int], guess: bool, noted: Statistics,
) -> Generator[int]:  # fmt: skip
    """Yields tokens. Whenever it pauses, the session holds the prompt and all but the last of them,
    as it would with no guesses."""
    room, started = session.context + 1 - len(prompt), time.perf_counter()
    limit, cause = (room, "context") if limit is None or limit > room else (limit, "max_tokens")
    noted.reused_tokens = session.shared_prefix(prompt)
    logits, guesser = session.resume(prompt), Guesser(prompt)
    noted.prompt_tokens, noted.prompt_seconds = len(prompt), time.perf_counter() - started
    started, ahead, guessed = time.perf_counter(), list[tuple[int, Array]](), 0
    history = list(prompt)
    while noted.tokens < limit:
        if (token := sample(logits, history)) in ends:
            noted.end = "stop"
            return
        noted.tokens, noted.seconds = noted.tokens + 1, time.perf_counter() - started
        version = session.version
        yield token
        if session.version != version:
            raise InvalidValue("the session was changed while it was generating")
        history.append(token)
        guesser.append(token)
        if noted.tokens == limit:
            break
        if not ahead or ahead[0][0] != token:
            guesser.report(guessed, guessed - len(ahead))
            guesses = guesser.guesses(limit - noted.tokens - 1) if guess else []
            ahead = list(zip([token, *guesses], session.preview([token, *guesses]), strict=True))
            guessed, noted.steps = len(guesses), noted.steps + 1
        session.accept(token)
        logits = ahead.pop(0)[1]
    noted.end = cause


def checked_stops(stop: Any, vocabulary: int) -> tuple[list[str], set[int]]:
    """Returns the strings and the tokens that end an answer."""
    given = [stop] if isinstance(stop, str | Integral) else [] if stop is None else stop
    if not isinstance(given, Collection) or not all(isinstance(s, str | Integral) for s in given):
        raise InvalidType(f"stop is a string, a token or a list of those, got {stop!r:.60}")
    if "" in given:
        raise InvalidValue("a stop string cannot be empty")
    return [s for s in given if isinstance(s, str)], set(
        checked_tokens([n for n in given if not isinstance(n, str)], vocabulary)
    )


def text(
    ids: Iterable[int], stream: Stream, stops: Sequence[str], noted: Statistics
) -> Generator[str]:
    """Yields the text before the first stop string. What may be the start of one is held back."""

    def pieces() -> Iterator[str]:
        yield from map(stream.push, ids)
        yield stream.flush()

    held: list[str] = []  # characters, and the texts of special tokens
    for piece in pieces():
        held += [piece] if isinstance(piece, Unspoken) else piece
        matches = [_match(held, stop) for stop in stops]
        if found := [at for at, is_whole in matches if is_whole]:
            held, noted.end = held[: min(found)], "stop"
            break
        end = min((at for at, _ in matches), default=len(held))
        if ready := _spoken(held[:end]):
            yield ready
        del held[:end]
    if rest := _spoken(held):
        yield rest


def _spoken(held: Sequence[str]) -> str:
    return "".join(item for item in held if not isinstance(item, Unspoken))


def _match(held: Sequence[str], stop: str) -> tuple[int, bool]:
    """Returns where a stop string starts, or may yet, and whether all of it is there. It sees only
    those special tokens that it spells out."""
    seen = ["" if isinstance(item, Unspoken) and item not in stop else item for item in held]
    for at in (at for at, item in enumerate(seen) if item):
        rest = "".join(seen[at:])
        if rest.startswith(stop) or stop.startswith(rest):
            return at, len(rest) >= len(stop)
    return len(held), False
