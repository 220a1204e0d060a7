"""The two functions that a CPU program exports: `NAME_workspace_size` and `NAME_run`."""

from collections.abc import Mapping
from functools import cache, partial, reduce

from xdsl.dialects.builtin import ModuleOp

from qcc.backends.cpu import kernels
from qcc.backends.cpu.launching import NULL, POOL_FUNCTION, POOL_THREADS, Launcher, define_launch
from qcc.backends.llvm.ir import Function, Module, Value, i32, i64
from qcc.backends.llvm.translator import Translator
from qcc.dialects import graph, module, tile, vec
from qcc.dialects.base import expect
from qcc.dialects.types import BufferType, memory_of
from qcc.runtime import abi
from qcc.runtime.abi import Workspace
from qcc.runtime.executable import constant_symbol, routine_symbol
from qcc.runtime.signature import MAX_MAGNITUDE
from qcc.support.arrays import ALIGNMENT
from qcc.symbolic.constants import Constant
from qcc.symbolic.expr import ZERO, Expr, Factor, Var, product, round_up
from qcc.symbolic.indexing import envelope
from qcc.symbolic.shapes import MAX_ELEMENTS
from qcc.targets import Target

_POOL_BYTES = 32


Routines = Mapping[str, Expr] | None
"""The routines that are compiled separately, in order, each with the scratch that it needs."""


def scratch(program: ModuleOp) -> Expr:
    return reduce(envelope, map(module.placed_bytes, module.kernels(program).values()), ZERO)


def workspace(program: ModuleOp, routines: Routines = None) -> Workspace:
    largest = reduce(envelope, (routines or {}).values(), scratch(program))
    arena = module.placed_bytes(module.entry(program))
    return Workspace(
        round_up(arena, ALIGNMENT), round_up(largest + kernels.COUNTER_BYTES, ALIGNMENT)
    )


def constants(program: ModuleOp, name: str) -> dict[str, Constant]:
    """Returns the data of each constant, by its symbol."""
    ops = (op for op in module.entry(program).walk() if isinstance(op, graph.ConstantOp))
    return {constant_symbol(name, number): op.elements.data for number, op in enumerate(ops)}


def translate(
    program: ModuleOp,
    target: Target,
    name: str,
    timer: str | None = None,
    routines: Routines = None,
) -> Module:
    """Returns the program as an LLVM module. It only declares the constants: the loader or the
    exporter supplies their data.

    `timer` names an array in which each kernel adds up its nanoseconds and its launches.
    """
    define(result := kernels.new_module(target), program, target, name, "", timer, routines)
    return result


def define(
    result: Module,
    program: ModuleOp,
    target: Target,
    name: str,
    linkage: str,
    timer: str | None = None,
    routines: Routines = None,
) -> None:
    sizes = module.signature(program).sizes
    for symbol in constants(program, name):
        result.parts[symbol] = f"@{symbol} = external constant i8, align {ALIGNMENT}"
    for kernel, function in module.kernels(program).items():
        kernels.define_kernel(result, f"{name}.{kernel}", function, target, sizes)
    f = Function(result, f"{name}_workspace_size", f"{linkage}i64")
    entry = _Entry(
        f, target, {size: f.parameter("i64", size) for size in sizes}, program, name, routines
    )
    pool = f.parameter("ptr", "pool")
    entry.check_sizes(i64(0))
    f.finish(entry.workspace_bytes(entry.count_threads(pool)))
    define_launch(result, f"{name}.launch")
    _define_run(
        Function(result, f"{name}_run", f"{linkage}i32"), program, target, name, timer, routines
    )


def _define_run(
    f: Function, program: ModuleOp, target: Target, name: str, timer: str | None, routines: Routines
) -> None:
    block, sizes = module.entry(program).body.block, module.signature(program).sizes
    expect(all(isinstance(t, BufferType) for t in block.arg_types), "`tile` must run first")
    buffers = [f.parameter("ptr", arg.name_hint) for arg in block.args]
    entry = _Entry(
        f, target, {size: f.parameter("i64", size) for size in sizes}, program, name, routines
    )
    memory, available = f.parameter("ptr", "workspace"), f.parameter("i64", "workspace_bytes")
    entry.pool = f.parameter("ptr", "pool")
    launches = (
        op for op in module.entry(program).walk() if isinstance(op, vec.LaunchOp | tile.CallOp)
    )
    widest = max((len(op.operands) for op in launches), default=0)
    slots = kernels.FIRST_ARGUMENT + len(sizes) + widest
    entry.arguments = f.emit("ptr", f"alloca [{slots} x i64], align 8")
    entry.check_sizes(i32(abi.INVALID_SIZE))
    entry.check_pool()
    entry.threads = entry.count_threads(entry.pool)
    needed = entry.workspace_bytes(entry.threads)
    lengths = [entry.indices().value(memory_of(arg).elements) for arg in block.args]
    for pointer, length in zip((*buffers, memory), (*lengths, needed), strict=True):
        missing = f.compare("icmp eq", pointer, NULL), f.compare("icmp ne", length, i64(0))
        f.return_if(f.binary("and", *missing), i32(abi.NULL_POINTER))
    f.return_if(f.compare("icmp ult", available, needed), i32(abi.INVALID_SIZE))
    negated = f.binary("sub", i64(0), f.convert("ptrtoint", memory, "i64"))
    entry.arena = f.advance(memory, f.binary("and", negated, i64(ALIGNMENT - 1)))
    entry.store_common_arguments()
    entry.timer = timer
    entry.run(block, buffers)
    f.finish(i32(abi.SUCCESS))


