"""Makes run-time sizes agree where an op needs them equal.

The IR's sizes match only if they are spelled alike. So where two differ, the solver equates them,
and the operand is respelled by a `window` over all of it. Static sizes are left to `shapes`.
"""

from collections.abc import Sequence
from functools import reduce

from qcc.frontend.graph import Node, solver
from qcc.runtime.signature import NO_BROADCAST
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.expr import ONE, ZERO, Call, Expr
from qcc.symbolic.indexing import telescoped
from qcc.symbolic.shapes import Shape

_LONG = 8


def respelled(node: Node, shape: Shape, steps: Sequence[Expr] | None = None) -> Node:
    if shape == node.shape:
        return node
    steps = steps if steps and set(steps) != {ONE} else None
    return Node("window", (node,), node.dtype, shape, {"at": [ZERO] * len(shape), "steps": steps})


def shortened(node: Node) -> Node:
    """Respells the sizes that have grown long by slicing and joining. A short one stays a sum of
    its parts, so that `fuse` can prove where each begins."""
    long = (telescoped(size) if size.call_count > _LONG else size for size in node.shape)
    return respelled(node, tuple(long))


def equated(wanted: Expr, size: Expr, why: str) -> Expr:
    """Returns `wanted`, once `size` is sure to equal it. A static mismatch is returned as it is."""
    if wanted == size or not (wanted.variables or size.variables):
        return size
    solver().equate(wanted, size, why)
    return wanted


def to_shape(node: Node, shape: Sequence[Expr], why: str) -> Node:
    """Equates a node's last axes with these sizes."""
    kept = len(node.shape) - len(shape)
    pairs = zip(shape, node.shape[kept:], strict=True)
    return respelled(node, (*node.shape[:kept], *(equated(a, b, why) for a, b in pairs)))


def ending_in(node: Node, shape: Sequence[Expr], why: str) -> Node:
    """Is `to_shape`, and also refuses static sizes that differ."""
    node = to_shape(node, shape, why)
    if node.shape[len(node.shape) - len(shape) :] != tuple(shape):
        raise InvalidValue(why)
    return node


def _at_most_one(size: Expr) -> bool:
    return solver().proves(1 - size)


def _is_one_here(size: Expr) -> bool:
    """Whether a run-time size is 1 in the call that the graph is being built for."""
    return bool(size.variables) and solver().example_of(size) == 1


def with_ones(node: Node) -> Node:
    """Fixes each such size of a node."""
    why = "this program is for a size of 1 there"
    return respelled(
        node, tuple(equated(ONE, s, why) if _is_one_here(s) else s for s in node.shape)
    )


def _may_be_one(size: Expr) -> bool:
    return solver().broadcasts_late and bool(size.variables) and solver().example_of(size) is None


def _wider(first: Expr, second: Expr) -> Expr:
    if not _may_be_one(first) or solver().simplify(first - second) == 0:
        return first
    is_one = solver().maximum(1 - solver().absolute(first - 1), ZERO)
    return solver().maximum(first * (1 - is_one), second * is_one)


def common_shape(*given: Shape) -> Shape:
    """Returns the shape that these broadcast to, if `for_broadcast` can make them."""
    rank = max(map(len, given), default=0)
    result: list[Expr] = []
    for sizes in zip(*((ONE,) * (rank - len(shape)) + shape for shape in given), strict=True):
        distinct = list(dict.fromkeys(size for size in sizes if size != 1))
        long = [size for size in distinct if not _at_most_one(size)] if distinct[1:] else distinct
        long = [size for size in long if not _is_one_here(size)] or long
        least = ONE
        for size in () if long else distinct:  # each is 0 or 1, as the length of `x[:1]` is
            least = solver().minimum(least, size)
        result.append(reduce(_wider, long) if long else least)
    return tuple(result)


def _likely_cause(first: Expr, second: Expr) -> str:
    """`table[:n]` has `min(n, rows)` elements, so it differs from n where the table is short."""
    for clamped, asked in (first, second), (second, first):
        call = clamped.factor
        if isinstance(call, Call) and call.op == "min" and asked in (call.left, call.right):
            whole = call.right if asked == call.left else call.left
            return f"; a slice of {asked} elements must fit an axis of size {whole}"
    return NO_BROADCAST


def for_broadcast(node: Node, target: Shape, why: str, skipped: int = 0) -> Node:
    """Returns a node whose sizes are each 1 or the target's. Its last `skipped` axes stay."""
    shape, steps = list(node.shape), [ONE] * len(node.shape)
    for axis, wanted in zip(range(len(shape) - skipped)[::-1], target[::-1], strict=False):
        size = shape[axis]
        if size in (1, wanted) or not (size.variables or wanted.variables):
            continue
        if _at_most_one(size) and size.variables:  # its one element is repeated, and must exist
            solver().require(size - solver().minimum(wanted, ONE), why)
            shape[axis], steps[axis] = wanted, ZERO
        elif _is_one_here(size) and solver().example_of(wanted) != 1:
            shape[axis] = equated(ONE, size, why)
        elif _may_be_one(size) and solver().simplify(size - wanted) != 0:
            distances = (solver().absolute(size - other) for other in (ONE, wanted))
            solver().require(-solver().minimum(*distances), why)
            shape[axis], steps[axis] = wanted, solver().less(ONE, size)
        else:
            shape[axis] = equated(wanted, size, why + _likely_cause(wanted, size))
    return respelled(node, tuple(shape), steps)


def broadcast(nodes: Sequence[Node]) -> tuple[list[Node], Shape]:
    """Returns nodes that broadcast together, and the shape that they then have."""
    given = [node.shape for node in nodes]
    if len(set(given) - {()}) > 1 and any(size.variables for shape in given for size in shape):
        why = f"shapes {' and '.join(map(shapes.show, given))} do not broadcast"
        target = common_shape(*given)
        nodes = [for_broadcast(node, target, why) for node in nodes]
    return list(nodes), shapes.broadcast(*(node.shape for node in nodes))


def broadcastable(node: Node, target: Shape) -> Node:
    """Returns a node that broadcasts to the target, which it must not widen."""
    why = f"shape {shapes.show(node.shape)} does not broadcast to {shapes.show(target)}"
    node = for_broadcast(node, target, why)
    shapes.broadcast_to(node.shape, target)
    return node


def for_matmul(lhs: Node, rhs: Node) -> tuple[Node, Node]:
    """Equates the inner sizes of two matrices, and broadcasts their batches."""
    if len(lhs.shape) < 2 or len(rhs.shape) < 2:
        return lhs, rhs
    what = f"matmul of shapes {shapes.show(lhs.shape)} and {shapes.show(rhs.shape)}"
    inner = f"{what}: the inner sizes {lhs.shape[-1]} and {rhs.shape[-2]} differ"
    rhs = to_shape(rhs, (lhs.shape[-1], rhs.shape[-1]), inner)
    batch = common_shape(lhs.shape[:-2], rhs.shape[:-2])
    why = f"{what}: the batches do not broadcast"
    return for_broadcast(lhs, batch, why, skipped=2), for_broadcast(rhs, batch, why, skipped=2)
