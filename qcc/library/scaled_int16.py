"""A float32 product in 16-bit integers, which x86 multiplies twice as fast.

Each row and each column is scaled to a fixed 2-norm, and rounded. By Cauchy-Schwarz no sum can then
leave int32, and the error is about `3e-5 sqrt(K / 12)` of the product of the two norms' means.
"""

import math

from qcc.frontend.builders import reductions, views
from qcc.frontend.builders.absmax import LEAST_SCALE, nearest
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.graph import Node
from qcc.library.operands import Operands
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import F32, F64, I16, I32

LONGEST_GROUP = 2048
"""So many channels share a scale at most, since the error grows with their count."""
LARGEST_CODE = 32700
_COLUMN_NORM = 65500
"""A row's norm is `LARGEST_CODE`. Rounding adds at most 23 to each, and their product fits."""
_FRACTION_BITS, _BIAS = 23, 127
_FAR_OUT, _MOST_DOUBLINGS = 3, 96


def groups_of(channels: int) -> tuple[int, int]:
    """Returns the count and the length of a row's groups."""
    count = math.ceil(channels / LONGEST_GROUP)
    return count, channels if count == 1 else 16 * math.ceil(channels / (16 * count))


def product(given: Operands) -> Node:
    groups, length = groups_of(given.channels)
    given = given.with_channels(groups * length)
    *stack, _, columns = given.w.shape
    w = views.reshape(cast(given.w, F32), [*stack, given.taps, given.channels, columns])
    factors = views.expand_dims(balance(views.move_axis(w, -2, -3)), -2)
    x = apply("mul", cast(given.x, F32), given.pick(factors))
    w = apply("mul", w, views.expand_dims(reciprocal(factors), -1))

    x = views.reshape(x, [*x.shape[:-1], groups, length])
    w = views.reshape(w, [*stack, given.taps * groups, length, columns])
    x_codes, x_steps = (views.swap_axes(given.arrange(part, 2), -3, -2) for part in rows(x))
    w_codes, w_steps = map(given.pick, _columns(w))
    terms = shapes.matmul(x_codes.shape, w_codes.shape)
    operands, shape = (x_codes, w_codes, w_steps, x_steps), (*terms[:-3], *terms[-2:])
    return Node("scaled_matmul", operands, F32, shape, {"scaling": "mul mul"})


def rows(x: Node) -> tuple[Node, Node]:
    """Returns the codes of each row, and its step. A row that is not finite has such a step."""
    return rounded(x, row_steps(x))


def row_steps(x: Node) -> Node:
    return _norms(x, -1, 1 / LARGEST_CODE)


def _columns(w: Node) -> tuple[Node, Node]:
    by_largest = Term(magnitudes(w, -2)) * (1 / LARGEST_CODE)
    return rounded(w, by_largest.apply("maximum", _norms(w, -2, 1 / _COLUMN_NORM)).node)


def _norms(x: Node, axis: int, factor: float) -> Node:
    """In float64, the square of no float32 overflows or underflows."""
    wide = Term(cast(x, F64))
    return cast((_sums(wide * wide, [axis]).apply("sqrt") * factor).node, F32)


def magnitudes(x: Node, axis: int | list[int]) -> Node:
    """As integers, magnitudes keep their order and NaN is the largest, so no step tests for it."""
    bits = views.view(apply("abs", x), I32)
    return views.view(reductions.reduce("max", bits, axis, keepdims=True, empty=1), F32)


def rounded(x: Node, step: Node) -> tuple[Node, Node]:
    """Returns x in units of the step, and the step. No quotient may pass `LARGEST_CODE`."""
    step = Term(step).apply("maximum", LEAST_SCALE).apply("keep").node
    return apply("keep", nearest(apply("mul", x, reciprocal(step)), I16)), step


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
    even = size * by_channel * _inverse_sums(size * by_channel, [-3, -2])
    norms = (_sums(even * even, within).apply("sqrt") / by_channel).node
    bits = Term(views.view(apply("abs", views.reshape(norms, norms.shape[:-2])), I32))
    exponent = Term(cast(bits.node, F32)) * 2.0**-_FRACTION_BITS
    is_used = Term(cast((bits > 0).node, F32))
    usual = _sums(exponent * is_used, [-1]) * _inverse_sums(is_used, [-1])
    distance = (exponent - usual).apply("round").clip(-_MOST_DOUBLINGS, _MOST_DOUBLINGS)
    doublings = (abs(distance) > _FAR_OUT).choose(distance, 0)
    biased = Term(cast((doublings + _BIAS).node, I32))
    return views.view(biased.apply("shl", _FRACTION_BITS).apply("keep").node, F32)


def _sums(x: Term, axes: list[int]) -> Term:
    """Their last bits are rounded away, so they may follow the layout."""
    return Term(reductions.reduce("sum", x.node, axes, keepdims=True, unordered=True))


def _inverse_sums(x: Term, axes: list[int]) -> Term:
    return 1 / _sums(x, axes).apply("maximum", LEAST_SCALE)
