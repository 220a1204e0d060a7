"""Translates one kernel for Hopper, which adds wgmma, bulk copies, mbarriers and warp roles."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from xdsl.dialects import func

from qcc.backends.llvm.ir import Function, Value, Values, i64
from qcc.backends.planning import tensor_map
from qcc.backends.ptx import hopper
from qcc.backends.ptx.kernel import Kernel, special_register
from qcc.dialects import roles, vec
from qcc.dialects.base import Op, expect
from qcc.dialects.pointwise import LiteralOp
from qcc.dialects.types import memory_of
from qcc.runtime.plan import Launch
from qcc.symbolic.expr import Expr
from qcc.symbolic.layout import Storage
from qcc.targets import Target
from qcc.targets.target import Device


class HopperKernel(Kernel):
    def __init__(
        self, f: Function, target: Target, sizes: dict[str, Value], op: func.FuncOp, launch: Launch
    ):
        super().__init__(f, target, sizes)
        self.threads, self.first, self.is_alone = launch.threads, 0, False
        """The block's count of threads, the current role's first, and whether that is its only."""
        self.asynchronous = any(isinstance(inner, vec.DescribeOp) for inner in op.walk())
        by_value = 'byval([128 x i8]) align 64 "nvvm.grid_constant"'
        self.maps = {view: f.parameter("ptr", "map", by_value) for view in launch.maps}
        self.handlers |= {
            vec.ThreadOp: self._thread,
            vec.MmaOp: self._product,
            vec.DescribeOp: self._describe,
            vec.MbarrierInitOp: self._init_mbarriers,
            vec.BulkCopyOp: self._bulk_copy,
            vec.MbarrierWaitOp: self._wait_mbarrier,
            roles.RoleOp: self._role,
            roles.TensorCopyOp: self._tensor_copy,
            roles.MbarrierArriveOp: self._arrive,
            roles.AwaitOp: lambda op: hopper.finish_multiplying(
                f, self.inputs(op), op.pending.data
            ),
        }

    def _barrier(self) -> None:
        if self.asynchronous:
            hopper.fence(self.f)
        super()._barrier()

    def _thread(self, op: vec.ThreadOp) -> Value:
        number = special_register(self.f, "tid.x", self.first + op.count.data)
        return self.f.binary("sub", number, i64(self.first)) if self.first else number

    def _is_among(self, first: int, count: int) -> Value:
        number = self.f.binary("sub", special_register(self.f, "tid.x", self.threads), i64(first))
        return self.f.compare("icmp ult", number, i64(count))

    def _in_first_thread(self, build: Callable[[], None]) -> None:
        if self.is_alone:
            return build()
        self.f.branch(self._is_among(self.first, 1), build, lambda: None)

    def _role(self, op: roles.RoleOp) -> None:
        f, first, count = self.f, op.first.data, op.thread_count
        whole = -(-count // roles.WARPGROUP) * roles.WARPGROUP
        expect(first + whole <= self.threads, f"role {op.label.data} is beyond its task's threads")

        def in_its_warpgroups() -> None:
            if op.registers:
                pool = cast(Device, self.target.device).registers
                hopper.set_registers(f, op.registers.data, op.registers.data > pool // self.threads)
            if count < whole:
                f.return_if(self._is_among(first + count, whole))
            self.first, self.is_alone = first, count == 1
            self.run(op.block)
            # With no path from one role to the next, ptxas gives each its own registers.
            f.do("ret void")
            f.label(f.fresh("unreachable"))

        f.branch(self._is_among(first, whole), in_its_warpgroups, lambda: None)

    def _describe(self, op: vec.DescribeOp) -> Value:
        # The hardware applies the swizzle, so the corner's address has none.
        memory = memory_of(op.buffer)
        origin = replace(cast(Storage, memory.storage), swizzle=None).offset(op.at.data)
        slab = memory.shape[-2].at({}) * hopper.LINE_BYTES if op.transposed else 0
        return hopper.describe(self.f, self.address(op, op.buffer, origin), slab)

    def _product(self, op: vec.MmaOp) -> Value:
        atom, (lhs, rhs, acc) = self.target.atom(op.atom.data), self.inputs(op)
        if op.deferred:
            is_zero = isinstance(op.acc.owner, LiteralOp) and not op.acc.owner.value.data.bits
            start = None if is_zero else acc
            return hopper.start_multiplying(self.f, atom, lhs, rhs, start, acc.type)
        if atom.reads_in_place:
            transposed = "transposed" in cast(Op, op.rhs.owner).properties
            return hopper.multiply(self.f, atom, lhs, rhs, acc, transposed)
        return self.mma(atom, lhs, rhs, acc)

    def _init_mbarriers(self, op: vec.MbarrierInitOp) -> None:
        def initialize() -> None:
            for slot, count in enumerate(op.arrivals):
                hopper.init_mbarrier(self.f, self.address(op, op.mbarriers, Expr.of(slot)), count)

        self._in_first_thread(initialize)
        self._barrier()

    def _slot(self, op: vec.BulkCopyOp | roles.TensorCopyOp) -> tuple[Value, int, Value]:
        """Returns the address, the bytes and the mbarrier of the slot that a copy fills."""
        (slot,), ring = op.to.data, memory_of(op.buffer)
        count = (ring.elements // ring.shape[0]).at({})
        target = self.address(op, op.buffer, slot * count)
        return target, count * ring.dtype.itemsize, self.address(op, op.mbarriers, slot)

    def _bulk_copy(self, op: vec.BulkCopyOp) -> None:
        source, slot = self.address(op, op.source, op.at.data[0]), self._slot(op)
        self._in_first_thread(lambda: hopper.copy(self.f, source, *slot))

    def _tensor_copy(self, op: roles.TensorCopyOp) -> None:
        corner: Values = [self.indices(op).value(index) for index in op.at.data]
        view, slot = self.maps[tensor_map(op)], self._slot(op)
        self._in_first_thread(lambda: hopper.copy_box(self.f, view, corner, *slot))

    def _wait_mbarrier(self, op: vec.MbarrierWaitOp) -> None:
        number = self.indices(op).value(op.phase.data[0])
        hopper.wait(self.f, self.address(op, op.mbarriers, op.at.data[0]), number)

    def _arrive(self, op: roles.MbarrierArriveOp) -> None:
        is_first = self.f.compare("icmp eq", special_register(self.f, "laneid", 32), i64(0))
        hopper.arrive(self.f, self.address(op, op.mbarriers, op.at.data[0]), is_first)
