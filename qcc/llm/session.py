"""One sequence of tokens, and its cache."""

import math
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from qcc import targets
from qcc.api.program import Program
from qcc.llm.caches import CpuCache, GpuCache
from qcc.llm.decoder import Config
from qcc.llm.rewinding import Rewinder
from qcc.llm.sampling import Logits, checked_count
from qcc.llm.text.tokenizer import checked_tokens
from qcc.support.arrays import aligned_empty
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import F32, Array


class Session:
    """`Model.session` makes these. Each serves one thread at a time, and `copy.copy` forks it."""

    def __init__(self, program: Program, config: Config, context: int):
        self.program, self.context, self._config = program, context, config
        self._tokens: list[int] = []
        self._lock = threading.RLock()
        self.version = 0
        """Counts the changes, so that a generator can tell that another has used the session."""
        kind = GpuCache if targets.find(program.target).is_gpu else CpuCache
        self._cache: Any = kind(program, config, context)
        self._rewinder = Rewinder(self._cache)

    def __copy__(self) -> "Session":
        fork = Session(self.program, self._config, self.context)
        with self._exclusive():
            fork._cache.copy_from(self._cache, self.length, self._rewinder.spans)
            fork._rewinder.copy_from(self._rewinder)
            fork._tokens = self.tokens
        return fork

    def __deepcopy__(self, _: object) -> "Session":
        return self.__copy__()

    @contextmanager
    def _exclusive(self) -> Generator[None]:
        if not self._lock.acquire(blocking=False):
            raise InvalidValue("another thread is using this session; give each thread its own")
        try:
            yield
        finally:
            self._lock.release()

    def __repr__(self) -> str:
        return f"<qcc.llm.Session with {self.length} of {self.context} tokens>"

    @property
    def length(self) -> int:
        return len(self._tokens)

    @property
    def tokens(self) -> list[int]:
        return list(self._tokens)

    def rewind(self, length: int) -> None:
        """Forgets all but the first tokens."""
        if checked_count(length, "length") > self.length:
            raise InvalidValue(f"cannot rewind to {length} tokens, since there are {self.length}")
        with self._exclusive():
            del self._tokens[length:]
            self.version += 1

    def feed(self, ids: Any, *, all_logits: bool = False) -> Array:
        """Appends tokens, and returns the logits of the last, or a row of them for each. If it is
        refused or interrupted, the session stays as it was."""
        with self._exclusive():
            tokens = self.tokens_that_fit(ids, self.length)
            logits = self._logits(len(tokens) if all_logits else 1)
            for start, end in self._steps(len(tokens)):
                out = logits[start:end] if all_logits else logits[: int(end == len(tokens))]
                self._cache.step(tokens[start:end], self.length + start, out)
            self.accept(*tokens)
        return logits if all_logits else logits[0]

    def _steps(self, count: int) -> Iterator[tuple[int, int]]:
        """Yields the bounds of the steps that feed so many tokens. If the cache has forgotten some
        of the session's own, it first feeds those again."""
        self.version += 1
        position, no_logits = self._rewinder.resume(self.length), self._logits(0)
        for start, end in self._chunks(position, self.length):
            self._cache.step(self._tokens[start:end], start, no_logits)
        self._rewinder.before_feeding(count)
        for start, end in self._chunks(self.length, self.length + count):
            yield start - self.length, end - self.length

    def _chunks(self, first: int, stop: int) -> Iterator[tuple[int, int]]:
        """Cuts positions into steps of about one length. The caller takes each in turn."""
        count = math.ceil((stop - first) / self._cache.chunk)
        size = math.ceil((stop - first) / count) if count else 1
        for start in range(first, stop, size):
            end = min(start + size, stop)
            self._rewinder.before_step(end)
            yield start, end
            self._rewinder.after_step(end)

    def _logits(self, rows: int) -> Array:
        return aligned_empty((rows, self._config.vocabulary), F32)

    # The rest serves `generation`, and is not public.

    def preview(self, tokens: Sequence[int], last: int) -> Sequence[Logits]:
        """Returns the logits of the last few tokens, and fills the cache past the session's
        length."""
        rows: list[Logits] = []
        with self._exclusive():
            for start, end in self._steps(len(tokens)):
                wanted = min(max(end - (len(tokens) - last), 0), end - start)
                rows += self._cache.step_to_sample(tokens[start:end], self.length + start, wanted)
        return rows

    def accept(self, *tokens: int) -> None:
        """Appends the next of the tokens that were previewed."""
        self._tokens += tokens

    def tokens_that_fit(self, ids: Any, past: int) -> list[int]:
        """Returns the ids as a list, if they are tokens that fit after `past` others."""
        tokens = checked_tokens(ids, self._config.vocabulary)
        if not tokens:
            raise InvalidValue("there are no tokens to feed")
        if past + len(tokens) > self.context:
            after = f", {len(tokens)} after {past}," if past else ""
            raise InvalidValue(
                f"{past + len(tokens)} tokens{after} do not fit the context of {self.context}"
            )
        return tokens

    def shared_prefix(self, tokens: Sequence[int]) -> int:
        """Returns how many of these tokens need not be fed again. The last always must."""
        pairs = enumerate(zip(self._tokens, tokens[:-1], strict=False))
        return next((n for n, (old, new) in pairs if old != new), min(self.length, len(tokens) - 1))

    def resume(self, ids: Sequence[int]) -> Logits:
        """Makes the session hold just these tokens, and returns the logits of the last."""
        with self._exclusive():
            tokens = self.tokens_that_fit(ids, 0)
            self.rewind(self.shared_prefix(tokens))
            (logits,) = self.preview(new := tokens[self.length :], 1)
            self.accept(*new)
        return logits
