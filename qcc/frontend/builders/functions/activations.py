"""The activations that are no op of the IR."""

from qcc.frontend.builders.functions.formula import Term, formula


def _softplus(x: Term) -> Term:
    return x.apply("maximum", 0) + (-abs(x)).apply("exp").apply("log1p")


@formula
def softplus(x: Term) -> Term:
    return _softplus(x)


@formula
def mish(x: Term) -> Term:
    return x * _softplus(x).apply("tanh")


@formula
def softsign(x: Term) -> Term:
    return x / (abs(x) + 1)


@formula
def leaky_relu(x: Term, slope: float) -> Term:
    return (x < 0).choose(x * slope, x)


@formula
def thresholded_relu(x: Term, threshold: float) -> Term:
    return (x > threshold).choose(x, 0)


@formula
def elu(x: Term, alpha: float, scale: float = 1) -> Term:
    return (x < 0).choose(x.apply("expm1") * alpha, x) * scale


@formula
def celu(x: Term, alpha: float) -> Term:
    return (x < 0).choose((x / alpha).apply("expm1") * alpha, x)


@formula
def hard_sigmoid(x: Term, slope: float, offset: float) -> Term:
    return (x * slope + offset).clip(0, 1)


@formula
def hard_swish(x: Term) -> Term:
    return x * (x * (1 / 6) + 0.5).clip(0, 1)


@formula
def swish(x: Term, alpha: float) -> Term:
    return x.apply("silu") if alpha == 1 else x * (x * alpha).apply("sigmoid")
