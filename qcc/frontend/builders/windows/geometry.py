"""Where the windows of a convolution or a pooling lie, and the view that has them as axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from qcc.frontend.builders import layers, views
from qcc.frontend.builders.sizes import as_integer
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.expr import ZERO, Expr, product

FIRST_SPATIAL = 2
"""The batch and the channels come first."""


@dataclass(frozen=True)
class Axis:
    length: Expr
    taps: int
    stride: int
    dilation: int
    before: Expr
    after: Expr

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, ceil_mode: bool = False) -> Expr:
        """Returns how many windows there are. None starts in the padding after the input."""
        known, room = solver(), self.length + self.before + self.after - self.span
        why = f"a window of {self.span} does not fit an axis of size {self.length} and its padding"
        known.require(room + (self.stride - 1) * ceil_mode, why)
        stride = Expr.of(self.stride)
        if not ceil_mode:
            return known.floor_divide(room + stride, stride)  # a sum would be multiplied out
        starts = known.ceil_divide(self.length + self.before, stride)
        return known.minimum(known.ceil_divide(room, stride) + 1, starts)


def each(value: Any, rank: int, name: str, least: int = 1) -> list[int]:
    """Returns an option for each spatial axis."""
    given = list(value) if isinstance(value, tuple | list) else [value] * rank
    numbers = [as_integer(item, name) for item in given]
    if len(numbers) != rank or min(numbers) < least:
        raise InvalidValue(f"{name} is a number from {least} up, or {rank} of them; got {value!r}")
    return numbers


def spatial_rank(x: Node, name: str) -> int:
    if not 1 <= (rank := len(x.shape) - FIRST_SPATIAL) <= 3:
        shape = shapes.show(x.shape)
        raise InvalidValue(f"{name} takes a batch, channels and 1 to 3 spatial axes, got {shape}")
    return rank


def pairs(padding: Any, rank: int) -> list[list[int]]:
    given = list(padding) if isinstance(padding, tuple | list) else [padding] * rank
    if len(given) != rank or isinstance(padding, str):
        raise InvalidValue(f"padding is a number, or {rank} numbers or pairs; got {padding!r}")
    return [each(item, 2, "padding", least=0) for item in given]


def axes_of(x: Node, taps: Sequence[int], stride: Any, padding: Any, dilation: Any) -> list[Axis]:
    rank, is_same = len(taps), isinstance(padding, str) and padding == "same"
    strides, gaps = each(stride, rank, "stride"), each(dilation, rank, "dilation")
    ends = pairs(0 if isinstance(padding, str) and padding in ("same", "valid") else padding, rank)
    found = [
        Axis(size, taps[n], strides[n], gaps[n], Expr.of(ends[n][0]), Expr.of(ends[n][1]))
        for n, size in enumerate(x.shape[FIRST_SPATIAL:])
    ]
    return list(map(same, found)) if is_same else found


def same(axis: Axis, odd_first: bool = False) -> Axis:
    """Pads so that there is a window for every `stride` elements."""
    count = solver().ceil_divide(axis.length, Expr.of(axis.stride))
    total = solver().maximum((count - 1) * axis.stride + axis.span - axis.length, ZERO)
    before = (total + odd_first) // 2
    return replace(axis, before=before, after=total - before)


def padded(x: Node, number: int, before: Expr, after: Expr, fill: Node) -> Node:
    def part(size: Expr) -> list[Node]:
        shape = shapes.take(x.shape, (size,), number)
        return [] if size == 0 else [Node("broadcast", (fill,), x.dtype, shape)]

    parts = [*part(before), x, *part(after)]
    return layers.concat(parts, number) if parts[1:] else x


def slid(x: Node, first: int, axes: Sequence[Axis], counts: Sequence[Expr], fill: Node) -> Node:
    """Pads the spatial axes, which start at `first`, and views them as windows. The taps along each
    become a new last axis."""
    return as_windows(padded_for(x, first, axes, counts, fill), first, axes, counts)


def padded_for(
    x: Node, first: int, axes: Sequence[Axis], counts: Sequence[Expr], fill: Node
) -> Node:
    for number, (axis, count) in enumerate(zip(axes, counts, strict=True), first):
        reach = (count - 1) * axis.stride + axis.span - axis.before - axis.length
        plain = solver().proves(axis.after - reach)
        after = axis.after if plain else solver().maximum(reach, ZERO)
        x = padded(x, number, axis.before, after, fill)
    return x


def as_windows(x: Node, first: int, axes: Sequence[Axis], counts: Sequence[Expr]) -> Node:
    for number, (axis, count) in enumerate(zip(axes, counts, strict=True), first):
        shape = (*shapes.take(x.shape, (count,), number), Expr.of(axis.taps))
        fields = {"axis": number, "step": axis.stride, "dilation": axis.dilation}
        x = Node("sliding", (x,), x.dtype, shape, fields)
    return x


def windows(x: Node, axes: Sequence[Axis], counts: Sequence[Expr], fill: Node) -> Node:
    """Returns a view indexed [batch, channel, tap, *position] of the padded input."""
    if x.op == "transpose":  # it may well be channels-last in memory
        x = Node(x.op, x.operands, x.dtype, x.shape, x.fields | {"layout": True})
    x, end = slid(x, FIRST_SPATIAL, axes, counts, fill), FIRST_SPATIAL + len(axes)
    moved = views.transpose(x, [0, 1, *range(end, end + len(axes)), *range(FIRST_SPATIAL, end)])
    return views.reshaped(moved, [*x.shape[:FIRST_SPATIAL], product(x.shape[end:]), *counts])
