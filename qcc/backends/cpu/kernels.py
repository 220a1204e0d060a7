"""Kernels for a CPU. Each is a function that runs one task, and a worker that claims tasks."""

from collections.abc import Callable, Sequence
from functools import cache
from time import CLOCK_MONOTONIC

from xdsl.dialects import scf
from xdsl.dialects.builtin import VectorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from qcc.backends.cpu import matrix_registers
from qcc.backends.llvm import arithmetic, ir
from qcc.backends.llvm.ir import Function, Module, Value, Values, i32, i64
from qcc.backends.llvm.translator import Translator
from qcc.dialects import vec
from qcc.dialects.base import Op
from qcc.dialects.pointwise import LiteralOp
from qcc.dialects.types import dtype_of, lanes_of
from qcc.support.arrays import ALIGNMENT
from qcc.symbolic.expr import Expr, round_up
from qcc.targets import Atom, Target
from qcc.targets.cpu import X86

# A launch's block of arguments, in 64-bit slots.
TASKS, WORKERS, SCRATCH, SCRATCH_STRIDE, FIRST_ARGUMENT = range(5)

COUNTER_BYTES = 128
"""Each worker's scratch starts with a counter, in a pair of cache lines of its own."""
_BURST, _FEW_LANES = 8, 4
_CLAIMS = 64
"""A range of many tasks is claimed in about this many chunks."""
_X86_WITHOUT_TIMINGS = "i586"
"""Given a CPU's latencies, LLVM's scheduler hoists a tile's loads until they spill. It has none for
this one, so it keeps the order that `cleanup` chose. The instruction set is not affected."""
_X86_TUNING = ("macrofusion", "idivq-to-divl", "fast-dpwssd")
"""The features that tuning for that CPU would otherwise lose. Without the last, LLVM splits
`vpdpwssd` into a product and a sum, to shorten a latency that a tile hides anyway."""


def new_module(target: Target) -> Module:
    return Module(target.triple, attributes(target))


def attributes(target: Target) -> str:
    is_x86 = target.triple == X86
    features = (*target.features, *_X86_TUNING * is_x86)
    values = {
        "target-cpu": target.cpu,
        "target-features": ",".join(f"+{feature}" for feature in features),
        "min-legal-vector-width": 8 * target.vector_bytes,  # or 512-bit operations are split
        "frame-pointer": "all",  # or the stack is not aligned, and spills straddle cache lines
        "probe-stack": "inline-asm",
    }
    if is_x86:
        values["tune-cpu"] = _X86_WITHOUT_TIMINGS
    return " ".join(["nounwind", *(f'"{key}"="{value}"' for key, value in values.items())])


def scratch_stride(local_bytes: Expr) -> Expr:
    return round_up(local_bytes + COUNTER_BYTES, ALIGNMENT)


def slot(f: Function, block: Value, number: int) -> Value:
    return f.advance(block, i64(number), "i64")


def now(f: Function) -> Value:
    """Emits a read of the monotonic clock, in nanoseconds."""
    if "now" not in f.module.parts:
        clock = Function(f.module, "now", "internal i64")
        time = clock.emit("ptr", "alloca [2 x i64]")
        clock.call("i32", "clock_gettime", i32(CLOCK_MONOTONIC), time)
        seconds, rest = (clock.load("i64", slot(clock, time, n)) for n in (0, 1))
        clock.finish(clock.binary("add", clock.binary("mul", seconds, i64(10**9)), rest))
    return f.call("i64", "now")


def count_time(f: Function, symbol: str, kernel: int, started: Value) -> None:
    f.module.parts[symbol] = f"@{symbol} = external global i64"
    for number, amount in enumerate((f.binary("sub", now(f), started), i64(1)), 2 * kernel):
        counter = slot(f, Value("ptr", f"@{symbol}"), number)
        f.store(f.binary("add", f.load("i64", counter), amount), counter)


def define_kernel(
    module: Module, name: str, kernel: FuncOp, target: Target, sizes: Sequence[str]
) -> None:
    f, block = Function(module, name, "internal void"), kernel.body.block
    task, scratch = f.parameter("i64", "task"), f.parameter("ptr", "scratch", "noalias align 64")
    known = {size: f.parameter("i64", size) for size in sizes}
    buffers = [f.parameter("ptr", arg.name_hint, "noalias") for arg in block.args[1:]]
    _translator_for(kernel, target)(f, target, known, scratch).run(block, [task, *buffers])
    f.finish()
    _define_worker(module, name, ["i64"] * len(sizes) + ["ptr"] * len(buffers))


def _translator_for(kernel: FuncOp, target: Target) -> "type[_Kernel]":
    ops = list(kernel.walk())
    scatters = any(isinstance(op, vec.StoreOp) and op.among for op in ops)
    if scatters and not any(isinstance(op, vec.MmaOp) for op in ops):
        return _ScatterKernel
    return _TileKernel if any(atom.registers for atom in target.atoms) else _Kernel


