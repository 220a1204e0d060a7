"""Attention for one head of keys, by the online softmax of FlashAttention.

In float32, each block of keys gives a partial result of its own, and those are merged from first to
last. Blocks lie at fixed positions, every sum runs in order, and a block that a query cannot see
changes nothing. So on a CPU a query has the same bits whether one task does all of that
(`prefill`), or each block is a task and another merges them (`split` and `merge`).

On tensor cores the weights are rounded to the values' type, and one accumulator takes every block.
A GPU's few queries share their keys among tasks as in Flash-Decoding (`split_and_merge`).

With `steps`, keys and values are codes. `in_integers`, both products are of 16-bit integers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qcc.frontend import tile
from qcc.frontend.builders import absmax, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.graph import Node
from qcc.frontend.tile import GlobalTensor
from qcc.frontend.trace.tensor import Tensor
from qcc.library.scaled_int16 import LARGEST_CODE
from qcc.symbolic.dtypes import BOOL, F16, F32, I16, I32
from qcc.symbolic.precision import LARGEST_VALUE, largest_key
from qcc.symbolic.summation import HEADROOM

LOWEST = float(np.finfo(F32).min)
_LEAST_SUM = 2.0**-100
"""Only a row that sees no key has a smaller sum of weights."""
WEIGHTS_SUM = 2**31 // LARGEST_VALUE - 512
"""Rounding adds half a unit at most for each of a block's keys."""
FEWEST_STEPS = 4
"""So many blocks of keys are worth a task of their own."""


class Partial(NamedTuple):
    """The softmax of some keys, for each row. `acc` is yet to be divided by `row_sum`."""

    row_max: Any
    row_sum: Any
    acc: Any


class Steps(NamedTuple):
    """What one unit is worth, in each row of codes."""

    q: GlobalTensor | None
    """None if the queries are floats."""
    k: GlobalTensor
    v: GlobalTensor


class Queries(NamedTuple):
    values: Any
    step: Any = None
    """If they are codes: for each row, with the scale in it."""


class Block(NamedTuple):
    """Some adjacent keys."""

    key: Any
    """The position of the first."""
    at: Sequence[Any]
    """Its subscripts in the tensors of keys and values."""


