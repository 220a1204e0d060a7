"""Computes nodes that depend only on constants, for graph functions that get plain arrays."""

from typing import Any

import numpy as np

from qcc.frontend.graph import Node, ancestry
from qcc.support.errors import InvalidValue
from qcc.symbolic import dtypes, functions
from qcc.symbolic.dtypes import Array
from qcc.symbolic.shapes import numpy_key
from qcc.symbolic.subscripts import Equation


def compute(node: Node) -> Array:
    values: dict[Node, Array] = {}
    for item in ancestry([node]):
        with np.errstate(all="ignore"):
            known = item.array
            arrays = map(values.__getitem__, item.operands)
            values[item] = np.asarray(_step(item, *arrays)) if known is None else known
    return values[node]


def _step(node: Node, *arrays: Array) -> Any:
    array, fields, shape = arrays[0], node.fields, [size.at({}) for size in node.shape]
    match node.op:
        case "cast":
            return dtypes.cast(array, node.dtype)
        case "bitcast":
            return array.view(node.dtype)
        case "matmul" if node.dtype in dtypes.FLOATS:
            a, b = map(functions.FUNCTIONS["hf32"].meaning, arrays) if fields["hf32"] else arrays
            return (a.astype(dtypes.F64) @ b.astype(dtypes.F64)).astype(node.dtype)
        case "einsum":
            equation = Equation.parse(fields["letters"])
            if node.dtype == dtypes.I32 and equation.summed:
                _check_exact(
                    equation.compute([abs(a.astype(dtypes.F64)) for a in arrays], dtypes.F64)
                )
            return equation.compute(arrays, node.dtype)
        case "reshape":
            return array.reshape(shape)
        case "broadcast":
            return np.broadcast_to(array, shape)
        case "transpose":
            return array.transpose(fields["order"])
        case "slice":
            return array[numpy_key(fields["subscripts"])]
        case "take":
            return functions.take(array, arrays[1], fields["axis"])
        case "concat":
            return np.concatenate(arrays, fields["axis"])
        case "reduce_axis":
            if fields["kind"] != "sum" and not array.shape[fields["axis"]] and not fields["empty"]:
                raise InvalidValue(f"the {fields['kind']} of no elements has no value")
            return functions.reduce(fields["kind"], array, fields["axis"])
        case "matmul":
            return _product(array, arrays[1], fields["zero_points"])
        case _:
            return functions.FUNCTIONS[node.op].meaning(*arrays)


def _product(a: Array, b: Array, zero_points: tuple[int, ...] | None) -> Array:
    """With zero points it may wrap: other nodes take their share off again."""
    a, b = a.astype(dtypes.F64), b.astype(dtypes.F64)
    largest = abs(exact := a @ b)
    if points := zero_points:
        sides = (a, points[:2]), (b, points[2:])
        far = [np.maximum(abs(x - low), abs(x - high)) for x, (low, high) in sides]
        largest = far[0] @ far[1]
    _check_exact(largest)
    return exact.astype(dtypes.I64).astype(dtypes.I32)


def _check_exact(largest: Array) -> None:
    if np.any(largest >= 2**31):
        raise InvalidValue("the sum could overflow int32")


def value_of(node: Node) -> Array | None:
    """The array that a view of a constant holds, or None."""
    source = node
    while source.op in ("reshape", "transpose", "slice"):
        source = source.operands[0]
    return None if source.array is None else compute(node)
