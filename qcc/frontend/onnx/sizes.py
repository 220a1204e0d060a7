"""Computes on shapes while importing, so that a run-time size stays an expression.

An operator whose inputs are all sizes or constants gives `Sizes` again, if it can: integers
exactly, and floats as fractions, for as long as the model's float arithmetic is exact too.
Anything else takes the sizes as values, through `dim`.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from qcc.frontend import eager
from qcc.frontend.builders.ratios import Ratio
from qcc.frontend.builders.scaled_sizes import SMALLEST_SCALE, scaled
from qcc.frontend.graph import Node, constant, solver
from qcc.frontend.onnx.inputs import MOST_ELEMENTS
from qcc.frontend.onnx.model import dtype_of
from qcc.frontend.onnx.operation import OPERATORS, Operation
from qcc.frontend.onnx.values import Sizes, Value, as_node, settled
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import BOOL, F32, F64, I32, I64, Array, DType
from qcc.symbolic.expr import ZERO, Expr, product

_MOVING = (
    "Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Identity", "Split", "Concat", "Flatten",
    "Transpose", "Expand",
)  # fmt: skip
_LONGEST = 2**16
"""A constant with more elements than this is data, and no list of sizes."""
_LARGEST_EXPONENT = 16
_FLOATS = F32, F64
_MODULAR = "Add", "Sub", "Mul", "Neg", "Sum", "Where"
"""These give the same bits whether or not their operands have wrapped."""


def _less(a: Expr, b: Expr) -> Expr:
    return solver().less(a, b)


def _nonzero(a: Expr) -> Expr:
    return _less(a, ZERO) + _less(ZERO, a)


def _remainder(a: Expr, b: Expr, fmod: int = 0) -> Expr:
    return a - b * (solver().truncate_divide if fmod else solver().floor_divide)(a, b)


_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": Expr.__neg__,
    "Div": lambda a, b: solver().truncate_divide(a, b),
    "Abs": lambda a: solver().absolute(a),
    "Sign": lambda a: solver().sign(a),
    "Min": lambda *sizes: reduce(solver().minimum, sizes),
    "Max": lambda *sizes: reduce(solver().maximum, sizes),
    "Sum": lambda *sizes: reduce(operator.add, sizes),
    "Relu": lambda a: solver().maximum(a, ZERO),
    "Where": lambda chosen, a, b: b + chosen * (a - b),
}  # fmt: skip
_LOGIC: dict[str, Callable[..., Expr]] = {
    "Less": _less, "Greater": lambda a, b: _less(b, a), "Equal": lambda a, b: 1 - _nonzero(a - b),
    "LessOrEqual": lambda a, b: 1 - _less(b, a), "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "Not": lambda a: 1 - a, "And": lambda a, b: solver().minimum(a, b),
    "Or": lambda a, b: solver().maximum(a, b), "Xor": lambda a, b: _nonzero(a - b),
}  # fmt: skip
"""A boolean is 0 or 1."""
_REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMin": "Min", "ReduceMax": "Max"}


def fold(op: Operation) -> Any:
    """Returns an operator's results as sizes, or None if it must take its inputs as values."""
    if any(isinstance(v, Node) and v not in op.model.constants for v in op.values):
        return None
    kind = op.proto.op_type
    if kind in _MOVING:
        return _moved(op)
    if kind in ("Cast", "CastLike"):
        return _cast(op) if isinstance(op.values[0], Sizes) else None
    if kind in _REDUCTIONS:
        return _reduced(op, _ARITHMETIC[_REDUCTIONS[kind]])
    if kind == "Mul" and (made := _scaled_and_floored(op)):
        return made
    given = [value for value in op.values if value is not None]
    operands = [_items(value) for value in given]
    dtypes = {value.dtype for value in given[kind == "Where" :]}
    if len(dtypes) != 1 or any(items is None for items in operands):
        return None
    if (dtype := dtypes.pop()) in _FLOATS:
        return _on_floats(op, operands, dtype)
    if (function := _on_integers(op, operands)) is None:
        return None
    if kind not in _MODULAR:
        operands = [v.unwrapped() if isinstance(v, Sizes) else _items(v) for v in given]
    return settled(_each(function, *operands), BOOL if kind in _LOGIC else dtype)


