"""Run-time sizes, as a traced function sees them in `x.shape`."""

from __future__ import annotations

import operator
from typing import Any, NoReturn

from qcc.frontend.graph import at_user_line
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.expr import Expr, at_most


class Size:
    """It can go into shapes, through `+ - * //`. Its value is not known while tracing."""

    def __init__(self, expr: Expr):
        self.expr = expr

    def __repr__(self) -> str:
        return str(self.expr)

    def __hash__(self) -> int:
        self.unknown()  # or `size in {1, 2}` would quietly be false

    def __eq__(self, other: object) -> bool:
        return (isinstance(other, Size) and self.expr == other.expr) or self.unknown()

    def __add__(self, other: Any) -> Size | int:
        return shown(self.expr + as_expr(other)) if _is_size(other) else self.unknown()

    def __sub__(self, other: Any) -> Size | int:
        return shown(self.expr - as_expr(other)) if _is_size(other) else self.unknown()

    def __mul__(self, other: Any) -> Size | int:
        return shown(self.expr * as_expr(other)) if _is_size(other) else self.unknown()

    def __floordiv__(self, other: Any) -> Size | int:
        if not _is_size(other) or not at_most(0, self.expr) or at_most(as_expr(other), 0):
            self.unknown()
        return shown(self.expr // as_expr(other))

    __radd__, __rmul__ = __add__, __mul__

    @at_user_line()
    def unknown(self, *_: object, **__: object) -> NoReturn:
        raise InvalidType(
            f"the size {self} is only known at run time, so it can be used in shapes and nowhere "
            "else; give that axis a fixed size in its qcc.Spec"
        )

    __bool__ = __index__ = __int__ = __float__ = __array__ = __neg__ = unknown
    __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __pow__ = unknown
    __truediv__ = __rtruediv__ = __rsub__ = __rfloordiv__ = unknown


def _is_size(value: Any) -> bool:
    return isinstance(value, Size | int) or getattr(value, "dtype", None) == "int64"


def shown(size: Expr) -> Size | int:
    return Size(size) if size.constant is None else size.constant


def as_integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidType(f"{what} must be an integer, got {value!r}")
    try:
        number = operator.index(value)
    except InvalidType:
        raise
    except TypeError:
        raise InvalidType(f"{what} must be an integer, got {type(value).__name__}") from None
    return max(-(2**60), min(number, 2**60))


def as_expr(size: Any) -> Expr:
    return size.expr if isinstance(size, Size) else Expr.of(as_integer(size, "a size"))


def checked_shape(sizes: tuple[Expr, ...]) -> tuple[Expr, ...]:
    for size in sizes:
        if not at_most(0, size):
            raise InvalidValue(f"a size cannot be negative, got {size}")
    return sizes
