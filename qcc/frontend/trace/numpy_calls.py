"""Takes calls of NumPy's functions to their builders, whose parameters have NumPy's names."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from qcc.frontend.builders import (
    accumulation,
    arithmetic,
    arranging,
    contractions,
    correlation,
    diagonals,
    gradient,
    indexing,
    linalg,
    median,
    ordering,
    reductions,
    searching,
    segments,
    selection,
    statistics,
    views,
)
from qcc.frontend.builders.functions import elementary, nonfinite
from qcc.frontend.graph import Node, constant
from qcc.frontend.trace.scalars import Scalar
from qcc.support.errors import InvalidType

T = TypeVar("T")


def _node(value: Any) -> Node:
    if isinstance(value, Scalar):
        return arithmetic.strong(value.operand)
    return value if isinstance(value, Node) else constant(value)


def _nodes(values: Any) -> list[Node]:
    if not isinstance(values, tuple | list):
        raise InvalidType("the tensors to join must be in a list or a tuple")
    return list(map(_node, values))


def _operands(value: Any) -> Any:
    """Converts nested values, but leaves Python's numbers to take the dtype that they meet."""
    if (isinstance(value, np.ndarray) and value.ndim) or isinstance(value, tuple | list):
        return list(map(_operands, value))
    return _number(value)


def _number(value: Any) -> Any:
    return value if value is None or type(value) in (int, float) else _node(value)


def _optional(value: Any) -> Node | None:
    return None if value is None else _node(value)


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("a", "A", "b", "m", "x", "ar", "arr", "ary", "array", "indices"), _node),
    **dict.fromkeys(("prepend", "append", "v", "f", "xp", "fp", "x1", "x2"), _node),
    **dict.fromkeys(("arrays", "tup"), _nodes),
    **dict.fromkeys(("weights", "sorter", "left", "right"), _optional),
    **dict.fromkeys(("nan", "posinf", "neginf"), _number),
    "spacings": lambda values: tuple(map(_number, values)),
    "constant_values": _operands,
}
"""The parameters that hold tensors."""

