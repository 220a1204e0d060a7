"""Views a matmul, an einsum or a convolution as rows of activations by a matrix of weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from xdsl.ir import Operation, SSAValue

from qcc.dialects import graph
from qcc.dialects.composites import ConvOp
from qcc.dialects.pointwise import CastOp
from qcc.dialects.routing import PickOp
from qcc.dialects.types import memory_of
from qcc.frontend.builders import views
from qcc.frontend.builders.blocks.weights import Weight
from qcc.frontend.builders.windows import geometry
from qcc.frontend.graph import Node
from qcc.library.operands import Operands, Padding, padded
from qcc.passes.analysis import kernels
from qcc.passes.analysis.problem import estimate
from qcc.passes.graph.splicing import Splicer
from qcc.symbolic import shapes
from qcc.symbolic.expr import ONE, ZERO, Expr, product

ProductOp = graph.MatmulOp | graph.EinsumOp | ConvOp


@dataclass(frozen=True)
class Product:
    operands: Operands
    restore: Callable[[Node], Node]
    """Gives the product of the operands the shape of the op's result."""
    weights: SSAValue
    """The tensor that `operands.w` is a view of."""
    rows: Expr
    """How many rows meet each matrix of weights, in one member of the batch."""
    convolution: ConvOp | None = None
    padding: Padding = field(default_factory=Padding)
    """Along the axes of `operands.x`."""
    rounded: Weight | None = None
    """What stands for `operands.w`, once that is in a block-scaled format."""

    @property
    def columns(self) -> int:
        return estimate(self.operands.w.shape[-1])

    @property
    def terms(self) -> int:
        """How many products one row of the result adds up."""
        return estimate(self.operands.w.shape[-2]) * self.columns


def view(op: ProductOp, splicer: Splicer, constant: set[Operation]) -> Product | None:
    """Returns None for an einsum that is no matrix product. Constants count as the weights, on
    whichever side they are."""
    if isinstance(op, ConvOp):
        return _convolution(op, splicer)
    x, w = op.operands
    is_flipped = kernels.is_constant(x, constant) and not kernels.is_constant(w, constant)
    if isinstance(op, graph.EinsumOp):
        return _einsum(op, splicer, is_flipped)
    if is_flipped:
        lhs, rhs = (_transposed(splicer.node(value)) for value in (w, x))
        return Product(Operands(lhs, rhs), _transposed, x, lhs.shape[-2])
    operands = Operands(splicer.node(x), splicer.node(w))
    if isinstance(pick := w.owner, PickOp):
        w, members = pick.stack, splicer.node(pick.indices)
        operands = replace(operands, w=splicer.node(w), pick=partial(_picked, members))
    return Product(operands, lambda result: result, w, operands.x.shape[-2])


def stored_forms(weights: SSAValue) -> list[SSAValue]:
    """Returns the constants, or the arguments of a layer, that weights are computed from."""
    found, pending = dict[SSAValue, bool](), [weights]
    while pending:
        value = pending.pop()
        operands = value.owner.operands if isinstance(value.owner, Operation) else ()
        pending += () if value in found else operands
        found[value] = not operands
    return [value for value, is_source in found.items() if is_source]


def _transposed(x: Node) -> Node:
    return views.swap_axes(x, -2, -1)


def _picked(members: Node, stack: Node) -> Node:
    return Node("pick", (stack, members), stack.dtype, shapes.take(stack.shape, members.shape, 0))


def _einsum(op: graph.EinsumOp, splicer: Splicer, is_flipped: bool) -> Product | None:
    equation, order = op.equation, slice(None, None, -1 if is_flipped else 1)
    (left, right), (x, w), summed = equation.inputs[order], op.inputs[order], equation.summed
    if any(len(set(own)) < len(own) or not set(summed) <= set(own) for own in (left, right)):
        return None
    sizes = equation.sizes([memory_of(value).shape for value in op.inputs])
    batch = [letter for letter in equation.output if letter in left and letter in right]
    rows, columns = ([c for c in equation.output if c not in other] for other in (right, left))

    def matrices(value: SSAValue, letters: str, down: Sequence[str], across: Sequence[str]) -> Node:
        moved = views.transpose(
            splicer.node(value), [*map(letters.index, (*batch, *down, *across))]
        )
        merged = (product(map(sizes.__getitem__, group)) for group in (down, across))
        return views.reshaped(moved, [*map(sizes.__getitem__, batch), *merged])

    def restore(result: Node) -> Node:
        letters = [*batch, *rows, *columns]
        split = views.reshaped(result, [sizes[letter] for letter in letters])
        return views.transpose(split, [letters.index(letter) for letter in equation.output])

    operands = Operands(matrices(x, left, rows, summed), matrices(w, right, summed, columns))
    return Product(operands, restore, w, operands.x.shape[-2])


def _convolution(op: ConvOp, splicer: Splicer) -> Product:
    """Groups of channels become an axis of the batch, after the images."""
    source, padding = _unpadded(op.lhs)
    x, w, shape = splicer.node(source), splicer.node(op.rhs), memory_of(op.result).shape
    (images, *positions, channels), groups, rank = x.shape, w.shape[0], len(op.axes)
    x = views.move_axis(views.reshaped(x, [images, *positions, groups, channels // groups]), -2, 1)
    padding = {axis + 1: ends for axis, ends in padding.items()}

    def pick(stack: Node) -> Node:
        return views.reshaped(stack, [groups, *[ONE] * (rank - 1), *stack.shape[1:]])

    def restore(result: Node) -> Node:
        return views.reshaped(views.move_axis(result, 1, -2), shape)

    operands = Operands(x, w, partial(_windows, op, padding), pick)
    return Product(operands, restore, op.rhs, product(shape[1:-2]), op, padding)


def _windows(op: ConvOp, padding: Padding, rows: Node, rank: int) -> Node:
    counts, first = [count for count, *_ in op.axes], geometry.FIRST_SPATIAL
    axes = [geometry.Axis(ZERO, *axis[1:], ZERO, ZERO) for axis in op.axes]
    slid = geometry.as_windows(padded(rows, padding), first, axes, counts)
    outer, end = first + len(axes), len(slid.shape)
    order = *range(outer), *range(outer + rank, end), *range(outer, outer + rank)
    joined, *rest = rows.shape[-rank:]
    shape = *slid.shape[:outer], product(slid.shape[outer + rank :]) * joined, *rest
    return views.reshaped(views.transpose(slid, order), shape)


def _unpadded(value: SSAValue) -> tuple[SSAValue, Padding]:
    """Looks through the zeros around an image, so that a method can pad what it has rounded."""
    padding: Padding = {}
    while isinstance(op := value.owner, graph.ConcatOp):
        axis, inner = op.axis.data, [part for part in op.parts if not _is_zeros(part)]
        if len(inner) != 1 or axis in (0, len(memory_of(value).shape) - 1, *padding):
            break
        lengths = [memory_of(part).shape[axis] for part in op.parts]
        value, number = inner[0], list(op.parts).index(inner[0])
        padding[axis] = sum(lengths[:number], ZERO), sum(lengths[number + 1 :], ZERO)
    return value, padding


def _is_zeros(value: SSAValue) -> bool:
    while isinstance(value.owner, graph.BroadcastOp | CastOp):
        value = cast(Operation, value.owner).operands[0]
    op = value.owner
    is_number = isinstance(op, graph.ConstantOp) and not op.elements.data.is_variable
    return is_number and not cast(graph.ConstantOp, op).array.any()
