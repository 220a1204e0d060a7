"""Grouped-query attention over a cache. Its halves are compiled apart, since a file may give their
matrices other formats from one layer to the next."""

from typing import Any, NamedTuple

import qcc
from qcc.formats import Weight
from qcc.frontend.builders import rotary
from qcc.frontend.builders.attention import AttentionOptions, attention
from qcc.frontend.trace.functions import traced
from qcc.llm.layers.basic import Linear, Residual, optional, scaled
from qcc.llm.layers.step import KvCache, Step
from qcc.llm.rope import Rope
from qcc.symbolic.dtypes import BF16, F32, DType
from qcc.symbolic.precision import FAST
from qcc.symbolic.shapes import DEEPEST_ATTENTION, DEEPEST_ON_ANY_TARGET


class CacheScales(NamedTuple):
    """Powers of two that keep a cache within float16: see `kv_scales`."""

    q: Any = None
    k: Any = None
    v: Any = None


class Project(NamedTuple):
    """Makes the queries, and writes the keys and values to the cache."""

    norm: Any
    q: Any
    k: Any
    """None if another layer writes the cache."""
    v: Any
    """None if the values come from the keys' projection."""
    head_dim: int
    q_norm: Any = None
    k_norm: Any = None
    v_norm: Any = None
    gate: Any = None
    """If there is one, its sigmoid multiplies the heads' results."""
    scales: CacheScales = CacheScales()
    query_dtype: str = "float32"

    def __call__(self, x: Any, tables: Any, cache: Any, past: Any) -> tuple[Any, ...]:
        x, end = optional(self.norm, x), past + x.shape[0]

        def heads(projection: Any) -> Any:
            y = projection(x)
            return y.reshape(y.shape[0], y.shape[1] // self.head_dim, self.head_dim).swapaxes(0, 1)

        def rotated(y: Any) -> Any:
            return traced(rotary.rope, y, *tables) if tables else y

        q = scaled(rotated(optional(self.q_norm, heads(self.q))), self.scales.q)
        if self.k is not None:
            (keys, values), k = cache, heads(self.k)
            v = k if self.v is None else heads(self.v)
            values[:, past:end] = scaled(optional(self.v_norm, v), self.scales.v)
            keys[:, past:end] = scaled(rotated(optional(self.k_norm, k)), self.scales.k)
        q = q.astype(self.query_dtype, copy=False)
        return (q,) if self.gate is None else (q, self.gate(x))


class Attend(NamedTuple):
    """Attends to the cache, and adds the projected result to the stream."""

    out: Linear
    score_scale: float
    residual: Residual = Residual()
    sinks: Any = None
    score_cap: float | None = None
    result_scale: Any = None
    """Undoes the values' `CacheScales`."""

    def __call__(
        self, x: Any, queries: Any, cache: Any, end: Any, window: int | None, for_gpu: bool
    ) -> Any:
        (q, *gates), (keys, values) = queries, (part[:, :end] for part in cache)
        # A GPU's product of block-scaled weights would round its rows in any case.
        is_rounded = for_gpu and self.out.precision == FAST and isinstance(self.out.weight, Weight)
        how = causal(self.score_scale, for_gpu, window, self.score_cap, BF16 if is_rounded else F32)
        mixed = attended(q, keys, values, how, self.sinks)
        mixed = scaled(mixed.swapaxes(0, 1), self.result_scale)
        mixed = mixed.reshape(x.shape[0], q.shape[0] * q.shape[2])
        for gate in gates:
            mixed = mixed * qcc.sigmoid(gate)
        return self.residual(x, self.out(mixed))


def causal(
    scale: float, for_gpu: bool, window: int | None = None, cap: float | None = None,
    result: DType = F32,
) -> AttentionOptions:  # fmt: skip
    deepest = DEEPEST_ON_ANY_TARGET if for_gpu else DEEPEST_ATTENTION
    return AttentionOptions(True, window, scale, cap, result, deepest)


def attended(q: Any, k: Any, v: Any, how: AttentionOptions, sinks: Any = None) -> Any:
    given = (q, k, v) if sinks is None else (q, k, v, sinks)
    return traced(lambda q, k, v, *sinks: attention(q, k, v, None, how, *sinks), *given)


_project, _attend = qcc.layer(Project.__call__), qcc.layer(Attend.__call__)


class Attention(NamedTuple):
    project: Project
    attend: Attend
    cache: KvCache
    rope: Rope | None = None

    def __call__(self, x: Any, step: Step) -> Any:
        cache, tables = step.caches[self.cache], self.rope and step.rope_tables(self.rope)
        written = None if self.project.k is None else cache
        queries = _project(self.project, x, tables, written, step.past)
        return _attend(self.attend, x, queries, cache, step.end, self.cache.window, step.for_gpu)
