"""Holds an answer to a grammar, by ruling out tokens. llguidance does the parsing."""

from collections.abc import Collection
from typing import Any

import numpy as np

from qcc.llm.text.tokenizer import Tokenizer
from qcc.support.errors import InvalidValue
from qcc.support.extras import require
from qcc.symbolic.dtypes import Array

_CONTROL = b"\xff"
"""llguidance's mark on a token that no text can match."""


class Vocabulary:
    """A model's tokens as llguidance reads them. It has one more than the model, as the end of an
    answer, since a model may have no stop token or several."""

    def __init__(self, tokenizer: Tokenizer, size: int, control: Collection[int]):
        require("llm", "schemas and required tools", "llguidance")
        import llguidance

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
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._inner, grammar, log_level=0, limits=limits)
        made = Constraint(matcher, self._stop_tokens)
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
            cause = self._matcher.get_error().partition("\n")[0]
            cause = "no token fits it" if cause == "NoExtensionBias" else cause
            raise InvalidValue(f"the schema cannot be followed: {cause:.300}")
