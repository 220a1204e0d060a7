"""Factors that a task's threads stage together, in shared memory."""

from dataclasses import replace

from qcc.dialects import tile, vec
from qcc.dialects.kernel import ContractOp
from qcc.dialects.types import TileType, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.problem import power_of_two
from qcc.passes.tile.assign_layouts import interleaved
from qcc.passes.tile.tiling.nest import Nest
from qcc.passes.tile.tiling.staging import StagedOperand
from qcc.passes.tile.tiling.window import COLUMNS, D0, D1, Place, exprs_at
from qcc.support.errors import InvalidIR
from qcc.symbolic import layout
from qcc.symbolic.dtypes import I64
from qcc.symbolic.expr import Expr
from qcc.symbolic.indexing import recombine
from qcc.symbolic.layout import Storage, Swizzle
from qcc.symbolic.memory import Memory, Tile
from qcc.symbolic.shapes import static

_BANK_BYTES = 128
"""Shared memory's banks repeat after this many bytes."""


class SharedOperand(StagedOperand):
    """Computed by a task's threads together, into rows that a warp can read without conflicts."""

    def memory(self, outer: int, k_size: int) -> Memory:
        shape, dtype = static((outer, k_size)), dtype_of(self.value)
        return Memory(
            dtype, shape, Storage(shape, swizzle=self._swizzle(k_size, dtype.itemsize)), "L1"
        )

    def _swizzle(self, length: int, item: int) -> Swizzle | None:
        """Sends the rows that a warp reads at once to different banks."""
        if self.side and self.atom.reads_in_place:
            return Swizzle.of_lines(self.atom.dtypes[1])
        chunk = self.nest.problem.target.vector_bytes // item
        lanes = layout.primes(interleaved(self.atom, self.side, self.options.interleave).lane)
        rows = [d for d in lanes if d.axis == self.side and d.stride * length * item >= _BANK_BYTES]
        while rows and length % (chunk * power_of_two(layout.count(rows))):
            rows.pop()
        return Swizzle(chunk, layout.merged([replace(d, axis=0) for d in rows])) if rows else None


class CopiedOperand(SharedOperand):
    """Copied as it is stored, asynchronously, into a ring indexed [slot, outer, depth]."""

    copies = True

    def memory(self, outer: int, k_size: int) -> Memory:
        if self.read is None:
            raise InvalidIR("`hoist-operands` must run before `tile`")
        shape, dtype = static((self.options.stages, outer, k_size)), dtype_of(self.read.result)
        swizzle = self._swizzle(k_size // (2 if self.nibble else 1), dtype.itemsize)
        return Memory(dtype, shape, Storage(shape, swizzle=swizzle, nibble=self.nibble), "L1")

    def subscripts(self, block: Expr, outer: Expr, k: Expr) -> tuple[Expr, ...]:
        return block % self.options.stages, *super().subscripts(block, outer, k)

    def copy_tile(self, place: Place, block: Expr) -> None:
        assert self.read is not None
        outer, k = place.start(self.side), block * self.options.block[2]
        k_size, step = self.options.block[2], D1
        left = (self.storage.padded[-1] if self.storage else self.contraction.k_size) - k
        if nibble := self.nibble:  # name each byte by its low half
            k_size, step = (
                k_size // 2,
                D1 // nibble.stride * (2 * nibble.stride) + D1 % nibble.stride,
            )
        shape = self.options.tile[self.side], k_size
        # A task's rows and columns are never empty, though its depth may be.
        valid = (tile.overhang((self.remaining(outer),), shape) or static(shape))[0], left
        indices = self.indices(place.batch, outer + D0, k + step)
        self.nest.builder.make(
            tile.CopyOp,
            [self.nest.buffer(self.read.source), self.buffer],
            at=[recombine(index) for index in exprs_at(self.read, "at", indices)],
            to=(block % self.options.stages, D0, step),
            valid=tile.overhang(valid, shape, may_be_empty=True),
            moved=TileType(Tile(dtype_of(self.buffer), shape, "L1")),
        )


class BulkOperand(CopiedOperand):
    """Weights that are packed as the ring's slots are. Each slot has an mbarrier."""

    def __init__(self, nest: Nest, contraction: ContractOp, side: int):
        super().__init__(nest, contraction, side)
        memory = Memory(I64, static([self.options.stages]), None, "UB")
        self.mbarriers = nest.allocate(memory, "mbarriers")
        nest.builder.make(vec.MbarrierInitOp, [self.mbarriers])

    @staticmethod
    def suits(nest: Nest, contraction: ContractOp) -> bool:
        """An mbarrier counts its phases, so a task must run through the depth only once."""
        read, (_, columns, k_size) = kernels.main_read(contraction, 1), nest.options.block
        storage = memory_of(read.source).storage if read else None
        once = len(nest.op.contractions) == 1 and columns == nest.options.tile[1]
        same = storage and storage.block == (layout.Digit(1, k_size), layout.Digit(0, columns))
        return bool(once and same and nest.problem.atom and nest.problem.atom.reads_in_place)

    def copy_tile(self, place: Place, block: Expr) -> None:
        assert self.read is not None
        corner = self.indices(place.batch, place.start(COLUMNS), block * self.options.block[2])
        start = memory_of(self.read.source).offset(exprs_at(self.read, "at", corner))
        values = [self.nest.buffer(self.read.source), self.buffer, self.mbarriers]
        self.nest.builder.make(vec.BulkCopyOp, values, at=[start], to=[block % self.options.stages])

    def await_block(self, block: Expr) -> None:
        slot, number = block % self.options.stages, block // self.options.stages
        self.nest.builder.make(vec.MbarrierWaitOp, [self.mbarriers], at=[slot], phase=[number])


def shared_operand(nest: Nest, contraction: ContractOp, side: int) -> SharedOperand:
    if side and BulkOperand.suits(nest, contraction):
        return BulkOperand(nest, contraction, side)
    computed = nest.problem.threads or (side and nest.problem.converted)
    return (SharedOperand if computed else CopiedOperand)(nest, contraction, side)
