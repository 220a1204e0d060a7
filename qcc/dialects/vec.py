"""The `vec` dialect: the work of one thread, on vectors. It is all that the back ends see.

A subscript here is one position in a buffer, counted in elements. `first [n]` limits an access to
its first n elements, where n may be any integer. The other lanes of a load are unspecified.
"""

from typing import ClassVar

from xdsl.dialects import scf
from xdsl.dialects.builtin import VectorType, i1
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import HasParent, MemoryAllocEffect, MemoryReadEffect, MemoryWriteEffect, Pure

from qcc.dialects.base import Op, expect
from qcc.dialects.fields import Exprs, Flag, Number, Numbers, Text
from qcc.dialects.kernel import check_lookup
from qcc.dialects.loaded_index import LoadIndexOp
from qcc.dialects.pointwise import PointwiseOp
from qcc.dialects.tile import ParallelOp, check_copy
from qcc.dialects.types import INDEX, BufferType, TileType, dtype_of, is_vector, lanes_of, memory_of
from qcc.support.arrays import ALIGNMENT
from qcc.symbolic.dtypes import BOOL, I8, I16, I32, I64
from qcc.symbolic.expr import at_most
from qcc.symbolic.layout import Swizzle
from qcc.symbolic.memory import GLOBAL


def check_mbarriers(buffer: SSAValue) -> None:
    memory = memory_of(buffer)
    fits = memory.location != GLOBAL and memory.dtype == I64 and memory.elements.constant
    expect(fits, "mbarriers are a static local buffer of i64")


def check_fill(op: Op) -> None:
    """Checks a copy that fills a slot of a ring buffer."""
    (source, buffer, mbarriers), slots = op.values, op.exprs("to")
    check_copy(source, buffer)
    check_mbarriers(mbarriers)
    ring = memory_of(buffer)
    expect(ring.shape and ring.elements.constant, "a ring buffer is static, and has slots")
    within = len(slots) == 1 and at_most(0, slots[0]) and at_most(slots[0] + 1, ring.shape[0])
    expect(within, f"the slot may be outside a ring buffer of {ring.shape[0]}")


def _single(*fields: Exprs | None) -> None:
    expect(all(f is None or len(f.data) == 1 for f in fields), "expected one expression in [ ]")


@irdl_op_definition
class IndexOp(Op):
    """Makes an index value from an expression, as a bound for `scf.for`.

    %n = vec.index [(m + 5) floordiv 6] : index
    """

    name = "vec.index"
    variables = var_operand_def(INDEX)
    value = prop_def(Exprs)
    result = result_def(INDEX)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "value :"

    def check(self) -> None:
        _single(self.value)


@irdl_op_definition
class LetOp(Op):
    """Names an expression that is never negative. Passes look through a `vec.index` but not
    through this op, which keeps subscripts short.

    %row = vec.let [%task floordiv 48] : index
    """

    name = "vec.let"
    variables = var_operand_def(INDEX)
    named = prop_def(Exprs)
    result = result_def(INDEX)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "named :"

    def check(self) -> None:
        _single(self.named)


@irdl_op_definition
class TestOp(Op):
    """Tests that every predicate is >= 0, as a condition for `scf.if`.

    %full = vec.test [m - 6*%i - 6] : i1
    """

    name = "vec.test"
    variables = var_operand_def(INDEX)
    predicates = prop_def(Exprs)
    result = result_def(i1)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "predicates :"


@irdl_op_definition
class AnyOp(Op):
    """Tests whether any boolean that this thread holds is true, as a condition for `scf.if`.

    %rare = vec.any %large, %larger : i1

    Its operands are tiles until `vectorize`. Threads may differ in it, so the branch only computes:
    it has no access to memory. It must give the same values wherever the operands are false.
    """

    name = "vec.any"
    inputs = var_operand_def()
    result = result_def(i1)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* :"

    def check(self) -> None:
        masks = (isinstance(v.type, TileType) or is_vector(v) for v in self.inputs)
        booleans = all(masks) and all(dtype_of(value) == BOOL for value in self.inputs)
        expect(self.inputs and booleans, "it takes tiles or vectors of i1")
        branches = (use.operation for use in self.result.uses)
        inside = (op for branch in branches for op in branch.walk() if op is not branch)
        computes = all(isinstance(op, PointwiseOp | scf.YieldOp) for op in inside)
        expect(computes, "its branch holds only pointwise ops")


