"""Grouped-query attention over a cache. Its halves are compiled apart, since a file may give their
matrices other formats from one layer to the next."""

from typing import Any, NamedTuple

import qcc
from qcc.formats import Weight
from qcc.frontend.builders import rotary
from qcc.frontend.builders.attention import AttentionOptions
from qcc.frontend.trace.functions import traced
from qcc.llm.layers.basic import Linear, Residual, optional, scaled
from qcc.llm.layers.kv_cache import KvCache, Pages
from qcc.llm.layers.step import Step
from qcc.llm.rope import Rope
from qcc.symbolic.dtypes import BF16, F32
from qcc.symbolic.precision import FAST


class CacheScales(NamedTuple):
    """Powers of two that suit a narrow cache: see `kv_scales`."""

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

    def __call__(self, x: Any, tables: Any, cache: Pages | None) -> tuple[Any, ...]:
        x = optional(self.norm, x)

        def heads(projection: Any) -> Any:
            y = projection(x)
            return y.reshape(y.shape[0], y.shape[1] // self.head_dim, self.head_dim)

        def rotated(y: Any) -> Any:
            return traced(rotary.rope, y, *(table[:, None] for table in tables)) if tables else y

        q = scaled(rotated(optional(self.q_norm, heads(self.q))), self.scales.q)
        if cache:
            k = heads(self.k)
            v = scaled(optional(self.v_norm, k if self.v is None else heads(self.v)), self.scales.v)
            cache.write(scaled(rotated(optional(self.k_norm, k)), self.scales.k), v)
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

    def __call__(self, x: Any, queries: Any, cache: Pages, window: int | None) -> Any:
        q, *gates = queries
        # A GPU's product of block-scaled weights would round its rows in any case.
        is_fast = self.out.precision == FAST and isinstance(self.out.weight, Weight)
        result = BF16 if is_fast and cache.format.for_gpu else F32
        how = AttentionOptions(True, window, self.score_scale, self.score_cap, result)
        mixed = cache.attend(q.swapaxes(0, 1), how, self.sinks)
        mixed = scaled(mixed.swapaxes(0, 1), self.result_scale)
        mixed = mixed.reshape(x.shape[0], q.shape[1] * q.shape[2])
        for gate in gates:
            mixed = mixed * qcc.sigmoid(gate)
        return self.residual(x, self.out(mixed))


_project, _attend = qcc.layer(Project.__call__), qcc.layer(Attend.__call__)


class Attention(NamedTuple):
    project: Project
    attend: Attend
    cache: KvCache
    rope: Rope | None = None

    def __call__(self, x: Any, step: Step) -> Any:
        cache, tables = step.pages(self.cache), self.rope and step.rope_tables(self.rope)
        queries = _project(self.project, x, tables, None if self.project.k is None else cache)
        return _attend(self.attend, x, queries, cache, self.cache.window)
