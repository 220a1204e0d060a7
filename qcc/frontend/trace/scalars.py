"""Run-time sizes as a traced function sees them, and the other numbers that it makes from them.

Each behaves as the Python number would. A `Size` is exact integer arithmetic, so it can go into
shapes and slices. Anything else, such as `1 / n` or `n > 3`, is a `Scalar`: a value, which becomes
a size again where that is exact, as in `math.ceil(n / 2)` or `n - (n > 3)`.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NoReturn

import numpy as np

from qcc.frontend.builders import arithmetic
from qcc.frontend.builders.arithmetic import Operand
from qcc.frontend.builders.ratios import Ratio
from qcc.frontend.builders.sizes import Symbolic, Weak, dim, require_no_overflow
from qcc.frontend.graph import Node, at_user_line, constant, solver
from qcc.frontend.trace import overflow
from qcc.frontend.trace.disguise import Disguised, note_inspection
from qcc.runtime.signature import checked_size_name
from qcc.support.errors import InvalidType
from qcc.symbolic import expr
from qcc.symbolic.dtypes import BOOL, F64, I64
from qcc.symbolic.expr import Expr, product

_LARGEST_EXPONENT = 16


def _require_divisor(divisor: Expr) -> None:
    """Python refuses to divide by 0, even where the divisor would cancel."""
    solver().require_nonzero(divisor, f"the divisor {divisor} cannot be 0")


def _quotient(a: Expr, b: Expr) -> Expr:
    _require_divisor(b)
    return solver().floor_divide(a, b)


def _power(base: Expr, exponent: Expr) -> Expr | None:
    small = exponent.constant in range(_LARGEST_EXPONENT + 1)
    return product([base] * exponent.offset) if small else None


def _shifted(shift: Callable[[Expr, Expr], Expr], a: Expr, count: Expr) -> Expr | None:
    return shift(a, Expr.of(2**count.offset)) if count.constant in range(62) else None


def _common_bits(a: Expr, b: Expr) -> Expr | None:
    """Returns `a & b`, if one is a mask of low bits such as 7, or its complement."""
    for value, mask in (a, b.constant), (b, a.constant):
        if mask is not None and (modulus := max(mask + 1, -mask)).bit_count() == 1:
            high = _quotient(value, Expr.of(modulus)) * modulus
            return high if mask < 0 else value - high
    if all(solver().proves(side) and solver().proves(1 - side) for side in (a, b)):
        return solver().minimum(a, b)
    return None


def _sum_without_common_bits(times: int, a: Expr, b: Expr) -> Expr | None:
    return None if (common := _common_bits(a, b)) is None else a + b - times * common


_INTEGER_FUNCTIONS: dict[np.ufunc, Callable[..., Expr | None]] = {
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
    np.power: _power,
    np.invert: lambda a: -a - 1,
    np.left_shift: partial(_shifted, operator.mul),
    np.right_shift: partial(_shifted, _quotient),
    np.bitwise_and: _common_bits,
    np.bitwise_or: partial(_sum_without_common_bits, 1),
    np.bitwise_xor: partial(_sum_without_common_bits, 2),
}
"""Each gives None where the solver cannot express the result."""
_BITWISE = np.bitwise_and, np.bitwise_or, np.bitwise_xor
_RATIO_FUNCTIONS: dict[np.ufunc, Callable[..., Ratio | None]] = {
    np.add: Ratio.plus,
    np.subtract: Ratio.minus,
    np.multiply: Ratio.times,
    np.divide: Ratio.over,
    np.negative: Ratio.negated,
    np.absolute: Ratio.absolute,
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
        if all(map(_is_number, operands)):
            return compute(ufunc, operands)
        if all(isinstance(value, Scalar | numbers.Number) for value in operands):
            # Or `n == Fraction(3)` would quietly be false.
            next(value for value in operands if isinstance(value, Scalar)).unknown()
        return NotImplemented

    return forward, lambda a, b: forward(b, a)


class Scalar(Disguised):
    """A number that is known only at run time."""

    on_tensors: ClassVar[Callable[..., Any]]
    """Applies a ufunc to tensors and arrays. The module of `Tensor` sets it."""

    typed = False
    """Whether it promotes as a NumPy scalar does, and not as a Python number."""
    exact: Ratio | None = None
    """Its value as a fraction, where that is known."""
    bound: overflow.Bound | None = None
    """How large it can be, if it stands for a Python integer that is no size."""

    def __init__(self, value: Node, typed: bool, exact: Ratio | None = None):
        self._value, self.typed, self.exact = value, typed, exact

    def _text(self) -> str:
        return "a number that is made from run-time sizes"

    def _stands_for(self) -> type:
        kind = self._value.dtype.type
        return kind if self.typed else type(kind().item())

    @property
    def operand(self) -> Operand:
        return self._value if self.typed or self.is_bool else Weak(self._value)

    @property
    def is_bool(self) -> bool:
        return self._value.dtype == BOOL

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__ = _operators(np.remainder)
    __pow__, __rpow__ = _operators(np.power)
    __and__, __rand__ = _operators(np.bitwise_and)
    __or__, __ror__ = _operators(np.bitwise_or)
    __xor__, __rxor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__ = _operators(np.right_shift)
    __lt__, __gt__ = _operators(np.less)
    __le__, __ge__ = _operators(np.less_equal)
    __eq__, __ne__ = _operators(np.equal)[0], _operators(np.not_equal)[0]
    __neg__, __pos__ = _operators(np.negative)[0], _operators(np.positive)[0]
    __abs__, __invert__ = _operators(np.absolute)[0], _operators(np.invert)[0]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    @at_user_line()
    def _rounded(self, rounding: Callable[[Ratio], Ratio | None]) -> Any:
        ratio = self.exact and rounding(self.exact)
        return shown(ratio.truncated()) if ratio else self.unknown()

    def __floor__(self) -> Any:
        return self._rounded(Ratio.floor)

    def __ceil__(self) -> Any:
        return self._rounded(Ratio.ceil)

    def __trunc__(self) -> Any:
        return self._rounded(lambda ratio: ratio)

    def __round__(self, digits: int | None = None) -> Any:
        return self._rounded(Ratio.nearest) if digits is None else self.unknown()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """As in NumPy, the result has a dtype of its own."""
        if method == "__call__" and not options and is_size_arithmetic(ufunc, inputs):
            return compute(ufunc, inputs, typed=True)
        return Scalar.on_tensors(ufunc, method, *inputs, **options)

    @at_user_line()
    def unknown(self, *_: object, **__: object) -> NoReturn:
        note_inspection()
        raise InvalidType(
            f"{self._subject()} is only known at run time, so Python and NumPy cannot take its "
            "value. Use qcc.minimum, qcc.maximum and qcc.where for choices, qcc.cond for if, "
            "qcc.fori_loop for range, // or math.trunc for int, math.prod for np.prod, "
            "qcc.asarray(n, dtype) for a cast, qcc.zeros and qcc.arange for new arrays, and "
            "qcc.asarray(array)[i] or [:n] to subscript a NumPy array; or give that axis a fixed "
            "size in its qcc.Spec"
        )

    def _subject(self) -> str:
        return f"a {'comparison' if self.is_bool else 'function'} of run-time sizes"

    __bool__ = __index__ = __int__ = __float__ = __array__ = unknown
    __hash__ = unknown  # or `size in {1, 2}` would quietly be false


class Size(Scalar, Symbolic):
    """An integer that is known only at run time, such as `x.shape[0]`.

    `qcc.Size("past")` in place of a `Spec` declares an argument that is such an integer.
    """

    def __init__(self, name: str | Expr, typed: bool = False):
        """With `typed`, it promotes as an `np.int64` does, and not as a Python integer."""
        self.expr = name if isinstance(name, Expr) else expr.size(checked_size_name(name))
        self.typed, self.exact = typed, Ratio(self.expr)

    @property
    def operand(self) -> Operand:
        if self.typed:
            return dim(self.expr)
        require_no_overflow(self.expr)
        return Weak.of(self.expr)

    @property
    def is_bool(self) -> bool:
        return False

    def _subject(self) -> str:
        return f"the size {self}"

    def _text(self) -> str:
        return str(self.expr)

    def _stands_for(self) -> type:
        return np.int64 if self.typed else int


def shown(size: Expr, typed: bool = False) -> Any:
    """Returns a size as user code holds it: a plain integer, if it is static."""
    if (size := solver().simplify(size)).constant is None:
        return Size(size, typed)
    return np.int64(size.constant) if typed else size.constant


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float) or isinstance(value, Scalar | np.generic)


def _integer(value: Any) -> Expr | None:
    """Returns the value of a Python integer or bool, of an int64, or of what stands for one."""
    if isinstance(value, Scalar):
        whole = isinstance(value, Size) or (value.is_bool and not value.typed)
        return value.exact.top if whole and value.exact else None
    return Expr.of(int(value)) if type(value) in (bool, int) or _has_dtype(value, I64) else None


def _is_bool(value: Any) -> bool:
    return value.is_bool if isinstance(value, Scalar) else isinstance(value, bool | np.bool_)


def _has_dtype(value: Any, dtype: np.dtype[Any]) -> bool:
    """NumPy passes its scalars to `__array_ufunc__` as arrays of rank 0."""
    return isinstance(value, np.generic | np.ndarray) and value.dtype == dtype and not value.ndim


def is_size_arithmetic(ufunc: np.ufunc, operands: Any) -> bool:
    known = ufunc in _INTEGER_FUNCTIONS or ufunc in _COMPARISONS
    return known and _are_sizes(operands)


def _are_sizes(operands: Any) -> bool:
    integers = all(_integer(value) is not None for value in operands)
    return integers and any(isinstance(value, Size) for value in operands)


def chosen(condition: Any, a: Any, b: Any) -> Any:
    """Returns `where(condition, a, b)` as a size, or None if it is not one."""
    truth, first, second = map(_integer, (condition, a, b))
    if not isinstance(condition, Scalar) or not condition.is_bool or _is_bool(a) or _is_bool(b):
        return None
    if truth is None or first is None or second is None:
        return None
    return shown(second + truth * (first - second), typed=True)


@at_user_line()
def compute(ufunc: np.ufunc, operands: Any, typed: bool = False) -> Any:
    """Applies an operator to numbers, of which at least one is known only at run time."""
    typed = typed or any(
        isinstance(v, np.generic) or (isinstance(v, Scalar) and v.typed) for v in operands
    )
    logical = ufunc in _BITWISE and all(map(_is_bool, operands))
    sizes = [size for size in map(_integer, operands) if size is not None]
    if len(sizes) == len(operands):
        if ufunc in _COMPARISONS:
            return _truth(_COMPARISONS[ufunc](*sizes), typed)
        function = _INTEGER_FUNCTIONS.get(ufunc)
        if function and (size := function(*sizes)) is not None:
            return _truth(size, typed) if logical else shown(size, typed)
        if ufunc is np.power and not typed and solver().proves(-sizes[1]):
            operands = operands[0], operands[1] * 1.0  # a negative exponent gives a float
    if ufunc is np.divide and isinstance(divisor := operands[1], Size) and not typed:
        _require_divisor(divisor.expr)
    values = [_operand(value, counted=not (typed or logical)) for value in operands]
    result = arithmetic.call(ufunc, *values)
    made = Scalar(result, typed, _fraction(ufunc, operands) if result.dtype == F64 else None)
    if result.dtype == I64 and not typed:
        made.bound = overflow.checked_result(ufunc, list(map(_bounded, operands)))
    return made


def _truth(size: Expr, typed: bool) -> Any:
    """Returns a size that is 0 or 1 as a bool."""
    if size.constant is not None:
        return bool(size.constant)
    return Scalar(arithmetic.cast(dim(size), BOOL), typed, Ratio(size))


def _bounded(value: Any) -> overflow.Integer:
    size = _integer(value)
    return (value.bound or overflow.BOOLEAN) if size is None else size


def _fraction(ufunc: np.ufunc, operands: Any) -> Ratio | None:
    ratios = [v.exact if isinstance(v, Scalar) else Ratio.of(float(v)) for v in operands]
    stored = [ratio.stored_in(F64) for ratio in ratios if ratio]
    if ufunc not in _RATIO_FUNCTIONS or len(stored) < len(ratios):
        return None
    result = _RATIO_FUNCTIONS[ufunc](*stored)
    return result and result.stored_in(F64)


def _operand(value: Any, counted: bool) -> Operand:
    """With `counted`, a bool is the integer 0 or 1, as in Python's arithmetic."""
    if not isinstance(value, Scalar):
        if type(value) is bool:
            return int(value) if counted else constant(value)
        return constant(value) if isinstance(value, np.generic | np.ndarray) else value
    if counted and value.is_bool:
        return Weak(arithmetic.cast(value.operand, I64), _integer(value))
    return value.operand