class _Entry(Launcher):
    arena = NULL

    def __init__(
        self,
        f: Function,
        target: Target,
        sizes: Mapping[str, Value],
        program: ModuleOp,
        name: str,
        routines: Routines,
    ):
        super().__init__(f, target, sizes, program, name)
        self.workspace, self._routines = workspace(program, routines), list(routines or ())
        symbols = iter(constants(program, name))
        self.handlers |= {
            graph.ConstantOp: lambda op: Value("ptr", f"@{next(symbols)}"),
            graph.RequireOp: lambda op: None,
            graph.AssertOp: self._assert,
            vec.PlaceOp: lambda op: self.indices().address(self.arena, "i8", op.offset.data[0]),
        }
        if routines:
            self.handlers[tile.CallOp] = self._call

    def check_sizes(self, status: Value) -> None:
        f, block = self.f, module.entry(self.program).body.block
        for size in self.sizes.values():
            f.return_if(f.compare("icmp ugt", size, i64(MAX_ELEMENTS)), status)
        buffers = (*block.args, *(op.result for op in block.ops if isinstance(op, vec.PlaceOp)))
        signature = module.signature(self.program)
        limits = dict.fromkeys(signature.magnitudes, MAX_MAGNITUDE)
        limits |= {product(memory_of(buffer).shape): MAX_ELEMENTS for buffer in buffers}
        for value, limit in limits.items():
            if value.constant is None:
                bounds = self._upper_bound(value), Value("double", f"{limit}.0")
                f.return_if(f.compare("fcmp ogt", *bounds), status)
        predicates = tuple(requirement.margin for requirement in signature.requirements)
        f.return_if(f.binary("xor", self.indices().holds(predicates), Value("i1", "true")), status)

    def _upper_bound(self, value: Expr) -> Value:
        """Returns an upper bound of `value` in floating point, since integers might overflow."""
        f = self.f

        @cache
        def of_factor(item: Factor) -> Value:
            if isinstance(item, Var):
                return f.convert("uitofp", self.sizes[str(item.key)], "double")
            left, right = of_sum(item.left), of_sum(item.right)
            if item.op == "floordiv" and item.right.constant:
                return f.binary("fdiv", left, right)
            if item.op not in ("min", "max"):
                return left
            order = "ogt" if item.op == "max" else "olt"
            return f.select(f.compare(f"fcmp {order}", left, right), left, right)

        def of_sum(value: Expr) -> Value:
            total = Value("double", "0.0")
            for monomial, coefficient in value.terms.items():
                term = Value("double", f"{float(max(coefficient, 0)):.1f}")
                term = reduce(partial(f.binary, "fmul"), map(of_factor, monomial), term)
                total = f.binary("fadd", total, term)
            return total

        return of_sum(value)

    def check_pool(self) -> None:
        f = self.f

        def check() -> None:
            size = f.load("i64", self.pool)
            f.return_if(f.compare("icmp ult", size, i64(_POOL_BYTES)), i32(abi.INVALID_SIZE))
            missing = f.compare(
                "icmp eq", f.load("ptr", kernels.slot(f, self.pool, POOL_FUNCTION)), NULL
            )
            needed = f.compare("icmp sgt", self.count_threads(self.pool), i64(1))
            f.return_if(f.binary("and", missing, needed), i32(abi.NULL_POINTER))

        f.branch(f.compare("icmp ne", self.pool, NULL), check, lambda: None)

    def count_threads(self, pool: Value) -> Value:
        f = self.f

        def pool_threads() -> list[Value]:
            threads = f.convert(
                "sext", f.load("i32", kernels.slot(f, pool, POOL_THREADS), 4), "i64"
            )
            return [self.indices().binary("smax", threads, i64(1))]

        return f.branch(f.compare("icmp eq", pool, NULL), lambda: [i64(1)], pool_threads)[0]

    def workspace_bytes(self, threads: Value) -> Value:
        sizes = {**self.sizes, str(abi.THREADS.key): threads}
        return Translator(self.f, self.target, sizes).indices().value(self.workspace.bytes)

    def _assert(self, op: graph.AssertOp) -> None:
        flag = self.f.load("i8", self.values[op.flag], 1)
        self.f.return_if(
            self.f.compare("icmp ne", flag, Value("i8", "0")), i32(abi.INDEX_OUT_OF_RANGE)
        )

    def _call(self, op: tile.CallOp) -> None:
        symbol = routine_symbol(self.name, self._routines.index(op.routine.data))
        self.f.call("void", symbol, self.arguments, self.threads, self.pool, *self.inputs(op))

    def store_common_arguments(self) -> None:
        """Stores the kernel arguments that all launches share: the scratch area and the sizes."""
        indices = self.indices()
        shared = {
            kernels.SCRATCH: indices.address(self.arena, "i8", self.workspace.arena),
            kernels.SCRATCH_STRIDE: indices.value(self.workspace.scratch),
        }
        for number, value in (
            *shared.items(),
            *enumerate(self.sizes.values(), kernels.FIRST_ARGUMENT),
        ):
            self.f.store(value, kernels.slot(self.f, self.arguments, number))
