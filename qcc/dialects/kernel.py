"""The `qcc` dialect's kernels: loops around a scalar body, with indexing maps as subscripts.

    %y = qcc.map "kernel0" (%i in m, %j in 64) : !qcc.tensor<f32[m, 64]> {
      %acc = qcc.contract (%k in 768) : i32 {
        %a = qcc.read %x[%i, %k] : i8
        %b = qcc.read %w[%k, %j] : i8
        qcc.yield %a, %b
      }
      %f = qcc.cast %acc : f32
      qcc.write %f to 0 [%i, %j]
    }

What precedes the yield is the prologue, and what follows the contraction is the epilogue.

Inside a `tile.parallel`, kernels are the stages of one task. Their results are then local, and
their subscripts may use the loops around them.
"""

from collections.abc import Container, Iterable, Iterator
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
    var_result_def,
)
from xdsl.traits import (
    HasParent,
    IsTerminator,
    MemoryWriteEffect,
    NoTerminator,
    Pure,
    RecursiveMemoryEffect,
)

from qcc.dialects.base import LoopValues, Op, expect, variable
from qcc.dialects.fields import Exprs, Flag, Literal, Number, Text, Variants
from qcc.dialects.graph import check_reduction
from qcc.dialects.loaded_index import LoadIndexOp
from qcc.dialects.pointwise import PointwiseOp
from qcc.dialects.types import (
    INDEX,
    SCALARS,
    BufferType,
    MemoryType,
    TensorType,
    dtype_of,
    is_scalar,
    memory_of,
)
from qcc.symbolic import summation
from qcc.symbolic.dtypes import BF16, BOOL, E4M3, E5M2, F16, F32, F64, I8, I16, I32, I64, U8
from qcc.symbolic.expr import Expr, Var
from qcc.symbolic.functions import EXTREMES

_OPERAND_TYPES = {I32: (I8, U8, I16), F32: (E4M3, E5M2, F16, BF16, F32), F64: (F64,)}

ROLES = {
    "lhs": "it prepares an operand of {} once, for all of its tiles",
    "rhs": "it prepares an operand of {} once, for all of its tiles",
    "groups": "it arranges the scales of the groups of {}",
    "row_sums": "it sums an operand of {}, to undo a shift of the other's sign",
    "column_sums": "it sums an operand of {}, to undo a shift of the other's sign",
    "combine": "it combines the partial results of the tasks of {}",
    "parts": "it reduces parts of the long axis of {}, so that many tasks can share that",
    "copy": "it copies the tensor that {} updates, whose old value is still needed",
    "copy_back": "it writes to an argument what {} could not write in place",
    "piece": "it does the work of {} on one subtile of a long row",
    "start": "it initializes the values that {} carries from subtile to subtile",
}
"""What a kernel can do for another. Each role is also a suffix of labels, which schedules name."""


class LoopsOp(Op):
    """An op whose body runs once for each point of its loops."""

    extents = prop_def(Exprs)
    body = region_def("single_block")

    @property
    def bounds(self) -> tuple[Expr, ...]:
        """The extent of each loop. In a stage, one may depend on the task's loops."""
        return self.exprs("extents") if self.operands else self.extents.data

    @property
    def loops(self) -> tuple[Var, ...]:
        pairs = zip(self.block.args, self.bounds, strict=True)
        return tuple(cast(Var, variable(*pair).factor) for pair in pairs)


class ScalarBodyOp(LoopsOp):
    """An op whose body computes on scalars."""

    def check_scalar_body(self, others: tuple[type[Op], ...]) -> None:
        for op in self.block.ops:
            scalar = isinstance(op, PointwiseOp | PositionOp | LiveOp) and is_scalar(op.result)
            allowed = scalar or isinstance(op, (LoadIndexOp, *others))
            expect(allowed, f"{op.name} cannot be inside {self.name}")
            if isinstance(op, LoadIndexOp):
                nearby = all(use.operation.parent is self.block for use in op.result.uses)
                expect(nearby, "a loaded index is used only in its own block")


