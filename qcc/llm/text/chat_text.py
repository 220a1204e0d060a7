"""A rendered conversation, and its encoding, in which only the template writes control tokens."""

import secrets
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken

_FLAGS = "single_word", "lstrip", "rstrip", "normalized"


class ChatText(str):
    """A string that knows which of its characters the template wrote."""

    shadow: str
    """The text with the caller's characters hidden: see `sandbox/provenance.py`."""
    continues: bool
    """Whether it ends within an answer."""

    def __new__(cls, text: str, shadow: str = "", continues: bool = False):
        made = super().__new__(cls, text)
        made.shadow, made.continues = shadow, continues
        return made

    def __add__(self, other: str) -> "ChatText":
        """A plain string that is added is a raw prompt, so it may have control tokens."""
        if not isinstance(other, str):
            return NotImplemented
        shadow = other.shadow if isinstance(other, ChatText) else other
        return ChatText(str(self) + str(other), self.shadow + shadow, self.continues or bool(other))

    def __radd__(self, other: str) -> "ChatText":
        if not isinstance(other, str):
            return NotImplemented
        return ChatText(other + str(self), other + self.shadow, self.continues)

    def with_answer(self, start: str) -> "ChatText":
        """Returns this followed by the start of an answer, all of which stays text."""
        return self + ChatText(start, "?" * len(start))

    def with_insert(self, placeholder: str, insert: "ChatText") -> "ChatText":
        if (start := self.find(placeholder)) < 0:
            return self
        end = start + len(placeholder)
        shadow = self.shadow[:start] + insert.shadow + self.shadow[end:]
        return ChatText(self[:start] + str(insert) + self[end:], shadow, self.continues)

    def is_templates(self, start: int, end: int) -> bool:
        return self[start:end] == self.shadow[start:end]


def encode(
    inner: Any, text: ChatText, added: Mapping[int, AddedToken], control: Collection[int]
) -> list[int]:
    """Returns the tokens of a conversation. `control` has the added tokens that a caller's text
    must not become. Any other that the template writes here is one too, unless it is a word."""
    encoding = inner.encode(text, add_special_tokens=False)
    found = list(_added_tokens(encoding, added))
    written = {token for token, start, end in found if text.is_templates(start, end)}
    control = {*control, *(token for token in written if is_markup(added[token].content))}
    if all(text.is_templates(start, end) for token, start, end in found if token in control):
        return encoding.ids
    return _encode_with_aliases(inner, text, added, control)


def is_markup(content: str) -> bool:
    """Whether an added token is more than a word or a run of blanks, as some vocabularies add."""
    return not all(letter.isalnum() or letter.isspace() or letter == "▁" for letter in content)


def _added_tokens(
    encoding: tokenizers.Encoding, among: Collection[int]
) -> Iterator[tuple[int, int, int]]:
    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        if token in among:
            yield token, start, end


def _encode_with_aliases(
    inner: Any, text: ChatText, added: Mapping[int, AddedToken], control: Collection[int]
) -> list[int]:
    """Renames the template's control tokens, and encodes with a tokenizer that knows only the new
    names. Encoding the text in pieces would instead change the tokens at each cut."""
    nonce = secrets.token_hex(8)
    names = {token: added[token].content for token in added if token not in control}
    pieces, done = [], 0
    skeleton = inner.encode(text.shadow, add_special_tokens=False)
    for token, start, end in _added_tokens(skeleton, control):
        content = added[token].content
        if text.is_templates(start, end) and content in text[start:end]:
            names[token] = f"<{nonce}{token}>"
            pieces += text[done:start], text[start:end].replace(content, names[token])
            done = end
    renamed = "".join([*pieces, text[done:]])

    aliased = tokenizers.Tokenizer(inner.model)
    aliased.normalizer, aliased.pre_tokenizer = inner.normalizer, inner.pre_tokenizer
    aliased.add_tokens(
        [
            AddedToken(name, **{flag: getattr(added[token], flag) for flag in _FLAGS})
            for token, name in names.items()
        ]
    )
    originals = {aliased.token_to_id(name): token for token, name in names.items()}
    encoding, ids = aliased.encode(renamed), list[int]()
    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        if token in originals:
            ids.append(originals[token])
        elif token in control and added[token].content in renamed[start:end]:
            # The merges themselves lead to the control token, so it is spelled out.
            letters = added[token].content
            ids += [piece.id for letter in letters for piece in aliased.model.tokenize(letter)]
        else:
            ids.append(token)
    return ids
