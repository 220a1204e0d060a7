"""Views, and the operators that join, pad and overwrite parts of tensors."""

from typing import Any

import numpy as np

from qcc.frontend.aten import tensors
from qcc.frontend.aten.operation import Declined, Operation, converted, operator
from qcc.frontend.builders import arranging, assignment, diagonals, indexing, layers, slicing, views
from qcc.frontend.builders.arithmetic import apply, call
from qcc.frontend.builders.sizes import as_expr, dim
from qcc.frontend.graph import Node, solver
from qcc.symbolic import shapes
from qcc.symbolic.expr import ONE, ZERO, Expr, product


@operator("view _unsafe_view reshape _reshape_alias squeeze unsqueeze")
def reshape(op: Operation) -> Node:
    """ATen flattens a batch for each product and restores it after, and those views cancel."""
    x = op[0].operands[0] if op[0].op == "reshape" else op[0]
    return views.reshape(x, op.shape)


@operator("view.dtype")
def reinterpret(op: Operation) -> Node:
    return views.view(op[0], op.dtype)


@operator("permute t transpose.int")
def permute(op: Operation) -> Node:
    if op.name == "transpose":
        return views.swap_axes(op.x, op[1], op[2])
    return views.transpose(op[0], op.get("dims"))


@operator("expand")
def expand(op: Operation) -> Node:
    return views.spread_to(op[0], op.shape)


@operator("prims::broadcast_in_dim")
def expand_at(op: Operation) -> Node:
    own = dict(zip(op[2], op[0].shape, strict=True))
    shape = [own.get(axis, ONE) for axis in range(len(op.shape))]
    return views.spread_to(views.reshaped(op[0], shape), op.shape)


def _key(op: Operation) -> tuple[Any, ...]:
    is_slice = "step" in op.arguments
    item = slice(op["start"], op["end"], op["step"]) if is_slice else op["index"]
    return *[slice(None)] * op.axis, item


@operator("slice.Tensor select.int")
def subscript(op: Operation) -> Node:
    x, start = op[0], as_expr(op.get("start", 0))
    if op.name == "select" or op.binds_sizes:
        return slicing.index(x, _key(op))
    if not any(size.variables for size in (start, *x.shape, *op.shape)):
        return slicing.index(x, _key(op))
    # PyTorch has worked out the length, and guards what that rests on.
    size, known = x.shape[op.axis], solver()
    first = known.maximum(start + size * known.less(start, ZERO), ZERO)
    count = op.shape[op.axis]
    first = first if known.proves(count - 1) else known.minimum(first, size)
    return slicing.window(x, op.axis, first, count, as_expr(op["step"]))


@operator("slice_scatter select_scatter")
def overwrite(op: Operation) -> Node:
    view = slicing.index(op[0], _key(op))
    value = assignment.fitted(converted(op["src"], op.dtype), view.shape)
    path = assignment.path_to(view, op[0])
    assert path is not None
    return op[0] if 0 in view.shape else assignment.written(op[0], path, value)


@operator("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes unbind.int")
def split(op: Operation) -> list[Node]:
    parts, start = list[Node](), ZERO
    for fake in op.result:
        count = ONE if op.name == "unbind" else op.symbols.size(fake.shape[op.axis])
        parts.append(_part(op[0], op.axis, start, count))
        start += count
    return parts


def _part(x: Node, axis: int, start: Expr, count: Expr) -> Node:
    if any(size.variables for size in (x.shape[axis], start, count)):
        return slicing.window(x, axis, start, count)
    return slicing.index(x, (*[slice(None)] * axis, slice(start, start + count)))


@operator("cat.default")
def concatenate(op: Operation) -> Node:
    """An empty vector may stand among tensors of any rank."""
    parts = [converted(part, op.dtype) for part in op[0] if 0 not in part.shape]
    return layers.concat(parts, op["dim"]) if parts[1:] else parts[0]


@operator("flip")
def flip(op: Operation) -> Node:
    return views.flip(op.x, op["dims"])


@operator("repeat")
def repeat(op: Operation) -> Node:
    return arranging.tile(op[0], op["repeats"])


@operator("roll")
def roll(op: Operation) -> Node:
    return arranging.roll(op.x, op["shifts"], op["dims"] or None)


@operator("tril triu")
def triangle(op: Operation) -> Node:
    compare = np.less_equal if op.name == "tril" else np.greater_equal
    return arranging.triangle(compare, op[0], op["diagonal"])


def _padded(op: Operation, mode: str, value: Any = 0) -> Node:
    """The widths start from the last axis, and a negative one cuts."""
    x, known, given = op[0], solver(), list(map(as_expr, op[1]))
    pairs = [*zip(given[::2], given[1::2], strict=True), *[(ZERO, ZERO)] * len(x.shape)]
    pairs = pairs[: len(x.shape)][::-1]
    x = arranging.pad(
        x, [[known.maximum(w, ZERO) for w in pair] for pair in pairs], mode, constant_values=value
    ) if pairs else x  # fmt: skip
    for axis, ((before, _), count) in enumerate(zip(pairs, op.shape, strict=True)):
        x = slicing.window(x, axis, known.maximum(-before, ZERO), count)
    return x


@operator("constant_pad_nd")
def pad(op: Operation) -> Node:
    return _padded(op, "constant", converted(op["value"], op.dtype))


@operator(" ".join(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in "123"))
def extend(op: Operation) -> Node:
    return _padded(op, "reflect" if op.name.startswith("reflection") else "edge")


@operator("unfold")
def unfold(op: Operation) -> Node:
    x, size, step = op.x, as_expr(op["size"]), as_expr(op["step"])
    axis = views.axis_number(op["dimension"], len(x.shape))
    if size.variables or step.variables:
        raise Declined("its windows depend on run-time sizes")
    shape = *shapes.take(x.shape, (op.shape[axis],), axis), size
    return Node("sliding", (x,), x.dtype, shape, {"axis": axis, "step": step.offset, "dilation": 1})


@operator("diagonal.default")
def diagonal(op: Operation) -> Node:
    return diagonals.diagonal(op[0], op["offset"], op["dim1"], op["dim2"], length=op.shape[-1])


@operator("as_strided")
def as_strided(op: Operation) -> Node:
    """It is a lookup in the tensor as that lies in memory, which must hold all that it reads."""
    fake, size = op.fakes[0], op.symbols.size
    strides = list(map(size, op.result.stride()))
    start = size(op.result.storage_offset()) - size(fake.storage_offset())
    last = sum(((n - 1) * step for n, step in zip(op.shape, strides, strict=True)), start)
    order, count = tensors.memory_order(fake), product(op[0].shape)
    if order is None or not (solver().proves(start) and solver().proves(count - 1 - last)):
        raise Declined("it may read memory outside its argument")
    flat = views.reshaped(views.transpose(op[0], order), [count])
    if (own := tensors.memory_order(op.result)) is not None:
        part = slicing.window(flat, 0, start, product(op.shape))
        return views.transpose(
            views.reshaped(part, [op.shape[a] for a in own]), list(np.argsort(own))
        )
    places = dim(start)
    for axis, step in enumerate(strides):
        places = apply(
            "add", places, call(np.multiply, indexing.positions(op.shape, axis), dim(step))
        )
    return indexing.looked_up(flat, places, 0)
