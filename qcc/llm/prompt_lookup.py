"""Prompt lookup: guesses that the text will go on as it did when its last tokens came before."""

from collections.abc import Sequence

_LONGEST_DRAFT = 7
"""With the token before them they are eight rows, each of which has the bits of a single step."""
_NGRAM = 3
_LONGEST_MATCH = 24


class PromptLookupDrafter:
    """A longer match earns more guesses. Each failure raises the match that it takes to guess at
    all, so on text that repeats nothing, hardly any step has a wasted row."""

    def __init__(self, tokens: Sequence[int]):
        self._tokens: list[int] = []
        self._after: dict[tuple[int, ...], int] = {}
        """Where the token is that last followed some tokens."""
        self._source, self._needed = 0, _NGRAM
        for token in tokens:
            self.append(token)

    def append(self, token: int) -> None:
        tokens = self._tokens
        self._after[tuple(tokens[-_NGRAM:])] = len(tokens)
        goes_on = self._source and tokens[self._source] == token
        tokens.append(token)
        self._source = self._source + 1 if goes_on else self._after.get(tuple(tokens[-_NGRAM:]), 0)

    def draft(self, most: int) -> list[int]:
        tokens, source, match = self._tokens, self._source, 0
        while (
            match < min(source, _LONGEST_MATCH) and tokens[source - 1 - match] == tokens[-1 - match]
        ):
            match += 1
        count = max(0, min(match + 1 - self._needed, _LONGEST_DRAFT, most))
        period = len(tokens) - source  # a repetition that reaches the end goes on repeating
        return [tokens[source + n % period] for n in range(count)]

    def report(self, drafted: int, accepted: int) -> None:
        if drafted:
            change = -1 if accepted == drafted else 0 if 2 * accepted >= drafted else 2
            self._needed = min(max(self._needed + change, _NGRAM), _LONGEST_MATCH - 1)
