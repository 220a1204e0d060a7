"""Compiles a whole plan for a CPU: its loops, checks and allocations, around its launches."""

from collections.abc import Mapping, Sequence

from qcc.backends.cpu import heap, kernels
from qcc.backends.cpu.launching import NULL, Launcher, define_announce
from qcc.backends.cpu.limits import may_exceed
from qcc.backends.llvm.ir import Function, Value, i32, i64
from qcc.runtime import abi, plan
from qcc.runtime.abi import Workspace
from qcc.runtime.executable import routine_symbol
from qcc.runtime.plan import Buffer, Failure, Step
from qcc.runtime.signature import MAX_MAGNITUDE, Signature
from qcc.symbolic.expr import Expr
from qcc.symbolic.shapes import MAX_ELEMENTS
from qcc.symbolic.solver import magnitude

_SCRATCH = "scratch"
"""The slot of the heap for scratch whose size is bound during the call."""
_POLL_NANOSECONDS = 50_000_000
"""Asking Python for signals takes its lock, which another thread may hold for 5 ms."""


def has_late_scratch(step: Step, signature: Signature) -> bool:
    return isinstance(step, plan.Launch | plan.Routine) and signature.is_late(step.local_bytes)


class Runner(Launcher):
    statuses: Mapping[Failure, int] = {}
    """The status of each failure, where the caller can tell them apart."""
    weights: Mapping[int, int] = {}
    """The bytes of each base that is worth prefetching, where the pool can be told of them."""

    def __init__(
        self,
        f: Function,
        name: str,
        signature: Signature,
        steps: plan.Steps,
        bases: Sequence[Value],
        threads: Value,
        pool: Value,
        extras: Mapping[str, Value],
    ):
        launches = [s for s in plan.walk(steps) if isinstance(s, plan.Launch | plan.Routine)]
        slots = kernels.FIRST_ARGUMENT + len(signature.all_sizes)
        slots += max((len(step.buffers) for step in launches), default=0)
        arguments = f.stack(f"[{slots} x i64]")
        super().__init__(f, name, signature.all_sizes, bases, arguments, threads, pool)
        self._signature, self._steps, self._monitor = signature, steps, extras.get(abi.MONITOR)
        keys = [*plan.heap_bases(steps), _SCRATCH] if signature.allocates else []
        self._heap = heap.Heap(f, name, extras.get(abi.ALLOCATOR, pool), keys)
        self._status, self._exit = f.stack("i32"), f.fresh("failed")
        self._next_poll = f.stack("i64")

    def run_all(self, sizes: Mapping[str, Value], workspace: Workspace) -> None:
        """Finishes the function."""
        f, self._workspace, self.fixed = self.f, workspace, dict(sizes)
        for name in self.sizes:
            f.store(sizes.get(name, i64(0)), self.size_slot(name))
        self._use_workspace_scratch()
        if self._monitor:
            f.store(i64(0), self._next_poll)
        self.run(self._steps)
        self._heap.release(kept=self._report_results())
        f.do(f"ret {i32(abi.SUCCESS)}")
        f.label(self._exit)
        self._heap.release()
        if self._monitor:
            for number, name in enumerate(self._signature.bound, abi.MONITOR_SIZES):
                f.store(f.load("i64", self.size_slot(name)), kernels.slot(f, self._monitor, number))
        f.finish(f.load("i32", self._status, 4))

    def _report_results(self) -> list[int]:
        """Fills the `qcc_result` of each result that was allocated, and returns their bases."""
        f, signature = self.f, self._signature
        bases = [len(signature.inputs) + number for number in signature.late_results]
        for base, number in zip(bases, signature.late_results, strict=True):
            shape = map(self.indices().value, signature.results[number].shape)
            for field, value in enumerate([self._heap.memory(base), *shape]):
                f.store(value, kernels.slot(f, self.bases[base], field))
        return bases

    def address(self, buffer: Buffer) -> Value:
        if buffer.base not in self._heap:
            return super().address(buffer)
        memory = self._heap.memory(buffer.base)
        return memory if buffer.base < len(self.bases) else heap.aligned(self.f, memory)

    def run(self, steps: Sequence[Step]) -> None:
        """Once a step has read its weights, it names the next to the pool's idle threads."""
        largest = list(map(self._largest_weights, steps))
        later = (base for base in largest if base is not None)
        next(later, None)
        for step, own in zip(steps, largest, strict=True):
            self.step(step)
            if own is not None and (following := next(later, None)) is not None:
                self._announce(following)

    def _largest_weights(self, step: Step) -> int | None:
        launches = (s for s in plan.walk((step,)) if isinstance(s, plan.Launch | plan.Routine))
        bases = (b.base for launch in launches for b in launch.buffers if b.base in self.weights)
        return max(bases, key=self.weights.__getitem__, default=None)

    def _announce(self, base: int) -> None:
        f, name = self.f, f"{self.name}.announce"
        if name not in f.module.parts:
            define_announce(f.module, name)
        f.call("void", name, self.bases[base], i64(self.weights[base]), self.pool)

    def step(self, step: Step) -> None:
        f = self.f
        match step:
            case plan.Launch() | plan.Routine():
                self._with_scratch(step)
            case plan.Loop():
                self._loop(step)
            case plan.Assign():
                values = list(map(self.indices().value, step.values))
                for name, value in zip(step.sizes, values, strict=True):
                    f.store(value, self.size_slot(name))
            case plan.Read():
                stored = f.load(f"i{8 * step.bytes}", self.address(step.buffer), step.bytes)
                value = f.convert("zext", stored, "i64")
                f.store(value, self.size_slot(step.size))
                self._fail_if(f.compare("icmp ugt", value, i64(MAX_ELEMENTS)), step)
            case plan.Require():
                self._limit(magnitude(step.margin), MAX_MAGNITUDE, step)
                self._fail_if(f.negated(self.indices().holds((step.margin,))), step)
            case plan.Check():
                flag = f.load("i8", self.address(step.flag), 1)
                self._fail_if(f.compare("icmp ne", flag, Value("i8", "0")), step)
            case plan.Reserve():
                self._limit(step.elements, MAX_ELEMENTS, step)
                size = self.indices().value(step.elements * step.item)
                self._fail_if(f.negated(self._heap.reserve(step.base, size)), step)
            case plan.Swap():
                self._heap.swap(step.first, step.second)
            case plan.When() | plan.Clear():
                super().step(step)

    def _loop(self, loop: plan.Loop) -> None:
        f, index = self.f, self.size_slot(loop.index)

        def trip() -> None:
            self.run(loop.steps)
            f.store(f.binary("add", f.load("i64", index), i64(1)), index)
            self._poll()

        f.store(i64(0), index)
        f.while_loop(lambda: self.indices().holds(loop.predicates), trip)

    def _poll(self) -> None:
        """Asks the caller, every so often, whether it has been interrupted."""
        f, monitor = self.f, self._monitor
        if monitor is None:
            return
        now, due, function = kernels.now(f), f.load("i64", self._next_poll), f.load("ptr", monitor)

        def ask() -> None:
            answer = f.emit("i32", f"call i32 {function.text}(ptr null)")
            self._exit_if(f.compare("icmp ne", answer, i32(0)), abi.INTERRUPTED)

        def when_due() -> None:
            f.store(f.binary("add", now, i64(_POLL_NANOSECONDS)), self._next_poll)
            has_run_long = f.compare("icmp ne", due, i64(0))  # the first trip only starts the clock
            can_ask = f.compare("icmp ne", function, NULL)
            f.branch(f.binary("and", has_run_long, can_ask), ask, lambda: None)

        f.branch(f.compare("icmp sge", now, due), when_due, lambda: None)

    def _with_scratch(self, step: plan.Launch | plan.Routine) -> None:
        f, is_late = self.f, has_late_scratch(step, self._signature)
        if is_late:
            is_huge = may_exceed(f, step.local_bytes, MAX_ELEMENTS, self.size)
            self._exit_if(is_huge, abi.OUT_OF_MEMORY)
            stride = self.indices().value(kernels.scratch_stride(step.local_bytes))
            has_room = self._heap.reserve(_SCRATCH, f.binary("mul", stride, self.threads))
            self._exit_if(f.negated(has_room), abi.OUT_OF_MEMORY)
            self._use_scratch(heap.aligned(f, self._heap.memory(_SCRATCH)), stride)
        if isinstance(step, plan.Launch):
            self.launch(step)
        else:
            buffers = map(self.address, step.buffers)
            symbol = routine_symbol(self.name, step.number)
            f.call("void", symbol, self.arguments, self.threads, self.pool, *buffers)
        if is_late:
            self._use_workspace_scratch()

    def _use_workspace_scratch(self) -> None:
        indices, workspace = self.indices(), self._workspace
        start = indices.address(self.bases[-1], "i8", workspace.arena)
        self._use_scratch(start, indices.value(workspace.scratch))

    def _use_scratch(self, start: Value, stride: Value) -> None:
        self.f.store(start, kernels.slot(self.f, self.arguments, kernels.SCRATCH))
        self.f.store(stride, kernels.slot(self.f, self.arguments, kernels.SCRATCH_STRIDE))

    def _limit(self, value: Expr, limit: int, step: Step) -> None:
        if magnitude(value).at(dict.fromkeys(self.sizes, MAX_ELEMENTS)) > limit:
            self._fail_if(may_exceed(self.f, value, limit, self.size), step)

    def _fail_if(self, condition: Value, step: Step) -> None:
        failure = Failure.of(step)
        assert failure is not None
        self._exit_if(condition, self.statuses.get(failure, failure.status))

    def _exit_if(self, condition: Value, status: int) -> None:
        self.f.store(i32(status), self._status, 4)
        self.f.jump_if(condition, self._exit)
