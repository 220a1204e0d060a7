"""Lets a pass write graph ops with the front end's builders, and so with `qcc.library`."""

from collections.abc import Callable
from contextvars import Context
from typing import TypeVar

from xdsl.ir import Operation, SSAValue

from qcc.dialects.types import memory_of
from qcc.frontend import emit
from qcc.frontend.graph import Node, Scope, solving
from qcc.passes.analysis import kernels

T = TypeVar("T")


class Splicer:
    """Serves one function, from its first op to its last. What builders share is emitted once."""

    def __init__(self) -> None:
        self._scope = Scope()
        self._nodes: dict[SSAValue, Node] = {}
        self._values: dict[Node, SSAValue] = {}

    def node(self, value: SSAValue) -> Node:
        """Returns the node that stands for a tensor."""
        if value not in self._nodes:
            memory = memory_of(value)
            node = Context().run(Node, "parameter", (), memory.dtype, memory.shape)
            self._nodes[value], self._values[node] = node, value
        return self._nodes[value]

    def run(self, build: Callable[[], T]) -> T:
        """Calls builders, apart from any function that is being traced."""

        def in_scope() -> T:
            with solving(self._scope):
                return build()

        return Context().run(in_scope)

    def emit(self, node: Node, before: Operation) -> SSAValue:
        """Adds the ops that compute a node, with the location of the op that they precede."""
        last_old = before.prev_op
        emit.into(kernels.before(before), node, self._values)
        new = before.prev_op
        while new is not None and new is not last_old:
            new.location, new = before.location, new.prev_op
        return self._values[node]