@irdl_op_definition
class ThreadOp(Op):
    """Gives this thread's number within its task: `%thread = vec.thread of 128 : index`"""

    name = "vec.thread"
    count = prop_def(Number)
    result = result_def(INDEX)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "'of' count :"


@irdl_op_definition
class PlaceOp(Op):
    """Places a buffer at an offset in bytes. A global buffer lies in the arena, and a local one in
    its task's scratch.

    %acc = vec.place [1024] : !tile.buffer<i32[6, 64], L0C>
    """

    name = "vec.place"
    offset = prop_def(Exprs)
    result = result_def(BufferType)
    traits = traits_def(MemoryAllocEffect(), HasParent(FuncOp, ParallelOp))
    SYNTAX: ClassVar = "offset :"

    @property
    def local(self) -> bool:
        return memory_of(self.result).location != GLOBAL

    def check(self) -> None:
        _single(self.offset)
        offset = self.offset.data[0]
        expect(offset.divisor % ALIGNMENT == 0, f"an offset is a multiple of {ALIGNMENT}")


@irdl_op_definition
class LoadOp(Op):
    """Loads consecutive elements of a buffer.

    %v = vec.load %bias[64*%j + 16] first [985 - 64*%j] : vector<16xf32>
    """

    name = "vec.load"
    buffer = operand_def(BufferType)
    variables = var_operand_def()
    among = opt_prop_def(Exprs)
    """`among` makes the load a gather, as in `qcc.read`. The index is a vector's first lane."""
    at = prop_def(Exprs)
    first = opt_prop_def(Exprs)
    skip = opt_prop_def(Exprs)
    """So many leading lanes are not read either, and are unspecified."""
    streaming = opt_prop_def(Flag)
    """`streaming` is the hint of `tile.load`. Only loads of matrix registers can follow it."""
    result = result_def(VectorType)
    traits = traits_def(MemoryReadEffect())
    SYNTAX: ClassVar = "% at plus? among? first? skip? streaming? :"

    def check(self) -> None:
        check_lookup(self)
        _single(self.at, self.first, self.skip)
        expect(dtype_of(self.result) == dtype_of(self.buffer), "wrong element type")


@irdl_op_definition
class StoreOp(Op):
    """Stores a vector to consecutive elements of a buffer.

    vec.store %y to %out[1001*%i + 64*%j] first [1001 - 64*%j]
    """

    name = "vec.store"
    value = operand_def(VectorType)
    buffer = operand_def(BufferType)
    variables = var_operand_def()
    among = opt_prop_def(Exprs)
    """`among` makes the store a scatter, as it makes a load a gather."""
    at = prop_def(Exprs)
    first = opt_prop_def(Exprs)
    traits = traits_def(MemoryWriteEffect())
    SYNTAX: ClassVar = "% 'to' % at plus? among? first?"

    def check(self) -> None:
        check_lookup(self)
        _single(self.at, self.first)
        expect(dtype_of(self.value) == dtype_of(self.buffer), "wrong element type")


@irdl_op_definition
class LoadMatricesOp(Op):
    """Loads 1, 2 or 4 matrices from local memory across a warp, as PTX's `ldmatrix` does. Each
    matrix has 8 rows of 16 bytes.

    Lane 8 n + r names row r of matrix n. Lane 4 r + w receives word w of row r of each matrix. If
    they are `transposed`, it receives 16-bit element r of rows 2 w and 2 w + 1.

    %a = vec.load_matrices %block[128*(%thread mod 16) + ...] : vector<16xi8>
    """

    name = "vec.load_matrices"
    buffer = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    transposed = opt_prop_def(Flag)
    result = result_def(VectorType)
    traits = traits_def(MemoryReadEffect())
    SYNTAX: ClassVar = "% at transposed? :"

    def check(self) -> None:
        _single(self.at)
        dtype = dtype_of(self.result)
        expect(dtype == dtype_of(self.buffer) and dtype.itemsize <= 2, "wrong element type")
        expect(not self.transposed or dtype.itemsize == 2, "only 16-bit elements are transposed")
        expect(lanes_of(self.result) * dtype.itemsize in (4, 8, 16), "a lane gets 1, 2 or 4 words")
        expect(memory_of(self.buffer).location != GLOBAL, "the buffer must be local")


