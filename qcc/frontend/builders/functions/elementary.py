"""Inverse and hyperbolic functions, and roots, in forms that neither cancel nor overflow."""

import math

import numpy as np

from qcc.frontend.builders.arithmetic import cast
from qcc.frontend.builders.functions.formula import Term, formula
from qcc.frontend.graph import Node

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
    near = (a + a * a / (1 + (1 + a * a).apply("sqrt"))).apply("log1p")
    return _odd(x, (a < _LARGE).choose(near, a.apply("log") + math.log(2)))


@formula
def arccosh(x: Term) -> Term:
    t = x - 1
    near = (t + t.apply("sqrt") * (t + 2).apply("sqrt")).apply("log1p")
    return (x < _LARGE).choose(near, x.apply("log") + math.log(2))


@formula
def arctanh(x: Term) -> Term:
    return (x.apply("log1p") - (-x).apply("log1p")) * 0.5


@formula
def cbrt(x: Term) -> Term:
    """One Newton step, with a fused residual, makes the root of a cube exact."""
    a = abs(x)
    guess = (a.apply("log") * (1 / 3)).apply("exp")
    root = guess + (-guess).apply("fma", guess, a / guess) / (3 * guess)
    return _odd(x, (a < math.inf).choose(root, a))


@formula
def hypot(x: Term, y: Node) -> Term:
    """Scales by a power of two where a square would overflow or underflow. An infinity beats NaN."""
    a, b = abs(x), abs(Term(y).astype(x.node.dtype))
    largest, exponent = a.apply("maximum", b), int(np.finfo(x.node.dtype).maxexp)
    limit, scale = 2.0 ** (exponent * 3 // 8), 2.0 ** (exponent * 3 // 4)

    def factor(if_large: float) -> Term:
        if_not = (largest < 1 / limit).choose(1 / if_large, cast(1, x.node.dtype))
        return (largest > limit).choose(if_large, if_not)

    u, v = a * factor(1 / scale), b * factor(1 / scale)
    length = (u * u + v * v).apply("sqrt") * factor(scale)
    return (a.apply("eq", math.inf) | b.apply("eq", math.inf)).choose(math.inf, length)
