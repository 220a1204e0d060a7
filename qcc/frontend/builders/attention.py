"""Builds scaled dot-product attention: as one op where that applies, and else spelled out."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from qcc.frontend.builders import (
    conform,
    quantization,
    reductions,
    views,
)
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.sizes import as_expr, dim, iota
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BOOL, F32, F64, FLOATS, DType, working_dtype
from qcc.symbolic.expr import ONE, Expr


@dataclass(frozen=True)
class AttentionOptions:
    causal: Any
    window: Any
    scale: Any
    softcap: Any
    result: DType | None = None
    """The result's type, if it is not the queries'."""
    deepest: int = shapes.DEEPEST_ON_ANY_TARGET
    """Larger heads are spelled out."""

    def __post_init__(self) -> None:
        if not isinstance(self.causal, bool | np.bool):
            raise InvalidType(f"attention: causal must be True or False, got {self.causal!r}")
        for name, value in ("scale", self.scale), ("softcap", self.softcap):
            if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
                raise InvalidValue(f"attention: {name} must be a finite number, got {value!r}")
        if self.softcap is not None and self.softcap <= 0:
            raise InvalidValue(f"attention: softcap must be positive, got {self.softcap}")


def attention(
    q: Node, k: Node, v: Node, mask: Node | None, options: AttentionOptions,
    sinks: Node | None = None,
) -> Node:  # fmt: skip
    k, v = _conforming(q, k, v)
    sinks = sinks and checked_sinks(sinks, q)
    narrow = all(x.dtype in shapes.ATTENTION_DTYPES and not x.location for x in (q, k, v))
    short = all(shapes.is_attention_depth(x.shape[-1], options.deepest) for x in (q, k, v))
    if narrow and short and q.shape[-1] == k.shape[-1] and shapes.attention_group(q.shape, k.shape):
        return _as_op(q, k, v, mask, options, sinks)
    return _spelled_out(q, k, v, mask, options, sinks)


def checked_sinks(sinks: Node, q: Node) -> Node:
    if sinks.dtype not in FLOATS:
        raise InvalidType(f"attention: sinks are floats, got {sinks.dtype}")
    heads, shown = q.shape[-3], shapes.show(sinks.shape)
    why = f"attention: sinks need one logit for each of the {heads} heads, got the shape {shown}"
    if len(sinks.shape) != 1:
        raise InvalidValue(why)
    solver().equate(sinks.shape[0], heads, why)
    return views.reshaped(sinks, [heads])


def _as_op(
    q: Node, k: Node, v: Node, mask: Node | None, options: AttentionOptions, sinks: Node | None
) -> Node:
    batch = conform.common_shape(*(x.shape[:-3] for x in (q, k, v)))
    q, k, v = (views.spread_to(x, (*batch, *x.shape[-3:])) for x in (q, k, v))
    scale = q.shape[-1].at({}) ** -0.5 if options.scale is None else options.scale
    operands = [q, k, v, cast(float(scale), F32)]
    if mask is not None:
        operands.append(views.spread_to(_checked_mask(mask, F32), (*q.shape[:-1], k.shape[-2])))
    if options.softcap is not None:
        operands.append(cast(float(options.softcap), F32))
    if sinks is not None:
        operands.append(views.spread_to(cast(sinks, F32), q.shape[:-2]))
    window = None if options.window is None else [window_width(options.window)]
    fields = {"causal": bool(options.causal or window) or None, "window": window}
    shape = *q.shape[:-1], v.shape[-1]
    return Node("attention", tuple(operands), options.result or q.dtype, shape, fields)


def _checked_mask(mask: Node, dtype: DType) -> Node:
    if mask.dtype not in (BOOL, *FLOATS):
        raise InvalidType(f"attention: a mask is boolean, or floats to add; got {mask.dtype}")
    return mask if mask.dtype == BOOL else cast(mask, dtype)


def window_width(window: Any) -> Expr:
    width = as_expr(window, "attention's window")
    solver().require(width - 1, f"attention: the window must be 1 or more, and is {width}")
    return Expr.of(min(width.offset, 2**48)) if not width.variables else width


def _spelled_out(
    q: Node, k: Node, v: Node, mask: Node | None, options: AttentionOptions, sinks: Node | None
) -> Node:
    wide, heads = working_dtype(q.dtype), k.shape[-3]
    # The query heads that share a key head get an axis of their own, along which it broadcasts.
    keys, values = (views.expand_dims(cast(x, wide, lazily=True), -3) for x in (k, v))
    keys = views.swap_axes(keys, -2, -1)
    scores = quantization.matmul(_grouped(cast(q, wide), heads), keys, 0, 0)
    scores = _scaled(scores, q.shape[-1], options)
    if mask is not None:
        whole = (*scores.shape[:-4], *q.shape[-3:-1], k.shape[-2])
        scores = masked(scores, _grouped(conform.broadcastable(mask, whole), heads))
    if options.causal or options.window is not None:
        scores = masked(scores, _visible(q.shape[-2], k.shape[-2], options.window))
    sinks = sinks and _grouped(views.reshaped(cast(sinks, wide), [*sinks.shape, ONE, ONE]), heads)
    mixed = _softmax_times(scores, values, sinks)
    merged = views.reshaped(mixed, (*mixed.shape[:-4], *q.shape[-3:-1], mixed.shape[-1]))
    return cast(merged, options.result or q.dtype)


def _conforming(q: Node, k: Node, v: Node) -> tuple[Node, Node]:
    listed = " and ".join(shapes.show(x.shape) for x in (q, k, v))
    if any(x.dtype not in FLOATS for x in (q, k, v)):
        raise InvalidType(f"attention takes floats, got {q.dtype}, {k.dtype} and {v.dtype}")
    if any(len(x.shape) < 3 for x in (q, k, v)):
        raise InvalidValue(f"attention takes shapes (..., heads, length, d), got {listed}")
    why = f"attention of shapes {listed}: k and v must have the same heads and length"
    if (v := conform.to_shape(v, (*k.shape[-3:-1], v.shape[-1]), why)).shape[-3:-1] != k.shape[
        -3:-1
    ]:
        raise InvalidValue(why)
    why = f"attention of shapes {listed}: the heads of k must divide those of q"
    solver().require(k.shape[-3] - 1, why)
    solver().equate(q.shape[-3], solver().floor_divide(q.shape[-3], k.shape[-3]) * k.shape[-3], why)
    return k, v


def _grouped(x: Node, heads: Expr) -> Node:
    """Splits the axis of heads in two, by key head."""
    if len(x.shape) < 3:
        return x
    if x.shape[-3] == 1:
        return views.expand_dims(x, -3)
    group = solver().floor_divide(x.shape[-3], heads)
    return views.reshape(x, [*x.shape[:-3], heads, group, *x.shape[-2:]])


def _scaled(scores: Node, depth: Expr, options: AttentionOptions) -> Node:
    if options.scale is None:
        root = apply("sqrt", cast(dim(solver().maximum(depth, ONE)), F64))
        scale = cast(apply("div", cast(1, F64), root), scores.dtype)
    else:
        scale = cast(float(options.scale), scores.dtype)
    scores = call(np.multiply, scores, scale)
    if options.softcap is None:
        return scores
    cap = float(options.softcap)
    return call(np.multiply, call(np.tanh, call(np.multiply, scores, 1 / cap)), cap)


def masked(scores: Node, mask: Node) -> Node:
    if mask.dtype == BOOL:
        return where(mask, scores, -np.inf)
    return call(np.add, scores, _checked_mask(mask, scores.dtype))


def _visible(queries: Expr, keys: Expr, window: Any) -> Node:
    """The last query is aligned with the last key."""
    own = views.expand_dims(iota(queries, keys - queries), -1)
    seen = call(np.less_equal, iota(keys), own)
    if window is None:
        return seen
    return call(np.logical_and, seen, call(np.less, own, iota(keys, window_width(window))))


def _softmax_times(scores: Node, values: Node, sinks: Node | None) -> Node:
    """A query that sees no key has weights of 0, and so gives zeros."""
    largest = reductions.reduce("max", scores, -1, keepdims=True, empty=1)
    largest = call(np.maximum, largest, float(np.finfo(scores.dtype).min))
    largest = call(np.maximum, largest, sinks) if sinks else largest
    weights = call(np.exp, call(np.subtract, scores, largest))
    total = reductions.reduce("sum", weights, -1, keepdims=True)
    total = call(np.add, total, call(np.exp, call(np.subtract, sinks, largest))) if sinks else total
    total = call(np.maximum, total, 1)
    return call(np.multiply, quantization.matmul(weights, values, 0, 0), call(np.reciprocal, total))
