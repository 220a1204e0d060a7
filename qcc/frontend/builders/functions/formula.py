"""Lets a pointwise formula be written with Python's operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np

from qcc.frontend.builders import arithmetic, slicing
from qcc.frontend.graph import Node
from qcc.support.errors import InvalidType
from qcc.symbolic.dtypes import FLOATS, DType, working_dtype


def _bare(value: Any) -> Any:
    return value.node if isinstance(value, Term) else value


def _operator(ufunc: np.ufunc, order: int = 1) -> Callable[..., Term]:
    def method(*terms: Any) -> Term:
        return Term(arithmetic.call(ufunc, *map(_bare, terms[::order])))

    return method


@dataclass(frozen=True)
class Term:
    node: Node

    __add__ = __radd__ = _operator(np.add)
    __mul__ = __rmul__ = _operator(np.multiply)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, -1)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, -1)
    __mod__, __and__ = _operator(np.remainder), _operator(np.logical_and)
    __lt__, __gt__ = _operator(np.less), _operator(np.greater)
    __le__, __ge__ = _operator(np.less_equal), _operator(np.greater_equal)
    __neg__, __abs__ = _operator(np.negative), _operator(np.absolute)
    __or__, __invert__ = _operator(np.logical_or), _operator(np.logical_not)
    __floordiv__ = _operator(np.floor_divide)

    def __getitem__(self, key: Any) -> Term:
        return Term(slicing.index(self.node, key))

    def astype(self, dtype: DType) -> Term:
        return Term(arithmetic.cast(self.node, dtype))

    def apply(self, name: str, *others: Any) -> Term:
        rest = (arithmetic.cast(_bare(other), self.node.dtype) for other in others)
        return Term(arithmetic.apply(name, self.node, *rest))

    def clip(self, low: Any, high: Any) -> Term:
        return self.apply("maximum", low).apply("minimum", high)

    def choose(self, chosen: Any, otherwise: Any) -> Term:
        return Term(arithmetic.where(self.node, _bare(chosen), _bare(otherwise)))


def formula(function: Callable[..., Term]) -> Callable[..., Node]:
    """Makes a builder, which works in float32 at least and gives the dtype of its first operand."""

    @wraps(function)
    def build(x: Node, *parameters: Any) -> Node:
        if x.dtype not in FLOATS:
            raise InvalidType(f"{function.__name__} takes floats, got {x.dtype}")
        wide = Term(arithmetic.cast(x, working_dtype(x.dtype)))
        return arithmetic.cast(function(wide, *parameters).node, x.dtype)

    return build
