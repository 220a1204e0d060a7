"""A recipe is what a program is compiled from: a source, a target and a schedule.

It makes the IR, the code and the executable on demand. xDSL is imported only when the IR is needed,
which running cached or saved code does not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from qcc import targets
from qcc.compiler import caching, self_check
from qcc.frontend.graph import Graph
from qcc.runtime import cache
from qcc.runtime.container import Container
from qcc.runtime.executable import Executable
from qcc.support import garbage, notices
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.constants import Fact, recording_facts
from qcc.symbolic.precision import DEFAULT_LEVEL, Precision
from qcc.symbolic.schedule import Schedule
from qcc.targets import Target, host
from qcc.targets.target import Caches

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from qcc.compiler.machine_code import MachineCode
    from qcc.compiler.pass_manager import Pipeline
    from qcc.compiler.workers import Workers


class _WholeProgram(NamedTuple):
    ir: ModuleOp
    """The last stage that has all kernels in view. After it, each can be lowered alone."""
    facts: list[Fact]
    """What the passes so far have assumed about the values of the weights."""


@dataclass(frozen=True)
class Recipe:
    module: Callable[[], ModuleOp]
    """Returns a new copy of the input IR."""
    target: str | Target
    schedule: Schedule
    source: caching.Source | None = None
    """The graph, if there is one. Only code that is compiled from a graph is cached."""
    saved: Container | None = None
    """The stored form that it was restored from, which saving it again needs no IR for."""

    def __post_init__(self) -> None:
        if self.target == "host":
            self_check.settle_host()

    @staticmethod
    def of(source: caching.Source, target: str | Target, schedule: Schedule) -> Recipe:
        return Recipe(lambda: _emit(source.graph), target, schedule, source)

    def check_weights_unchanged(self) -> None:
        """Raises if weights that are mapped from a file have been written to since."""
        if self.source:
            self.source.check_unchanged()

    def with_options(self, target: str | Target | None, schedule: Schedule | None = None) -> Recipe:
        """Returns the recipe with another target or schedule. None keeps its own."""
        if target is None and schedule is None:
            return self
        target = self.target if target is None else target
        return replace(self, target=target, schedule=schedule or self.schedule, saved=None)

    def allowing(self, given: Precision) -> Recipe:
        """Returns a recipe from IR, with the options of precision that are given."""

        def program() -> ModuleOp:
            from qcc.compiler.pass_manager import allow

            allow(source := self.module(), given)
            return source

        is_given = given or given.level is not DEFAULT_LEVEL
        return replace(self, module=program, source=None, saved=None) if is_given else self

    def with_permitted_target(self) -> Recipe:
        """Asks the system for any permission that the host's best target needs, as AMX does. If it
        is denied, `host` means the next best from then on."""
        if self.target != "host":
            return self
        # IR may record a target of its own, and a graph cannot.
        target = targets.find("host") if self.source else self.pipeline.target
        denial = host.request_permission(target.features)
        if not denial:
            return self
        targets.DENIED.add(target.name)
        return self.with_options("host")  # a new recipe, which resolves the name again

    @cached_property
    def pipeline(self) -> Pipeline:
        from qcc.compiler.pass_manager import Pipeline

        return Pipeline.of(self.module(), self.target, self.schedule)

    @cached_property
    def _before_tiling(self) -> _WholeProgram:
        pipeline = self.pipeline
        with recording_facts() as facts:
            return _WholeProgram(pipeline.after("prefetch"), facts)

    @cached_property
    @garbage.seldom_collected()
    def code(self) -> MachineCode:
        """The program as one module, which is how it is shown and exported."""
        from qcc.compiler.machine_code import MachineCode
        from qcc.compiler.pass_manager import lower

        pipeline = self.pipeline
        if pipeline.is_lowered:
            return MachineCode(pipeline)
        return MachineCode(pipeline, lower(self._before_tiling.ir.clone(), pipeline.target))

    @property
    def _cache_options(self) -> object:
        """All that decides the code, apart from the source."""
        return targets.find(self.target).identity, targets.for_folding().name, self.schedule

    def cached(self) -> Executable | None:
        """Returns the executable, if the cache has its code and its packed weights."""
        return caching.find_whole(self.source, self._cache_options) if self.source else None

    def executable(self, memory: dict[str, Container] | None = None) -> Executable:
        """Finds the executable in the cache, or compiles it. For a graph that will come again with
        other weights, the caller keeps the code in `memory`."""
        source = self.source
        if source and memory is not None:
            return caching.with_new_weights(source, self._cache_options, self._compile, memory)
        if source and cache.capacity():
            return caching.executable(source, self._cache_options, self._compile)
        executable = self._compile().with_weights()
        self.check_weights_unchanged()
        return executable

    @garbage.seldom_collected()
    def _compile(self) -> caching.Code:
        with (
            self._start_workers() as workers,
            recording_facts() as later_facts,
            notices.recording() as warned,
        ):
            if self.pipeline.is_lowered:
                return self.code.without_weights
            code = self._compile_separately(workers) or self.code.without_weights
        return replace(code, facts=self._before_tiling.facts + later_facts, notices=warned)

    def _start_workers(self) -> Workers:
        """Only a graph for a CPU gets any. They start first, to import the compiler meanwhile."""
        from qcc.compiler.workers import Workers, useful_count

        ops = 0
        if self.source and not targets.find(self.target).is_gpu:
            ops = len(self.source.graph.nodes())
        return Workers(useful_count(ops), preload="qcc.compiler.separate")

    def _compile_separately(self, workers: Workers) -> caching.Code | None:
        """Returns None if the program must be compiled as one module instead."""
        from qcc.compiler import separate

        program, target = self._before_tiling.ir, self.pipeline.target
        if target.is_gpu or not separate.has_several_kernels(program):
            return None
        try:
            return separate.compile(program.clone(), target, workers)
        except InvalidValue:
            return None  # a refusal must name its kernel and line, which only the whole module has

    def export(self, file: Path, name: str | None, fortran: bool, names: Sequence[str]) -> None:
        """Writes an object with a version for each target in `names`, or else for its own."""
        from qcc.backends import export

        recipes = [self.with_options(target) for target in _distinct_targets(names)] or [self]
        name = export.check(file, name, [recipe.pipeline.target for recipe in recipes], fortran)
        with notices.recording():
            codes = [recipe.code for recipe in recipes]
        export.write(file, name, codes, fortran)

    def stored(self) -> Container:
        """Returns the input IR and its large constants, and the choices that were made for it."""
        if self.saved:
            return self.saved
        from qcc.dialects import text

        source, target = self.pipeline.source, self.pipeline.target
        constants = text.large_constants(source)
        table = {
            "ir": text.show(source),
            "origins": text.origins(source),
            "constants": [constant.name for constant in constants],
            "target": target.name,
            "caches": astuple(target.caches),
            "spare_units": target.spare_units,
            "cycles": {atom.name: atom.cycles for atom in target.atoms},
            "schedule": self.pipeline.by_structure(self.pipeline.schedule).kernels,
        }
        return Container(table, [constant.array for constant in constants])

    @staticmethod
    def restored(saved: Container, name: str) -> Recipe:
        table: dict[str, Any] = saved.table

        def module() -> ModuleOp:
            from qcc.dialects import text

            source = text.parse(table["ir"], name)
            data = dict(zip(table["constants"], saved.blobs, strict=True))
            for constant in text.large_constants(source):
                constant.supply(data[constant.name])
            text.set_origins(source, table["origins"])
            return source

        known = targets.TARGETS.get(table["target"])
        target = _with_stored_measurements(known, table) if known else table["target"]
        # It was checked when it was saved, so what no longer fits is no mistake of the user's.
        return Recipe(module, target, Schedule(table["schedule"], strict=False), saved=saved)


def _distinct_targets(names: Any) -> list[Target]:
    if not isinstance(names, str | list | tuple):
        raise InvalidType(f"targets must be a list of names, got {names!r}")
    if "host" in names:
        self_check.settle_host()
    listed: Sequence[str] = [names] if isinstance(names, str) else names
    by_name = {target.name: target for target in map(targets.find, listed)}
    return list(by_name.values())


def _with_stored_measurements(target: Target, table: dict[str, Any]) -> Target:
    """Restores what `host.fitted` measured on the machine that compiled the program, so that the
    passes make the IR of the stored code again."""
    cycles: dict[str, float] = table["cycles"]
    atoms = tuple(replace(atom, cycles=cycles.get(atom.name, atom.cycles)) for atom in target.atoms)
    caches = Caches(*table["caches"])
    return replace(target, caches=caches, atoms=atoms, spare_units=table["spare_units"])


def _emit(graph: Graph) -> ModuleOp:
    from qcc.frontend.emit import emit

    return emit(graph)
