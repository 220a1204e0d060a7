"""Picks a token from logits."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from qcc.llm.distribution import Distribution, checked_top, drawn
from qcc.llm.text.tokenizer import checked_tokens
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import F32, F64, Array

_LARGEST = 1e30


class Likeliest(NamedTuple):
    """A row's largest logits in descending order, and a way to fetch all of the row."""

    values: Array
    tokens: Array
    whole: Callable[[], Array]


Logits = Array | Likeliest


def whole(logits: Logits) -> Array:
    return logits.whole() if isinstance(logits, Likeliest) else logits


def checked_count(value: Any, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidType(f"{name} must be an integer, got {value!r:.60}")
    if int(value) < least:
        raise InvalidValue(f"{name} must be at least {least}, got {value}")
    return int(value)


def _checked_number(value: Any, name: str, default: float, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | None):
        raise InvalidType(f"{name} must be a number, got {value!r:.60}")
    number = default if value is None else float(value)
    if not least <= number <= most or number == math.inf:
        allowed = f"from {least} to {most}" if most < math.inf else "finite, and not negative"
        raise InvalidValue(f"{name} must be {allowed}, got {value}")
    return number


def _checked_bias(given: Any, vocabulary: int) -> tuple[Array, Array]:
    given = {} if given is None else given
    pairs = given.items() if isinstance(given, Mapping) else [(None, None)]
    if not all(isinstance(token, Integral) and bias is not None for token, bias in pairs):
        raise InvalidType(f"logit_bias is a dict from integers to numbers, got {given!r:.60}")
    biases = [_checked_number(x, "a logit's bias", 0, -math.inf, _LARGEST) for x in given.values()]
    biases = [-math.inf if bias < -_LARGEST else bias for bias in biases]
    if biases and biases.count(-math.inf) == vocabulary:
        raise InvalidValue("logit_bias rules out every token")
    return np.array(checked_tokens(given, vocabulary), np.intp), np.array(biases, F32)


class Sampler:
    """Applies the biases, the penalties, the temperature, top-k, top-p and min-p, in that order.

    Each place in the answer has random numbers of its own. So a seed gives one text, however the
    logits were batched, and a draft that samples with those numbers tends to agree.
    """

    def __init__(
        self, vocabulary: int, *, temperature: Any = None, top_k: Any = None, top_p: Any = None,
        min_p: Any = None, seed: Any = None, repetition_penalty: Any = None,
        presence_penalty: Any = None, frequency_penalty: Any = None, logit_bias: Any = None,
    ):  # fmt: skip
        self._repetition = _checked_number(repetition_penalty, "repetition_penalty", 1, 0, math.inf)
        if not 1 / _LARGEST <= self._repetition <= _LARGEST:
            raise InvalidValue("repetition_penalty must be positive, from 1e-30 to 1e30; 1 is none")
        self._presence, self._frequency = (
            _checked_number(value, f"{name}_penalty", 0, -_LARGEST, _LARGEST)
            for name, value in (("presence", presence_penalty), ("frequency", frequency_penalty))
        )
        self._biased, self._biases = _checked_bias(logit_bias, vocabulary)
        self.temperature = _checked_number(temperature, "temperature", 0, 0, math.inf)
        self._top_k = 0 if top_k is None else checked_count(top_k, "top_k")
        self._top_p = _checked_number(top_p, "top_p", 1, 0, 1)
        self._min_p = _checked_number(min_p, "min_p", 0, 0, 1)
        seed = None if seed is None else checked_count(seed, "seed")
        self._entropy, self._place = np.random.SeedSequence(seed).entropy, 0
        self._seen, self._counts = np.empty(0, np.intp), np.empty(0, F32)
        """The distinct tokens so far, if there is a penalty, and how often the answer has each."""
        self._is_penalized = self._repetition != 1 or bool(self._presence or self._frequency)
        self._raises = self._repetition < 1 or min(self._presence, self._frequency) < 0

    def start(self, prompt: Iterable[int]) -> None:
        if self._repetition != 1:
            self._seen = np.array(list(Counter(prompt)), np.intp)
            self._counts = np.zeros(len(self._seen), F32)

    def accept(self, token: int) -> None:
        self._place += 1
        if self._is_penalized:
            if token not in self._seen:
                self._seen = np.append(self._seen, token)
                self._counts = np.append(self._counts, F32.type(0))
            self._counts[self._seen == token] += 1

    def rules_out(self, allowed: Array) -> bool:
        """Whether the biases leave none of these tokens."""
        banned = self._biased[np.isneginf(self._biases)]
        return np.count_nonzero(allowed[banned]) == np.count_nonzero(allowed)

    def __call__(self, logits: Logits, ahead: int = 0) -> int:
        """Returns the next token, or a guess at one that lies further `ahead`."""
        if isinstance(logits, Likeliest):
            return self._of_likeliest(logits, ahead)
        if not (self.temperature or self._is_penalized or len(self._biased)):
            checked_top(logits[best := int(logits.argmax())])
            return best
        distribution = Distribution(logits, self.temperature)
        distribution.logits[self._biased] += self._biases
        self._penalize(distribution.logits, self._seen, self._counts)
        distribution.settle()
        if not self.temperature:
            return distribution.best
        if not self._top_k:
            return distribution.draw(self._top_p, self._min_p, self._random(ahead))
        tokens = distribution.largest(self._top_k)
        return self._among(tokens, distribution.weights(distribution.logits[tokens]), ahead)

    def _of_likeliest(self, logits: Likeliest, ahead: int) -> int:
        """The other logits are no larger than the last of these, unless something raises them."""
        needed, values = self._top_k if self.temperature else 1, logits.values.copy()
        _, places, seen = np.intersect1d(logits.tokens, self._seen, return_indices=True)
        self._penalize(values, places, self._counts[seen])
        has_enough = needed and np.count_nonzero(values > logits.values[-1]) >= needed
        if not has_enough or self._raises or len(self._biased) or not np.isfinite(values[0]):
            return self(logits.whole(), ahead)
        order = np.lexsort((logits.tokens, -values))[:needed]
        if not self.temperature:
            return int(logits.tokens[order[0]])
        weights = Distribution(values, self.temperature).settle().weights(values[order])
        return self._among(logits.tokens[order], weights, ahead)

    def _penalize(self, logits: Array, places: Array, counts: Array) -> None:
        if self._is_penalized:
            own = logits[places]
            own = np.where(own < 0, own * self._repetition, own / self._repetition)
            presences = (counts > 0) * F32.type(self._presence)
            logits[places] = own - (counts * self._frequency + presences)

    def _among(self, tokens: Array, weights: Array, ahead: int) -> int:
        """Samples from the best tokens, which are in order."""
        totals = np.cumsum(weights, dtype=F64)
        nucleus = weights[: totals.searchsorted(self._top_p * totals[-1]) + 1]
        kept = np.count_nonzero(nucleus >= self._min_p)
        return drawn(tokens[:kept], weights[:kept], self._random(ahead))

    def _random(self, ahead: int) -> np.random.Generator:
        seed = np.random.SeedSequence(self._entropy, spawn_key=[self._place + ahead])
        return np.random.default_rng(seed)


class Logprobs(NamedTuple):
    """The model's own log-probabilities at one place, before any bias, penalty or temperature."""

    token: int
    logprob: float
    top: dict[int, float]
    """Those of the likeliest tokens, in order."""

    @staticmethod
    def of(logits: Array, token: int, count: int) -> "Logprobs":
        distribution = Distribution(logits).settle()
        normalizer = distribution.top + math.log(distribution.total())
        best = distribution.largest(count).tolist() if count else []
        top = {own: float(logits[own]) - normalizer for own in best}
        return Logprobs(token, float(logits[token]) - normalizer, top)
