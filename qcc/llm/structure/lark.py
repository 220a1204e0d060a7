"""Writes a grammar in llguidance's dialect of Lark. Callers' text enters it only as JSON."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from qcc.llm.structure.keywords import enforceable

_ATOM = re.compile(r"\$[a-z]+|\s+|<[^<>\s$]*>|\[[A-Z_]+\]|\w+(?: \w+)*|.")
_AFTER_NAME = re.compile(r"(?<=\$name)\s+(?=\w)")
"""The one blank that must be there, or a word would be read as part of the name."""
_INDENTATION = r"\x20|\r?\n\n?[\x20\t]{0,24}"
"""Blanks in JSON. With no bound, a model that is kept from its own words pads forever."""
ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'


def atoms(pattern: str) -> list[str]:
    """Cuts a syntax's pattern into `$slots`, blanks, tags, words and marks."""
    return _ATOM.findall(pattern)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def without(*texts: str) -> str:
    """Returns a terminal's expression for any text that has none of these in it."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} {either(map(quoted, texts))} {ANY_TEXT})"


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


class Grammar:
    """Its methods return expressions, from which callers put larger ones together."""

    def __init__(self, tokens: Mapping[str, int]):
        """`tokens` has the tags that the model writes as one control token."""
        self.tokens, self._names = tokens, dict[tuple[str, str], str]()
        self._blank = self.terminal(r"/\x20|\n\n?/")
        self.blanks = f"{self._blank}?"

    def _named(self, kind: str, body: str) -> str:
        return self._names.setdefault((kind, body), f"{kind}{len(self._names)}")

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def json(self, schema: Mapping[str, Any]) -> str:
        """A schema's own `x-guidance` could make llguidance ignore keywords."""
        options = {"x-guidance": {"whitespace_pattern": _INDENTATION}}
        return self.rule(f"%json {json.dumps(enforceable(dict(schema)) | options)}")

    def pattern(self, pattern: str, **slots: str) -> str:
        pieces = (
            " ".join(self._atom(atom, slots) for atom in atoms(piece))
            for piece in _AFTER_NAME.split(pattern)
        )
        return f" {self._blank} ".join(pieces) or NOTHING

    def _atom(self, atom: str, slots: Mapping[str, str]) -> str:
        if atom.isspace():
            return self.blanks
        if atom in self.tokens:
            return f"<[{self.tokens[atom]}]>"
        return slots[atom[1:]] if atom.startswith("$") else quoted(atom)

    def text_up_to(self, tag: str, text: str = ANY_TEXT) -> str:
        """Any such text, and then a tag. The lexer never backs up, so where the tag is no token
        the two are one terminal."""
        before = self.terminal(f"{text} & {without(tag)}")
        if tag in self.tokens:
            return f"{before} {self.pattern(tag)}"
        return self.terminal(f"{before} {quoted(tag)}")

    def source(self, start: str) -> str:
        # Forcing would allow only one way to cut a fixed text into tokens, and call Python for it.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}"]
        lines += [f"{name}: {body}" for (_, body), name in self._names.items()]
        return "\n".join(lines)
