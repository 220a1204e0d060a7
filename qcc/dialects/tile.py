"""The `tile` dialect: fixed-shape tiles, loaded from buffers and stored to them.

In a subscript, `d0` and `d1` are an element's row and column within the tile. A subscript that
lacks one of them broadcasts along it.

`valid [rows, columns]` says how much of the tile lies inside its buffer. Each is at least 1, and
may exceed the tile. Outside that part nothing is stored, and what is loaded is unspecified.

`inside [margins]` is the general form: where a margin is negative, nothing is stored, and what is
loaded is the `fill`.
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
from qcc.dialects.fields import Exprs, Flag, Literal, Number, Numbers, Text, TypeField
from qcc.dialects.kernel import LoopsOp, check_lookup, check_subscripts
from qcc.dialects.types import INDEX, BufferType, TileType, dtype_of, memory_of, tile_of
from qcc.symbolic.expr import Expr, at_most
from qcc.symbolic.memory import GLOBAL


@irdl_op_definition
class ParallelOp(LoopsOp):
    """A kernel's independent tasks.

    tile.parallel "kernel0" (%task in 48) workers [m] { ... }

    `workers` is how many CPU threads the work is worth. `threads` is how many GPU threads
    cooperate on one task.
    """

    name = "tile.parallel"
    label = prop_def(Text)
    workers = opt_prop_def(Exprs)
    threads = opt_prop_def(Number)
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect())
    SYNTAX: ClassVar = "label loops workers? threads? body"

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

    tile.guarded { ... }
    """

    name = "tile.guarded"
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect())
    SYNTAX: ClassVar = "body"


class BoundedOp(Op):
    """An op on a tile that may overhang."""

    valid = opt_prop_def(Exprs)

    @property
    def may_be_empty(self) -> bool:
        return isinstance(self, MaskOp | CopyOp)

    @property
    def tile_type(self) -> TileType:
        types = (*self.result_types, *self.operand_types)
        return next(type_ for type_ in types if isinstance(type_, TileType))

    def check(self) -> None:
        expect(not self.valid or len(self.valid.data) == 2, "valid gives rows and columns")


@irdl_op_definition
class LoadOp(BoundedOp):
    """`%a = tile.load %x[6*%i + d0, d1] valid [m - 6*%i, 4] : !tile.tile<6x4xi8, L0A>`"""

    name = "tile.load"
    buffer = operand_def(BufferType)
    variables = var_operand_def()
    at = prop_def(Exprs)
    result = result_def(TileType)
    inside = opt_prop_def(Exprs)
    fill = opt_prop_def(Literal)
    among = opt_prop_def(Exprs)
    varying = opt_prop_def(Numbers)
    """As in `qcc.read`, with a tile of indices, and the axes along which those may differ."""
    streaming = opt_prop_def(Flag)
    """A hint that the data will not be loaded again soon, and so should not displace any in L1."""
    traits = traits_def(MemoryReadEffect())
    SYNTAX: ClassVar = "% at plus? among? varying? valid? inside? fill? streaming? :"

    def check(self) -> None:
        super().check()
        check_lookup(self)
        expect((self.inside is None) == (self.fill is None), "inside and fill go together")
        check_subscripts(self.buffer, self.at)
        expect(dtype_of(self.result) == dtype_of(self.buffer), "wrong element type")


@irdl_op_definition
class StoreOp(BoundedOp):
    """`tile.store %y to %out[%i + d0, 64*%j + d1] valid [1, 1001 - 64*%j]`"""

    name = "tile.store"
    value = operand_def(TileType)
    buffer = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    inside = opt_prop_def(Exprs)
    traits = traits_def(MemoryWriteEffect())
    SYNTAX: ClassVar = "% 'to' % at valid? inside?"

    def check(self) -> None:
        super().check()
        check_subscripts(self.buffer, self.at)
        expect(dtype_of(self.value) == dtype_of(self.buffer), "wrong element type")


@irdl_op_definition
class CopyOp(BoundedOp):
    """Starts to copy a tile from global to local memory, with zeros beyond the valid part, which
    may be empty. It is complete after a `vec.commit` and a `vec.wait`. It moves whole bytes.

    tile.copy %x[128*%i + d0, 64*%k + d1] to %block[%k mod 4, d0, d1] valid [m - 128*%i, 64]
        as !tile.tile<128x64xi8, L1>
    """

    name = "tile.copy"
    source = operand_def(BufferType)
    buffer = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    to = prop_def(Exprs)
    moved = prop_def(TypeField)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())
    SYNTAX: ClassVar = "% at 'to' % to valid? 'as' moved"

    @property
    def tile_type(self) -> TileType:
        return cast(TileType, self.moved.data)

    def check(self) -> None:
        super().check()
        check_subscripts(self.source, self.at)
        check_subscripts(self.buffer, self.to)
        check_copy(self.source, self.buffer)
        expect(tile_of(self.moved.data).dtype == dtype_of(self.source), "wrong element type")


def check_copy(source: SSAValue, buffer: SSAValue) -> None:
    inward = memory_of(source).location == GLOBAL != memory_of(buffer).location
    expect(inward, "a copy goes from global to local memory")
    expect(dtype_of(source) == dtype_of(buffer), "the buffers differ in their element type")


@irdl_op_definition
class MaskOp(BoundedOp):
    """Zeros outside the valid part, which may be empty: `%z = tile.mask %a valid [6, 3] : ...`"""

    name = "tile.mask"
    value = operand_def(TileType)
    variables = var_operand_def(INDEX)
    result = result_def(TileType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% valid? :"

    def check(self) -> None:
        super().check()
        expect(self.value.type == self.result.type, "the result has the operand's type")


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


def overhang(
    valid: tuple[Expr, ...], shape: tuple[int, ...], may_be_empty: bool = False
) -> tuple[Expr, ...] | None:
    """`valid`, with the tile's own size wherever it is provably reached. None if on both axes."""

    def reached(limit: Expr, size: int) -> bool:
        # A positive multiple of the size is at least the size.
        return at_most(size, limit) or (not may_be_empty and limit.divisor % size == 0)

    limits = [Expr.of(s) if reached(v, s) else v for v, s in zip(valid, shape, strict=False)]
    return None if all(v == s for v, s in zip(limits, shape, strict=False)) else tuple(limits)


OPS: list[type[Op]] = [
    ParallelOp, CallOp,
    AllocOp, GuardedOp, LoadOp, StoreOp, CopyOp, MaskOp, PrefetchOp, ContractOp, FoldOp,
    SliceOp,
]  # fmt: skip
