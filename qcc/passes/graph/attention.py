"""Decomposes `qcc.attention` into tasks that take the keys a block at a time, by online softmax.

Each block gives a partial result of its own, and those are merged from first to last:

    top = max(s)          weights = exp(s - top)        sum(weights)        weights @ v

Blocks lie at fixed positions, every sum runs in order, and a block that a query cannot see changes
nothing. So a query's bits are the same in both of these forms:

- For many queries, a task has a block of them, from all the heads that share a key head, and loops
  over the blocks of keys that they can see. Queries lie along the vectors, so keys and values are
  read in place, and the softmax needs no reduction across lanes.
- For a few queries, each block of keys is a task, and a second kernel merges their results.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from qcc.dialects import graph, tile
from qcc.dialects.builder import Builder, loop_block
from qcc.dialects.fields import Scalar
from qcc.dialects.types import SCALARS, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.graph.softmax import HEADROOM
from qcc.symbolic.dtypes import BOOL, F32
from qcc.symbolic.expr import ONE, ZERO, Expr, ceildiv, maximum, minimum, product
from qcc.symbolic.indexing import unflatten
from qcc.symbolic.memory import Memory
from qcc.symbolic.shapes import static
from qcc.targets import Target

_LOWEST = float(np.finfo(F32).min)
_FEW = 4
"""Up to this many queries of one key head would leave the lanes of a vector mostly empty."""

Element = Callable[..., SSAValue]


@dataclass(frozen=True)
class _Blocks:
    queries: int
    keys: int
    skew: int
    """The padding after each row of a local buffer, which spreads rows over cache sets or banks."""

    @staticmethod
    def of(target: Target, depth: int) -> "_Blocks":
        if target.local_memory.cached:
            return _Blocks(64, 128, 16)
        return _Blocks(32 if depth <= 256 else 16, 32, 8)


class _Attention:
    """What both forms are built from. A column is a query of one of a group's heads."""

    def __init__(self, builder: Builder, op: graph.AttentionOp, result: SSAValue, target: Target):
        self.builder, self.op, self.result, self.target = builder, op, result, target
        *self.batch, self.heads, self.length, depth = memory_of(op.k).shape
        *_, self.queries, width = memory_of(result).shape
        self.depth, self.width, self.group = depth, width, op.group
        self.blocks = _Blocks.of(target, (depth + width).at({}))
        self.outer: Indices = ()
        """The task's batch and key head."""

    @contextmanager
    def task(self, label: str, *inner: Expr) -> Generator[Indices]:
        """Builds a task for each key head and each point of the inner loops, which it yields."""
        extents = [*self.batch, self.heads, *inner]
        body, (task,) = loop_block([count := product(extents)], ["task"])
        with self.builder.inside(body, isolated=True):
            at = unflatten(task, extents)
            self.outer = [self.builder.let("head", index) for index in at[: -len(inner)]]
            yield at[-len(inner) :]
        self.builder.make(tile.ParallelOp, [], [], body, label=label, extents=[count])

    def local(self, name: str, *shape: Expr | int) -> SSAValue:
        *outer, last = (Expr.of(size).at({}) for size in shape)
        sizes = static([*outer, last + self.blocks.skew * bool(outer)])
        return kernels.allocate(self.builder, Memory(F32, sizes, None, "UB"), name)

    def stage(self, extents: Sequence[Expr | int], body: Callable[..., None]) -> None:
        loops = list(zip("ij", map(Expr.of, extents), strict=False))
        kernels.make_map(self.builder, "attention", loops, [], lambda at: body(*at))

    def fill(self, buffer: SSAValue, extents: Sequence[Expr | int], element: Element) -> None:
        self.stage(extents, lambda *at: self.store(element(*at), buffer, *at))

    def read(self, tensor: SSAValue, *at: Expr) -> SSAValue:
        return kernels.read(self.builder, tensor, at)

    def store(self, value: SSAValue, buffer: SSAValue, *at: Expr) -> None:
        kernels.store(self.builder, value, buffer, at)

    def number(self, value: float | Scalar) -> SSAValue:
        return self.builder.literal(value, SCALARS[F32])

    def of_column(self, column: Expr, last: Expr) -> Indices:
        """Returns the subscripts of a tensor that has the queries' heads."""
        *batch, head = self.outer
        return *batch, head * self.group + column % self.group, column // self.group, last

    def query(self, column: Expr, d: Expr) -> SSAValue:
        value = self.builder.cast(self.read(self.op.q, *self.of_column(column, d)), F32)
        return self.builder.apply("mul", value, self.read(self.op.scale))

    def cached(self, tensor: SSAValue, key: Expr, d: Expr) -> SSAValue:
        return self.builder.cast(self.read(tensor, *self.outer, key, d), F32)

    def contract(self, length: Expr, lhs: Element, rhs: Element) -> SSAValue:
        return kernels.make_contraction(self.builder, length, lambda k: [lhs(k), rhs(k)])

    def capped(self, score: SSAValue) -> SSAValue:
        if not self.op.cap:
            return score
        apply, cap = self.builder.apply, self.read(self.op.cap)
        return apply(
            "mul", apply("tanh", apply("mul", score, apply("div", self.number(1), cap))), cap
        )

    def masked(self, score: SSAValue, column: Expr, key: Expr) -> SSAValue:
        builder, unseen = self.builder, self.number(-np.inf)
        fills = iter(self.op.fields().get("fills", ()))
        for tensor in self.op.masks:
            mask = self.read(tensor, *self.of_column(column, key))
            if dtype_of(mask) == BOOL:
                score = builder.select(mask, score, self.number(next(fills, -np.inf)))
            else:
                added = builder.apply("add", score, builder.cast(mask, F32))
                score = builder.cast(builder.cast(added, dtype_of(mask)), F32)
        # Multiplied by the group's size, the bounds on the column's query need no division.
        first = (key - (self.length - self.queries)) * self.group
        bounds = [column - first] if self.op.causal else []
        bounds += [first + size * self.group - 1 - column for size in self.op.exprs("window")]
        return builder.select(builder.holds(bounds), score, unseen)

    def first_block(self, query: Expr) -> Expr:
        """Returns the first block of keys that a query can see."""
        if not self.op.window:
            return ZERO
        own = query + self.length - self.queries
        return maximum(own + 1 - self.op.window.data[0], 0) // self.blocks.keys

    def top(self, count: Expr, score: Element) -> SSAValue:
        largest = kernels.make_reduction(self.builder, "max", None, count, score)
        return self.builder.apply("maximum", largest, self.number(_LOWEST))

    def relative(self, score: SSAValue, top: SSAValue) -> SSAValue:
        return self.builder.apply("exp", self.builder.apply("sub", score, top))

    def weight(self, score: SSAValue, top: SSAValue) -> SSAValue:
        return self.builder.apply("mul", self.relative(score, top), self.number(HEADROOM))

    def total(self, count: Expr, weight: Element) -> SSAValue:
        return kernels.make_reduction(self.builder, "sum", "steps", count, weight)


