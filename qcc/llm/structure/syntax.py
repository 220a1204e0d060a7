"""How a model marks its reasoning and its calls of tools, as data.

From one pattern come the writer, the reader and the grammar. A blank in a pattern may be any
blanks or none, and its slots are:

    $name        the tool's name
    $arguments   its arguments, in the syntax's notation
    $object      both, as one JSON object
    $id          a short word, which is not kept
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from qcc.llm.structure.cursor import Cursor
from qcc.llm.structure.lark import Grammar, atoms, either, quoted
from qcc.llm.structure.notations import Json, Notation, as_json
from qcc.llm.structure.schemas import Schema

NAME = r"[A-Za-z0-9_.-]{1,128}"
_ID = "[A-Za-z0-9]{9}"


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    headers: tuple[str, ...] = ()
    """What may stand before a piece of the answer itself. A grammar takes the first."""

    @property
    def signs(self) -> tuple[str, ...]:
        return self.opening, *self.headers[:1]

    @property
    def patterns(self) -> tuple[str, ...]:
        return self.opening, self.closing, *self.headers


@dataclass(frozen=True)
class Calls:
    call: str
    signs: tuple[str, ...] = ()
    """Texts that are all in the chat template of a model that writes this."""
    opening: str = ""
    separator: str | None = "\n"
    """None if an answer has only one call."""
    closing: str = ""
    notation: Notation = field(default_factory=Json)
    key: str = "arguments"
    """What `$object` calls them."""
    variants: tuple["Calls", ...] = ()
    """Other forms that such models write, which are read and held, but never asked for."""
    has_short_ids: bool = False
    """Whether the template insists on ids of nine letters and digits."""

    @property
    def patterns(self) -> tuple[str, ...]:
        own = self.opening, self.call, self.separator or "", self.closing
        quote = getattr(self.notation, "quote", None) or ""
        return *own, quote, *(pattern for other in self.variants for pattern in other.patterns)

    @property
    def forms(self) -> tuple["Calls", ...]:
        return self, *self.variants

    @property
    def trigger(self) -> str:
        """What shows that calls begin. It is empty if they are bare JSON."""
        return re.split(r"\$|\n|(?<=.)\[", self.opening + self.call)[0].strip()

    def write(self, calls: Sequence[Call]) -> list[tuple[str, bool]]:
        """Returns pieces of text, each with whether it is the syntax's own."""
        pieces = [(self.opening, True)]
        for number, call in enumerate(calls):
            slots = {
                "$name": call.name, "$id": call.id,
                "$arguments": self.notation.write(call.arguments),
                "$object": as_json({"name": call.name, self.key: call.arguments}),
            }  # fmt: skip
            pieces += [(self.separator or "\n", True)] * bool(number)
            pieces += [(slots.get(atom, atom), atom not in slots) for atom in atoms(self.call)]
        return [*pieces, (self.closing, True)]

    def read(
        self, cursor: Cursor, tools: Mapping[str, Schema], is_first: bool, is_last: bool
    ) -> Call:
        """Reads a call with what leads up to it, or raises `ValueError`."""
        name: Any = None
        arguments: Any = None
        for atom in atoms((self.opening if is_first else self.separator or "") + self.call):
            if atom == "$name":
                name = cursor.match(NAME)
            elif atom == "$id":
                cursor.match(NAME)
            elif atom == "$arguments" and name in tools:
                arguments = self.notation.read(cursor, tools[name])
            elif atom == "$object":
                name, arguments = _named_arguments(cursor.json())
                if is_last and not cursor.rest.strip():
                    break  # small models leave out the closing tag
            elif not atom.isspace():
                cursor.expect(atom)
        if not (isinstance(name, str) and name in tools and isinstance(arguments, dict)):
            raise ValueError("no tool is called")
        return Call(name, arguments)

    def rule(self, grammar: Grammar, tools: Mapping[str, Schema], several: bool, lead: str) -> str:
        """`lead` stands for `self.lead`, which may have to be lexed with the text before it."""
        call = self.call.replace("$object", f'{{ "name": "$name" , "{self.key}": $arguments }}')

        def any_tool(pattern: str) -> str:
            slots = (
                {"name": quoted(name), "arguments": self.notation.rule(grammar, schema)}
                for name, schema in tools.items()
            )
            return grammar.rule(
                either(grammar.pattern(pattern, **own, id=f"/{_ID}/") for own in slots)
            )

        first = any_tool((self.opening + call).removeprefix(self.lead))
        later = (
            f"{any_tool(self.separator + call)}*" if several and self.separator is not None else ""
        )
        # A model that has begun a blank separator must still be able to end.
        closing = self.closing or (self.separator if later and self.separator == "\n" else "")
        return f"{lead} {first} {later} {grammar.pattern(closing)}"

    @property
    def lead(self) -> str:
        """The start of the trigger, after which a grammar allows only a call: its first tag, or
        else all that comes before one."""
        first, *others = atoms(self.trigger or "{")
        if _is_tag(first):
            return first
        return first + "".join(takewhile(lambda own: not (_is_tag(own) or own.isspace()), others))


def _is_tag(atom: str) -> bool:
    return len(atom) > 1 and atom[0] in "<["


def _named_arguments(value: Any) -> tuple[Any, Any]:
    """Models mix up the two names for the arguments, and some give those as JSON text."""
    if not isinstance(value, dict):
        raise ValueError("a call is an object")
    arguments = value.get("arguments", value.get("parameters", {}))
    return value.get("name"), Cursor(arguments).json() if isinstance(arguments, str) else arguments


THINK = Thinking("<think>", "</think>")
HERMES = Calls(
    "<tool_call>\n$object\n</tool_call>", ("<tool_call>",),
    variants=(Calls("$object", opening="<tool_call>[", separator=", ", closing="]</tool_call>"),),
)  # fmt: skip
"""Most models write these two. One that was taught no tools is asked for this syntax."""