def _scaled_and_floored(op: Operation) -> Sizes | None:
    """Folds a product such as `n * 0.1`, which is no exact fraction, if only its floor is used."""
    sizes, factors = op.values if isinstance(op.values[0], Sizes) else op.values[::-1]
    if not (isinstance(sizes, Sizes) and isinstance(factors, Node) and sizes.dtype in _FLOATS):
        return None
    if _items(factors) is not None or factors.memory.elements.at({}) > MOST_ELEMENTS:
        return None
    scales, users = eager.compute(factors), op.model.users[op.proto.output[0]]
    are_lengths = all(r.bottom == 1 and solver().proves(r.top) for r in sizes.items.flat)
    if not (are_lengths and all(map(_takes_floor, users)) and np.all(scales >= SMALLEST_SCALE)):
        return None

    def floor(length: Ratio, scale: float) -> Ratio:
        return Ratio(scaled(length.top, float(scale), sizes.dtype), assumed=length.assumed)

    return _floats(op, _each(floor, sizes.items, scales), sizes.dtype)


def _takes_floor(node: onnx.NodeProto) -> bool:
    integers = onnx.TensorProto.INT32, onnx.TensorProto.INT64
    to_integer = any(item.name == "to" and item.i in integers for item in node.attribute)
    return node.op_type == "Floor" or (node.op_type == "Cast" and to_integer)


def _on_integers(op: Operation, operands: list[Any]) -> Callable[..., Expr] | None:
    kind = op.proto.op_type
    if kind == "Mod":
        return partial(_remainder, fmod=op.attribute("fmod", 0))
    if kind == "Clip" and op.opset >= 11:
        return _clipping(op, solver().maximum, solver().minimum)
    if kind == "Pow" and all(e.constant in range(_LARGEST_EXPONENT + 1) for e in operands[1].flat):
        return lambda base, exponent: product([base] * exponent.constant)
    return _ARITHMETIC.get(kind) or _LOGIC.get(kind)


