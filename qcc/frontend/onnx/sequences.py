"""ONNX's sequences of tensors. They exist only while importing."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from qcc.frontend.builders import arranging, checks, control, layers, ordering, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast
from qcc.frontend.builders.sizes import dim, iota
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidIndex, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import I64, DType
from qcc.symbolic.expr import ONE, ZERO, Expr


@dataclass(frozen=True)
class Sequence(ABC):
    dtype: DType

    @property
    @abstractmethod
    def length(self) -> Expr: ...

    @abstractmethod
    def at(self, position: Expr) -> Node: ...

    @abstractmethod
    def stacked(self) -> Node: ...

    def concatenated(self, axis: int) -> Node:
        stack = self.stacked()
        axis = views.axis_number(axis, len(stack.shape) - 1)
        count, *shape = stack.shape
        shape[axis] *= count
        return views.reshaped(views.move_axis(stack, 0, axis), shape)

    def items(self) -> list[Node]:
        if (count := self.length.constant) is None:
            raise InvalidValue(f"the sequence's length, {self.length}, must be fixed for this")
        return [self.at(Expr.of(number)) for number in range(count)]

    def appended(self, item: Node) -> "Sequence":
        return Listed(self.dtype, (*self.items(), item))


@dataclass(frozen=True)
class Listed(Sequence):
    tensors: tuple[Node, ...]

    @property
    def length(self) -> Expr:
        return Expr.of(len(self.tensors))

    def at(self, position: Expr) -> Node:
        if position.constant is None:
            return slicing.index(self.stacked(), position)
        if not -len(self.tensors) <= position.constant < len(self.tensors):
            raise InvalidIndex(f"a sequence of length {self.length} has no position {position}")
        return self.tensors[position.constant]

    def stacked(self) -> Node:
        return arranging.stack(self.tensors)

    def concatenated(self, axis: int) -> Node:
        return layers.concat(self.tensors, axis)


@dataclass(frozen=True)
class Stacked(Sequence):
    """Tensors of one shape, along a first axis."""

    data: Node

    @property
    def length(self) -> Expr:
        return self.data.shape[0]

    def at(self, position: Expr) -> Node:
        return slicing.index(self.data, position)

    def stacked(self) -> Node:
        return self.data


@dataclass(frozen=True)
class Ragged(Sequence):
    """Tensors that differ along one axis, side by side along it."""

    data: Node
    axis: int
    sizes: Node

    @property
    def length(self) -> Expr:
        return self.sizes.shape[0]

    def at(self, position: Expr) -> Node:
        starts = apply("sub", ordering.scan("sum", self.sizes, 0), self.sizes)
        start, size = (control.as_size(slicing.index(x, position)) for x in (starts, self.sizes))
        why = "the parts of a sequence must lie within what was split"
        solver().require(self.data.shape[self.axis] - start - size, why)
        return slicing.window(self.data, self.axis, start, size)

    def stacked(self) -> Node:
        shape, why = self.data.shape, "the tensors of the sequence must have one shape for this"
        size = dim(shape[self.axis] // solver().maximum(self.length, ONE))
        size = control.as_size(checks.checked(size, call(np.equal, self.sizes, size), why))
        split = views.reshape(self.data, shapes.take(shape, (self.length, size), self.axis))
        return views.move_axis(split, self.axis, 0)

    def concatenated(self, axis: int) -> Node:
        is_own = views.axis_number(axis, len(self.data.shape)) == self.axis
        return self.data if is_own else super().concatenated(axis)


@dataclass(frozen=True)
class Growing(Sequence):
    """What a loop's body sees of a sequence that it carries."""

    new: tuple[Node, ...] = ()

    def _refusal(self) -> InvalidValue:
        return InvalidValue("a loop may only append to a sequence, unless it has a few fixed trips")

    @property
    def length(self) -> Expr:
        raise self._refusal()

    def at(self, position: Expr) -> Node:
        raise self._refusal()

    def stacked(self) -> Node:
        raise self._refusal()

    def appended(self, item: Node) -> Sequence:
        return Growing(self.dtype, (*self.new, item))


def in_chunks(x: Node, axis: int, size: Expr) -> Sequence:
    """The last chunk may be shorter."""
    length = x.shape[axis]
    solver().require(size - 1, "a sequence's chunks must have a size of at least 1")
    count = solver().ceil_divide(length, size)
    if count.constant is not None:
        starts = (size * number for number in range(count.constant))
        windows = (slicing.window(x, axis, s, solver().minimum(size, length - s)) for s in starts)
        return Listed(x.dtype, tuple(windows))
    left = apply("sub", dim(length), iota(count, ZERO, size))
    return Ragged(x.dtype, x, axis, call(np.minimum, left, cast(dim(size), I64)))
