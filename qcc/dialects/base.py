"""The base class of qcc's ops, which hold index expressions and have a declarative syntax.

An op's operands are its values, then the index values that its expressions use:

    %a = qcc.read %x[6*%i + 1, %k] : i8      operands: %x, %i, %k

A pass reads expressions with `op.exprs("at")`, and gives them to the builder in the same form.
There, an index value is a variable that knows its extent, which is what proofs need.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Self, cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import UNKNOWN_LOC, IndexType, LocationAttr
from xdsl.ir import (
    Attribute,
    Block,
    BlockArgument,
    Operation,
    OpResult,
    Region,
    SSAValue,
    SSAValues,
    Use,
)
from xdsl.irdl import IRDLOperation
from xdsl.parser import Parser
from xdsl.printer import Printer

from qcc.dialects.fields import Exprs, Field, Flag, Number, Scalar
from qcc.dialects.syntax import Reader, Writer, operand
from qcc.dialects.types import INDEX, QuickChecks, dtype_of
from qcc.support.errors import Error, InvalidIR
from qcc.symbolic.expr import Expr, Var

LoopValues = Mapping[Any, Expr]
"""A substitution maps index values to the expressions that replace them."""


class Op(IRDLOperation, metaclass=QuickChecks):
    SYNTAX: ClassVar[str] = ""
    """The op's assembly format, as words that stand for the parts of its text, in order:

        %        one value          %*       any number of values     'to'   that word
        at       a property         fill?    an optional property, after its name
        plus?    an optional last value, after that word
        loops    (%i in m, ...): the body's arguments, and the property `extents`
        :        the result types   :?       the same, if there are any   body   the region
    """

    def __post_init__(self) -> None:
        """Skips xDSL's search for default properties, which none of these ops has."""

    @classmethod
    def create(
        cls,
        *,
        operands: Sequence[SSAValue] = (),
        result_types: Sequence[Attribute] = (),
        properties: Mapping[str, Attribute] = {},
        attributes: Mapping[str, Attribute] = {},
        location: LocationAttr | None = None,
        successors: Sequence[Block] = (),
        regions: Sequence[Region] = (),
    ) -> Self:
        """Does what xDSL's does, in half the time. No op has successors."""
        expect(not successors, "it cannot branch to a block")
        op = cls.__new__(cls)
        op._operands = SSAValues(operands)
        op._operand_uses = uses = tuple([Use(op, number) for number in range(len(operands))])
        for value, use in zip(operands, uses):  # noqa: B905
            value.add_use(use)
        op.results = SSAValues([OpResult(type_, op, n) for n, type_ in enumerate(result_types)])
        op.properties, op.attributes = dict(properties), dict(attributes)
        op.location = location or UNKNOWN_LOC
        for region in regions:
            op.add_region(region)
        return op

    @property
    def values(self) -> tuple[SSAValue, ...]:
        return tuple([value for value in self._operands if type(value.type) is not IndexType])

    @property
    def index_operands(self) -> tuple[SSAValue, ...]:
        return tuple([value for value in self._operands if type(value.type) is IndexType])

    @property
    def block(self) -> Block:
        return self.regions[0].block

    def walk(self, *, reverse: bool = False, region_first: bool = False) -> Iterator[Operation]:
        """Walks in the same order as xDSL, but without its nested generators, which take a
        microsecond for each level of each op."""
        if reverse or region_first:
            return super().walk(reverse=reverse, region_first=region_first)
        found: list[Operation] = []
        _collect(self, found)
        return iter(found)

    def exprs(self, name: str, meaning: Callable[[Any], Expr] | None = None) -> tuple[Expr, ...]:
        """Returns a property's expressions, with `meaning(value)` for each index value."""
        field = self.properties.get(name)
        if not isinstance(field, Exprs):
            return ()
        used = {var for value in field.data for var in value.variables if var.kind == "operand"}
        if not used:
            return field.data
        variables, meaning = self.index_operands, meaning or index_expr
        values = {var: meaning(variables[cast(int, var.key)]) for var in used}
        return tuple([value.substitute(values) for value in field.data])

    def fields(self, meaning: Callable[[Any], Expr] | None = None) -> dict[str, Any]:
        """Returns the properties as plain Python values, in the form that `make` takes."""
        return {
            name: self.exprs(name, meaning) if isinstance(field, Exprs) else cast(Any, field).data
            for name, field in self.properties.items()
        }

    @classmethod
    def make(
        cls,
        values: Sequence[SSAValue] = (),
        types: Sequence[Attribute] = (),
        body: Block | None = None,
        **fields: Any,
    ) -> Self:
        """Create the op from plain Python values. A field that is None is left out."""
        names: dict[Var, Var] = {}
        properties: dict[str, Attribute] = {}
        for name, kind in _field_types(cls).items():
            if (data := fields.get(name)) is None:
                continue
            if kind is Exprs:
                data = [Expr.of(item) for item in data]
                for var in [var for item in data for var in item.variables if var.kind == "value"]:
                    names.setdefault(var, operand(len(names)))
                data = tuple([item.rename(names) for item in data] if names else data)
            properties[name] = kind(data)
        return cls.create(
            operands=[*values, *[cast(SSAValue, var.key) for var in names]],
            result_types=types,
            properties=properties,
            regions=() if body is None else [Region(body)],
        )

    def check(self) -> None:
        """Raise a `qcc.Error` unless the op is well formed, beyond what its definition says."""

    def print(self, printer: Printer) -> None:
        writer, values = Writer(printer, self.index_operands), iter(self.values)
        previous = ""
        for word in self.SYNTAX.split():
            if word == "plus?":
                for value in values:
                    writer.text(" plus ")
                    printer.print_operand(value)
                continue
            field = self.properties.get(word.rstrip("?"))
            if word.endswith("?") and field is None and not (word == ":?" and self.results):
                continue
            if word == "%*" and not self.values:
                continue
            writer.text("" if previous == "%" and word in ("at", "to", "subscripts") else " ")
            previous = word
            if isinstance(field, Field):
                writer.text(word[:-1] + " " * (not isinstance(field, Flag)) if "?" in word else "")
                field.write(writer)
            elif word in ("%", "%*"):
                printer.print_list([next(values)] if word == "%" else values, printer.print_operand)
            elif word in (":", ":?"):
                writer.text(": ")
                printer.print_list(self.result_types, printer.print_attribute)
            elif word == "loops":
                self._print_loops(writer)
            elif word == "body":
                printer.print_region(self.regions[0], False, print_empty_block=False)
            else:
                writer.text(word.strip("'"))

    def _print_loops(self, writer: Writer) -> None:
        def loop(item: tuple[BlockArgument, Expr]) -> None:
            writer.printer.print_ssa_value(item[0])
            writer.text(" in ")
            writer.expr(item[1])

        extents = cast(Exprs, self.properties["extents"]).data
        with writer.printer.in_parens():
            writer.printer.print_list(zip(self.block.args, extents, strict=True), loop)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        reader, start = Reader(parser), parser.pos
        values: list[SSAValue] = []
        types: list[Attribute] = []
        regions: list[Region] = []
        arguments: list[Parser.Argument] = []
        fields: dict[str, Any] = {}
        for word in cls.SYNTAX.split():
            name = word.rstrip("?")
            if name in _field_types(cls):
                if word == name or parser.parse_optional_keyword(name):
                    fields[name] = _field_types(cls)[name].read(reader)
            elif word == "%" or (word == "plus?" and parser.parse_optional_keyword("plus")):
                values.append(reader.value())
            elif word == "%*":
                read = reader.optional_value, reader.value
                values += parser.parse_optional_undelimited_comma_separated_list(*read) or []
            elif name == ":":
                if parser.parse_optional_punctuation(":"):
                    types = parser.parse_comma_separated_list(
                        Parser.Delimiter.NONE, parser.parse_type
                    )
                elif word == name:
                    parser.raise_error("expected ':' and the result's type")
            elif word == "loops":
                arguments, fields["extents"] = _parse_loops(parser, reader)
            elif word == "body":
                regions.append(parser.parse_region(arguments))
            elif word != "plus?":
                parser.parse_keyword(word.strip("'"))
        if any(v.type != INDEX for v in reader.variables) or any(v.type == INDEX for v in values):
            parser.raise_error("index values, and only they, belong inside brackets", start)
        try:
            cls.interpret(fields, types, parser)
        except Error as error:
            parser.raise_error(str(error), start)
        return cls.create(
            operands=values + reader.variables,
            result_types=types,
            properties={name: _field_types(cls)[name](data) for name, data in fields.items()},
            regions=regions,
        )

    @classmethod
    def interpret(cls, fields: dict[str, Any], types: Sequence[Attribute], parser: Parser) -> None:
        """Finish the fields whose text has no meaning until the result type is known."""
        if "fill" in fields:
            fields["fill"] = Scalar.parse(fields["fill"], dtype_of(types[0]))


