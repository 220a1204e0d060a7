"""Gathers facts about each kernel of a program from the IR of several stages."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import BlockArgument, Operation, SSAValue

from qcc.compiler.pass_manager import Pipeline, position, reached
from qcc.dialects import control, graph, kernel, module, tile, vec
from qcc.dialects.base import index_expr
from qcc.dialects.kernel import MapOp
from qcc.dialects.loaded_index import loaded_variables
from qcc.dialects.pointwise import ApplyOp, CastOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.dialects.verify import place
from qcc.inspection import titles
from qcc.passes.analysis import kernels
from qcc.passes.analysis.problem import Problem, capacity
from qcc.passes.analysis.routines import Unit
from qcc.passes.kernel import naming
from qcc.passes.kernel.reuse_buffers import original
from qcc.passes.tile import run_once
from qcc.support.errors import InvalidValue
from qcc.support.names import without_folder
from qcc.symbolic.dtypes import F64
from qcc.symbolic.expr import ONE, Expr, minimum, product, total
from qcc.symbolic.memory import GLOBAL, Memory
from qcc.symbolic.schedule import JOINER, VARIANTS, Options

_STAGED = "stage-operands"
"""After this pass, a task has all of its local buffers."""
_NO_REASON = "it is read in a way that cannot be inlined, or has several results"


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    home: str
    """The buffer's kind: "input", "result", "constant", "arena", "scratch" or "shared memory"."""
    memory: Memory


@dataclass(frozen=True)
class Stage:
    label: str
    extents: tuple[Expr, ...]
    k_sizes: tuple[Expr, ...]
    functions: tuple[str, ...]
    origins: tuple[str, ...]
    stopped: str
    variants: tuple[tuple[str, Options], ...]
    products: Expr
    """The number of multiplications and additions in contractions."""
    problem: Problem | None = field(default=None, compare=False)
    """What a CPU's cost model knows of it."""
    runs: Expr = field(default=ONE, compare=False)
    """How often one launch runs it."""
    key: str = field(default="", compare=False)
    """Its name in a schedule that outlasts this compiler, unless it is another's helper."""


@dataclass
class Kernel:
    """Describes what one launch runs."""

    label: str
    title: str
    """The model's own name for it, if it has one."""
    source: str
    """The line or the ONNX node of its costliest op."""
    count: int
    """How often a call of the program launches it, if each branch and loop runs once."""
    stages: list[Stage]
    reads: list[Buffer]
    writes: list[Buffer]
    others: Expr
    narrowest: int
    """The size in bytes of the narrowest type in the kernel's pointwise arithmetic, at most 4."""
    moved: Expr
    """The bytes of global memory accessed, counting each element once."""
    is_counted: bool
    """Whether its work is known. If data decides its loops, the counts are only bounds."""
    widens: bool
    """Whether the kernel computes in float64, though none of its inputs has that type."""
    local: dict[str, list[Buffer]] = field(default_factory=dict[str, list[Buffer]])
    """The task-local buffers of each variant."""
    when: str = ""
    """The loop or the branch that it stands in, in words."""
    is_invariant: bool = False
    """Whether it runs only in its loop's first trip."""

    @property
    def products(self) -> Expr:
        return total(stage.products for stage in self.stages)


def variant_of(task: str, known: Iterable[str]) -> tuple[str, str]:
    """Splits a task's or function's name into its kernel's label and its variant."""
    label, _, variant = task.rpartition("_")
    return (label, variant) if variant in VARIANTS and task not in known else (task, "")


def launches(program: ModuleOp) -> list[Unit]:
    """Returns the kernels in the order in which they run, so a layer's recur. After
    `fold-constants`, these are what `explain`, `verify` and `bench` all report on."""
    return [op for op in module.unfolded(program) if isinstance(op, Unit)]


def functions(pipeline: Pipeline) -> list[tuple[str, str]]:
    """Returns, in order, the label that each launch stands for, or its `LABEL_VARIANT`, with the
    name of the function that runs it. Equal kernels share a function."""
    labels, callers = list[str](), iter(list[str]())
    own, tasks, launched = list[tuple[str, str]](), list[str](), list[str]()
    for program in pipeline.stages(pipeline.passes, False):
        stage, entry = module.stage(program), module.entry(program)
        if stage == "fold-constants":
            labels = [op.label.data for op in launches(program)]
        elif stage == "deduplicate":
            kept = {op.label.data for op in launches(program)}
            callers = iter([label for label in labels if label not in kept])
        elif stage == "tile":
            own = list(_task_labels(program, labels, callers))
        elif stage == pipeline.passes[-2]:
            tasks = [task for _, launch in _tasks(program) for task in launch]
        elif stage == pipeline.passes[-1]:
            launched = [op.kernel.data for op in entry.walk() if isinstance(op, vec.LaunchOp)]
    whole = dict(zip(tasks, launched, strict=True))
    names = {member: name for task, name in whole.items() for member in task.split(JOINER)} | whole
    return [(label, names[task]) for label, task in own]


