"""Computes nodes that depend only on constants, for graph functions that get plain arrays."""

from collections.abc import Sequence

import numpy as np

from qcc.frontend.graph import Node, ancestry
from qcc.support.errors import InvalidValue
from qcc.symbolic import semantics
from qcc.symbolic.dtypes import F64, I32, Array
from qcc.symbolic.subscripts import Equation


def compute(node: Node) -> Array:
    values: dict[Node, Array] = {}
    for item in ancestry([node]):
        if item.array is not None:
            values[item] = item.array
            continue
        arrays = [values[operand] for operand in item.operands]
        with np.errstate(all="ignore"):
            instance = semantics.Instance(arrays, item.fields, item.dtype, item.shape)
            _check_requirements(item, instance)
            values[item] = semantics.compute(item.op, instance)
    return values[node]


def value_of(node: Node) -> Array | None:
    """Returns the array that a constant or a view of one holds, and None for any other node."""
    source = node
    while source.op in ("reshape", "transpose", "slice"):
        source = source.operands[0]
    return None if source.array is None else compute(node)


def _check_requirements(node: Node, instance: semantics.Instance) -> None:
    """Refuses what the compiler would, but goes by the operands' values instead of their types."""
    fields, arrays = node.fields, instance.arrays
    if node.op == "reduce_axis" and fields["kind"] != "sum" and not fields["empty"]:
        if not arrays[0].shape[fields["axis"]]:
            raise InvalidValue(f"the {fields['kind']} of no elements has no value")
    elif node.op in ("matmul", "einsum", "conv") and node.dtype == I32:
        if node.op == "conv":
            arrays = [semantics.patches(instance), arrays[1]]
        if np.any(_accumulator_bound(node, [array.astype(F64) for array in arrays]) >= 2**31):
            raise InvalidValue("the sum could overflow int32")


def _accumulator_bound(node: Node, arrays: Sequence[Array]) -> Array:
    """Returns a bound on the magnitude of each sum of an integer contraction.

    With zero points the matmul itself may wrap, since other nodes subtract their terms from it.
    The bound is then on the final sum.
    """
    if node.op == "einsum":
        equation = Equation.parse(node.fields["letters"])
        return equation.compute(list(map(np.abs, arrays)), F64) if equation.summed else np.zeros(())
    lhs, rhs = arrays
    if not (points := node.fields["zero_points"]):
        return abs(lhs @ rhs)
    sides = (lhs, points[:2]), (rhs, points[2:])
    lhs, rhs = (np.maximum(abs(x - low), abs(x - high)) for x, (low, high) in sides)
    return lhs @ rhs