@irdl_op_definition
class CopyOp(Op):
    """Starts an asynchronous copy of 4, 8 or 16 bytes, as PTX's `cp.async` does. Elements beyond
    `first` are not read, and become zeros. A thread for which a predicate of `when` is negative
    copies nothing.

    vec.copy %x[768*%row + 16*%chunk] to %block[16*%thread] count 16 first [16*m - 16*%row]
    """

    name = "vec.copy"
    source = operand_def(BufferType)
    buffer = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    to = prop_def(Exprs)
    count = prop_def(Number)
    first = opt_prop_def(Exprs)
    when = opt_prop_def(Exprs)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())
    SYNTAX: ClassVar = "% at 'to' % to 'count' count first? when?"

    def check(self) -> None:
        _single(self.at, self.to, self.first)
        check_copy(self.source, self.buffer)
        size = self.count.data * dtype_of(self.source).itemsize
        expect(size in (4, 8, 16), f"a copy moves 4, 8 or 16 bytes, not {size}")


@irdl_op_definition
class DescribeOp(Op):
    """Makes a matrix descriptor, for an atom that reads its operand from local memory. The
    subscripts are those of the operand's first element. K is the last axis, or the one before it in
    a `transposed` right operand.

    %w = vec.describe %ring[%k mod 4, 0, 0] : vector<1xi64>
    """

    name = "vec.describe"
    buffer = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    transposed = opt_prop_def(Flag)
    result = result_def(VectorType)
    traits = traits_def(MemoryReadEffect())
    SYNTAX: ClassVar = "% at transposed? :"

    def check(self) -> None:
        memory = memory_of(self.buffer)
        whole = len(self.at.data) == len(memory.shape) and memory.location != GLOBAL
        swizzled = memory.storage and memory.storage.swizzle == Swizzle.of_lines(memory.dtype)
        expect(whole and swizzled, "it takes a corner of a local buffer of swizzled lines")
        expect(not self.transposed or memory.dtype.itemsize == 2, "only 16 bits are transposed")


@irdl_op_definition
class MbarrierInitOp(Op):
    """Initializes each element of a local buffer as an mbarrier, and waits for all threads.
    `counts` says how many copies or warps complete each one's phase, if that is not 1.

    vec.mbarrier_init %mbarriers counts [2, 2, 8, 8]
    """

    name = "vec.mbarrier_init"
    mbarriers = operand_def(BufferType)
    counts = opt_prop_def(Numbers)
    SYNTAX: ClassVar = "% counts?"

    @property
    def arrivals(self) -> tuple[int, ...]:
        return self.counts.data if self.counts else (1,) * memory_of(self.mbarriers).elements.at({})

    def check(self) -> None:
        check_mbarriers(self.mbarriers)
        each = memory_of(self.mbarriers).elements == len(self.arrivals)
        expect(each and all(0 < n <= 1024 for n in self.arrivals), "each has a count, up to 1024")


