"""Builds softmax, the norms, lookups and concatenation."""

from collections.abc import Sequence
from functools import reduce
from itertools import dropwhile
from numbers import Real
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import arithmetic, conform, reductions, slicing, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.graph import Node, constant
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import dtypes, shapes
from qcc.symbolic.dtypes import FLOATS, I64, INTEGERS, U64, working_dtype
from qcc.symbolic.expr import ONE, Expr


def _check_floats(x: Node, name: str) -> None:
    if x.dtype not in FLOATS:
        raise InvalidType(f"{name} takes floats, got {x.dtype}")


def softmax(x: Node, axis: Any) -> Node:
    _check_floats(x, "softmax")
    return Node("softmax", (x,), x.dtype, x.shape, {"axes": tuple(reductions.sorted_axes(x, axis))})


def log_sum_exp(x: Node, axes: Any) -> tuple[Node, Node]:
    """Returns two terms whose sum it is: the maximum where that is finite, and the rest."""
    top = reductions.extreme("max", x, axes, keepdims=True, empty=1)
    top = arithmetic.where(arithmetic.call(np.isfinite, top), top, 0)
    # The sum less 1 keeps the digits of a small rest.
    is_top = apply("eq", x, top)
    others = arithmetic.where(is_top, 0, apply("exp", apply("sub", x, top)))
    rest, ties = (reductions.total(cast(t, x.dtype), axes, keepdims=True) for t in (others, is_top))
    return top, apply("log1p", apply("add", rest, arithmetic.call(np.subtract, ties, 1)))


def log_softmax(x: Node, axes: Any) -> Node:
    _check_floats(x, "log_softmax")
    top, rest = log_sum_exp(wide := cast(x, working_dtype(x.dtype)), axes)
    return cast(apply("sub", apply("sub", wide, top), rest), x.dtype)


def normalized(x: Node, axes: Sequence[int], eps: Any, centred: bool) -> tuple[Node, Node, Node]:
    """Returns the normalized tensor, the mean and the reciprocal deviation, in float32 at least.
    Without `centred` there is no mean, and the input stands in for it."""
    _check_floats(x, "a norm")
    wide, numbers = cast(x, working_dtype(x.dtype)), tuple(reductions.sorted_axes(x, axes))
    operands, fields = (wide, cast(eps, wide.dtype)), {"axes": numbers, "centred": centred or None}
    reduced = tuple(ONE if axis in numbers else size for axis, size in enumerate(x.shape))

    def statistic(name: str) -> Node:
        return Node("norm", operands, wide.dtype, reduced, fields | {"statistic": name})

    result = Node("norm", operands, wide.dtype, x.shape, fields)
    return result, statistic("mean") if centred else wide, statistic("scale")


def norm(x: Node, weight: Node | None, bias: Node | None, eps: Any, centred: bool) -> Node:
    """Builds a layer or RMS norm over the last axis, or over as many as the weight spans."""
    if isinstance(eps, bool) or not isinstance(eps, Real) or not float(eps) >= 0:
        raise InvalidValue(f"eps must be a number that is not negative, got {eps!r}")
    spanned = list(dropwhile(lambda size: size == 1, weight.shape if weight else ()))
    if weight and spanned[1:]:
        given, whole, last = shapes.show(spanned), shapes.show(x.shape), x.shape[-len(spanned) :]
        why = f"a weight of shape {given} does not span the last axes of {whole}"
        if (weight := conform.to_shape(weight, last, why)).shape[-len(spanned) :] != last:
            raise InvalidValue(why)
    axes = list(range(-max(len(spanned), 1), 0))
    result = normalized(x, axes, float(eps), centred)[0]
    for function, operand in (("mul", weight), ("add", bias)):
        if operand:
            operand = conform.broadcastable(operand, x.shape)
            result = apply(function, result, cast(operand, result.dtype))
    return cast(result, x.dtype)


def _refuse_tiles(name: str, *nodes: Node) -> None:
    if any(node.location for node in nodes):
        raise InvalidType(f"{name} does not work on tiles; use tile.copy_in and tile.copy_out")


def is_clipped(indices: Node, size: Expr) -> bool:
    """Whether indices come from a `clip` to numbers within an axis."""
    if indices.op != "minimum" or indices.operands[0].op != "maximum":
        return False
    ends = [node.operands[1].array for node in (indices.operands[0], indices)]
    return all(end is not None and not end.ndim and 0 <= end < (size.constant or 0) for end in ends)


def take(table: Node, indices: Node, axis: Any, clamped: bool = False) -> Node:
    """`clamped` is for indices that need no check, since they were computed to be in range."""
    _refuse_tiles("take", table, indices)
    if indices.dtype not in INTEGERS:
        raise InvalidType(f"take: indices must be integers, got {indices.dtype}")
    if axis is None:
        table, axis = views.reshape(table, -1), 0
    number = views.axis_number(axis, len(table.shape))
    if indices.dtype == U64:  # so that none turns negative
        indices = apply("minimum", indices, constant(np.uint64(2**62)))
    if indices.array is not None and not indices.shape:
        return slicing.index(table, (*[slice(None)] * number, int(indices.array)))
    if indices.op == "dim":
        return slicing.index(table, (*[slice(None)] * number, indices.fields["at"][0]))
    shape = shapes.take(table.shape, indices.shape, number)
    fields = {
        "axis": number,
        "clamped": clamped or is_clipped(indices, table.shape[number]) or None,
    }
    return Node("take", (table, cast(indices, I64)), table.dtype, shape, fields)


def concat(parts: Sequence[Node], axis: Any) -> Node:
    _refuse_tiles("concat", *parts)
    if not parts:
        raise InvalidValue("concat needs at least one tensor")
    if axis is None:
        parts, axis = [views.reshape(part, -1) for part in parts], 0
    number, types = views.axis_number(axis, len(parts[0].shape)), {part.dtype for part in parts}
    dtype = reduce(_common_dtype, sorted(types, key=dtypes.ALL.index))
    listed, first = " and ".join(shapes.show(part.shape) for part in parts), parts[0].shape
    why = f"concat of shapes {listed}: they may differ only along axis {number}"
    parts = [
        conform.to_shape(part, shapes.take(first, part.shape[number : number + 1], number), why)
        if len(part.shape) == len(first)
        else part
        for part in parts
    ]
    shape = shapes.concat([part.shape for part in parts], number)
    parts = [cast(part, dtype) for part in parts]
    if all(eager.value_of(part) is not None for part in parts):
        return constant(np.concatenate(list(map(eager.compute, parts)), number))
    return conform.shortened(Node("concat", tuple(parts), dtype, shape, {"axis": number}))


def _common_dtype(first: dtypes.DType, second: dtypes.DType) -> dtypes.DType:
    zeros = (constant(np.zeros((), dtypes.widened(t))) for t in (first, second))
    return arithmetic.promote(np.maximum, list(zeros))[0].dtype
