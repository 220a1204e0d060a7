"""Tests that run-time sizes are small enough for 64-bit arithmetic on them."""

from collections.abc import Callable
from functools import cache, partial, reduce

from qcc.backends.llvm.ir import Function, Value
from qcc.symbolic.expr import Expr, Factor, Var


def may_exceed(f: Function, value: Expr, limit: int, size_of: Callable[[Var], Value]) -> Value:
    """Emits whether an upper bound of `value` passes a limit. The bound is in floating point, since
    integers might overflow."""

    @cache
    def of_factor(item: Factor) -> Value:
        if isinstance(item, Var):
            return f.convert("uitofp", size_of(item), "double")
        left, right = of_sum(item.left), of_sum(item.right)
        if item.op == "floordiv" and item.right.constant:
            return f.binary("fdiv", left, right)
        if item.op not in ("min", "max"):
            return left
        order = "ogt" if item.op == "max" else "olt"
        return f.select(f.compare(f"fcmp {order}", left, right), left, right)

    def of_sum(value: Expr) -> Value:
        total = Value("double", "0.0")
        for monomial, coefficient in value.terms.items():
            term = Value("double", f"{float(max(coefficient, 0)):.1f}")
            term = reduce(partial(f.binary, "fmul"), map(of_factor, monomial), term)
            total = f.binary("fadd", total, term)
        return total

    return f.compare("fcmp ogt", of_sum(value), Value("double", f"{limit}.0"))