def _clipping(op: Operation, *limiters: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function of a value, and of the bounds that the node has."""
    present = [limit for number, limit in enumerate(limiters, 1) if op.has(number)]

    def clip(value: Any, *bounds: Any) -> Any:
        for limit, bound in zip(present, bounds, strict=True):
            value = None if value is None else limit(value, bound)
        return value

    return clip


def _each(function: Callable[..., Any], *operands: Any) -> Array:
    return np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), object)


def _items(value: Value) -> Array | None:
    """Returns the elements of sizes or of a constant, each an `Expr`, or for floats a `Ratio`."""
    if isinstance(value, Sizes):
        return value.items
    value = as_node(value)
    if value.dtype not in (BOOL, I32, I64, *_FLOATS) or value.memory.elements.at({}) > _LONGEST:
        return None
    array = eager.compute(value)
    if value.dtype not in _FLOATS:
        return _each(Expr.of, array)
    ratios = _each(Ratio.of, array)
    return None if any(item is None for item in ratios.flat) else ratios


def ratio(op: Operation, number: int) -> Ratio:
    """Returns a float input of one element, which must be a constant or come from sizes."""
    value = op.values[number]
    known = value is not None and (isinstance(value, Sizes) or value in op.model.constants)
    if value is None or not known or (items := _items(value)) is None:
        name = op.proto.input[number]
        raise InvalidValue(
            f"{name!r} must be a short binary fraction, or be made of sizes and those"
        )
    return items.item()


def _moved(op: Operation) -> Any:
    """Runs the operator on the sizes' positions in a list, in place of the sizes."""
    count = len(op.values) if op.proto.op_type == "Concat" else 1
    data = [value for value in op.values[:count] if value is not None]
    parts = [items for items in map(_items, data) if items is not None]
    if len(parts) < count or len({value.dtype for value in data}) > 1:
        return None
    if any(isinstance(value, Sizes) for value in op.values[count:]):
        return None
    on_positions, pool = Operation(op.model, op.proto, op.opset), list[Any]()
    for number, items in enumerate(parts):
        on_positions.values[number] = constant(
            len(pool) + np.arange(items.size).reshape(items.shape)
        )
        pool += items.flat
    moved, dtype = _results(on_positions), data[0].dtype
    if any(node.memory.elements.at({}) > _LONGEST for node in moved):
        return None
    on_positions.check_attributes()
    op.ignore(*(attribute.name for attribute in op.proto.attribute))
    picked = [np.asarray(np.array(pool, object)[eager.compute(node)], object) for node in moved]
    if dtype in _FLOATS:
        return tuple(
            Sizes(items, dtype, node) for items, node in zip(picked, _results(op), strict=True)
        )
    return tuple(settled(items, dtype) for items in picked)


def _results(op: Operation) -> tuple[Node, ...]:
    made = OPERATORS[op.proto.op_type](op)
    return made if isinstance(made, tuple) else (made,)


def _reduced(op: Operation, combine: Callable[..., Expr]) -> Value | None:
    sizes = op.values[0]
    if not isinstance(sizes, Sizes) or sizes.dtype not in (I32, I64):
        return None
    axes, keepdims = op.axes(1) or None, bool(op.attribute("keepdims", 1))
    if op.attribute("noop_with_empty_axes", 0) and axes is None:
        return sizes
    items = sizes.unwrapped()
    for axis in range(items.ndim) if axes is None else axes:
        items = np.frompyfunc(combine, 2, 1).reduce(items, axis, keepdims=True)
    return settled(items if keepdims else items.squeeze(tuple(axes) if axes else None), sizes.dtype)


def _cast(op: Operation) -> Value | None:
    sizes, like = op.values[0], op.values[1] if op.has(1) else None
    assert isinstance(sizes, Sizes)
    op.ignore("saturate", "round_mode")
    dtype = like.dtype if like else dtype_of(op.attribute("to"))
    if sizes.dtype in _FLOATS:
        if dtype in _FLOATS and all(ratio.exact for ratio in sizes.items.flat):
            return _floats(op, sizes.items, dtype)
        return settled(_each(Ratio.truncated, sizes.items), dtype) if dtype in (I32, I64) else None
    if dtype in _FLOATS:
        return _floats(op, _each(Ratio, sizes.unwrapped()), dtype)
    if dtype == BOOL:
        return settled(_each(_nonzero, sizes.unwrapped()), BOOL)
    return settled(sizes.unwrapped(), dtype) if dtype in (I32, I64) else None


_ON_RATIOS: dict[str, Callable[..., Ratio | None]] = {
    "Add": Ratio.plus, "Sub": Ratio.minus, "Mul": Ratio.times, "Div": Ratio.over,
    "Neg": Ratio.negated, "Abs": Ratio.absolute, "Floor": Ratio.floor, "Ceil": Ratio.ceil,
    "Round": Ratio.nearest, "Relu": lambda a: a.maximum(Ratio(ZERO)),
    "Min": lambda *ratios: reduce(lambda a, b: a and a.minimum(b), ratios),
    "Max": lambda *ratios: reduce(lambda a, b: a and a.maximum(b), ratios),
}  # fmt: skip


def _on_floats(op: Operation, operands: list[Any], dtype: DType) -> Sizes | None:
    kind = op.proto.op_type
    clip = (
        _clipping(op, Ratio.maximum, Ratio.minimum) if kind == "Clip" and op.opset >= 11 else None
    )
    if not (function := clip or _ON_RATIOS.get(kind)):
        return None
    ratios = _each(function, *operands)
    return None if any(ratio is None for ratio in ratios.flat) else _floats(op, ratios, dtype)


def _floats(op: Operation, ratios: Array, dtype: DType) -> Sizes:
    return Sizes(_each(lambda ratio: ratio.stored_in(dtype), ratios), dtype, *_results(op))
