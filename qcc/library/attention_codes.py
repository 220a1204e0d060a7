"""Rounds attention's operands to 16-bit integers, with a step for each query, key and value.

The channels of q and k are balanced by all of the keys, so none may be masked.
"""

from qcc.dialects.graph import AttentionOp
from qcc.frontend.builders import slicing, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.graph import Node
from qcc.library import balancing, scaled_int16
from qcc.library.operands import padded
from qcc.symbolic.dtypes import F32
from qcc.symbolic.expr import ZERO, ceildiv, round_up
from qcc.symbolic.precision import LARGEST_VALUE


def rounded(q: Node, k: Node, v: Node) -> tuple[list[Node], list[Node]]:
    """Returns the codes of q, k and v, and their steps."""
    q, k, v = (cast(side, F32) for side in (q, k, v))
    factors = balancing.factors(views.expand_dims(views.swap_axes(k, -2, -1), -2))
    factors = views.expand_dims(factors, -2)
    by_key_head = views.reshape(q, [*k.shape[:-2], q.shape[-3] // k.shape[-3], *q.shape[-2:]])
    q = views.reshape(apply("mul", by_key_head, views.expand_dims(factors, -2)), q.shape)
    k = apply("mul", k, scaled_int16.reciprocal(factors))
    pairs = _in_columns(q, scaled_int16.row_steps(q)), scaled_int16.rows(k), _values(v)
    return [codes for codes, _ in pairs], [views.squeeze(steps, -1) for _, steps in pairs]


def _values(v: Node) -> tuple[Node, Node]:
    """Each block of keys is transposed by itself, so that a task reads one stream."""
    (*heads, count, width), size = v.shape, AttentionOp.VALUE_BLOCK
    whole = padded(v, {len(heads): (ZERO, round_up(count, size) - count)})
    blocks = views.reshape(whole, [*heads, ceildiv(count, size), size, width])
    largest = Term(scaled_int16.magnitudes(blocks, -1))
    codes, steps = (
        views.reshape(part, [*whole.shape[:-1], part.shape[-1]])
        for part in _in_columns(blocks, (largest * (1 / LARGEST_VALUE)).node)
    )
    return codes, slicing.window(steps, len(heads), ZERO, count)


def _in_columns(x: Node, step: Node) -> tuple[Node, Node]:
    """Rounds rows, and stores them as columns: queries lie along the vectors, and the instruction
    takes pairs of adjacent keys' values."""
    codes, step = scaled_int16.rounded(views.swap_axes(x, -2, -1), views.swap_axes(step, -2, -1))
    return views.swap_axes(codes, -2, -1), views.swap_axes(step, -2, -1)
