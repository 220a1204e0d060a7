"""Launches kernels on a CPU's pool of threads, from a program's entry or from a routine."""

from collections.abc import Iterator, Sequence
from functools import cache

from xdsl.dialects.builtin import ModuleOp

from qcc.backends import planning
from qcc.backends.cpu import kernels
from qcc.backends.llvm.indices import Indices
from qcc.backends.llvm.ir import Function, Module, Value, i64
from qcc.dialects import module
from qcc.dialects.base import expect
from qcc.runtime import plan
from qcc.runtime.executable import ROUTINE
from qcc.runtime.plan import Buffer, Step
from qcc.symbolic.expr import Var
from qcc.targets import Target

NULL = Value("ptr", "null")
POOL_THREADS, POOL_CONTEXT, POOL_FUNCTION, POOL_UPCOMING = 1, 2, 3, 4


class Launcher:
    """Compiles the launches of a plan, and the choices among a kernel's variants. The sizes live in
    the block of arguments that all launches share."""

    timer: tuple[str, Iterator[int]] | None = None
    """The array in which each launch of the plan adds up its time and its runs, and their rows."""

    def __init__(
        self,
        f: Function,
        name: str,
        sizes: Sequence[str],
        bases: Sequence[Value],
        arguments: Value,
        threads: Value,
        pool: Value,
    ):
        self.f, self.name, self.sizes, self.bases = f, name, sizes, bases
        self.arguments, self.threads, self.pool = arguments, threads, pool
        self.fixed: dict[str, Value] = {}
        """The sizes that cannot change here. Arithmetic on them is emitted once."""

    def size_slot(self, name: str) -> Value:
        return kernels.slot(self.f, self.arguments, kernels.FIRST_ARGUMENT + self.sizes.index(name))

    def size(self, var: Var) -> Value:
        name = str(var.key)
        return self.fixed.get(name) or self.f.load("i64", self.size_slot(name))

    def indices(self) -> Indices:
        return Indices(self.f, cache(self.size))

    def address(self, buffer: Buffer) -> Value:
        return self.indices().address(self.bases[buffer.base], "i8", buffer.offset)

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self.step(step)

    def step(self, step: Step) -> None:
        if isinstance(step, plan.When):
            holds = self.indices().holds(step.predicates)
            self.f.branch(holds, lambda: self.run(step.steps), lambda: None)
        else:
            assert isinstance(step, plan.Launch)
            self.launch(step)

    def launch(self, step: plan.Launch) -> None:
        f, indices = self.f, self.indices()
        expect(step.threads == 1, "a CPU runs each task on one thread")
        tasks = indices.value(step.tasks)
        worth = tasks if step.workers is None else indices.value(step.workers)
        for number, buffer in enumerate(step.buffers, kernels.FIRST_ARGUMENT + len(self.sizes)):
            f.store(self.address(buffer), kernels.slot(f, self.arguments, number))
        started = kernels.now(f) if self.timer else None
        worker = Value("ptr", f"@{step.kernel}.worker")
        given = worker, self.arguments, tasks, worth, self.threads, self.pool
        f.call("void", f"{self.name}.launch", *given)
        if self.timer and started:
            symbol, rows = self.timer
            kernels.count_time(f, symbol, next(rows), started)


def define_launch(result: Module, name: str) -> None:
    """Defines the function that runs a kernel's tasks on the pool. It uses no more threads than
    there are tasks, or than the kernel's work justifies."""
    f = Function(result, name, "internal void")
    worker, block = f.parameter("ptr", "worker"), f.parameter("ptr", "arguments")
    tasks, worth, threads = (f.parameter("i64", hint) for hint in ("tasks", "worth", "threads"))
    pool = f.parameter("ptr", "pool")
    workers = f.call("i64", "llvm.smin.i64", f.call("i64", "llvm.smin.i64", tasks, worth), threads)
    workers = f.call("i64", "llvm.smax.i64", workers, i64(1))
    f.store(tasks, kernels.slot(f, block, kernels.TASKS))
    f.store(workers, kernels.slot(f, block, kernels.WORKERS))
    scratch = f.load("ptr", kernels.slot(f, block, kernels.SCRATCH))
    stride = f.load("i64", kernels.slot(f, block, kernels.SCRATCH_STRIDE))

    def reset_counter(number: Value, _: object) -> list[Value]:
        f.store(i64(0), f.advance(scratch, f.binary("mul", number, stride)))
        return []

    def run_on_pool() -> None:
        context, run = (
            f.load("ptr", kernels.slot(f, pool, n)) for n in (POOL_CONTEXT, POOL_FUNCTION)
        )
        count = f.convert("trunc", workers, "i32")
        f.do(f"call void {run.text}({context}, {worker}, {block}, {count})")

    f.loop("worker", workers, [], reset_counter)
    several = f.compare("icmp sgt", workers, i64(1))
    f.branch(several, run_on_pool, lambda: f.do(f"call void {worker.text}({block}, i32 0)"))
    f.finish()


def define_announce(result: Module, name: str) -> None:
    """Defines the function that tells this process's pool which weights are read next. Workers
    take equal ranges of tasks, and so of the weights."""
    f = Function(result, name, "internal void", " noinline")
    weights, size = f.parameter("ptr", "weights"), f.parameter("i64", "bytes")
    pool = f.parameter("ptr", "pool")

    def announce() -> None:
        threads = f.convert("zext", f.load("i32", kernels.slot(f, pool, POOL_THREADS), 4), "i64")
        upcoming = f.load("ptr", kernels.slot(f, pool, POOL_UPCOMING))
        for field, value in (1, f.binary("udiv", size, threads)), (0, weights):
            f.do(f"store atomic {value}, {kernels.slot(f, upcoming, field)} monotonic, align 8")

    f.branch(f.compare("icmp ne", pool, NULL), announce, lambda: None)
    f.finish()


def translate_routine(program: ModuleOp, target: Target, sizes: Sequence[str]) -> Module:
    """Returns a module that exports one routine. Its caller passes a block of arguments that holds
    the scratch and the sizes already, its count of threads, its pool, and then the buffers."""
    result, block = kernels.new_module(target), module.entry(program).body.block
    for name, function in module.kernels(program).items():
        kernels.define_kernel(result, f"{ROUTINE}.{name}", function, target, sizes)
    define_launch(result, f"{ROUTINE}.launch")
    f = Function(result, ROUTINE, "void")
    arguments, threads, pool = (f.parameter(type_, None) for type_ in ("ptr", "i64", "ptr"))
    buffers = [f.parameter("ptr", None) for _ in block.args]
    launcher = Launcher(f, ROUTINE, sizes, buffers, arguments, threads, pool)
    launcher.fixed = {size: f.load("i64", launcher.size_slot(size)) for size in sizes}
    launcher.run(planning.plan_of(program, f"{ROUTINE}."))
    f.finish()
    return result
