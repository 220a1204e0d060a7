"""A Python number that a branch gives, or a loop carries, takes the type of the tensor it meets."""

from collections.abc import Iterable

import numpy as np

from qcc.frontend.builders import arithmetic, views
from qcc.frontend.graph import Node, ancestry
from qcc.symbolic.dtypes import BOOL, FLOATS, DType
from qcc.symbolic.functions import FUNCTIONS


def kind_of(dtype: DType) -> int:
    """Ranks booleans below integers, and those below floats."""
    return 2 if dtype in FLOATS else int(dtype != BOOL)


def adopted(number: arithmetic.Operand, model: Node) -> Node:
    """Returns a number in the model's dtype and shape, unless that would change its value."""
    given = arithmetic.strong(number)
    if isinstance(number, Node) or kind_of(given.dtype) > kind_of(model.dtype):
        return given
    with np.errstate(over="ignore"):
        converted = arithmetic.cast(number, model.dtype)
    if given.array is not None and converted.array is not None:
        if np.isinf(converted.array.astype(float)) and np.isfinite(given.array):
            return given
    return views.spread_to(converted, model.shape)


def could_tell_spread(parameter: Node, results: Iterable[Node], own_result: Node) -> bool:
    """Whether a body would notice that a number in its state has become a tensor full of it. It
    does not if it only does arithmetic with that, until it meets a tensor of the whole shape."""
    results, spread = list(results), {parameter}
    for node in ancestry(results, callees=False):
        if spread.isdisjoint(node.operands):
            continue
        if node.op != "cast" and node.op not in FUNCTIONS:
            return True
        others = [operand for operand in node.operands if operand not in spread]
        if not any(operand.shape == node.shape for operand in others):
            spread.add(node)
    return any(node in spread and node is not own_result for node in results)
