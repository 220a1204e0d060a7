"""The options of `generate` that are no one answer's own, checked once for any count of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qcc.llm.sampling import Sampler, checked_count
from qcc.llm.structure.schemas import checked_schema
from qcc.llm.structure.tools import Tools
from qcc.llm.text.answer import checked_stops
from qcc.support.errors import InvalidType, InvalidValue

SAMPLING = (
    "temperature", "top_k", "top_p", "min_p", "seed", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "logit_bias",
)  # fmt: skip


class Options:
    def __init__(
        self, vocabulary: int, *, max_tokens: Any = None, stop: Any = None, logprobs: Any = None,
        template: Any = None, guess: Any = True, json_schema: Any = None, tools: Any = None,
        tool_choice: Any = None, parallel_tool_calls: Any = True, **sampling: Any,
    ):  # fmt: skip
        for name in sampling.keys() - set(SAMPLING):
            raise InvalidType(f"there is no option {name!r} here")
        if not isinstance(guess, bool | np.bool_) and guess not in (0, 1):
            raise InvalidType(f"guess must be True or False, got {guess!r:.60}")
        self._vocabulary, self._sampling, self.guess = vocabulary, sampling, bool(guess)
        self.max_tokens = None if max_tokens is None else checked_count(max_tokens, "max_tokens")
        self.logprobs = None if logprobs is None else checked_count(logprobs, "logprobs")
        self.stop_strings, self.stop_tokens = checked_stops(stop, vocabulary)
        self.template = _checked_template(template)
        self.json_schema = (
            None if json_schema is None else checked_schema(json_schema, "json_schema")
        )
        self.tools, self.has_tools = (
            Tools(tools, tool_choice, parallel_tool_calls),
            tools is not None,
        )
        self.is_constrained = json_schema is not None or self.tools.needs_grammar
        if self.is_constrained and (self.stop_strings or self.stop_tokens):
            raise InvalidValue(
                "stop could cut an answer or a call short of its schema, so leave it out"
            )
        self.sampler()

    def sampler(self, **own: Any) -> Sampler:
        return Sampler(self._vocabulary, **self._sampling | own)


def _checked_template(given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise InvalidType(f"template is a dict of the template's variables, got {given!r:.60}")
    for name in given.keys() & {"messages", "self"}:
        raise InvalidValue(f"template cannot set {name!r}")
    return dict(given)
