"""Moves each channel's scale from the weights to the activations, where that is needed.

A channel of 1e6 that meets weights of 1e-6 would take all of its row's bits. If the channels of the
weights have norms r, and the activations make up for them, the error of a product in fixed point
grows by `sqrt(mean(r^2) mean(r^-2))`. Balancing every channel prevents that, but doubles the error
of some trained models. So a channel gets a factor if it stands far out, and the others only if
that growth is still large.
"""

import math

from qcc.frontend.builders import reductions, views
from qcc.frontend.builders.absmax import LEAST_SCALE
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.graph import Node
from qcc.symbolic.dtypes import F32, I32

_FRACTION_BITS, _BIAS = 23, 127
_FAR_OUT, _MOST_DOUBLINGS = 3, 96
_MOST_GROWTH = 1.6


def factors(w: Node) -> Node:
    """Returns a power of two for each channel of weights that are indexed [..., channel, tap,
    column]. Its activations are to be multiplied by that, and its weights divided."""
    size, within = Term(apply("abs", w)), [-2, -1]
    totals = sums(size, within)
    # Columns may differ in scale too, which one step of Sinkhorn's iteration sets apart.
    by_channel = size * _inverse(totals)
    even = by_channel * _inverse(sums(by_channel, [-3, -2]))
    distance = _doublings(sums(even * even, within).apply("sqrt") * totals)
    # That step overrates the channels of a sparse column, which the plain totals do not.
    is_mistaken = (abs(distance) > _FAR_OUT) & (abs(_doublings(totals)) < 1)
    distance = is_mistaken.choose(0, distance)
    is_near = abs(distance) <= _FAR_OUT
    is_harmless = _growth(is_near.choose(distance, 0)) <= _MOST_GROWTH
    doublings = (is_near & is_harmless).choose(0, distance.apply("round"))
    biased = Term(cast((doublings + _BIAS).node, I32))
    return views.view(biased.apply("shl", _FRACTION_BITS).apply("keep").node, F32)


def _doublings(sizes: Term) -> Term:
    """Returns the logarithm of each size over their geometric mean, which leaves out zeros. A
    float's bits are close enough to its logarithm, and are all the same if the weights have a NaN.
    """
    by_channel = views.reshape(abs(sizes).node, sizes.node.shape[:-2])
    bits = Term(cast(views.view(by_channel, I32), F32))
    is_used = Term(cast((bits > 0).node, F32))
    usual = sums(bits, [-1]) * _inverse(sums(is_used, [-1]))
    return ((bits - usual) * 2.0**-_FRACTION_BITS).clip(-_MOST_DOUBLINGS, _MOST_DOUBLINGS)


def _growth(doublings: Term) -> Term:
    up, down = (sums((doublings * (sign * math.log(4))).apply("exp"), [-1]) for sign in (1, -1))
    return (up * down).apply("sqrt") * (1 / doublings.node.shape[-1].at({}))


def sums(x: Term, axes: list[int]) -> Term:
    """Their last bits are rounded away, so their order may follow the layout."""
    return Term(reductions.reduce("sum", x.node, axes, keepdims=True, unordered=True))


def _inverse(x: Term) -> Term:
    return 1 / x.apply("maximum", LEAST_SCALE)
