"""What a traced tensor shares with its views, and what a write to it does to other tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Generator, Hashable, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, cast

from qcc.frontend.graph import Node, at_line
from qcc.frontend.origins import user_line
from qcc.support.errors import InvalidType

ESCAPED = (
    "a tensor or a size from inside a branch or a loop's body is used after it has ended; return "
    "it from there, and do not keep it in a variable or a container outside"
)


class NotALayer(BaseException):
    """Stops a function that has done what a layer cannot. It is no `Exception`, which the function
    might catch."""


@dataclass(eq=False)
class Activation:
    """One run of a traced function, a layer, a branch or a loop's body. It owns the storages that
    it makes."""

    function: Callable[..., Any]
    is_layer: bool = False
    arguments: Container[Storage] = ()
    """The storages from outside that a layer may write."""
    overwritten: dict[Storage, Node] = field(default_factory=dict["Storage", Node])
    """The first value of each storage from outside that it has written."""
    stride_dependent: list[Node] = field(default_factory=list[Node])
    """The values that were written to, where other strides would have led to other elements."""
    layers: dict[Hashable, Any] = field(default_factory=dict[Hashable, Any])
    """What `qcc.layer` has traced during this run."""
    is_in_layer: bool = False
    """Whether it is a branch or a loop's body inside a layer."""
    has_ended: bool = False
    """Whether it was a branch or a loop's body, whose own tensors mean nothing any more."""

    def undo(self) -> None:
        for storage, value in self.overwritten.items():
            storage.value = value


ACTIVATION: ContextVar[Activation | None] = ContextVar("activation", default=None)


@contextmanager
def activation(made: Activation) -> Generator[Activation]:
    token = ACTIVATION.set(made)
    try:
        yield made
    finally:
        ACTIVATION.reset(token)


@contextmanager
def region_activation(values: Mapping[Storage, Node]) -> Generator[Activation]:
    """Runs a branch or a loop's body, in which these storages hold other values. Its writes to what
    is outside are undone at its end."""
    outer = cast(Activation, ACTIVATION.get())
    run = Activation(outer.function, stride_dependent=outer.stride_dependent)
    run.is_in_layer = outer.is_layer or outer.is_in_layer
    with activation(run):
        for storage, value in values.items():
            run.overwritten[storage], storage.value = storage.value, value
        try:
            yield run
        finally:
            run.undo()
            run.has_ended = True


class Merge:
    """Lives as long as a reshape that merges axes, which other strides could turn from a view into
    a copy, or back."""


class Storage:
    """The elements of one NumPy buffer, as the node that holds their current value.

    Some tensors may share elements in a way that no path of views describes, such as a reshape that
    NumPy copies at some sizes only. Each gets a storage of its own, and these are *aliases*: a
    write to one leaves the others undefined, and is refused if any of those is read.
    """

    def __init__(self, value: Node, is_input: bool = False):
        self.value, self.is_input, self.owner = value, is_input, ACTIVATION.get()
        self.aliases: list[Storage] = []
        """Either empty, or one list that all of the aliases share, and are in."""
        self.undefined_by: Storage | None = None
        """The alias whose write has left this one undefined, if any has."""
        self._written_at: tuple[str, int] | None = None
        self.merges: list[weakref.ref[Merge]] = []
        self.is_reshaped_copy = False
        self._tensors: list[weakref.ref[object]] = []

    def add_tensor(self, tensor: object) -> None:
        self._tensors.append(weakref.ref(tensor))

    def add_merge(self) -> Merge:
        merge = Merge()
        self.merges.append(weakref.ref(merge))
        return merge

    def add_alias(self, other: Storage) -> None:
        self.aliases = other.aliases = self.aliases or [self]
        self.aliases.append(other)

    @property
    def group(self) -> list[Storage]:
        """This storage and its aliases."""
        return self.aliases or [self]

    @property
    def is_private(self) -> bool:
        """Whether only one tensor can see it, and no branch or loop lies between."""
        self._tensors = [tensor for tensor in self._tensors if tensor() is not None]
        return len(self._tensors) == 1 and not self.is_input and self.owner is ACTIVATION.get()

    def is_local_to(self, owner: Activation) -> bool:
        """Whether it surely shares nothing with the function's arguments, or with its closure."""
        return all(storage.owner is owner and not storage.is_input for storage in self.group)

    def read(self) -> Node:
        if self.owner and self.owner.has_ended and self.value.array is None:
            raise at_line(InvalidType(ESCAPED), user_line())
        if self.undefined_by:
            error = InvalidType(
                "this tensor cannot be changed in place, since another that is used later may "
                "share its elements: through a view of a tile or of another dtype, an einsum, a "
                "subscript by an argument, or a reshape that NumPy might have copied; use .copy()"
            )
            raise at_line(error, self._written_at)
        return self.value

    def write(self, value: Node) -> None:
        current = ACTIVATION.get()
        if current and current.is_layer:
            if not all(s.owner is current or s in current.arguments for s in self.group):
                raise NotALayer
        if current and self.owner is not current:
            current.overwritten.setdefault(self, self.value)
        if current and (self.is_reshaped_copy or any(merge() for merge in self.merges)):
            current.stride_dependent.append(self.value)
        for alias in self.aliases:
            if alias is not self:
                alias.invalidate(self)
        self.value = value

    def invalidate(self, writer: Storage) -> None:
        if not self.undefined_by:
            self.undefined_by, self._written_at = writer, user_line()
