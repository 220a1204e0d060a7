"""Sorts the rows of a routed or ragged product into tiles, each of which meets one matrix.

A counting sort gives each expert as many tiles as its rows need. With 4 rows to a tile, and 5, 0
and 2 rows for three experts:

    tile      0  1  2  3
    expert    0  0  2  2
    rows      4  1  2  0

The product is then a batch of matmuls over the tiles, which skips the rows that a tile lacks. There
are tiles enough for any routing, so no size depends on the data.
"""

from dataclasses import dataclass, field

import numpy as np

from qcc.frontend.builders import indexing, layers, ordering, reductions, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.sizes import dim, iota
from qcc.frontend.graph import Node, constant, shared, solver
from qcc.support.errors import InvalidType
from qcc.symbolic.dtypes import I32, I64, INTEGERS, U64
from qcc.symbolic.expr import ONE, Expr, ceildiv, maximum, minimum, product
from qcc.symbolic.functions import FUNCTIONS
from qcc.symbolic.shapes import Shape

_TALLEST_TILE = 96
"""Taller tiles would share little more of each weight's cost, and would need more padding."""


@dataclass(frozen=True)
class Tiles:
    """Tiles of rows. A slot is one row of the result: one token with one of its experts."""

    slots: Shape
    height: Expr
    experts: Node
    """Each tile's expert."""
    sources: Node | None = None
    """The slot in each row of each tile. If nothing is sorted, each slot is a tile."""
    places: Node | None = None
    """Each slot's position among the rows of all tiles, if some slots are in none. The result is
    then gathered, where otherwise the tiles store it in place."""
    counts: Node | None = None
    """How many rows each tile has."""
    _sorted: dict[Node, Node] = field(default_factory=dict[Node, Node])
    """The sorted form of each tensor that has one, so that products share it."""

    def pick(self, stack: Node) -> Node:
        """Returns each tile's member of a stack."""
        shape = (*self.experts.shape, *stack.shape[1:])
        return Node("pick", (stack, self.experts), stack.dtype, shape)

    def sort(self, x: Node, rank: int) -> Node:
        """Returns rows, which are the last `rank` axes, in tiles. Adjacent slots share a row if
        there are fewer rows than slots."""
        if x not in self._sorted:
            self._sorted[x] = self._gathered(x, rank)
        return self._sorted[x]

    def _gathered(self, x: Node, rank: int) -> Node:
        count, row = product(x.shape[:-rank]), x.shape[-rank:]
        repeats = ONE if count == product(self.slots) else self.slots[-1]
        if self.sources is None:
            repeated = views.spread_to(
                views.reshaped(x, [count, ONE, *row]), [count, repeats, *row]
            )
            return views.reshaped(repeated, [count * repeats, ONE, *row])
        rows = call(np.floor_divide, self.sources, dim(repeats)) if repeats != 1 else self.sources
        return _lookup(views.reshaped(x, [count, *row]), rows)

    def unsort(self, tiles: Node) -> Node:
        """Returns each slot's row of a result."""
        shape = (*self.slots, tiles.shape[-1])
        if self.counts is None or self.sources is None:
            result, ragged = views.reshaped(tiles, shape), tiles
        else:
            ragged = Node("ragged", (tiles, self.counts), tiles.dtype, tiles.shape)
            if self.places is None:
                result = Node("unsort", (tiles, self.counts, self.sources), tiles.dtype, shape)
            else:
                rows = views.reshaped(ragged, [tiles.shape[0] * self.height, shape[-1]])
                result = _lookup(rows, self.places)
        self._sorted[result] = ragged
        return result

    def computed_in_tiles(self, x: Node) -> Node | None:
        """Returns `x` in tiles, if it is a pointwise function of results that are. So an activation
        between two products is their epilogue, and its rows are never put back in order."""
        if x.shape[:-1] != self.slots:
            return None
        pending = [x]
        while pending:
            node = pending[-1]
            if node in self._sorted:
                pending.pop()
                continue
            operands = [operand for operand in node.operands if _varies_by_row(operand)]
            is_pointwise = node.op in FUNCTIONS or node.op == "cast"
            if not is_pointwise or not operands or any(o.shape != x.shape for o in operands):
                return None
            missing = [operand for operand in operands if operand not in self._sorted]
            if missing:
                pending += missing
            else:
                self._sorted[node] = self._on_tiles(node)
        return self._sorted[x]

    def _on_tiles(self, node: Node) -> Node:
        operands = tuple(
            self._sorted[o] if _varies_by_row(o) else views.reshaped(o, o.shape[-1:])
            for o in node.operands
        )
        shape = (*self.experts.shape, self.height, node.shape[-1])
        return Node(node.op, operands, node.dtype, shape, node.fields, node.line)


def _varies_by_row(node: Node) -> bool:
    """Constants and vectors broadcast over the tiles as they do over the slots."""
    return len(node.shape) > 1 and (node.array is None or product(node.shape[:-1]) != 1)


def by_expert(ids: Node, experts: Expr) -> Tiles:
    """Routes each slot to the expert that it names. Products with the same ids share the work."""
    return shared((by_expert, ids, experts), lambda: _by_expert(ids, experts))


