"""Attention: with rotary embeddings."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from qcc.frontend.builders import arranging, attention, conform, indexing, layers, slicing, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.rotary import rope
from qcc.frontend.builders.sizes import dim, iota
from qcc.frontend.graph import Node, solver
from qcc.frontend.onnx.operation import Operation, operator
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import BOOL, I64
from qcc.symbolic.expr import ZERO, Expr


def split_heads(x: Node, heads: Any) -> Node:
    """Views (batch, length, hidden) as (batch, heads, length, d)."""
    if len(x.shape) != 3 or heads < 1:
        raise InvalidValue("it takes a batch, a length and a hidden size, and a count of heads")
    return views.swap_axes(views.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), 1, 2)


def merge_heads(x: Node) -> Node:
    batch, heads, length, depth = x.shape
    return views.reshaped(views.swap_axes(x, 1, 2), [batch, length, heads * depth])


def appended(past: Node | None, new: Node) -> Node:
    """The new rows come first in the matching of sizes, since theirs are static more often."""
    if past is None:
        return new
    why = "the past must have the batch, the heads and the head size of what is added to it"
    return layers.concat(
        [conform.to_shape(past, (*new.shape[:2], past.shape[2], new.shape[3]), why), new], 2
    )


def combined(tests: Sequence[Node], added: Sequence[Node]) -> Node | None:
    """Makes one mask of those that are boolean and those that are added."""
    seen = reduce(partial(apply, "and"), tests) if tests else None
    total = reduce(partial(call, np.add), added) if added else None
    return where(seen, total, -np.inf) if seen and total else seen or total


def within(own: Node, keys: Expr, left: int, right: int) -> list[Node]:
    """Returns the tests of a window around each query's position. A side of -1 is open."""
    ahead = apply("sub", iota(keys), own)
    return [call(np.greater_equal, ahead, -left)] * (left >= 0) + [
        call(np.less_equal, ahead, right)
    ] * (right >= 0)


def _padded_mask(mask: Node, keys: Expr) -> Node:
    """A mask that is too short hides the last keys. One of a run-time length must be whole."""
    if not mask.shape or not (missing := (keys - mask.shape[-1]).constant):
        return mask
    widths = [*[(0, 0)] * (len(mask.shape) - 1), (0, missing)]
    return arranging.pad(mask, widths, constant_values=False if mask.dtype == BOOL else -np.inf)


@operator("Attention")
def standard_attention(op: Operation) -> tuple[Node, ...] | None:
    """A model that also wants the scores gets ONNX's own definition."""
    if op.wants(3):
        return None
    op.ignore("qk_matmul_output_mode", "softmax_precision", "q_num_heads", "kv_num_heads")
    q, k, v = (
        op[n] if len(op[n].shape) == 4 else split_heads(op[n], op.attribute(f"{name}_num_heads"))
        for n, name in enumerate(("q", "kv", "kv"))
    )
    k, v, queries = appended(op.optional(4), k), appended(op.optional(5), v), q.shape[2]
    keys, past, tests = k.shape[2], op[4].shape[2] if op.has(4) else ZERO, list[Node]()
    own = views.expand_dims(iota(queries, past), -1)
    if op.has(6):
        lengths = views.expand_dims(op[6], [1, 2, 3])
        own = apply("add", own, apply("sub", lengths, dim(queries + past)))
        tests.append(apply("lt", iota(keys), lengths))
    left, right = (op.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    right = 0 if op.attribute("is_causal", 0) else right
    causal = right == 0 and not op.has(6) and solver().simplify(past + queries - keys) == 0
    tests += [] if causal else within(own, keys, left, right)
    masks = [_padded_mask(op[3], keys)] if op.has(3) else []
    mask = combined(
        tests + [m for m in masks if m.dtype == BOOL], [m for m in masks if m.dtype != BOOL]
    )
    window = left + 1 if causal and left >= 0 else None
    options = attention.AttentionOptions(
        causal, window, op.attribute("scale", None), op.attribute("softcap", 0) or None
    )
    result = attention.attention(q, k, v, mask, options)
    return result if len(op[0].shape) == 4 else merge_heads(result), k, v


def rotated(x: Node, cos: Node, sin: Node, places: Node | None, interleaved: bool) -> Node:
    """Turns (batch, heads, length, d), by tables that are looked up at any `places`."""
    angles = (layers.take(table, places, 0) if places else table for table in (cos, sin))
    cos, sin = (views.expand_dims(table, -3) for table in angles)
    return rope(x, cos, sin, interleaved)


def _rotary(op: Operation, cos: Node, sin: Node, places: Node | None, heads: int) -> Node:
    is_split, used = len(op[0].shape) == 4, op.attribute("rotary_embedding_dim", 0)
    x = op[0] if is_split else split_heads(op[0], heads)
    half, why = Expr.of(used // 2) if used else x.shape[-1] // 2, "it needs an angle for each pair"
    for table in cos, sin:
        solver().require(table.shape[-1] - half, why)
    cos, sin = (slicing.window(table, len(table.shape) - 1, ZERO, half) for table in (cos, sin))
    result = rotated(x, cos, sin, places, bool(op.attribute("interleaved", 0)))
    return result if is_split else merge_heads(result)


@operator("RotaryEmbedding")
def rotary(op: Operation) -> Node:
    return _rotary(op, op[1], op[2], op.optional(3), op.attribute("num_heads", 0))


@operator("com.microsoft.RotaryEmbedding")
def rotary_from_offset(op: Operation) -> Node:
    """One position is that of the first token."""
    op.choice("scale", 1.0)
    op.choice("is_packed_batching", 0)
    places, length = cast(op[1], I64), op[0].shape[-2]
    if len(places.shape) < 2:
        places = apply("add", views.reshape(places, ()), indexing.positions([length], 0))
    heads = op.attribute("num_heads", 0) or (op[0].shape[-1] // (2 * op[2].shape[-1])).constant
    if (used := op.attribute("rotary_embedding_dim", 0)) and op[2].shape[-1] != used // 2:
        raise InvalidValue(f"its tables must have {used // 2} columns, and have {op[2].shape[-1]}")
    return _rotary(op, op[2], op[3], places, heads or 0)
