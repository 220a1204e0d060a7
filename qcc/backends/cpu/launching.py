"""Launches kernels on a CPU's pool of threads, from a program's entry or from a routine."""

from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp

from qcc.backends.cpu import kernels
from qcc.backends.llvm.ir import Function, Module, Value, i64
from qcc.backends.llvm.translator import Translator
from qcc.dialects import module, vec
from qcc.dialects.base import expect
from qcc.runtime.executable import ROUTINE
from qcc.targets import Target

NULL = Value("ptr", "null")
POOL_THREADS, POOL_CONTEXT, POOL_FUNCTION = 1, 2, 3


class Launcher(Translator):
    pool = arguments = threads = NULL
    timer: str | None = None

    def __init__(
        self, f: Function, target: Target, sizes: Mapping[str, Value], program: ModuleOp, name: str
    ):
        super().__init__(f, target, sizes)
        self.program, self.name = program, name
        self.handlers[vec.LaunchOp] = self._launch

    def _launch(self, op: vec.LaunchOp) -> None:
        f, indices = self.f, self.indices()
        expect(op.thread_count == 1, "a CPU runs each task on one thread")
        tasks = indices.value(op.tasks.data[0])
        worth = indices.value(op.workers.data[0]) if op.workers else tasks
        for number, value in enumerate(self.inputs(op), kernels.FIRST_ARGUMENT + len(self.sizes)):
            f.store(value, kernels.slot(f, self.arguments, number))
        worker = Value("ptr", f"@{self.name}.{op.kernel.data}.worker")
        started = kernels.now(f) if self.timer else None
        f.call(
            "void",
            f"{self.name}.launch",
            worker,
            self.arguments,
            tasks,
            worth,
            self.threads,
            self.pool,
        )
        if self.timer and started:
            kernels.count_time(
                f, self.timer, list(module.kernels(self.program)).index(op.kernel.data), started
            )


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
    slots = enumerate(sizes, kernels.FIRST_ARGUMENT)
    known = {size: f.load("i64", kernels.slot(f, arguments, number)) for number, size in slots}
    launcher = Launcher(f, target, known, program, ROUTINE)
    launcher.arguments, launcher.threads, launcher.pool = arguments, threads, pool
    launcher.run(block, buffers)
    f.finish()
    return result
