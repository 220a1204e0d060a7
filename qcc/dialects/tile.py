"""The `tile` dialect: fixed-shape tiles, loaded from buffers and stored to them.

In a subscript, `d0` and `d1` are an element's row and column within the tile. A subscript that
lacks one of them broadcasts along it.

`inside [m - 6*%i - d0 - 1]` is a mask: where one of its predicates is negative, nothing is stored,
and what is loaded is the `fill`. A load with no `fill` gives unspecified values there, and its
first element must pass.
"""

from typing import ClassVar, cast

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import (
    MemoryAllocEffect,
    MemoryReadEffect,
    MemoryWriteEffect,
    NoTerminator,
    Pure,
    RecursiveMemoryEffect,
)

from qcc.dialects import plan
from qcc.dialects.base import Op, expect
from qcc.dialects.fields import Exprs, Flag, Literal, Number, Numbers, Text, TypeField, Variants
from qcc.dialects.graph import check_reduction
from qcc.dialects.kernel import (
    LoopsOp,
    MapOp,
    ReadOp,
    ScalarBodyOp,
    YieldOp,
    check_lookup,
    check_subscripts,
)
from qcc.dialects.types import INDEX, BufferType, TileType, dtype_of, memory_of, tile_of
from qcc.symbolic import masks
from qcc.symbolic.dtypes import I64
from qcc.symbolic.memory import GLOBAL
from qcc.symbolic.schedule import OPERANDS


@irdl_op_definition
class ParallelOp(LoopsOp):
    """Runs a kernel's body once for each of its tasks, which are independent.

    tile.parallel "kernel0" (%task in 48) workers [m] { ... }

    `workers` is the largest number of CPU threads that is worth using. `threads` is the number of
    GPU threads that cooperate on one task. `schedule` records the blocks of attention, or the
    subtile into which `chain` split long rows. The stages of a `pinned` task have options from the
    user, and are tiled one by one as those say. Those of a task `in_registers` were made for
    tiles that only registers can hold.
    """

    name = "tile.parallel"
    label = prop_def(Text)
    workers = opt_prop_def(Exprs)
    threads = opt_prop_def(Number)
    schedule = opt_prop_def(Variants)
    pinned = opt_prop_def(Flag)
    in_registers = opt_prop_def(Flag)
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect())
    SYNTAX: ClassVar = "label loops schedule? workers? threads? pinned? in_registers? body"

    @property
    def thread_count(self) -> int:
        return self.threads.data if self.threads else 1

    def check(self) -> None:
        expect(len(self.block.args) == 1, "tile.parallel has one loop")
        expect(not self.workers or len(self.workers.data) == 1, "workers is one expression")
        expect(1 <= self.thread_count <= 1024, "a task has from 1 to 1024 threads")
        expect(enclosing_kernel(self) is None, "tile.parallel cannot be nested")


@irdl_op_definition
class CallOp(Op):
    """Calls a routine, which is a function that holds the loops of several equal kernels.
    `outline` inlines the call.

    tile.call "kernel3_routine" %x, %w, %out
    """

    name = "tile.call"
    buffers = var_operand_def(BufferType)
    routine = prop_def(Text)
    SYNTAX: ClassVar = "routine %*"


@irdl_op_definition
class AllocOp(Op):
    """Allocates a buffer. Its contents start unspecified, in each iteration of a loop around it.

    %acc = tile.alloc : !tile.buffer<i32[6, 64], L0C>

    A `zeroed` one holds the counters of `vec.arrive`, which start as zeros and end so.
    """

    name = "tile.alloc"
    zeroed = opt_prop_def(Flag)
    result = result_def(BufferType)
    traits = traits_def(MemoryAllocEffect())
    SYNTAX: ClassVar = "zeroed? :"

    def check(self) -> None:
        memory, local = memory_of(self.result), enclosing_kernel(self) is not None
        is_between_kernels = isinstance(self.parent_op(), FuncOp | plan.Nest)
        expect(local or is_between_kernels, "it belongs directly in the function")
        expect(local == (memory.location != GLOBAL), "a task's buffers, and only they, are local")
        expect(not (local and self.zeroed), "only a global buffer is zeroed")


@irdl_op_definition
class GuardedOp(Op):
    """Marks code of which `split-edges` makes a second, unmasked version for interior tiles.

    tile.guarded nonempty { ... }

    `nonempty` promises that the first element of each tile passes its mask.
    """

    name = "tile.guarded"
    body = region_def("single_block")
    nonempty = opt_prop_def(Flag)
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect())
    SYNTAX: ClassVar = "nonempty? body"


