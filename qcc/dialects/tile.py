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

from qcc.dialects.base import Op, expect
from qcc.dialects.fields import Exprs, Flag, Literal, Number, Numbers, Text, TypeField, Variants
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
    """A kernel's independent tasks.

    tile.parallel "kernel0" (%task in 48) workers [m] { ... }

    `workers` is how many CPU threads the work is worth. `threads` is how many GPU threads
    cooperate on one task. `schedule` records the tile with which `chain` swept long rows.
    """

    name = "tile.parallel"
    label = prop_def(Text)
    workers = opt_prop_def(Exprs)
    threads = opt_prop_def(Number)
    schedule = opt_prop_def(Variants)
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect())
    SYNTAX: ClassVar = "label loops schedule? workers? threads? body"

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
    """Runs a routine: the loops of a kernel that several places share. `outline` inlines it.

    tile.call "kernel3_routine" %x, %w, %out
    """

    name = "tile.call"
    buffers = var_operand_def(BufferType)
    routine = prop_def(Text)
    SYNTAX: ClassVar = "routine %*"


@irdl_op_definition
class AllocOp(Op):
    """`%sums = tile.alloc : !tile.buffer<i32[6, 64], L0C>`. Its content starts unspecified,
    in each iteration of a loop around it."""

    name = "tile.alloc"
    result = result_def(BufferType)
    traits = traits_def(MemoryAllocEffect())
    SYNTAX: ClassVar = ":"

    def check(self) -> None:
        memory, local = memory_of(self.result), enclosing_kernel(self) is not None
        expect(local or isinstance(self.parent_op(), FuncOp), "it belongs directly in the function")
        expect(local == (memory.location != GLOBAL), "a task's buffers, and only they, are local")


@irdl_op_definition
class GuardedOp(Op):
    """Marks code that `split-edges` gives a second version, for tiles that do not overhang.

    tile.guarded nonempty { ... }

    `nonempty` promises that the first element of each tile passes its mask.
    """

    name = "tile.guarded"
    body = region_def("single_block")
    nonempty = opt_prop_def(Flag)
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect())
    SYNTAX: ClassVar = "nonempty? body"


class MaskedOp(Op):
    """An op on a tile that may have a mask."""

    inside = opt_prop_def(Exprs)

    @property
    def tile_type(self) -> TileType:
        types = (*self.result_types, *self.operand_types)
        return next(type_ for type_ in types if isinstance(type_, TileType))


@irdl_op_definition
class LoadOp(MaskedOp):
    """`%a = tile.load %x[6*%i + d0, d1] inside [m - 6*%i - d0 - 1] : !tile.tile<6x4xi8, L0A>`"""

    name = "tile.load"
    buffer = operand_def(BufferType)
    variables = var_operand_def()
    at = prop_def(Exprs)
    result = result_def(TileType)
    fill = opt_prop_def(Literal)
    among = opt_prop_def(Exprs)
    varying = opt_prop_def(Numbers)
    """As in `qcc.read`, with a tile of indices, and the axes along which those may differ."""
    streaming = opt_prop_def(Flag)
    """A hint that the data will not be loaded again soon, and so should not displace any in L1."""
    traits = traits_def(MemoryReadEffect())
    SYNTAX: ClassVar = "% at plus? among? varying? inside? fill? streaming? :"

    def check(self) -> None:
        check_lookup(self)
        expect(self.inside or not self.fill, "a fill goes with a mask")
        check_subscripts(self.buffer, self.at)
        expect(dtype_of(self.result) == dtype_of(self.buffer), "wrong element type")


@irdl_op_definition
class StoreOp(MaskedOp):
    """`tile.store %y to %out[%i + d0, 64*%j + d1] inside [1000 - 64*%j - d1]`"""

    name = "tile.store"
    value = operand_def(TileType)
    buffer = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    traits = traits_def(MemoryWriteEffect())
    SYNTAX: ClassVar = "% 'to' % at inside?"

    def check(self) -> None:
        check_subscripts(self.buffer, self.at)
        expect(dtype_of(self.value) == dtype_of(self.buffer), "wrong element type")


@irdl_op_definition
class CopyOp(MaskedOp):
    """Starts to copy a tile from global to local memory, with zeros where it is masked.
    It is complete after a `vec.commit` and a `vec.wait`. It moves whole bytes.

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
    """Asks for some bytes in a level of cache. They need not exist.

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
    """Asks the stage that follows to prefetch some elements while it runs. They need not exist.

    tile.prefetch_ahead %x[512*%slice + 512] count 512 level 2

    With `rows [count, pitch]`, there are several such runs of elements, a pitch apart.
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

    `d0` and `d1` stand for the two loops. Zeros follow the end of K, up to a whole atom. The buffer
    will be loaded for that atom, `step` rows or columns at a time. With `phase [%kb]` it is a ring,
    whose slot is the phase modulo the count of slots, and the copy may be asynchronous.
    `lookahead` allows a prefetch of the columns that follow.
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
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())
    SYNTAX: ClassVar = (
        "operand 'to' % loops inside? phase? 'atom' atom 'step' step interleave? lookahead? body"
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
        expect(self.step.data > 0 and memory.shape[-2].at({}) % self.step.data == 0, "a bad step")
        expect(not self.interleave or self.interleave.data > 0, "interleave is a count")
        expect(not masks.limits(self.exprs("inside"))[1], "its mask is a limit for each loop")


@irdl_op_definition
class ContractOp(Op):
    """`%sum = tile.contract %a, %w, %acc atom "vpdpbusd.512" : !tile.tile<6x64xi32, L0C>`

    `warps [2, 4]` and `interleave 4` are the schedule's, for `assign-layouts`.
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
    SYNTAX: ClassVar = "%* 'atom' atom warps? interleave? :"

    def check(self) -> None:
        counts = (*self.fields().get("warps", (1, 1)), self.fields().get("interleave", 1))
        expect(len(counts) == 3 and min(counts) > 0, "warps are two counts, and interleave one")
        (m, k), (depth, n) = tile_of(self.lhs).shape, tile_of(self.rhs).shape
        fits = k == depth and tile_of(self.acc).shape == (m, n)
        expect(fits, f"{m}x{k} by {depth}x{n} cannot be added to {self.acc.type}")
        expect(self.acc.type == self.result.type, "the result has the accumulator's type")


@irdl_op_definition
class FoldOp(Op):
    """Completes the sums of an atom that leaves a part of each in every lane.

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
class SliceOp(Op):
    """Some neighbouring columns: `%upper = tile.slice %a from 8 : !tile.tile<1x8xf32, UB>`"""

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
    SliceOp, PrefetchAheadOp, StageOp, IotaOp,
]  # fmt: skip
