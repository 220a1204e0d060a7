"""Translates one kernel for any NVIDIA GPU."""

import math

from xdsl.ir import SSAValue

from qcc.backends.llvm import ir
from qcc.backends.llvm.indices import Indices
from qcc.backends.llvm.ir import Function, Value, i32, i64
from qcc.backends.llvm.translator import Translator
from qcc.backends.ptx import permutes
from qcc.backends.ptx.inline import inline_asm
from qcc.dialects import pointwise, vec
from qcc.dialects.types import dtype_of, lanes_of
from qcc.runtime.gpu.launches import ARGUMENT_ALIGNMENT
from qcc.symbolic.dtypes import U8, U16
from qcc.symbolic.expr import Expr
from qcc.targets import Target

_SHARED = "ptr addrspace(3)"
_LIMIT_RANGE = 2**30


def special_register(f: Function, register: str, limit: int) -> Value:
    """Reads a special register. Its range lets LLVM do most index arithmetic in 32 bits."""
    call = f.declare("i32", f"llvm.nvvm.read.ptx.sreg.{register}", ())
    value = f.emit("i32", call.replace("call", f"call range(i32 0, {limit})", 1))
    return f.convert("zext", value, "i64")


class Kernel(Translator):
    def __init__(self, f: Function, target: Target, sizes: dict[str, Value]):
        super().__init__(f, target, sizes)
        shared = Value(_SHARED, "@qcc_shared")
        self.handlers |= {
            vec.PlaceOp: lambda op: self.indices().address(shared, "i8", op.offset.data[0]),
            vec.ThreadOp: lambda op: special_register(f, "tid.x", op.count.data),
            vec.BarrierOp: lambda op: self._barrier(),
            vec.CommitOp: lambda op: self._nvvm("cp.async.commit.group"),
            vec.WaitOp: lambda op: self._nvvm("cp.async.wait.group", i32(op.pending.data)),
            vec.ArriveOp: self._arrive_last,
            vec.AwaitLaunchOp: lambda op: self._await_launch(),
            vec.CopyOp: self._copy,
            vec.ExchangeOp: self._exchange,
            vec.LoadMatricesOp: self._load_matrices,
        }

    def _barrier(self) -> None:
        self._nvvm("barrier.cta.sync.aligned.all", i32(0))

    def _arrive_last(self, op: vec.ArriveOp) -> Value:
        """One thread releases and acquires for all, between two barriers. `inc` wraps to zero."""
        f, counter = self.f, self.address(op, op.counters, op.at.data[0])
        last = f.convert("trunc", self.indices(op).value(op.tasks.data[0] - 1), "i32")

        def count() -> list[Value]:
            text = "atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;"
            earlier = inline_asm(f, text, "=r,l,r", counter, last, type_="i32")
            return [f.compare("icmp eq", earlier, last)]

        self._barrier()
        is_first = f.compare("icmp eq", special_register(f, "tid.x", 1024), i64(0))
        (is_last,) = f.branch(is_first, count, lambda: [Value("i1", "false")])
        is_last = inline_asm(f, "bar.red.or.pred $0, 0, $1;", "=b,b", is_last, type_="i1")
        return f.convert("zext", is_last, "i64")

    def _await_launch(self) -> None:
        inline_asm(self.f, "griddepcontrol.wait;", "")
        inline_asm(self.f, "griddepcontrol.launch_dependents;", "")

    def _nvvm(self, name: str, *arguments: Value) -> None:
        self.f.call("void", f"llvm.nvvm.{name}", *arguments)

    def alignment(self, buffer: SSAValue, offset: Expr, lanes: int) -> int:
        """Returns an access's alignment. It never exceeds the access's size, because LLVM would
        take that as permission to read past the end."""
        elements = math.gcd(offset.divisor, lanes)
        return math.gcd(ARGUMENT_ALIGNMENT, elements * dtype_of(buffer).itemsize)

    def _apply(self, op: pointwise.ApplyOp) -> Value:
        if op.FUNCTION.name == "or" and dtype_of(op.result) == U16 and _has_words(op.result):
            widened, other = (value.owner for value in op.inputs)
            if isinstance(widened, pointwise.CastOp) and isinstance(other, pointwise.LiteralOp):
                (codes,), (high, low) = widened.inputs, divmod(other.value.data.bits, 256)
                if dtype_of(codes) == U8 and not low:
                    return permutes.widen(self.f, self.values[codes], high)
        return super()._apply(op)

    def _lookup(self, op: pointwise.LookupOp) -> Value:
        table = [entry.bits for entry in op.table.data]
        if dtype_of(op.result).itemsize == 1 and len(table) == 16 and _has_words(op.result):
            return permutes.look_up(self.f, table, self.inputs(op)[0])
        return super()._lookup(op)

    def _copy(self, op: vec.CopyOp) -> None:
        if not op.when:
            return self._start_copy(op)
        takes_part = self.indices(op).holds(op.when.data)
        self.f.branch(takes_part, lambda: self._start_copy(op), lambda: None)

    def _start_copy(self, op: vec.CopyOp) -> None:
        item, count = dtype_of(op.source).itemsize, op.count.data
        source = self.address(op, op.source, op.at.data[0])
        target = self.address(op, op.buffer, op.to.data[0])
        # Only 16-byte copies may bypass L1, which they would just pollute.
        name = f"cp.async.{'cg' if count * item == 16 else 'ca'}.shared.global.{count * item}"
        if op.first is None:
            return self._nvvm(name, target, source)
        indices = self.indices(op)
        if op.first.data[0].divisor % count == 0:  # all of it or none, which takes one comparison
            text = f"{name.rpartition('.')[0]} [$0], [$1], {count * item}, $2;"
            is_outside = self._is_not_positive(indices, op.first.data[0])
            inline_asm(self.f, text, "l,l,b", target, source, is_outside)
            return
        first = indices.binary("smax", indices.value(op.first.data[0] * item), i64(0))
        size = indices.binary("smin", first, i64(count * item))
        self._nvvm(
            f"{name}.s", target, source, self.f.invariant("i32", f"trunc {size} to i32", size)
        )

    def _is_not_positive(self, indices: Indices, value: Expr) -> Value:
        """A thread's limits differ by constants, so they share the rest, cut down to 32 bits."""
        f, offset = self.f, min(value.offset, 0) % -_LIMIT_RANGE
        rest = indices.binary("smax", indices.value(value - offset), i64(0))
        rest = indices.binary("smin", rest, i64(_LIMIT_RANGE))
        return f.compare("icmp sle", f.invariant("i32", f"trunc {rest} to i32", rest), i32(-offset))

    def _exchange(self, op: vec.ExchangeOp) -> Value:
        """A shuffle moves one word, so narrower vectors are widened for it."""
        f, value = self.f, self.values[op.value]
        lanes, item = ir.split(value.type)
        bits = lanes * ir.bits(item)
        count, name = math.ceil(bits / 32), "llvm.nvvm.shfl.sync.bfly.i32"
        packed = f.convert("zext", f.convert("bitcast", value, f"i{bits}"), f"i{32 * count}")
        words = [
            f.call("i32", name, i32(-1), word, i32(op.mask.data), i32(31), attributes="convergent")
            for word in f.elements(f.convert("bitcast", packed, ir.vector(count, "i32")))
        ]
        packed = f.convert("bitcast", f.vector(words), packed.type)
        return f.convert("bitcast", f.convert("trunc", packed, f"i{bits}"), value.type)

    def _load_matrices(self, op: vec.LoadMatricesOp) -> Value:
        dtype, lanes = dtype_of(op.result), lanes_of(op.result)
        count = lanes * dtype.itemsize // 4
        name = (
            f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * bool(op.transposed)}.b16.p3"
        )
        pointer = self.address(op, op.buffer, op.at.data[0])
        words = self.f.call_for_vector(name, ir.vector(count, "i32"), pointer)
        return self.f.convert("bitcast", words, ir.vector(lanes, f"i{8 * dtype.itemsize}"))

    # LLVM's masked accesses may be widened on this target, so each lane gets a branch of its own,
    # which ptxas turns into a predicate.

    def load_first(self, type_: str, pointer: Value, first: Value, align: int) -> Value:
        f, (lanes, item) = self.f, ir.split(type_)
        result = Value(type_, "zeroinitializer")
        for lane in range(lanes):
            at = f.advance(pointer, i64(lane), item)
            value = _load_if(f, f.compare("icmp sgt", first, i64(lane)), item, at)
            result = f.emit(type_, f"insertelement {result}, {value}, i32 {lane}")
        return result

    def store_first(self, value: Value, pointer: Value, first: Value, align: int) -> None:
        f, (_, item) = self.f, ir.split(value.type)
        for lane, element in enumerate(f.elements(value)):
            at = f.advance(pointer, i64(lane), item)
            _store_if(f, f.compare("icmp sgt", first, i64(lane)), element, at)


def _has_words(value: SSAValue) -> bool:
    """Whether so many bytes are whole words."""
    return lanes_of(value) % 4 == 0


def _load_if(f: Function, condition: Value, type_: str, pointer: Value) -> Value:
    """Emits a predicated scalar load, which gives zero if the condition is false."""
    align, zero = ir.bits(type_) // 8, Value(type_, "zeroinitializer")
    return f.branch(condition, lambda: [f.load(type_, pointer, align)], lambda: [zero])[0]


def _store_if(f: Function, condition: Value, value: Value, pointer: Value) -> None:
    f.branch(condition, lambda: f.store(value, pointer, ir.bits(value.type) // 8), lambda: None)
