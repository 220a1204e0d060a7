"""Translates the pointwise operators, reductions, contractions and norms."""

from functools import reduce
from typing import Any

import numpy as np

from qcc.frontend.builders import (
    arithmetic,
    conform,
    contractions,
    layers,
    quantization,
    reductions,
    views,
)
from qcc.frontend.builders.arithmetic import apply, call, cast
from qcc.frontend.graph import Node
from qcc.frontend.onnx import quantized
from qcc.frontend.onnx.model import dtype_of
from qcc.frontend.onnx.operation import Operation, operator
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import F64, FLOATS, I4, I32
from qcc.symbolic.expr import product

_UFUNCS: dict[str, np.ufunc] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Neg": np.negative, "Abs": np.absolute,
    "Sqrt": np.sqrt, "Exp": np.exp, "Log": np.log, "Tanh": np.tanh, "Reciprocal": np.reciprocal,
    "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Sign": np.sign, "IsNaN": np.isnan,
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal, "Not": np.logical_not, "And": np.logical_and,
    "Or": np.logical_or, "Xor": np.logical_xor, "Sin": np.sin, "Cos": np.cos, "Tan": np.tan,
}  # fmt: skip
_FOLDS: dict[str, np.ufunc] = {"Min": np.minimum, "Max": np.maximum, "Sum": np.add}


def _same_dtype(nodes: list[Node]) -> list[Node]:
    """Refuses inputs of different dtypes, since ONNX has no promotion."""
    if len({node.dtype for node in nodes}) > 1:
        raise InvalidType(f"its inputs differ in type: {', '.join(str(n.dtype) for n in nodes)}")
    return nodes


@operator(*_UFUNCS)
def pointwise(op: Operation) -> Node:
    return call(_UFUNCS[op.proto.op_type], *_same_dtype(op.nodes))


@operator(*_FOLDS)
def variadic(op: Operation) -> Node:
    return reduce(lambda a, b: call(_FOLDS[op.proto.op_type], a, b), _same_dtype(op.nodes))


@operator("Erf", "Sigmoid")
def special(op: Operation) -> Node:
    return apply(op.proto.op_type.lower(), op[0])


@operator("Relu")
def relu(op: Operation) -> Node:
    return call(np.maximum, op[0], 0)


@operator("Gelu")
def gelu(op: Operation) -> Node:
    return apply({"none": "gelu", "tanh": "gelu_tanh"}[op.attribute("approximate", "none")], op[0])


@operator("Clip")
def clip(op: Operation) -> Node:
    return arithmetic.clip(op[0], op.optional(1), op.optional(2))


@operator("Div")
def divide(op: Operation) -> Node:
    """Divides. A quotient of integers is truncated toward zero."""
    a, b = _same_dtype(op.nodes)
    if a.dtype in FLOATS:
        return apply("div", a, b)
    floor = apply("floordiv", a, b)
    inexact = apply("and", apply("ne", apply("mul", floor, b), a), call(np.less, floor, 0))
    return apply("add", floor, cast(inexact, a.dtype))


@operator("Mod")
def remainder(op: Operation) -> Node:
    """The remainder has the divisor's sign, or with `fmod` the dividend's."""
    return call(np.fmod if op.attribute("fmod", 0) else np.remainder, *_same_dtype(op.nodes))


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
    op.ignore("saturate", "round_mode")  # they are for 8-bit floats
    dtype = op[1].dtype if op.has(1) else dtype_of(op.attribute("to"))
    x = cast(op[0], I32) if dtype == I4 and op[0].dtype in FLOATS else op[0]  # ONNX wraps these
    return cast(x, dtype, lazily=(product(x.shape).constant or 0) > 4096)


@operator("ReduceMean", "ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin")
def reduction(op: Operation) -> Node:
    x, kind = op[0], op.proto.op_type.removeprefix("Reduce").lower()
    axes, keepdims = op.axes(1) or None, bool(op.attribute("keepdims", 1))
    if op.attribute("noop_with_empty_axes", 0) and axes is None:
        return x
    if kind in ("max", "min"):
        return reductions.extreme(kind, x, axes, keepdims=keepdims, empty=1)
    if kind == "prod":
        return reductions.multiplied(x, axes, keepdims=keepdims)
    function = reductions.mean if kind == "mean" else reductions.total
    return cast(function(x, axes, keepdims=keepdims), x.dtype)


def _accumulator(op: Operation, transposed: tuple[bool, bool] = (False, False)) -> Node:
    """Returns the matmul of the first two inputs, in the accumulator's dtype."""
    if integer := quantized.integer_matmul(op, transposed):
        return integer
    pairs = zip(_same_dtype([op[0], op[1]]), transposed, strict=True)
    a, b = (
        views.swap_axes(node, -2, -1) if flag and node.shape[1:] else node for node, flag in pairs
    )
    if a.dtype in FLOATS:
        return quantization.matmul(a, b, 0, 0)
    left, right = "...mk" if a.shape[1:] else "k", "...kn" if b.shape[1:] else "k"
    output = "..." + "m" * bool(a.shape[1:]) + "n" * bool(b.shape[1:])
    return contractions.einsum(f"{left},{right}->{output}", [a, b])


@operator("MatMul")
def matmul(op: Operation) -> Node:
    return cast(_accumulator(op), op[0].dtype)


@operator("Gemm")
def gemm(op: Operation) -> Node:
    if len(op[1].shape) != 2:
        raise InvalidValue("B must be a matrix")

    def scaled(x: Node, coefficient: float) -> Node:
        return x if coefficient == 1 else call(np.multiply, x, coefficient)

    result = _accumulator(op, (op.attribute("transA", 0), op.attribute("transB", 0)))
    result, beta = scaled(result, op.attribute("alpha", 1)), op.attribute("beta", 1)
    if op.has(2) and beta:
        bias = conform.broadcastable(op[2], result.shape)
        result = call(np.add, result, scaled(cast(bias, result.dtype), beta))
    return cast(result, op[0].dtype)


@operator("Einsum")
def einsum(op: Operation) -> Node:
    operands = _same_dtype([op[number] for number in range(len(op.values))])
    return cast(contractions.einsum(op.attribute("equation"), operands), op[0].dtype)


def _axes_from(op: Operation, default: int) -> list[int]:
    rank = len(op[0].shape)
    return list(range(views.axis_number(op.attribute("axis", default), rank), rank))


@operator("Softmax")
def softmax(op: Operation) -> Node:
    """Normalizes along `axis`, or before opset 13 along all axes from `axis` on."""
    axes: Any = op.attribute("axis", -1) if op.opset >= 13 else _axes_from(op, 1)
    return layers.softmax(op[0], axes)


@operator("LayerNormalization", "RMSNormalization")
def normalization(op: Operation) -> tuple[Node, ...]:
    centred, stash = op.proto.op_type[0] == "L", dtype_of(op.attribute("stash_type", 1))
    eps = op.attribute("epsilon", 1e-5)
    result, mean, scale = layers.normalized(op[0], _axes_from(op, -1), eps, centred)
    result = apply("mul", result, cast(op[1], result.dtype))
    if op.has(2):
        result = apply("add", result, cast(op[2], result.dtype))
    result = conform.broadcastable(result, op[0].shape)
    return cast(result, op[1].dtype), cast(mean, stash), cast(scale, stash)
