"""The attributes that ops hold. Each is printed bare, inside its op's own syntax."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from xdsl.ir import Attribute, Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.mlir_lexer import MLIRTokenKind

from qcc.dialects.syntax import Reader, Writer, quoted
from qcc.support.errors import Error, InvalidIR
from qcc.symbolic import dtypes
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import Array, DType
from qcc.symbolic.expr import Expr
from qcc.symbolic.schedule import VARIANTS, Options, checked_options
from qcc.symbolic.shapes import Slice, Subscript

T = TypeVar("T")

INLINE_ELEMENTS = 64
"""A larger constant is printed as the name of its file."""


class Field(Data[T], Generic[T]):
    @classmethod
    def read(cls, reader: Reader) -> Any:
        raise NotImplementedError

    def write(self, writer: Writer) -> None:
        raise NotImplementedError

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> T:
        parser.raise_error(f"{cls.name} is only written inside its op's own syntax")

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            self.write(Writer(printer))


@irdl_attr_definition
class Exprs(Field[tuple[Expr, ...]]):
    """A list of index expressions: `[6*%i + d0, min(m, 4)]`. Index values become op operands."""

    name = "qcc.exprs"

    @classmethod
    def read(cls, reader: Reader) -> tuple[Expr, ...]:
        return reader.list(reader.expr)

    def write(self, writer: Writer) -> None:
        writer.list(self.data, writer.expr)


@irdl_attr_definition
class Flag(Field[bool]):
    """A unit attribute, of which only the name is printed."""

    name = "qcc.flag"

    @classmethod
    def read(cls, reader: Reader) -> bool:
        return True

    def write(self, writer: Writer) -> None:
        pass


@irdl_attr_definition
class Number(Field[int]):
    name = "qcc.number"

    @classmethod
    def read(cls, reader: Reader) -> int:
        return reader.integer()

    def write(self, writer: Writer) -> None:
        writer.text(str(self.data))


@irdl_attr_definition
class Numbers(Field[tuple[int, ...]]):
    """A list of integers: `[0, 4, 1]`. Consecutive ones print as a half-open range, `0:16`."""

    name = "qcc.numbers"

    @classmethod
    def read(cls, reader: Reader) -> tuple[int, ...]:
        def read_range() -> range:
            first = reader.integer()
            stop = reader.integer() if reader.parser.parse_optional_punctuation(":") else first + 1
            if not 0 < stop - first <= 2**12:
                reader.parser.raise_error("a range holds from 1 to 4096 numbers")
            return range(first, stop)

        return tuple(number for numbers in reader.list(read_range) for number in numbers)

    def write(self, writer: Writer) -> None:
        ranges: list[list[int]] = []
        for number in self.data:
            if ranges and ranges[-1][-1] + 1 == number:
                ranges[-1].append(number)
            else:
                ranges.append([number])
        parts = (f"{s[0]}:{s[-1] + 1}" if len(s) > 3 else str(s)[1:-1] for s in ranges)
        writer.text(f"[{', '.join(parts)}]")


@irdl_attr_definition
class Text(Field[str]):
    name = "qcc.text"

    @classmethod
    def read(cls, reader: Reader) -> str:
        # xDSL takes a string with escapes for bytes.
        escaped = reader.parser.parse_optional_bytes_literal()
        return (
            reader.parser.parse_str_literal()
            if escaped is None
            else escaped.decode(errors="replace")
        )

    def write(self, writer: Writer) -> None:
        writer.text(quoted(self.data))


@irdl_attr_definition
class Names(Field[tuple[str, ...]]):
    """A list of run-time sizes: `["m", "n"]`."""

    name = "qcc.names"

    @classmethod
    def read(cls, reader: Reader) -> tuple[str, ...]:
        return reader.list(lambda: Text.read(reader))

    def write(self, writer: Writer) -> None:
        writer.list(self.data, lambda name: writer.text(quoted(name)))


@irdl_attr_definition
class TypeField(Field[Attribute]):
    name = "qcc.type"

    @classmethod
    def read(cls, reader: Reader) -> Attribute:
        return reader.parser.parse_type()

    def write(self, writer: Writer) -> None:
        writer.printer.print_attribute(self.data)


@irdl_attr_definition
class Subscripts(Field[tuple[Subscript, ...]]):
    """A list of indices and slices, as in Python: `[3, :, 1:-1:2]`."""

    name = "qcc.subscripts"

    @classmethod
    def read(cls, reader: Reader) -> tuple[Subscript, ...]:
        parser = reader.parser

        def end() -> int | None:
            value = parser.parse_optional_integer(allow_boolean=False)
            return None if value is None else max(-(2**60), min(value, 2**60))

        def subscript() -> Subscript:
            start = end()
            if start is not None and not parser.parse_optional_punctuation(":"):
                return start
            if start is None:
                parser.parse_punctuation(":")
            stop = end()
            step = end() if parser.parse_optional_punctuation(":") else None
            return Slice(start, stop, 1 if step is None else step)

        return reader.list(subscript)

    def write(self, writer: Writer) -> None:
        writer.text(f"[{', '.join(map(str, self.data))}]")


@irdl_attr_definition
class Variants(Field[tuple[tuple[str, Options], ...]]):
    """A kernel's schedule: `[wide(block = [96, 64, 768], tile = [6, 64, 8])]`."""

    name = "qcc.variants"

    @classmethod
    def read(cls, reader: Reader) -> tuple[tuple[str, Options], ...]:
        parser = reader.parser

        def item() -> int | str:
            text = parser.parse_optional_str_literal()
            return reader.integer() if text is None else text

        def option() -> tuple[str, Any]:
            key = parser.parse_identifier()
            parser.parse_punctuation("=")
            items = parser.parse_optional_comma_separated_list(Parser.Delimiter.SQUARE, item)
            return key, item() if items is None else items

        def variant() -> tuple[str, Options]:
            name = parser.parse_identifier()
            given = dict(parser.parse_comma_separated_list(Parser.Delimiter.PAREN, option))
            if name not in VARIANTS or not {"block", "tile"} <= given.keys():
                parser.raise_error(f"expected one of {VARIANTS}, with a block and a tile")
            try:
                return name, Options(**checked_options(given, name))
            except Error as error:
                parser.raise_error(str(error))

        return reader.list(variant)

    def write(self, writer: Writer) -> None:
        def variant(item: tuple[str, Options]) -> None:
            options = ", ".join(f"{key} = {value!r}" for key, value in item[1].as_dict().items())
            writer.text(f"{item[0]}({options})".replace("'", '"'))

        writer.list(self.data, variant)


