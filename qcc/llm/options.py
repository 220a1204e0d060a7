"""The options of `generate` that are no one answer's own, checked once for any count of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qcc.llm.sampling import Sampler, checked_count
from qcc.llm.text.answer import checked_stops
from qcc.llm.text.chat_text import ChatText
from qcc.llm.text.tokenizer import Tokenizer
from qcc.support.errors import InvalidType, InvalidValue

SAMPLING = (
    "temperature", "top_k", "top_p", "min_p", "seed", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "logit_bias",
)  # fmt: skip


class Options:
    def __init__(
        self, vocabulary: int, *, max_tokens: Any = None, stop: Any = None, logprobs: Any = None,
        template: Any = None, guess: Any = True, **sampling: Any,
    ):  # fmt: skip
        for name in sampling.keys() - set(SAMPLING):
            raise InvalidType(f"there is no option {name!r} here")
        if not isinstance(guess, bool | np.bool_) and guess not in (0, 1):
            raise InvalidType(f"guess must be True or False, got {guess!r:.60}")
        self._vocabulary, self._sampling, self.guess = vocabulary, sampling, bool(guess)
        self.max_tokens = None if max_tokens is None else checked_count(max_tokens, "max_tokens")
        self.logprobs = None if logprobs is None else checked_count(logprobs, "logprobs")
        self.stop_strings, self.stop_tokens = checked_stops(stop, vocabulary)
        self._template = _checked_template(template)
        self.sampler()

    def sampler(self, **own: Any) -> Sampler:
        return Sampler(self._vocabulary, **self._sampling | own)

    def tokens_of(self, prompt: Any, tokenizer: Tokenizer) -> tuple[Any, bool]:
        """Returns a prompt's tokens, and whether its answer continues a text."""
        if isinstance(prompt, Mapping):
            raise InvalidType("a prompt is a list of messages, and this is one message")
        is_tokens = _are_tokens(prompt)
        if self._template and (is_tokens or isinstance(prompt, str)):
            raise InvalidValue("template goes only with messages, and this prompt is raw")
        if is_tokens:
            return prompt, True
        text = prompt if isinstance(prompt, str) else tokenizer.chat_text(prompt, **self._template)
        return tokenizer.prompt(text), text.continues if isinstance(text, ChatText) else True


def _checked_template(given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise InvalidType(f"template is a dict of the template's variables, got {given!r:.60}")
    for name in given.keys() & {"messages", "self"}:
        raise InvalidValue(f"template cannot set {name!r}")
    return dict(given)


def _are_tokens(prompt: Any) -> bool:
    if not isinstance(prompt, list | tuple | range | np.ndarray) or not len(prompt):
        return False
    return not isinstance(prompt[0], Mapping | str | list | tuple)