@irdl_op_definition
class MapOp(ScalarBodyOp):
    """A kernel. Its points are independent, and its writes fill what is read of its results.

    A kernel that the compiler adds for another says so: `role "lhs" serves "kernel0"`.

    An `ordered` kernel has three loops, and runs the middle one in order. A point may read what the
    earlier points of its own batch and column have stored, as a scan does.
    """

    name = "qcc.map"
    variables = var_operand_def(INDEX)
    label = prop_def(Text)
    ordered = opt_prop_def(Flag)
    role = opt_prop_def(Text)
    serves = opt_prop_def(Text)
    schedule = opt_prop_def(Variants)
    outputs = var_result_def(TensorType)
    traits = traits_def(RecursiveMemoryEffect(), NoTerminator())
    SYNTAX: ClassVar = "label role? serves? ordered? loops schedule? :? body"

    @property
    def contractions(self) -> list["ContractOp"]:
        return [op for op in self.walk() if isinstance(op, ContractOp)]

    @property
    def reads(self) -> list["ReadOp"]:
        return [op for op in self.walk() if isinstance(op, ReadOp)]

    @property
    def loaded_indices(self) -> list[LoadIndexOp]:
        return [op for op in self.walk() if isinstance(op, LoadIndexOp)]

    @property
    def sources(self) -> list[SSAValue]:
        """The tensors from which it reads elements or loads indices."""
        return [op.source for op in self.walk() if isinstance(op, ReadOp | LoadIndexOp)]

    @property
    def writes(self) -> list["WriteOp | StoreOp"]:
        return [op for op in self.block.ops if isinstance(op, WriteOp | StoreOp)]

    @property
    def extremes(self) -> list["WriteOp | StoreOp"]:
        """The writes that reduce to a minimum or a maximum."""
        return [op for op in self.writes if op.reduce]

    @property
    def spans(self) -> list[int]:
        """The size of each `qcc.across`."""
        return [op.size.data for op in self.block.ops if isinstance(op, AcrossOp)]

    @property
    def stores(self) -> bool:
        return any(isinstance(op, StoreOp) for op in self.block.ops)

    @property
    def is_stage(self) -> bool:
        return not isinstance(self.parent_op(), FuncOp)

    @property
    def has_user_contraction(self) -> bool:
        """Whether "*" in a schedule stands for it: it has a contraction of the user's own shape."""
        added = self.role is not None and self.role.data in ("row_sums", "column_sums", "piece")
        return bool(self.contractions) and not (added or self.is_for_registers)

    @property
    def is_for_registers(self) -> bool:
        """Whether it is a stage whose loops must stay the rows and columns of its task's tiles."""
        task = self.parent_op()
        while task and not isinstance(task, LoopsOp):
            task = task.parent_op()
        return bool(task and "in_registers" in task.properties)

    def is_direct(self, write: "WriteOp | StoreOp") -> bool:
        """Whether the loops are simply the axes of the tensor that is written."""
        loops = tuple(Expr.of(0 if var.extent == 1 else var) for var in self.loops)
        whole = isinstance(write, WriteOp) and memory_of(write.tensor).shape == self.bounds
        return whole and not write.reduce and write.exprs("at") == loops

    def check(self) -> None:
        self.check_scalar_body((ReadOp, ContractOp, ReduceOp, AcrossOp, WriteOp, StoreOp))
        expect((self.role is None) == (self.serves is None), "role and serves go together")
        expect(not self.role or self.role.data in ROLES, f"a role is one of {', '.join(ROLES)}")
        written = sorted(op.output.data for op in self.writes if isinstance(op, WriteOp))
        expect(written == list(range(len(self.outputs))), "each result is written exactly once")
        expect(self.writes, "a kernel needs a qcc.write or a qcc.store")
        if self.ordered:
            plain = len(self.block.args) == 3 and not (self.outputs or self.contractions)
            expect(plain, "an ordered kernel has three loops, only stores, and no contraction")
        if self.schedule:
            expect(self.schedule.data, "a schedule needs at least one variant")
            expect(len(self.block.args) == 3, "a schedule needs the three loops of `collapse`")


