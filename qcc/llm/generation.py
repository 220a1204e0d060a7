"""The loop that generates tokens, and the text that is made of them."""

import time
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from qcc.llm.prompt_lookup import PromptLookupDrafter
from qcc.llm.sampling import Logits, Sampler
from qcc.llm.session import Session
from qcc.llm.text.tokenizer import Stream, Unspoken, checked_tokens
from qcc.support.errors import InvalidType, InvalidValue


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
    ends: Collection[int], guess: bool, statistics: Statistics,
) -> Generator[int]:  # fmt: skip
    """Yields tokens. Whenever it pauses, the session holds the prompt and all but the last of them,
    as it would with no guesses."""
    room, started = session.context + 1 - len(prompt), time.perf_counter()
    limit, cause = (room, "context") if limit is None or limit > room else (limit, "max_tokens")
    statistics.reused_tokens = session.shared_prefix(prompt)
    logits, drafter = session.resume(prompt), PromptLookupDrafter(prompt)
    statistics.prompt_tokens, statistics.prompt_seconds = len(prompt), time.perf_counter() - started
    started, ahead, drafted = time.perf_counter(), list[tuple[int, Logits]](), 0
    history = list(prompt)
    while statistics.tokens < limit:
        token = sample(logits, history)
        if token in ends:
            statistics.end = "stop"
            return
        statistics.tokens, statistics.seconds = statistics.tokens + 1, time.perf_counter() - started
        version = session.version
        yield token
        if session.version != version:
            raise InvalidValue("the session was changed while it was generating")
        history.append(token)
        drafter.append(token)
        if statistics.tokens == limit:
            break
        if not ahead or ahead[0][0] != token:
            drafter.report(drafted, drafted - len(ahead))
            draft = drafter.draft(limit - statistics.tokens - 1) if guess else []
            rows = session.preview([token, *draft], 1 + len(draft))
            ahead = list(zip([token, *draft], rows, strict=True))
            drafted, statistics.steps = len(draft), statistics.steps + 1
        session.accept(token)
        logits = ahead.pop(0)[1]
    statistics.end = cause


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
    ids: Iterable[int], stream: Stream, stops: Sequence[str], statistics: Statistics
) -> Generator[str]:
    """Yields the text before the first stop string. What may be the start of one is held back."""

    def pieces() -> Iterator[str]:
        yield from map(stream.push, ids)
        yield stream.flush()

    pending: list[str] = []  # characters, and the texts of special tokens
    for piece in pieces():
        pending += [piece] if isinstance(piece, Unspoken) else piece
        matches = [_match(pending, stop) for stop in stops]
        if found := [at for at, is_whole in matches if is_whole]:
            pending, statistics.end = pending[: min(found)], "stop"
            break
        end = min((at for at, _ in matches), default=len(pending))
        if ready := _spoken(pending[:end]):
            yield ready
        del pending[:end]
    if rest := _spoken(pending):
        yield rest


def _spoken(pending: Sequence[str]) -> str:
    return "".join(item for item in pending if not isinstance(item, Unspoken))


def _match(pending: Sequence[str], stop: str) -> tuple[int, bool]:
    """Returns where a stop string starts, or may yet, and whether all of it is there. It sees only
    those special tokens that it spells out."""
    seen = ["" if isinstance(item, Unspoken) and item not in stop else item for item in pending]
    for at in (at for at, item in enumerate(seen) if item):
        rest = "".join(seen[at:])
        if rest.startswith(stop) or stop.startswith(rest):
            return at, len(rest) >= len(stop)
    return len(pending), False
