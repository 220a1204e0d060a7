"""Picks a token from logits."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import F64, Array

_FIRST_CANDIDATES = 256


class Likeliest(NamedTuple):
    """A row's largest logits in descending order, and a way to fetch all of the row."""

    values: Array
    tokens: Array
    whole: Callable[[], Array]


Logits = Array | Likeliest


def checked_count(value: Any, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidType(f"{name} must be an integer, got {value!r:.60}")
    if int(value) < least:
        raise InvalidValue(f"{name} must be at least {least}, got {value}")
    return int(value)


def _checked_number(value: Any, name: str, default: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | None):
        raise InvalidType(f"{name} must be a number, got {value!r:.60}")
    if not 0 <= (number := default if value is None else float(value)) <= most or math.isinf(
        number
    ):
        allowed = f"from 0 to {most}" if most < math.inf else "finite, and not negative"
        raise InvalidValue(f"{name} must be {allowed}, got {value}")
    return number


class Sampler:
    """Applies the repetition penalty, the temperature, top-k, top-p and min-p, as transformers
    does. It draws one number for each token, so a seed gives one text however the logits were
    batched."""

    def __init__(
        self, temperature: Any, top_k: Any, top_p: Any, min_p: Any, seed: Any,
        repetition_penalty: Any = None,
    ):  # fmt: skip
        self._penalty = _checked_number(repetition_penalty, "repetition_penalty", 1, math.inf)
        if not self._penalty:
            raise InvalidValue("repetition_penalty must be positive, and 1 is none")
        self._temperature = _checked_number(temperature, "temperature", 0, math.inf)
        self._top_k = 0 if top_k is None else checked_count(top_k, "top_k")
        self._top_p, self._min_p = (
            _checked_number(top_p, "top_p", 1, 1),
            _checked_number(min_p, "min_p", 0, 1),
        )
        seed = None if seed is None else checked_count(seed, "seed")
        self._random = np.random.default_rng(seed) if self._temperature else None

    def __call__(self, logits: Logits, earlier: Sequence[int] = ()) -> int:
        if not isinstance(logits, Likeliest):
            return self._pick(self._penalized(logits, earlier))
        needed = 1 if self._random is None else self._top_k
        seen = np.flatnonzero(np.isin(logits.tokens, earlier)) if self._penalty != 1 else ()
        values, order = self._penalized(logits.values, seen), logits.tokens.argsort()
        # The others are no larger than the last of these, unless the penalty raises them.
        if needed and self._penalty >= 1 and np.count_nonzero(values > logits.values[-1]) >= needed:
            if np.isfinite(values[0]):
                return int(logits.tokens[order[self._pick(values[order])]])
        return self(logits.whole(), earlier)

    def _penalized(self, logits: Array, seen: Sequence[int] | Array) -> Array:
        if self._penalty == 1:
            return logits
        logits, places = logits.copy(), np.array(seen, np.intp)
        own = logits[places]
        logits[places] = np.where(own < 0, own * self._penalty, own / self._penalty)
        return logits

    def _pick(self, logits: Array) -> int:
        if not math.isfinite(top := logits[best := int(logits.argmax())]):
            raise InvalidValue(f"the model gave a logit of {top}, so its weights may be damaged")
        if self._random is None:
            return best
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - top) / np.float32(max(self._temperature, 1e-30)))
        tokens = self._candidates(logits, weights)
        totals = np.cumsum(weights[tokens], dtype=F64)
        return int(tokens[totals[:-1].searchsorted(self._random.random() * totals[-1], "right")])

    def _candidates(self, logits: Array, weights: Array) -> Array:
        if not self._top_k and self._top_p == 1:
            return np.flatnonzero(weights >= self._min_p if self._min_p else weights)
        tokens = _largest(logits, self._top_k or _FIRST_CANDIDATES)
        needed = self._top_p * (weights[tokens] if self._top_k else weights).sum(dtype=F64)
        while (
            weights[tokens].sum(dtype=F64) < needed
            and not self._top_k
            and len(tokens) < len(logits)
        ):
            tokens = _largest(logits, 16 * len(tokens))
        tokens = tokens[: np.cumsum(weights[tokens], dtype=F64).searchsorted(needed) + 1]
        return tokens[weights[tokens] >= self._min_p]


def _largest(logits: Array, count: int) -> Array:
    """Returns the best tokens in order, without sorting the whole vocabulary."""
    least = np.partition(logits, -count)[-count] if count < len(logits) else -np.inf
    tokens = np.flatnonzero(logits >= least)
    return tokens[np.argsort(-logits[tokens], kind="stable")[:count]]