class FoldOp(ScalarBodyOp):
    """Folds what its body yields, over one loop, into one scalar."""

    variables = var_operand_def(INDEX)
    result = result_def()

    @property
    def yielded(self) -> tuple[SSAValue, ...]:
        return tuple(cast(Operation, self.block.last_op).operands)

    def check_body(self, count: int, others: tuple[type[Op], ...]) -> None:
        ends = isinstance(self.block.last_op, YieldOp) and len(self.yielded) == count
        expect(len(self.block.args) == 1, "it has one loop")
        expect(ends, f"its body ends with a qcc.yield of {count} values")
        self.check_scalar_body((ReadOp, YieldOp, *others))
        inside = all(v.owner.parent is self.block for op in self.block.ops for v in _scalars(op))
        expect(inside, "its body uses no scalar from outside it")


@irdl_op_definition
class ReduceOp(FoldOp):
    """`%top = qcc.reduce "max" (%k in 768) : f32 { ... qcc.yield %v }`

    With a contraction inside, each step is a group, whose sum is scaled before it joins the rest.

    A float sum's `order` is "lanes" (several partial sums) or "steps" (first to last). It is fixed
    by the graph, so that the result's bits cannot depend on the size of another axis.
    """

    name = "qcc.reduce"
    kind = prop_def(Text)
    traits = traits_def(Pure())
    order = opt_prop_def(Text)
    SYNTAX: ClassVar = "kind loops order? : body"

    def check(self) -> None:
        expect(isinstance(self.parent_op(), MapOp | ReduceOp), "it belongs in a kernel")
        expect(not self.order or self.order.data in ("lanes", "steps"), "unknown order")
        self.check_body(1, (ReduceOp, ContractOp))
        expect(self.yielded[0].type == self.result.type, "it gives the type that it is yielded")
        check_reduction(self.kind.data, dtype_of(self.result))


