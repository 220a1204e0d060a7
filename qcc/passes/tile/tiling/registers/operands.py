"""Stages a product's operand from global memory in a swizzled ring of shared memory."""

from dataclasses import replace

from xdsl.ir import SSAValue

from qcc.dialects import kernel, tile
from qcc.dialects.builder import named
from qcc.dialects.kernel import ContractOp, ReadOp
from qcc.dialects.types import TileType, dtype_of, memory_of
from qcc.passes.tile.tiling.lowering import TileLowering
from qcc.passes.tile.tiling.registers.plan import Plan
from qcc.passes.tile.tiling.window import D0, D1, Window
from qcc.symbolic import masks
from qcc.symbolic.dtypes import DType
from qcc.symbolic.expr import ZERO, Expr, axis
from qcc.symbolic.indexing import recombine, unproven
from qcc.symbolic.layout import Digit, Storage, Swizzle, significant
from qcc.symbolic.memory import Memory, Tile
from qcc.symbolic.schedule import OPERANDS
from qcc.symbolic.shapes import static

_CHUNK_BYTES, _LINE_BYTES = 16, 128


class Staged:
    """Its buffer is indexed [slot, row or column, K], or [slot, K, row or column] if the tensor is
    contiguous that way and the product can transpose it as it loads."""

    def __init__(self, lowering: TileLowering, plan: Plan, op: ContractOp, side: int):
        self.lowering, self.plan, self.op, self.side = lowering, plan, op, side
        self.stage, self.value = kernel.kernel_of(op), op.inputs[side]
        self.outer = plan.width(self.stage.bounds[2]) if side else plan.height
        self.is_transposed = False
        if not self._can_copy() and dtype_of(self.value).itemsize > 1:
            self.is_transposed = True
            self.is_transposed = self._can_copy()
        self.is_copied = self._can_copy()
        """Whether it moves asynchronously. Otherwise it goes through registers."""
        self.slot = ZERO

    def _window(self, lookup: dict[SSAValue, Expr]) -> Window:
        outer, k = (D1, D0) if self.is_transposed else (D0, D1)
        loops = ZERO, *((ZERO, outer) if self.side else (outer, ZERO))
        indices = dict(zip(self.stage.block.args, loops, strict=True)) | {self.op.block.args[0]: k}
        whole = Window({**lookup, **indices}, (self.outer, self.plan.depth(self.op)), ())
        extent = whole.exprs(self.stage, "extents")[1 + self.side], *whole.exprs(self.op, "extents")
        order = -1 if self.is_transposed else 1
        return replace(whole, shape=whole.shape[::order], extent=extent[::order])

    def _can_copy(self) -> bool:
        """Whether rows are whole aligned vectors, of which only the ends may be out of bounds."""
        read, step = self.value.owner, _CHUNK_BYTES // dtype_of(self.value).itemsize
        if not isinstance(read, ReadOp) or memory_of(read.source).storage:
            return False
        window = self._window({})
        offset = recombine(memory_of(read.source).offset(window.exprs(read, "at")))
        slopes = (predicate.stride(axis(1)) for predicate in window.exprs(read, "inside"))
        if (read.fill and read.fill.data.bits) or any(slope not in (0, -1) for slope in slopes):
            return False
        return offset.stride(axis(1)) == 1 and (offset - D1).divisor % step == 0

    def allocate(self, slots: int) -> None:
        dtype, shape = dtype_of(self.value), self._window({}).shape
        in_slabs = bool(self.side and self.plan.atoms[self.op].reads_in_place)
        storage = _storage(dtype, slots, shape, in_slabs)
        memory = Memory(dtype, storage.padded, storage, "L1")
        self.buffer = self.lowering.allocate(memory, f"{OPERANDS[self.side]}_block")

    def fill(self, lookup: dict[SSAValue, Expr], phase: Expr) -> None:
        """Starts its copy, or stores it. `lookup` gives the indices of the loops around it."""
        lowering, window = self.lowering, self._window(lookup)
        self.slot = phase % memory_of(self.buffer).shape[0]
        if not self.is_copied:
            (value,) = lowering.compute([self.value], window)
            return lowering.store(lowering.zero_beyond(value, window, 1), self.buffer, self._at)
        (read,) = kernel.reads_of(self.value)
        lowering.builder.make(
            tile.CopyOp,
            [read.source, self.buffer],
            at=[recombine(index) for index in window.exprs(read, "at")],
            to=self._at,
            inside=(*masks.of_extent(window.extent, window.shape), *self._own(read, window))
            or None,
            moved=TileType(Tile(dtype_of(self.buffer), window.shape, "L1")),
        )

    @staticmethod
    def _own(read: ReadOp, window: Window) -> tuple[Expr, ...]:
        return unproven(window.exprs(read, "inside"))

    @property
    def _at(self) -> tuple[Expr, ...]:
        return self.slot, D0, D1

    def load(self, first: Expr, size: int) -> SSAValue:
        """Loads so much of K, as the product takes it."""
        outer, k = (D1, first + D0) if self.side else (D0, first + D1)
        shape, location = ((size, self.outer), "L0B") if self.side else ((self.outer, size), "L0A")
        at = self.slot, *((k, outer) if self.is_transposed else (outer, k))
        type_ = TileType(Tile(dtype_of(self.buffer), shape, location))
        return named(self.lowering.load(self.buffer, at, type_), OPERANDS[self.side])


def _storage(dtype: DType, slots: int, shape: tuple[int, ...], in_slabs: bool) -> Storage:
    """Sends each eight rows of a chunk to different banks. For wgmma, longer rows are cut into
    slabs that are one line wide."""
    (rows, columns), chunk = shape, _CHUNK_BYTES // dtype.itemsize
    ways = min(8, (columns // chunk) & -(columns // chunk))
    swizzle = Swizzle(chunk, (Digit(0, ways, 8 // ways),)) if ways > 1 else None
    line = _LINE_BYTES // dtype.itemsize
    block = significant(Digit(1, line), Digit(0, rows)) if in_slabs and columns > line else ()
    return Storage(static([slots, rows, columns]), block, swizzle)
