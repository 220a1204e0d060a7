"""Reads and writes at positions that tensors give."""

from collections.abc import Sequence

import numpy as np

from qcc.frontend import eager
from qcc.frontend.aten.operation import Declined, Operation, converted, operator
from qcc.frontend.builders import assignment, indexing, layers, slicing, subscripts, views
from qcc.frontend.builders.accumulation import accumulate
from qcc.frontend.builders.arithmetic import call, cast, where
from qcc.frontend.graph import Node, constant
from qcc.symbolic.dtypes import BOOL, I64, U8
from qcc.symbolic.expr import ONE, ZERO, product
from qcc.symbolic.functions import identity

_REDUCTIONS = {
    "add": "sum",
    "sum": "sum",
    "multiply": "prod",
    "prod": "prod",
    "amax": "max",
    "amin": "min",
}


def from_front(indices: Node) -> Node:
    """These operators refuse a negative index, which `take` would count from the end."""
    if (values := eager.value_of(indices)) is not None and not (values < 0).any():
        return constant(values)
    return where(call(np.less, indices, 0), 2**62, cast(indices, I64))


@operator("embedding")
def embedding(op: Operation) -> Node:
    return layers.take(op[0], from_front(op["indices"]), 0)


@operator("index_select.default")
def select(op: Operation) -> Node:
    return layers.take(op.x, from_front(views.reshape(op["index"], -1)), op.axis)


def _places(op: Operation) -> tuple[Node, list[Node]]:
    """Returns the indices, and the place that each names along every axis."""
    index = from_front(op["index"] if op["index"].shape else views.reshaped(op["index"], [ONE]))
    axes = range(len(index.shape))
    return index, [index if a == op.axis else indexing.positions(index.shape, a) for a in axes]


@operator("gather.default")
def gather(op: Operation) -> Node:
    return indexing.pick(op.x, _places(op)[1])


@operator("scatter scatter_add.default scatter_reduce.two")
def scatter(op: Operation) -> Node:
    kind = "sum" if op.name == "scatter_add" else op.get("reduce")
    if kind not in (None, *_REDUCTIONS) or (op.dtype == BOOL and not op.get("include_self", True)):
        raise Declined(f"qcc has no scatter that takes the {kind} of {op.dtype}")
    if 0 in op["index"].shape:
        return op[0]
    index, places = _places(op)
    x, value = op.x, converted(op[3], op.dtype)
    for axis, count in enumerate(index.shape if value.shape else ()):
        value = slicing.window(value, axis, ZERO, count)
    if not kind:
        return indexing.put(x, places, value)
    if not op.get("include_self", True):
        x = indexing.put(x, places, cast(identity(_REDUCTIONS[kind], x.dtype), x.dtype))
    return accumulate(x, places, value, 0, _REDUCTIONS[kind])


@operator("index_add.default index_copy.default")
def put_slices(op: Operation) -> Node:
    x, index, dtype = op.x, views.reshape(op["index"], -1), op.dtype
    if 0 in index.shape:
        return op[0]
    source = op["source"] if op["source"].shape else views.reshaped(op["source"], [ONE])
    if op.name == "index_copy":
        return indexing.put(x, [from_front(index)], source, op.axis)
    is_scaled = op["alpha"] != 1
    if is_scaled:
        source = call(np.multiply, op.operand("source"), op.operand("alpha"))
    # PyTorch hands this case to `scatter_add`. In the others it rounds after each addition.
    is_outer_axis = len(x.shape) > 1 and op.axis in (0, len(x.shape) - 1)
    round_once = is_outer_axis and index.dtype == I64 and not is_scaled
    source = converted(source, dtype)
    return accumulate(x, [from_front(index)], source, op.axis, "sum", round_once=round_once)


@operator("max_unpool2d.default max_unpool3d.default")
def unpool(op: Operation) -> Node:
    """An index is a place in its own channel's image."""
    outer = op.shape[: -len(op["output_size"])]
    flat = [product(outer), product(op[0].shape[len(outer) :])]
    values, index = (views.reshape(op[n], flat) for n in range(2))
    zeros = views.broadcast_to(cast(0, op.dtype), [flat[0], product(op.shape[len(outer) :])])
    made = indexing.put(zeros, [indexing.positions(flat, 0), from_front(index)], values)
    return views.reshape(made, op.shape)


def _picks(x: Node, indices: Sequence[Node | None]) -> subscripts.Picks:
    if any(index and index.dtype in (BOOL, U8) and not index.shape for index in indices):
        raise Declined("qcc takes no scalar as a mask")
    items = (cast(i, BOOL) if i and i.dtype == U8 else i or slice(None) for i in indices)
    return subscripts.Picks.of(x, tuple(items))


@operator("index.Tensor _unsafe_index.Tensor")
def index(op: Operation) -> Node:
    picks = _picks(op[0], op[1])
    return indexing.pick(picks.view, picks.indices, picks.axis)


@operator("index_put _unsafe_index_put")
def put(op: Operation) -> Node:
    x, indices, value = op[0], op[1], converted(op[2], op.dtype)
    given = [index for index in indices if index is not None]
    if given[0].dtype == BOOL and not given[1:] and set(value.shape) <= {ONE}:
        after = len(x.shape) - indices.index(given[0]) - len(given[0].shape)
        mask, value = (
            views.reshaped(given[0], [*given[0].shape, *[ONE] * after]),
            views.reshaped(value, []),
        )
        return where(mask, call(np.add, x, value) if op["accumulate"] else value, x)
    picks = _picks(x, indices)
    value = assignment.fitted(value, picks.shape)
    if op["accumulate"]:
        made = accumulate(picks.view, picks.indices, value, picks.axis, "sum", round_once=False)
    else:
        made = picks.replaced(value)
    is_moved = picks.view is not x
    return views.transpose(made, list(np.argsort(picks.view.fields["order"]))) if is_moved else made