@dataclass(frozen=True)
class Attention:
    """A row of `q`, `out`, `sinks` and the masks is one query of one of the `group` heads that
    share `k` and `v`, with the heads varying fastest. The options are those of `qcc.attention`."""

    q: GlobalTensor
    k: GlobalTensor
    v: GlobalTensor
    out: GlobalTensor
    scale: GlobalTensor
    cap: GlobalTensor | None
    sinks: GlobalTensor | None
    masks: Sequence[GlobalTensor]
    fills: Sequence[Any]
    group: int
    length: Any
    """The count of keys."""
    past: Any
    """The position of the first query among them."""
    causal: bool
    window: Any
    nan: bool
    no_nan: bool
    block_rows: int
    block_keys: int
    on_tensor_cores: bool
    steps: Steps | None
    in_integers: bool
    hf32: bool

    def prefill(self) -> None:
        """A task takes a block of rows, and loops over the blocks of keys that they can see."""
        number = tile.block_idx()
        if self.on_tensor_cores and self.causal:  # the longest start first
            number = tile.maximum(tile.block_num() - 1 - number, 0)
        row = number * self.block_rows
        last = tile.ceildiv(self.end(row), self.block_keys)
        self.write(self.online(row, self.first_block(row), last), row)

    def online(
        self, row: Any, first: Any, last: Any, block_at: Callable[[Any], Any] = lambda step: step
    ) -> Partial:
        q, state, end = self.queries(row, self.rows(row)), self.empty(self.rows(row)), self.end(row)
        for step in tile.range(first, last):
            block = self.block(block_at(step))
            if self.on_tensor_cores:
                state = self.updated(state, self.scores(q, row, block, end), block)
            else:
                state = self.merged(state, self.attend(self.scores(q, row, block, end), block))
        return state

    def scores(self, q: Queries, row: Any, block: Block, end: Any) -> Any:
        keys = self.keys(block, end)
        scores = self.dot(q.values, self.operand(self.k, block, keys).T)
        if q.step is not None:
            scores = scores * q.step[:, None]
        if self.steps:
            scores = scores * _part(self.steps.k, block, keys)
        elif self.on_tensor_cores:
            scores = scores * tile.copy_in(self.scale, [], [])
        return self.masked(self.capped(scores), row, block.key)

    def attend(self, scores: Any, block: Block) -> Partial:
        row_max, keys = tile.maximum(scores.max(axis=1), LOWEST), scores.shape[1]
        v = self.operand(self.v, block, keys)
        if not (self.steps and self.in_integers):
            weights = self.weights(scores - row_max[:, None])
            scaled = weights * _part(self.steps.v, block, keys) if self.steps else weights
            return Partial(row_max, weights.sum(axis=1), self.dot(scaled, v))
        weights = tile.exp(scores - row_max[:, None])
        scaled = self.times(weights, _part(self.steps.v, block, keys))
        codes, step = _rounded(scaled, self.weights_step(scaled))
        acc = self.dot(codes, v) * HEADROOM * step[:, None]
        return Partial(row_max, _sum_in_any_order(weights) * HEADROOM, acc)

    def times(self, weights: Any, steps: Any) -> Any:
        return weights * steps

    def weights_step(self, weights: Any) -> Any:
        """The sum of a row's codes, times any value's code, must fit int32."""
        by_sum = weights.sum(axis=1) * (1 / WEIGHTS_SUM)
        return tile.maximum(largest(weights) * (1 / LARGEST_CODE), by_sum)

    def dot(self, a: Any, b: Any) -> Any:
        """Users' tiles have no product of int16, whose sums could overflow."""
        if not self.in_integers:
            product = tile.dot(a, b)
            product.node.fields["hf32"] = self.hf32 or None
            return product
        shape = a.node.shape[0], b.node.shape[1]
        return Tensor(cast(Node("tile.matmul", (a.node, b.node), I32, shape), F32))

    @staticmethod
    def merged(state: Partial, block: Partial) -> Partial:
        row_max = tile.maximum(state.row_max, block.row_max)
        rescale = tile.exp(state.row_max - row_max)
        block_rescale = tile.exp(block.row_max - row_max)
        row_sum = state.row_sum * rescale + block.row_sum * block_rescale
        acc = state.acc * rescale[:, None] + block.acc * block_rescale[:, None]
        return Partial(row_max, row_sum, acc)

    def updated(self, state: Partial, scores: Any, block: Block) -> Partial:
        row_max = tile.maximum(state.row_max, scores.max(axis=1))
        rescale, weights = (
            self.exp(state.row_max - row_max),
            self.weights(scores - row_max[:, None]),
        )
        row_sum = state.row_sum * rescale + weights.sum(axis=1)
        v = self.operand(self.v, block, scores.shape[1])
        acc = state.acc * rescale[:, None] + tile.dot(weights.to(v.dtype), v)
        return Partial(row_max, row_sum, acc)

    def write(self, state: Partial, row: Any) -> None:
        row_sum, rescale = state.row_sum, None
        if self.sinks is not None:
            sink = tile.copy_in(self.sinks, [row], row_sum.shape)
            row_max = tile.maximum(state.row_max, sink)
            rescale = self.exp(state.row_max - row_max)
            row_sum = row_sum * rescale + self.weights(sink - row_max)
        is_undefined = self.nan and self.length > 0
        inverse = 1 / tile.where(is_undefined, row_sum, tile.maximum(row_sum, _LEAST_SUM))
        inverse = inverse if rescale is None else inverse * rescale
        out = state.acc * inverse[:, None]
        if self.no_nan:
            out = tile.where(np.isnan(inverse)[:, None], 0, out)
        tile.copy_out(out.to(self.out.dtype), self.out, [row, 0])

    def split(self, partials: Partial) -> None:
        """A task takes one query and one block of keys, and stores its partial result."""
        query, number = tile.block_idx(0), tile.block_idx(1)
        row, block = query * self.group, self.block(self.first_block(0) + number)
        scores = self.scores(self.queries(row, self.group), row, block, self.split_end(block))
        _store(self.attend(scores, block), partials, query, number)

    def split_end(self, block: Block) -> Any:
        return self.length

    def merge(self, partials: Partial) -> None:
        """A task merges the partial results that `split` has stored for one query."""
        query, state = tile.block_idx(), self.empty(self.group)
        for number in tile.range(self.blocks_seen()):
            at = [query, number, 0, 0]
            parts = [tile.copy_in(part, at[: part.ndim], part.shape[2:]) for part in partials]
            state = self.merged(state, Partial(*parts))
        self.write(state, query * self.group)

    def split_and_merge(self, partials: Partial, arrive: Callable[[Any], Any]) -> None:
        """A task takes a block of rows and a share of their keys. The last to end merges them.

        Runs of blocks are dealt to the tasks in turn. So a key's task follows from its position
        alone, and a row's bits do not depend on the other rows."""
        part, number, tasks = tile.block_idx(0), tile.block_idx(1), tile.block_num(0)
        row, run = number * self.block_rows, FEWEST_STEPS
        first, last = self.first_block(row), tile.ceildiv(self.end(row), self.block_keys)
        parts = tile.minimum(tile.maximum(tile.ceildiv(last, run), 1), tasks)

        def steps_before(block: Any) -> Any:
            in_round = tile.maximum(block % (tasks * run) - part * run, 0)
            return block // (tasks * run) * run + tile.minimum(in_round, run)

        def block_at(step: Any) -> Any:
            return (step // run * tasks + part) * run + step % run

        with tile.when(part < parts):
            state = self.online(row, steps_before(first), steps_before(last), block_at)
            _store(state, partials, number, part)
            with tile.when(arrive(parts) > 0):
                self.write(self.all_merged(partials, number, parts), row)

    def all_merged(self, partials: Partial, number: Any, parts: Any) -> Partial:
        """Merges all parts at once, so that their loads overlap, as they would not in a loop."""
        shape = parts, self.rows(number * self.block_rows), self.v.shape[-1]
        maxima, sums, accs = (
            tile.copy_in(part, [number, 0, 0, 0][: part.ndim], shape[: part.ndim - 1])
            for part in partials
        )
        row_max = maxima.max(axis=0)
        weights = self.exp(maxima - row_max)
        return Partial(row_max, (weights * sums).sum(0), (weights[:, :, None] * accs).sum(0))

    def rows(self, row: Any) -> Any:
        return tile.minimum(self.q.shape[0] - row, self.block_rows)

    def end(self, row: Any) -> Any:
        """Returns how many keys a block of rows can see."""
        if not self.causal:
            return self.length
        return tile.maximum(self.past + tile.ceildiv(row + self.rows(row), self.group), 0)

    def blocks_seen(self) -> Any:
        return tile.maximum(tile.ceildiv(self.length, self.block_keys) - self.first_block(0), 0)

    def block(self, number: Any) -> Block:
        return Block(number * self.block_keys, [number * self.block_keys])

    def keys(self, block: Block, end: Any) -> Any:
        return tile.minimum(end - block.key, self.block_keys)

    def queries(self, row: Any, rows: Any) -> Queries:
        q = tile.copy_in(self.q, [row, 0], [rows, self.q.shape[1]])
        if self.on_tensor_cores:
            return Queries(q)
        scale = tile.copy_in(self.scale, [], [])
        if self.steps and self.steps.q is not None:
            return Queries(q, tile.copy_in(self.steps.q, [row], [rows]) * scale)
        q = q.to(F32) * scale
        return _rounded_queries(q) if self.in_integers else Queries(q)

    def operand(self, tensor: GlobalTensor, block: Block, keys: Any) -> Any:
        part = _part(tensor, block, keys)
        return part if self.on_tensor_cores else part.to(I16 if self.in_integers else F32)

    def weights(self, x: Any) -> Any:
        """Returns exp(x), scaled down so that no sum overflows, or in float16 up so that no weight
        underflows."""
        if not self.on_tensor_cores:
            return tile.exp(x) * HEADROOM
        return self.exp(x, 14 if self.v.dtype == F16 else math.log2(HEADROOM))

    def exp(self, x: Any, doublings: float = 0) -> Any:
        if not self.on_tensor_cores:
            return tile.exp(x)
        exponent = apply("fma", x.node, cast(math.log2(math.e), F32), cast(doublings, F32))
        return Tensor(apply("fast_exp2", exponent))

    def empty(self, rows: Any) -> Partial:
        acc = tile.zeros([rows, self.v.shape[-1]], F32)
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


def _part(tensor: GlobalTensor, block: Block, keys: Any) -> Any:
    channels = tensor.shape[len(block.at) :]
    return tile.copy_in(tensor, [*block.at, *[0] * len(channels)], [keys, *channels])


def _rounded_queries(q: Any) -> Queries:
    return Queries(*_rounded(q, largest(abs(q)) * (1 / largest_key(q.shape[1]))))


def _sum_in_any_order(weights: Any) -> Any:
    """Sums numbers from 0 to 1 in fixed point, which is exact, so a row's keys may lie along the
    vectors. Beside 8, a float's last bit is worth 2^-20."""
    units = Tensor(views.view((weights + 8).node, I32)) - int(np.float32(8).view(I32))
    return Tensor(cast(units.sum(axis=1, dtype=I32).node, F32)) * 2**-20


def largest(magnitudes: Any) -> Any:
    """As integers they keep their order, and NaN is the largest."""
    return Tensor(views.view(Tensor(views.view(magnitudes.node, I32)).max(axis=1).node, F32))


def _rounded(x: Any, step: Any) -> tuple[Any, Any]:
    """Returns the codes of each row, and its step."""
    step = tile.maximum(step, absmax.LEAST_SCALE)
    return Tensor(absmax.nearest((x * (1 / step)[:, None]).node, I16)), step


def _store(result: Partial, partials: Partial, *at: Any) -> None:
    for part, tensor in zip(result, partials, strict=True):
        tile.copy_out(part, tensor, [*at, 0, 0][: tensor.ndim])
