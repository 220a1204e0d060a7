"""Turns text and conversations into tokens, and tokens back into text."""

import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenizers import AddedToken

from qcc.llm.text import chat_text, stop_tokens
from qcc.llm.text.chat_text import ChatText
from qcc.support.errors import InvalidType, InvalidValue

_UNFINISHED = "\ufffd"
_MOST_HELD = 32
_BARRED = re.compile("<[|\uff5c].*[|\uff5c]>")
"""The usual form of a control token, as in `<|user|>`."""
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
"""By the letters that a byte-level vocabulary has for them."""


@dataclass(frozen=True)
class Tokenizer:
    build: Callable[[], Any]
    """Makes the `tokenizers` library's object, when that is first needed."""
    template: str | None
    named: Mapping[str, str | int]
    """The text or the number of `bos_token`, `eos_token` and the like."""
    ends: frozenset[int] = frozenset()
    """The tokens that the checkpoint says end an answer."""
    knows_ends: bool = True
    """If not, `ends` is completed by the names of tokens."""
    other_templates: Mapping[str, str] = field(default_factory=dict[str, str])
    """By their names, such as "tool_use"."""
    sampling: Mapping[str, Any] = field(default_factory=dict[str, Any])
    """The options for `generate` that the checkpoint recommends, as it has them."""

    def __repr__(self) -> str:
        return f"<qcc.llm.Tokenizer of {self._inner.get_vocab_size()} tokens>"

    @cached_property
    def _inner(self) -> Any:
        return self.build()

    @cached_property
    def _added(self) -> dict[int, AddedToken]:
        return self._inner.get_added_tokens_decoder()

    @cached_property
    def special(self) -> dict[str, str]:
        """The texts of the named tokens, which are variables of the template."""
        return {
            name: token if isinstance(token, str) else self._inner.id_to_token(token) or ""
            for name, token in self.named.items()
        }

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """Returns the tokens of a text. `add_special` adds those that the model wants around it."""
        if not isinstance(text, str):
            raise InvalidType(f"encode takes a string, got {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidValue(
                f"the text is not valid Unicode, at character {error.start}"
            ) from None
        if isinstance(text, ChatText):
            ids = chat_text.encode(self._inner, text, self._added, self.control_tokens)
        else:
            ids = self._inner.encode(text, add_special_tokens=False).ids
        before, after = self._wrapping if add_special else ([], [])
        return before + ids + after

    @cached_property
    def _wrapping(self) -> tuple[list[int], list[int]]:
        """The tokens that the model wants before a text, and after it."""
        encoding = self._inner.encode("a", add_special_tokens=True)
        own = [at for at, source in enumerate(encoding.sequence_ids) if source is not None]
        start, end = (own[0], own[-1] + 1) if own else (1, 1)
        return encoding.ids[:start], encoding.ids[end:]

    @cached_property
    def all_templates(self) -> str:
        return "\0".join([self.template or "", *self.other_templates.values()])

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return {token.content: number for number, token in self._added.items()}

    @cached_property
    def control_tokens(self) -> frozenset[int]:
        """The added tokens that structure a conversation, whether or not they are `special`."""
        return frozenset(
            number
            for number, token in self._added.items()
            if token.special
            or number in self.stop_tokens
            or _BARRED.fullmatch(token.content)
            or (chat_text.is_markup(token.content) and token.content in self.all_templates)
        )

    def decode(self, ids: Iterable[int], skip_special: bool = False) -> str:
        tokens = checked_tokens(ids, 2**31)
        return self._inner.decode(tokens, skip_special_tokens=skip_special)

    def token_bytes(self, token: int) -> bytes:
        """Returns what a token adds to a text, which may be part of a character."""
        spelling = self._inner.id_to_token(token) or ""
        if token in self._added:
            return self.decode([token]).encode() if "▁" in spelling else spelling.encode()
        if self._is_byte_level and all(letter in _BYTES for letter in spelling):
            return bytes(map(_BYTES.__getitem__, spelling))
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("▁", " ").encode()

    @cached_property
    def _is_byte_level(self) -> bool:
        return any("Ġ" in self._inner.id_to_token(token) for token in self.encode("a b", False))

    @cached_property
    def longest_token(self) -> int:
        """At least its count of characters."""
        spellings = map(self._inner.id_to_token, range(self._inner.get_vocab_size()))
        return max(map(len, filter(None, spellings)))

    def chat_text(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> ChatText:
        """Returns a conversation as the model's chat template writes it, ready for an answer.
        Wherever that is encoded, what the caller supplied stays text."""
        from qcc.llm.text import template

        source = self.template
        if variables.get("tools") is not None:
            source = self.other_templates.get("tool_use", source)
        if source is None:
            raise InvalidValue("this model has no chat template, so its prompt must be text")
        return template.render(source, messages, self.special, variables)

    def prompt(self, text: str) -> list[int]:
        """Returns the tokens to feed. Plain text starts with one BOS if the model wants that, and
        a conversation starts as its template does."""
        tokens = self.encode(text, add_special=False)
        start = [] if isinstance(text, ChatText) else self._wrapping[0][:1]
        return tokens if tokens[:1] == start else start + tokens

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        ends = self.ends | self.added_among([self.special.get("eos_token", "")])
        return ends if self.knows_ends else ends | stop_tokens.by_name(self._added)

    def added_among(self, texts: Collection[str]) -> set[int]:
        """Returns the added tokens that have these texts."""
        return {number for number, token in self._added.items() if token.content in texts}

    def spellings(self, stop: str) -> set[str]:
        """Returns a stop string, also as the model writes it: SentencePiece puts a space after
        each special token."""
        ids = self.encode(stop, add_special=False)
        has_special = any(text in stop for text in filter(None, map(self.unspoken, ids)))
        return {stop, self.decode(ids)} if has_special else {stop}

    def unspoken(self, token: int) -> "Unspoken | None":
        """Returns the text of a special token, which answers leave out."""
        added = self._added.get(token)
        return Unspoken(added.content) if added is not None and added.special else None


def checked_tokens(ids: Any, vocabulary: int) -> list[int]:
    try:
        given = list(ids)
        if isinstance(ids, str | bytes) or bool in map(type, given):
            raise TypeError
        tokens = list(map(operator.index, given))
    except TypeError:
        raise InvalidType(f"tokens are a list of integers, got {ids!r:.60}") from None
    for token in (token for token in tokens if not 0 <= token < vocabulary):
        raise InvalidValue(
            f"token {token} is not in the vocabulary, which has 0 to {vocabulary - 1}"
        )
    return tokens


class Unspoken(str):
    """A special token's text. It is no part of an answer, but a stop string may have it."""


class Stream:
    """Decodes tokens as they come. It holds back those that end within a character."""

    def __init__(self, tokenizer: Tokenizer, continues: bool):
        self._tokenizer, self._held = tokenizer, list[int]()
        # Some tokenizers drop a text's first space, so what continues one is decoded after a word.
        self._word = tokenizer.encode("a", False)
        self._before = self._word if continues else []

    def push(self, token: int) -> str:
        if unspoken := self._tokenizer.unspoken(token):
            return unspoken
        self._held.append(token)
        unfinished = self._text().endswith(_UNFINISHED) and len(self._held) < _MOST_HELD
        return "" if unfinished else self.flush()

    def flush(self) -> str:
        text, self._held = self._text(), []
        self._before = self._word if text else self._before
        return text

    def _text(self) -> str:
        before, whole = (
            self._tokenizer.decode(self._before + held, True) for held in ([], self._held)
        )
        return whole[len(before) :]
