"""Integers that are known only when a kernel runs: its block, its loops' steps and its sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn, cast

from qcc.frontend.builders.sizes import Symbolic, as_expr
from qcc.frontend.graph import at_user_line, loop_variable
from qcc.frontend.trace import functions
from qcc.frontend.trace.disguise import Disguised, note_inspection
from qcc.support.errors import InvalidTile, InvalidType, InvalidValue
from qcc.symbolic import expr
from qcc.symbolic.expr import Expr, at_most
from qcc.tile.trace import Scope, Trace

_LARGEST = 2**48
"""This limit is beyond any tensor's size, and low enough that addresses fit in 64 bits."""


def _divide(left: Expr, right: Expr, operation: Callable[[Expr, Expr], Expr]) -> Expr:
    if not at_most(0, left) or not at_most(0, right) or right == 0:
        raise InvalidValue(
            "an index can be divided only if it is surely not negative, and only by what is "
            "positive; use tile.maximum(index, 0)"
        )
    return operation(left, right)


def _operators(operation: Callable[[Expr, Expr], Expr]) -> tuple[Callable[..., Any], ...]:
    return lambda a, b: _apply(operation, a, b), lambda a, b: _apply(operation, b, a)


class Index(Disguised, Symbolic):
    """A run-time integer. It supports `+ - * // %`, and can be an offset or a loop's bound."""

    def __init__(self, value: Expr, scopes: frozenset[Scope] = frozenset()):
        super().__init__(value)
        self.scopes = scopes
        """The loops that the index depends on."""

    def _stands_for(self) -> type:
        return int

    def _text(self) -> str:
        names = ("block", "step")
        return self.expr.format(lambda v: names[v.key != 0] if v.kind == "loop" else str(v.key))

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __floordiv__, __rfloordiv__ = _operators(lambda a, b: _divide(a, b, operator.floordiv))
    __mod__, __rmod__ = _operators(lambda a, b: _divide(a, b, operator.mod))

    __array_ufunc__ = None  # so that NumPy's integers leave their operators to this class

    def __eq__(self, other: object) -> bool:
        return (isinstance(other, Symbolic) and self.expr == other.expr) or self.unknown()

    def __neg__(self) -> Any:
        return self * -1

    @at_user_line()
    def unknown(self, *_: object, **__: object) -> NoReturn:
        note_inspection()
        raise InvalidType(
            f"the index {self} is only known at run time, so it can be an offset or a bound of "
            "tile.range, and nothing else: not a shape, a condition or a tile's value"
        )

    __bool__ = __index__ = __int__ = __float__ = __array__ = __hash__ = unknown
    __lt__ = __le__ = __gt__ = __ge__ = __pow__ = __truediv__ = __rtruediv__ = unknown


def shown(value: Expr, scopes: frozenset[Scope] = frozenset()) -> Any:
    return Index(value, scopes) if value.constant is None else value.constant


def scopes_of(*values: Any) -> frozenset[Scope]:
    return frozenset[Scope]().union(*(v.scopes for v in values if isinstance(v, Index)))


@at_user_line()
def _apply(operation: Callable[[Expr, Expr], Expr], left: Any, right: Any) -> Any:
    return shown(operation(_expr(left), _expr(right)), scopes_of(left, right))


def _expr(value: Any, what: str = "an index") -> Expr:
    try:
        return as_expr(value)
    except InvalidType:
        raise InvalidType(f"{what} must be an integer, got {value!r:.60}") from None


def checked(value: Any, what: str, trace: Trace) -> Expr:
    if not scopes_of(value) <= set(trace.scopes):
        raise InvalidTile(f"{what} uses the variable of a tile.range loop that has ended")
    result = _expr(value, what)
    if any(abs(coefficient) > _LARGEST for coefficient in result.terms.values()):
        raise InvalidValue(f"{what} must be within ±2^48, got {value}")
    return result


@at_user_line()
def block_idx() -> Any:
    """Returns this block's number, from 0."""
    kernel = Trace.current("block_idx").scopes[0]
    return Index(Expr.of(loop_variable(0, kernel.count)), frozenset([kernel]))


@at_user_line()
def block_num() -> Any:
    """Returns the number of blocks."""
    return shown(Trace.current("block_num").scopes[0].count)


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
