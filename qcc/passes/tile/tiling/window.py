"""Describes where a tile is, in terms of its kernel's loops."""

from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from qcc.dialects.base import LoopValues, Op, index_expr
from qcc.dialects.types import TileType, dtype_of
from qcc.symbolic import masks
from qcc.symbolic.expr import ZERO, Expr, axis
from qcc.symbolic.memory import Tile

ROWS, COLUMNS = 0, 1
D0, D1 = Expr.of(axis(ROWS)), Expr.of(axis(COLUMNS))


def exprs_at(op: Op, name: str, indices: LoopValues) -> tuple[Expr, ...]:
    """Returns an op's expressions at these indices. The loops of an enclosing task stay as they
    are."""
    return op.exprs(name, lambda loop: indices[loop] if loop in indices else index_expr(loop))


@dataclass(frozen=True)
class Window:
    """A tile's place in a kernel's loops."""

    indices: LoopValues
    shape: tuple[int, int]
    extent: tuple[Expr, ...]
    """How many of its rows and columns exist. Each is at least 1, and may exceed the tile."""
    location: str = "UB"
    streaming: bool = False
    """Whether its loads should not displace what is in L1."""

    @property
    def mask(self) -> tuple[Expr, ...]:
        return masks.of_extent(self.extent, self.shape)

    def reaching(self, *axes: int) -> "Window":
        """Returns the same window, marked as in bounds along these axes."""
        extent = (Expr.of(self.shape[a]) if a in axes else self.extent[a] for a in (0, 1))
        return replace(self, extent=tuple(extent))

    def exprs(self, op: Op, name: str) -> tuple[Expr, ...]:
        return exprs_at(op, name, self.indices)

    def type(self, like: SSAValue) -> TileType:
        return TileType(Tile(dtype_of(like), self.shape, self.location))


@dataclass(frozen=True)
class Span:
    """The tiles of one task along one axis."""

    first: Expr
    count: Expr
    size: int

    def start(self, number: Expr | int) -> Expr:
        return (self.first + number) * self.size


@dataclass(frozen=True)
class Place:
    """One register tile of a task's block of results."""

    batch: Expr
    spans: tuple[Span, Span]
    numbers: tuple[Expr, Expr] = (ZERO, ZERO)
    """Which tile of the block it is, down and across."""

    def start(self, axis: int) -> Expr:
        return self.spans[axis].start(self.numbers[axis])

    def at(self, axis: int, number: Expr) -> "Place":
        """Returns another tile of the same row or column of tiles."""
        i, j = self.numbers
        return replace(self, numbers=(i, number) if axis == COLUMNS else (number, j))
