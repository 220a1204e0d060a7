"""Fused attention: from ONNX Runtime's optimizer, and from its exporter of language models."""

from itertools import accumulate

import numpy as np

from qcc.frontend.builders import (
    arranging,
    attention,
    conform,
    indexing,
    layers,
    quantization,
    reductions,
    slicing,
    views,
)
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.control import as_size
from qcc.frontend.builders.sizes import as_expr, dim, iota
from qcc.frontend.graph import Node, solver
from qcc.frontend.onnx.operation import Operation, operator
from qcc.frontend.onnx.operators.attention import (
    appended,
    combined,
    merge_heads,
    rotated,
    split_heads,
    within,
)
from qcc.frontend.onnx.operators.contractions import parameter
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import F32, I64
from qcc.symbolic.expr import ONE, ZERO, Expr


def _parts(x: Node, axis: int, sizes: list[Expr]) -> list[Node]:
    starts = accumulate([ZERO, *sizes])
    x = conform.to_shape(x, (sum(sizes, ZERO), *x.shape[axis + 1 :]), "Q, K and V must fill it")
    if x.shape[axis] != sum(sizes, ZERO):
        raise InvalidValue(f"Q, K and V of sizes {shapes.show(sizes)} do not fill {x.shape[axis]}")
    return [
        slicing.window(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)
    ]


def _seen(mask: Node, batch: Expr, keys: Expr) -> Node:
    """Reads a padding mask: flags for the keys, or each row's end and perhaps its start."""
    if len(mask.shape) in (2, 3):
        return call(np.greater, views.expand_dims(mask, [1, 2][: 4 - len(mask.shape)]), 0)
    if len(mask.shape) != 1:
        raise InvalidValue(f"a padding mask of shape {shapes.show(mask.shape)} is not supported")
    ends = views.expand_dims(cast(mask, I64), [1, 2, 3])
    if (count := mask.shape[0]) != 2 * batch:
        why = "a mask of ends has one for each row; one with starts too needs a fixed batch"
        solver().require(-solver().absolute(count - batch), why)
        return apply("lt", iota(keys), slicing.window(ends, 0, ZERO, batch))
    ends, starts = _parts(ends, 0, [batch, batch])
    return apply("and", apply("lt", iota(keys), ends), apply("le", starts, iota(keys)))


def _attended(
    op: Operation, q: Node, k: Node, v: Node, mask: Node | None, bias: Node | None
) -> Node:
    added, hidden = [bias] if bias else [], op.attribute("mask_filter_value", -10000.0)
    if mask:
        added.append(where(_seen(mask, q.shape[0], k.shape[2]), cast(0, F32), hidden))
    causal, scale = bool(op.attribute("unidirectional", 0)), op.attribute("scale", 0) or None
    options = attention.AttentionOptions(causal, None, scale, None)
    return merge_heads(attention.attention(q, k, v, combined([], added), options))


