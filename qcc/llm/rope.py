"""The frequencies of rotary position embeddings (RoPE), and how each kind of file states them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcc.llm.settings import LONGEST_CONTEXT, FileSettings
from qcc.support.errors import InvalidFile
from qcc.symbolic.dtypes import Array

FULL, SLIDING = "full_attention", "sliding_attention"
TRAINED = "original_max_position_embeddings"
_YARN = {
    "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate",
    "yarn_log_multiplier": "mscale_all_dim",
}  # fmt: skip


@dataclass(frozen=True)
class Rope:
    """It rotates the first channels of a head, a pair for each frequency."""

    frequencies: tuple[float, ...]
    gain: float = 1.0
    reach: int = 0
    """The context to which its scaling extends the trained one, if it has such a scaling."""
    switch: int = 0
    long_frequencies: tuple[float, ...] = ()
    """LongRoPE's. They serve all of a sequence that has more tokens than `switch`."""


def folder_parameters(given: FileSettings, kind: str = FULL) -> dict[str, Any]:
    """Returns `rope_parameters` for a kind of layer, as transformers 4 or 5 has written them."""
    modern, declared = given.table("rope_parameters"), _declared(given)
    parameters = {key: given.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    parameters |= FileSettings(modern).table(kind) if modern.keys() & {FULL, SLIDING} else modern
    if scaling := given.table("rope_scaling"):
        parameters |= {"rope_type": scaling.get("type"), **scaling}
    # As in transformers, a length outside the parameters comes first, and implies a missing factor.
    trained = given.size(TRAINED, parameters.get(TRAINED) or declared, LONGEST_CONTEXT)
    if parameters.get("factor") is None and trained != declared:
        parameters["factor"] = declared / trained
    return parameters | {TRAINED: trained}


def gguf_parameters(given: FileSettings) -> dict[str, Any]:
    """Returns the same from GGUF's settings."""
    kind = given.only("rope.scaling.type", "linear", "none", "yarn")
    factor = given.number("rope.scaling.factor", 0) or given.number("rope.scale_linear", 0) or 1
    return {ours: given.get(f"rope.scaling.{theirs}") for theirs, ours in _YARN.items()} | {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": given.get("rope.freq_base", 10000),
        "factor": factor,
        "mscale": 1,
        "attention_factor": _attention_factor(given, factor),
        "gain": given.positive("rope.scaling.attn_factor", 1),
        TRAINED: given.get("rope.scaling.original_context_length") or _declared(given),
    }


def _declared(given: FileSettings) -> int:
    return given.size("context_length", most=LONGEST_CONTEXT)


def _attention_factor(given: FileSettings, factor: float) -> float | None:
    """Converters copy transformers' `attention_factor` here, which replaces YaRN's gain. They also
    copy the `attn_factor` of a few models, which is the inverse of that gain, and which
    transformers and llama.cpp both ignore."""
    value = given.number("rope.scaling.yarn_attn_factor", 0)
    is_inverse = math.isclose(value * yarn_gain(factor), 1, rel_tol=1e-6)
    return None if is_inverse or not value else value


def rope(channels: int, parameters: Mapping[str, Any], divisors: Any = None) -> Rope:
    """Makes a RoPE for so many channels. `divisors` slow each frequency."""
    given = FileSettings({"rope_type": parameters.get("type"), **parameters})
    kind = given.only("rope_type", "default", "linear", "llama3", "yarn", "dynamic")
    given.only("partial_rotary_factor", 1)
    theta, gain = given.positive("rope_theta"), given.positive("gain", 1)
    plain = theta ** -(np.arange(0, channels, 2) / channels)
    if divisors is not None:
        plain = plain / _checked_divisors(divisors, len(plain))
    if kind in ("default", "dynamic"):  # which differs only past the declared context
        return Rope(tuple(plain.tolist()), gain)
    # A scaling slows each frequency by the factor, but for the share of it that is kept.
    factor, kept = given.positive("factor"), np.zeros(())
    trained = given.size(TRAINED, most=LONGEST_CONTEXT)
    reach = min(int(trained * factor), LONGEST_CONTEXT)
    if kind == "llama3":  # whose factor says nothing of the context
        turns, reach = trained * plain / (2 * math.pi), 0
        kept = _ramp(turns, given.number("low_freq_factor"), given.number("high_freq_factor"))
    elif kind == "yarn":
        kept, own_gain = _yarn(channels, theta, factor, trained, given)
        gain *= own_gain
    return Rope(tuple((plain * (kept + (1 - kept) / factor)).tolist()), gain, reach)


def _checked_divisors(divisors: Any, count: int) -> Array:
    values = np.array(divisors, object)
    are_numbers = all(isinstance(value, int | float) for value in values.flat)
    if values.shape != (count,) or not are_numbers or not all(values > 0):
        raise InvalidFile(f"RoPE's factors must be {count} positive numbers")
    return values.astype(float)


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
