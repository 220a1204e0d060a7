"""A place in the text of a call, from which its parts are read in turn."""

import json
import re
import sys
from typing import Any, NoReturn

_BLANKS = re.compile(r"\s*")


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")


def _finite(number: str) -> float:
    """1e999 is JSON, and its float could not be written as JSON again."""
    return max(min(float(number), sys.float_info.max), -sys.float_info.max)


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_refuse, strict=False)


class Cursor:
    """Each method skips blanks first. One that finds something else raises `ValueError`."""

    def __init__(self, text: str):
        self.text, self.at = text, 0

    @property
    def rest(self) -> str:
        return self.text[self.at :]

    def _start(self) -> int:
        blanks = _BLANKS.match(self.text, self.at)
        return blanks.end() if blanks else self.at

    def sees(self, literal: str) -> bool:
        return self.text.startswith(literal, self._start())

    def takes(self, literal: str) -> bool:
        if found := self.sees(literal):
            self.at = self._start() + len(literal)
        return found

    def expect(self, literal: str) -> None:
        if not self.takes(literal):
            raise ValueError(f"expected {literal}")

    def match(self, pattern: str) -> str:
        if not (found := re.compile(pattern, re.DOTALL).match(self.text, self._start())):
            raise ValueError(f"expected {pattern}")
        self.at = found.end()
        return found[0]

    def up_to(self, end: str, past: str = "") -> str:
        """This one keeps the blanks. It looks for the end past what that pattern matches."""
        skipped = re.compile(past).match(self.text, self.at)
        text = self.text[self.at : self.text.index(end, skipped.end() if skipped else self.at)]
        self.at += len(text) + len(end)
        return text

    def json(self) -> Any:
        value, self.at = _DECODER.raw_decode(self.text, self._start())
        return value
