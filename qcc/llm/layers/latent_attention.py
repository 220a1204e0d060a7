"""DeepSeek's multi-head latent attention, in its absorbed form.

The cache holds one latent vector for each token, with a rotated key that all heads share. A head's
keys and values are linear in the latent, so its queries are taken into the latent's space instead,
and its results out of it.
"""

from functools import partial
from typing import Any, NamedTuple

import qcc
from qcc.frontend.builders import rotary
from qcc.frontend.builders.attention import AttentionOptions
from qcc.frontend.builders.blocks import linear
from qcc.frontend.trace.functions import traced, traced_with_weights
from qcc.llm.layers.basic import Chain, Linear, Residual, RmsNorm
from qcc.llm.layers.kv_cache import KvCache, Pages
from qcc.llm.layers.step import Step
from qcc.llm.rope import Rope


def _by_head(layer: Linear, x: Any) -> Any:
    """Multiplies each head's rows by that head's matrix."""
    return traced_with_weights(partial(linear.product, precision=layer.precision), x, layer.weight)


class LatentProject(NamedTuple):
    norm: RmsNorm
    q: Any
    """A head's last channels are the rotated ones."""
    latent: Chain
    """A projection, and a norm."""
    rotated_key: Linear
    absorb: Linear
    """For each head, from its other channels to the latent's."""
    is_interleaved: bool

    def __call__(self, x: Any, tables: Any, cache: Pages) -> Any:
        (heads, _, plain), count = self.absorb.weight.shape, x.shape[0]
        rotate = partial(rotary.rope, interleaved=self.is_interleaved)
        x = self.norm(x)
        q = self.q(x)
        q = q.reshape(count, heads, q.shape[1] // heads).swapaxes(0, 1)
        key = traced(rotate, self.rotated_key(x), *tables)
        cache.write(qcc.concat([self.latent(x), key], -1)[:, None])
        parts = _by_head(self.absorb, q[..., :plain]), traced(rotate, q[..., plain:], *tables)
        return qcc.concat(parts, -1)


class LatentAttend(NamedTuple):
    expand: Linear
    """For each head, from the latent's channels to its values'."""
    out: Linear
    score_scale: float
    residual: Residual = Residual()

    def __call__(self, x: Any, q: Any, cache: Pages) -> Any:
        heads, width, rank = self.expand.weight.shape
        mixed = cache.attend(q, AttentionOptions(True, None, self.score_scale, None), width=rank)
        values = _by_head(self.expand, mixed).swapaxes(0, 1)
        return self.residual(x, self.out(values.reshape(x.shape[0], heads * width)))


_project, _attend = qcc.layer(LatentProject.__call__), qcc.layer(LatentAttend.__call__)


class LatentAttention(NamedTuple):
    project: LatentProject
    attend: LatentAttend
    cache: KvCache
    rope: Rope

    def __call__(self, x: Any, step: Step) -> Any:
        cache = step.pages(self.cache)
        q = _project(self.project, x, step.rope_tables(self.rope), cache)
        return _attend(self.attend, x, q, cache)