class MaskedOp(Op):
    """The base class of the ops that work on one tile and may have a mask."""

    inside = opt_prop_def(Exprs)

    @property
    def tile_type(self) -> TileType:
        types = (*self.result_types, *self.operand_types)
        return next(type_ for type_ in types if isinstance(type_, TileType))


@irdl_op_definition
class LoadOp(MaskedOp):
    """Loads a tile from a buffer.

    %a = tile.load %x[6*%i + d0, d1] inside [m - 6*%i - d0 - 1] : !tile.tile<6x4xi8, L0A>
    """

    name = "tile.load"
    buffer = operand_def(BufferType)
    variables = var_operand_def()
    at = prop_def(Exprs)
    result = result_def(TileType)
    fill = opt_prop_def(Literal)
    among = opt_prop_def(Exprs)
    varying = opt_prop_def(Numbers)
    """`among` makes the load a gather, as in `qcc.read`, from a tile of indices. `varying` lists
    the axes along which those indices may differ."""
    streaming = opt_prop_def(Flag)
    """`streaming` hints that the data will not be reused soon, so it should evict nothing in L1."""
    traits = traits_def(MemoryReadEffect())
    SYNTAX: ClassVar = "% at plus? among? varying? inside? fill? streaming? :"

    def check(self) -> None:
        check_lookup(self)
        expect(self.inside or not self.fill, "a fill goes with a mask")
        check_subscripts(self.buffer, self.at)
        expect(dtype_of(self.result) == dtype_of(self.buffer), "wrong element type")


@irdl_op_definition
class StoreOp(MaskedOp):
    """Stores a tile to a buffer.

    tile.store %y to %out[%i + d0, 64*%j + d1] inside [1000 - 64*%j - d1]
    """

    name = "tile.store"
    value = operand_def(TileType)
    buffer = operand_def(BufferType)
    variables = var_operand_def()
    at = prop_def(Exprs)
    among = opt_prop_def(Exprs)
    varying = opt_prop_def(Numbers)
    """`among` and `varying` make the store a scatter, as they make a load a gather."""
    traits = traits_def(MemoryWriteEffect())
    SYNTAX: ClassVar = "% 'to' % at plus? among? varying? inside?"

    def check(self) -> None:
        check_lookup(self)
        check_subscripts(self.buffer, self.at)
        expect(dtype_of(self.value) == dtype_of(self.buffer), "wrong element type")


@irdl_op_definition
class CopyOp(MaskedOp):
    """Starts an asynchronous copy of a tile from global to local memory. The copy moves whole
    bytes, writes zeros where it is masked, and is complete after a `vec.commit` and a `vec.wait`.
    Where a row's elements are packed or permuted, the last subscript counts its bytes.

    tile.copy %x[128*%i + d0, 64*%k + d1] to %block[%k mod 4, d0, d1]
        inside [m - 128*%i - d0 - 1] as !tile.tile<128x64xi8, L1>
    """

    name = "tile.copy"
    source = operand_def(BufferType)
    buffer = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    to = prop_def(Exprs)
    moved = prop_def(TypeField)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())
    SYNTAX: ClassVar = "% at 'to' % to inside? 'as' moved"

    @property
    def tile_type(self) -> TileType:
        return cast(TileType, self.moved.data)

    def check(self) -> None:
        check_subscripts(self.source, self.at)
        check_subscripts(self.buffer, self.to)
        check_copy(self.source, self.buffer)
        expect(tile_of(self.moved.data).dtype == dtype_of(self.source), "wrong element type")


def check_copy(source: SSAValue, buffer: SSAValue) -> None:
    inward = memory_of(source).location == GLOBAL != memory_of(buffer).location
    expect(inward, "a copy goes from global to local memory")
    expect(dtype_of(source) == dtype_of(buffer), "the buffers differ in their element type")


