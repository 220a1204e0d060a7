"""Inverse and hyperbolic functions, and roots, in forms that neither cancel nor overflow."""

import math

import numpy as np

from qcc.frontend.builders import views
from qcc.frontend.builders.arithmetic import cast
from qcc.frontend.builders.functions.formula import Term, formula
from qcc.frontend.graph import Node
from qcc.symbolic.dtypes import F32, signed_like

_LARGE = 2.0**28
"""Beyond this, 1 is lost beside a square, even in float64."""


def _cosine(sine: Term) -> Term:
    return ((1 - sine) * (1 + sine)).apply("sqrt")


def _odd(x: Term, of_magnitude: Term) -> Term:
    return (x < 0).choose(-of_magnitude, (x > 0).choose(of_magnitude, x))


@formula
def arcsin(x: Term) -> Term:
    return x.apply("arctan2", _cosine(x))


@formula
def arccos(x: Term) -> Term:
    return _cosine(x).apply("arctan2", x)


@formula
def arctan(x: Term) -> Term:
    return x.apply("arctan2", 1)


@formula
def sinh(x: Term) -> Term:
    t, root = abs(x).apply("expm1"), (abs(x) * 0.5).apply("exp")
    return _odd(x, (t < _LARGE).choose((t + t / (t + 1)) * 0.5, root * 0.5 * root))


@formula
def cosh(x: Term) -> Term:
    root = (abs(x) * 0.5).apply("exp")
    return root * 0.5 * root + 0.5 / (root * root)


@formula
def arcsinh(x: Term) -> Term:
    a = abs(x)
    return _odd(x, _log_of_sum(a, a + a * a / (1 + (1 + a * a).apply("sqrt"))))


@formula
def arccosh(x: Term) -> Term:
    t = x - 1
    return _log_of_sum(x, t + t.apply("sqrt") * (t + 2).apply("sqrt"))


def _log_of_sum(x: Term, excess: Term) -> Term:
    """Returns log(1 + excess), which is log(2 x) for a large x, where the excess may overflow."""
    is_large = x >= _LARGE
    logarithm = is_large.choose(x - 1, excess).apply("log1p")
    return is_large.choose(logarithm + math.log(2), logarithm)


@formula
def arctanh(x: Term) -> Term:
    a = abs(x)
    return _odd(x, (2 * a / (1 - a)).apply("log1p") * 0.5)


@formula
def cbrt(x: Term) -> Term:
    """Newton's method on the reciprocal of the root needs no division. The last step is on the
    root itself, and makes that of a cube exact."""
    is_tiny = abs(x) < 2.0**-60  # a subnormal number has no exponent to divide
    a = is_tiny.choose(abs(x) * 2.0**90, abs(x))
    r = _rough_reciprocal_cube_root(a)
    for _ in range(2 if a.node.dtype == F32 else 3):
        r = r * (4 / 3 - (a * r) * (r * r * (1 / 3)))
    root = a * (r * r)
    root += (a / root - root * root) * (r * (1 / 3))
    return _odd(x, (a < math.inf).choose(is_tiny.choose(root * 2.0**-30, root), a))


def _rough_reciprocal_cube_root(a: Term) -> Term:
    """A float's bits are nearly its logarithm, so a third of them gives this to within 4%."""
    limits, bits = np.finfo(a.node.dtype), Term(views.view(a.node, signed_like(a.node.dtype)))
    third = bits.apply("shr", 2)
    for shift in 2, 4, 8, 16:
        third += third.apply("shr", shift)
    bias = int(4 / 3 * (limits.maxexp - 1.0497) * 2**limits.nmant)
    return Term(views.view((bias - third).node, a.node.dtype))


@formula
def hypot(x: Term, y: Node) -> Term:
    """Scales by a power of two where a square would leave the range. An infinity beats NaN."""
    a, b = abs(x), abs(Term(y).astype(x.node.dtype))
    largest, exponent = a.apply("maximum", b), int(np.finfo(x.node.dtype).maxexp)
    limit, scale = 2.0 ** (exponent * 3 // 8), 2.0 ** (exponent * 3 // 4)

    def factor(if_large: float) -> Term:
        if_not = (largest < 1 / limit).choose(1 / if_large, cast(1, x.node.dtype))
        return (largest > limit).choose(if_large, if_not)

    u, v = a * factor(1 / scale), b * factor(1 / scale)
    length = (u * u + v * v).apply("sqrt") * factor(scale)
    return (a.apply("eq", math.inf) | b.apply("eq", math.inf)).choose(math.inf, length)
