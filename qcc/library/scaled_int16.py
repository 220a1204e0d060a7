"""A float32 product in 16-bit integers, which x86 multiplies twice as fast.

Each row and each column is scaled to a fixed 2-norm, and rounded. By Cauchy-Schwarz no sum can then
leave int32, and the error is about `3e-5 sqrt(K / 12)` of the product of the two norms' means.
"""

import math

from qcc.frontend.builders import reductions, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.windows import geometry
from qcc.frontend.graph import Node
from qcc.library.operands import Operands
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import F32, F64, I16, I32
from qcc.symbolic.expr import ONE, ZERO, Expr

LONGEST_GROUP = 2048
"""So many channels share a scale at most, since the error grows with their count."""
LARGEST_CODE = 32700
_COLUMN_NORM = 65500
"""A row's norm is `LARGEST_CODE`. Rounding adds at most 23 to each, and their product fits."""
LEAST_STEP = 2.0**-126
"""The smallest normal number, whose reciprocal is finite."""
_ROUNDER = 1.5 * 2**23
"""Next to this, floats are 1 apart, and their low bits are the integer."""
_FRACTION_BITS, _BIAS = 23, 127
_FAR_OUT, _MOST_DOUBLINGS = 3, 96


def groups_of(channels: int) -> tuple[int, int]:
    """Returns the count and the length of a row's groups."""
    count = math.ceil(channels / LONGEST_GROUP)
    return count, channels if count == 1 else 16 * math.ceil(channels / (16 * count))


def product(given: Operands) -> Node:
    *stack, _, columns = given.w.shape
    w = views.reshape(cast(given.w, F32), [*stack, given.taps, given.channels, columns])
    factors = balance(views.move_axis(w, -2, -3))
    x = apply("mul", cast(given.x, F32), given.pick(views.expand_dims(factors, -2)))
    w = apply("mul", w, views.reshape(reciprocal(factors), [*stack, ONE, given.channels, ONE]))

    x_codes, x_steps = (views.swap_axes(given.arrange(p, 2), -3, -2) for p in rows(_grouped(x, -1)))
    w = _grouped(w, -2)
    w = views.reshape(w, [*stack, given.taps * w.shape[-3], *w.shape[-2:]])
    w_codes, w_steps = map(given.pick, _columns(w))
    terms = shapes.matmul(x_codes.shape, w_codes.shape)
    operands, shape = (x_codes, w_codes, w_steps, x_steps), (*terms[:-3], *terms[-2:])
    return Node("scaled_matmul", operands, F32, shape, {"scaling": "mul mul"})


def _grouped(x: Node, axis: int) -> Node:
    """Splits the channels into groups, and fills the last up with zeros."""
    axis, channels = axis % len(x.shape), x.shape[axis]
    count, length = map(Expr.of, groups_of(channels.at({})))
    whole = geometry.padded(x, axis, ZERO, count * length - channels, cast(0, F32))
    return views.reshape(whole, shapes.take(x.shape, (count, length), axis))


def rows(x: Node) -> tuple[Node, Node]:
    """Returns the codes of each row, and its step. A row that is not finite has such a step."""
    return rounded(x, _norms(x, -1, 1 / LARGEST_CODE))


def _columns(w: Node) -> tuple[Node, Node]:
    by_largest = Term(magnitudes(w, -2)) * (1 / LARGEST_CODE)
    return rounded(w, by_largest.apply("maximum", _norms(w, -2, 1 / _COLUMN_NORM)).node)


def _norms(x: Node, axis: int, factor: float) -> Node:
    """In float64, the square of no float32 overflows or underflows."""
    wide = Term(cast(x, F64))
    squares = Term(reductions.reduce("sum", (wide * wide).node, axis, keepdims=True))
    return cast((squares.apply("sqrt") * factor).node, F32)


def magnitudes(x: Node, axis: int | list[int]) -> Node:
    """As integers, magnitudes keep their order and NaN is the largest, so no step tests for it."""
    bits = views.view(apply("abs", x), I32)
    return views.view(reductions.reduce("max", bits, axis, keepdims=True, empty=1), F32)


def rounded(x: Node, step: Node) -> tuple[Node, Node]:
    """Returns x in units of the step, and the step. No quotient may pass `LARGEST_CODE`."""
    step = Term(step).apply("maximum", LEAST_STEP).node
    return codes(apply("mul", x, reciprocal(step))), step


def codes(units: Node) -> Node:
    return cast(views.view((Term(units) + _ROUNDER).node, I32), I16)


def reciprocal(x: Node) -> Node:
    return (1 / Term(x)).node


def balance(w: Node) -> Node:
    """Returns a power of two for each channel of weights that are indexed [..., channel, tap,
    column], by which its activations should be multiplied, and its weights divided.

    A channel of 1e6 that meets weights of 1e-6 would take all of its row's bits. Balancing every
    channel doubles the error of trained models, so only those that stand far out get a factor.
    Columns may differ in scale too, which one step of Sinkhorn's iteration sets apart.
    """
    size, within = Term(apply("abs", w)), [-2, -1]
    by_channel = _inverse_sums(size, within)
    by_column = _inverse_sums(size * by_channel, [-3, -2])
    bits = views.view(magnitudes((size * by_column).node, within), I32)
    bits = views.reshape(bits, bits.shape[:-2])
    exponent, is_used = (
        Term(cast(bits, F32)) * 2.0**-_FRACTION_BITS,
        Term(cast((Term(bits) > 0).node, F32)),
    )
    usual = _sums(exponent * is_used, [-1]) * _inverse_sums(is_used, [-1])
    distance = (exponent - usual).apply("round").clip(-_MOST_DOUBLINGS, _MOST_DOUBLINGS)
    doublings = (abs(distance) > _FAR_OUT).choose(distance, 0)
    biased = Term(cast((doublings + _BIAS).node, I32))
    return views.view(biased.apply("shl", _FRACTION_BITS).node, F32)


def _sums(x: Term, axes: list[int]) -> Term:
    return Term(reductions.reduce("sum", x.node, axes, keepdims=True))


def _inverse_sums(x: Term, axes: list[int]) -> Term:
    return 1 / _sums(x, axes).apply("maximum", LEAST_STEP)