class _Running:
    """The merged result of the blocks so far, for some columns."""

    def __init__(self, owner: _Attention, first: Expr, count: Expr, most: int, by_columns: bool):
        self.owner, self.first, self.count, self.by_columns = owner, first, count, by_columns
        names = "top", "total", "old_scale", "new_scale"
        self.top, self.total, self.old, self.new = (owner.local(name, most) for name in names)
        self.acc = owner.local("acc", *self._at(Expr.of(most), owner.width))

        def start(c: Expr) -> None:
            owner.store(owner.number(_LOWEST), self.top, c)
            owner.store(owner.number(0), self.total, c)

        owner.stage([count], start)
        owner.fill(self.acc, self._at(count, owner.width), lambda *_: owner.number(0))

    def _at(self, column: Expr, d: Expr) -> tuple[Expr, Expr]:
        return (d, column) if self.by_columns else (column, d)

    def rescale(self, top: SSAValue, c: Expr) -> None:
        """Finds the factors for the next block, given its top score."""
        owner, old = self.owner, self.owner.read(self.top, c)
        highest = owner.builder.apply("maximum", old, top)
        owner.store(owner.relative(old, highest), self.old, c)
        owner.store(owner.relative(top, highest), self.new, c)
        owner.store(highest, self.top, c)

    def merge(self, total: Element, acc: Element) -> None:
        owner, apply = self.owner, self.owner.builder.apply

        def merged(old: SSAValue, new: SSAValue, c: Expr) -> SSAValue:
            factors = owner.read(self.old, c), owner.read(self.new, c)
            return apply("add", apply("mul", old, factors[0]), apply("mul", new, factors[1]))

        def element(i: Expr, j: Expr) -> SSAValue:
            c, d = self._at(i, j)
            return merged(owner.read(self.acc, i, j), acc(c, d), c)

        owner.fill(
            self.total, [self.count], lambda c: merged(owner.read(self.total, c), total(c), c)
        )
        owner.fill(self.acc, self._at(self.count, owner.width), element)

    def finish(self) -> None:
        """Only a query that sees no key has a total below the top score's weight."""
        owner, builder = self.owner, self.owner.builder

        def reciprocal(c: Expr) -> SSAValue:
            total = owner.read(self.total, c)
            undefined = builder.holds([owner.length - 1 if owner.op.nan else -ONE])
            positive = builder.apply("maximum", total, owner.number(HEADROOM))
            return builder.apply("div", owner.number(1), builder.select(undefined, total, positive))

        def write(c: Expr, d: Expr) -> None:
            scale = owner.read(self.total, c)
            value = builder.apply("mul", owner.read(self.acc, *self._at(c, d)), scale)
            if owner.op.no_nan:
                value = builder.select(builder.apply("ne", scale, scale), owner.number(0), value)
            value = builder.cast(value, dtype_of(owner.result))
            owner.store(value, owner.result, *owner.of_column(self.first + c, d))

        owner.fill(self.total, [self.count], reciprocal)
        owner.stage([self.count, owner.width], write)