def _tasks(program: ModuleOp) -> Iterator[tuple[Operation, list[str]]]:
    """Yields each task or call in order, with the labels of the tasks that it launches."""
    routines = module.routines(program)
    for op in module.entry(program).walk():
        if isinstance(op, tile.ParallelOp | tile.CallOp):
            code = routines[op.routine.data] if isinstance(op, tile.CallOp) else op
            yield op, [task.label.data for task in code.walk() if isinstance(task, tile.ParallelOp)]


def _task_labels(
    program: ModuleOp, labels: Sequence[str], callers: Iterator[str]
) -> Iterator[tuple[str, str]]:
    """Yields the label that each launch stands for, and its task's. A routine's tasks are named for
    the first of its kernels, so `callers` gives the kernel that each call stands for."""
    for op, tasks in _tasks(program):
        caller = next(callers) if isinstance(op, tile.CallOp) else None
        for task in tasks:
            yield task_label(caller, variant_of(task, labels)[1]) if caller else task, task


def task_label(label: str, variant: str) -> str:
    return f"{label}_{variant}" if variant else label


def describe(pipeline: Pipeline) -> list[Kernel]:
    if reached(pipeline.source) >= position("fold-constants"):
        stage = module.stage(pipeline.source)
        raise InvalidValue(
            f"this IR is at `{stage}`; its kernels are known only from an earlier stage"
        )
    reasons, found = dict[str, str](), dict[str, Kernel]()
    home, problems = pipeline.target.local_memory.name, dict[str, Problem]()
    keys = naming.keys(pipeline.source)
    for program in pipeline.stages(pipeline.passes[: pipeline.passes.index(_STAGED) + 1], False):
        stage, keys = module.stage(program), keys or naming.keys(program)
        if stage == "schedule" and not pipeline.target.is_gpu:
            constant = kernels.constants(program)
            problems = {
                op.label.data: Problem.of(op, pipeline.target, constant)
                for op in kernels.running(program)
            }
        elif stage == "fuse":
            notes = (
                (op.label.data, op.attributes.get(kernels.KEPT)) for op in kernels.maps(program)
            )
            reasons = {label: note.data for label, note in notes if isinstance(note, StringAttr)}
        elif stage == "fold-constants":
            buffers, counts = _layer_buffers(program), Counter(launches(program))
            found = {op.label.data: _kernel(op, n, reasons, buffers) for op, n in counts.items()}
            contexts = _contexts(program)
            for op in counts:
                found[op.label.data].when = contexts.get(op.parent_op(), "")
        elif stage == "bufferize":
            for label in _invariant_labels(program) & found.keys():
                found[label].is_invariant = True
        elif stage == _STAGED:
            for task in (op for op in program.walk() if isinstance(op, tile.ParallelOp)):
                label, variant = variant_of(task.label.data, found)
                allocs = (op.result for op in task.walk() if isinstance(op, tile.AllocOp))
                found[label].local[variant] = [Buffer(_name(v), home, memory_of(v)) for v in allocs]
    for item in found.values():
        item.stages = [
            replace(stage, problem=problems.get(stage.label), key=keys.get(stage.label, ""))
            for stage in item.stages
        ]
    return list(found.values())


def _contexts(program: ModuleOp) -> dict[Operation | None, str]:
    """Says when each side of a branch, and each loop's body, runs."""
    found: dict[Operation | None, str] = {}
    for function, (call, *_) in module.calls(program).items():
        origin = without_folder(place(call)).removesuffix(": ")
        at = f" at {origin}" if origin else ""
        if isinstance(call, control.LoopOp):
            trips = "".join(
                f", which has {'at most ' * bool(call.flag)}{n}" for n in call.exprs("trips")
            )
            found[function] = f"in each trip of the loop{at}{trips}"
        elif isinstance(call, control.IfOp):
            truth = "true" if call.then.data == function.sym_name.data else "false"
            found[function] = f"if the condition{at} is {truth}"
    return found


def _invariant_labels(program: ModuleOp) -> set[str]:
    routines, ops = module.routines(program), module.planned(module.entry(program).body.block)
    calls = (op for op in ops if isinstance(op, tile.CallOp) and run_once.is_guarded(op))
    units = (unit for call in calls for unit in routines[call.routine.data].body.ops)
    return {unit.label.data for unit in units if isinstance(unit, Unit)}


def _layer_buffers(program: ModuleOp) -> dict[SSAValue, Buffer]:
    """A layer is shown reading what its first call passes, and writing what its last one gives."""
    buffers: dict[SSAValue, Buffer] = {}
    for function, calls in reversed(module.calls(program).items()):
        inner = *function.args, *cast(Operation, function.body.block.last_op).operands
        for value, outer in zip(inner, (*calls[0].operands, *calls[-1].results), strict=True):
            buffers[value] = buffers.setdefault(outer, _buffer(outer))
    return buffers


def _buffer(value: SSAValue) -> Buffer:
    return Buffer(_name(value), _home(value), memory_of(value))


def _name(value: SSAValue) -> str:
    return value.name_hint or "buffer"


