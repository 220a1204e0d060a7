"""Prints and parses what xDSL has no syntax for: index expressions, digits and element types."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

from xdsl.ir import SSAValue
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.mlir_lexer import MLIRTokenKind

from qcc.runtime.signature import SIZE_NAME
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import DType
from qcc.symbolic.expr import OPERATIONS, Expr, Var, axis, size
from qcc.symbolic.layout import LEVELS, Digit, Digits, Layout

T = TypeVar("T")

_COMPUTED_NAMES = "i1 i8 i16 i32 i64 ui8 ui16 ui32 ui64 f16 bf16 f32 f64".split()
DTYPE_NAMES = dict(zip(dtypes.COMPUTED, _COMPUTED_NAMES, strict=True))
DTYPE_NAMES |= {dtype: narrow.name for dtype, narrow in dtypes.NARROW.items()}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_AXIS = re.compile(r"d[01]")
_LARGEST_INTEGER = 2**62


@cache
def operand(number: int) -> Var:
    """Returns the variable that stands for an op's index operand in the op's expressions."""
    return Var("operand", number)


def quoted(text: str) -> str:
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(plain)}"'


class Writer:
    def __init__(self, printer: Printer, variables: Sequence[SSAValue] = ()):
        self.printer, self._variables = printer, variables

    def text(self, text: str) -> None:
        self.printer.print_string(text)

    def expr(self, value: Expr) -> None:
        # Only the printer knows a value's name, so operands are cut out of the text by a marker.
        for number, part in enumerate(value.format(_name).split("\0")):
            if number % 2 == 0:
                self.text(part)
            elif int(part) < len(self._variables):
                self.printer.print_ssa_value(self._variables[int(part)])
            else:
                self.text(f"operand{part}")

    def list(self, items: Sequence[T], write: Callable[[T], object]) -> None:
        self.text("[")
        self.printer.print_list(items, write)
        self.text("]")


def _name(var: Var) -> str:
    if var.kind == "operand":
        return f"\0{var.key}\0"
    if var.kind == "axis":
        return f"d{var.key}"
    name = str(var.key)
    return quoted(name) if name in OPERATIONS or _AXIS.fullmatch(name) else name


class Reader:
    """Parses, and collects the index values that the expressions name."""

    def __init__(self, parser: AttrParser):
        self.parser = parser
        self.variables: list[SSAValue] = []
        self._definitions: dict[str, Expr] = {}

    def list(self, read: Callable[[], T]) -> tuple[T, ...]:
        return tuple(self.parser.parse_comma_separated_list(Parser.Delimiter.SQUARE, read))

    def integer(self) -> int:
        value = self.parser.parse_integer(allow_boolean=False)
        if abs(value) > _LARGEST_INTEGER:
            self.parser.raise_error(f"{value} is too large")
        return value

    def dtype(self) -> DType:
        name = self.parser.parse_identifier()
        if name not in _DTYPES:
            self.parser.raise_error(f"unknown element type {name}; types are {', '.join(_DTYPES)}")
        return _DTYPES[name]

    def optional_value(self) -> SSAValue | None:
        parser = self.parser
        if not isinstance(parser, Parser):
            return None
        if (use := parser.parse_optional_unresolved_operand()) is None:
            return None
        values = parser.ssa_values.get(use.operand_name, ())
        if use.index >= len(values):
            parser.raise_error(f"%{use.operand_name} is not defined before this use", use.span)
        return values[use.index]

    def value(self) -> SSAValue:
        return self.parser.expect(self.optional_value, "expected a value, such as %x")

    def expr(self) -> Expr:
        result = self._term()
        while True:
            if self.parser.parse_optional_punctuation("+"):
                result = result + self._term()
            elif self.parser.parse_optional_punctuation("-"):
                result = result - self._term()
            else:
                return result

    def _term(self) -> Expr:
        if self.parser.parse_optional_punctuation("-"):
            return -self._term()
        result = self._factor()
        while True:
            if self.parser.parse_optional_punctuation("*"):
                result = result * self._factor()
            elif op := self.parser.parse_optional_keyword_in({"floordiv", "mod", "xor"}):
                result = OPERATIONS[op](result, self._factor())
            else:
                return result

    def _factor(self) -> Expr:
        parser = self.parser
        if parser.parse_optional_punctuation("("):
            inner = self.expr()
            parser.parse_punctuation(")")
            return inner
        if parser.parse_optional_punctuation("{"):
            return self._with_definitions()
        if (name := self._optional_definition()) is not None:
            if name not in self._definitions:
                parser.raise_error(f"{name} is not defined before this use")
            return self._definitions[name]
        if op := parser.parse_optional_keyword_in({"min", "max"}):
            with parser.in_parens():
                left = self.expr()
                parser.parse_punctuation(",")
                return OPERATIONS[op](left, self.expr())
        if (value := self.optional_value()) is not None:
            if value not in self.variables:
                self.variables.append(value)
            return Expr.of(operand(self.variables.index(value)))
        name = parser.parse_optional_identifier()
        if name is not None and _AXIS.fullmatch(name):
            return Expr.of(axis(int(name[1])))
        if name is None and (name := parser.parse_optional_str_literal()) is None:
            return Expr.of(self.integer())
        if not SIZE_NAME.fullmatch(name):
            parser.raise_error(f"{name!r} cannot be the name of a run-time size")
        return size(name)

    def _with_definitions(self) -> Expr:
        """Reads the rest of `{#0 = min(m, n), #1 = #0 + 1, #0 * #1}`."""
        parser = self.parser
        while True:
            start, name = parser.pos, self._optional_definition()
            if name is None or not parser.parse_optional_punctuation("="):
                break
            self._definitions[name] = self.expr()
            parser.parse_punctuation(",")
        parser._resume_from(start)  # pyright: ignore[reportPrivateUsage]
        body = self.expr()
        parser.parse_punctuation("}")
        return body

    def _optional_definition(self) -> str | None:
        token = self.parser._parse_optional_token(MLIRTokenKind.HASH_IDENT)  # pyright: ignore[reportPrivateUsage]
        return token and token.text

    def digits(self) -> Digits:
        return self.list(self._digit)

    def _digit(self) -> Digit:
        name = self.parser.parse_identifier()
        if name != "_" and not _AXIS.fullmatch(name):
            self.parser.raise_error(f"a digit steps along d0, d1 or _, not {name}")
        self.parser.parse_punctuation(":")
        count = self.integer()
        stride = self.integer() if self.parser.parse_optional_punctuation("*") else 1
        if not 1 <= count <= 2**24 or stride < 1:
            self.parser.raise_error("a digit's size and stride must be positive")
        return Digit(None if name == "_" else int(name[1]), count, stride)

    def layout(self) -> Layout:
        keyword = self.parser.parse_optional_keyword
        return Layout(**{level: self.digits() for level in LEVELS if keyword(level)})
