"""Subscripts and slices, whose ends and steps may be run-time sizes of any sign."""

from typing import Any

from qcc.frontend.builders.sizes import as_expr, as_integer, range_length
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidIndex, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.expr import ONE, ZERO, Expr, at_most
from qcc.symbolic.shapes import Shape, Slice, Subscript


def index(node: Node, key: Any) -> Node:
    """Returns `node[key]`, for NumPy's basic indexing."""
    items = spell_out(list(key) if isinstance(key, tuple) else [key], node.shape)
    subscripts: list[Subscript] = []
    for axis, item in enumerate(item for item in items if item is not None):
        node, rest = _take_run_time_part(node, axis, item)
        subscripts.append(rest)
    shape = shapes.subscript(node.shape, subscripts)
    if any(item != Slice() for item in subscripts):
        node = Node("slice", (node,), node.dtype, shape, {"subscripts": tuple(subscripts)})
    kept = iter(shape)
    axes = [item for item in items if item is None or isinstance(item, slice)]
    shape = tuple(ONE if item is None else next(kept) for item in axes)
    return node if shape == node.shape else Node("reshape", (node,), node.dtype, shape)


def spell_out(items: list[Any], shape: Shape) -> list[Any]:
    """Replaces the ellipsis, written or implied, by whole slices."""
    dots = [position for position, item in enumerate(items) if item is Ellipsis]
    given = sum(item is not None and item is not Ellipsis for item in items)
    if len(dots) > 1 or given > len(shape):
        raise InvalidIndex(f"too many subscripts for shape {shapes.show(shape)}")
    at = dots[0] if dots else len(items)
    return items[:at] + [slice(None)] * (len(shape) - given) + items[at + 1 :]


def _take_run_time_part(node: Node, axis: int, item: Any) -> tuple[Node, Subscript]:
    """Applies a subscript that involves a run-time size as a window. Returns the node, and the
    static subscript that is left to apply."""
    size = node.shape[axis]
    if isinstance(item, slice):
        if node.location and item.start is item.stop is item.step is None:
            return node, Slice()  # the solver would respell a tile's size, not knowing its sign
        ends = [
            None if e is None else as_expr(e, "a slice's end")
            for e in (item.start, item.stop, item.step)
        ]
        start, stop, step = *ends[:2], ONE if ends[2] is None else ends[2]
        if step == 0:
            raise InvalidValue("a slice's step cannot be zero")
        if any(end is not None and end.variables for end in (size, *ends)):
            return sliced(node, axis, start, stop, step), Slice()
        first, last = (None if end is None else end.at({}) for end in (start, stop))
        return node, Slice(first, last, step.at({}))
    position = as_expr(item, "a subscript")
    if not (position.variables or size.variables):
        return node, as_integer(position.constant, "a subscript")
    if position.constant is None:
        message = f"index {position} is out of range for an axis of size {size}"
    else:
        needed = max(position.constant + 1, -position.constant)
        message = f"index {position} needs an axis of size {needed} or more"
    solver().require(size + position, message)
    solver().require(size - 1 - position, message)
    return window(node, axis, _from_front(position, size), ONE), 0


def window(node: Node, axis: int, start: Expr, count: Expr, step: Expr = ONE) -> Node:
    """Returns `count` elements along an axis, which must all exist."""
    shape, axes = shapes.take(node.shape, (count,), axis), range(len(node.shape))
    if shape == node.shape and start == 0 and step == 1:
        return node
    at = [start if a == axis else ZERO for a in axes]
    steps = None if step == 1 else [step if a == axis else ONE for a in axes]
    return Node("window", (node,), node.dtype, shape, {"at": at, "steps": steps})


def _from_front(end: Expr, size: Expr) -> Expr:
    """Returns an index that counts from the front, where a negative one counts from the back."""
    if abs(end.constant or 0) > shapes.MAX_ELEMENTS:  # so large that arithmetic on it may overflow
        return size if end.offset > 0 else -ONE
    if at_most(size, end + 1):  # as in `x[:n - 1]`, it is negative only on an empty axis
        return end
    return end + size * solver().less(end, ZERO)


def sliced(
    node: Node, axis: int, start: Expr | None, stop: Expr | None, step: Expr, onnx: bool = False
) -> Node:
    """Slices one axis as Python does. ONNX differs in one case: going backward, it moves a start
    that lies before the first element onto it."""
    known, size = solver(), node.shape[axis]
    known.require_nonzero(step, f"a slice's step cannot be zero, and one is {step}")
    first, last = (None if end is None else _from_front(end, size) for end in (start, stop))
    forward = _forward(first, last, size)
    # A backward slice is a forward one of the reversed axis.
    first, last = (None if end is None else size - 1 - end for end in (first, last))
    if onnx and first is not None:
        first = known.minimum(first, size - 1)
    skipped, span = _forward(first, last, size)
    backward = known.less(step, ZERO)
    at = forward[0] + backward * (size - 1 - skipped - forward[0])
    span = forward[1] + backward * (span - forward[1])
    if abs(step.constant or 0) > shapes.MAX_ELEMENTS:  # only the first element is reached
        span, step = known.minimum(span, ONE), known.sign(step)
    count = range_length(ZERO, span, known.absolute(step))
    return window(node, axis, known.simplify(at), count, known.simplify(step))


def _forward(first: Expr | None, last: Expr | None, size: Expr) -> tuple[Expr, Expr]:
    """Returns where the part of `first:last` that exists starts, and its length if not negative.
    Each form names `size` as seldom as it can, or nested slices would grow exponentially."""
    known = solver()
    end = size if last is None else known.minimum(last, size)
    if first is None:
        return ZERO, end
    return known.minimum(known.maximum(first, ZERO), size), known.minimum(end - first, end)
