"""Pointwise: arithmetic, logic and activations."""

from collections.abc import Callable

import numpy as np
import torch

from qcc.frontend import eager
from qcc.frontend.aten.operation import Declined, Operation, converted, operator
from qcc.frontend.aten.tensors import dtype_of
from qcc.frontend.builders import arithmetic, layers, reductions, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.functions import activations, elementary
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.graph import Node, constant
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import BOOL, F32, FLOATS, I64, DType
from qcc.symbolic.expr import ONE

_FUNCTIONS = "exp expm1 log log1p log2 log10 sqrt sin cos tan tanh erf sigmoid silu"
_UFUNCS: dict[str, np.ufunc] = {
    "neg": np.negative, "abs": np.absolute, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc,
    "reciprocal": np.reciprocal, "bitwise_not": np.invert, "atan2": np.arctan2,
    "maximum": np.maximum, "minimum": np.minimum, "max.other": np.maximum, "min.other": np.minimum,
    "bitwise_and": np.bitwise_and, "bitwise_or": np.bitwise_or, "bitwise_xor": np.bitwise_xor,
    "bitwise_left_shift": np.left_shift, "bitwise_right_shift": np.right_shift,
    "__lshift__": np.left_shift, "__rshift__": np.right_shift, "logical_not": np.logical_not,
    "logical_and": np.logical_and, "logical_or": np.logical_or, "logical_xor": np.logical_xor,
}  # fmt: skip
_COMPARISONS: dict[str, np.ufunc] = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal,
}  # fmt: skip
_FORMULAS: dict[str, Callable[..., Node]] = {
    "asin": elementary.arcsin, "acos": elementary.arccos, "atan": elementary.arctan,
    "sinh": elementary.sinh, "cosh": elementary.cosh, "asinh": elementary.arcsinh,
    "acosh": elementary.arccosh, "atanh": elementary.arctanh, "mish": activations.mish,
    "hardswish": activations.hard_swish, "leaky_relu": activations.leaky_relu,
}  # fmt: skip


def _static(op: Operation, first: int) -> list[float]:
    numbers = list(op.arguments.values())[first:]
    if not all(isinstance(number, int | float) for number in numbers):
        raise Declined("its parameters depend on run-time sizes")
    return numbers


@operator(_FUNCTIONS)
def function(op: Operation) -> Node:
    return apply(op.name, op.operand(0))


@operator(" ".join(_UFUNCS))
def pointwise(op: Operation) -> Node:
    ufunc = _UFUNCS.get(op.name) or _UFUNCS[f"{op.name}.other"]
    return call(ufunc, *map(op.operand, range(ufunc.nin)))


@operator(" ".join(_FORMULAS))
def formula(op: Operation) -> Node:
    return _FORMULAS[op.name](op.operand(0), *_static(op, 1))


@operator("hypot")
def hypot(op: Operation) -> Node:
    return elementary.hypot(op.operand(0), op.operand(1))


@operator(" ".join(_COMPARISONS))
def compare(op: Operation) -> Node:
    plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    dtype = dtype_of(torch.result_type(*(plain.get(type(fake), fake) for fake in op.fakes)))
    return call(_COMPARISONS[op.name], converted(op[0], dtype), converted(op[1], dtype))


@operator("isnan isinf")
def classify(op: Operation) -> Node:
    if op[0].dtype not in FLOATS:
        return views.broadcast_to(cast(0, BOOL), op.shape)
    return call(getattr(np, op.name), op[0])


@operator("add sub rsub")
def add(op: Operation) -> Node:
    a, b = (op.operand(n) for n in ((1, 0) if op.name == "rsub" else (0, 1)))
    if op["alpha"] != 1:
        b = call(np.multiply, b, op.operand("alpha"))
    return call(np.add if op.name == "add" else np.subtract, a, b)


@operator("mul")
def multiply(op: Operation) -> Node:
    return call(np.multiply, op.operand(0), op.factor(1))


def _failing_where(is_invalid: Node, x: Node) -> Node:
    """Returns x. An element that PyTorch refuses fails the call, as an index out of range."""
    zeros = constant(np.zeros(1, x.dtype))
    return call(np.add, x, layers.take(zeros, cast(is_invalid, I64), 0))


def _divisor(b: Node) -> Node:
    """PyTorch refuses an integer division by zero."""
    if b.dtype in FLOATS or ((values := eager.value_of(b)) is not None and values.all()):
        return b
    return _failing_where(call(np.equal, b, 0), b)


def _floor_quotient_in_16_bits(a: Term, b: Term, dtype: DType) -> Node:
    """Python's float `//`, with each step rounded to 16 bits as PyTorch does for two tensors."""

    def rounded(x: Term) -> Term:
        return Term(cast(cast(x.node, dtype), F32))

    rest, plain = Term(call(np.fmod, a.node, b.node)), a / b
    quotient = rounded(rounded(a - rest) / b)
    differ_in_sign = (b < 0).choose(rest > 0, rest < 0)
    quotient = differ_in_sign.choose(rounded(quotient - 1), quotient)
    below = quotient.apply("floor")
    nearest = (quotient - below > 0.5).choose(below + 1, below)
    signed = where(call(np.equal, quotient.node, 0), (plain * 0).node, nearest.node)
    return where(call(np.equal, b.node, 0), plain.node, signed)