@irdl_op_definition
class ContractOp(FoldOp):
    """The sum, over one loop, of the product of the two values that its body yields.

    `windows` says that the left operand's rows overlap in memory, as a convolution's do. `dot`
    says that one operand is a vector.
    """

    name = "qcc.contract"
    atom = opt_prop_def(Text)
    windows = opt_prop_def(Flag)
    dot = opt_prop_def(Flag)
    traits = traits_def(HasParent(MapOp, ReduceOp), Pure())
    SYNTAX: ClassVar = "loops windows? dot? atom? : body"

    @property
    def inputs(self) -> tuple[SSAValue, ...]:
        return self.yielded

    @property
    def is_hf32(self) -> bool:
        return all(cast(Operation, operand.owner).name == "qcc.hf32" for operand in self.inputs)

    @property
    def group(self) -> ReduceOp | None:
        """The reduction over groups, if this contraction sums within one group."""
        return parent if isinstance(parent := self.parent_op(), ReduceOp) else None

    @property
    def term(self) -> SSAValue:
        """The value that the kernel's epilogue uses: the group reduction's result, if any."""
        return (self.group or self).result

    @property
    def length(self) -> Expr:
        return self.bounds[0]

    @property
    def k_size(self) -> Expr:
        """The K extent, over all groups together."""
        return self.length * (self.group.bounds[0] if self.group else 1)

    @property
    def terms(self) -> Expr:
        """How many values are added to give `term`: products, or else groups."""
        return (self.group or self).bounds[0]

    @property
    def has_long_sum(self) -> bool:
        """Whether `term` is a float32 sum that may need parts (`symbolic/summation.py`)."""
        is_sum = self.group is None or self.group.kind.data == "sum"
        return is_sum and dtype_of(self.term) == F32 and summation.may_be_long(self.terms)

    @property
    def part_length(self) -> int:
        """The K of each part of a long sum."""
        return summation.PART * (self.length.at({}) if self.group else 1)

    @property
    def position(self) -> Expr:
        """The current index along K, counting across groups."""
        start = Expr.of(self.group.loops[0]) * self.length if self.group else 0
        return Expr.of(self.loops[0]) + start

    def at_position(self, position: Expr) -> LoopValues:
        if not self.group:
            return {self.block.args[0]: position}
        loops = self.group.block.args[0], self.block.args[0]
        return dict(zip(loops, (position // self.length, position % self.length), strict=True))

    def check(self) -> None:
        self.check_body(2, ())
        allowed = _OPERAND_TYPES.get(dtype_of(self.result), ())
        for operand in self.inputs:
            expect(
                dtype_of(operand) in allowed, f"{operand.type} is not summed in {self.result.type}"
            )
        if group := self.group:
            alone = sum(isinstance(op, ContractOp) for op in group.walk()) == 1
            expect(alone and isinstance(group.parent_op(), MapOp), "groups do not nest or share")
            expect(self.length.constant, "a group's length is static")


@irdl_op_definition
class AcrossOp(Op):
    """Reduces a scalar over adjacent points of its kernel, each of which gets the result. The last
    loop is cut into groups of so many points.

    %top = qcc.across "max" %v size 32 : f32

    The points of a group may all write such a result to one element. With `prefix` it is a scan:
    each point gets the reduction of those up to itself.
    """

    name = "qcc.across"
    value = operand_def()
    kind = prop_def(Text)
    size = prop_def(Number)
    prefix = opt_prop_def(Flag)
    result = result_def()
    traits = traits_def(Pure(), HasParent(MapOp))
    SYNTAX: ClassVar = "kind % 'size' size prefix? :"

    def check(self) -> None:
        expect(is_scalar(self.value) and self.value.type == self.result.type, "it keeps its type")
        check_reduction(self.kind.data, dtype_of(self.result))
        op, size = kernel_of(self), self.size.data
        expect(len(op.bounds) == 3 and not op.ordered, "its kernel has three independent loops")
        is_group = size > 0 and size.bit_count() == 1 and op.bounds[-1].divisor % size == 0
        expect(is_group or op.bounds[-1] == size, "it spans the last loop, or 2^n of its points")


@irdl_op_definition
class YieldOp(Op):
    """Ends the body of a `qcc.reduce` or a `qcc.contract`: `qcc.yield %a, %b`"""

    name = "qcc.yield"
    inputs = var_operand_def()
    traits = traits_def(IsTerminator())
    SYNTAX: ClassVar = "%*"

    def check(self) -> None:
        parent = self.parent_op()
        inside = isinstance(parent, ScalarBodyOp) and not isinstance(parent, MapOp)
        expect(inside, "it ends a qcc.reduce, a qcc.contract or a tile.stage")
        expect(self.next_op is None, "it must be the last op of its block")
        expect(all(map(is_scalar, self.inputs)), "it yields scalars")


@irdl_op_definition
class ReadOp(Op):
    """Reads one element. A single subscript is a linear index in C order, whatever the rank.

    With `inside [m - %i - 1] fill 0.0`, it reads only if each predicate is >= 0, else gives 0.0.

    `%table[0, %j] plus %id among [30522, 384]` is a gather: %id picks one of 30522 places
    that lie 384 elements apart. It counts from the end if it is negative, and is clamped.
    """

    name = "qcc.read"
    source = operand_def(MemoryType)
    inside = opt_prop_def(Exprs)
    fill = opt_prop_def(Literal)
    among = opt_prop_def(Exprs)
    variables = var_operand_def()
    at = prop_def(Exprs)
    result = result_def()
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% at plus? among? inside? fill? :"

    @property
    def tensor(self) -> SSAValue:
        """The source, under the name that writes and stores use for their destination."""
        return self.source

    @property
    def is_plain(self) -> bool:
        """Whether its subscripts alone say what it reads: it has no predicates and no gather."""
        return not self.inside and not self.among

    def check(self) -> None:
        expect(isinstance(self.parent_op(), ScalarBodyOp), "it belongs in a kernel or a tile.stage")
        check_lookup(self)
        check_subscripts(self.source, self.at)
        expect((self.inside is None) == (self.fill is None), "inside and fill go together")
        expect(self.result.type == SCALARS[dtype_of(self.source)], "wrong element type")


class PositionOp(Op):
    """A scalar that depends only on loops and sizes."""

    variables = var_operand_def(INDEX)
    result = result_def()
    traits = traits_def(Pure(), HasParent(ScalarBodyOp))


@irdl_op_definition
class HoldsOp(PositionOp):
    """Whether every predicate is >= 0: `%seen = qcc.holds [past + %i - %j] : i1`"""

    name = "qcc.holds"
    inside = prop_def(Exprs)
    SYNTAX: ClassVar = "inside :"

    def check(self) -> None:
        expect(self.result.type == SCALARS[BOOL], "it gives an i1")


@irdl_op_definition
class IndexOp(PositionOp):
    """An expression of loops and sizes as a scalar: `%position = qcc.index [past + %i] : i64`"""

    name = "qcc.index"
    at = prop_def(Exprs)
    SYNTAX: ClassVar = "at :"

    def check(self) -> None:
        expect(len(self.at.data) == 1, "it takes one expression")
        expect(self.result.type == SCALARS[I64], "it gives an i64")


@irdl_op_definition
class LiveOp(Op):
    """Gives its operand where the predicate is >= 0. Elsewhere it is unspecified, as is whatever
    is written from it, so a kernel may skip those rows.

    %y = qcc.live %sum where [%rows - %i - 1] : f32

    It then writes zeros there, unless they are `unread`.
    """

    name = "qcc.live"
    value = operand_def()
    variables = var_operand_def(INDEX)
    where = prop_def(Exprs)
    unread = opt_prop_def(Flag)
    result = result_def()
    traits = traits_def(Pure(), HasParent(ScalarBodyOp))
    SYNTAX: ClassVar = "% 'where' where unread? :"

    def check(self) -> None:
        expect(len(self.where.data) == 1, "it takes one predicate")
        expect(is_scalar(self.value) and self.value.type == self.result.type, "it keeps its type")


@irdl_op_definition
class WriteOp(Op):
    """Sets one element of one of the kernel's results: `qcc.write %y to 0 [%i, %j]`

    With `[0] reduce "max"`, or "min", all points write together: the largest element of the result
    is the largest of their values. A result of several elements has room for each task's own.
    """

    name = "qcc.write"
    value = operand_def()
    variables = var_operand_def(INDEX)
    output = prop_def(Number)
    at = prop_def(Exprs)
    reduce = opt_prop_def(Text)
    traits = traits_def(HasParent(MapOp))
    SYNTAX: ClassVar = "% 'to' output at reduce?"

    @property
    def tensor(self) -> SSAValue:
        return cast(MapOp, self.parent_op()).outputs[self.output.data]

    def check(self) -> None:
        _check_write(self)
        if not self.reduce and memory_of(self.tensor).elements != 0:
            self._check_no_race()

    def _check_no_race(self) -> None:
        """Checks that the subscripts use every loop along which the value may differ."""
        varying = set(loops_used(self.value)) - set(self.index_operands)
        op = kernel_of(self)
        for loop in op.loops[:-1] if op.spans else op.loops:
            racing = loop.key in varying and loop.extent != 1
            expect(not racing, "its subscripts lack a loop, so several points write one element")


@irdl_op_definition
class StoreOp(Op):
    """Sets one element of a buffer, if every predicate in `inside` is >= 0.

    qcc.store %y to %out[64*%block + %i, %j] inside [m - 64*%block - %i - 1]

    `reduce` is as for `qcc.write`, over the points of all tasks. `plus` and `among` make it a
    scatter, as they make `qcc.read` a gather.
    """

    name = "qcc.store"
    value = operand_def()
    tensor = operand_def(BufferType)
    variables = var_operand_def()
    at = prop_def(Exprs)
    among = opt_prop_def(Exprs)
    inside = opt_prop_def(Exprs)
    reduce = opt_prop_def(Text)
    traits = traits_def(HasParent(MapOp), MemoryWriteEffect())
    SYNTAX: ClassVar = "% 'to' % at plus? among? inside? reduce?"

    def check(self) -> None:
        check_lookup(self)
        is_unsort = isinstance(self.value.owner, LiveOp)  # whose indices all differ
        in_order = not self.among or kernel_of(self).ordered or is_unsort
        expect(in_order, "only an ordered kernel can scatter")
        _check_write(self)


@irdl_op_definition
class ReuseOp(Op):
    """Gives a buffer that starts with a tensor's elements, for one kernel to write into.
    After `reuse-buffers`, it is that tensor's own memory.

    %keys = qcc.reuse %cache : !tile.buffer<f32[2, capacity, 64]>
    """

    name = "qcc.reuse"
    source = operand_def(MemoryType)
    result = result_def(BufferType)
    SYNTAX: ClassVar = "% :"

    def check(self) -> None:
        expect(memory_of(self.source) == memory_of(self.result), "it keeps its operand's type")


def _check_write(op: WriteOp | StoreOp) -> None:
    check_subscripts(op.tensor, op.at)
    expect(op.value.type == SCALARS[dtype_of(op.tensor)], "wrong element type")
    if op.reduce:
        expect(op.reduce.data in EXTREMES, 'a write can reduce by "max" or "min"')
        check_reduction(op.reduce.data, dtype_of(op.tensor))
        plain = op.at.data == (0,) and not op.exprs("inside")
        expect(plain, "a write that reduces has the subscript [0], and no predicates")
        local = isinstance(op, WriteOp) and kernel_of(op).is_stage
        expect(not local, "a stage reduces into a buffer")


Access = ReadOp | WriteOp | StoreOp


def kernel_of(op: Operation) -> MapOp:
    """Returns the kernel that is `op` or contains it."""
    return op if isinstance(op, MapOp) else kernel_of(cast(Operation, op.parent_op()))


def check_subscripts(memory: SSAValue, at: Exprs) -> None:
    rank, count = len(memory_of(memory).shape), len(at.data)
    expect(count in (rank, 1), f"{count} subscripts for {memory.type}")


def indirect_indices(op: Op) -> tuple[SSAValue, ...]:
    """Returns the index of a gather or a scatter, which follows its memory, or else nothing."""
    return op.values[1 if op.results else 2 :]


def check_lookup(op: Op) -> None:
    among, picks = op.exprs("among"), indirect_indices(op)
    fits = len(among) == 2 * len(picks) <= 2 and all(dtype_of(pick) == I64 for pick in picks)
    expect(fits, "`plus` takes one i64, and goes with `among [count, stride]`")


def _scalars(op: Operation) -> Iterator[SSAValue]:
    return (value for value in op.operands if is_scalar(value))


def _is_in_slice(value: SSAValue, user: Operation) -> bool:
    """Whether an operand is computed along with its user: a scalar, or the kernel's own index."""
    if isinstance(value.owner, LoadIndexOp):
        return value.owner.parent is user.parent
    return is_scalar(value)


def computing(values: Iterable[SSAValue], known: Container[SSAValue] = ()) -> list[Op]:
    """Returns the backward slice of these scalars, in block order. A fold counts as one op.

    The order comes from a walk outwards from the first value, which stops once it has met the whole
    slice. A small slice of a large block is therefore cheap.
    """
    pending = [cast(Op, value.owner) for value in values]
    if not pending:
        return []
    earlier, later, block = pending[0], pending[0].next_op, pending[0].parent
    needed: set[Operation] = set()
    while pending:
        if (op := pending.pop()) not in needed and op.results[0] not in known:
            needed.add(op)
            pending += [cast(Op, value.owner) for value in op.operands if _is_in_slice(value, op)]
    count = sum(op.parent is block for op in needed)
    before, after = list[Op](), list[Op]()
    while len(before) + len(after) < count:
        if earlier in needed:
            before.append(cast(Op, earlier))
        if later in needed:
            after.append(cast(Op, later))
        earlier, later = earlier and earlier.prev_op, later and later.next_op
    return before[::-1] + after


def reads_of(value: SSAValue) -> list[ReadOp]:
    return [inner for op in computing([value]) for inner in op.walk() if isinstance(inner, ReadOp)]


def loops_used(value: SSAValue) -> set[SSAValue]:
    """Returns the loop variables and the loaded indices that a scalar depends on."""
    ops = (inner for op in computing([value]) for inner in op.walk())
    indexed = (op for op in ops if isinstance(op, ReadOp | PositionOp | LoadIndexOp | LiveOp))
    return {index for op in indexed for index in op.index_operands}


OPS: list[type[Op]] = [
    MapOp,
    ReduceOp,
    ContractOp,
    AcrossOp,
    YieldOp,
    ReadOp,
    IndexOp,
    HoldsOp,
    LiveOp,
    WriteOp,
    StoreOp,
    ReuseOp,
]
