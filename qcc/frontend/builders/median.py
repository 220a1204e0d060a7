"""Builds `median` by radix selection, which counts in vectors and moves no element."""

from typing import Any

import numpy as np

from qcc.frontend.builders import ordering, reductions, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.control import Loop
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.sizes import counting_dtype, dim
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidType
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import F64, FLOATS, working_dtype
from qcc.symbolic.expr import ONE, Expr, product

_DIGIT_BITS = 2
_SHORT_ROW = 64


def median(
    a: Node, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> Node:
    if a.location:
        raise InvalidType("median does not work on tiles")
    axes, dtype = reductions.sorted_axes(a, axis), a.dtype if a.dtype in FLOATS else F64
    result = cast(_median(*_as_matrix(a, axes), working_dtype(dtype)), dtype)
    kept = [ONE if number in axes else size for number, size in enumerate(a.shape)]
    return views.squeeze(views.reshaped(result, kept), () if keepdims else axes)


def _as_matrix(x: Node, axes: list[int]) -> tuple[Node, int]:
    """Merges these axes into one, and the others into another. Returns the number of the first,
    which is 0 if vectors had better run along the other."""
    others = [number for number in range(len(x.shape)) if number not in axes]
    length, count = (product(x.shape[number] for number in some) for some in (axes, others))
    is_short = solver().proves(_SHORT_ROW - length)
    is_leading = axes == list(range(len(axes))) and not solver().proves(_SHORT_ROW - count)
    if is_short or is_leading:
        return views.reshaped(views.transpose(x, axes + others), [length, count]), 0
    return views.reshaped(views.transpose(x, others + axes), [count, length]), 1


def _median(x: Node, axis: int, dtype: dtypes.DType) -> Node:
    length, keys, values = Term(dim(x.shape[axis])), ordering.sort_keys(x), cast(x, dtype)
    is_low = call(np.less_equal, keys, _key_of_rank(keys, axis, ((length - 1) // 2).node))

    def extreme(kind: str, candidates: Node) -> Term:
        return Term(reductions.extreme(kind, candidates, axis, keepdims=True, empty=1))

    low = extreme("max", where(is_low, values, -np.inf))
    above = extreme("min", where(is_low, np.inf, values))
    high = (Term(_count(is_low, axis)) > length // 2).choose(low, above)
    middle = (length % 2 > 0).choose(low, (low + high) * 0.5)
    # A NaN has the highest key, so it is in `above` unless it is in `low`.
    return (above.apply("ne", above) | (length < 1)).choose(np.nan, middle).node


def _count(mask: Node, axis: int) -> Node:
    dtype = counting_dtype(mask.shape[axis])
    return reductions.reduce("sum", cast(mask, dtype), axis, keepdims=True)


def _key_of_rank(keys: Node, axis: int, rank: Node) -> Node:
    """Finds the highest key that at most `rank` keys are below, a digit in each trip."""
    bits, lowest = 8 * keys.dtype.itemsize, dtypes.integer_range(keys.dtype)[0]
    shape = [ONE if number == axis else size for number, size in enumerate(keys.shape)]
    loop = Loop(Expr.of(bits // _DIGIT_BITS))
    prefix = loop.carried(views.broadcast_to(cast(lowest, keys.dtype), shape))
    with loop.tracing():
        shift, found = cast(dim(bits - _DIGIT_BITS * (loop.index + 1)), keys.dtype), prefix
        for digit in range(1, 2**_DIGIT_BITS):
            pivot = apply("add", prefix, apply("shl", cast(digit, keys.dtype), shift))
            below = _count(call(np.less, keys, pivot), axis)
            found = where(call(np.less_equal, below, rank), pivot, found)
        loop.results = [found]
    return loop.finish()[0]
