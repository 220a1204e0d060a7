"""Translates a function's ops to LLVM IR. What differs between machines is left to subclasses."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, cast

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue

from qcc.backends.llvm import arithmetic, ir
from qcc.backends.llvm.indices import Indices
from qcc.backends.llvm.ir import Function, Value, Values, i64
from qcc.dialects import pointwise, vec
from qcc.dialects.base import Op, expect, index_expr
from qcc.dialects.types import dtype_of, lanes_of, memory_of
from qcc.dialects.verify import place
from qcc.support.errors import InvalidIR
from qcc.symbolic.dtypes import BOOL, SIGNED
from qcc.symbolic.expr import Expr, Var, at_most
from qcc.targets import Atom, Target


class Translator:
    def __init__(self, function: Function, target: Target, sizes: Mapping[str, Value]):
        self.f, self.target, self.sizes = function, target, sizes
        self.values: dict[SSAValue, Value] = {}
        self._unwidened: dict[SSAValue, list[Value]] = {}
        """The 16-bit sums that an accumulator's value still lacks."""
        self.handlers: dict[type, Callable[[Any], Value | Values | None]] = {
            pointwise.ApplyOp: self._apply,
            pointwise.CastOp: self._cast,
            pointwise.BitcastOp: self._bitcast,
            pointwise.LiteralOp: lambda op: arithmetic.literal(op.value.data, lanes_of(op.result)),
            pointwise.LookupOp: self._lookup,
            vec.IndexOp: lambda op: self.indices(op).value(op.value.data[0]),
            vec.LetOp: self._let,
            vec.LoadIndexOp: self._load_index,
            vec.TestOp: lambda op: self.indices(op).holds(op.predicates.data),
            vec.AnyOp: self._any,
            vec.ShuffleOp: lambda op: arithmetic.shuffle(self.f, self.inputs(op), op.lanes.data),
            vec.UnpackOp: self._unpack,
            vec.MaskOp: self._mask,
            vec.IotaOp: self._iota,
            vec.LoadOp: self._load,
            vec.StoreOp: self._store,
            vec.MmaOp: self._multiply,
            scf.ForOp: self._loop,
            scf.IfOp: self._branch,
            scf.YieldOp: self.inputs,
            func.ReturnOp: lambda op: None,
        }

    def run(self, block: Block, arguments: Values = ()) -> Values:
        """Translate a block, and return what it yields."""
        for value, argument in zip(block.args, arguments, strict=True):
            self.define(value, argument)
        results: Values = ()
        for op in block.ops:
            handler = self.handlers.get(type(op)) or self.handlers.get(type(op).__base__ or Op)
            if handler is None:
                raise InvalidIR(f"{place(op)}{op.name} cannot be compiled here, at this stage")
            produced = handler(op)
            results = [produced] if isinstance(produced, Value) else produced or ()
            for value, result in zip(op.results, results, strict=False):
                self.define(value, result)
        return results

    def define(self, value: SSAValue, result: Value) -> None:
        self.values[value] = result

    def inputs(self, op: Operation) -> Values:
        return [self.values[value] for value in op.operands]

    def indices(self, op: Op | None = None) -> Indices:
        operands = op.index_operands if op else ()

        def variable(var: Var) -> Value:
            if var.kind == "size":
                return self.sizes[str(var.key)]
            return self.values[operands[cast(int, var.key)]]

        return Indices(self.f, variable)

    def address(self, op: Op, buffer: SSAValue, offset: Expr) -> Value:
        item = arithmetic.stored(dtype_of(buffer))
        return self.indices(op).address(self.values[buffer], item, offset)

    def mma(self, atom: Atom, lhs: Value, rhs: Value, acc: Value) -> Value:
        return arithmetic.mma(self.f, atom, lhs, rhs, acc)

    def _multiply(self, op: vec.MmaOp) -> Value:
        """Along a chain of atoms, 16-bit sums are added as they are, while they cannot overflow."""
        atom, (lhs, rhs, acc) = self.target.atom(op.atom.data), self.inputs(op)
        if not atom.widening:
            return self.mma(atom, lhs, rhs, acc)
        sums, earlier = (
            arithmetic.partial_sums(self.f, atom, lhs, rhs),
            self._unwidened.pop(op.acc, []),
        )
        sums = self.f.binary("add", earlier[-1], sums) if earlier else sums
        user = op.result.get_user_of_unique_use()
        continues = (
            isinstance(user, vec.MmaOp) and user.atom == op.atom and user.parent is op.parent
        )
        if not continues or len(earlier) + 1 == atom.chain:
            return arithmetic.add_widened(self.f, atom, acc, sums)
        self._unwidened[op.result] = [*earlier, sums]
        return acc

    def alignment(self, buffer: SSAValue, offset: Expr, lanes: int) -> int:
        return dtype_of(buffer).itemsize

    def load_first(self, type_: str, pointer: Value, first: Value, align: int) -> Value:
        """Load the first lanes of a vector, and touch no memory beyond them."""
        return self._masked_load(type_, pointer, self.below(type_, first))

    def _masked_load(self, type_: str, pointer: Value, mask: Value) -> Value:
        name = f"llvm.masked.load.{ir.suffix(type_)}"
        zeros, item = Value(type_, "zeroinitializer"), ir.bits(ir.split(type_)[1]) // 8
        return self.f.call(type_, f"{name}.{_space(pointer)}", pointer, ir.i32(item), mask, zeros)

    def store_first(self, value: Value, pointer: Value, first: Value, align: int) -> None:
        mask, name = self.below(value.type, first), f"llvm.masked.store.{ir.suffix(value.type)}"
        item = ir.bits(ir.split(value.type)[1]) // 8
        self.f.call("void", f"{name}.{_space(pointer)}", value, pointer, ir.i32(item), mask)

    def masks_part(self, type_: str, count: int) -> bool:
        """Whether `count` lanes are better moved by a masked access than by a narrower one."""
        return False

    def below(self, type_: str, limit: Value, positions: tuple[int, ...] | None = None) -> Value:
        """Emits a mask of the lanes of a vector type whose position is below the limit."""
        lanes, item = ir.split(type_)
        positions = positions or tuple(range(lanes))
        # Comparing in the data's own width gives a mask that needs no repacking.
        width = ir.bits(item) if max(positions) < 2 ** (ir.bits(item) - 1) - 1 else 32
        indices = self.indices()
        limit = indices.binary(
            "smin", indices.binary("smax", limit, i64(0)), i64(max(positions) + 1)
        )
        limits = self.f.broadcast(self.f.convert("trunc", limit, f"i{width}"), lanes)
        return self.f.compare("icmp slt", ir.numbers(f"i{width}", positions), limits)

    def _let(self, op: vec.LetOp) -> Value:
        """Emits a named index. It is frozen, or LLVM's strength reduction would recompute the whole
        expression inside loops."""
        value = self.indices(op).value(op.named.data[0])
        return self.f.invariant("i64", f"freeze {value}", value)

    def _load_index(self, op: vec.LoadIndexOp) -> Value:
        f, indices, memory = self.f, self.indices(op), memory_of(op.source)

        def load() -> Values:
            pointer = self.address(op, op.source, memory.offset(op.at.data))
            element = f.load(arithmetic.stored(memory.dtype), pointer, memory.dtype.itemsize)
            return [f.convert("sext" if memory.dtype in SIGNED else "zext", element, "i64")]

        if checks := op.bounds_checks(op.at.data):
            (value,) = f.branch(indices.holds(checks), load, lambda: [i64(0)])
        else:
            (value,) = load()
        value, last = f.emit("i64", f"freeze {value}"), indices.value(op.count.data[0] - 1)
        if memory.dtype in SIGNED:
            value = indices.binary("smax", value, i64(0))
        return f.call("i64", "llvm.umin.i64", value, last)

    def _any(self, op: vec.AnyOp) -> Value:
        mask = reduce(partial(self.f.binary, "or"), self.inputs(op))
        return self.f.call("i1", f"llvm.vector.reduce.or.{ir.suffix(mask.type)}", mask)

    def _apply(self, op: pointwise.ApplyOp) -> Value:
        name = op.FUNCTION.name
        expect(not op.FUNCTION.optional or name in self.target.native, f"the target has no {name}")
        return arithmetic.apply(self.f, name, dtype_of(op.inputs[-1]), self.inputs(op))

    def _lookup(self, op: pointwise.LookupOp) -> Value:
        if dtype_of(op.result).itemsize == 1:
            return arithmetic.lookup_bytes(self.f, op.table.data, self.inputs(op)[0], self.target)
        expect("lookup" in self.target.native, "the target has no lookup")
        return arithmetic.lookup(self.f, op.table.data, self.values[op.inputs[0]])

    def _cast(self, op: pointwise.CastOp) -> Value:
        source = op.inputs[0]
        return arithmetic.cast(self.f, self.values[source], dtype_of(source), dtype_of(op.result))

    def _bitcast(self, op: pointwise.BitcastOp) -> Value:
        type_ = ir.vector(lanes_of(op.result), arithmetic.element(dtype_of(op.result)))
        return self.f.convert("bitcast", self.values[op.inputs[0]], type_)

    def _unpack(self, op: vec.UnpackOp) -> Value:
        value, scalar = self.values[op.value], self.target.is_gpu
        field = op.shifts.data, op.bits.data, bool(op.signed)
        return arithmetic.unpack(self.f, value, *field, dtype_of(op.result), scalar)

    def _iota(self, op: vec.IotaOp) -> Value:
        """Lanes that differ by constants, as most do, are one broadcast and one addition."""
        indices, lanes, item = self.indices(op), op.at.data, arithmetic.element(dtype_of(op.result))

        def value(lane: Expr) -> Value:
            return self.f.convert("trunc", indices.value(lane), item)

        varying = lanes[0] - lanes[0].offset  # neighbouring vectors share this
        steps = [(lane - varying).constant for lane in lanes]
        if None in steps or max(map(abs, filter(None, steps)), default=0) >= 2**31:
            return self.f.vector(list(map(value, lanes)))
        first = self.f.broadcast(value(varying), len(lanes))
        return self.f.binary("add", first, ir.numbers(item, steps))

    def _mask(self, op: vec.MaskOp) -> Value:
        value, limit = self.values[op.value], self.indices(op).value(op.limit.data[0])
        kept = self.below(value.type, limit, op.positions.data)
        return self.f.select(kept, value, Value(value.type, "zeroinitializer"))

    def _load(self, op: vec.LoadOp) -> Value:
        dtype, lanes = dtype_of(op.buffer), lanes_of(op.result)
        type_ = ir.vector(lanes, arithmetic.stored(dtype))
        pointer, align = self._pointer(op, lanes)
        first = op.first.data[0] if op.first else Expr.of(lanes)
        zeros = Value(type_, "zeroinitializer")
        if op.skip:
            ends = (self.below(type_, self.indices(op).value(e)) for e in (first, *op.skip.data))
            before_end, skipped = ends
            mask = self.f.select(skipped, Value(skipped.type, "zeroinitializer"), before_end)
            value = self._masked_load(type_, pointer, mask)
        elif first.constant is not None:
            value = (
                self._load_part(type_, pointer, first.constant, align)
                if first.constant > 0
                else zeros
            )
        elif first.divisor % lanes == 0:
            any_lane = self.indices(op).holds((first - 1,))
            (value,) = self.f.branch(
                any_lane, lambda: [self.f.load(type_, pointer, align)], lambda: [zeros]
            )
        else:
            value = self.load_first(type_, pointer, self.indices(op).value(first), align)
        return self.f.compare("icmp ne", value, zeros) if dtype == BOOL else value

    def _pointer(self, op: vec.LoadOp | vec.StoreOp, lanes: int) -> tuple[Value, int]:
        """Returns the address of an access, and its alignment."""
        (offset,), item = op.at.data, arithmetic.stored(dtype_of(op.buffer))
        pointer, align = (
            self.address(op, op.buffer, offset),
            self.alignment(op.buffer, offset, lanes),
        )
        if not op.among:
            return pointer, align
        align = min(align, self.alignment(op.buffer, op.among.data[1], lanes))
        return self.f.advance(pointer, self._indirect_offset(op), item), align

    def _indirect_offset(self, op: vec.LoadOp | vec.StoreOp) -> Value:
        count, stride = map(self.indices(op).value, op.among.data if op.among else ())
        return self.f.binary("mul", self.position(op, count), stride)

    def position(self, op: vec.LoadOp | vec.StoreOp, count: Value) -> Value:
        """Emits the place that a gather or a scatter picks among `count`."""
        return self.clamped(self.picked_index(op), count)

    def picked_index(self, op: vec.LoadOp | vec.StoreOp) -> Value:
        return self.f.emit("i64", f"freeze {self.f.elements(self.values[op.values[-1]])[0]}")

    def clamped(self, index: Value, count: Value) -> Value:
        """Counts a negative index from the end, and keeps the result in range. Both may be
        vectors."""
        f, type_ = self.f, index.type
        zero, suffix = Value(type_, "zeroinitializer"), ir.suffix(type_)
        last = f.binary("add", count, Value(type_, "-1" if type_ == "i64" else "splat (i64 -1)"))
        index = f.select(f.compare("icmp slt", index, zero), f.binary("add", index, count), index)
        index = f.call(type_, f"llvm.smin.{suffix}", index, last)
        return f.call(type_, f"llvm.smax.{suffix}", index, zero)

    def _load_part(self, type_: str, pointer: Value, count: int, align: int) -> Value:
        lanes, item = ir.split(type_)
        if count >= lanes:
            size = lanes * ir.bits(item)
            as_word = item in ("i8", "i16") and size in (16, 32, 64)
            return self.f.convert(
                "bitcast", self.f.load(f"i{size}" if as_word else type_, pointer, align), type_
            )
        if self.masks_part(type_, count):
            return self.load_first(type_, pointer, i64(count), align)
        part = self.f.load(ir.vector(count, item), pointer, ir.bits(item) // 8)
        zeros = Value(part.type, "zeroinitializer")
        return self.f.shuffle(part, zeros, [min(lane, count) for lane in range(lanes)])

    def _store(self, op: vec.StoreOp) -> None:
        value, lanes = self.values[op.value], lanes_of(op.value)
        value = self.f.convert(
            "zext", value, ir.vector(lanes, arithmetic.stored(dtype_of(op.value)))
        )
        pointer, align = self._pointer(op, lanes)
        first = op.first.data[0] if op.first else Expr.of(lanes)
        if 0 < (first.constant or 0) < lanes and self.masks_part(value.type, first.offset):
            self.store_first(value, pointer, i64(first.offset), align)
        elif first.constant is not None:
            if 0 < first.constant < lanes:
                value = self.f.shuffle(value, None, range(first.constant))
            if first.constant > 0:
                self.f.store(value, pointer, align)
        elif first.divisor % lanes == 0:
            any_lane = self.indices(op).holds((first - 1,))
            self.f.branch(any_lane, lambda: self.f.store(value, pointer, align), lambda: None)
        else:
            self.store_first(value, pointer, self.indices(op).value(first), align)

    def _loop(self, op: scf.ForOp) -> Values:
        block, start = op.body.block, self.inputs(op)[3:]  # after the bounds and the step
        hint, count = block.args[0].name_hint, self.values[op.ub]

        def body(step: Value, carried: Values) -> Values:
            return self.run(block, [step, *carried])

        return self.f.loop(
            hint, count, start, body, always=bool(start) and at_most(1, index_expr(op.ub))
        )

    def _branch(self, op: scf.IfOp) -> Values:
        then, otherwise = op.true_region.block, op.false_region.blocks.first
        condition = self.values[op.cond]
        return self.f.branch(
            condition, lambda: self.run(then), lambda: otherwise and self.run(otherwise)
        )


def _space(pointer: Value) -> str:
    return "p" + ("".join(filter(str.isdigit, pointer.type)) or "0")
