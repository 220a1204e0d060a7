"""Integers that are known only when a kernel runs: its block, its loops' steps, its sizes and
what it loads. Comparing them gives conditions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn, cast

import numpy as np

from qcc.frontend.builders.arithmetic import call
from qcc.frontend.builders.sizes import Symbolic, Weak, as_expr, as_integer
from qcc.frontend.graph import RECORDER, Node, at_user_line
from qcc.frontend.tile.trace import Scope, Trace
from qcc.frontend.trace import functions
from qcc.frontend.trace.disguise import Disguised, note_inspection
from qcc.frontend.trace.tensor import RunTimeNumber, Tensor
from qcc.support.errors import InvalidTile, InvalidType, InvalidValue
from qcc.symbolic import expr
from qcc.symbolic.dtypes import BOOL, I64
from qcc.symbolic.expr import ONE, ZERO, Expr, Var, at_most
from qcc.symbolic.solver import magnitude

MAX_AXES = 3
LOADED_LIMIT = 2**31
"""A loaded index is less than this."""
_LARGEST = 2**48
"""This limit is beyond any tensor's size, and low enough that addresses fit in 64 bits."""


def check(margin: Expr, message: str) -> None:
    """Fails the call if the margin is negative."""
    if not at_most(0, margin):
        Node("tile.check", (), BOOL, (), {"at": (margin,), "message": message}, location="UB")


def _divide(left: Expr, right: Expr, operation: Callable[[Expr, Expr], Expr]) -> Expr:
    if not at_most(0, left) or not at_most(0, right) or right == 0:
        raise InvalidValue(
            "an index can be divided only if it is surely not negative, and only by what is "
            "positive; use tile.maximum(index, 0)"
        )
    if is_from_data(right):
        check(right - 1, "an index is divided by a loaded index that is 0")
    return operation(left, right)


def _operators(operation: Callable[[Expr, Expr], Expr]) -> tuple[Callable[..., Any], ...]:
    def method(index: Index, other: Any) -> Any:
        return NotImplemented if isinstance(other, Tensor) else _apply(operation, index, other)

    return method, lambda index, other: _apply(operation, other, index)


def _comparison(margin: Callable[[Expr, Expr], Expr]) -> Callable[..., Any]:
    def method(index: Index, other: Any) -> Any:
        if isinstance(other, Tensor | str | None):
            return NotImplemented
        return _condition(_apply(margin, index, other))

    return method


def _condition(margin: Any) -> Any:
    return Condition(margin) if isinstance(margin, Index) else margin >= 0


class Index(Disguised, Symbolic, RunTimeNumber):
    """A run-time integer. It can be an offset, a loop's bound, or a number beside a tile."""

    def __init__(self, value: Expr, scopes: frozenset[Scope] = frozenset()):
        super().__init__(value)
        self.scopes = scopes
        """The scopes that the index depends on."""

    def _stands_for(self) -> type:
        return int

    def _text(self) -> str:
        def name(var: Var) -> str:
            if var.kind == "loop":
                return "step" if var.key else "block"
            return str(var.key) if var.kind == "size" else var.kind

        return self.expr.format(name)

    @property
    def operand(self) -> Weak:
        return Weak(positions((), checked(self, "an index", Trace.current("jit"))), self.expr)

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __floordiv__, __rfloordiv__ = _operators(lambda a, b: _divide(a, b, operator.floordiv))
    __mod__, __rmod__ = _operators(lambda a, b: _divide(a, b, operator.mod))

    __lt__, __le__ = _comparison(lambda a, b: b - a - 1), _comparison(lambda a, b: b - a)
    __gt__, __ge__ = _comparison(lambda a, b: a - b - 1), _comparison(lambda a, b: a - b)
    __eq__ = _comparison(lambda a, b: expr.minimum(a - b, b - a))
    __ne__ = _comparison(lambda a, b: expr.maximum(a - b, b - a) - 1)

    @at_user_line()
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy's integers leave their operators to this class, and tiles take it as a number."""
        for value in inputs:
            if isinstance(value, Tensor):
                return value.__array_ufunc__(ufunc, method, *inputs, **options)
        if ufunc not in _OPERATORS or method != "__call__" or options:
            self.unknown()
        return _OPERATORS[ufunc](*(shown(_expr(value), scopes_of(value)) for value in inputs))

    def __truediv__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, Tensor) else self.unknown()

    def __neg__(self) -> Any:
        return self * -1

    @at_user_line()
    def unknown(self, *_: object, **__: object) -> NoReturn:
        note_inspection()
        raise InvalidType(
            f"the index {self} is only known at run time, so it cannot be a shape, or a Python "
            "number or condition. It can be an offset, a bound of tile.range, a number beside a "
            "tile, or compared in tile.when"
        )

    __bool__ = __index__ = __int__ = __float__ = __array__ = __hash__ = unknown
    __pow__ = __rtruediv__ = unknown


_OPERATORS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul,
    np.floor_divide: operator.floordiv, np.remainder: operator.mod,
    np.less: operator.lt, np.less_equal: operator.le, np.equal: operator.eq,
    np.greater: operator.gt, np.greater_equal: operator.ge, np.not_equal: operator.ne,
}  # fmt: skip