_FLOATS = dtypes.FLOATS + dtypes.NARROW_FLOATS


@dataclass(frozen=True)
class Scalar:
    """A number as its bits, so that 0.0 is not -0.0 and NaN equals itself."""

    dtype: DType
    bits: int

    @staticmethod
    def of(value: Any, dtype: DType) -> Scalar:
        with np.errstate(all="ignore"):
            array = np.array(value, dtype)
        return Scalar(dtype, int(array.view(dtypes.unsigned_like(dtype))))

    @staticmethod
    def parse(text: str, dtype: DType) -> Scalar:
        try:
            if dtype in _FLOATS and not text.startswith("0x"):
                return Scalar.of(float(text), dtype)
            number = int({"true": "1", "false": "0"}.get(text, text), 0)
            if dtype in dtypes.INTEGERS + dtypes.NARROW_INTEGERS:
                low, high = dtypes.integer_range(dtype)
                if low <= number <= high:
                    return Scalar.of(number, dtype)
            elif 0 <= number < (2 if dtype == dtypes.BOOL else 2 ** dtypes.width(dtype)):
                return Scalar(dtype, number)
        except (ValueError, OverflowError):
            pass
        raise InvalidIR(f"{text} is not a value of type {dtype}")

    @property
    def array(self) -> Array:
        return np.array(self.bits, dtypes.unsigned_like(self.dtype)).view(self.dtype)

    def __str__(self) -> str:
        if self.dtype not in _FLOATS:
            return str(self.array.item()).lower()
        with np.errstate(all="ignore"):
            value = float(self.array.astype(dtypes.F64))
        if not np.isfinite(value):
            return f"0x{self.bits:0{2 * self.dtype.itemsize}X}"
        shorter = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        text = repr(next(v for v in shorter if Scalar.of(v, self.dtype) == self))
        return text if "." in text else text.replace("e", ".0e")


def _read_number(parser: AttrParser) -> str:
    """Returns a number's text, whose meaning depends on the type that is parsed after it."""
    sign = "-" if parser.parse_optional_punctuation("-") else ""
    token = parser._current_token  # pyright: ignore[reportPrivateUsage]
    kinds = (MLIRTokenKind.INTEGER_LIT, MLIRTokenKind.FLOAT_LIT, MLIRTokenKind.BARE_IDENT)
    if token.kind not in kinds:
        parser.raise_error("expected a number")
    parser._consume_token()  # pyright: ignore[reportPrivateUsage]
    return sign + token.text


@irdl_attr_definition
class Literal(Field[Scalar]):
    """One number: `0.5`, `-3`, `true`. Infinities and NaN are written as bits: `0x7F800000`."""

    name = "qcc.scalar"

    @classmethod
    def read(cls, reader: Reader) -> str:
        return _read_number(reader.parser)

    def write(self, writer: Writer) -> None:
        writer.text(str(self.data))


@irdl_attr_definition
class Literals(Field[tuple[Scalar, ...]]):
    name = "qcc.scalars"

    @classmethod
    def read(cls, reader: Reader) -> tuple[str, ...]:
        return reader.list(lambda: _read_number(reader.parser))

    def write(self, writer: Writer) -> None:
        writer.text(f"[{', '.join(map(str, self.data))}]")


@irdl_attr_definition
class Elements(Field[Constant]):
    """A constant's elements in stored order, `[1.0, 2.0]`, or the name of their file."""

    name = "qcc.elements"

    @classmethod
    def read(cls, reader: Reader) -> str | tuple[str, ...]:
        name = reader.parser.parse_optional_str_literal()
        return reader.list(lambda: _read_number(reader.parser)) if name is None else name

    def write(self, writer: Writer) -> None:
        constant = self.data
        if constant.size > INLINE_ELEMENTS:
            writer.text(quoted(constant.name))
        else:
            bits = constant.array.view(dtypes.unsigned_like(constant.dtype)).tolist()
            writer.text(f"[{', '.join(str(Scalar(constant.dtype, b)) for b in bits)}]")


FIELDS = [
    Exprs, Flag, Number, Numbers, Text, TypeField, Subscripts, Variants, Literal, Literals,
    Elements, Names,
]  # fmt: skip