def _self_attention(
    op: Operation, projected: Node, mask: Node | None, past: Node | None, bias: Node | None
) -> tuple[Node, Node]:
    op.choice("do_rotary", 0)
    op.choice("past_present_share_buffer", 0)
    op.ignore("rotary_embedding_dim")
    sizes = list(map(as_expr, op.attribute("qkv_hidden_sizes", [projected.shape[-1] // 3] * 3)))
    q, k, v = (split_heads(x, op.attribute("num_heads")) for x in _parts(projected, 2, sizes))
    k, v = (appended(past and slicing.index(past, n), x) for n, x in enumerate((k, v)))
    return _attended(op, q, k, v, mask, bias), arranging.stack([k, v]) if op.wants(1) else k


@operator("com.microsoft.Attention")
def projecting_attention(op: Operation) -> tuple[Node, Node]:
    op.refuse_inputs(6)
    projected = quantization.matmul(op[0], op[1], 0, 0)
    projected = call(np.add, projected, op[2]) if op.has(2) else projected
    return _self_attention(op, cast(projected, op[0].dtype), *map(op.optional, (3, 4, 5)))


@operator("com.microsoft.QAttention")
def quantized_attention(op: Operation) -> tuple[Node, Node]:
    acc = quantization.matmul(op[0], op[1], parameter(op, 6), parameter(op, 7))
    scale = apply("mul", *(cast(parameter(op, number), F32) for number in (3, 4)))
    projected = call(np.add, apply("mul", cast(acc, F32), scale), op[2])
    return _self_attention(op, cast(projected, op[2].dtype), op.optional(5), op.optional(8), None)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(op: Operation) -> tuple[Node | None, ...]:
    op.refuse_inputs(8)
    given, heads = [x for x in map(op.optional, range(3)) if x], op.attribute("num_heads")
    if len(given[-1].shape) == 5:  # packed as (batch, length, heads, 2 or 3, d)
        packed = (slicing.index(given[-1], (..., n, slice(None))) for n in range(4 - len(given)))
        given[-1:] = [merge_heads(views.swap_axes(x, 1, 2)) for x in packed]
    if op.has(3):  # keys and values that are already split have theirs
        widths = [x.shape[-1] * (heads if len(x.shape) == 4 else 1) for x in given]
        pairs = zip(given, _parts(op[3], 0, widths), strict=True)
        given = [x if len(x.shape) == 4 else apply("add", x, bias) for x, bias in pairs]
    q, k, v = (x if len(x.shape) == 4 else split_heads(x, heads) for x in given)
    if op.attribute("unidirectional", 0):
        solver().equate(
            q.shape[2], k.shape[2], "to be unidirectional, it needs a key for each query"
        )
    k, v = appended(op.optional(6), k), appended(op.optional(7), v)
    return _attended(op, q, k, v, op.optional(4), op.optional(5)), k, v, None


def _grouped_heads(op: Operation) -> list[Node]:
    counts = [op.attribute("num_heads"), *[op.attribute("kv_num_heads")] * 2]
    if op.has(1):
        q, k, v = (split_heads(op[number], count) for number, count in enumerate(counts))
    else:
        q, k, v = _parts(split_heads(op[0], sum(counts)), 1, list(map(Expr.of, counts)))
    shared = op.attribute("qk_norm_epsilon", 1e-6)
    q, k = (
        layers.norm(x, op[n], None, eps, centred=False) if op.has(n) else x
        for n, x, name in ((14, q, "q"), (15, k, "k"))
        for eps in [op.attribute(f"{name}_norm_epsilon", shared)]
    )
    return [q, k, v]


def _written(past: Node | None, new: Node, starts: Node, total: Expr) -> Node:
    """Returns a cache that has each row's past, then its new tokens, and then zeros."""
    batch, heads, length, depth = new.shape
    if past is None:
        past = views.broadcast_to(cast(0, new.dtype), [batch, heads, ZERO, depth])
    past = conform.to_shape(
        past, (batch, heads, past.shape[2], depth), "the past must fit the keys"
    )
    room = solver().maximum(total - past.shape[2], ZERO)
    why = "with no new keys, the past must have the total length"
    solver().require(length - solver().minimum(room, ONE), why)
    cache = arranging.pad(past, [(0, 0), (0, 0), (0, room), (0, 0)])
    kept = apply("lt", indexing.positions(cache.shape, 2), views.expand_dims(starts, [1, 2, 3]))
    return _with_rows(where(kept, cache, 0), new, starts)


def _with_rows(cache: Node, new: Node, starts: Node, last: Expr | None = None) -> Node:
    if new.shape[2] == 0:
        return cache
    places = [indexing.positions(new.shape[:3], axis) for axis in range(3)]
    places[2] = apply("add", places[2], views.expand_dims(starts, [1, 2]))
    places[2] = places[2] if last is None else call(np.minimum, places[2], dim(last))
    return indexing.put(cache, places, new)


def _written_in_place(past: Node, new: Node, starts: Node, total: Expr) -> Node:
    """A row that is short of the total gets zeros up to it, since what lies there may be NaN."""
    batch, heads, _, depth = new.shape
    past = conform.to_shape(
        past, (batch, heads, past.shape[2], depth), "the past must fit the keys"
    )
    solver().require(past.shape[2] - total, "a cache that is updated in place must hold the total")
    if solver().simplify(batch) != 1:
        least = reductions.extreme("min", starts, None, empty=1)
        gap = as_size(call(np.maximum, apply("sub", dim(total), least), 0))
        zeros = views.broadcast_to(cast(0, new.dtype), [batch, heads, gap, depth])
        past = _with_rows(past, zeros, starts, total - 1)
    return _with_rows(past, new, starts)


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(op: Operation) -> tuple[Node | None, ...]:
    """A first prompt is padded on the right. Otherwise each row ends with its new tokens. A
    layer that shares another's cache has no new keys, and its past already holds them all."""
    op.refuse_inputs(11, 14)  # the heads' sinks, and the scales of a quantized cache
    op.refuse_inputs(16)  # the lengths of padded chunks
    op.choice("smooth_softmax", 0, -1)
    op.choice("qk_output", 0)
    op.choice("sliding_window_cache", 0)
    op.choice("causal", 1)
    op.choice("k_quant_type", "NONE")
    op.choice("v_quant_type", "NONE")
    op.ignore("kv_cache_bit_width")
    (q, k, v), (total,) = _grouped_heads(op), map(as_expr, op.sizes(6))
    length, ends = q.shape[2], call(np.add, views.reshape(cast(op[5], I64), [q.shape[0]]), 1)
    solver().require(total - length, "the total length cannot be less than the new tokens'")
    added = k.shape[2]
    solver().equate(added, v.shape[2], "there must be a value for each key")
    why = "there must be a new key for each query, or none"
    solver().require(-solver().minimum(added, solver().absolute(length - added)), why)
    is_later = cast(dim(total - length), np.dtype(bool))
    starts = where(is_later, call(np.maximum, apply("sub", ends, dim(length)), 0), 0)
    own = apply("add", views.expand_dims(starts, 1), iota(length))
    interleaved = bool(op.attribute("rotary_interleaved", 0))
    if op.attribute("do_rotary", 0):
        places = own
        if op.has(9):
            first = apply("add", slicing.index(cast(op[9], I64), (0, 0)), iota(length))
            places = where(is_later, cast(op[9], I64), first)
        q = rotated(q, op[7], op[8], places, interleaved)
        key_places = slicing.window(places, len(places.shape) - 1, ZERO, added)
        k = rotated(k, op[7], op[8], key_places, interleaved)
    kept = where(call(np.equal, dim(added), 0), ends, starts)

    def cache(past: int, present: int, new: Node) -> Node:
        names = (*op.proto.output, "", "")[present], op.proto.input[past]
        if op.model.is_in_place(*names) and added != 0:
            return _written_in_place(op[past], new, kept, total)
        return _written(op.optional(past), new, kept, total)

    caches = [cache(3, 1, k), cache(4, 2, v)]
    width, column = op.attribute("local_window_size", -1), views.expand_dims(own, [1, 3])
    if width == 0:
        raise InvalidValue("local_window_size = 0 hides every key")
    tests = within(column, total, max(width - 1, -1), 0)
    tests.append(apply("lt", iota(total), views.expand_dims(ends, [1, 2, 3])))
    scale, cap = (op.attribute(name, 0) or None for name in ("scale", "softcap"))
    options = attention.AttentionOptions(True, None, scale, cap)
    k, v = (slicing.window(cache, 2, ZERO, total) for cache in caches)
    result = attention.attention(q, k, v, combined(tests, [op[10]] if op.has(10) else []), options)
    return merge_heads(result), *caches, None
