"""A float32 product in 16-bit integers, which x86 multiplies twice as fast.

Each row and each column is scaled to a fixed 2-norm, and rounded. By Cauchy-Schwarz no sum can then
leave int32, and a row of the result is off by about `1e-5 sqrt(K)` of its norm.
"""

import math

from qcc.frontend.builders import views
from qcc.frontend.builders.absmax import LEAST_SCALE, nearest, row_magnitudes
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.graph import Node
from qcc.library import balancing
from qcc.library.operands import Operands
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import F32, F64, I16

LONGEST_GROUP = 2048
"""So many channels share a scale at most, since the error grows with their count."""
LARGEST_CODE = 32700
_COLUMN_NORM = 65500
"""A row's norm is `LARGEST_CODE`. Rounding adds at most 23 to each, and their product fits."""


def groups_of(channels: int) -> tuple[int, int]:
    """Returns the count and the length of a row's groups. The instruction takes pairs."""
    count = math.ceil(channels / LONGEST_GROUP)
    step = 2 if count == 1 else 16
    return count, step * math.ceil(channels / (step * count))


def product(given: Operands) -> Node:
    groups, length = groups_of(given.channels)
    given = given.with_channels(groups * length)
    *stack, _, columns = given.w.shape
    w = views.reshape(cast(given.w, F32), [*stack, given.taps, given.channels, columns])
    factors = views.expand_dims(balancing.factors(views.move_axis(w, -2, -3)), -2)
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
    return cast((balancing.sums(wide * wide, [axis]).apply("sqrt") * factor).node, F32)


def magnitudes(x: Node, axis: int) -> Node:
    return views.expand_dims(row_magnitudes(x, axis), axis)


def rounded(x: Node, step: Node) -> tuple[Node, Node]:
    """Returns x in units of the step, and the step. No quotient may pass `LARGEST_CODE`."""
    step = Term(step).apply("maximum", LEAST_SCALE).apply("keep").node
    return apply("keep", nearest(apply("mul", x, reciprocal(step)), I16)), step


def reciprocal(x: Node) -> Node:
    return (1 / Term(x)).node