@irdl_op_definition
class BulkCopyOp(Op):
    """Starts a bulk copy into a slot of a ring buffer. One thread issues the copy, and tells the
    slot's mbarrier how many bytes to expect.

    vec.bulk_copy %w[32768*%k] to %ring[%k mod 4] expect_tx %mbarriers
    """

    name = "vec.bulk_copy"
    source = operand_def(BufferType)
    buffer = operand_def(BufferType)
    mbarriers = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    to = prop_def(Exprs)
    SYNTAX: ClassVar = "% at 'to' % to 'expect_tx' %"

    @property
    def count(self) -> int:
        ring = memory_of(self.buffer)
        return (ring.elements // ring.shape[0]).at({})

    def check(self) -> None:
        _single(self.at, self.to)
        check_fill(self)


@irdl_op_definition
class MbarrierWaitOp(Op):
    """Waits until an mbarrier has completed a phase, which happens when its copies or warps
    arrive. Phase -1 is complete from the start.

    vec.mbarrier_wait %mbarriers[%k mod 4] phase [%k floordiv 4]
    """

    name = "vec.mbarrier_wait"
    mbarriers = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    phase = prop_def(Exprs)
    SYNTAX: ClassVar = "% at 'phase' phase"

    def check(self) -> None:
        _single(self.at, self.phase)
        check_mbarriers(self.mbarriers)


@irdl_op_definition
class CommitOp(Op):
    """Commits the copies that this thread has started, if any, as one group: `vec.commit`"""

    name = "vec.commit"


@irdl_op_definition
class WaitOp(Op):
    """Waits for all but the latest groups of this thread's copies: `vec.wait pending 2`"""

    name = "vec.wait"
    pending = prop_def(Number)
    SYNTAX: ClassVar = "'pending' pending"

    def check(self) -> None:
        expect(0 <= self.pending.data <= 64, "from 0 to 64 groups may be pending")


@irdl_op_definition
class BarrierOp(Op):
    """Waits for all threads of the task, and makes their writes visible: `vec.barrier`"""

    name = "vec.barrier"


@irdl_op_definition
class ArriveOp(Op):
    """Counts this task among so many that share a counter. It gives 1 to the last of them, which
    then sees what they all stored before it, and 0 to the others. The counter ends at zero again.

    %is_last = vec.arrive %counters[%tile] tasks [8] : index
    """

    name = "vec.arrive"
    counters = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    tasks = prop_def(Exprs)
    result = result_def(INDEX)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())
    SYNTAX: ClassVar = "% at 'tasks' tasks :"

    def check(self) -> None:
        _single(self.at, self.tasks)
        memory = memory_of(self.counters)
        expect((memory.dtype, memory.location) == (I32, GLOBAL), "counters are global, and i32")


@irdl_op_definition
class AwaitLaunchOp(Op):
    """Waits for the launch before this one, and lets the next start: `vec.await_launch`"""

    name = "vec.await_launch"


@irdl_op_definition
class PrefetchOp(Op):
    """Prefetches one cache line, which may be out of bounds.

    vec.prefetch %w[256*%k + 2048] level 1
    """

    name = "vec.prefetch"
    buffer = operand_def(BufferType)
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    level = prop_def(Number)
    SYNTAX: ClassVar = "% at 'level' level"

    def check(self) -> None:
        _single(self.at)
        expect(1 <= self.level.data <= 3, "a cache's level is 1, 2 or 3")


