"""Propagates the layouts that operators have chosen, such as a convolution's channels-last.

    %y = qcc.transpose %acc [0, 3, 1, 2] layout         %r = qcc.maximum %acc, %zero
    %r = qcc.maximum %y, %zero                  ->      (and both transposes cancel)
    %x = qcc.transpose %r [0, 2, 3, 1]

A transpose that is marked `layout` sinks below each op that can work in the order of its source. So
the tensors that `fuse` stores between convolutions are channels-last too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from qcc.dialects import graph
from qcc.dialects.base import Op
from qcc.dialects.composites import NormOp
from qcc.dialects.pointwise import PointwiseOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.graph.rewriter import Rewriter
from qcc.symbolic import shapes
from qcc.symbolic.expr import ONE, exact_quotient, product
from qcc.symbolic.shapes import Shape, Slice

T = TypeVar("T")


@dataclass(frozen=True)
class _Stored:
    """A tensor as it is laid out. Its axis `a` is axis `order[a]` of `value`."""

    value: SSAValue
    order: tuple[int, ...]

    def arranged(self, items: Sequence[T]) -> tuple[T, ...]:
        """Puts one item for each of the tensor's axes in the order of the layout."""
        return tuple(items[self.order.index(axis)] for axis in range(len(items)))

    def without(self, axes: Sequence[int]) -> tuple[int, ...]:
        kept = [stored for axis, stored in enumerate(self.order) if axis not in axes]
        return tuple(map(sorted(kept).index, kept))


def _stored(value: SSAValue) -> _Stored | None:
    op = value.owner
    if isinstance(op, graph.TransposeOp) and op.layout:
        return _Stored(op.source, op.order.data)
    return None


def propagate_layouts(function: FuncOp) -> None:
    for op in list(function.body.ops):
        if not isinstance(op, Op) or not any(map(_stored, op.operands)):
            continue
        rule = (
            _elementwise if isinstance(op, PointwiseOp | graph.ConcatOp) else _RULES.get(type(op))
        )
        if rule and (result := rule(rewriter := Rewriter(op), op)):
            rewriter.replace(_restored(rewriter, result))


def _restored(rewriter: Rewriter, stored: _Stored) -> SSAValue:
    sizes = memory_of(stored.value).shape
    shape = shapes.transpose(sizes, stored.order)
    if (long := [axis for axis in stored.order if sizes[axis] != 1]) == sorted(long):
        return rewriter.reshape(stored.value, shape)
    fields = {"order": stored.order, "layout": True}
    return rewriter.make(graph.TransposeOp, [stored.value], dtype_of(stored.value), shape, **fields)


def _remade(
    rewriter: Rewriter, op: Op, operands: Sequence[SSAValue], order: Sequence[int], **fields: Any
) -> _Stored:
    """Returns the same op on other operands, whose result is laid out in this order."""
    result, layout = memory_of(op.results[0]), _Stored(op.results[0], tuple(order))
    shape = layout.arranged(result.shape)
    value = rewriter.make(type(op), operands, result.dtype, shape, **(op.fields() | fields))
    return _Stored(value, layout.order)


def _elementwise(rewriter: Rewriter, op: Op) -> _Stored | None:
    """The first operand that has a layout, and is not broadcast, gives it to the others."""
    shape, joins = memory_of(op.results[0]).shape, isinstance(op, graph.ConcatOp)
    whole = (value for value in op.operands if joins or memory_of(value).shape == shape)
    if (layout := next(filter(None, map(_stored, whole)), None)) is None:
        return None

    def in_layout(value: SSAValue) -> SSAValue:
        own, sizes = _stored(value), memory_of(value).shape
        if own and len(sizes) == len(shape):
            return rewriter.transpose(own.value, layout.arranged(own.order))
        if not sizes:
            return value
        padded = rewriter.reshape(value, (*[ONE] * (len(shape) - len(sizes)), *sizes))
        return rewriter.transpose(padded, layout.arranged(range(len(shape))))

    fields = {"axis": layout.order[op.fields()["axis"]]} if joins else {}
    return _remade(rewriter, op, list(map(in_layout, op.operands)), layout.order, **fields)


def _of_first_operand(
    rule: Callable[[Rewriter, Any, _Stored], _Stored | None],
) -> Callable[[Rewriter, Op], _Stored | None]:
    def apply(rewriter: Rewriter, op: Op) -> _Stored | None:
        return rule(rewriter, op, source) if (source := _stored(op.operands[0])) else None

    return apply


