"""Holds an answer to a grammar, by ruling out tokens. llguidance does the parsing."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np

from qcc.llm.text.tokenizer import Tokenizer
from qcc.support.errors import InvalidValue
from qcc.support.extras import require
from qcc.symbolic.dtypes import Array

_CONTROL = b"\xff"
"""llguidance's mark on a token that no text can match."""
_REWORDED = {
    r"at \d+\(\d+\): |failed to compile JSON schema: ": "",
    r"(?s)regex parse error:.*?\nerror: ": "a `pattern` or a bound cannot be compiled: ",
    r"\n(?s:.*)": "",
    r"oneOf constraints.*": "the choices of `oneOf` may overlap; use `anyOf`",
    r"Unimplemented keys: \[(.*)\]": r"there is no support for \1",
    r"Resource ('.*') is not present.*": r"the `$ref` \1 is not local",
    r"Expected f64": "expected a number",
    r"NoExtensionBias": "no token fits it",
}
"""llguidance's errors speak of its own grammar and options, which a caller never sees."""


def _library() -> Any:
    require("llm", "schemas and tools", "llguidance")
    import llguidance

    return llguidance


def _matcher(tokenizer: Any, grammar: str) -> Any:
    limits = _library().LLParserLimits(verbose_errors=False)
    return _library().LLMatcher(tokenizer, grammar, log_level=0, limits=limits)


@lru_cache(64)
def accepts(grammar: str, text: str) -> bool:
    """The reader asks again with each piece of a call, hence the cache."""
    matcher = _matcher(_library().LLTokenizer("byte"), grammar)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


class Vocabulary:
    """A model's tokens as llguidance reads them. It has one more than the model, as the end of an
    answer, since a model may have no stop token or several."""

    def __init__(self, tokenizer: Tokenizer, size: int, control: Collection[int]):
        llguidance = _library()
        self.tokens = [
            _CONTROL + b"<%d>" % token if token in control else tokenizer.token_bytes(token)
            for token in range(size)
        ]
        self.tokens.append(_CONTROL + b"<end>")
        self.eos_token_id, self.bos_token_id = size, None
        self._stop_tokens = [token for token in tokenizer.stop_tokens if token < size]
        self._inner = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """llguidance wants an encoder, for forcing, which our grammars turn off."""
        return []

    def constraint(self, grammar: str) -> "Constraint":
        made = Constraint(_matcher(self._inner, grammar), self._stop_tokens)
        made.allowed(self.eos_token_id)  # some faults show only now
        return made


class Constraint:
    def __init__(self, matcher: Any, stop_tokens: list[int]):
        self._matcher, self._stop_tokens = matcher, stop_tokens

    def __copy__(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._stop_tokens)

    def allowed(self, size: int) -> Array:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(words, bitorder="little").view(bool)
        allowed[self._stop_tokens] = self._matcher.is_accepting()
        if not allowed[:size].any():
            raise InvalidValue("the schema cannot be followed: no token fits it")
        return allowed[:size]

    def accept(self, token: int) -> bool:
        """Returns whether the answer is complete, with nothing that could follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error()
            for theirs, ours in _REWORDED.items():
                cause = re.sub(theirs, ours, cause)
            raise InvalidValue(f"the schema cannot be followed: {cause:.300}")
