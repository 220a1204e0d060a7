"""Results whose sizes depend on values, and sums into bins and bags."""

import numpy as np

from qcc.frontend.aten.operation import Declined, Operation, converted, operator
from qcc.frontend.aten.operators.positions import from_front
from qcc.frontend.builders import (
    checks,
    conform,
    indexing,
    layers,
    ordering,
    selection,
    slicing,
    views,
)
from qcc.frontend.builders.accumulation import accumulate, bincount
from qcc.frontend.builders.arithmetic import call, cast, where
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.sizes import as_expr, dim
from qcc.frontend.graph import Node
from qcc.symbolic.dtypes import F64, I64
from qcc.symbolic.expr import ZERO, Expr

_MEAN, _MAX = 1, 2


@operator("item _local_scalar_dense")
def item(op: Operation) -> Node:
    return views.reshape(op[0], ())


@operator("nonzero.default")
def nonzero(op: Operation) -> Node:
    if not op[0].shape:
        raise Declined("qcc takes no scalar here")
    return selection.argwhere(op[0])


@operator("masked_select.default")
def masked_select(op: Operation) -> Node:
    nodes, shape = conform.broadcast([op[0], op[1]])
    x, mask = (views.spread_to(node, shape) for node in nodes)
    return layers.take(views.reshape(x, -1), selection.flatnonzero(mask), 0, clamped=True)


@operator("masked_scatter.default")
def masked_scatter(op: Operation) -> Node:
    x, mask = (views.reshape(views.spread_to(op[n], op.shape), -1) for n in (0, 1))
    source, counts = views.reshape(op[2], -1), ordering.scan("sum", mask, 0, I64)
    has_enough = call(np.less_equal, counts, dim(source.shape[0]))
    counts = checks.checked(counts, has_enough, "masked_scatter: the source is too short")
    picked = indexing.looked_up(source, call(np.maximum, call(np.subtract, counts, 1), 0), 0)
    return views.reshaped(where(mask, picked, x), op.shape)


@operator("_unique2.default unique_dim.default")
def unique(op: Operation) -> tuple[Node | None, ...]:
    if op.name == "unique_dim":
        values, _, inverse, counts = selection.distinct(op[0], op["dim"], equal_nan=False)
        return values, inverse, counts
    values, _, inverse, counts = selection.distinct(views.reshape(op[0], -1), 0, equal_nan=False)
    inverse = views.reshaped(inverse, op[0].shape) if op["return_inverse"] else None
    return values, inverse, counts if op["return_counts"] else None


@operator("repeat_interleave.Tensor")
def repeated(op: Operation) -> Node:
    return selection.repeated_positions(op.x, op.x.shape[0])


@operator("bincount.default")
def counted(op: Operation) -> Node:
    return bincount(op[0], op["weights"], op["minlength"])


@operator("histc.default")
def histogram(op: Operation) -> Node:
    low, high, bins = op["min"], op["max"], as_expr(op["bins"])
    is_fixed = all(isinstance(end, int | float) for end in (low, high))
    if not (is_fixed and -np.inf < low < high < np.inf):
        raise Declined("qcc takes a fixed range")
    x = Term(cast(views.reshape(op[0], -1), op.math_dtype if op[0].dtype.kind == "f" else F64))
    scaled = (x - low) * cast(dim(bins), x.node.dtype) / (high - low)
    places = scaled.astype(I64).apply("minimum", dim(bins - 1))
    places = ((x >= low) & (x <= high)).choose(places, dim(bins))
    return slicing.window(_counts(places.node, bins + 1), 0, ZERO, bins)


def _counts(places: Node, bins: Expr) -> Node:
    zeros = views.broadcast_to(cast(0, I64), [bins])
    return indexing.put(zeros, [places], cast(1, I64), combine="sum", clamped=True)


@operator("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(op: Operation) -> tuple[Node]:
    """A padding index, and one after the last offset, go to a spare bag."""
    indices, offsets, count = op["indices"], cast(op["offsets"], I64), op.shape[0]
    (length,), starts = indices.shape, Term(offsets)
    is_sound = Term(checks.within(offsets, 0, length))[1:] & (starts[:-1] <= starts[1:])
    offsets = checks.checked(offsets, is_sound.node, "the offsets must rise, within the indices")
    is_first_zero = call(np.equal, starts[:1].node, 0)
    offsets = checks.checked(offsets, is_first_zero, "the first offset must be 0")
    marks = slicing.window(_counts(offsets, length + 1), 0, ZERO, length)
    bags = call(np.subtract, ordering.scan("sum", marks, 0), 1)
    if (padding := op.get("padding_idx", -1)) >= 0:
        bags = where(call(np.equal, indices, padding), dim(count), bags)
    rows = converted(layers.take(op["weight"], from_front(indices), 0), op.math_dtype)
    if weights := op["per_sample_weights"]:
        rows = (Term(rows) * Term(weights)[:, None]).node
    start, kind = (-np.inf, "max") if op["mode"] == _MAX else (0, "sum")
    totals = views.broadcast_to(cast(start, rows.dtype), [count + 1, rows.shape[1]])
    totals = Term(slicing.window(accumulate(totals, [bags], rows, 0, kind), 0, ZERO, count))
    sizes = Term(slicing.window(_counts(bags, count + 1), 0, ZERO, count))[:, None]
    if op["mode"] == _MEAN:
        totals /= sizes.apply("maximum", 1).astype(rows.dtype)
    return ((sizes > 0).choose(totals, 0).node if op["mode"] == _MAX else totals.node,)