@operator("div floor_divide")
def divide(op: Operation) -> Node:
    a, b = op.operand(0), _divisor(op.factor(1))
    mode = "floor" if op.name == "floor_divide" else op.get("rounding_mode")
    is_rounded = op.dtype != op.math_dtype and not set(b.shape) <= {ONE}
    if mode == "floor" and is_rounded:
        return _floor_quotient_in_16_bits(Term(a), Term(b), op.dtype)
    if mode == "floor":
        return call(np.floor_divide, a, b)
    if a.dtype not in FLOATS:
        return arithmetic.truncated_quotient(a, b)
    quotient = apply("div", a, b)
    if not mode:
        return quotient
    return apply("trunc", cast(quotient, op.dtype) if is_rounded else quotient)


@operator("remainder fmod")
def remainder(op: Operation) -> Node:
    return call(getattr(np, op.name), op.operand(0), _divisor(op.operand(1)))


@operator("pow")
def power(op: Operation) -> Node:
    base, exponent = op.operand(0), op.operand(1)
    if op.dtype == BOOL:
        return call(np.logical_or, base, call(np.logical_not, exponent))
    if isinstance(op[1], Node):  # only a number is multiplied out, or becomes a root
        return arithmetic.power(base, views.broadcast_to(exponent, op.shape))
    if op[1] in (-0.5, -2) and op.dtype in FLOATS:
        return call(np.reciprocal, arithmetic.power(base, cast(-op[1], base.dtype)))
    return arithmetic.power(base, exponent)


@operator("rsqrt")
def reciprocal_root(op: Operation) -> Node:
    return call(np.reciprocal, apply("sqrt", op.operand(0)))


@operator("exp2")
def power_of_two(op: Operation) -> Node:
    return arithmetic.power(cast(2, (x := op.operand(0)).dtype), views.broadcast_to(x, op.shape))


@operator("round.default")
def rounded(op: Operation) -> Node:
    return arithmetic.round_to_even(op[0])


@operator("round.decimals")
def rounded_to_digits(op: Operation) -> Node:
    x, scale = Term(op.operand(0)), 10.0 ** abs(op["decimals"])
    if op["decimals"] < 0:
        return ((x / scale).apply("round") * scale).node
    return ((x * scale).apply("round") / scale).node


@operator("fmax fmin")
def ignoring_nan(op: Operation) -> Node:
    a, b = op.operand(0), op.operand(1)
    both = call(np.maximum if op.name == "fmax" else np.minimum, a, b)
    return where(call(np.not_equal, a, a), b, where(call(np.not_equal, b, b), a, both))


@operator("copysign")
def with_sign(op: Operation) -> Node:
    size = apply("abs", op.operand(0))
    return where(_sign_bit(op.operand(1)), apply("neg", size), size)


@operator("sign sgn")
def sign(op: Operation) -> Node:
    """That of NaN is 0."""
    if op.dtype == BOOL:
        return op[0]
    above, below = (cast(call(ufunc, op[0], 0), op.dtype) for ufunc in (np.greater, np.less))
    return apply("sub", above, below)


@operator("signbit")
def sign_bit(op: Operation) -> Node:
    return _sign_bit(op[0])


def _sign_bit(x: Node) -> Node:
    return call(np.less, views.view(x, dtypes.signed_like(x.dtype)) if x.dtype in FLOATS else x, 0)


@operator("relu")
def relu(op: Operation) -> Node:
    return call(np.maximum, op[0], cast(0, op.dtype))


@operator("gelu")
def gelu(op: Operation) -> Node:
    return apply("gelu_tanh" if op["approximate"] == "tanh" else "gelu", op.operand(0))


@operator("hardsigmoid")
def hard_sigmoid(op: Operation) -> Node:
    return activations.hard_sigmoid(op.operand(0), 1 / 6, 0.5)


@operator("softplus")
def softplus(op: Operation) -> Node:
    x, (beta, threshold) = Term(op.operand(0)), _static(op, 1)
    return (x * beta > threshold).choose(x, Term(activations.softplus((x * beta).node)) / beta).node


@operator("binary_cross_entropy")
def binary_cross_entropy(op: Operation) -> Node:
    x, target = Term(op.operand(0)), Term(op.operand(1))
    target = Term(views.reshape(target.node, x.node.shape))
    log, log_of_rest = (
        term.apply("maximum", -100) for term in (x.apply("log"), (-x).apply("log1p"))
    )
    loss = ((target - 1) * log_of_rest - target * log).node
    are_probabilities = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    loss = _failing_where(call(np.logical_not, are_probabilities.node), loss)
    if op["weight"] is not None:
        loss = call(np.multiply, loss, op.operand("weight"))
    reduce = (None, reductions.mean, reductions.total)[op["reduction"]]
    return reduce(loss) if reduce else loss


@operator("log_sigmoid_forward")
def log_sigmoid(op: Operation) -> list[Node]:
    x = op.operand(0)
    return [apply("neg", activations.softplus(apply("neg", x))), apply("exp", (-abs(Term(x))).node)]


@operator("clamp clamp_min clamp_max hardtanh")
def clamp(op: Operation) -> Node:
    result = op.operand(0)
    for name in (name for name in list(op.arguments)[1:] if op[name] is not None):
        ufunc = np.maximum if name.startswith("min") else np.minimum
        result = call(ufunc, result, op.operand(name))
    return result


@operator("where.self")
def select(op: Operation) -> Node:
    return where(op[0], converted(op[1], op.dtype), converted(op[2], op.dtype))


@operator("masked_fill")
def masked_fill(op: Operation) -> Node:
    return where(op["mask"], converted(op["value"], op.dtype), op[0])
