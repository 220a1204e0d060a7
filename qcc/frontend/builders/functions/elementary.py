"""The inverse and hyperbolic functions, in forms that neither cancel nor overflow on the way."""

import math

from qcc.frontend.builders.functions.formula import Term, formula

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
