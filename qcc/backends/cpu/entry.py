"""The two functions that a CPU program exports: `NAME_workspace_size` and `NAME_run`.

The second checks its arguments, and then runs the plan (`runner`). `runtime/abi.py` lists what it
takes after its pool.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce

from xdsl.dialects.builtin import ModuleOp

from qcc.backends import planning
from qcc.backends.cpu import heap, kernels
from qcc.backends.cpu.launching import NULL, POOL_FUNCTION, POOL_THREADS, define_launch
from qcc.backends.cpu.limits import may_exceed
from qcc.backends.cpu.runner import Runner, has_late_scratch
from qcc.backends.llvm.indices import Indices
from qcc.backends.llvm.ir import Function, Module, Value, i32, i64
from qcc.dialects import module, vec
from qcc.dialects.base import expect
from qcc.dialects.types import BufferType, memory_of
from qcc.runtime import abi, plan
from qcc.runtime.abi import Workspace
from qcc.runtime.executable import constant_symbol
from qcc.runtime.signature import MAX_MAGNITUDE, Signature
from qcc.support.arrays import ALIGNMENT
from qcc.symbolic.constants import Constant
from qcc.symbolic.expr import ZERO, Expr, Var, product, round_up
from qcc.symbolic.indexing import envelope
from qcc.symbolic.shapes import MAX_ELEMENTS
from qcc.targets import Target

_POOL_BYTES = 32
_WORTH_PREFETCHING = 2**16


def scratch(program: ModuleOp) -> Expr:
    return reduce(envelope, map(module.placed_bytes, module.kernels(program).values()), ZERO)


def constants(program: ModuleOp, name: str) -> dict[str, Constant]:
    """Returns the data of each constant, by its symbol."""
    ops = enumerate(planning.constants(program))
    return {constant_symbol(name, number): op.elements.data for number, op in ops}


def _large_constants(program: ModuleOp, first_base: int) -> dict[int, int]:
    sizes = (memory_of(op.result).bytes.at({}) for op in planning.constants(program))
    return {base: size for base, size in enumerate(sizes, first_base) if size >= _WORTH_PREFETCHING}


@dataclass(frozen=True)
class Entry:
    program: ModuleOp
    target: Target
    name: str
    is_exported: bool = False
    """Whether C calls it, through `dispatch`, and not this process."""
    timer: str | None = None
    """Names an array in which each launch adds up its nanoseconds and its runs."""
    routines: Mapping[str, Expr] | None = None
    """The routines that are compiled separately, in order, each with the scratch that it needs."""

    @cached_property
    def signature(self) -> Signature:
        return module.signature(self.program)

    @cached_property
    def steps(self) -> plan.Steps:
        return planning.plan_of(self.program, f"{self.name}.", self.routines)

    @cached_property
    def workspace(self) -> Workspace:
        launches = (s for s in plan.walk(self.steps) if isinstance(s, plan.Launch | plan.Routine))
        sizes = (s.local_bytes for s in launches if not has_late_scratch(s, self.signature))
        arena = module.placed_bytes(module.entry(self.program))
        stride = kernels.scratch_stride(reduce(envelope, dict.fromkeys(sizes), ZERO))
        return Workspace(round_up(arena, ALIGNMENT), stride)

    def translate(self) -> Module:
        """Returns the program as an LLVM module. It only declares the constants: the loader or the
        exporter supplies their data."""
        self.define(result := kernels.new_module(self.target))
        return result

    def define(self, result: Module) -> None:
        name, linkage = self.name, "internal " if self.is_exported else ""
        for symbol in constants(self.program, name):
            result.parts[symbol] = f"@{symbol} = external constant i8, align {ALIGNMENT}"
        for kernel, function in module.kernels(self.program).items():
            sizes = self.signature.all_sizes
            kernels.define_kernel(result, f"{name}.{kernel}", function, self.target, sizes)
        f = Function(result, f"{name}_workspace_size", f"{linkage}i64")
        checks = _Checks(f, self)
        pool = f.parameter("ptr", "pool")
        checks.check_sizes(i64(0))
        f.finish(checks.workspace_bytes(checks.count_threads(pool)))
        define_launch(result, f"{name}.launch")
        if self.signature.allocates:
            heap.define_heap(result, name)
        self._define_run(Function(result, f"{name}_run", f"{linkage}i32"))

    def _define_run(self, f: Function) -> None:
        block, signature = module.entry(self.program).body.block, self.signature
        expect(all(isinstance(t, BufferType) for t in block.arg_types), "`tile` must run first")
        arrays = [f.parameter("ptr", arg.name_hint) for arg in block.args]
        checks = _Checks(f, self)
        memory, available = f.parameter("ptr", "workspace"), f.parameter("i64", "workspace_bytes")
        pool = f.parameter("ptr", "pool")
        extras = {name: f.parameter("ptr", name) for name in signature.extras(self.is_exported)}
        checks.check_sizes(i32(abi.INVALID_SIZE))
        checks.check_pool(pool)
        threads = checks.count_threads(pool)
        needed = checks.workspace_bytes(threads)
        for pointer, argument in zip(arrays, block.args, strict=True):
            count = memory_of(argument).elements
            checks.check_pointer(
                pointer, i64(1) if signature.is_late(count) else checks.value(count)
            )
        checks.check_pointer(memory, needed)
        if allocator := extras.get(abi.ALLOCATOR):
            checks.check_allocator(allocator)
        f.return_if(f.compare("icmp ult", available, needed), i32(abi.INVALID_SIZE))
        symbols = [Value("ptr", f"@{symbol}") for symbol in constants(self.program, self.name)]
        bases = [*arrays, *symbols, heap.aligned(f, memory)]
        runner = Runner(f, self.name, signature, self.steps, bases, threads, pool, extras)
        if not self.is_exported:
            runner.statuses = {item: status for status, item in plan.failures(self.steps).items()}
            runner.weights = _large_constants(self.program, len(arrays))
        runner.timer = (self.timer, itertools.count()) if self.timer else None
        runner.run_all(checks.sizes, self.workspace)


class _Checks:
    """Declares a function's sizes as its next parameters, and checks its arguments."""

    def __init__(self, f: Function, entry: Entry):
        self._f, self._entry = f, entry
        self.sizes = {size: f.parameter("i64", size) for size in entry.signature.sizes}

    def _size(self, var: Var) -> Value:
        return self.sizes[str(var.key)]

    def value(self, size: Expr) -> Value:
        return Indices(self._f, self._size).value(size)

    def check_sizes(self, status: Value) -> None:
        f, signature = self._f, self._entry.signature
        for size in self.sizes.values():
            f.return_if(f.compare("icmp ugt", size, i64(MAX_ELEMENTS)), status)
        block = module.entry(self._entry.program).body.block
        buffers = (*block.args, *(op.result for op in block.ops if isinstance(op, vec.PlaceOp)))
        limits = dict.fromkeys(signature.magnitudes, MAX_MAGNITUDE)
        limits |= {product(memory_of(buffer).shape): MAX_ELEMENTS for buffer in buffers}
        for value, limit in limits.items():
            if value.constant is None and not signature.is_late(value):
                f.return_if(may_exceed(f, value, limit, self._size), status)
        predicates = tuple(requirement.margin for requirement in signature.requirements)
        f.return_if(f.negated(Indices(f, self._size).holds(predicates)), status)

    def check_pointer(self, pointer: Value, length: Value) -> None:
        f = self._f
        missing = f.compare("icmp eq", pointer, NULL), f.compare("icmp ne", length, i64(0))
        f.return_if(f.binary("and", *missing), i32(abi.NULL_POINTER))

    def check_allocator(self, allocator: Value) -> None:
        self.check_pointer(allocator, i64(1))
        for field in (heap.ALLOCATE, heap.RELEASE):
            self.check_pointer(self._f.load("ptr", kernels.slot(self._f, allocator, field)), i64(1))

    def check_pool(self, pool: Value) -> None:
        f = self._f

        def check() -> None:
            is_short = f.compare("icmp ult", f.load("i64", pool), i64(_POOL_BYTES))
            f.return_if(is_short, i32(abi.INVALID_SIZE))
            function = f.load("ptr", kernels.slot(f, pool, POOL_FUNCTION))
            self.check_pointer(function, f.binary("sub", self.count_threads(pool), i64(1)))

        f.branch(f.compare("icmp ne", pool, NULL), check, lambda: None)

    def count_threads(self, pool: Value) -> Value:
        f = self._f

        def pool_threads() -> list[Value]:
            threads = f.load("i32", kernels.slot(f, pool, POOL_THREADS), 4)
            return [f.call("i64", "llvm.smax.i64", f.convert("sext", threads, "i64"), i64(1))]

        return f.branch(f.compare("icmp eq", pool, NULL), lambda: [i64(1)], pool_threads)[0]

    def workspace_bytes(self, threads: Value) -> Value:
        indices = Indices(self._f, lambda var: threads if var == abi.THREADS else self._size(var))
        return indices.value(self._entry.workspace.bytes)
