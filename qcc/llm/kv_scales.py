"""Keeps keys and values within the range of a float16 cache.

They are projections of an RMS-normalized vector, whose 2-norm is at most the square root of its
length. So by Cauchy-Schwarz, the weights bound each channel for every input. Where a bound is too
large or too small for float16, the cache holds each channel times a power of two, and the queries
and the attention's result take the inverse. That is exact, and most models need none of it.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from qcc.llm.config import Config, Rope
from qcc.llm.matrices import row_norms
from qcc.symbolic.dtypes import F32, Array
from qcc.targets import host

Layer = dict[str, dict[str, Any]]

_LARGEST_BOUND = 2.0**14
"""A quarter of float16's range, since rounding an activation to int8 can double it."""
_SMALLEST_BOUND = 2.0**-6
"""Usual values are about a hundredth of their bound, so under this they would be subnormal."""
_LARGEST_EXPONENT = 100


def add_scales(config: Config, layers: list[Layer], rounds_queries: bool) -> None:
    """Adds the scales to the weights of those layers that need them. With `rounds_queries`, it also
    marks those whose queries fit float16."""
    with ThreadPoolExecutor(host.usable_cores()) as pool:
        list(pool.map(partial(_add_to_layer, config), layers, config.ropes))
        if rounds_queries:
            list(pool.map(partial(_mark_queries, config), layers, config.ropes))


def _mark_queries(config: Config, layer: Layer, rope: Rope) -> None:
    project = layer["project"]
    with np.errstate(all="ignore"):
        bounds = _rotated_bounds(config, project, "q", rope)[:, None] * project.get("q_scale", 1)
    project["has_narrow_queries"] = bool(bounds.max() <= 2 * _LARGEST_BOUND)


def _add_to_layer(config: Config, layer: Layer, rope: Rope) -> None:
    project = layer["project"]
    with np.errstate(all="ignore"):
        keys = _rotated_bounds(config, project, "k", rope)
        bounds = np.stack([keys, _bounds(config, project, "v")])
    bounds = np.where(np.isfinite(bounds) & (bounds > 0), bounds, _LARGEST_BOUND)
    if _SMALLEST_BOUND <= bounds.min() and bounds.max() <= _LARGEST_BOUND:
        return
    exponents = np.floor(np.log2(_LARGEST_BOUND / bounds))
    scales = np.exp2(exponents.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)).astype(F32)
    for_queries, for_results = (1 / scales).repeat(config.heads // config.kv_heads, 1)
    named = {"k_scale": scales[0], "v_scale": scales[1], "q_scale": for_queries}
    project |= {name: scale[:, None] for name, scale in named.items()}  # by head, token and channel
    layer["attend"]["result_scale"] = for_results


def _bounds(config: Config, project: dict[str, Any], role: str) -> Array:
    """Bounds a projection's magnitude, as (heads, head size)."""
    lora = project.get(f"{role}_lora", {})
    bounds = row_norms(project[role], lora, project["norm"]) * config.hidden_size**0.5
    bounds = (bounds + abs(lora.get("up_bias", 0))) * abs(lora.get("row_scale", 1))
    return (bounds + abs(project.get(f"{role}_bias", 0))).reshape(-1, config.head_dim)


def _rotated_bounds(config: Config, project: dict[str, Any], role: str, rope: Rope) -> Array:
    if f"{role}_norm" in project:
        per_head = abs(project[f"{role}_norm"].astype(float)) * config.head_dim**0.5
        bounds = np.tile(per_head, (config.heads if role == "q" else config.kv_heads, 1))
    else:
        bounds = _bounds(config, project, role)
    # RoPE rotates each channel with the one that is half a head away.
    return np.hypot(bounds, np.roll(bounds, config.head_dim // 2, 1)) * rope.gain
