"""The ways in which models write a call's arguments. Each is written, read, and held to a schema.

Outside JSON, the grammar follows a schema's plain parts in the model's own notation. Any other
part, such as a string with a `pattern`, is written as JSON, which the readers take too.
"""

import ast
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from qcc.llm.structure.constraint import accepts
from qcc.llm.structure.cursor import Cursor
from qcc.llm.structure.lark import ANY_TEXT, NOTHING, Grammar, either, quoted
from qcc.llm.structure.schemas import Schema
from qcc.support.errors import InvalidValue

_OBJECT_KEYWORDS = "properties", "required", "additionalProperties"
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_BARE_KEY = r"[\w.$@-]+"
_MOST_NESTED = 3
_IN_JSON = r'\n(?=["\[{])(?:"(?:[^"\\\n]|\\.)*+"|[^"<])*+'
"""A value in JSON, whose strings may have a closing tag in them."""


class Notation(ABC):
    @abstractmethod
    def write(self, arguments: dict[str, Any]) -> str: ...

    @abstractmethod
    def read(self, cursor: Cursor, schema: Schema) -> Any: ...

    @abstractmethod
    def rule(self, grammar: Grammar, schema: Schema) -> str: ...


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Json(Notation):
    def write(self, arguments: dict[str, Any]) -> str:
        return as_json(arguments)

    def read(self, cursor: Cursor, schema: Schema) -> Any:
        return cursor.json()

    def rule(self, grammar: Grammar, schema: Schema) -> str:
        """A function takes no arguments but its own, even where its schema forgets to say so."""
        is_closed = (
            schema.is_plain("object", "properties", "required") and "properties" in schema.own
        )
        if is_closed and set(_keys(schema)) == set(schema.own["properties"]):
            return grammar.json(schema.own | {"additionalProperties": False})
        return grammar.json(schema.own)


@dataclass(frozen=True)
class Tags(Notation):
    """Each argument is on lines of its own between two tags. A string has no quotes."""

    opening: str
    """With `$key` in it."""
    closing: str

    def write(self, arguments: dict[str, Any]) -> str:
        lines = list[str]()
        for key, value in arguments.items():
            text = value if isinstance(value, str) else as_json(value)
            lines += self.opening.replace("$key", key), text, self.closing
        return "\n".join(lines)

    def read(self, cursor: Cursor, schema: Schema) -> Any:
        (before, _, after), arguments = self.opening.partition("$key"), dict[str, Any]()
        while cursor.takes(before):
            key = cursor.up_to(after)
            text = cursor.up_to(self.closing, _IN_JSON).removeprefix("\n").removesuffix("\n")
            arguments[key] = _typed(text, schema.property(key))
        return arguments

    def rule(self, grammar: Grammar, schema: Schema) -> str:
        def field(key: str) -> str:
            values = (self._value(grammar, own) for own in schema.property(key).alternatives())
            return f"{quoted(self.opening.replace('$key', key) + chr(10))} {either(values)}"

        return _fields(grammar, schema, _keys(schema), field, grammar.blanks)

    def _value(self, grammar: Grammar, schema: Schema) -> str:
        """The closing tag is spelled out, since one terminal must reach past the text's end."""
        end = quoted(f"\n{self.closing}")
        if text := _raw_string(schema):
            others = f"~({ANY_TEXT} {quoted(self.closing)} {ANY_TEXT})"
            return grammar.terminal(f"({text} & {others}) {end}")
        return f"{grammar.json(schema.standalone())} {end}"


def _typed(text: str, schema: Schema) -> Any:
    """Only the schema tells whether `12` is a number or a string. If it may be either, it is a
    number only if that fits in full."""
    choices = list(schema.alternatives())
    strings = list(filter(None, map(_raw_string, choices)))
    with suppress(ValueError):
        cursor = Cursor(text)
        value = Literals().value(cursor)
        others = [own for own in choices if not _raw_string(own) and _has_type(value, own)]
        if cursor.rest.strip() or not others:
            return text
        if not _is_among(text, strings) or any(_fits(value, own) for own in others):
            return value
    return text


def _is_among(text: str, strings: list[str]) -> bool:
    grammar = Grammar({})
    return bool(strings) and accepts(grammar.source(grammar.terminal(either(strings))), text)


def _fits(value: Any, schema: Schema) -> bool:
    grammar = Grammar({})
    return accepts(grammar.source(grammar.json(schema.standalone())), as_json(value))


def _has_type(value: Any, schema: Schema) -> bool:
    names = {
        str: ["string"], bool: ["boolean"], list: ["array"], dict: ["object"], type(None): ["null"],
        int: ["integer", "number"], float: ["integer", "number"],
    }  # fmt: skip
    given = schema.own.get("type")
    types = given if isinstance(given, list) else [given]
    return any(own in types for own in [None, *names[type(value)]])


