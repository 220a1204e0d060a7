"""Names each op as its author would: after its module, its ONNX node, its function or its weights.

The names are part of the ops' locations, so no code depends on them.
"""

from collections.abc import Mapping, Sequence

from qcc.frontend.graph import Node

_PRODUCTS = ("matmul", "einsum", "conv", "scaled_matmul")
_VIEWS = ("reshape", "transpose", "slice", "window", "broadcast", "cast", "bitcast")


class OpNames:
    """It is shown a graph's nodes in order."""

    def __init__(self, weights: Mapping[Node, str], inputs: Mapping[str, Node]):
        self._declared = weights
        self._weights: dict[Node, str] = {}
        """What is computed from constants alone, with the name of the first that has one."""
        self._inputs = {node: name for name, node in inputs.items()}
        """The inputs, and their views."""

    def bind(self, parameters: Sequence[Node], operands: Sequence[Node]) -> None:
        """Names a function's parameters after what its first call passes."""
        for parameter, operand in zip(parameters, operands, strict=False):
            for names in (names for names in (self._weights, self._inputs) if operand in names):
                names[parameter] = names[operand]

    def follow(self, node: Node) -> None:
        if node.array is not None:
            self._weights[node] = self._declared.get(node, "")
        elif node.operands and all(operand in self._weights for operand in node.operands):
            self._weights[node] = self._weight_among(node.operands)
        elif node.op in _VIEWS and node.operands[0] in self._inputs:
            self._inputs[node] = self._inputs[node.operands[0]]

    def _weight_among(self, nodes: Sequence[Node]) -> str:
        return next(filter(None, map(self._weights.get, nodes)), "")

    def name_of(self, node: Node) -> str:
        """A weight's path, such as `layers.0.up.weight`, says more than a function's name does."""
        if node.line is None:
            return ""
        function = node.line.function
        if node.line.name or node.op not in _PRODUCTS:
            return node.line.name or function
        weight = self._weight_among(node.operands) or self._inputs.get(node.operands[-1], "")
        if "." in weight or not function:
            return weight.removesuffix(".weight")
        return f"{function}({weight})" if weight else function
