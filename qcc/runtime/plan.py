"""What one call does, as plain data: its launches, loops, branches, checks and allocations.

The CPU's entry is compiled from a plan, a CUDA header is written from it, and the CUDA runtime
follows it. Its expressions are in the caller's sizes, and in those that its own steps bind.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from qcc.runtime import abi
from qcc.support.errors import Error, InvalidIndex, InvalidValue, OutOfMemory
from qcc.symbolic.expr import Expr
from qcc.symbolic.shapes import MAX_ELEMENTS

Size = TypeVar("Size")


class Buffer(NamedTuple):
    base: int
    """The bases are the inputs, the results, the constants, the arena and the heap's slots."""
    offset: Expr


@dataclass(frozen=True)
class TensorMap(Generic[Size]):
    """A view of a buffer for the tensor memory accelerator, with the innermost axis first. Its box
    has rows of 128 bytes, which are swizzled."""

    buffer: int
    """Its number among the launch's buffers."""
    item: int
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    """In bytes, for each axis but the first."""
    box: tuple[int, ...]

    def converted(self, convert: Callable[[Size], Any]) -> TensorMap[Any]:
        sizes, strides = (tuple(map(convert, items)) for items in (self.sizes, self.strides))
        return TensorMap(self.buffer, self.item, sizes, strides, self.box)


@dataclass(frozen=True)
class Launch:
    """Runs a kernel's tasks, which on a GPU are blocks. It takes every size, then its buffers, and
    then its tensor maps."""

    kernel: str
    tasks: Expr
    buffers: tuple[Buffer, ...]
    local_bytes: Expr
    """Each task's scratch or shared memory."""
    threads: int = 1
    """In each task."""
    workers: Expr | None = None
    """How many of a CPU's threads the work is worth."""
    maps: tuple[TensorMap[Expr], ...] = ()
    is_dependent: bool = False
    """Whether it may start before the launch before it ends, since it waits for that itself."""


@dataclass(frozen=True)
class Routine:
    """Calls launches that were compiled separately."""

    number: int
    buffers: tuple[Buffer, ...]
    local_bytes: Expr


@dataclass(frozen=True)
class When:
    """Runs its steps if every predicate is at least 0."""

    predicates: tuple[Expr, ...]
    steps: Steps


@dataclass(frozen=True)
class Loop:
    """Repeats its steps while every predicate is at least 0, and counts the trips in `index`."""

    index: str
    predicates: tuple[Expr, ...]
    steps: Steps


@dataclass(frozen=True)
class Assign:
    """Gives sizes new values, all at once."""

    sizes: tuple[str, ...]
    values: tuple[Expr, ...]


@dataclass(frozen=True)
class Read:
    """Binds a size to an integer in memory, and fails unless that is from 0 to 2^48."""

    size: str
    buffer: Buffer
    bytes: int
    message: str
    origin: str
    """The `file:line: ` that it comes from, if that is known."""


@dataclass(frozen=True)
class Require:
    """Fails if the margin is negative."""

    margin: Expr
    message: str


@dataclass(frozen=True)
class Check:
    """Fails if a kernel has set this byte, on finding an index out of range."""

    flag: Buffer
    message: str
    origin: str


@dataclass(frozen=True)
class Reserve:
    """Makes a slot of the heap, or a result, hold at least so many elements. It keeps nothing."""

    base: int
    elements: Expr
    item: int


@dataclass(frozen=True)
class Clear:
    """Fills some of a GPU's memory with zeros."""

    buffer: Buffer
    bytes: Expr


@dataclass(frozen=True)
class Swap:
    """Exchanges the memory of two slots of the heap."""

    first: int
    second: int


Step = Launch | Routine | When | Loop | Assign | Read | Require | Check | Reserve | Clear | Swap
Steps = tuple[Step, ...]


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, When | Loop):
            yield from walk(step.steps)


def launches(steps: Sequence[Step]) -> list[Launch]:
    return [step for step in walk(steps) if isinstance(step, Launch)]


def heap_bases(steps: Sequence[Step]) -> list[int]:
    """Returns the bases whose memory comes from the allocator."""
    found = {step.base for step in walk(steps) if isinstance(step, Reserve)}
    swaps = (step for step in walk(steps) if isinstance(step, Swap))
    return sorted(found.union(*((step.first, step.second) for step in swaps)))


def first_wait(steps: Sequence[Step]) -> Read | Check | None:
    """Returns a step at which the host must wait for a GPU. A flag that is set outside every loop
    and branch can be tested after the call."""
    outermost = {id(step) for step in steps if isinstance(step, Check)}
    reads = (step for step in walk(steps) if isinstance(step, Read | Check))
    return next((step for step in reads if id(step) not in outermost), None)


def checked_size(value: int, message: str) -> int:
    if not 0 <= value <= MAX_ELEMENTS:
        raise InvalidValue(f"{message}; got {value}")
    return value


def check_elements(count: int) -> None:
    if count > MAX_ELEMENTS:
        raise OutOfMemory(f"a tensor has at most 2^48 elements, and one would have {count}")


def unmet(margin: Expr, message: str, sizes: Mapping[str, int]) -> Error:
    return Failure(abi.INVALID_SIZE, message, _names(margin)).error(sizes)


@dataclass(frozen=True)
class Failure:
    """What is kept of a step that can fail, for the message when native code reports that."""

    status: int
    """The status that an exported object gives for it."""
    message: str
    sizes: tuple[str, ...] = ()
    """Those whose values the message ends with."""
    names_sizes: bool = True

    @staticmethod
    def of(step: Step) -> Failure | None:
        if isinstance(step, Check):
            return Failure(abi.INDEX_OUT_OF_RANGE, step.message)
        if isinstance(step, Read):
            return Failure(abi.INVALID_SIZE, step.message, (step.size,), names_sizes=False)
        if isinstance(step, Require):
            return Failure(abi.INVALID_SIZE, step.message, _names(step.margin))
        if isinstance(step, Reserve):
            message = f"no memory for a tensor of {step.elements} elements"
            return Failure(abi.OUT_OF_MEMORY, message, _names(step.elements))
        return None

    def error(self, sizes: Mapping[str, int]) -> Error:
        kinds = {abi.INDEX_OUT_OF_RANGE: InvalidIndex, abi.OUT_OF_MEMORY: OutOfMemory}
        form = "{name} = {value}" if self.names_sizes else "{value}"
        got = ", ".join(form.format(name=name, value=sizes[name]) for name in self.sizes)
        text = f"{self.message}; got {got}" if got else self.message
        return kinds.get(self.status, InvalidValue)(text)


def _names(value: Expr) -> tuple[str, ...]:
    return tuple(str(var.key) for var in value.variables)


def failures(steps: Sequence[Step]) -> dict[int, Failure]:
    """Returns each distinct failure, under the status that code in this process gives for it."""
    distinct = dict.fromkeys(filter(None, map(Failure.of, walk(steps))))
    return dict(enumerate(distinct, abi.FIRST_FAILURE))