@dataclass(frozen=True)
class Literals(Notation):
    """`key=value, ...`, with the values of Python or of JavaScript."""

    equals: str = "="
    comma: str = ", "
    quote: str | None = None
    """A tag on both sides of a string, in which nothing is then escaped. Keys are bare with it."""
    is_sorted: bool = False
    """Whether the model writes keys in alphabetical order."""

    def write(self, arguments: dict[str, Any]) -> str:
        pairs = (f"{key}{self.equals}{self._written(own)}" for key, own in arguments.items())
        return self.comma.join(pairs)

    def _written(self, value: Any) -> str:
        if not self.quote:
            return repr(value) if value is None or isinstance(value, bool) else as_json(value)
        if isinstance(value, dict):
            return f"{{{self.write(value)}}}"
        if isinstance(value, list):
            return f"[{self.comma.join(map(self._written, value))}]"
        return f"{self.quote}{value}{self.quote}" if isinstance(value, str) else as_json(value)

    def read(self, cursor: Cursor, schema: Schema) -> Any:
        return dict(self._pairs(cursor, self.equals))

    def _pairs(self, cursor: Cursor, equals: str) -> Iterator[tuple[str, Any]]:
        while not (cursor.sees("}") or cursor.sees(")")):
            is_quoted = any(map(cursor.sees, filter(None, ('"', "'", self.quote))))
            key = self.value(cursor) if is_quoted else cursor.match(_BARE_KEY)
            cursor.expect(equals)
            yield key, self.value(cursor)
            if not cursor.takes(","):
                return

    def value(self, cursor: Cursor) -> Any:
        if self.quote and cursor.takes(self.quote):
            return cursor.up_to(self.quote)
        if cursor.takes("{"):
            pairs = dict(self._pairs(cursor, ":"))
            cursor.expect("}")
            return pairs
        if cursor.takes("["):
            items = list[Any]()
            while not cursor.takes("]"):
                items.append(self.value(cursor))
                cursor.takes(",")
            return items
        if cursor.sees("'"):
            return _python_string(cursor.match(r"'(?:[^'\\]|\\.)*'"))
        word = next(filter(cursor.takes, _PYTHON_WORDS), None)
        return cursor.json() if word is None else _PYTHON_WORDS[word]

    def rule(self, grammar: Grammar, schema: Schema, depth: int = 0) -> str:
        def field(key: str) -> str:
            name = key if re.fullmatch(_BARE_KEY, key) else as_json(key)
            value = self._value(grammar, schema.property(key), depth)
            return f"{quoted(name + self.equals)} {value}"

        keys = sorted(_keys(schema), key=str.lower) if self.is_sorted else _keys(schema)
        return _fields(grammar, schema, keys, field, grammar.pattern(self.comma))

    def _value(self, grammar: Grammar, schema: Schema, depth: int) -> str:
        choices = schema.alternatives()
        return grammar.rule(either(self._choice(grammar, own, depth) for own in choices))

    def _choice(self, grammar: Grammar, schema: Schema, depth: int) -> str:
        if not self.quote:
            return either([*_in_python(grammar, schema), grammar.json(schema.standalone())])
        if text := _raw_string(schema):
            return f"{grammar.pattern(self.quote)} {grammar.text_up_to(self.quote, text)}"
        if depth < _MOST_NESTED and schema.is_plain("object", *_OBJECT_KEYWORDS) and _keys(schema):
            return f'"{{" {self.rule(grammar, schema, depth + 1)} "}}"'
        items = schema.own.get("items")
        if depth < _MOST_NESTED and schema.is_plain("array", "items") and isinstance(items, dict):
            item = self._value(grammar, schema.part(items), depth + 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        return grammar.json(schema.standalone())


def _in_python(grammar: Grammar, schema: Schema) -> list[str]:
    """Returns the forms of a value that are Python's and not JSON's."""
    if schema.is_plain("string"):
        return [grammar.terminal(r"""/'([^'\\]|\\['"\\nrt])*'/""")]
    if text := _raw_string(schema):
        return [grammar.terminal(rf""""'" ({text} & /[^'\\]*/) "'" """)]
    words = {"boolean": '"True" | "False"', "null": '"None"'}
    return [own for type_, own in words.items() if schema.is_plain(type_)]


def _python_string(literal: str) -> str:
    """`ast` would warn of an unknown escape, which Python keeps as it is."""
    known = r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})"""
    return re.sub(known, lambda escape: ast.literal_eval(f"'{escape[0]}'"), literal[1:-1])


def _raw_string(schema: Schema) -> str | None:
    """Returns a terminal's expression for the strings that fit, if the schema is so plain."""
    own = schema.own
    choices = [own["const"]] if "const" in own else own.get("enum")
    is_choice = schema.has_only("type", "const") or schema.has_only("type", "enum")
    if is_choice and isinstance(choices, list) and own.get("type", "string") == "string":
        are_strings = choices and all(isinstance(choice, str) for choice in choices)
        return either(map(quoted, choices)) if are_strings else None
    least, most = own.get("minLength", 0), own.get("maxLength", "")
    if schema.is_plain("string", "minLength", "maxLength"):
        is_count = re.fullmatch(r"\d+,\d{0,9}", f"{least},{most}")
        return f"/(?s:.{{{least},{most}}})/" if is_count else None
    return None


def _keys(schema: Schema) -> list[str]:
    return list(dict.fromkeys([*schema.own.get("properties", {}), *schema.own.get("required", ())]))


def _fields(
    grammar: Grammar, schema: Schema, keys: list[str], field: Callable[[str], str], comma: str
) -> str:
    """Returns a rule for an object's fields in order, of which the optional may be left out."""
    for other in schema.others("type", *_OBJECT_KEYWORDS):
        raise InvalidValue(f"this model's calls cannot be held to `{other}` at the top of a schema")
    first = later = NOTHING
    for key in reversed(keys):
        own, is_optional = grammar.rule(field(key)), key not in schema.own.get("required", ())
        first = grammar.rule(f"{own} {later}" + f" | {first}" * is_optional)
        later = grammar.rule(f"({comma} {own}){'?' * is_optional} {later}")
    return first
