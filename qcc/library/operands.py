"""A product in the one form that every method takes, whether it is plain, routed or convolved."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from qcc.frontend.builders import layers, views
from qcc.frontend.builders.arithmetic import cast
from qcc.frontend.builders.windows import geometry
from qcc.frontend.graph import Node, constant
from qcc.symbolic.expr import ZERO, Expr

Padding = dict[int, tuple[Expr, Expr]]
"""How many zeros come before and after the elements, along some axes."""


def padded(x: Node, padding: Padding) -> Node:
    for axis, ends in sorted(padding.items()):
        x = geometry.padded(x, axis, *ends, cast(0, x.dtype))
    return x


def _as_they_are(rows: Node, rank: int) -> Node:
    return rows


def _whole(stack: Node) -> Node:
    return stack


@dataclass(frozen=True)
class Operands:
    """The product is `arrange(x, 1) @ pick(w)`. A method prepares x and w first, since windows and
    experts use each element several times."""

    x: Node
    """Indexed [..., row, channel]."""
    w: Node
    """Indexed [..., K, column], where K runs over the taps and then the channels."""
    arrange: Callable[[Node, int], Node] = _as_they_are
    """Takes rows of some rank, and joins those of each window's taps along their first axis."""
    pick: Callable[[Node], Node] = _whole
    """Gives each member of the batch its part of a tensor that has the leading axes of w."""

    @property
    def channels(self) -> int:
        return self.x.shape[-1].at({})

    @property
    def taps(self) -> int:
        return self.w.shape[-2].at({}) // self.channels

    def with_channels(self, count: int) -> "Operands":
        """Adds channels of zeros, up to so many. Their weights repeat the last, since a gather of
        constants is folded, and a concatenation is not."""
        extra, (*stack, _, columns) = Expr.of(count - self.channels), self.w.shape
        if extra == 0:
            return self
        by_tap = views.reshape(self.w, [*stack, self.taps, self.channels, columns])
        w = layers.take(by_tap, constant(np.arange(count)), -2, clamped=True)
        x = padded(self.x, {len(self.x.shape) - 1: (ZERO, extra)})
        return replace(self, x=x, w=views.reshape(w, [*stack, self.taps * count, columns]))
