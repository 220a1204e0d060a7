"""NumPy's advanced subscripts: keys with arrays of integers, or masks, in them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import conform, selection, slicing, views
from qcc.frontend.builders.indexing import put
from qcc.frontend.builders.sizes import as_expr, dim
from qcc.frontend.graph import Node, constant, solver
from qcc.support.errors import InvalidIndex, InvalidType
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BOOL, I64, INTEGERS
from qcc.symbolic.expr import Expr


def has_arrays(key: Any) -> bool:
    return any(map(_is_array, key if isinstance(key, tuple) else (key,)))


def _is_array(item: Any) -> bool:
    return isinstance(item, Node | list | tuple | range) or bool(getattr(item, "ndim", 0))


@dataclass(frozen=True)
class Picks:
    """A key with arrays in it, as a view and an index for each of some adjacent axes of that.
    Integers beside arrays count as arrays."""

    slices: tuple[Any, ...]
    view: Node
    indices: list[Node]
    axis: int

    @staticmethod
    def of(node: Node, key: Any) -> "Picks":
        given = key if isinstance(key, tuple) else (key,)
        items = [part for item in given for part in _parts(item)]
        places = [place for place, item in enumerate(items) if isinstance(item, tuple)]
        slices = tuple(slice(None) if isinstance(item, tuple) else item for item in items)
        node = slicing.index(node, slices)
        dots = next((place for place, item in enumerate(items) if item is Ellipsis), len(items))
        rank = len(node.shape)
        axes = [place if place < dots else place + rank - len(items) for place in places]
        indices = [_checked(node.shape[a], *items[p]) for p, a in zip(places, axes, strict=True)]
        if places[-1] - places[0] >= len(places):  # arrays that stand apart put their axes first
            node = views.transpose(node, [*axes, *(a for a in range(rank) if a not in axes)])
            axes = [0]
        return Picks(slices, node, indices, axes[0])

    @property
    def shape(self) -> shapes.Shape:
        whole, own = self.view.shape, conform.broadcast(self.indices)[1]
        return (*whole[: self.axis], *own, *whole[self.axis + len(self.indices) :])

    def replaced(self, value: Node) -> Node:
        return put(self.view, self.indices, value, self.axis)


def _parts(item: Any) -> list[Any]:
    """Returns a subscript's part for each axis. That of an array is a pair: the indices, and the
    size that the axis must have if they come from a mask."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return [item]
    if not _is_array(item):
        return [(dim(as_expr(item, "a subscript")), None)]
    if isinstance(item, list | tuple | range) and not item:
        item = np.zeros(0, I64)
    array = item if isinstance(item, Node) else constant(item)
    if array.dtype != BOOL:
        return [(array, None)]
    if not array.shape:
        raise InvalidType("a mask as a subscript must have an axis; use qcc.where or qcc.cond")
    mask = eager.value_of(array)
    indices = selection.nonzero(array) if mask is None else map(constant, np.nonzero(mask))
    return list(zip(indices, array.shape, strict=True))


def _checked(size: Expr, indices: Node, masked: Expr | None) -> Node:
    """Refuses constant indices here, where the message can name the index and its own axis."""
    why = f"a mask of size {masked} does not match an axis of size {size}"
    if masked is not None and conform.equated(size, masked, why) != size:
        raise InvalidIndex(why)
    values = eager.value_of(indices) if indices.dtype in INTEGERS else None
    for end in (int(values.min()), int(values.max())) if values is not None and values.size else ():
        needed, why = max(end + 1, -end), f"index {end} is out of range for an axis of size {size}"
        if size.constant is not None and size.constant < needed:
            raise InvalidIndex(why)
        solver().require(size - min(needed, 2**60), why)
    return indices
