"""What a program is compiled from. xDSL is imported only when its IR is needed, which running
cached or saved code does not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qcc import targets
from qcc.compiler import caching, self_check
from qcc.frontend.graph import Graph
from qcc.runtime import cache
from qcc.runtime.container import Container
from qcc.runtime.executable import Executable
from qcc.support import garbage
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.constants import Fact, recording_facts
from qcc.symbolic.schedule import Schedule
from qcc.targets import Target, host
from qcc.targets.target import Caches

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from qcc.compiler.machine_code import MachineCode
    from qcc.compiler.pass_manager import Pipeline
    from qcc.compiler.workers import Workers


@dataclass(frozen=True)
class Recipe:
    module: Callable[[], ModuleOp]
    """Makes the input IR anew."""
    target: str | Target
    schedule: Schedule
    source: caching.Source | None = None
    """The graph, if there is one. Only code that is compiled from a graph is cached."""
    saved: Container | None = None
    """What `stored` gives, for a recipe that came from there."""

    def __post_init__(self) -> None:
        if self.target == "host":
            self_check.settle_host()

    @staticmethod
    def of(source: caching.Source, target: str | Target, schedule: Schedule) -> Recipe:
        return Recipe(lambda: _emitted(source.graph), target, schedule, source)

    def checked(self) -> Recipe:
        """Returns the recipe, if it would still make the program that it made before."""
        if self.source:
            self.source.check_unchanged()
        return self

    def changed(self, target: str | Target | None, schedule: Schedule | None = None) -> Recipe:
        if target is None and schedule is None:
            return self
        target = self.target if target is None else target
        return replace(self, target=target, schedule=schedule or self.schedule, saved=None)

    def permitted(self) -> Recipe:
        """Returns the recipe to run in this process. If the system denies permission for the host's
        best target, `host` becomes the next best."""
        if self.target != "host":
            return self
        # IR may record a target of its own, and a graph cannot.
        target = targets.find("host") if self.source else self.pipeline.target
        if not host.request_permission(target.features):
            return self
        targets.DENIED.add(target.name)
        return self.changed(self.target)

    @cached_property
    def pipeline(self) -> Pipeline:
        from qcc.compiler.pass_manager import Pipeline

        return Pipeline.of(self.module(), self.target, self.schedule)

    @cached_property
    def _before_tiling(self) -> tuple[ModuleOp, list[Fact]]:
        """The last IR that has the whole program in view, and what it assumes of the weights."""
        pipeline = self.pipeline
        with recording_facts() as facts:
            return pipeline.after("prefetch"), facts

    @cached_property
    @garbage.seldom_collected()
    def code(self) -> MachineCode:
        """The program as one module, which is how it is shown and exported."""
        from qcc.compiler.machine_code import MachineCode
        from qcc.compiler.pass_manager import lower

        if (pipeline := self.pipeline).is_lowered:
            return MachineCode(pipeline)
        return MachineCode(pipeline, lower(self._before_tiling[0].clone(), pipeline.target))

    @property
    def _options(self) -> object:
        return targets.find(self.target).identity, targets.for_folding().name, self.schedule

    def cached(self) -> Executable | None:
        """Returns the executable, if the cache has its code and its packed weights."""
        return caching.find_whole(self.source, self._options) if self.source else None

    def executable(self, memory: dict[str, Container] | None = None) -> Executable:
        """`memory` is for a graph that will come again with other weights."""
        if self.source is None or not (cache.capacity() or memory is not None):
            made = self._compile().with_weights()
            self.checked()  # mapped weights may have been written to meanwhile
            return made
        if memory is not None:
            return caching.with_new_weights(self.source, self._options, self._compile, memory)
        return caching.executable(self.source, self._options, self._compile)

    @garbage.seldom_collected()
    def _compile(self) -> caching.Code:
        from qcc.compiler import workers

        on_cpu = self.source and not targets.find(self.target).is_gpu
        size = len(self.source.graph.nodes()) if self.source and on_cpu else 0
        with workers.Workers(workers.useful_count(size)) as helpers, recording_facts() as late:
            if self.pipeline.is_lowered:
                return self.code.without_weights
            code = self._compile_separately(helpers) or self.code.without_weights
        return replace(code, facts=self._before_tiling[1] + late)

    def _compile_separately(self, helpers: Workers) -> caching.Code | None:
        from qcc.compiler import separate

        program, target = self._before_tiling[0], self.pipeline.target
        if target.is_gpu or "code" in vars(self) or not separate.has_several_kernels(program):
            return None
        # A kernel on its own has lost its name and its source lines, which a refusal must give.
        with suppress(InvalidValue):
            return separate.compile(program.clone(), target, helpers)
        return None

    def export(self, file: Path, name: str | None, fortran: bool, names: Sequence[str]) -> None:
        from qcc.backends import export

        if not isinstance(names, str | list | tuple):
            raise InvalidType(f"targets must be a list of names, got {names!r}")
        if "host" in names:
            self_check.settle_host()
        chosen = {
            t.name: t for t in map(targets.find, [names] if isinstance(names, str) else names)
        }
        recipes = [self.changed(target) for target in chosen.values()] or [self]
        name = export.check(file, name, [recipe.pipeline.target for recipe in recipes], fortran)
        export.write(file, name, [recipe.code for recipe in recipes], fortran)

    def stored(self) -> Container:
        """The input IR and its large constants, and the choices that were made for it."""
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
        target = _as_fitted(known, table) if known else table["target"]
        # It was checked when it was saved, so what no longer fits is no mistake of the user's.
        return Recipe(module, target, Schedule(table["schedule"], strict=False), saved=saved)


def _as_fitted(target: Target, table: dict[str, Any]) -> Target:
    """With all that `host.fitted` took from the machine, so that the IR is the stored code's."""
    cycles: dict[str, float] = table["cycles"]
    atoms = tuple(replace(atom, cycles=cycles.get(atom.name, atom.cycles)) for atom in target.atoms)
    caches = Caches(*table["caches"])
    return replace(target, caches=caches, atoms=atoms, spare_units=table["spare_units"])


def _emitted(graph: Graph) -> ModuleOp:
    from qcc.frontend.emit import emit

    return emit(graph)
