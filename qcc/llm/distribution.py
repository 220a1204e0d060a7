"""Questions about a row of logits, in a few passes over it and with no sort of the vocabulary."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

import qcc
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import F32, F64, Array

_BLOCK = 512
_FEWEST_COMPILED = 16
"""NumPy sums up to so many blocks in the time of a few calls."""
_MOST_REJECTIONS = 32
"""After so many, the nucleus has little but the best token."""


def _masses(blocks: Any, numbers: Any) -> Any:
    top, coldness, floor = numbers[0], numbers[1], numbers[2]
    return np.where(blocks >= floor, np.exp((blocks - top) * coldness), 0).sum(-1)


@cache
def _compiled_masses() -> Callable[[Array, Array], Array]:
    specs = qcc.Spec(("blocks", _BLOCK), "float32"), qcc.Spec(3, "float32")
    return qcc.compile(_masses, *specs, threads=1)


class Distribution:
    """A token's weight is `exp((logit - top) / temperature)`. Call `settle` after a change to
    `logits`, which is a copy."""

    def __init__(self, logits: Array, temperature: float = 1):
        self._blocks = np.empty((math.ceil(len(logits) / _BLOCK), _BLOCK), F32)
        self.logits = self._blocks.reshape(-1)
        self.logits[: len(logits)], self.logits[len(logits) :] = logits, -np.inf
        self._coldness = min(max(1 / max(temperature, 1e-30), 1e-30), 1e30)

    def settle(self) -> "Distribution":
        self._maxima = self._blocks.max(1)
        self.top = checked_top(self._maxima.max())
        return self

    @property
    def best(self) -> int:
        block = int(self._maxima.argmax())
        return block * _BLOCK + int(self._blocks[block].argmax())

    def largest(self, count: int) -> Array:
        """Returns the best tokens in order. Of equal ones, the lowest comes first."""
        source = self._maxima if count <= len(self._maxima) else self.logits
        least = np.partition(source, -count)[-count] if count <= len(source) else -np.inf
        tokens = np.flatnonzero(self.logits >= max(least, np.finfo(F32).min))
        return tokens[np.argsort(-self.logits[tokens], kind="stable")[:count]]

    @np.errstate(over="ignore", under="ignore")
    def weights(self, logits: Array) -> Array:
        return np.exp((logits - np.float32(self.top)) * np.float32(self._coldness))

    @np.errstate(over="ignore", under="ignore")
    def masses(self, floor: float = -math.inf) -> Array:
        """Returns each block's weight, of the tokens whose logits reach a floor."""
        masses = _compiled_masses() if len(self._blocks) > _FEWEST_COMPILED else _masses
        return masses(self._blocks, np.array([self.top, self._coldness, floor], F32))

    def total(self) -> float:
        return float(self.masses().sum(dtype=F64))

    def draw(self, top_p: float, min_p: float, random: np.random.Generator) -> int:
        """Samples by rejection, as FlashInfer does. A token outside the nucleus shows that all
        those below it are too, which halves the mass to draw from."""
        floor = self.top + math.log(min_p) / self._coldness if min_p else -math.inf
        floor = float(np.float32(max(floor, float(np.finfo(F32).min))))
        masses = self.masses(floor)
        needed = top_p * (self.total() if min_p and top_p < 1 else masses.sum(dtype=F64))
        for _ in range(_MOST_REJECTIONS):
            race = _Race(random)
            own = self._blocks[block := race.block(masses)]
            weights = np.where(own >= floor, self.weights(own), 0)
            token = block * _BLOCK + int((weights / race.in_block).argmax())
            if top_p == 1:
                return token
            logit = self.logits[token]
            masses = self.masses(floor := float(logit))
            behind = np.count_nonzero(self.logits[token:] == logit) * weights[token % _BLOCK]
            if masses.sum(dtype=F64) - behind < needed:
                return token
        return self.best


def checked_top(top: Any) -> float:
    if not math.isfinite(top):
        raise InvalidValue(f"the model gave a logit of {top}, so its weights may be damaged")
    return float(top)


class _Race:
    """Draws by the Gumbel-max rule: each weight is divided by an exponential variable of its own,
    and the largest wins. So two similar distributions mostly pick the same token from the same
    random numbers. A block is drawn first, which needs far fewer numbers."""

    def __init__(self, random: np.random.Generator):
        self._random, self.in_block = random, random.standard_exponential(_BLOCK)

    def block(self, masses: Array) -> int:
        return int((masses / self._random.standard_exponential(len(masses))).argmax())


def drawn(tokens: Array, weights: Array, random: np.random.Generator) -> int:
    race, (blocks, places) = _Race(random), np.divmod(tokens, _BLOCK)
    is_in_block = blocks == race.block(np.bincount(blocks, weights))
    return int(tokens[(is_in_block * weights / race.in_block[places]).argmax()])