def _home(value: SSAValue) -> str:
    if isinstance(original(value), BlockArgument):
        return "input"
    if isinstance(value.owner, graph.ConstantOp):
        return "constant"
    return "result" if any(isinstance(u.operation, func.ReturnOp) for u in value.uses) else "arena"


def _execution_count(op: Operation) -> Expr:
    """Returns how often an op is executed. A trip count that depends on outer loops is taken
    halfway through them."""
    if (parent := op.parent_op()) is None or isinstance(parent, func.FuncOp):
        return Expr.of(1)
    looping = isinstance(parent, scf.ForOp)
    count = (
        index_expr(parent.ub)
        if looping
        else product(map(capacity, cast(kernel.LoopsOp, parent).bounds))
    )
    while loops := [var for var in count.variables if var.kind != "size"]:
        count = count.substitute({loops[0]: (loops[0].extent or Expr.of(0)) // 2})
    return _execution_count(parent) * count


def _kernel(
    unit: Unit, count: int, reasons: dict[str, str], buffers: dict[SSAValue, Buffer]
) -> Kernel:
    maps = [unit] if isinstance(unit, MapOp) else list(kernels.maps_in(unit))
    reads = dict.fromkeys(
        r.source for op in maps for r in op.reads if memory_of(r.source).location == GLOBAL
    )
    writes = dict.fromkeys(
        w.tensor for op in maps for w in op.writes if memory_of(w.tensor).location == GLOBAL
    )
    for value in (*reads, *writes):  # an update is of what its function was passed
        own = _buffer(value)
        buffers.setdefault(value, replace(own, home=buffers.get(original(value), own).home))
    inner = [op for stage in maps for op in stage.walk()]
    applied = [op for op in inner if isinstance(op, ApplyOp)]
    wide = any(isinstance(op, CastOp) and dtype_of(op.result) == F64 for op in inner)
    principal = titles.principal_ops(unit)
    return Kernel(
        unit.label.data,
        titles.title(principal, is_repeated=count > 1),
        place(principal[0]).removesuffix(": ") if principal else "",
        count,
        [_stage(op, reasons) for op in maps],
        [buffers[value] for value in reads],
        [buffers[value] for value in writes],
        others=total(
            _execution_count(op)
            for op in inner
            if isinstance(op, ApplyOp) or _is_reduction_step(op)
        ),
        narrowest=min([4, *(dtype_of(op.inputs[-1]).itemsize for op in applied)]),
        moved=_moved(maps),
        is_counted=not any(map(_depends_on_data, unit.walk())),
        widens=wide
        and not any(dtype_of(v) == F64 and buffers[v].home != "constant" for v in reads),
    )


def _moved(maps: Sequence[MapOp]) -> Expr:
    reads = [(op.source, op) for stage in maps for op in stage.reads]
    writes = [(op.tensor, op) for stage in maps for op in stage.writes]
    return _touched_bytes(reads) + _touched_bytes(writes)


def _touched_bytes(accesses: Sequence[tuple[SSAValue, Operation]]) -> Expr:
    """A gather, a slice or an update of a cache touches far less than its whole tensor."""
    counts: dict[SSAValue, Expr] = {}
    for tensor, op in accesses:
        if memory_of(tensor).location == GLOBAL:
            counts[tensor] = _execution_count(op) + counts.get(tensor, 0)
    return total(
        minimum(count * dtype_of(tensor).itemsize, memory_of(tensor).bytes)
        for tensor, count in counts.items()
    )


def _depends_on_data(op: Operation) -> bool:
    if isinstance(op, scf.ForOp):
        return bool(loaded_variables(index_expr(op.ub)))
    return isinstance(op, kernel.LoopsOp) and bool(loaded_variables(*op.bounds))


def _is_reduction_step(op: Operation) -> bool:
    return isinstance(op, kernel.YieldOp) and isinstance(op.parent_op(), kernel.ReduceOp)


def _stage(op: MapOp, reasons: dict[str, str]) -> Stage:
    label, inner = op.label.data, list(op.walk())
    named = (o for o in inner if isinstance(o, ApplyOp | kernel.FoldOp) or o.name == "qcc.cast")
    functions = (
        o.kind.data if isinstance(o, kernel.ReduceOp) else o.name.removeprefix("qcc.")
        for o in named
    )
    functions = (*functions, *(write.fields()["reduce"] for write in op.extremes))
    if label in reasons:
        stopped = reasons[label]
    elif op.role and op.serves:
        stopped = kernel.ROLES[op.role.data].format(op.serves.data)
    else:
        final = any(_home(write.tensor) in ("input", "result") for write in op.writes)
        stopped = "it writes a result" if final else _NO_REASON
    return Stage(
        label,
        tuple(map(capacity, op.bounds)),
        tuple(capacity(contraction.k_size) for contraction in op.contractions),
        tuple(dict.fromkeys(functions)),
        tuple(dict.fromkeys(filter(None, (place(o).removesuffix(": ") for o in inner)))),
        stopped,
        op.fields()["schedule"],
        total(2 * _execution_count(c) * capacity(c.length) for c in op.contractions),
        runs=_execution_count(op),
    )
