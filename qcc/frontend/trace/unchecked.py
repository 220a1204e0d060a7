"""Lookups and stores for qcc's own graphs, whose indices are clamped and never checked.

A check would cost a GPU a wait, and keep a layer from being compiled once.
"""

from typing import Any

from qcc.frontend.builders import layers
from qcc.frontend.builders.arithmetic import cast, strong
from qcc.frontend.graph import Node
from qcc.frontend.trace.functions import traced
from qcc.symbolic.dtypes import I64


def take(table: Any, indices: Any, axis: int = 0) -> Any:
    return traced(lambda x, at: layers.take(strong(x), at, axis, clamped=True), table, indices)


def put(array: Any, places: Any, values: Any, unordered: bool = False) -> None:
    """Writes values to a whole tensor. A place counts through all of its axes but the last few,
    which the values have too. Of equal places the last wins, unless they are `unordered`."""

    def build(old: Node, places: Node, values: Node) -> Node:
        axes = 0, len(old.shape) - len(values.shape) + len(places.shape)
        fields = {"axes": axes, "clamped": True, "unordered": unordered or None}
        return Node("scatter", (old, cast(places, I64), values), old.dtype, old.shape, fields)

    array.storage.write(traced(build, array, places, values).node)
