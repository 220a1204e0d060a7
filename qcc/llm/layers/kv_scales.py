"""Suits keys and values to a narrow cache.

They are projections of a normalized vector, whose 2-norm is at most the square root of its length.
So by Cauchy-Schwarz, the weights bound each channel for every input. The cache may hold each
channel times a power of two, while the queries and the attention's result take the inverse.

That is exact. Float16 needs it only where a bound is too large or too small, and a cache with no
bound stays in float32. Integers always get it, since a head's channels share one step.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from qcc.llm.layers.attention import Attention, CacheScales
from qcc.llm.layers.basic import LayerNorm, Linear, RmsNorm
from qcc.llm.layers.kv_cache import CacheFormat, KvCache
from qcc.llm.layers.latent_attention import LatentAttention
from qcc.llm.matrices import row_norms
from qcc.llm.rope import Rope
from qcc.symbolic.dtypes import F32, Array
from qcc.targets import host

_LARGEST_BOUND = 2.0**14
"""A quarter of float16's range, since rounding an activation to int8 can double it."""
_SMALLEST_BOUND = 2.0**-6
"""Usual values are about a hundredth of their bound, so under this they would be subnormal."""
_LARGEST_EXPONENT = 100


def fitted(
    blocks: Sequence[Any], format: CacheFormat, rounds_queries: bool
) -> tuple[list[Any], set[KvCache]]:
    """Returns the blocks with the scales that they need, and the caches that are bounded. With
    `rounds_queries`, the queries that fit become float16."""
    writers = [block for block in blocks if isinstance(block, Attention) and block.project.k]
    with ThreadPoolExecutor(host.usable_cores()) as pool:
        bounds = zip(writers, pool.map(_cache_bounds, writers), strict=True)
        scales = {b.cache: _scales(own, format.has_steps) for b, own in bounds if own is not None}

        def adapted(block: Any) -> Any:
            if not (isinstance(block, Attention) and block.cache in scales):
                return block
            block = _with_scales(block, scales[block.cache])
            return _with_narrow_queries(block) if rounds_queries else block

        latent = {b.cache for b in blocks if isinstance(b, LatentAttention) and _latents_fit(b)}
        return list(pool.map(adapted, blocks)), scales.keys() | latent


def _scales(bounds: Array, always: bool = False) -> Array | None:
    bounds = np.where(np.isfinite(bounds) & (bounds > 0), bounds, _LARGEST_BOUND)
    if not always and _SMALLEST_BOUND <= bounds.min() and bounds.max() <= _LARGEST_BOUND:
        return None
    exponents = np.floor(np.log2(_LARGEST_BOUND / bounds))
    return np.exp2(exponents.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)).astype(F32)


def _with_scales(block: Attention, scales: Array | None) -> Attention:
    if scales is None:
        return block
    group = block.attend.out.weight.shape[1] // scales[0].size
    for_queries, for_results = (1 / scales).repeat(group, 1)
    project = block.project._replace(scales=CacheScales(for_queries, *scales))
    return block._replace(project=project, attend=block.attend._replace(result_scale=for_results))


def _with_narrow_queries(block: Attention) -> Attention:
    project = block.project
    bounds = _head_bounds(block, project.q, project.q_norm, block.rope)
    scale = 1 if project.scales.q is None else project.scales.q
    if bounds is None or not (bounds * scale).max() <= 2 * _LARGEST_BOUND:
        return block
    return block._replace(project=project._replace(query_dtype="float16"))


def _latents_fit(block: LatentAttention) -> bool:
    project = block.project
    keys = _projected(project.norm, project.rotated_key)
    assert keys is not None
    bounds = np.r_[_normalized(project.latent.second, 0), keys * 2**0.5 * block.rope.gain]
    return _scales(bounds) is None


def _cache_bounds(block: Attention) -> Array | None:
    """Bounds the magnitudes of the keys and the values, as (2, heads, head size)."""
    project = block.project
    keys = _head_bounds(block, project.k, project.k_norm, block.rope)
    values = _head_bounds(block, project.v or project.k, project.v_norm, None)
    return None if keys is None or values is None else np.stack([keys, values])


@np.errstate(all="ignore")
def _head_bounds(block: Attention, layer: Any, head_norm: Any, rope: Rope | None) -> Array | None:
    size = block.project.head_dim
    if isinstance(layer, Linear) and isinstance(head_norm, RmsNorm):
        bounds = np.tile(_normalized(head_norm, size), layer.weight.shape[0] // size)
    elif head_norm or (bounds := _projected(block.project.norm, layer)) is None:
        return None
    bounds = bounds.reshape(-1, size)
    if rope:  # which rotates each channel with the one that is half of its span away
        pairs = len(rope.frequencies)
        bounds[:, : 2 * pairs] = np.tile(
            np.hypot(bounds[:, :pairs], bounds[:, pairs : 2 * pairs]) * rope.gain, 2
        )
    return bounds


def _normalized(norm: RmsNorm, size: int) -> Array:
    gains = np.ones(size) if norm.weight is None else abs(norm.weight.astype(float))
    return gains * len(gains) ** 0.5


def _projected(norm: Any, layer: Any) -> Array | None:
    """Bounds each output of a linear layer that follows a norm."""
    if not (isinstance(norm, RmsNorm | LayerNorm) and isinstance(layer, Linear)):
        return None
    gains = [1 if norm.weight is None else norm.weight]
    gains += [norm.bias] if isinstance(norm, LayerNorm) and norm.bias is not None else []
    bounds: Any = sum(row_norms(layer.weight, layer.lora, gain) for gain in gains)
    bounds *= layer.weight.shape[1] ** 0.5
    if lora := layer.lora:
        bounds += 0 if lora.bias is None else abs(lora.bias)
        bounds *= 1 if lora.row_scale is None else abs(lora.row_scale[:, 0])
    return bounds + (0 if layer.bias is None else abs(layer.bias))
