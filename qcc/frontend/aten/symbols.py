"""Translates PyTorch's symbolic sizes, which are SymPy expressions, into run-time sizes."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import sympy
import torch

from qcc.frontend.builders import arithmetic, control
from qcc.frontend.builders.ratios import Ratio
from qcc.frontend.builders.scaled_sizes import scaled
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import F64
from qcc.symbolic.expr import ONE, Expr, product, total
from qcc.symbolic.shapes import MAX_ELEMENTS

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool

_ROUNDINGS: dict[str, Callable[[Ratio], Ratio | None]] = {
    "TruncToInt": lambda ratio: ratio, "FloorToInt": Ratio.floor, "floor": Ratio.floor,
    "CeilToInt": Ratio.ceil, "ceiling": Ratio.ceil, "RoundToInt": Ratio.nearest,
}  # fmt: skip
_RATIOS: dict[str, Callable[[Ratio, Ratio], Ratio | None]] = {
    "Add": Ratio.plus, "Mul": Ratio.times, "IntTrueDiv": Ratio.over, "FloatTrueDiv": Ratio.over,
    "Max": Ratio.maximum, "Min": Ratio.minimum,
}  # fmt: skip
_FLOATS: dict[str, np.ufunc] = {
    "Add": np.add, "Mul": np.multiply, "IntTrueDiv": np.divide, "FloatTrueDiv": np.divide,
    "Pow": np.power, "FloatPow": np.power, "Max": np.maximum, "Min": np.minimum,
    "OpaqueUnaryFn_sqrt": np.sqrt, "OpaqueUnaryFn_log": np.log, "OpaqueUnaryFn_log2": np.log2,
    "OpaqueUnaryFn_exp": np.exp, "ToFloat": np.positive, "TruncToFloat": np.trunc,
}  # fmt: skip


def expression(value: Any) -> Any:
    """Returns a number or a symbolic one in SymPy."""
    return value.node.expr if isinstance(value, Symbolic) else sympy.sympify(value)


class Symbols:
    def __init__(self) -> None:
        self.known: dict[Any, Expr] = {}
        self.floats: dict[Any, Node] = {}

    def is_new(self, value: Any) -> bool:
        """Whether a number is a symbol that stands for data, and that nothing has bound yet."""
        given = expression(value)
        return given.is_Symbol and given not in self.known and given not in self.floats

    def bind(self, value: Any, scalar: Node) -> None:
        symbol = expression(value)
        if isinstance(value, torch.SymFloat):
            self.floats[symbol] = arithmetic.cast(scalar, F64)
        elif value.node.shape_env.bound_sympy(symbol).lower >= 0:
            self.known[symbol] = control.as_size(scalar)
        else:
            self.known[symbol] = operator.sub(*control.as_signed(scalar))

    def size(self, value: Any) -> Expr:
        return Expr.of(value) if isinstance(value, int) else self.integer(expression(value))

    def shape(self, tensor: Any) -> tuple[Expr, ...]:
        return tuple(map(self.size, tensor.shape))

    def value(self, number: Any) -> bool | int | float | Expr | Node:
        """Returns a symbolic number as a plain one, as a size, or as a scalar."""
        if not isinstance(number, Symbolic):
            return number
        given = expression(number)
        if isinstance(number, torch.SymFloat):
            return float(given) if given.is_number else self._float(given)
        found = self.integer(given)
        if isinstance(number, torch.SymBool):
            return (
                bool(found.offset)
                if not found.variables
                else arithmetic.call(np.equal, dim(found), 1)
            )
        return found if found.variables else found.offset

    def shown(self, given: Any) -> str:
        """Spells an expression in the program's names for its sizes."""
        names = {
            s: sympy.Symbol(str(self.known[s]), integer=True)
            for s in given.free_symbols
            if s in self.known
        }
        return str(given.xreplace(names))

    def define(self, given: Any, size: Expr) -> None:
        """Learns a symbol from an axis whose size is `a * symbol + b`."""
        unknown = given.free_symbols - self.known.keys()
        if len(unknown) == 1 == len(given.free_symbols):
            slope, rest = given.diff(symbol := unknown.pop()), given.subs(symbol, 0)
            if slope.is_Integer and slope > 0:
                self.known[symbol] = solver().floor_divide(size - int(rest), Expr.of(int(slope)))

    def bound(self, size: Expr, bounds: Any, name: str) -> None:
        """Requires a size to lie in one of PyTorch's ranges."""
        for end, sign, word in (bounds.lower, 1, "least"), (bounds.upper, -1, "most"):
            if abs(end) <= MAX_ELEMENTS:
                solver().require((size - int(end)) * sign, f"{name} must be at {word} {end}")

    def require(self, condition: Any, message: str) -> None:
        if isinstance(condition, sympy.And):
            for part in condition.args:
                self.require(part, message)
        elif isinstance(condition, sympy.Eq):
            solver().equate(*(self.integer(side) for side in condition.args), message)  # pyright: ignore[reportCallIssue]
        else:
            margin = self._margin(condition)
            solver().require(self.integer(condition) - 1 if margin is None else margin, message)

    def _margin(self, relation: Any) -> Expr | None:
        """Returns what is not negative just where an inequality holds."""
        if not isinstance(relation, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt):
            return None
        is_strict = isinstance(relation, sympy.Lt | sympy.Gt)
        return self.integer(relation.gts) - self.integer(relation.lts) - int(is_strict)

    def integer(self, given: Any) -> Expr:
        """A truth value is 1 or 0."""
        if given not in self.known:
            self.known[given] = self._integer(given)
        return self.known[given]

    def _integer(self, given: Any) -> Expr:
        known, kind = solver(), type(given).__name__
        if given.is_Integer or given in (sympy.true, sympy.false):
            return Expr.of(int(given) if given.is_Integer else int(bool(given)))
        if kind in _ROUNDINGS and (ratio := self._ratio(given.args[0])):
            if rounded := _ROUNDINGS[kind](ratio):
                return rounded.truncated()
        if kind in ("TruncToInt", "FloorToInt", "floor"):
            scale, rest = given.args[0].as_coeff_Mul()
            length = self._ratio(rest) if scale > 0 and scale != 1 else None
            if length and length.bottom == 1 and known.proves(length.top):
                return scaled(length.truncated(), float(scale), F64)
        if (margin := self._margin(given)) is not None:
            return known.less(-ONE, margin)
        if given.is_Symbol:
            raise InvalidValue(f"the size {given} depends on the values of a tensor")
        match kind, [self.integer(part) for part in given.args]:
            case "Add" | "Identity", parts:
                return total(parts)
            case "Mul" | "And", parts:
                return product(parts)
            case "Max" | "Or" | "Min", parts:
                return reduce(known.minimum if kind == "Min" else known.maximum, parts)
            case "Pow" | "PowByNatural", [base, count] if count.constant in range(9):
                return product([base] * count.offset)
            case "FloorDiv" | "CleanDiv", [a, b]:
                return known.floor_divide(a, b)
            case "Mod" | "PythonMod", [a, b]:
                return a - b * known.floor_divide(a, b)
            case "Abs", [a]:
                return known.absolute(a)
            case "Equality" | "Unequality", [a, b]:
                differ = known.minimum(known.absolute(a - b), ONE)
                return 1 - differ if kind == "Equality" else differ
            case "Not", [a]:
                return 1 - a
            case _:
                raise InvalidValue(f"qcc cannot compute the size {given}")

    def _ratio(self, given: Any) -> Ratio | None:
        if given.is_integer:
            return Ratio(self.integer(given))
        if given.is_number:
            return Ratio.of(float(given))
        found, *others = [self._ratio(part) for part in given.args] or [None]
        if (combine := _RATIOS.get(type(given).__name__)) is None:
            return found if type(given).__name__ == "ToFloat" else None
        for other in others:
            found = found and other and combine(found, other)
        return found and found.stored_in(F64)

    def _float(self, given: Any) -> Node:
        if given in self.floats:
            return self.floats[given]
        if given.is_number or given.is_integer:
            return arithmetic.cast(
                float(given) if given.is_number else dim(self.integer(given)), F64
            )
        if (ufunc := _FLOATS.get(type(given).__name__)) is None:
            raise InvalidValue(f"qcc cannot compute the number {given}")
        parts, call = list(map(self._float, given.args)), partial(arithmetic.call, ufunc)
        return reduce(call, parts) if parts[1:] else call(*parts)