def _transpose(rewriter: Rewriter, op: graph.TransposeOp, source: _Stored) -> _Stored:
    return _Stored(source.value, tuple(source.order[axis] for axis in op.order.data))


def _window(rewriter: Rewriter, op: graph.WindowOp, source: _Stored) -> _Stored:
    fields = {"at": source.arranged(op.at.data), "steps": op.steps and source.arranged(op.strides)}
    return _remade(rewriter, op, [source.value], source.order, **fields)


def _slice(rewriter: Rewriter, op: graph.SliceOp, source: _Stored) -> _Stored:
    items = op.subscripts.data
    order = source.without([a for a, item in enumerate(items) if not isinstance(item, Slice)])
    return _remade(rewriter, op, [source.value], order, subscripts=source.arranged(items))


def _broadcast(rewriter: Rewriter, op: graph.BroadcastOp, source: _Stored) -> _Stored | None:
    same_rank = len(memory_of(op.result).shape) == len(source.order)
    return _remade(rewriter, op, [source.value], source.order) if same_rank else None


def _reduce(rewriter: Rewriter, op: graph.ReduceAxisOp, source: _Stored) -> _Stored:
    axis = op.axis.data
    return _remade(rewriter, op, [source.value], source.without([axis]), axis=source.order[axis])


def _norm(rewriter: Rewriter, op: NormOp, source: _Stored) -> _Stored:
    axes = tuple(sorted(source.order[axis] for axis in op.axes.data))
    return _remade(rewriter, op, [source.value, op.eps], source.order, axes=axes)


def _take(rewriter: Rewriter, op: graph.TakeOp, source: _Stored) -> _Stored | None:
    if len(memory_of(op.indices).shape) != 1:
        return None
    operands = source.value, op.indices
    return _remade(rewriter, op, operands, source.order, axis=source.order[op.axis.data])


def _sliding(rewriter: Rewriter, op: graph.SlidingOp, source: _Stored) -> _Stored:
    """The taps go before the innermost axis, which stays along the vectors."""
    rank, axis = len(source.order), source.order[op.axis.data]
    windows = _remade(rewriter, op, [source.value], (*source.order, rank), axis=axis)
    swap = [*range(rank - 1), rank, rank - 1]
    return _Stored(rewriter.transpose(windows.value, swap), tuple(swap[a] for a in windows.order))


def _reshape(rewriter: Rewriter, op: graph.ReshapeOp, source: _Stored) -> _Stored | None:
    """The axes that a reshape merges must be adjacent in the layout too."""
    old, new = memory_of(op.source).shape, memory_of(op.result).shape
    long = sorted(source.order[axis] for axis, size in enumerate(old) if size != 1)
    places = [-1] * len(new)
    for merged, split in _groups(old, new) or [([], [])]:
        stored = [long.index(source.order[axis]) for axis in merged]
        if not stored or stored != list(range(stored[0], stored[0] + len(stored))):
            return None
        for axis in split:
            places[axis] = stored[0]
    axes = sorted(range(len(new)), key=places.__getitem__)
    return _remade(rewriter, op, [source.value], [axes.index(axis) for axis in range(len(new))])


def _groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """Pairs the smallest runs of axes that have as many elements, leaving out those of size 1."""
    waiting = [[a for a, size in enumerate(shape) if size != 1] for shape in (old, new)]
    groups: list[tuple[list[int], list[int]]] = []
    while all(waiting):
        group = [waiting[0].pop(0)], [waiting[1].pop(0)]
        while True:
            left, right = product(old[a] for a in group[0]), product(new[a] for a in group[1])
            if left == right:
                break
            side = int(exact_quotient(right, left) is None)
            if not waiting[side]:
                return None
            group[side].append(waiting[side].pop(0))
        groups.append(group)
    return None if any(waiting) else groups


_RULES: dict[type[Op], Callable[[Rewriter, Op], _Stored | None]] = {
    kind: _of_first_operand(rule)
    for kind, rule in (
        (graph.TransposeOp, _transpose),
        (graph.WindowOp, _window),
        (graph.SliceOp, _slice),
        (graph.BroadcastOp, _broadcast),
        (graph.ReduceAxisOp, _reduce),
        (NormOp, _norm),
        (graph.TakeOp, _take),
        (graph.SlidingOp, _sliding),
        (graph.ReshapeOp, _reshape),
    )
}