def _collect(op: Operation, found: list[Operation]) -> None:
    found.append(op)
    for region in op.regions:
        inner = region.first_block and region.first_block.first_op
        while inner is not None:
            _collect(inner, found) if inner.regions else found.append(inner)
            inner = inner.next_op


def _parse_loops(parser: Parser, reader: Reader) -> tuple[list[Parser.Argument], tuple[Expr, ...]]:
    def loop() -> tuple[Parser.Argument, Expr]:
        argument = parser.parse_argument(expect_type=False).resolve(INDEX)
        parser.parse_keyword("in")
        return argument, reader.expr()

    loops = parser.parse_comma_separated_list(Parser.Delimiter.PAREN, loop)
    return [argument for argument, _ in loops], tuple(extent for _, extent in loops)


@cache
def _field_types(cls: type[Op]) -> dict[str, type[Field[Any]]]:
    definitions = cls.get_irdl_definition().properties
    return {name: cast(Any, definition.constr).attr for name, definition in definitions.items()}


def ancestor_in(block: Block | None, op: Operation) -> Operation | None:
    """Returns the op directly in `block` that is `op` or contains it, or None."""
    found: Operation | None = op
    while found is not None and found.parent is not block:
        found = found.parent_op()
    return found


def variable(value: SSAValue, extent: Expr | None = None) -> Expr:
    return Expr.of(Var("value", value, extent, value.name_hint or ""))


def index_expr(value: SSAValue) -> Expr:
    """Returns the expression that an index value stands for."""
    if isinstance(value, BlockArgument):
        loop = value.block.parent_op()
        if isinstance(loop, scf.ForOp):
            return variable(value, index_expr(loop.ub))
        return variable(value, loop.exprs("extents")[value.index] if isinstance(loop, Op) else None)
    op = value.owner
    if not isinstance(op, Op):
        raise InvalidIR("an index value comes from a loop or from an op of the vec dialect")
    if "value" in op.properties:
        return op.exprs("value")[0]
    count = op.properties.get("count")
    if isinstance(count, Exprs):
        return variable(value, op.exprs("count")[0])
    return variable(value, Expr.of(count.data) if isinstance(count, Number) else None)


def expect(condition: object, message: str) -> None:
    if not condition:
        raise InvalidIR(message)
