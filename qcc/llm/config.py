"""What the decoder needs to know of an architecture, whichever kind of file it came from."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcc.support.errors import InvalidFile, InvalidValue
from qcc.symbolic.dtypes import Array

MOST_LAYERS = 512
LONGEST_CONTEXT = 2**32
_LARGEST_SIZE = 2**24
_LARGEST_HEAD_DIM = 2**12


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    gain: float = 1.0
    reach: int = 0
    """The context to which its scaling extends the trained one, if it has such a scaling."""


@dataclass(frozen=True)
class Config:
    vocabulary: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    eps: float
    score_scale: float
    ropes: tuple[Rope, ...]
    windows: tuple[int | None, ...]
    """Each layer has a RoPE, and perhaps a sliding window."""
    activation: str = "silu"
    embedding_scale: float = 1.0
    logit_cap: float | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise InvalidFile(f"{self.kv_heads} key heads cannot serve {self.heads} heads")

    @property
    def layers(self) -> int:
        return len(self.ropes)


def context_limit(declared: int, ropes: Iterable[Rope]) -> int:
    """A file with a RoPE scaling often still declares the length that it was trained on."""
    return max(declared, min(rope.reach for rope in ropes))


def as_count(value: Any) -> Any:
    """Some tools write a whole number as 8.0. Any other value is returned as it is."""
    return int(value) if type(value) is float and value.is_integer() else value


class FileSettings:
    """A file's settings, each checked as it is read. None counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = ""):
        self._values, self._prefix = values, prefix

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(self._prefix + key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, most: int = _LARGEST_SIZE) -> int:
        value = as_count(self.get(key, default))
        if type(value) is not int or not 0 < value <= most:
            raise self._refusal(key, f"an integer from 1 to {most}", value)
        return value

    def head_dim(self, key: str, default: int) -> int:
        if (value := self.size(key, default, _LARGEST_HEAD_DIM)) % 2:
            raise self._refusal(key, "even", value)
        return value

    def window(self, key: str) -> int:
        """Some files turn a window off by making it huge."""
        return min(self.size(key, most=2**63), _LARGEST_SIZE)

    def number(self, key: str, default: float | None = None) -> float:
        if type(value := self.get(key, default)) not in (int, float) or not 0 <= value < 2**100:
            raise self._refusal(key, "a number that is not negative", value)
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.number(key, default)):
            raise self._refusal(key, "positive", value)
        return value

    def table(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self.get(key, {}), dict):
            raise self._refusal(key, "an object", value)
        return value

    def only(self, key: str, *allowed: Any) -> Any:
        """Refuses a setting that qcc would not honour. The first allowed value is the default."""
        if (value := self.get(key, allowed[0])) not in allowed:
            known = ", ".join(map(repr, allowed))
            raise InvalidValue(
                f"{self._prefix}{key} = {value!r:.80} is not supported; qcc has {known}"
            )
        return value

    def _refusal(self, key: str, wanted: str, value: Any) -> InvalidFile:
        problem = "is missing" if value is None else f"must be {wanted}, got {value!r:.80}"
        return InvalidFile(f"the setting {self._prefix}{key} {problem}")


def rope(head_dim: int, parameters: Mapping[str, Any], divisors: Array | None = None) -> Rope:
    """Takes the parameters that transformers calls `rope_parameters`."""
    given = FileSettings({"rope_type": parameters.get("type"), **parameters})
    kind = given.only("rope_type", "default", "linear", "llama3", "yarn", "dynamic")
    given.only("partial_rotary_factor", 1)
    theta = given.positive("rope_theta")
    plain = theta ** -(np.arange(0, head_dim, 2) / head_dim) / (1 if divisors is None else divisors)
    if kind in ("default", "dynamic"):  # which differs only past the declared context
        return Rope(tuple(plain.tolist()))
    # A scaling slows each frequency by the factor, but for the share of it that is kept.
    factor, kept, gain = given.positive("factor"), np.zeros(()), 1.0
    trained = given.size("original_max_position_embeddings", most=LONGEST_CONTEXT)
    reach = min(int(trained * factor), LONGEST_CONTEXT)
    if kind == "llama3":  # whose factor says nothing of the context
        turns, reach = trained * plain / (2 * math.pi), 0
        kept = _ramp(turns, given.number("low_freq_factor"), given.number("high_freq_factor"))
    elif kind == "yarn":
        kept, gain = _yarn(head_dim, theta, factor, trained, given)
    return Rope(tuple((plain * (kept + (1 - kept) / factor)).tolist()), gain, reach)


def yarn_gain(factor: float, strength: float = 1) -> float:
    return 1 + strength * math.log(max(factor, 1)) / 10


def _ramp(values: Array, low: float, high: float) -> Array:
    return np.clip((values - low) / (high - low or 0.001), 0, 1)


def _yarn(
    head_dim: int, theta: float, factor: float, trained: int, given: FileSettings
) -> tuple[Array, float]:
    def position(turns: float) -> float:
        """Returns which frequency turns so often over the context that was trained."""
        return head_dim / 2 * math.log(trained / (2 * math.pi * turns)) / (math.log(theta) or 1)

    low = position(given.number("beta_fast", 0) or 32)
    high = position(given.number("beta_slow", 0) or 1)
    if given.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    own, shared = given.number("mscale", 0), given.number("mscale_all_dim", 0)
    usual = yarn_gain(factor)
    if own and shared:
        usual = yarn_gain(factor, own) / yarn_gain(factor, shared)
    kept = 1 - _ramp(np.arange(head_dim // 2), max(low, 0), min(high, head_dim - 1))
    return kept, given.positive("attention_factor", usual)
