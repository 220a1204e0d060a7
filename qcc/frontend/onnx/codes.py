"""Keeps the integer codes behind each dequantized tensor, so that operators can work on those.

A QDQ model spells an integer operator as dequantize, the float operator, and quantize. Such a group
is one operator: it is held to a step of its result's codes, not to the order of its float steps.
"""

from dataclasses import dataclass, replace

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import quantization
from qcc.frontend.builders.arithmetic import Operand, apply, cast, strong
from qcc.frontend.graph import Node
from qcc.frontend.onnx.model import Model
from qcc.frontend.onnx.operation import OPERATORS, Operation, key_of
from qcc.symbolic.dtypes import F32, I4, I8, I32, U8, Array, DType

_MOVERS = (
    "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Gather", "MaxPool",
    "Identity",
)  # fmt: skip
"""These only pick among the elements of their first input."""
NARROW = I4, I8, U8


@dataclass(frozen=True)
class Codes:
    """The scale and the zero point broadcast against the values."""

    values: Node
    scale: Node
    zero: Operand

    def dequantized(self, model: Model) -> Node:
        result = quantization.dequantize(self.values, self.scale, self.zero, None, None)
        model.codes[result] = self
        return result

    @property
    def is_uniform(self) -> bool:
        return not (self.scale.shape or strong(self.zero).shape)


def of(model: Model, value: object) -> Codes | None:
    return model.codes.get(value) if isinstance(value, Node) else None


def _numbers(model: Model, value: Operand) -> Array:
    """Returns NaN for what is no constant, which then equals nothing."""
    node = strong(value)
    return eager.compute(node).astype(float) if node in model.constants else np.array(np.nan)


def moved(op: Operation) -> Node | None:
    """Runs an operator that only picks elements on the codes, which are narrower."""
    given, key = of(op.model, next(iter(op.values), None)), key_of(op.proto)
    if key not in _MOVERS or not given or not given.is_uniform or op.wants(1):
        return None
    if given.values.dtype not in (I8, U8) or not _numbers(op.model, given.scale) > 0:
        return None
    made = OPERATORS[key](op.with_values({0: given.values}))
    return replace(given, values=made[0] if isinstance(made, tuple) else made).dequantized(op.model)


def scaled(model: Model, acc: Node, scale: Node, bias: Codes | None = None) -> Node:
    """Returns an integer product as floats. A bias at its own scale is added to the integers."""
    if bias is None:
        return Codes(acc, scale, 0).dequantized(model)
    own, wanted = (_numbers(model, s) for s in (bias.scale, scale))
    same = np.allclose(own, wanted, rtol=2**-22, atol=0) and not _numbers(model, bias.zero).any()
    if (
        same
        and bias.values.dtype == I32
        and abs(_numbers(model, bias.values)).max(initial=0) < 2**30
    ):
        return scaled(model, apply("add", acc, bias.values), scale)
    return apply("add", scaled(model, acc, scale), cast(bias.dequantized(model), F32))


def requantized(model: Model, x: Node, scale: Node, zero: Operand, dtype: DType) -> Node:
    """Quantizes the result of an operator on codes, by a multiplication."""
    given, scale = of(model, x), cast(scale, F32)
    if given and given.values.dtype == dtype and given.is_uniform:
        pairs = (given.scale, scale), (given.zero, zero)
        if all(np.array_equal(_numbers(model, a), _numbers(model, b)) for a, b in pairs):
            return given.values
    if given and given.values.dtype == I32 and given.zero == 0:
        quotient = apply(
            "mul", cast(given.values, F32), apply("div", cast(given.scale, F32), scale)
        )
    else:
        quotient = apply("mul", cast(x, F32), apply("div", cast(1, F32), scale))
    return quantization.to_codes(quotient, zero, dtype, finite=True)


def is_of_codes(model: Model, name: str) -> bool:
    """Whether a value is the result of an operator of a QDQ group."""
    node, given = model.producers.get(name), of(model, model.values.get(name))
    if node is None or (given and node.op_type == "DequantizeLinear"):
        return False
    if node.op_type in ("Relu", "Clip"):
        return is_of_codes(model, node.input[0])
    is_group = node.op_type in ("Add", "Conv", "Gemm")
    return bool(given) or (is_group and all(of(model, model.values[n]) for n in node.input[:2]))
