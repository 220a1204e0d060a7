"""Runs the passes on a module, from whatever stage it is at."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp

from qcc import evaluator, targets
from qcc.compiler import executables, fitting
from qcc.dialects import graph, kernel, module, tile
from qcc.dialects.types import memory_of
from qcc.dialects.verify import place, verify
from qcc.dialects.verify.levels import Level
from qcc.passes import PASSES, Settings
from qcc.passes.kernel import naming
from qcc.passes.kernel.naming import KernelNames
from qcc.runtime.cpu.fold import NativeFold
from qcc.runtime.signature import Parameter
from qcc.support import garbage, progress
from qcc.support.errors import Error, InternalError, InvalidIR, InvalidValue, reporting_bugs
from qcc.symbolic.precision import Precision
from qcc.symbolic.schedule import Schedule
from qcc.targets import UNSPECIFIED, Target

STAGES = (module.INPUT_STAGE, *PASSES)
_NEEDED_BY = {"reuse-buffers": kernel.ReuseOp | graph.CommitOp, "stage-operands": tile.StageOp}
"""The passes that IR with these ops may not skip."""
_FIRST_LOWERED = STAGES.index("decompose")
_FIRST_FOR_TARGET = STAGES.index("legalize")


def position(stage: object, what: str = "pass") -> int:
    if not isinstance(stage, str) or stage not in STAGES:
        raise InvalidValue(f"unknown {what} {stage!r}; the passes are {', '.join(PASSES)}")
    return STAGES.index(stage)


def reached(program: ModuleOp) -> int:
    try:
        return position(module.stage(program), "qcc.stage")
    except Error as error:
        raise InvalidIR(f"{place(program)}{error}") from None


def _verify(program: ModuleOp, target: Target) -> None:
    level = max(level for level in Level if position(str(level)) <= reached(program))
    with reporting_bugs("the verifier"):
        verify(program, target, level)


def _check_order(program: ModuleOp, name: str) -> None:
    """Refuses a pass on the wrong form of IR. Within a form, passes may be skipped or repeated."""
    forms = [position(str(level)) for level in Level]
    start = max(form for form in forms if form < position(name))
    end = min([len(STAGES), *(form for form in forms if form > start)])
    if not start <= reached(program) < end:
        wanted = (
            f"after `{STAGES[start]}`" if reached(program) < start else f"before `{STAGES[end]}`"
        )
        raise InvalidIR(
            f"{place(program)}`{name}` runs {wanted}, and this IR is at `{module.stage(program)}`"
        )
    for needed, kinds in _NEEDED_BY.items():
        is_skipped = reached(program) < position(needed) < position(name)
        if is_skipped and any(isinstance(op, kinds) for op in program.walk()):
            raise InvalidIR(f"{place(program)}this IR needs `{needed}` before `{name}`")


def settings_for(target: Target, schedule: Schedule | None = None) -> Settings:
    return Settings(target, schedule or Schedule(), evaluator.evaluate_op, _compile_fold)


def run_pass(
    name: str, program: ModuleOp, target: Target, schedule: Schedule | None = None
) -> None:
    schedule = schedule or Schedule()
    if schedule.kernels and naming.keys(program):
        schedule = KernelNames(program).by_label(schedule)
    with reporting_bugs(f"pass `{name}`"):
        PASSES[name](program, settings_for(target, schedule))
    module.note(program, "stage", STAGES[max(reached(program), position(name))])
    if position(name) >= _FIRST_FOR_TARGET:
        module.note(program, "target", target.name)


def lower(program: ModuleOp, target: Target) -> ModuleOp:
    """Runs the remaining passes in place, on IR that the compiler itself has made."""
    with progress.bar("qcc: compiling") as show:
        for name in STAGES[reached(program) + 1 :]:
            run_pass(name, program, target)
            show(position(name) / len(PASSES), name)
    return program


def _compile_fold(program: ModuleOp) -> NativeFold:
    (memory,) = map(memory_of, module.results(module.entry(program)))
    target = targets.for_folding()
    executable = executables.for_cpu(lower(program, target), target).executable
    flat = Parameter("out", memory.dtype, (memory.elements,))
    return NativeFold(replace(executable, signature=replace(executable.signature, results=(flat,))))


def allow(program: ModuleOp, given: Precision) -> None:
    if given and reached(program) >= _FIRST_LOWERED:
        stage = module.stage(program)
        raise InvalidValue(f"{place(program)}{given} needs a graph, and this IR is at `{stage}`")
    module.set_precision(program, module.precision(program).overridden_by(given))


def choose_target(program: ModuleOp, asked: str | Target) -> Target:
    """Returns the target to compile for. By default, IR that records a target keeps it."""
    wanted = targets.find(asked)
    recorded = module.noted(program, "target")
    if recorded in (None, "host", wanted.name):
        return wanted
    if asked is UNSPECIFIED or (asked == "host" and reached(program) >= _FIRST_FOR_TARGET):
        try:
            return targets.find(recorded)
        except Error as error:
            raise InvalidIR(f"{place(program)}qcc.target: {error}") from None
    if reached(program) >= _FIRST_FOR_TARGET:
        raise InvalidValue(
            f"{place(program)}this IR is already lowered for {recorded}, so it cannot be compiled "
            f"for {wanted.name}; start from a stage before `legalize`"
        )
    return wanted


@dataclass(frozen=True)
class Pipeline:
    """A pipeline holds a module, and everything that decides what it compiles to."""

    source: ModuleOp
    target: Target
    schedule: Schedule

    @staticmethod
    def of(source: ModuleOp, asked: str | Target, schedule: Schedule) -> "Pipeline":
        target = choose_target(source, asked)
        if reached(source) < _FIRST_LOWERED:
            # Canonical IR is a graph like any other, so it gets the input's stricter checks.
            module.note(source, "stage", module.INPUT_STAGE)
        _verify(source, target)
        if schedule.kernels and reached(source) >= position("schedule"):
            raise InvalidValue(f"{place(source)}this IR already has its schedule; edit it there")
        # IR that was made for "the host" stays portable until a pass has looked at the machine.
        kept = asked is UNSPECIFIED and module.noted(source, "target") not in (None, "host")
        portable = asked == "host" and not kept
        early = reached(source) < _FIRST_FOR_TARGET
        module.note(source, "target", "host" if portable and early else target.name)
        pipeline = Pipeline(source, target, schedule)
        return pipeline if schedule.strict or not schedule.kernels else pipeline._fitted()

    def _fitted(self) -> "Pipeline":
        """Returns the pipeline with those of its schedule's entries that can be carried out."""
        fused = replace(self, source=self._fused())

        def attempt(schedule: Schedule) -> None:
            replace(fused, schedule=schedule).after("schedule")

        return replace(
            self, schedule=fitting.fit(self.schedule, KernelNames(fused.source), attempt)
        )

    def _fused(self) -> ModuleOp:
        """Returns the first IR whose kernels have their names."""
        return self.after(STAGES[max(reached(self.source), position("fuse"))])

    def by_label(self, schedule: Schedule) -> Schedule:
        return KernelNames(self._fused()).by_label(schedule) if schedule.kernels else schedule

    def by_structure(self, schedule: Schedule) -> Schedule:
        return KernelNames(self._fused()).by_structure(schedule) if schedule.kernels else schedule

    @property
    def passes(self) -> tuple[str, ...]:
        return STAGES[reached(self.source) + 1 :]

    @property
    def is_lowered(self) -> bool:
        """Whether the source is past the graph level."""
        return reached(self.source) >= _FIRST_LOWERED

    def reference(self) -> ModuleOp:
        """Returns the IR whose evaluation the compiled code must agree with. That is a graph
        after the passes that may change its values."""
        return self.source if self.is_lowered else self.after("approximate")

    def stages(self, names: Sequence[str], verifying: bool) -> Iterator[ModuleOp]:
        """Runs passes on a copy of the source, and yields that same copy after each."""
        program = self.source.clone()
        for name in names:
            _check_order(program, name)
            run_pass(name, program, self.target, self.schedule)
            if verifying or self.is_lowered:
                self._verify_output(program, name)
            yield program

    def _verify_output(self, program: ModuleOp, name: str) -> None:
        """Verifies what a pass has made. Every valid graph must stay valid, but lower IR is only
        checked for form, so a pass may be the first to expose what an edit has done."""
        try:
            _verify(program, self.target)
        except InvalidIR as error:
            if self.is_lowered:
                raise InvalidIR(f"{error} (after `{name}`)") from None
            raise InternalError.of(f"pass `{name}`", f"its output is invalid: {error}") from error

    def after(self, last: str, verifying: bool = False) -> ModuleOp:
        if position(last) < reached(self.source):
            raise InvalidValue(f"this program starts after `{module.stage(self.source)}`")
        names = STAGES[reached(self.source) + 1 : position(last) + 1]
        program = self.source
        with garbage.seldom_collected(), progress.bar("qcc: compiling") as show:
            for done, program in enumerate(self.stages(names, verifying), 1):
                show(done / len(names), module.stage(program))
        return program
