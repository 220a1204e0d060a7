"""Lets a pass write graph ops with the front end's builders, and so with `qcc.library`."""

import math
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import TypeVar

from xdsl.ir import Operation, SSAValue

from qcc.dialects import graph
from qcc.dialects.builder import named
from qcc.dialects.types import TensorType, memory_of
from qcc.frontend import emit
from qcc.frontend.graph import Node, Scope, ancestry, solving
from qcc.passes.analysis import kernels
from qcc.symbolic import folding
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import DType
from qcc.symbolic.memory import Memory
from qcc.symbolic.shapes import Shape

T = TypeVar("T")


class Splicer:
    """Serves one function, from its first op to its last. What builders share is emitted once."""

    def __init__(self, data_of: Callable[[SSAValue], Constant | None] = lambda value: None):
        """`data_of` gives a tensor's elements, if they are known and the same in every call."""
        self._scope, self._data_of = Scope(), data_of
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

    def emit(self, result: Node, before: Operation) -> SSAValue:
        """Adds the ops that compute a node, with the location of the op that they precede. What is
        kept and depends only on constants becomes one, which spares the later passes its ops."""
        last_old = before.prev_op
        for node in ancestry([result]):
            if node.op == "keep" and node not in self._values and (data := self.derived(node)):
                self._values[node] = constant(before, data, node.dtype, node.shape, "folded")
        emit.into(kernels.before(before), result, self._values)
        new = before.prev_op
        while new is not None and new is not last_old:
            new.location, new = before.location, new.prev_op
        return self._values[result]

    def derived(self, result: Node) -> Constant | None:
        """Returns a node's elements as a derivation, if it depends only on constants."""
        nodes = ancestry([result], known=self._values)
        given = [node for node in nodes if node in self._values or node.array is not None]
        operands = list(filter(None, map(self._elements, given)))
        if len(operands) < len(given):
            return None
        steps: list[folding.Step] = [
            (partial(folding.logical, _extents(node), None), (n,)) for n, node in enumerate(given)
        ]
        numbers = {node: len(given) + n for n, node in enumerate(given)}
        for node in (node for node in nodes if node not in numbers):
            function = partial(folding.graph_op, node.op, node.fields, node.dtype, _extents(node))
            numbers[node] = len(given) + len(steps)
            steps.append((function, tuple(numbers[operand] for operand in node.operands)))
        function, count = folding.ArrayProgram(tuple(steps)), math.prod(_extents(result))
        return Constant.derived(result.dtype, count, function, operands)

    def _elements(self, node: Node) -> Constant | None:
        return self._data_of(self._values[node]) if node.array is None else Constant.of(node.array)


def _extents(node: Node) -> tuple[int, ...]:
    return tuple(size.at({}) for size in node.shape)


def constant(
    before: Operation, data: Constant, dtype: DType, shape: Shape, name: str | None
) -> SSAValue:
    type_ = TensorType(Memory(dtype, shape))
    op = kernels.before(before).make(graph.ConstantOp, [], [type_], elements=data)
    return named(op.result, name)
