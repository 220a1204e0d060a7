"""One sequence of tokens, as its user sees it."""

import threading
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from qcc.llm.batching.jobs import Job
from qcc.llm.batching.scheduler import Scheduler
from qcc.llm.batching.sequence import common_prefix
from qcc.llm.sampling import checked_count
from qcc.llm.text.tokenizer import checked_tokens
from qcc.support.arrays import aligned_empty
from qcc.support.errors import InvalidType, InvalidValue, PastContext, prefixed
from qcc.symbolic.dtypes import F32, Array


class Session:
    """`Model.session` makes these. Each serves one thread at a time, and `copy.copy` forks it."""

    def __init__(self, scheduler: Scheduler, context: int, saves: bool = True):
        self.scheduler, self.program, self.context = scheduler, scheduler.program, context
        self._sequence, self._length = scheduler.sequence(saves), 0
        """The sequence may have more tokens than the session: those that were only previewed."""
        self._user: dict[None, int] = {}
        """Has the thread that is using it. Ctrl-C could leave a lock barring that thread too."""
        self.version = 0
        """Counts the changes, so that a generator can tell that another has used the session."""
        self.companion: Session | None = None
        """The same text in a smaller model, which drafts."""

    def __copy__(self) -> "Session":
        fork = Session(self.scheduler, self.context)
        with self.exclusive(), self.scheduler.lock:
            fork._sequence.tokens, fork._length = self.tokens, self._length
            fork._sequence.adopt(self._sequence, self._length)
        return fork

    def __deepcopy__(self, _: object) -> "Session":
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise InvalidType("a session cannot be pickled; keep its `tokens`, and feed those again")

    def __repr__(self) -> str:
        return f"<qcc.llm.Session with {self.length} of {self.context} tokens>"

    @property
    def length(self) -> int:
        return self._length

    @property
    def tokens(self) -> list[int]:
        return self._sequence.tokens[: self._length]

    def rewind(self, length: int) -> None:
        """Forgets all but the first tokens."""
        if checked_count(length, "length") > self.length:
            raise InvalidValue(f"cannot rewind to {length} tokens, since there are {self.length}")
        with self.exclusive():
            self._replace(int(length), [])

    def feed(self, ids: Any, *, all_logits: bool = False) -> Array:
        """Appends tokens, and returns the logits of the last, or a row of them for each. If it is
        refused or interrupted, the session stays as it was."""
        logits = feed_all([self], [ids], all_logits)
        return logits if all_logits else logits[0]

    # The rest is not public.

    @contextmanager
    def exclusive(self) -> Generator[None]:
        thread = threading.get_ident()
        try:
            if self._user.setdefault(None, thread) != thread:
                raise InvalidValue("another thread is using this session; give each thread its own")
            yield
        finally:
            if self._user.get(None) == thread:
                self._user.clear()

    def _replace(self, past: int, tokens: list[int]) -> None:
        with self.scheduler.lock:
            self._length, self.version = past, self.version + 1
            self._sequence.replace(past, tokens)

    def preview(
        self, tokens: list[int], wanted: int, past: int | None = None, **fields: Any
    ) -> Job:
        """Returns the job that computes tokens past the session's length, or after its first
        few."""
        self._replace(self._length if past is None else past, tokens)
        return Job(self._sequence, wanted, **fields)

    def evict(self) -> None:
        """Gives up its pages, and its companion's. The next step computes them again."""
        with self.scheduler.lock:
            self._sequence.forget()
        if self.companion:
            self.companion.evict()

    def accept(self, count: int) -> None:
        """Appends the next of the tokens that were previewed."""
        self._length += count

    def tokens_that_fit(self, ids: Any, past: int) -> list[int]:
        return tokens_that_fit(ids, self.scheduler.config.vocabulary, past, self.context)

    def shared_prefix(self, tokens: list[int]) -> int:
        """Returns how many of these tokens need not be fed again. The last always must."""
        return min(common_prefix(self._sequence.tokens, tokens), self._length, len(tokens) - 1)


def tokens_that_fit(ids: Any, vocabulary: int, past: int, context: int) -> list[int]:
    """Returns the ids as a list, if they are tokens that fit after `past` others."""
    if not (tokens := checked_tokens(ids, vocabulary)):
        raise InvalidValue("there are no tokens to feed")
    if (total := past + len(tokens)) > context:
        after = f", {len(tokens)} after {past}," if past else ""
        raise PastContext(f"{total} tokens{after} do not fit the context of {context}")
    return tokens


def feed_all(sessions: list[Session], ids: list[Any], all_logits: bool = False) -> Array:
    """Feeds each of one model's sessions, or else none. Returns their logits in one array."""
    lengths = [session.length for session in sessions]
    try:
        with ExitStack() as locks:
            for session in sessions:
                locks.enter_context(session.exclusive())
            return _fed(sessions, ids, all_logits)
    except KeyboardInterrupt:
        for session, length in zip(sessions, lengths, strict=True):
            session.accept(length - session.length)
        raise


def _fed(sessions: list[Session], ids: list[Any], all_logits: bool) -> Array:
    lists, scheduler = list[list[int]](), sessions[0].scheduler
    for number, (session, own) in enumerate(zip(sessions, ids, strict=True)):
        with prefixed(f"session {number}" if len(sessions) > 1 else ""):
            lists.append(session.tokens_that_fit(own, session.length))
    counts, jobs = [len(own) if all_logits else 1 for own in lists], list[Job]()
    free = logits = aligned_empty((sum(counts), scheduler.config.vocabulary), F32)
    for session, tokens, count in zip(sessions, lists, counts, strict=True):
        jobs.append(session.preview(tokens, count, out=free[:count]))
        free = free[count:]
    scheduler.run(jobs)
    for session, tokens in zip(sessions, lists, strict=True):
        session.accept(len(tokens))
    return logits