class _ManyQueries(_Attention):
    def build(self, label: str, is_used: Expr) -> None:
        columns, (size, step) = self.queries * self.group, (self.blocks.queries, self.blocks.keys)
        with self.task(label, ceildiv(columns, size) * is_used) as (block,):
            self.first, self.count = block * size, minimum(columns - block * size, size)
            self.q = self.local("queries", self.depth, size)
            self.fill(self.q, [self.depth, self.count], lambda d, c: self.query(self.first + c, d))
            self.running = _Running(self, self.first, self.count, size, by_columns=True)
            after = ceildiv(self.first + self.count, self.group) + self.length - self.queries
            end = maximum(after, 0) if self.op.causal else self.length
            first = self.first_block(self.first // self.group)

            def keys(number: Expr, _: object) -> None:
                start = (first + number) * step
                self._block(start, minimum(end - start, step))

            self.builder.loop("keys", maximum(ceildiv(end, step) - first, 0), keys)
            self.running.finish()

    def _operand(self, tensor: SSAValue, start: Expr, count: Expr) -> Element:
        """Returns a reader of a block of keys or values. A CPU widens narrow ones beforehand."""
        if dtype_of(tensor) == F32 or not self.target.local_memory.cached:
            return lambda key, d: self.cached(tensor, start + key, d)
        depth = memory_of(tensor).shape[-1]
        wide = self.local("widened", self.blocks.keys, depth)
        self.fill(wide, [count, depth], lambda key, d: self.cached(tensor, start + key, d))
        return lambda key, d: self.read(wide, key, d)

    def _block(self, start: Expr, count: Expr) -> None:
        read, both = self.read, [count, self.count]
        scores = self.local("scores", self.blocks.keys, self.blocks.queries)
        tops, keys = (
            self.local("block_top", self.blocks.queries),
            self._operand(self.op.k, start, count),
        )

        def score(key: Expr, c: Expr) -> SSAValue:
            value = self.capped(
                self.contract(self.depth, lambda d: keys(key, d), lambda d: read(self.q, d, c))
            )
            return value if self.op.masks else self.masked(value, self.first + c, start + key)

        def mask(key: Expr, c: Expr) -> SSAValue:  # a stage of its own can transpose the mask
            return self.masked(read(scores, key, c), self.first + c, start + key)

        def top(c: Expr) -> None:
            self.store(value := self.top(count, lambda key: read(scores, key, c)), tops, c)
            self.running.rescale(value, c)

        self.fill(scores, both, score)
        if self.op.masks:
            self.fill(scores, both, mask)
        self.stage([self.count], top)
        self.fill(scores, both, lambda key, c: self.weight(read(scores, key, c), read(tops, c)))
        values = self._operand(self.op.v, start, count)
        self.running.merge(
            lambda c: self.total(count, lambda key: read(scores, key, c)),
            lambda c, d: self.contract(
                count, lambda key: values(key, d), lambda key: read(scores, key, c)
            ),
        )


class _FewQueries(_Attention):
    def build(self, label: str, queries: Expr) -> None:
        step, first = self.blocks.keys, self.first_block(ZERO)
        blocks = maximum(ceildiv(self.length, step) - first, 0)
        shape = (*self.batch, self.heads, queries, blocks, Expr.of(self.group))
        self.tops, self.totals, self.accs = (
            kernels.allocate(self.builder, Memory(F32, sizes), name)
            for name, sizes in (("tops", shape), ("totals", shape), ("parts", (*shape, self.width)))
        )
        with self.task(f"{label}_split", blocks, queries) as (block, query):
            start = (first + block) * step
            place = *self.outer, self.builder.let("query", query), block
            self._block(place, start, minimum(self.length - start, step))
        with self.task(f"{label}_merge", queries) as (query,):
            self._merge(query, blocks)

    def _block(self, place: Indices, start: Expr, count: Expr) -> None:
        read, group, first = self.read, self.group, place[-2] * self.group
        q, scores = (
            self.local("queries", group, self.depth),
            self.local("scores", group, self.blocks.keys),
        )
        tops = self.local("block_top", group)

        def score(g: Expr, key: Expr) -> SSAValue:
            value = self.contract(
                self.depth,
                lambda d: read(q, g, d),
                lambda d: self.cached(self.op.k, start + key, d),
            )
            return self.masked(self.capped(value), first + g, start + key)

        def sums(g: Expr) -> None:
            self.store(read(tops, g), self.tops, *place, g)
            self.store(self.total(count, lambda key: read(scores, g, key)), self.totals, *place, g)

        def mix(g: Expr, d: Expr) -> None:
            value = self.contract(
                count,
                lambda key: read(scores, g, key),
                lambda key: self.cached(self.op.v, start + key, d),
            )
            self.store(value, self.accs, *place, g, d)

        self.fill(q, [group, self.depth], lambda g, d: self.query(first + g, d))
        self.fill(scores, [group, count], score)
        self.fill(tops, [group], lambda g: self.top(count, lambda key: read(scores, g, key)))
        self.fill(
            scores, [group, count], lambda g, key: self.weight(read(scores, g, key), read(tops, g))
        )
        self.stage([group], sums)
        self.stage([group, self.width], mix)

    def _merge(self, query: Expr, blocks: Expr) -> None:
        read, group = self.read, Expr.of(self.group)
        running = _Running(self, query * group, group, self.group, by_columns=False)

        def merge(block: Expr, _: object) -> None:
            place = *self.outer, query, block
            self.stage([group], lambda g: running.rescale(read(self.tops, *place, g), g))
            running.merge(
                lambda g: read(self.totals, *place, g), lambda g, d: read(self.accs, *place, g, d)
            )

        self.builder.loop("keys", blocks, merge)
        running.finish()


def decompose(builder: Builder, op: graph.AttentionOp, label: str, target: Target) -> SSAValue:
    result = kernels.allocate(builder, memory_of(op.result), "attention")
    queries, length = memory_of(op.q).shape[-2], memory_of(op.k).shape[-2]
    most = max(1, _FEW // op.group)
    is_few = minimum(maximum(most + 1 - queries, 0), 1)
    if length == queries and queries.variables:  # a few queries then have as few keys
        is_few = ZERO
    if memory_of(result).elements != 0 and is_few != 0:
        _FewQueries(builder, op, result, target).build(label, queries * is_few)
    if memory_of(result).elements != 0 and is_few != 1:
        _ManyQueries(builder, op, result, target).build(label, 1 - is_few)
    return result
