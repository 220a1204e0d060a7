"""How keys and values lie in pages, and the graph that writes and reads them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import qcc
from qcc.frontend.builders import absmax, paged_attention
from qcc.frontend.builders.attention import AttentionOptions
from qcc.frontend.graph import Node
from qcc.frontend.trace.functions import traced
from qcc.frontend.trace.unchecked import put, take
from qcc.symbolic.dtypes import as_dtype
from qcc.symbolic.precision import LARGEST_VALUE, largest_key

PAGE = 128
"""So many tokens share a page. It is a CPU's block of keys."""
FEW = 8
"""Up to so many new tokens take attention's form for a few, on every target."""
DTYPES = "float32", "float16", "int16", "int8"


class Layout(NamedTuple):
    """The axes of one page."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    """The axis of heads, then those of tokens, and then those of channels."""
    dense_axes: int
    """So many last axes hold one token's numbers, in order."""

    def logical(self, array: Any) -> Any:
        """Views pages as (pages, heads, tokens, channels)."""
        heads = self.shape[self.order[0]]
        moved = array.transpose(0, *(axis + 1 for axis in self.order))
        return moved.reshape(array.shape[0], heads, PAGE, math.prod(self.shape) // (heads * PAGE))

    def write(self, array: Any, x: Any, slots: Any) -> None:
        """Stores each token of x, which is (tokens, heads, channels), in its slot."""
        size, indexed = math.prod(self.shape), len(self.shape) - self.dense_axes
        run = math.prod(dense := self.shape[indexed:])
        offsets = self.logical(np.arange(size).reshape(1, *self.shape))[0] // run
        start = slots  # as it is where a token lies in one piece, which spares a GPU a launch
        if size != PAGE * run or self.order[1]:
            start = slots // PAGE * (size // run) + take(offsets[0, :, 0].copy(), slots % PAGE)
        runs = offsets[:, 0].ravel()[::run].copy()
        places = start[:, None] + runs if len(runs) > 1 else start
        put(array, places, x.reshape(*places.shape, *dense), unordered=True)


class CacheFormat(NamedTuple):
    dtype: str = "float32"
    for_gpu: bool = False
    in_integers: bool = False
    """Whether attention multiplies the codes as they are."""

    @property
    def has_steps(self) -> bool:
        return self.dtype.startswith("int")


@dataclass(frozen=True)
class KvCache:
    """A layer's keys and values. Blocks that name an equal one share it."""

    layer: int
    heads: int
    head_dim: int
    window: int | None = None
    parts: int = 2
    """Latent attention has one, which serves as both."""

    def layouts(self, format: CacheFormat) -> list[Layout]:
        """Returns those of the keys and the values, and then of their steps.

        A GPU writes a token in one piece. On a CPU, each is the right operand of a product with a
        few queries, as the instruction takes it: for 16-bit integers, in pairs along the sum.
        """
        heads, size, pair = self.heads, self.head_dim, 2 if format.in_integers else 1
        if format.for_gpu or self.parts == 1:
            parts = [Layout((PAGE, heads, size), (1, 0, 2), 2)] * self.parts
        else:
            keys = Layout((heads, size // pair, PAGE, pair), (0, 2, 1, 3), 1)
            parts = [keys, Layout((heads, PAGE // pair, size, pair), (0, 1, 3, 2), 2 * (pair == 1))]
        return parts + [Layout((heads, PAGE), (0, 1), 0)] * self.parts * format.has_steps

    def specs(self, format: CacheFormat) -> list[qcc.Spec]:
        dtypes = [format.dtype] * self.parts + ["float32"] * self.parts
        pairs = zip(self.layouts(format), dtypes, strict=False)
        return [qcc.Spec(("capacity", *layout.shape), dtype) for layout, dtype in pairs]


class Pages(NamedTuple):
    """A cache's arrays, as one step sees them."""

    format: CacheFormat
    layouts: tuple[Layout, ...]
    arrays: tuple[Any, ...]
    table: Any
    spans: Any
    """These two are `qcc.paged_attention`'s."""
    slots: Any
    """The place of each of the step's tokens, counted over all pages."""

    def write(self, *parts: Any) -> None:
        """Stores the keys and the values, each as (tokens, heads, channels)."""
        if self.format.has_steps:
            largest = (largest_key(parts[0].shape[-1]), LARGEST_VALUE)
            pairs = (self._rounded(x, limit) for x, limit in zip(parts, largest, strict=False))
            codes, steps = zip(*pairs, strict=True)
            parts = *codes, *steps
        for layout, array, x in zip(self.layouts, self.arrays, parts, strict=True):
            layout.write(array, x.astype(array.dtype, copy=False), self.slots)

    def _rounded(self, x: Any, limit: int) -> tuple[Any, Any]:
        dtype = as_dtype(self.format.dtype)

        def build(x: Node) -> tuple[Node, Node]:
            largest = min(limit, np.iinfo(dtype).max)
            quotient, step = absmax.normalize(x, absmax.row_magnitudes(x), fast=True, limit=largest)
            return absmax.nearest(quotient, dtype), step

        return traced(build, x)

    def attend(
        self, q: Any, how: AttentionOptions, sinks: Any = None, width: int | None = None
    ) -> Any:
        """Takes and gives (heads, tokens, channels). The values are the first `width` channels."""
        views = [layout.logical(x) for layout, x in zip(self.layouts, self.arrays, strict=True)]
        count = len(views) // 2 if self.format.has_steps else len(views)
        keys, values = views[0], views[count - 1][..., :width]
        steps = [views[n][..., 0] for n in (count, -1)] if self.format.has_steps else []
        given = [q, keys, values, self.table, self.spans, *steps]

        def build(q: Node, k: Node, v: Node, table: Node, spans: Node, *others: Node) -> Node:
            return paged_attention.attention(
                q, k, v, table, spans, how, None if sinks is None else others[-1],
                others[: len(steps)], self.format.in_integers,
            )  # fmt: skip

        return traced(build, *given, *[sinks] * (sinks is not None))
