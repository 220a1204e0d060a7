"""A product in the one form that every method takes, whether it is plain, routed or convolved."""

from collections.abc import Callable
from dataclasses import dataclass

from qcc.frontend.graph import Node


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
