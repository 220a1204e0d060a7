"""Lowers index expressions to 64-bit arithmetic.

Terms are added outermost first, so that the part a loop does not change is computed before it.
"""

from collections.abc import Callable
from functools import reduce

from qcc.backends.llvm.ir import Function, Value, i64
from qcc.symbolic.expr import Call, Expr, Factor, Var

_ONE = i64(1)
_MANY_TERMS = 3


class Indices:
    def __init__(self, function: Function, variable: Callable[[Var], Value]):
        self.function, self._variable = function, variable
        self._calls: dict[Call, Value] = {}

    def value(self, expr: Expr) -> Value:
        terms = self._terms(expr)
        if expr.offset or not terms:
            terms.append(i64(expr.offset))
        return reduce(lambda total, term: self.binary("add", total, term), terms)

    def address(self, pointer: Value, element: str, offset: Expr, freeze: bool = False) -> Value:
        """Emits the address `pointer + offset`. `freeze` collapses many terms from outer loops into
        one opaque value. Otherwise LLVM's strength reduction tries every way to regroup them, which
        can take longer than all of its other passes."""
        # The constant goes last, where it can become an instruction's displacement.
        terms = self._terms(offset) + [i64(offset.offset)] * bool(offset.offset)
        for number, term in enumerate(terms):
            if freeze and number >= _MANY_TERMS and term.depth > pointer.depth:
                pointer = self.function.invariant(pointer.type, f"freeze {pointer}", pointer)
            pointer = self.function.advance(pointer, term, element)
        return pointer

    def holds(self, predicates: tuple[Expr, ...]) -> Value:
        """Emits an i1 that is true if every predicate is >= 0."""
        signs = reduce(lambda a, b: self.binary("or", a, b), map(self.value, predicates), i64(0))
        return self.function.compare("icmp sge", signs, i64(0))

    def binary(self, op: str, left: Value, right: Value) -> Value:
        if op in ("smin", "smax"):
            instruction = self.function.declare("i64", f"llvm.{op}.i64", (left, right))
        else:
            instruction = f"{op} {left}, {right.text}"
        return self.function.invariant("i64", instruction, left, right)

    def _terms(self, expr: Expr) -> list[Value]:
        terms: list[Value] = []
        for monomial, coefficient in expr.terms.items():
            if monomial:
                factors = [*map(self._factor, monomial), *[i64(coefficient)] * (coefficient != 1)]
                factors.sort(key=lambda value: value.depth)
                terms.append(reduce(lambda a, b: self.binary("mul", a, b), factors))
        return sorted(terms, key=lambda value: value.depth)

    def _factor(self, factor: Factor) -> Value:
        if isinstance(factor, Var):
            return self._variable(factor)
        if factor not in self._calls:
            self._calls[factor] = self._call(factor)
        return self._calls[factor]

    def _call(self, factor: Call) -> Value:
        left, right = self.value(factor.left), self.value(factor.right)
        op = {"floordiv": "udiv", "mod": "urem", "min": "smin", "max": "smax"}.get(factor.op, "xor")
        if op in ("udiv", "urem") and factor.right.constant is None:
            right = self.binary("smax", right, _ONE)  # something empty may have size 0
        return self.binary(op, left, right)