BUILDERS: dict[Any, Callable[..., Node | list[Node] | tuple[Node, ...]]] = {
    np.argmax: partial(statistics.position_of, "max"),
    np.argmin: partial(statistics.position_of, "min"),
    np.any: partial(statistics.truth, "max"),
    np.all: partial(statistics.truth, "min"),
    np.prod: reductions.prod,
    np.var: statistics.var,
    np.std: statistics.std,
    np.linalg.norm: statistics.norm,
    np.median: median.median,
    np.bincount: accumulation.bincount,
    np.cumsum: partial(ordering.scan, "sum"),
    np.cumprod: partial(ordering.scan, "prod"),
    np.sort: ordering.sort,
    np.argsort: ordering.argsort,
    np.searchsorted: searching.searchsorted,
    np.interp: searching.interp,
    np.gradient: gradient.gradient,
    np.convolve: correlation.convolve,
    np.correlate: correlation.correlate,
    np.nan_to_num: nonfinite.nan_to_num,
    np.diag: diagonals.diag,
    np.diagonal: diagonals.diagonal,
    np.trace: diagonals.trace,
    np.cross: linalg.cross,
    np.linalg.diagonal: lambda x, offset=0: diagonals.diagonal(x, offset, -2, -1),
    np.linalg.trace: lambda x, offset=0, dtype=None: diagonals.trace(x, offset, -2, -1, dtype),
    np.linalg.cross: lambda x1, x2, axis=-1: linalg.cross(x1, x2, axis=axis),
    np.linalg.solve: linalg.solve,
    np.linalg.inv: linalg.inv,
    np.linalg.det: linalg.det,
    np.dot: contractions.dot,
    np.vdot: contractions.vdot,
    np.outer: contractions.outer,
    np.tensordot: contractions.tensordot,
    np.stack: arranging.stack,
    np.hstack: arranging.hstack,
    np.vstack: arranging.vstack,
    np.split: arranging.split,
    np.pad: arranging.pad,
    np.tile: arranging.tile,
    np.repeat: arranging.repeat,
    np.roll: arranging.roll,
    np.diff: arranging.diff,
    np.tril: partial(arranging.triangle, np.less_equal),
    np.triu: partial(arranging.triangle, np.greater_equal),
    np.nonzero: selection.nonzero,
    np.flatnonzero: selection.flatnonzero,
    np.argwhere: selection.argwhere,
    np.count_nonzero: selection.count_nonzero,
    np.unique: selection.unique,
    np.take_along_axis: indexing.take_along_axis,
}
_FORMULAS: dict[np.ufunc, Callable[..., Node]] = {
    np.arcsin: elementary.arcsin, np.arccos: elementary.arccos, np.arctan: elementary.arctan,
    np.sinh: elementary.sinh, np.cosh: elementary.cosh, np.arcsinh: elementary.arcsinh,
    np.arccosh: elementary.arccosh, np.arctanh: elementary.arctanh, np.cbrt: elementary.cbrt,
    np.hypot: elementary.hypot,
}  # fmt: skip
METHODS: dict[str, Callable[..., Any]] = {
    "reshape": lambda x, shape: x.reshape(shape),
    "ravel": lambda x: x.ravel(),
    "astype": lambda x, dtype, copy=True: x.astype(dtype, copy=copy),
    "flip": lambda x, axis=None: x._view(views.flip(x.node, axis)) if x.ndim else x[()],
    **dict.fromkeys(("round", "around"), lambda x, decimals=0: x.round(decimals)),
}
VIEWS: dict[str, Callable[..., Node]] = {
    "transpose": views.transpose,
    "matrix_transpose": lambda x: views.swap_axes(x, -2, -1),
    "swapaxes": views.swap_axes,
    "moveaxis": views.move_axis,
    "broadcast_to": views.broadcast_to,
    "expand_dims": views.expand_dims,
    "squeeze": views.squeeze,
}
IN_C_ORDER = ("take", "repeat", "dot", "tensordot", "outer", "argmax", "argmin", "argsort")
"""The functions whose results are in C order, whatever their operands' order is."""
NEVER_SCALAR = (
    "where", "zeros_like", "ones_like", "full_like", "tensordot", "roll", "pad", "tile",
    "empty_like", "broadcast_to", "expand_dims",
)  # fmt: skip
"""The functions that give an array even of rank 0."""


def name_of(function: Any) -> str:
    return f"{getattr(function, '__module__', None) or 'numpy'}.{function.__name__}"


def call_ufunc(ufunc: np.ufunc, *operands: arithmetic.Operand) -> Node:
    if ufunc in _FORMULAS:
        return _FORMULAS[ufunc](*arithmetic.promote(ufunc, operands))
    return arithmetic.call(ufunc, *operands)


def reduceat(ufunc: np.ufunc, args: Any, kwargs: Any) -> Node:
    name = f"numpy.{ufunc.__name__}.reduceat"
    # NumPy passes on the operands by position, and again by name if the caller named them.
    options = {key: value for key, value in kwargs.items() if key not in ("array", "indices")}
    return _converted_call(partial(segments.reduceat, ufunc), name, args, options)


def build(function: Any, args: Any, kwargs: Any) -> Node | list[Node] | tuple[Node, ...]:
    """Builds a call, in whose arguments nodes stand for the tensors."""
    return _converted_call(BUILDERS[function], name_of(function), args, kwargs)


def _converted_call(builder: Callable[..., T], name: str, args: Any, kwargs: Any) -> T:
    try:
        bound = inspect.signature(builder).bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidType(f"{name} on a traced tensor: {error}") from None
    given = bound.arguments
    given.update({key: _CONVERSIONS[key](given[key]) for key in given if key in _CONVERSIONS})
    return builder(*bound.args, **bound.kwargs)