@irdl_op_definition
class MaskOp(MaskedOp):
    """Zeroes the masked elements: `%z = tile.mask %a inside [2 - d1] : !tile.tile<6x4xi8, L0A>`"""

    name = "tile.mask"
    value = operand_def(TileType)
    variables = var_operand_def(INDEX)
    result = result_def(TileType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% inside? :"

    def check(self) -> None:
        expect(self.value.type == self.result.type, "the result has the operand's type")


@irdl_op_definition
class IotaOp(MaskedOp):
    """An expression at each element: `%j = tile.iota [16*%t + d1] : !tile.tile<1x16xi64, UB>`"""

    name = "tile.iota"
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    result = result_def(TileType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "at :"

    def check(self) -> None:
        expect(len(self.at.data) == 1 and not self.inside, "it takes one expression")
        expect(dtype_of(self.result) == I64, "it gives i64")


@irdl_op_definition
class PrefetchOp(Op):
    """Prefetches a range of bytes into a level of cache. The range may be out of bounds.

    tile.prefetch %w[0, 64*%j, 4*%k + 32] bytes 256 level 1
    """

    name = "tile.prefetch"
    buffer = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    bytes = prop_def(Number)
    level = prop_def(Number)
    SYNTAX: ClassVar = "% at 'bytes' bytes 'level' level"

    def check(self) -> None:
        check_subscripts(self.buffer, self.at)
        expect(1 <= self.bytes.data <= 2**16, "a prefetch covers from 1 to 65536 bytes")


@irdl_op_definition
class PrefetchAheadOp(Op):
    """Asks the next stage to prefetch a range of elements, which may be out of bounds.

    tile.prefetch_ahead %x[512*%slice + 512] count 512 level 2

    With `rows [count, pitch]`, the op covers `count` such ranges, `pitch` elements apart.
    """

    name = "tile.prefetch_ahead"
    buffer = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    count = prop_def(Number)
    rows = opt_prop_def(Exprs)
    level = prop_def(Number)
    SYNTAX: ClassVar = "% at 'count' count rows? 'level' level"

    def check(self) -> None:
        expect(len(self.at.data) == 1 and self.count.data > 0, "it takes a position and a count")
        expect(not self.rows or len(self.rows.data) == 2, "rows are a count and a pitch")
        expect(1 <= self.level.data <= 3, "a cache's level is 1, 2 or 3")
        expect(isinstance(self.next_op, PrefetchAheadOp | MapOp), "a stage must follow it")


@irdl_op_definition
class StageOp(ScalarBodyOp):
    """Fills a local buffer, indexed [row or column, K], with a block of a contraction's operand.

    tile.stage "rhs" to %block (%n in 64, %k in 256) inside [999 - 64*%j - d0] atom "sdot" step 64 {
      %w = qcc.read %weights[256*%kb + %k, 64*%j + %n] : i8
      qcc.yield %w
    }

    In the mask, `d0` and `d1` stand for the two loops. K is padded with zeros to a whole atom. The
    contraction loads the buffer for that atom, `step` rows or columns at a time. With `phase [%kb]`
    the buffer is a ring, whose slot is the phase modulo the number of slots, and the copy may be
    asynchronous. `lookahead` allows a prefetch of the columns that follow. A buffer of `scales`
    is indexed [group, column] instead.
    """

    name = "tile.stage"
    buffer = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    operand = prop_def(Text)
    inside = opt_prop_def(Exprs)
    phase = opt_prop_def(Exprs)
    atom = prop_def(Text)
    step = prop_def(Number)
    interleave = opt_prop_def(Number)
    lookahead = opt_prop_def(Flag)
    scales = opt_prop_def(Flag)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())
    SYNTAX: ClassVar = (
        "operand 'to' % loops inside? phase? 'atom' atom 'step' step interleave? lookahead? "
        "scales? body"
    )

    @property
    def side(self) -> int:
        return OPERANDS.index(self.operand.data)

    @property
    def value(self) -> SSAValue:
        return cast(Operation, self.block.last_op).operands[0]

    def check(self) -> None:
        memory, last = memory_of(self.buffer), self.block.last_op
        expect(self.operand.data in OPERANDS, 'it stages "lhs" or "rhs"')
        self.check_scalar_body((ReadOp, YieldOp))
        yields = isinstance(last, YieldOp) and len(last.operands) == 1
        expect(yields and dtype_of(self.value) == memory.dtype, "it yields one element")
        rank = 2 + len(self.phase.data if self.phase else ())
        static = all(size.constant for size in memory.shape) and memory.location != GLOBAL
        expect(len(self.block.args) == 2 and len(memory.shape) == rank <= 3, "it has two loops")
        expect(static and isinstance(self.buffer.owner, AllocOp), "it fills a static local buffer")
        even = self.step.data > 0 and memory.shape[-2].at({}) % self.step.data == 0
        expect(even, "step must divide the buffer's rows")
        expect(not self.interleave or self.interleave.data > 0, "interleave is a count")
        expect(not masks.limits(self.exprs("inside"))[1], "its mask is a limit for each loop")


@irdl_op_definition
class ContractOp(Op):
    """Multiplies an MxK operand by a KxN operand, and adds the product to an accumulator.

    %sum = tile.contract %a, %w, %acc atom "vpdpbusd.512" : !tile.tile<6x64xi32, L0C>

    `warps [2, 4]` and `interleave 4` carry the schedule's choices to `assign-layouts`. A `deferred`
    one reads both operands where they are in local memory, and completes at a `vec.await`.
    """

    name = "tile.contract"
    lhs = operand_def(TileType)
    rhs = operand_def(TileType)
    acc = operand_def(TileType)
    atom = prop_def(Text)
    result = result_def(TileType)
    traits = traits_def(Pure())
    warps = opt_prop_def(Numbers)
    interleave = opt_prop_def(Number)
    deferred = opt_prop_def(Flag)
    SYNTAX: ClassVar = "%* 'atom' atom warps? interleave? deferred? :"

    def check(self) -> None:
        counts = (*self.fields().get("warps", (1, 1)), self.fields().get("interleave", 1))
        expect(len(counts) == 3 and min(counts) > 0, "warps are two counts, and interleave one")
        (m, k), (rhs_k, n) = tile_of(self.lhs).shape, tile_of(self.rhs).shape
        fits = k == rhs_k and tile_of(self.acc).shape == (m, n)
        expect(fits, f"{m}x{k} by {rhs_k}x{n} cannot be added to {self.acc.type}")
        expect(self.acc.type == self.result.type, "the result has the accumulator's type")


@irdl_op_definition
class FoldOp(Op):
    """Reduces an accumulator across lanes, for an atom that leaves a partial sum in each lane.

    %sum = tile.fold %parts : !tile.tile<4x4xi32, L0C>
    """

    name = "tile.fold"
    parts = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% :"

    def check(self) -> None:
        old, new = tile_of(self.parts), tile_of(self.result)
        expect((old.dtype, old.shape) == (new.dtype, new.shape), "only the layout may change")


@irdl_op_definition
class AcrossOp(Op):
    """Cuts each row into groups, and gives every element the reduction of its group.

    %top = tile.across "max" %a size 32 : !tile.tile<4x64xf32, UB>

    With `prefix` it is a scan. With `in_warps`, each warp reduces only the elements that it holds.
    """

    name = "tile.across"
    value = operand_def(TileType)
    kind = prop_def(Text)
    size = prop_def(Number)
    prefix = opt_prop_def(Flag)
    in_warps = opt_prop_def(Flag)
    result = result_def(TileType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "kind % 'size' size prefix? in_warps? :"

    def check(self) -> None:
        expect(self.value.type == self.result.type, "the result has the operand's type")
        check_reduction(self.kind.data, dtype_of(self.result))
        given, size = tile_of(self.value), self.size.data
        expect(size > 0 and given.shape[1] % size == 0, "a row holds whole groups")
        expect(given.layout or not self.in_warps, "in_warps needs a layout")


@irdl_op_definition
class RowsOp(Op):
    """Changes the width of a tile whose rows each hold one value, from or to a single column.

    %wide = tile.rows %top : !tile.tile<64x128xf32, L0C>
    """

    name = "tile.rows"
    value = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% :"

    def check(self) -> None:
        old, new = tile_of(self.value), tile_of(self.result)
        expect((old.dtype, old.shape[0]) == (new.dtype, new.shape[0]), "only the columns change")
        expect(1 in (old.shape[1], new.shape[1]), "its operand or its result is one column")


@irdl_op_definition
class SliceOp(Op):
    """Extracts a subtile of adjacent columns. Its layout may differ, within each thread.

    %upper = tile.slice %a from 8 : !tile.tile<1x8xf32, UB>
    """

    name = "tile.slice"
    value = operand_def(TileType)
    start = prop_def(Number)
    result = result_def(TileType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% 'from' start :"

    def check(self) -> None:
        old, new = tile_of(self.value), tile_of(self.result)
        expect((old.dtype, old.shape[0]) == (new.dtype, new.shape[0]), "only the columns change")
        expect(0 <= self.start.data <= old.shape[1] - new.shape[1], "the columns are not all there")


def enclosing_kernel(op: Operation) -> ParallelOp | None:
    parent = op.parent_op()
    while parent is not None and not isinstance(parent, ParallelOp):
        parent = parent.parent_op()
    return cast(ParallelOp | None, parent)


OPS: list[type[Op]] = [
    ParallelOp, CallOp,
    AllocOp, GuardedOp, LoadOp, StoreOp, CopyOp, MaskOp, PrefetchOp, ContractOp, FoldOp,
    AcrossOp, RowsOp, SliceOp, PrefetchAheadOp, StageOp, IotaOp,
]  # fmt: skip
