"""Builds rotary position embeddings (RoPE)."""

import numpy as np

from qcc.frontend.builders import layers, slicing, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.graph import Node, constant, solver
from qcc.symbolic.dtypes import working_dtype
from qcc.symbolic.expr import ZERO, Expr


def rope(x: Node, cos: Node, sin: Node, interleaved: bool = False) -> Node:
    """Rotates pairs of the first elements of each head, one pair for each cosine. A pair is two
    neighbours if `interleaved`, and otherwise has an element in each half."""
    count, last = cos.shape[-1], len(x.shape) - 1
    rest = x.shape[-1] - 2 * count
    solver().require(rest, f"{count} angles are too many for {x.shape[-1]}")
    if rest == 0:
        return _rotate(x, cos, sin, interleaved)
    rotated = _rotate(slicing.window(x, last, ZERO, 2 * count), cos, sin, interleaved)
    return layers.concat([rotated, slicing.window(x, last, 2 * count, rest)], -1)


def _rotate(x: Node, cos: Node, sin: Node, interleaved: bool) -> Node:
    """With the pairs along an axis, (a, b) becomes (a, b) * cos + (b, a) * (-sin, sin)."""
    count, two, wide = cos.shape[-1], Expr.of(2), working_dtype(x.dtype)
    axis, grid = (-1, (count, two)) if interleaved else (-2, (two, count))
    pairs = views.reshaped(cast(x, wide), [*x.shape[:-1], *grid])
    cos, sin = (views.expand_dims(cast(table, wide), axis) for table in (cos, sin))
    signs = constant(np.array([-1, 1] if interleaved else [[-1], [1]], wide))
    straight = apply("mul", pairs, cos)
    crossed = apply("mul", views.flip(pairs, axis), apply("mul", sin, signs))
    result = cast(apply("add", straight, crossed), x.dtype)
    return views.reshaped(result, [*result.shape[:-2], x.shape[-1]])
