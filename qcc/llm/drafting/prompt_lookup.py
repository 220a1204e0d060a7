"""Prompt lookup: guesses that the text will go on as it did when its last tokens came before."""

from collections.abc import Generator

from qcc.llm.drafting.drafter import Drafter, Guess, Request
from qcc.symbolic.dtypes import Array

_NGRAM = 3
_PRIORS = {3: 0.4, 4: 0.5, 6: 0.65, 10: 0.8, 20: 0.9}
"""For a match of at least so many tokens."""


class PromptLookupDrafter(Drafter):
    is_free = True

    def start(self, prompt: list[int], hidden: list[Array]) -> None:
        self._tokens: list[int] = []
        self._after: dict[tuple[int, ...], int] = {}
        """Where the token is that last followed some tokens."""
        self._source = self._match = 0
        for token in prompt:
            self.append(token, None)

    def append(self, token: int, hidden: Array | None) -> None:
        tokens = self._tokens
        self._after[tuple(tokens[-_NGRAM:])] = len(tokens)
        goes_on = self._source and tokens[self._source] == token
        tokens.append(token)
        if goes_on:
            self._source, self._match = self._source + 1, self._match + 1
        else:
            self._source, self._match = self._after.get(tuple(tokens[-_NGRAM:]), 0), _NGRAM

    def guess(self, earlier: list[int]) -> Generator[Request, None, Guess | None]:
        yield from ()
        tokens, source = self._tokens, self._source
        if not source:
            return None
        period = len(tokens) - source  # a repetition that reaches the end goes on repeating
        *before, token = (tokens[source + n % period] for n in range(len(earlier) + 1))
        match = max(length for length in _PRIORS if length <= self._match + len(earlier))
        return Guess(token, ("lookup", match), _PRIORS[match]) if before == earlier else None