def _define_worker(module: Module, kernel: str, types: list[str]) -> None:
    """Defines the function that each thread runs. A worker first takes its own range of tasks, so
    it follows one stream of weights, call after call. Then it steals from the others' ranges, so a
    slow or late thread delays nobody."""
    f = Function(module, f"{kernel}.worker", "internal void")
    block = f.parameter("ptr", "arguments")
    worker = f.convert("zext", f.parameter("i32", "worker"), "i64")
    tasks, workers, stride = (
        f.load("i64", slot(f, block, n)) for n in (TASKS, WORKERS, SCRATCH_STRIDE)
    )
    base = f.load("ptr", slot(f, block, SCRATCH))
    scratch = f.advance(f.advance(base, f.binary("mul", worker, stride)), i64(COUNTER_BYTES))
    arguments = [f.load(type_, slot(f, block, FIRST_ARGUMENT + n)) for n, type_ in enumerate(types)]
    # An atomic instruction waits for all earlier stores, which tiny tasks cannot afford each time.
    claims = f.select(f.compare("icmp eq", workers, i64(1)), i64(1), i64(_CLAIMS))
    share = f.binary("add", f.binary("udiv", tasks, f.binary("mul", claims, workers)), i64(1))

    def run(task: Value) -> list[Value]:
        f.call("void", kernel, task, scratch, *arguments)
        return []

    def drain(step: Value, _: object) -> list[Value]:
        owner = f.binary("urem", f.binary("add", worker, step), workers)
        first, end = (
            f.binary("udiv", f.binary("mul", f.binary("add", owner, i64(n)), tasks), workers)
            for n in (0, 1)
        )
        counter = f.advance(base, f.binary("mul", owner, stride))
        f.enter("claim")
        task = f.binary("add", first, f.emit("i64", f"atomicrmw add {counter}, {share} monotonic"))
        f.do(f"br {f.compare('icmp slt', task, end)}, label %run, label %drained")
        f.label("run")
        count = f.call("i64", "llvm.smin.i64", share, f.binary("sub", end, task))
        f.loop("task", count, [], lambda n, _: run(f.binary("add", task, n)))
        f.do("br label %claim")
        f.label("drained")
        return []

    f.loop("range", workers, [], drain)
    f.finish()


def _count_prefetches(block: Block) -> int:
    return sum(isinstance(op, vec.PrefetchOp) for op in block.ops)


class _Kernel(Translator):
    def __init__(self, f: Function, target: Target, sizes: dict[str, Value], scratch: Value):
        super().__init__(f, target, sizes)
        self.handlers[vec.PlaceOp] = lambda op: self.indices().address(
            scratch, "i8", op.offset.data[0]
        )
        self.handlers[vec.PrefetchOp] = self._prefetch
        self._prefetches = cache(_count_prefetches)
        self._positions: dict[tuple[Block | None, SSAValue, Value], Value] = {}

    def address(self, op: Op, buffer: SSAValue, offset: Expr) -> Value:
        item, varying = arithmetic.stored(dtype_of(buffer)), offset - offset.offset
        pointer = self.indices(op).address(self.values[buffer], item, varying, freeze=True)
        if not offset.offset:
            return pointer
        # This stays by its access. Hoisted, it would hold a register if the access is masked.
        return self.f.emit("ptr", f"getelementptr {item}, {pointer}, {i64(offset.offset)}")

    def position(self, op: vec.LoadOp | vec.StoreOp, count: Value) -> Value:
        """Clamps a whole vector of indices at once, if this one is a lane of it."""
        lane = op.values[-1].owner
        if not isinstance(lane, vec.ShuffleOp) or len(lane.operands) > 1:
            return super().position(op, count)
        if lanes_of(source := lane.operands[0]) < _FEW_LANES:
            return super().position(op, count)
        f, key = self.f, (op.parent, source, count)
        if key not in self._positions:
            indices = f.emit(self.values[source].type, f"freeze {self.values[source]}")
            self._positions[key] = self.clamped(indices, f.broadcast(count, lanes_of(source)))
        return f.emit("i64", f"extractelement {self._positions[key]}, i32 {lane.lanes.data[0]}")

    def _prefetch(self, op: vec.PrefetchOp) -> None:
        read, locality, data = i32(0), i32(4 - op.level.data), i32(1)
        pointer = self.address(op, op.buffer, op.at.data[0])
        self.f.call("void", "llvm.prefetch.p0", pointer, read, locality, data)
        if self._prefetches(op.parent) > _BURST:
            # This is no instruction. Without it, LLVM may gather the prefetches in one place.
            self.f.do('fence syncscope("singlethread") acq_rel')

    def _has_masks(self, type_: str) -> bool:
        smallest = self.target.smallest_masked
        return smallest is not None and ir.bits(ir.split(type_)[1]) >= 8 * smallest

    def masks_part(self, type_: str, count: int) -> bool:
        return self.target.smallest_masked == 1 and count.bit_count() > 1

    def load_first(self, type_: str, pointer: Value, first: Value, align: int) -> Value:
        if self._has_masks(type_):
            return super().load_first(type_, pointer, first, align)
        name = f"load_first.{ir.suffix(type_)}"
        return self._through_helper(
            type_, name, lambda inner, *at: inner.load_first(type_, *at, align), pointer, first
        )

    def store_first(self, value: Value, pointer: Value, first: Value, align: int) -> None:
        if self._has_masks(value.type):
            return super().store_first(value, pointer, first, align)
        name = f"store_first.{ir.suffix(value.type)}"
        self._through_helper(
            "void", name, lambda inner, *at: inner.store_first(*at, align), value, pointer, first
        )

    def _through_helper(
        self, type_: str, name: str, body: Callable[..., Value | None], *arguments: Value
    ) -> Value:
        """Calls a masked access through a helper function. Without a masked instruction LLVM
        branches on every lane, so only one copy of that code is kept."""
        name = f"{self.f.name.rpartition('.')[0]}.{name}"  # each target of an object has its own
        if name not in self.f.module.parts:
            helper = Function(self.f.module, name, f"internal {type_}", " noinline")
            parameters = [helper.parameter(value.type, None) for value in arguments]
            helper.finish(body(Translator(helper, self.target, {}), *parameters))
        return self.f.call(type_, name, *arguments)


