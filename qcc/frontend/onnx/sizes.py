"""Arithmetic on shapes that have run-time sizes, which is done while importing."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.graph import Node, constant
from qcc.frontend.onnx.model import dtype_of
from qcc.frontend.onnx.operation import OPERATORS, Narrow, Operation, Value, as_node
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import I32, I64, Array
from qcc.symbolic.expr import Expr, at_most, maximum, minimum

__all__ = ["as_node", "fold", "settled"]

_MOVING = ("Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Identity", "Split", "Concat")


def _is_decided(a: Expr, b: Expr) -> bool:
    return a == b or at_most(a + 1, b) or at_most(b + 1, a)


def _quotient(a: Expr, b: Expr) -> Expr:
    if not at_most(0, a) or at_most(b, 0) or not at_most(0, b):
        raise InvalidValue(f"cannot divide the size {a} by {b}")
    return a // b


_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _quotient,
    "Neg": lambda a: -a, "Min": minimum, "Max": maximum, "Equal": lambda a, b: Expr.of(a == b),
    "Where": lambda c, a, b: b if c == 0 else a,
}  # fmt: skip


def settled(sizes: Any, narrow: bool = False) -> Value:
    """A constant, if no run-time size is left."""
    array = np.asarray(sizes, object)
    numbers = [size.constant for size in array.flat]
    if None in numbers:
        return array.view(Narrow) if narrow else array
    return constant(np.array(numbers, I64).astype(I32 if narrow else I64).reshape(array.shape))


def _exprs(op: Operation, number: int) -> Array:
    return np.asarray(np.frompyfunc(Expr.of, 1, 1)(op.known(number)), object)


def fold(op: Operation) -> Any:
    """None if the operator must take the sizes as numbers, or takes them as they are."""
    kind = op.proto.op_type
    data = range(len(op.values) if kind == "Concat" else 1)
    if any(isinstance(v, Node) and v not in op.model.constants for v in op.values):
        return None
    if kind == "Cast" and dtype_of(op.attribute("to")) in (I32, I64):
        op.ignore("saturate")
        return settled(op.values[0], dtype_of(op.attribute("to")) == I32)
    typed = [op.values[number] for number in data] if kind in _MOVING else op.values
    narrow = any(isinstance(value, Narrow) for value in typed)
    if kind in _ARITHMETIC and (len(op.values) == 2 or kind in ("Neg", "Where")):
        operands = [_exprs(op, number) for number in range(len(op.values))]
        if kind == "Equal" and not all(
            map(_is_decided, *(o.flat for o in np.broadcast_arrays(*operands)))
        ):
            return None
        result = settled(np.frompyfunc(_ARITHMETIC[kind], len(operands), 1)(*operands), narrow)
        return constant(eager.compute(as_node(result)) != 0) if kind == "Equal" else result
    if kind not in _MOVING or not any(isinstance(op.values[n], np.ndarray) for n in data):
        return None
    # The operator moves the sizes' positions in a list, in place of the sizes.
    pool: list[Expr] = []
    for number in data:
        sizes = _exprs(op, number)
        op.values[number] = constant(len(pool) + np.arange(sizes.size).reshape(sizes.shape))
        pool += sizes.flat
    moved = OPERATORS[kind](op)
    results = moved if isinstance(moved, tuple) else (moved,)
    return tuple(
        settled(np.array(pool, object)[eager.compute(result)], narrow) for result in results
    )
