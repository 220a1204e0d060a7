"""A compiled GPU program, and what it caches for each set of input shapes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qcc.runtime import plan
from qcc.runtime.executable import Executable
from qcc.runtime.gpu.launches import Follower, Memory, SizedLaunch
from qcc.support.errors import InvalidIndex, InvalidValue
from qcc.symbolic.dtypes import Array

Shapes = tuple[tuple[int, ...], ...]
_MAX_BINDINGS = 1024


@dataclass(frozen=True)
class Binding:
    """What follows from the shapes of the inputs and from the size arguments."""

    sizes: dict[str, int]
    shapes: Shapes
    """The results'. One that the program allocates starts empty."""
    arena: int
    launches: Sequence[SizedLaunch] | None
    """All of them, unless the program binds sizes of its own, or waits."""
    flags: Sequence[tuple[int, str]]
    """The arena offset and message of each flag that is left to test after the call."""
    launchers: dict[object, Any] = field(default_factory=dict[object, Any])
    """Its launches' prepared arguments, in each context."""

    def check(self, read: Callable[[int, Array], None], arena: int) -> None:
        """Raises if an out-of-range flag is set. Call it after the launches have run."""
        for offset, message in self.flags:
            read(arena + offset, flag := np.zeros(1, np.uint8))
            if flag[0]:
                raise InvalidIndex(message)


class Code:
    def __init__(self, executable: Executable):
        self.ptx, self.target = executable.image.decode(), executable.target
        self.steps, self.constants = executable.plan, executable.constants
        self.signature, self.arena = executable.signature, executable.workspace
        self.wait, self.needs_host = executable.wait, executable.needs_host
        self.checks = executable.late_checks
        self._bindings: dict[tuple[object, ...], Binding] = {}

    def bind(self, given: Shapes, passed: tuple[int, ...] = ()) -> Binding:
        if (found := self._bindings.get(given + passed)) is None:
            signature = self.signature
            sizes = signature.bind(given, passed)
            is_straight = not (signature.bound or self.needs_host)
            found = Binding(
                sizes,
                signature.early_shapes(sizes),
                self.arena.at(sizes),
                list(Follower(signature, sizes).launches(self.steps)) if is_straight else None,
                [(check.flag.offset.at(sizes), check.message) for check in self.checks],
            )
            if len(self._bindings) >= _MAX_BINDINGS:
                self._bindings.clear()
            self._bindings[given + passed] = found
        return found

    def follower(self, binding: Binding, bases: list[int], memory: Memory) -> Follower:
        return Follower(self.signature, binding.sizes, bases, memory if self.needs_host else None)

    def launches(self, binding: Binding) -> Iterator[SizedLaunch]:
        """Yields the launches of a call that needs no host."""
        return Follower(self.signature, binding.sizes).launches(self.steps)

    def refuse_if_it_waits(self, what: str) -> None:
        if self.wait:
            cause = "takes a size or a condition from data"
            if isinstance(self.wait, plan.Check):
                cause = "checks an index inside a loop or a branch"
            raise InvalidValue(
                f"{self.wait.origin}this {cause}, so a call waits for the GPU here, and cannot be "
                f"{what}"
            )
        if self.needs_host:
            raise InvalidValue(
                f"a tensor's size changes in a loop or a branch, so a call allocates memory, and "
                f"cannot be {what}"
            )


class KernelLaunch(NamedTuple):
    """What `Program.launches` says of a launch."""

    name: str
    blocks: int
    threads: int
    """In each block."""
    shared_bytes: int


def listed(executable: Executable, sizes: Mapping[str, int]) -> list[KernelLaunch]:
    Code(executable).refuse_if_it_waits("listed before it runs")
    steps, prefix = (
        Follower(executable.signature, sizes).launches(executable.plan),
        executable.prefix,
    )
    return [
        KernelLaunch(
            step.launch.kernel.removeprefix(f"{prefix}_"),
            step.blocks,
            step.launch.threads,
            step.shared_bytes,
        )
        for step in steps
    ]
