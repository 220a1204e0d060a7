"""Pointwise: arithmetic, logic, casts and activations."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from qcc.frontend.builders import (
    arithmetic,
    conform,
    quantization,
    views,
)
from qcc.frontend.builders.arithmetic import apply, call, cast
from qcc.frontend.builders.functions import activations, elementary
from qcc.frontend.graph import Node
from qcc.frontend.onnx.model import dtype_of
from qcc.frontend.onnx.operation import Operation, operator
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import (
    BOOL,
    E8M0,
    F32,
    F64,
    FLOATS,
    I32,
    NARROW_FLOATS,
    NARROW_INTEGERS,
)
from qcc.symbolic.expr import product

_UFUNCS: dict[str, np.ufunc] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Neg": np.negative, "Abs": np.absolute,
    "Sqrt": np.sqrt, "Exp": np.exp, "Log": np.log, "Tanh": np.tanh, "Reciprocal": np.reciprocal,
    "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Sign": np.sign, "IsNaN": np.isnan,
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal, "Not": np.logical_not, "And": np.logical_and,
    "Or": np.logical_or, "Xor": np.logical_xor, "Sin": np.sin, "Cos": np.cos, "Tan": np.tan,
    "Log1p": np.log1p, "Expm1": np.expm1, "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor, "BitwiseNot": np.invert,
}  # fmt: skip
_FOLDS: dict[str, np.ufunc] = {"Min": np.minimum, "Max": np.maximum, "Sum": np.add}
FORMULAS: dict[str, tuple[Callable[..., Node], dict[str, float]]] = {
    "Asin": (elementary.arcsin, {}), "Acos": (elementary.arccos, {}),
    "Atan": (elementary.arctan, {}), "Sinh": (elementary.sinh, {}), "Cosh": (elementary.cosh, {}),
    "Asinh": (elementary.arcsinh, {}), "Acosh": (elementary.arccosh, {}),
    "Atanh": (elementary.arctanh, {}), "Softplus": (activations.softplus, {}),
    "Softsign": (activations.softsign, {}), "Mish": (activations.mish, {}),
    "HardSwish": (activations.hard_swish, {}), "Swish": (activations.swish, {"alpha": 1}),
    "LeakyRelu": (activations.leaky_relu, {"alpha": 0.01}),
    "ThresholdedRelu": (activations.thresholded_relu, {"alpha": 1}),
    "Elu": (activations.elu, {"alpha": 1}), "Celu": (activations.celu, {"alpha": 1}),
    "Selu": (activations.elu, {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805}),
    "HardSigmoid": (activations.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
}  # fmt: skip
"""Each has a builder, and the defaults of the attributes that it takes."""


def same_dtype(nodes: list[Node]) -> list[Node]:
    """Refuses inputs of different dtypes, since ONNX has no promotion."""
    if len({node.dtype for node in nodes}) > 1:
        raise InvalidType(f"its inputs differ in type: {', '.join(str(n.dtype) for n in nodes)}")
    return nodes


@operator(*_UFUNCS)
def pointwise(op: Operation) -> Node:
    return call(_UFUNCS[op.proto.op_type], *same_dtype(op.nodes))


@operator(*_FOLDS)
def variadic(op: Operation) -> Node:
    return reduce(lambda a, b: call(_FOLDS[op.proto.op_type], a, b), same_dtype(op.nodes))


@operator("Mean")
def mean(op: Operation) -> Node:
    return call(np.divide, op.run_as("Sum", *op.nodes), len(op.values))


@operator(*FORMULAS)
def formula(op: Operation) -> Node:
    build, defaults = FORMULAS[op.proto.op_type]
    return build(op[0], *(op.attribute(*pair) for pair in defaults.items()))


@operator("PRelu")
def sloped_relu(op: Operation) -> Node:
    x, slope = same_dtype(op.nodes)
    below = apply("mul", x, conform.broadcastable(slope, x.shape))
    return arithmetic.where(call(np.less, x, 0), below, x)


@operator("IsInf")
def is_infinite(op: Operation) -> Node:
    ends = {"detect_positive": np.inf, "detect_negative": -np.inf}
    tests = (
        call(np.equal, op[0], end if op.attribute(n, 1) else np.nan) for n, end in ends.items()
    )
    return apply("or", *tests)


@operator("BitShift")
def shift(op: Operation) -> Node:
    ufunc = {"LEFT": np.left_shift, "RIGHT": np.right_shift}[op.attribute("direction")]
    return call(ufunc, *same_dtype(op.nodes))


@operator("BitCast")
def reinterpret(op: Operation) -> Node:
    if (dtype := dtype_of(op.attribute("to"))).itemsize != op[0].dtype.itemsize:
        raise InvalidType(f"{op[0].dtype} and {dtype} differ in width")
    return cast(op[0], dtype) if dtype == BOOL else views.view(op[0], dtype)


@operator("Dropout")
def dropout(op: Operation) -> tuple[Node, Node]:
    op.ignore("seed", "ratio")
    if op.has(2) and op.known(2).any() and (not op.has(1) or op.known(1).any()):
        raise InvalidValue("it is in training mode; export the model for inference")
    kept = cast(1, BOOL if op.opset >= 10 else op[0].dtype)
    return op[0], views.broadcast_to(kept, op[0].shape)


@operator("Erf", "Sigmoid")
def special(op: Operation) -> Node:
    return apply(op.proto.op_type.lower(), op[0])


@operator("Relu")
def relu(op: Operation) -> Node:
    return call(np.maximum, op[0], 0)


@operator("ai.onnx.ml.Binarizer")
def binarize(op: Operation) -> Node:
    return cast(call(np.greater, op[0], op.attribute("threshold", 0.0)), op[0].dtype)


@operator("Gelu")
def gelu(op: Operation) -> Node:
    return apply({"none": "gelu", "tanh": "gelu_tanh"}[op.attribute("approximate", "none")], op[0])


@operator("Clip")
def clip(op: Operation) -> Node:
    if op.opset < 11:
        return arithmetic.clip(op[0], op.attribute("min", None), op.attribute("max", None))
    return arithmetic.clip(op[0], op.optional(1), op.optional(2))


@operator("Div")
def divide(op: Operation) -> Node:
    """Divides. A quotient of integers is truncated toward zero."""
    a, b = same_dtype(op.nodes)
    return apply("div", a, b) if a.dtype in FLOATS else arithmetic.truncated_quotient(a, b)


@operator("Mod")
def remainder(op: Operation) -> Node:
    """The remainder has the divisor's sign, or with `fmod` the dividend's."""
    return call(np.fmod if op.attribute("fmod", 0) else np.remainder, *same_dtype(op.nodes))


@operator("Pow")
def power(op: Operation) -> Node:
    """Follows C's `pow`, which differs at minus infinity from NumPy's `** 0.5`, a square root."""
    x, y = op.nodes
    if y.array is None or y.shape:  # `arithmetic.power` multiplies out only for a plain scalar
        single = y in op.model.constants and product(y.shape) == 1
        if single and x.dtype in FLOATS and (exponent := float(op.known(1).flat[0])) in (2, 3):
            # Multiplied out, it is in a form that `canonicalize` can recognize.
            result = cast(arithmetic.power(cast(x, F64), cast(exponent, F64)), x.dtype)
            return views.reshaped(result, shapes.broadcast(x.shape, y.shape))
    result = arithmetic.power(x, y)
    if result.op == "sqrt":
        return arithmetic.where(call(np.equal, x, -np.inf), np.inf, result)
    return result


@operator("Where")
def where(op: Operation) -> Node:
    return apply("select", *op.nodes)


@operator("Cast", "CastLike")
def convert(op: Operation) -> Node:
    saturates, rounding = (
        op.attribute("saturate", 1),
        op.choice("round_mode", "up", "down", "nearest"),
    )
    x, dtype = op[0], op[1].dtype if op.has(1) else dtype_of(op.attribute("to"))
    if dtype == E8M0:
        x = _power_of_two(x, rounding)
    if dtype in NARROW_FLOATS and saturates:
        return quantization.saturated(x, dtype)
    x = cast(x, I32) if dtype in NARROW_INTEGERS and x.dtype in FLOATS else x  # ONNX wraps these
    return cast(x, dtype, lazily=(product(x.shape).constant or 0) > 4096)


def _power_of_two(x: Node, rounding: str) -> Node:
    """Rounds a magnitude, by adding to its fraction before that is dropped."""
    size, added = apply("abs", cast(x, F32)), {"up": 2**23 - 1, "down": 0, "nearest": 2**22}
    bits = call(np.bitwise_and, call(np.add, views.view(size, I32), added[rounding]), -(2**23))
    return arithmetic.where(call(np.isnan, size), size, views.view(bits, F32))
