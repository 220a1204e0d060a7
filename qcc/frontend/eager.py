"""Computes nodes that depend only on constants, for graph functions that get plain arrays."""

from typing import Any

import numpy as np

from qcc.core import dtypes, functions
from qcc.core.dtypes import Array
from qcc.core.errors import InvalidValue
from qcc.core.shapes import Slice
from qcc.frontend.graph import Node


def compute(node: Node) -> Array:
    if node.array is not None:
        return node.array
    with np.errstate(all="ignore"):
        return np.asarray(_step(node, *map(compute, node.operands)))


def _step(node: Node, *arrays: Array) -> Any:
    array, fields, shape = arrays[0], node.fields, [size.at({}) for size in node.shape]
    match node.op:
        case "cast":
            return dtypes.cast(array, node.dtype)
        case "reshape":
            return array.reshape(shape)
        case "broadcast":
            return np.broadcast_to(array, shape)
        case "transpose":
            return array.transpose(fields["order"])
        case "slice":
            items = fields["subscripts"]
            return array[
                tuple(slice(s.start, s.stop, s.step) if isinstance(s, Slice) else s for s in items)
            ]
        case "reduce_axis":
            if fields["kind"] != "sum" and not array.shape[fields["axis"]] and not fields["empty"]:
                raise InvalidValue(f"the {fields['kind']} of no elements has no value")
            return functions.reduce(fields["kind"], array, fields["axis"])
        case "matmul":
            exact = array.astype(dtypes.F64) @ arrays[1].astype(dtypes.F64)
            if np.any(abs(exact) >= 2**31):
                raise InvalidValue("the sum overflows int32")
            return exact.astype(dtypes.I32)
        case _:
            return functions.FUNCTIONS[node.op].meaning(*arrays)
