"""Index expressions in C, for the headers that compute sizes."""

from collections.abc import Mapping
from itertools import starmap

from qcc.symbolic.expr import Expr, Factor, Var, defined

_OPERATIONS = """\
#ifndef QCC_CUDA_DEFINED
#define QCC_CUDA_DEFINED
static inline int64_t qcc_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t qcc_max(int64_t a, int64_t b) { return a < b ? b : a; }
static inline int64_t qcc_xor(int64_t a, int64_t b) { return a ^ b; }
static inline int64_t qcc_floordiv(int64_t a, int64_t b) { return a / qcc_max(b, 1); }
static inline int64_t qcc_mod(int64_t a, int64_t b) { return a % qcc_max(b, 1); }
#endif"""
"""The guard's name is that of the first headers that had these, which may be included too."""


class Expressions:
    """Writes one header's expressions. C has no local definitions within an expression, so one that
    needs them becomes a call of a function."""

    def __init__(self, program: str, names: Mapping[str, str]):
        """`names` gives the C name of each run-time size."""
        self._program, self._names = program, names
        self._functions: dict[Expr, str] = {}

    def text(self, value: Expr) -> str:
        if not value.definitions()[0]:
            return self._sum(value)
        name = self._functions.setdefault(value, f"{self._program}_size{len(self._functions)}")
        return f"{name}({', '.join(map(self._factor, value.variables))})"

    def helpers(self) -> str:
        """Returns the functions that the expressions so far call."""
        return "\n\n".join([_OPERATIONS, *starmap(self._function, self._functions.items())])

    def _function(self, value: Expr, name: str) -> str:
        definitions, body = value.definitions()
        parameters = ", ".join(f"int64_t {self._factor(var)}" for var in value.variables)
        lines = "".join(
            f"  const int64_t {self._factor(defined(number))} = {self._sum(item)};\n"
            for number, item in enumerate(definitions)
        )
        return (
            f"static inline int64_t {name}({parameters}) {{\n{lines}  return {self._sum(body)};\n}}"
        )

    def _sum(self, value: Expr) -> str:
        terms = (
            " * ".join([*[str(c)] * (c != 1 or not monomial), *map(self._factor, monomial)])
            for monomial, c in value.terms.items()
        )
        return " + ".join(terms) or "0"

    def _factor(self, item: Factor) -> str:
        if not isinstance(item, Var):
            return f"qcc_{item.op}({self._sum(item.left)}, {self._sum(item.right)})"
        return f"qcc_part{item.key}" if item.kind == "defined" else self._names[str(item.key)]
