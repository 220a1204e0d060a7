"""Builds NumPy's reductions from the IR's, which takes one axis."""

from typing import Any

from qcc.frontend.builders import views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import summation
from qcc.symbolic.dtypes import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    I64,
    NARROW_FLOATS,
    U8,
    U64,
    UNSIGNED,
    DType,
    as_dtype,
    widened,
)
from qcc.symbolic.expr import ONE, product
from qcc.symbolic.semantics import adjacent_order


def sorted_axes(node: Node, axis: Any) -> list[int]:
    rank = len(node.shape)
    given = range(rank) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    axes = sorted(views.axis_number(item, rank) for item in given)
    if len(set(axes)) < len(axes):
        raise InvalidValue(f"axes {axis} repeat")
    return axes


def reduce(
    kind: str,
    node: Node,
    axis: Any,
    keepdims: bool = False,
    empty: int | None = None,
    unordered: bool = False,
) -> Node:
    """Reduces in the node's own dtype. Several axes are first merged where the last of them is."""
    axes = sorted_axes(node, axis)
    order, first = adjacent_order(len(node.shape), axes)
    moved, end = views.transpose(node, order), first + len(axes)
    before, after = moved.shape[:first], moved.shape[end:]
    merged = views.reshaped(moved, [*before, product(moved.shape[first:end]), *after])
    fields = {"kind": kind, "axis": first, "empty": empty, "unordered": unordered or None}
    result = Node("reduce_axis", (merged,), node.dtype, (*before, *after), fields)
    shape = [ONE if a in axes else size for a, size in enumerate(node.shape)]
    return views.reshaped(result, shape) if keepdims else result


def _accumulator_dtype(dtype: DType) -> DType:
    """Returns the dtype in which elements of this dtype are reduced."""
    return {F16: F32, BF16: F32, BOOL: U8}.get(wide := widened(dtype), wide)


def _sum(node: Node, axis: Any, keepdims: bool) -> Node:
    count = product(node.shape[a] for a in sorted_axes(node, axis))
    dtype = _accumulator_dtype(node.dtype)
    # A tile's size that is not static is still no more than a block's.
    if not (node.location and count.constant is None):
        dtype = summation.accumulator(dtype, count)
    return reduce("sum", cast(node, dtype), axis, keepdims)


def result_dtype(node: Node, dtype: Any) -> DType:
    if dtype is None and node.dtype in NARROW_FLOATS:
        raise InvalidType(f"{node.dtype} has no arithmetic; cast it with astype first")
    usual = node.dtype if node.dtype in FLOATS else U64 if node.dtype in UNSIGNED else I64
    return usual if dtype is None else as_dtype(dtype)


def total(node: Node, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Node:
    dtype = result_dtype(node, dtype)
    return cast(_sum(cast(node, dtype), axis, keepdims), dtype)


def prod(a: Node, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Node:
    return multiplied(cast(a, result_dtype(a, dtype)), axis, keepdims=keepdims)


def multiplied(node: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    """Floats are multiplied in float64, so that a partial product seldom leaves the range."""
    wide = F64 if node.dtype in FLOATS else _accumulator_dtype(node.dtype)
    return cast(reduce("prod", cast(node, wide), axis, keepdims, empty=1), node.dtype)


def mean(node: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    dtype = node.dtype if node.dtype in FLOATS else F64
    count = dim(product(node.shape[a] for a in sorted_axes(node, axis)))
    summed = _sum(cast(node, dtype), axis, keepdims)
    return cast(apply("div", summed, cast(count, summed.dtype)), dtype)


def extreme(
    kind: str, node: Node, axis: Any = None, *, keepdims: bool = False, empty: int | None = None
) -> Node:
    return cast(
        reduce(kind, cast(node, _accumulator_dtype(node.dtype)), axis, keepdims, empty), node.dtype
    )