class _ScatterKernel(_Kernel):
    """Translates a scatter, whose steps are a few instructions each, and may load what the step
    before has stored."""

    def masks_part(self, type_: str, count: int) -> bool:
        return False  # a masked store is not forwarded to a later load

    def position(self, op: vec.LoadOp | vec.StoreOp, count: Value) -> Value:
        """Clamping every index would double a step's time. So a branch leaves that to those that
        are negative or out of range."""
        key = op.parent, op.values[-1], count
        if key not in self._positions:
            index = self.picked_index(op)
            in_range = self.f.compare("icmp ult", index, count)
            (self._positions[key],) = self.f.branch(
                in_range, lambda: [index], lambda: [self.clamped(index, count)], likely=True
            )
        return self._positions[key]


def _vector_type(value: SSAValue) -> str:
    return ir.vector(lanes_of(value), arithmetic.element(dtype_of(value)))


def _is_tile(value: SSAValue) -> bool:
    return isinstance(value.type, VectorType) and matrix_registers.fits(_vector_type(value))


class _TileKernel(_Kernel):
    """Translates a kernel for a CPU with matrix registers. Vectors of their size are loaded into
    them, and stay there through multiplies, loops and branches until they are stored."""

    def __init__(self, f: Function, target: Target, sizes: dict[str, Value], scratch: Value):
        super().__init__(f, target, sizes, scratch)
        self.handlers |= {vec.LoadOp: self._load_tile, vec.StoreOp: self._store_tile}

    def _takes_tiles(self, op: Operation) -> bool:
        if isinstance(op, vec.MmaOp):
            return self.target.atom(op.atom.data).form == "tiles"
        return isinstance(op, scf.ForOp | scf.YieldOp) or (
            isinstance(op, vec.StoreOp) and not op.first
        )

    def _stays_a_tile(self, value: SSAValue) -> bool:
        return all(self._takes_tiles(use.operation) for use in value.uses)

    def define(self, value: SSAValue, result: Value) -> None:
        if result.type == matrix_registers.TILE and not self._stays_a_tile(value):
            result = matrix_registers.as_vector(self.f, result, _vector_type(value))
        super().define(value, result)

    def inputs(self, op: Operation) -> Values:
        if not self._takes_tiles(op):
            return super().inputs(op)
        shapes = (self._shape(op, number) for number in range(len(op.operands)))
        pairs = zip(op.operands, shapes, strict=True)
        return [self._tile(value, shape) if shape else self.values[value] for value, shape in pairs]

    def _shape(self, op: Operation, number: int) -> matrix_registers.Shape | None:
        """Returns the shape of the tile that an op takes as one of its operands, if it takes
        one."""
        if not self._takes_tiles(op):
            return None
        if isinstance(op, vec.MmaOp):
            return matrix_registers.shapes(self.target.atom(op.atom.data))[number]
        return matrix_registers.FULL if _is_tile(op.operands[number]) else None

    def _tile(self, value: SSAValue, shape: matrix_registers.Shape) -> Value:
        if isinstance(op := value.owner, LiteralOp) and op.value.data.bits == 0:
            return matrix_registers.zeros(self.f, shape)
        return matrix_registers.as_tile(self.f, self.values[value], shape)

    def mma(self, atom: Atom, lhs: Value, rhs: Value, acc: Value) -> Value:
        if atom.form == "tiles":
            return matrix_registers.multiply(self.f, atom, lhs, rhs, acc)
        return super().mma(atom, lhs, rhs, acc)

    def _load_tile(self, op: vec.LoadOp) -> Value:
        shapes = {self._shape(use.operation, use.index) for use in op.result.uses}
        if op.first or op.skip or op.among or len(shapes) != 1 or not (shape := shapes.pop()):
            return self._load(op)
        pointer = self.address(op, op.buffer, op.at.data[0])
        return matrix_registers.load(self.f, pointer, shape, op.streaming is not None)

    def _store_tile(self, op: vec.StoreOp) -> None:
        if (value := self.values[op.value]).type != matrix_registers.TILE:
            return self._store(op)
        matrix_registers.store(self.f, value, self.address(op, op.buffer, op.at.data[0]))
