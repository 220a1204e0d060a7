"""Attention for one head of keys, by the online softmax of FlashAttention.

Each block of keys gives a partial result of its own, and those are merged from first to last.
Blocks lie at fixed positions, every sum runs in order, and a block that a query cannot see changes
nothing. So a query has the same bits whether one task does all of that (`prefill`), or each block
is a task and another merges them (`split` and `merge`, as in Flash-Decoding).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qcc.frontend import tile
from qcc.frontend.tile import GlobalTensor
from qcc.symbolic.dtypes import BOOL, F32
from qcc.symbolic.summation import HEADROOM

LOWEST = float(np.finfo(F32).min)


class Partial(NamedTuple):
    """The softmax of some keys, for each row. `acc` is yet to be divided by `row_sum`."""

    row_max: Any
    row_sum: Any
    acc: Any


@dataclass(frozen=True)
class Attention:
    """A row of `q`, `out` and the masks is one query of one of the `group` heads that share `k` and
    `v`, with the heads varying fastest. The options are those of the op `qcc.attention`."""

    q: GlobalTensor
    k: GlobalTensor
    v: GlobalTensor
    out: GlobalTensor
    scale: GlobalTensor
    cap: GlobalTensor | None
    masks: Sequence[GlobalTensor]
    fills: Sequence[Any]
    group: int
    past: Any
    """The position of the first query among the keys."""
    causal: bool
    window: Any
    nan: bool
    no_nan: bool
    block_rows: int
    block_keys: int

    def prefill(self) -> None:
        """A task takes a block of rows, and loops over the blocks of keys that they can see."""
        row = tile.block_idx() * self.block_rows
        rows = tile.minimum(self.q.shape[0] - row, self.block_rows)
        end = self.k.shape[0]
        if self.causal:
            end = tile.maximum(self.past + tile.ceildiv(row + rows, self.group), 0)
        q, state = self.queries(row, rows), self.empty(rows)
        for block in tile.range(self.first_block(row), tile.ceildiv(end, self.block_keys)):
            state = self.merged(state, self.attend(q, row, block, end))
        self.write(state, row)

    def attend(self, q: Any, row: Any, block: Any, end: Any) -> Partial:
        key = block * self.block_keys
        keys = tile.minimum(end - key, self.block_keys)
        k = tile.copy_in(self.k, [key, 0], [keys, self.k.shape[1]]).to(F32)
        scores = self.masked(self.capped(tile.dot(q, k.T)), row, key)
        row_max = tile.maximum(scores.max(axis=1), LOWEST)
        weights = tile.exp(scores - row_max[:, None]) * HEADROOM
        v = tile.copy_in(self.v, [key, 0], [keys, self.v.shape[1]]).to(F32)
        return Partial(row_max, weights.sum(axis=1), tile.dot(weights, v))

    @staticmethod
    def merged(state: Partial, block: Partial) -> Partial:
        row_max = tile.maximum(state.row_max, block.row_max)
        rescale = tile.exp(state.row_max - row_max)
        block_rescale = tile.exp(block.row_max - row_max)
        row_sum = state.row_sum * rescale + block.row_sum * block_rescale
        acc = state.acc * rescale[:, None] + block.acc * block_rescale[:, None]
        return Partial(row_max, row_sum, acc)

    def write(self, state: Partial, row: Any) -> None:
        # Only a row that sees no key has a sum below the weight of its largest score.
        positive = tile.maximum(state.row_sum, HEADROOM)
        is_undefined = self.nan and self.k.shape[0] > 0
        inverse = 1 / tile.where(is_undefined, state.row_sum, positive)
        out = state.acc * inverse[:, None]
        if self.no_nan:
            out = tile.where(np.isnan(inverse)[:, None], 0, out)
        tile.copy_out(out.to(self.out.dtype), self.out, [row, 0])

    def split(self, partials: Partial) -> None:
        """A task takes one query and one block of keys, and stores its partial result."""
        query, number = tile.block_idx(0), tile.block_idx(1)
        q, block = self.queries(query * self.group, self.group), self.first_block(0) + number
        result = self.attend(q, query * self.group, block, self.k.shape[0])
        for part, tensor in zip(result, partials, strict=True):
            tile.copy_out(part, tensor, [query, number, 0, 0][: tensor.ndim])

    def merge(self, partials: Partial) -> None:
        """A task merges the partial results that `split` has stored for one query."""
        query, state = tile.block_idx(), self.empty(self.group)
        for number in tile.range(partials.acc.shape[1]):
            at = [query, number, 0, 0]
            parts = [tile.copy_in(part, at[: part.ndim], part.shape[2:]) for part in partials]
            state = self.merged(state, Partial(*parts))
        self.write(state, query * self.group)

    def queries(self, row: Any, rows: Any) -> Any:
        q = tile.copy_in(self.q, [row, 0], [rows, self.q.shape[1]])
        return q.to(F32) * tile.copy_in(self.scale, [], [])

    def empty(self, rows: Any) -> Partial:
        acc = tile.zeros([rows, self.v.shape[1]], F32)
        return Partial(tile.full([rows], LOWEST, F32), tile.zeros([rows], F32), acc)

    def first_block(self, row: Any) -> Any:
        """Returns the first block of keys that a row can see."""
        if self.window is None:
            return 0
        return tile.maximum(self.past + row // self.group + 1 - self.window, 0) // self.block_keys

    def capped(self, scores: Any) -> Any:
        if self.cap is None:
            return scores
        cap = tile.copy_in(self.cap, [], [])
        return tile.tanh(scores * (1 / cap)) * cap

    def masked(self, scores: Any, row: Any, key: Any) -> Any:
        (rows, keys), fills = scores.shape, iter(self.fills)
        for tensor in self.masks:
            mask = tile.copy_in(tensor, [row, key], [rows, keys])
            if mask.dtype == BOOL:
                scores = tile.where(mask, scores, next(fills, -np.inf))
            else:
                scores = (scores + mask.to(F32)).to(mask.dtype).to(F32)
        if not self.causal:
            return scores
        # Each key is seen from its own query's first row on. Comparing rows needs no division.
        own_row = (tile.arange(key, key + keys) - self.past) * self.group
        distance = tile.arange(row, row + rows)[:, None] - own_row
        is_seen = distance >= 0
        if self.window is not None:
            is_seen = is_seen & (distance < self.window * self.group)
        return tile.where(is_seen, scores, -np.inf)