class Condition(RunTimeNumber):
    """A comparison of indices, which holds where its margin is at least 0."""

    __array_ufunc__ = None

    def __init__(self, margin: Index):
        self.margin = margin

    def __repr__(self) -> str:
        return f"{self.margin} >= 0"

    @property
    def operand(self) -> Node:
        return call(np.less_equal, 0, self.margin.operand.node)

    def _combined(self, operation: Callable[[Expr, Expr], Expr], other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        return _condition(_apply(operation, self.margin, margin_of(other)))

    def __and__(self, other: Any) -> Any:
        return self._combined(expr.minimum, other)

    def __or__(self, other: Any) -> Any:
        return self._combined(expr.maximum, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Condition:
        return Condition(-1 - self.margin)

    @at_user_line()
    def __bool__(self) -> NoReturn:
        note_inspection()
        raise InvalidType(
            f"whether {self} is only known at run time; use `with tile.when(...)` in place of "
            "`if`, and & | ~ in place of `and`, `or` and `not`"
        )


@at_user_line()
def margin_of(condition: Any) -> Index | int:
    """Returns an index that is at least 0 if the condition holds."""
    if isinstance(condition, bool | np.bool):
        return 0 if condition else -1
    if not isinstance(condition, Condition):
        raise InvalidType(
            f"a condition is a comparison of indices, such as `i < n`, got {condition!r:.60}; "
            "tile.where chooses by a tile"
        )
    return condition.margin


def positions(shape: tuple[Expr, ...], start: Expr) -> Node:
    """Returns a tile that counts up from an index. With no axis, it is that index."""
    return Node("tile.arange", (), I64, shape, {"at": (start,)}, location="UB")


def is_from_data(value: Expr) -> bool:
    """Whether an index depends on a loaded one, or on a loop whose bounds do."""
    return any(
        var.kind == "loaded" or (var.extent is not None and is_from_data(var.extent))
        for var in value.variables
    )


def shown(value: Expr, scopes: frozenset[Scope] = frozenset()) -> Any:
    return Index(value, scopes) if value.constant is None else value.constant


def scopes_of(*values: Any) -> frozenset[Scope]:
    return frozenset[Scope]().union(*(v.scopes for v in values if isinstance(v, Index)))


@at_user_line()
def _apply(operation: Callable[[Expr, Expr], Expr], left: Any, right: Any) -> Any:
    """What is computed inside a `when` belongs to it, since it may not be computed at all."""
    trace = RECORDER.get()
    branches = [s for s in trace.scopes if s.is_conditional] if isinstance(trace, Trace) else []
    return shown(operation(_expr(left), _expr(right)), scopes_of(left, right).union(branches))


def _expr(value: Any, what: str = "an index") -> Expr:
    try:
        return as_expr(value)
    except InvalidType:
        raise InvalidType(f"{what} must be an integer, got {value!r:.60}") from None


def checked(value: Any, what: str, trace: Trace) -> Expr:
    if not scopes_of(value) <= set(trace.scopes):
        raise InvalidTile(
            f"{what} uses an index from a tile.when or a tile.range loop that has ended"
        )
    result = _expr(value, what)
    if any(abs(coefficient) > _LARGEST for coefficient in result.terms.values()):
        raise InvalidValue(f"{what} must be within ±2^48, got {value}")
    if is_from_data(result) and magnitude(result).evaluate(_largest_loaded) >= 2**63:
        raise InvalidValue(f"{what}, {value}, could overflow: a loaded index may be up to 2^31")
    return result


def _largest_loaded(var: Var) -> int:
    return LOADED_LIMIT if is_from_data(Expr.of(var)) else 1


def _grid_axis(axis: Any) -> int:
    if not 0 <= as_integer(axis, "a grid's axis") < MAX_AXES:
        raise InvalidValue(f"a grid's axis is 0, 1 or 2, got {axis}")
    return int(axis)


@at_user_line()
def block_idx(axis: Any = 0) -> Any:
    """Returns this block's number along an axis of the grid, from 0."""
    trace = Trace.current("block_idx")
    return Index((*trace.block, ZERO, ZERO)[_grid_axis(axis)], frozenset(trace.scopes[:1]))


@at_user_line()
def block_num(axis: Any = 0) -> Any:
    """Returns the number of blocks along an axis of the grid."""
    return shown((*Trace.current("block_num").grid, ONE, ONE)[_grid_axis(axis)])


@at_user_line()
def ceildiv(value: Any, step: Any) -> Any:
    """Returns the quotient, rounded up."""
    if isinstance(value, Symbolic) or isinstance(step, Symbolic):
        return maximum(cast(Any, value) + step - 1, 0) // step
    if _expr(step, "step").at({}) <= 0:
        raise InvalidValue(f"ceildiv: the step must be positive, got {step}")
    return -(-_expr(value, "value").at({}) // int(step))


def minimum(a: Any, b: Any) -> Any:
    """Returns the smaller of two indices, or the pointwise minimum of tiles."""
    return _apply(expr.minimum, a, b) if _are_indices(a, b) else functions.minimum(a, b)


def maximum(a: Any, b: Any) -> Any:
    """Returns the larger of two indices, or the pointwise maximum of tiles."""
    return _apply(expr.maximum, a, b) if _are_indices(a, b) else functions.maximum(a, b)


def _are_indices(*values: Any) -> bool:
    return all(isinstance(value, Symbolic | int) for value in values)