@irdl_op_definition
class IotaOp(Op):
    """An expression for each lane: `%j = vec.iota [2*%t, 2*%t + 1] : vector<2xi64>`"""

    name = "vec.iota"
    variables = var_operand_def(INDEX)
    at = prop_def(Exprs)
    result = result_def(VectorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "at :"

    def check(self) -> None:
        expect(len(self.at.data) == lanes_of(self.result), "each lane has one expression")
        expect(dtype_of(self.result) in (I32, I64), "it gives i64, or its low half")


@irdl_op_definition
class ShuffleOp(Op):
    """Selects lanes from the concatenation of its operands.

    %v = vec.shuffle %low, %high [0, 8, 1, 9] : vector<4xi8>
    """

    name = "vec.shuffle"
    sources = var_operand_def(VectorType)
    lanes = prop_def(Numbers)
    result = result_def(VectorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* lanes :"

    def check(self) -> None:
        expect(len({value.type for value in self.sources}) == 1, "the operands have one type")
        expect(dtype_of(self.result) == dtype_of(self.sources[0]), "wrong element type")
        expect(len(self.lanes.data) == lanes_of(self.result), "one lane is picked for each result")
        count = sum(map(lanes_of, self.sources))
        expect(all(0 <= lane < count for lane in self.lanes.data), f"there are {count} lanes")


@irdl_op_definition
class ExchangeOp(Op):
    """Gives the vector of another lane of the warp, as PTX's `shfl.sync.bfly` does. That lane's
    number is this one's XOR the mask.

    %other = vec.exchange %v mask 16 : vector<1xf32>
    """

    name = "vec.exchange"
    value = operand_def(VectorType)
    mask = prop_def(Number)
    result = result_def(VectorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% 'mask' mask :"

    def check(self) -> None:
        expect(self.value.type == self.result.type, "the result has the operand's type")
        expect(0 < self.mask.data < 32, "a mask is from 1 to 31")


@irdl_op_definition
class UnpackOp(Op):
    """Extracts a bit field from each byte, at that lane's shift, and extends it.

    %w = vec.unpack %bytes [0, 0, 4, 4] bits 4 signed : vector<4xi16>
    """

    name = "vec.unpack"
    value = operand_def(VectorType)
    shifts = prop_def(Numbers)
    bits = prop_def(Number)
    signed = opt_prop_def(Flag)
    result = result_def(VectorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% shifts bits? signed? :"

    def check(self) -> None:
        shifts, bits, given = self.shifts.data, self.bits.data, dtype_of(self.value)
        is_byte = given.itemsize == 1 and given != BOOL
        expect(is_byte and dtype_of(self.result) in (I8, I16, I32), "wrong types")
        expect(len(shifts) == lanes_of(self.value) == lanes_of(self.result), "the lanes differ")
        expect(bits > 0 and all(0 <= s <= 8 - bits for s in shifts), "a field lies within its byte")


@irdl_op_definition
class MaskOp(Op):
    """Zeroes each lane whose position is not below a limit.

    %z = vec.mask %a [0, 1, 0, 1] below [k - 2*%step] : vector<4xi16>
    """

    name = "vec.mask"
    value = operand_def(VectorType)
    variables = var_operand_def(INDEX)
    positions = prop_def(Numbers)
    limit = prop_def(Exprs)
    result = result_def(VectorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% positions 'below' limit :"

    def check(self) -> None:
        _single(self.limit)
        positions = self.positions.data
        expect(self.value.type == self.result.type, "the result has the operand's type")
        expect(len(positions) == lanes_of(self.result), "each lane has one position")
        expect(all(0 <= p < 2**24 for p in positions), "a position is from 0 to 2^24")


@irdl_op_definition
class MmaOp(Op):
    """Runs one atom: it multiplies two operand fragments, and adds that to an accumulator.

    %sum = vec.mma %a, %w, %acc atom "vpdpbusd.512" : vector<16xi32>

    A `deferred` one takes a `vec.describe` of each operand, and completes at a `vec.await`.
    """

    name = "vec.mma"
    lhs = operand_def(VectorType)
    rhs = operand_def(VectorType)
    acc = operand_def(VectorType)
    atom = prop_def(Text)
    deferred = opt_prop_def(Flag)
    result = result_def(VectorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* 'atom' atom deferred? :"

    def check(self) -> None:
        expect(self.acc.type == self.result.type, "the result has the accumulator's type")


@irdl_op_definition
class LaunchOp(Op):
    """Calls a kernel's function once for each task, with the task's number and these buffers.

    vec.launch "kernel0" %x, %w, %out tasks [48] workers [m]
    """

    name = "vec.launch"
    buffers = var_operand_def(BufferType)
    kernel = prop_def(Text)
    tasks = prop_def(Exprs)
    workers = opt_prop_def(Exprs)
    threads = opt_prop_def(Number)
    SYNTAX: ClassVar = "kernel %* 'tasks' tasks workers? threads?"

    @property
    def thread_count(self) -> int:
        return self.threads.data if self.threads else 1

    def check(self) -> None:
        _single(self.tasks, self.workers)
        expect(1 <= self.thread_count <= 1024, "a task has from 1 to 1024 threads")


OPS: list[type[Op]] = [
    IndexOp, LetOp, TestOp, ThreadOp, PlaceOp, LoadOp, StoreOp, PrefetchOp, ShuffleOp, MaskOp,
    MmaOp, LaunchOp, LoadMatricesOp, CopyOp, CommitOp, WaitOp, BarrierOp, UnpackOp,
    AnyOp, IotaOp, DescribeOp, MbarrierInitOp, BulkCopyOp, MbarrierWaitOp, LoadIndexOp,
    ExchangeOp, ArriveOp, AwaitLaunchOp,
]  # fmt: skip