def _by_expert(ids: Node, experts: Expr) -> Tiles:
    slots = product(ids.shape)
    flat = views.reshaped(_integers(ids, "linear: experts"), [slots])
    message = f"linear: an expert is out of range for a stack of {experts}"
    flat = flat if layers.is_clipped(ids, experts) else _checked(flat, experts, message)
    height = _height(slots, experts, tokens=product(ids.shape[:-1]))
    if height == 1 or slots == 0:
        return Tiles(ids.shape, ONE, flat)
    chosen = cast(apply("eq", views.expand_dims(flat, 1), iota(experts)), I32)
    seen = ordering.scan("sum", chosen, 0, I32)
    ranks = call(np.subtract, reductions.total(apply("mul", chosen, seen), 1), 1)
    runs = _Runs(reductions.total(chosen, 0), slots, height)
    places = runs.places(flat, ranks)
    unused = Node("broadcast", (cast(0, I64),), I64, (runs.tiles * height,))
    sources = indexing.put(unused, [places], iota(slots), clamped=True)
    sources = views.reshaped(sources, [runs.tiles, height])
    return Tiles(ids.shape, height, runs.experts, sources, None, runs.tile_counts)


def by_counts(counts: Node, rows: Expr) -> tuple[Tiles, Node]:
    """Gives each expert its count of consecutive rows. Also returns which rows have an expert."""
    return shared((by_counts, counts, rows), lambda: _by_counts(counts, rows))


def _by_counts(given: Node, rows: Expr) -> tuple[Tiles, Node]:
    counts = _integers(given, "ragged_matmul: counts")
    # A bad count becomes one that is too large by itself, and too small to overflow the sum.
    counts = where(call(np.less, counts, 0), dim(rows + 1), apply("minimum", counts, dim(rows + 1)))
    message = f"ragged_matmul: a count is negative, or they add up to more than the {rows} rows"
    total = _checked(reductions.total(counts, 0, keepdims=True), rows + 1, message)
    height = _height(rows, counts.shape[0], tokens=rows)
    runs, numbers = _Runs(counts, rows, height), iota(rows)
    ends = ordering.scan("sum", counts, 0)
    starts, ids = apply("sub", ends, counts), _run_of(numbers, ends)
    places = runs.places(ids, apply("sub", numbers, _lookup(starts, ids)))
    firsts = apply("add", _lookup(starts, runs.experts), runs.earlier_rows)
    sources = apply("add", views.expand_dims(firsts, 1), iota(height))
    # Rows that are left over look up the very first row, which must therefore be computed.
    has_expert, is_first = apply("lt", numbers, total), call(np.equal, iota(runs.tiles), 0)
    tile_counts = apply("maximum", runs.tile_counts, cast(is_first, I64))
    places = where(has_expert, places, 0)
    return Tiles((rows,), height, runs.experts, sources, places, tile_counts), has_expert


class _Runs:
    """Cuts each expert's run of sorted rows into tiles."""

    def __init__(self, counts: Node, slots: Expr, height: Expr):
        self._height = dim(height)
        # Every tile has a row, and each expert leaves at most one tile partly empty.
        self.tiles = minimum(slots, (slots + counts.shape[0] * (height - 1)) // height)
        own = call(np.floor_divide, apply("add", counts, dim(height - 1)), self._height)
        ends, numbers = ordering.scan("sum", own, 0), iota(self.tiles)
        self._first_tiles = apply("sub", ends, own)
        self.experts = _run_of(numbers, ends)
        earlier_tiles = apply("sub", numbers, _lookup(self._first_tiles, self.experts))
        self.earlier_rows = apply("mul", earlier_tiles, self._height)
        self.tile_counts = apply("sub", _lookup(counts, self.experts), self.earlier_rows)

    def places(self, ids: Node, ranks: Node) -> Node:
        """Returns the positions of rows, given their experts and their numbers in those runs."""
        return apply("add", apply("mul", _lookup(self._first_tiles, ids), self._height), ranks)


def _height(slots: Expr, experts: Expr, tokens: Expr) -> Expr:
    """A tile holds twice an expert's fair share, so most experts need one tile. A token's experts
    differ, so no expert is expected to have more rows than there are tokens."""
    solver().require(experts - 1, "a stack needs at least one matrix")
    fair_share = ceildiv(slots, maximum(experts, 1))
    return maximum(minimum(minimum(tokens, 2 * fair_share), _TALLEST_TILE), 1)


def _run_of(positions: Node, ends: Node) -> Node:
    """Returns the run that each position lies in, given where the runs end."""
    return reductions.total(apply("le", ends, views.expand_dims(positions, 1)), 1)


def _lookup(table: Node, indices: Node) -> Node:
    return layers.take(table, indices, 0, clamped=True)


def _integers(node: Node, name: str) -> Node:
    if node.dtype not in INTEGERS:
        raise InvalidType(f"{name} must be integers, got {node.dtype}")
    if node.dtype == U64:  # so that none turns negative
        node = apply("minimum", node, constant(np.uint64(2**62)))
    return cast(node, I64)


def _checked(numbers: Node, limit: Expr, message: str) -> Node:
    """Returns numbers that lie from 0 to `limit` - 1, and fails the call on any other."""
    indices = where(call(np.less, numbers, 0), dim(limit), numbers)
    fields = {"axis": 0, "message": message}
    return Node("take", (iota(limit), indices), I64, numbers.shape, fields)
