"""Sequences: of a fixed length, or of a loop's. An optional is present or absent when compiling."""

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import checks, reductions, views
from qcc.frontend.builders.arithmetic import call, cast
from qcc.frontend.builders.sizes import as_expr, dim
from qcc.frontend.graph import Node, constant
from qcc.frontend.onnx import sequences
from qcc.frontend.onnx.model import dtype_of
from qcc.frontend.onnx.operation import Operation, operator
from qcc.frontend.onnx.operators.layout import parts_of
from qcc.frontend.onnx.operators.pointwise import same_dtype
from qcc.frontend.onnx.sequences import Listed, Ragged, Sequence, Stacked
from qcc.frontend.onnx.values import Value, settled
from qcc.support.errors import InvalidIndex, InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import I64
from qcc.symbolic.expr import Expr


def _sequence(op: Operation) -> Sequence:
    if not isinstance(value := op.values[0], Sequence):
        raise InvalidType(f"{op.proto.input[0]!r} must be a sequence")
    return value


def _position(op: Operation, number: int, count: int, last: int) -> int:
    position = op.known(number).item()
    if not -count <= position <= last:
        raise InvalidIndex(f"a sequence of length {count} has no position {position}")
    return position


@operator("SequenceEmpty")
def empty(op: Operation) -> Sequence:
    return Listed(dtype_of(op.attribute("dtype", 1)), ())


@operator("SequenceConstruct")
def construct(op: Operation) -> Sequence:
    return Listed(op[0].dtype, tuple(same_dtype([op[n] for n in range(len(op.values))])))


@operator("SequenceLength")
def length(op: Operation) -> Value:
    return settled(_sequence(op).length)


@operator("SequenceAt")
def at(op: Operation) -> Node:
    return _sequence(op).at(*map(as_expr, op.sizes(1)))


@operator("SequenceInsert")
def insert(op: Operation) -> Sequence:
    if not op.has(2):
        return _sequence(op).appended(op[1])
    items = _sequence(op).items()
    items.insert(_position(op, 2, len(items), len(items)), op[1])
    return Listed(op[1].dtype, tuple(items))


@operator("SequenceErase")
def erase(op: Operation) -> Sequence:
    if not (items := _sequence(op).items()):
        raise InvalidIndex("the sequence is empty")
    del items[_position(op, 1, len(items), len(items) - 1) if op.has(1) else -1]
    return Listed(_sequence(op).dtype, tuple(items))


@operator("ConcatFromSequence")
def concat(op: Operation) -> Node:
    if op.attribute("new_axis", 0):
        return views.move_axis(_sequence(op).stacked(), 0, op.attribute("axis"))
    return _sequence(op).concatenated(op.attribute("axis"))


@operator("SplitToSequence")
def split(op: Operation) -> Sequence:
    x, keeps_axis = op[0], op.attribute("keepdims", 1)
    axis = views.axis_number(op.attribute("axis", 0), len(x.shape))
    if not op.has(1):
        rows = views.expand_dims(x, axis + 1) if keeps_axis else x
        return Stacked(x.dtype, views.move_axis(rows, axis, 0))
    if not op[1].shape:
        return sequences.in_chunks(x, axis, *map(as_expr, op.sizes(1)))
    if op[1].shape[0].constant is not None:
        return Listed(x.dtype, parts_of(x, axis, list(map(as_expr, op.sizes(1)))))
    if op[1].op == "broadcast" and op[1].operands[0] in op.model.constants:  # parts of one size
        (size,) = eager.compute(op[1].operands[0]).flat
        parts = shapes.take(x.shape, (op[1].shape[0], as_expr(size)), axis)
        return Stacked(x.dtype, views.move_axis(views.reshape(x, parts), axis, 0))
    return Ragged(x.dtype, x, axis, _checked_parts(cast(op[1], I64), x.shape[axis]))


def _checked_parts(sizes: Node, length: Expr) -> Node:
    is_whole = call(np.equal, reductions.total(sizes), dim(length))
    holds = call(np.logical_and, checks.within(sizes, 0, length), is_whole)
    return checks.checked(sizes, holds, "the parts of a split must add up to its axis")


@operator("Optional")
def optional(op: Operation) -> Value | None:
    op.ignore("type")
    return present(op)


@operator("OptionalGetElement")
def present(op: Operation) -> Value | None:
    if not op.has(0):
        raise InvalidValue("an empty optional is not supported, but as an input that is left out")
    return op.values[0]


@operator("OptionalHasElement")
def is_present(op: Operation) -> Node:
    return constant(op.has(0))
