"""Builds attention for a batch of sequences, whose keys and values lie in pages."""

from collections.abc import Sequence

import numpy as np

from qcc.frontend.builders import checks, conform, layers, reductions, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.attention import AttentionOptions, checked_sinks, window_width
from qcc.frontend.builders.ordering import scan
from qcc.frontend.builders.sizes import dim, iota
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import F32, I8, I16, I32, I64, INTEGERS


def attention(
    q: Node, k: Node, v: Node, pages: Node, spans: Node, options: AttentionOptions,
    sinks: Node | None = None, steps: Sequence[Node] = (), in_integers: bool = False,
) -> Node:  # fmt: skip
    """Takes the op's own tables, and checks nothing of their contents."""
    scale = q.shape[-1].at({}) ** -0.5 if options.scale is None else options.scale
    operands = [q, k, v, cast(float(scale), F32), pages, spans]
    if options.softcap is not None:
        operands.append(cast(float(options.softcap), F32))
    if sinks is not None:
        operands.append(cast(checked_sinks(sinks, q), F32))
    window = None if options.window is None else [window_width(options.window)]
    fields = {"window": window, "integers": in_integers or None}
    shape = *q.shape[:-1], v.shape[-1]
    return Node("paged_attention", (*operands, *steps), options.result or q.dtype, shape, fields)


def checked_attention(
    q: Node, k: Node, v: Node, pages: Node, lengths: Node, options: AttentionOptions,
    counts: Node | None = None, sinks: Node | None = None, k_scales: Node | None = None,
    v_scales: Node | None = None,
) -> Node:  # fmt: skip
    _check_shapes(q, k, v)
    v = _shaped(v, (*k.shape[:-1], v.shape[-1]), "v")
    steps = _checked_steps(k, v, k_scales, v_scales)
    for name, table in {"pages": pages, "lengths": lengths, "counts": counts or lengths}.items():
        if table.dtype not in INTEGERS:
            raise InvalidType(f"paged_attention: {name} must be integers, got {table.dtype}")
    if len(pages.shape) != 2:
        raise InvalidValue(
            f"paged_attention: pages has a row for each sequence, got {_show(pages)}"
        )
    pages, lengths = cast(pages, I64), cast(_shaped(lengths, pages.shape[:1], "lengths"), I64)
    if counts is None:
        why = f"paged_attention: without counts, q{_show(q)} has a query for each row of pages"
        solver().equate(q.shape[1], pages.shape[0], why)
        counts = views.broadcast_to(cast(1, I64), lengths.shape)
    counts = cast(_shaped(counts, lengths.shape, "counts"), I64)
    firsts = apply("sub", scan("sum", counts, 0), counts)
    for holds, why in _conditions(q, k, pages, lengths, counts, options):
        firsts = checks.checked(firsts, holds, f"paged_attention: {why}")
    spans = layers.concat([views.expand_dims(x, 1) for x in (firsts, counts, lengths)], 1)
    return attention(q, k, v, cast(pages, I32), cast(spans, I32), options, sinks, steps)


def _show(x: Node) -> str:
    return shapes.show(x.shape)


def _check_shapes(q: Node, k: Node, v: Node) -> None:
    why = f"paged_attention of shapes {_show(q)}, {_show(k)} and {_show(v)}"
    if q.dtype not in shapes.ATTENTION_DTYPES:
        raise InvalidType(f"paged_attention: q must be floats of up to 32 bits, got {q.dtype}")
    if (len(q.shape), len(k.shape), len(v.shape)) != (3, 4, 4):
        raise InvalidValue(f"{why}: q is (heads, queries, d), and k and v (pages, heads, keys, d)")
    if not shapes.is_page_size(k.shape[2]):
        raise InvalidValue(f"{why}: a page has a static multiple of {shapes.PAGE_UNIT} keys")
    if not shapes.attention_group(q.shape, k.shape):
        raise InvalidValue(f"{why}: the heads of k must divide those of q")
    deepest = shapes.DEEPEST_ON_ANY_TARGET
    fit = all(shapes.is_attention_depth(x.shape[-1], deepest) for x in (k, v))
    if not fit or q.shape[-1] != k.shape[-1]:
        raise InvalidValue(f"{why}: d is static, from 1 to {deepest}, and the same in q and k")


def _shaped(x: Node, shape: shapes.Shape, name: str) -> Node:
    why = f"paged_attention: {name} must have the shape {shapes.show(shape)}, got {_show(x)}"
    if len(x.shape) != len(shape) or (x := conform.to_shape(x, shape, why)).shape != shape:
        raise InvalidValue(why)
    return x


def _checked_steps(k: Node, v: Node, k_scales: Node | None, v_scales: Node | None) -> list[Node]:
    given = {name: x for name, x in (("k_scales", k_scales), ("v_scales", v_scales)) if x}
    allowed = {0: shapes.ATTENTION_DTYPES, 2: (I8, I16)}.get(len(given), ())
    if k.dtype not in allowed or v.dtype not in allowed:
        raise InvalidType(
            "paged_attention: k and v are floats of up to 32 bits, or else int8 or int16 with "
            f"k_scales and v_scales; got {k.dtype} and {v.dtype}, with {len(given)} of those"
        )
    return [cast(_shaped(x, k.shape[:-1], name), F32) for name, x in given.items()]


def _conditions(
    q: Node, k: Node, pages: Node, lengths: Node, counts: Node, options: AttentionOptions
) -> list[tuple[Node, str]]:
    """A table's entries are checked only where a query sees them."""
    (_, width), size, queries = pages.shape, k.shape[2], q.shape[1]
    starts, ends = call(np.multiply, iota(width), size.at({})), views.expand_dims(lengths, 1)
    is_seen = apply(
        "and", call(np.less, starts, ends), call(np.less, 0, views.expand_dims(counts, 1))
    )
    if options.window is not None:
        past = call(np.subtract, ends, views.expand_dims(counts, 1))
        reach = call(np.add, starts, dim(size + window_width(options.window) - 1))
        is_seen = apply("and", is_seen, call(np.greater, reach, past))
    total = reductions.reduce("sum", counts, 0)
    return [
        (
            apply("and", checks.within(counts, 0, queries), call(np.equal, total, dim(queries))),
            _COUNTS,
        ),
        (checks.within(lengths, counts, width * size), _LENGTHS),
        (checks.within(where(is_seen, pages, 0), 0, k.shape[0] - 1), "a page is out of range"),
    ]


_COUNTS = "the counts must not be negative, and must add up to the queries"
_LENGTHS = "a length must be at least its count of queries, and fit its row of pages"
