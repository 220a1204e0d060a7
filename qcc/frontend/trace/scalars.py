"""Run-time sizes as a traced function sees them, and the other numbers that it makes from them.

Each behaves as the Python number would. A `Size` is exact integer arithmetic, so it can go into
shapes and slices. Anything else, such as `1 / n` or `n > 3`, is a `Scalar`: only a value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import numpy as np

from qcc.frontend.builders import arithmetic
from qcc.frontend.builders.arithmetic import Operand
from qcc.frontend.builders.sizes import Symbolic, Weak, as_expr, dim
from qcc.frontend.graph import Node, at_user_line, constant, solver
from qcc.runtime.signature import checked_size_name
from qcc.support.errors import InvalidType
from qcc.symbolic import expr
from qcc.symbolic.dtypes import BOOL, F64, I64
from qcc.symbolic.expr import ONE, Expr, product

_LARGEST_EXPONENT = 16


def _require_divisor(divisor: Expr) -> None:
    """Python refuses to divide by 0, even where the divisor would cancel."""
    solver().require_nonzero(divisor, f"the divisor {divisor} cannot be 0")


def _quotient(a: Expr, b: Expr) -> Expr:
    _require_divisor(b)
    return solver().floor_divide(a, b)


_INTEGER_FUNCTIONS: dict[np.ufunc, Callable[..., Expr]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: Expr.__neg__,
    np.positive: lambda a: a,
    np.floor_divide: _quotient,
    np.remainder: lambda a, b: a - b * _quotient(a, b),
    np.absolute: lambda a: solver().absolute(a),
    np.sign: lambda a: solver().sign(a),
    np.minimum: lambda a, b: solver().minimum(a, b),
    np.maximum: lambda a, b: solver().maximum(a, b),
}
_COMPARISONS: dict[np.ufunc, Callable[[Expr, Expr], Expr]] = {
    np.less: lambda a, b: solver().less(a, b),
    np.greater: lambda a, b: solver().less(b, a),
    np.less_equal: lambda a, b: 1 - solver().less(b, a),
    np.greater_equal: lambda a, b: 1 - solver().less(a, b),
    np.not_equal: lambda a, b: solver().less(a, b) + solver().less(b, a),
    np.equal: lambda a, b: 1 - solver().less(a, b) - solver().less(b, a),
}


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(*operands: Any) -> Any:
        return compute(ufunc, operands) if all(map(_is_number, operands)) else NotImplemented

    return forward, lambda a, b: forward(b, a)


class Scalar:
    """A number that is known only at run time."""

    on_tensors: ClassVar[Callable[..., Any]]
    """Applies a ufunc to tensors and arrays. The module of `Tensor` sets it."""

    def __init__(self, value: Operand):
        self._value = value

    def __repr__(self) -> str:
        return "a number that is made from run-time sizes"

    @property
    def operand(self) -> Operand:
        return self._value

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__ = _operators(np.remainder)
    __pow__, __rpow__ = _operators(np.power)
    __and__, __rand__ = _operators(np.bitwise_and)
    __or__, __ror__ = _operators(np.bitwise_or)
    __lt__, __gt__ = _operators(np.less)
    __le__, __ge__ = _operators(np.less_equal)
    __eq__, __ne__ = _operators(np.equal)[0], _operators(np.not_equal)[0]
    __neg__, __pos__ = _operators(np.negative)[0], _operators(np.positive)[0]
    __abs__ = _operators(np.absolute)[0]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """As in NumPy, the result has a dtype of its own."""
        if method == "__call__" and not options and is_size_arithmetic(ufunc, inputs):
            return compute(ufunc, inputs, typed=True)
        return Scalar.on_tensors(ufunc, method, *inputs, **options)

    @at_user_line()
    def unknown(self, *_: object, **__: object) -> NoReturn:
        raise InvalidType(
            f"{self._subject()} is only known at run time, so Python and NumPy cannot take its "
            "value. Use qcc.minimum, qcc.maximum and qcc.where for choices, qcc.zeros and "
            "qcc.arange for new arrays, and qcc.asarray(array)[:n] to slice a NumPy array; or give "
            "that axis a fixed size in its qcc.Spec"
        )

    def _subject(self) -> str:
        return "a comparison of run-time sizes, or a fraction of them,"

    __bool__ = __index__ = __int__ = __float__ = __array__ = __round__ = unknown
    __hash__ = unknown  # or `size in {1, 2}` would quietly be false


class Size(Symbolic, Scalar):
    """An integer that is known only at run time, such as `x.shape[0]`.

    `qcc.Size("past")` in place of a `Spec` declares an argument that is such an integer.
    """

    def __init__(self, name: str | Expr, typed: bool = False):
        """With `typed`, it promotes as an `np.int64` does, and not as a Python integer."""
        super().__init__(name if isinstance(name, Expr) else expr.size(checked_size_name(name)))
        self.typed = typed

    @property
    def operand(self) -> Operand:
        return dim(self.expr) if self.typed else Weak.of(self.expr)

    def _subject(self) -> str:
        return f"the size {self}"


def shown(size: Expr, typed: bool = False) -> Any:
    """Returns a size as user code holds it: a plain integer, if it is static."""
    if (size := solver().simplify(size)).constant is None:
        return Size(size, typed)
    return np.int64(size.constant) if typed else size.constant


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float) or isinstance(value, Scalar | np.generic)


def _is_integer(value: Any) -> bool:
    return type(value) in (bool, int) or isinstance(value, Size) or _has_dtype(value, I64)


def _has_dtype(value: Any, dtype: np.dtype[Any]) -> bool:
    """NumPy passes its scalars to `__array_ufunc__` as arrays of rank 0."""
    return isinstance(value, np.generic | np.ndarray) and value.dtype == dtype and not value.ndim


def is_size_arithmetic(ufunc: np.ufunc, operands: Any) -> bool:
    known = ufunc in _INTEGER_FUNCTIONS or ufunc in _COMPARISONS
    return known and all(map(_is_integer, operands)) and any(isinstance(v, Size) for v in operands)


@at_user_line()
def compute(ufunc: np.ufunc, operands: Any, typed: bool = False) -> Any:
    """Applies an operator to numbers, of which at least one is known only at run time."""
    typed = typed or any(
        isinstance(v, np.generic) or (isinstance(v, Size) and v.typed) for v in operands
    )
    if all(map(_is_integer, operands)):
        sizes = [as_expr(v if isinstance(v, Size) else int(v)) for v in operands]
        if ufunc in _INTEGER_FUNCTIONS:
            return shown(_INTEGER_FUNCTIONS[ufunc](*sizes), typed)
        if ufunc in _COMPARISONS and (truth := _COMPARISONS[ufunc](*sizes).constant) is not None:
            return bool(truth)
        if ufunc is np.power and sizes[1].constant in range(_LARGEST_EXPONENT + 1):
            return shown(product([ONE, *[sizes[0]] * sizes[1].at({})]), typed)
        if ufunc is np.power and solver().proves(-sizes[1]):  # in Python, this gives a float
            operands = operands[0], operands[1] * 1.0
    values = list(map(_operand, operands))
    if ufunc is np.divide and isinstance(divisor := operands[1], Size) and not typed:
        _require_divisor(divisor.expr)
    result = arithmetic.call(ufunc, *values)
    weak = result.dtype == F64 and not any(isinstance(v, Node) and v.dtype != BOOL for v in values)
    return Scalar(Weak(result) if weak else result)


def _operand(value: Any) -> Operand:
    if isinstance(value, Scalar):
        return value.operand
    return constant(value) if isinstance(value, np.generic) else value
