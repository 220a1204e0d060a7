"""Translates kernels for an NVIDIA GPU, where a task is a thread block, and plans launches."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from qcc.backends.llvm import ir
from qcc.backends.llvm.ir import Function, Module, Value, i32, i64
from qcc.backends.llvm.translator import Translator
from qcc.backends.ptx import hopper
from qcc.dialects import graph, module, vec
from qcc.dialects.base import Op, expect
from qcc.dialects.types import dtype_of, lanes_of, memory_of
from qcc.dialects.verify import place
from qcc.runtime.launches import ARGUMENT_ALIGNMENT, MAX_BLOCKS, MAX_PARAMETERS, Launch
from qcc.support.errors import InvalidIR, InvalidValue
from qcc.symbolic.expr import ZERO, Expr
from qcc.symbolic.indexing import flatten
from qcc.targets import Atom, Target

_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
Conditions = tuple[tuple[tuple[Expr, ...], bool], ...]


def translate(program: ModuleOp, target: Target, name: str) -> Module:
    result = Module(target.triple, "convergent nounwind")
    result.parts["shared"] = "@qcc_shared = external addrspace(3) global [0 x i8], align 1024"
    sizes, kernels = module.signature(program).sizes, module.kernels(program)
    planned = {launch.kernel: launch for launch in launches(program, name)}
    for kernel, function in kernels.items():
        if launch := planned.get(f"{name}_{kernel}"):
            limit = target.device.shared_bytes if target.device else 0
            expect(
                launch.shared_bytes <= limit, f"{kernel} needs over {limit} bytes of shared memory"
            )
            _check_parameters(kernel, len(launch.buffers) + len(sizes))
            _define_kernel(result, launch, function, target, sizes)
    return result


def _check_parameters(kernel: str, count: int) -> None:
    if count > MAX_PARAMETERS:
        raise InvalidValue(
            f"{kernel} takes {count} arrays and run-time sizes, and CUDA's 4 KiB of kernel "
            f"parameters hold {MAX_PARAMETERS}; stack some inputs into one array, or split the "
            "program"
        )


def launches(program: ModuleOp, name: str) -> list[Launch]:
    block, kernels = module.entry(program).body.block, module.kernels(program)
    bases = [*block.args, *(op.result for op in block.ops if isinstance(op, graph.ConstantOp))]

    def located(buffer: SSAValue) -> tuple[int, Expr]:
        if isinstance(buffer.owner, vec.PlaceOp):
            return len(bases), buffer.owner.offset.data[0]
        return bases.index(buffer), ZERO

    return [
        Launch(
            f"{name}_{op.kernel.data}",
            op.tasks.data[0],
            op.thread_count,
            module.placed_bytes(kernels[op.kernel.data]).at({}),
            tuple(map(located, op.buffers)),
            conditions,
        )
        for op, conditions in _guarded_launches(block, ())
    ]


def _guarded_launches(
    block: Block, conditions: Conditions
) -> Iterator[tuple[vec.LaunchOp, Conditions]]:
    passive = graph.ConstantOp | graph.RequireOp | graph.AssertOp | vec.PlaceOp | vec.TestOp
    for op in block.ops:
        if isinstance(op, vec.LaunchOp):
            yield op, conditions
        elif isinstance(op, scf.IfOp):
            predicates = cast(Op, op.cond.owner).exprs("predicates")
            for region, holds in zip(op.regions, (True, False), strict=True):
                for inner in region.blocks:
                    yield from _guarded_launches(inner, (*conditions, (predicates, holds)))
        elif not isinstance(op, passive | scf.YieldOp | func.ReturnOp):
            raise InvalidIR(f"{place(op)}{op.name} cannot run outside a GPU's kernels")


def _define_kernel(
    result: Module, launch: Launch, kernel: func.FuncOp, target: Target, sizes: Sequence[str]
) -> None:
    bounds = f' "nvvm.maxntid"="{launch.threads}" "nvvm.minctasm"="1"'
    f, block = Function(result, launch.kernel, "ptx_kernel void", bounds), kernel.body.block
    known = {size: f.parameter("i64", size) for size in sizes}
    written = {op.buffer for op in kernel.walk() if isinstance(op, vec.StoreOp)}
    buffers = [
        f.parameter(_GLOBAL, arg.name_hint, "noalias" if arg in written else "noalias readonly")
        for arg in block.args[1:]
    ]
    asynchronous = any(isinstance(op, vec.DescribeOp) for op in kernel.walk())
    _Kernel(f, target, known, asynchronous).run(
        block, [_special_register(f, "ctaid.x", MAX_BLOCKS), *buffers]
    )
    f.finish()


def _special_register(f: Function, register: str, limit: int) -> Value:
    """Reads a special register. Its range lets LLVM do most index arithmetic in 32 bits."""
    call = f.declare("i32", f"llvm.nvvm.read.ptx.sreg.{register}", ())
    value = f.emit("i32", call.replace("call", f"call range(i32 0, {limit})", 1))
    return f.convert("zext", value, "i64")


class _Kernel(Translator):
    def __init__(self, f: Function, target: Target, sizes: dict[str, Value], asynchronous: bool):
        super().__init__(f, target, sizes)
        self.asynchronous = asynchronous
        shared = Value(_SHARED, "@qcc_shared")
        self.handlers |= {
            vec.PlaceOp: lambda op: self.indices().address(shared, "i8", op.offset.data[0]),
            vec.ThreadOp: lambda op: _special_register(f, "tid.x", op.count.data),
            vec.BarrierOp: lambda op: self._barrier(),
            vec.CommitOp: lambda op: self._nvvm("cp.async.commit.group"),
            vec.WaitOp: lambda op: self._nvvm("cp.async.wait.group", i32(op.pending.data)),
            vec.CopyOp: self._copy,
            vec.LoadMatricesOp: self._load_matrices,
        }
        if any(atom.reads_in_place for atom in target.atoms):
            self.handlers |= {
                vec.DescribeOp: self._describe,
                vec.MbarrierInitOp: self._init_mbarriers,
                vec.BulkCopyOp: self._bulk_copy,
                vec.MbarrierWaitOp: self._wait_mbarrier,
            }

    def _barrier(self) -> None:
        if self.asynchronous:
            hopper.fence(self.f)
        self._nvvm("barrier.cta.sync.aligned.all", i32(0))

    def _in_first_thread(self, build: Callable[[], None]) -> None:
        self.f.branch(
            self.f.compare("icmp eq", _special_register(self.f, "tid.x", 1024), i64(0)),
            build,
            lambda: None,
        )

    def _describe(self, op: vec.DescribeOp) -> Value:
        origin = flatten(op.at.data, memory_of(op.buffer).shape)
        return hopper.describe(self.f, self.address(op, op.buffer, origin))

    def _init_mbarriers(self, op: vec.MbarrierInitOp) -> None:
        def initialize() -> None:
            for slot in range(memory_of(op.mbarriers).elements.at({})):
                hopper.init_mbarrier(self.f, self.address(op, op.mbarriers, Expr.of(slot)))

        self._in_first_thread(initialize)
        self._barrier()

    def _bulk_copy(self, op: vec.BulkCopyOp) -> None:
        (slot,), size = op.to.data, op.count * dtype_of(op.source).itemsize
        source = self.address(op, op.source, op.at.data[0])
        target = self.address(op, op.buffer, slot * op.count)
        mbarrier = self.address(op, op.mbarriers, slot)
        self._in_first_thread(lambda: hopper.copy(self.f, source, target, size, mbarrier))

    def _wait_mbarrier(self, op: vec.MbarrierWaitOp) -> None:
        number = self.indices(op).value(op.phase.data[0])
        hopper.wait(self.f, self.address(op, op.mbarriers, op.at.data[0]), number)

    def _nvvm(self, name: str, *arguments: Value) -> None:
        self.f.call("void", f"llvm.nvvm.{name}", *arguments)

    def mma(self, atom: Atom, lhs: Value, rhs: Value, acc: Value) -> Value:
        if atom.form == "warpgroup" and atom.intrinsic:
            return hopper.multiply(self.f, atom, lhs, rhs, acc)
        return super().mma(atom, lhs, rhs, acc)

    def alignment(self, buffer: SSAValue, offset: Expr, lanes: int) -> int:
        """Returns an access's alignment. It never exceeds the access's size, because LLVM would
        take that as permission to read past the end."""
        elements = math.gcd(offset.divisor, lanes)
        return math.gcd(ARGUMENT_ALIGNMENT, elements * dtype_of(buffer).itemsize)

    def _copy(self, op: vec.CopyOp) -> None:
        item, count = dtype_of(op.source).itemsize, op.count.data
        source = self.address(op, op.source, op.at.data[0])
        target = self.address(op, op.buffer, op.to.data[0])
        # Only 16-byte copies may bypass L1, which they would just pollute.
        name = f"cp.async.{'cg' if count * item == 16 else 'ca'}.shared.global.{count * item}"
        if op.first is None:
            return self._nvvm(name, target, source)
        indices = self.indices(op)
        first = indices.binary("smax", indices.value(op.first.data[0] * item), i64(0))
        size = indices.binary("smin", first, i64(count * item))
        self._nvvm(
            f"{name}.s", target, source, self.f.invariant("i32", f"trunc {size} to i32", size)
        )

    def _load_matrices(self, op: vec.LoadMatricesOp) -> Value:
        dtype, lanes = dtype_of(op.result), lanes_of(op.result)
        count = lanes * dtype.itemsize // 4
        name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}.b16.p3"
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


def _load_if(f: Function, condition: Value, type_: str, pointer: Value) -> Value:
    """Emits a predicated scalar load, which gives zero if the condition is false."""
    align, zero = ir.bits(type_) // 8, Value(type_, "zeroinitializer")
    return f.branch(condition, lambda: [f.load(type_, pointer, align)], lambda: [zero])[0]


def _store_if(f: Function, condition: Value, value: Value, pointer: Value) -> None:
    f.branch(condition, lambda: f.store(value, pointer, ir.bits(value.type) // 8), lambda: None)
