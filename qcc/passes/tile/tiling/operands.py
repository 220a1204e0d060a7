"""Loads a contraction's operand that is read in place."""

import math
from dataclasses import dataclass
from typing import TypeVar, cast

from xdsl.ir import SSAValue

from qcc.dialects.base import LoopValues
from qcc.dialects.builder import named
from qcc.dialects.kernel import ContractOp
from qcc.dialects.types import memory_of
from qcc.passes.analysis.operands import main_read, plain_read
from qcc.passes.tile.tiling.k_blocks import KBlocks
from qcc.passes.tile.tiling.lowering import NOTHING, Known
from qcc.passes.tile.tiling.nest import Nest
from qcc.passes.tile.tiling.overlap import OverlappedEpilogue
from qcc.passes.tile.tiling.window import D0, D1, Place, Window
from qcc.symbolic.expr import ZERO, Expr
from qcc.symbolic.schedule import OPERANDS
from qcc.targets import Atom

T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    """One register tile, within one block of K."""

    place: Place
    block: Expr
    height: int
    valid_rows: Expr
    width: int
    left: Expr = ZERO
    """The column of the tile at which it starts, if it is narrower than the tile."""
    between: OverlappedEpilogue | None = None
    is_paced: bool = False
    """Whether it prefetches all that is to come of the packed weights."""


class Operand:
    """An operand that is read where it is. A left one's tiles are (M, K), and a right one's
    (K, N). M or N is called its outer axis here, and `side` is that axis's number."""

    copies = False
    """Whether it is staged by asynchronous copies."""

    def __init__(self, nest: Nest, contraction: ContractOp, side: int):
        self.nest, self.contraction, self.side = nest, contraction, side
        self.value, self.options = contraction.inputs[side], nest.options
        self.atom, self.name = cast(Atom, nest.problem.atom), OPERANDS[side]
        self.blocks = KBlocks.of(contraction, nest.problem, nest.options)
        self.read = main_read(contraction, side)
        self.is_plain = plain_read(self.value) is not None
        self.storage = memory_of(self.read.source).storage if self.read else None
        self.packing = self.storage.packing if self.storage else None
        self.streaming = self.name in self.options.stream

    @property
    def is_zero_filled(self) -> bool:
        """Whether a whole block of it can be multiplied, though K ends within that."""
        return False

    @property
    def k_step(self) -> int:
        """The least K that can be loaded."""
        whole_runs = self.packing and self.packing.axis and self.name not in self.options.stage
        return math.lcm(self.atom.shape[2], self.packing.span if self.packing and whole_runs else 1)

    def oriented(self, outer: T, k: T) -> tuple[T, T]:
        return (k, outer) if self.side else (outer, k)

    def indices(self, batch: Expr, outer: Expr, k: Expr) -> LoopValues:
        loops = self.nest.op.block.args
        own = {loops[0]: batch, loops[1 + self.side]: outer}
        return {**own, **self.nest.loaded, **self.contraction.at_position(k)}

    def remaining(self, outer: Expr) -> Expr:
        return self.nest.op.bounds[1 + self.side] - outer

    def stage_block(self, corner: Place, block: Expr) -> None:
        """Is called once for each block of K, before the loops over the task's tiles."""

    def stage_tile(self, place: Place, block: Expr) -> None:
        """Is called for each tile of the stationary operand, within a block of K."""

    def load(self, step: Step, k: Expr, size: int, known: Known = NOTHING) -> SSAValue:
        """Loads the tile that starts `k` into the step's block of K, with zeros beyond K's end."""
        outer = step.place.start(self.side) + step.left * self.side
        k, k_size = self.blocks.start(step.block) + k, self.contraction.k_size
        count = step.width if self.side else step.height
        # Packing pads K with zeros, and the loops reach no further than the next whole atom.
        whole = (self.storage and self.is_plain) or k_size.divisor % self.atom.shape[2] == 0
        extent = self.oriented(
            self.remaining(outer) if self.side else step.valid_rows,
            Expr.of(size) if whole else k_size - k,
        )
        (along, across), location = self.oriented(D0, D1), ("L0A", "L0B")[self.side]
        indices = self.indices(step.place.batch, outer + along, k + across)
        window = Window(indices, self.oriented(count, size), extent, location, self.streaming)
        (value,) = self.nest.compute([self.value], window, known)
        return named(self.nest.zero_beyond(value, window, along=1 - self.side), self.name)
